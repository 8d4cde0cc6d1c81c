"""What a fitted model says of images that it has not seen."""

import numpy as np
import pytest

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.ranking import build_annotation
from tagloom.errors import UsageError
from tagloom.labels import Label
from tagloom.model import METHODS
from tagloom_training.evaluation import detect_regression, format_held_out_summary
from tagloom_training.fitting import validation
from tagloom_training.metrics import compute_average_precisions, compute_calibration_error
from tests.support.collections import create_collection, generate_collection, select_features, select_rows

WHOLE = generate_collection(1000, 40, 6)
TRAINING, TEST = select_rows(WHOLE, slice(600)), select_rows(WHOLE, slice(600, None))


@pytest.fixture(scope="module")
def model(fit):
    return fit(TRAINING)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_ranks_both_kinds_far_better_than_chance_and_is_calibrated(model, method):
    scores, truth = model.predict_scores(TEST.features, method), TEST.present.toarray() > 0
    gains = compute_average_precisions(scores, TEST.present) - truth.mean(axis=0)
    assert gains[:6].mean() > 0.1
    assert gains[6:].mean() > 0.15
    assert compute_calibration_error(scores, truth)[0] < 0.04


def test_held_out_figures_predict_those_on_new_images(model):
    measured = compute_average_precisions(model.predict_scores(TEST.features), TEST.present)[6:].mean()
    assert model.manifest.held_out["tag"]["blend"].mean_average_precision == pytest.approx(measured, abs=0.04)


def test_an_images_scores_do_not_depend_on_its_batch(model):
    np.testing.assert_allclose(
        model.predict_scores(select_features(TEST.features, [7]))[0], model.predict_scores(TEST.features)[7], atol=1e-4
    )


def test_lists_are_ranked_cut_and_accepted_by_each_labels_threshold(model):
    answer = build_annotation(model, select_features(TEST.features, [0]), AnnotationOptions(top_k=1000))
    assert (len(answer.concepts), len(answer.tags)) == (6, 40)
    scores = [scored.score for scored in answer.tags]
    assert scores == sorted(scores, reverse=True)
    for scored in answer.tags:
        assert scored.accepted == (scored.score >= model.labels[model.get_column("tag", scored.label)].threshold)
    assert (
        build_annotation(
            model, select_features(TEST.features, [0]), AnnotationOptions(top_k=1000, min_score=scores[3])
        ).tags
        == answer.tags[:4]
    )


def test_a_known_tag_is_left_out_in_any_spelling(model):
    best = build_annotation(model, select_features(TEST.features, [0])).tags[0].label
    for method in METHODS:
        answer = build_annotation(
            model,
            select_features(TEST.features, [0]),
            AnnotationOptions(top_k=100, method=method, tags=(f" {best.upper()}", "unheard of")),
        )
        assert len(answer.tags) == 39
        assert best not in [scored.label for scored in answer.tags]


def test_only_the_asked_labels_are_scored_and_free_text_needs_the_encoder(model):
    answer = build_annotation(
        model, select_features(TEST.features, [0]), AnnotationOptions(labels=("T00003", "c00001", "t00003"))
    )
    assert (sorted(scored.label for scored in answer.tags), answer.concepts) == (["c00001", "t00003"], [])
    with pytest.raises(UsageError, match=r"'zebra'.*siglip"):
        build_annotation(model, select_features(TEST.features, [0]), AnnotationOptions(labels=("zebra",)))


def test_feedback_wins_over_the_model(model):
    best = build_annotation(model, select_features(TEST.features, [0])).tags[0].label
    feedback = {Label("tag", best.upper()): False, Label("tag", "Rex"): True}
    tags = build_annotation(model, select_features(TEST.features, [0]), AnnotationOptions(top_k=100), feedback).tags
    assert [(scored.label, scored.score, scored.accepted) for scored in (tags[0], tags[-1])] == [
        ("Rex", 1, True),
        (best, 0, False),
    ]


def test_a_refit_keeps_the_hyperparameters_and_gives_the_same_model(model, fit):
    again = fit(TRAINING, previous=model)
    assert again.manifest.hyperparameters == model.manifest.hyperparameters
    np.testing.assert_allclose(again.predict_scores(TEST.features), model.predict_scores(TEST.features), atol=1e-5)
    assert detect_regression(again, model) is None


def test_a_few_edits_are_learned_without_validating_again_until_they_add_up(model, fit, monkeypatch):
    monkeypatch.setattr(validation, "_MIN_ROWS_TO_REUSE", 100)
    labels = TRAINING.present.toarray()
    rows = np.flatnonzero(labels[:, 20] == 0)

    labels[rows[:8], 20] = 1
    few = fit(create_collection(TRAINING.features, TRAINING.labels, labels), previous=model)
    assert set(model.load_held_out().hashes) - set(few.load_held_out().hashes) == {
        TRAINING.identities[row] for row in rows[:8]
    }
    assert few.labels[20].count == model.labels[20].count + 8
    assert (
        few.predict_scores(TRAINING.features)[rows[:8], 20] > model.predict_scores(TRAINING.features)[rows[:8], 20]
    ).all()

    labels[rows[8:16], 20] = 1
    assert (
        len(fit(create_collection(TRAINING.features, TRAINING.labels, labels), previous=few).load_held_out().hashes)
        == 600
    )


def test_a_version_from_shuffled_labels_is_clearly_worse_and_not_the_reverse(model, fit):
    shuffled = fit(
        create_collection(
            TRAINING.features, TRAINING.labels, np.random.default_rng(0).permutation(TRAINING.present.toarray())
        ),
        previous=model,
    )
    assert model.version in detect_regression(shuffled, model)
    assert detect_regression(model, shuffled) is None
    assert "hard to tell" in format_held_out_summary(shuffled)
