import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score

from tagloom_training.metrics import (
    PerLabelMetrics,
    compute_average_precisions,
    compute_calibration_error,
    select_top_labels,
)


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([0, 1, 6]))
def test_average_precision_matches_scikit_learn_including_ties(seed, count, digits):
    generator = np.random.default_rng(seed)
    scores, truth = generator.random((count, 4)).round(digits), generator.random((count, 4)) < 0.3
    expected = [
        average_precision_score(labels, scores[:, column]) if labels.any() else np.nan
        for column, labels in enumerate(truth.T)
    ]
    np.testing.assert_allclose(compute_average_precisions(scores, csr_array(truth)), expected)


def test_f1_is_the_harmonic_mean_of_the_means_and_a_label_never_returned_has_precision_0():
    scores = np.array([[0.9, 0.1, 0.0], [0.8, 0.2, 0.0], [0.1, 0.7, 0.0]])
    truth = np.array([[1, 0, 0], [0, 1, 0], [0, 1, 1]], dtype=bool)
    metrics = PerLabelMetrics.from_predictions(select_top_labels(scores, 1), truth)
    assert (list(metrics.precision), list(metrics.recall)) == ([0.5, 1, 0], [1, 0.5, 0])
    assert metrics.f1 == pytest.approx(0.5)


def test_calibration_error_weights_each_bin_by_its_size_and_skips_scores_below_a_tenth():
    scores, truth = np.array([0.05, 0.25, 0.25, 1.0, 0.9]), np.array([1, 1, 0, 1, 0], dtype=bool)
    assert compute_calibration_error(scores, truth) == pytest.approx(((0.5 + 0.9) / 4, 2 / 3))
