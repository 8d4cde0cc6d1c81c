from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from tagloom.model.scorers import ScorerInputs
from tagloom_training.methods import TrainingSet, graph, kernel_ridge
from tests.methods.problems import compute_map, make_clusters, make_empty_targets, make_targets


def fit_scorer(vectors, targets):
    data = TrainingSet(vectors, [targets, make_empty_targets(vectors)], embeddings=vectors)
    return kernel_ridge.fit_kernel_ridge(data, kernel_ridge.KernelRidgeSettings(sharpness=2.0))


def test_feedback_on_single_cells_gives_the_exact_gaussian_process_of_each_label():
    vectors, labels = make_clusters(60)
    feedback = np.zeros_like(labels)
    feedback[[45, 46, 3], [1, 1, 1]] = 1, -1, -1
    known = replace(make_targets(labels, slice(40)), feedback=csr_array(feedback))

    scores = fit_scorer(vectors, known).predict(ScorerInputs(vectors[50:]))

    for label, rows, verdicts in (0, [], []), (1, [45, 46, 3], [1, 0, 0]):
        process = GaussianProcessRegressor(RBF(2**-0.5), alpha=np.r_[[0.3] * 40, [0.05] * len(rows)], optimizer=None)
        process.fit(vectors[[*range(40), *rows]], np.r_[labels[:40, label], verdicts] - known.priors[label])
        np.testing.assert_allclose(scores[:, label], process.predict(vectors[50:]) + known.priors[label], atol=1e-8)


def test_a_collection_with_more_images_than_anchors_still_learns_from_all(monkeypatch):
    vectors, labels = make_clusters(1300, size=4, dtype=np.float32)
    exact = fit_scorer(vectors[:1000], make_targets(labels[:1000]))
    monkeypatch.setattr(kernel_ridge, "MAX_ANCHORS", 150)
    capped = fit_scorer(vectors[:1000], make_targets(labels[:1000]))
    assert len(capped.anchors) == 150
    assert (
        np.abs(capped.predict(ScorerInputs(vectors[1000:])) - exact.predict(ScorerInputs(vectors[1000:]))).mean() < 0.01
    )


def test_images_that_are_not_landmarks_lend_their_labels_to_the_nearest(monkeypatch):
    vectors, labels = make_clusters(2000, noise=0.1, dtype=np.float32)
    visible = np.where(np.random.default_rng(0).random((2000, 1)) < 0.4, np.roll(labels, 1, axis=1), labels)
    monkeypatch.setattr(graph, "MAX_LANDMARKS", 24)
    built = graph.build_graph(
        vectors, [make_empty_targets(vectors), make_targets(visible)], graph.GraphSettings(neighbors=1)
    )
    pooled = built.kinds[1].present.toarray()
    assert pooled.sum(axis=1) == pytest.approx(np.ones(24))
    links = built.landmarks.find_neighbors(built.landmarks.project(vectors))
    assert compute_map(links.average_rows(pooled), labels) > 0.9
