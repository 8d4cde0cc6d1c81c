import numpy as np
import pytest

from tagloom.arrays import normalize_rows
from tagloom_training.fitting.stacking import estimate_completeness
from tagloom_training.methods.names import fit_name_prior
from tests.methods.problems import make_targets


@pytest.mark.parametrize("codes", [0, 15, 30])
def test_reliability_is_learned_for_each_name(codes):
    random = np.random.default_rng(0)
    meanings = normalize_rows(random.standard_normal((30, 200)))
    labels = (random.random((600, 30)) < 0.04).astype(float)
    encoded = normalize_rows(labels @ meanings + 0.3 * random.standard_normal((600, 200)))
    texts = np.vstack([normalize_rows(random.standard_normal((codes, 200))), meanings[codes:]])
    reliability = fit_name_prior(encoded, texts, make_targets(labels, slice(300))).reliability
    assert (reliability[:codes] < 0.5).all()
    assert (reliability[codes:] > 0.9).all()


@pytest.mark.parametrize("given", [0.6, 1.0])
def test_the_share_of_tags_that_people_left_out_is_estimated(given):
    random = np.random.default_rng(0)
    applies = random.random((4000, 20)) < 0.2
    scores = applies + 0.3 * random.standard_normal(applies.shape)
    labels = (applies & (random.random(applies.shape) < given)).astype(float)
    assert estimate_completeness(scores, make_targets(labels)) == pytest.approx(given, abs=0.1)
