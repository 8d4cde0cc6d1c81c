"""Both convex methods, against their objectives as the paper writes them: dense, and sharing no code with ours."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse import csr_array

from tagloom.model.scorers import ScorerInputs
from tagloom_training.methods import s_c2mr, u_c2mr
from tagloom_training.methods.graph import GraphSettings, build_content_laplacian, build_graph
from tagloom_training.methods.linear_algebra import shrink_singular_values
from tests.methods.problems import (
    compute_finite_differences,
    compute_map,
    make_clusters,
    make_empty_targets,
    make_targets,
)


def compute_nuclear_norm(matrix):
    return np.linalg.svd(matrix, compute_uv=False).sum()


def find_independent_optimum(smooth, shape, penalty, extra=0):
    """BFGS on numerical gradients, using |W|_* = min (|U|^2 + |V|^2) / 2 over W = U V'."""
    rank = min(shape)

    def objective(flat):
        left, right, rest = np.split(flat, [shape[0] * rank, sum(shape) * rank])
        product = left.reshape(-1, rank) @ right.reshape(-1, rank).T
        return smooth(product, rest) + penalty * (left @ left + right @ right) / 2

    start = 0.3 * np.random.default_rng(0).standard_normal(sum(shape) * rank + extra)
    return minimize(objective, start, method="BFGS").fun


def make_equation_18(vectors, labels, annotated, context, eta):
    shared = context @ context.T
    laplacian = np.diag(shared.sum(axis=1)) - shared

    def smooth(weights, intercepts):
        margins = (2 * labels - 1) * (vectors @ weights + intercepts)
        return np.log1p(np.exp(-margins))[annotated].sum() + eta * np.trace(
            weights.T @ vectors.T @ laplacian @ vectors @ weights
        )

    return smooth


@pytest.mark.parametrize("shape", [(7, 3), (3, 7)])
def test_shrinking_agrees_with_a_full_svd(shape):
    matrix = np.random.default_rng(0).standard_normal(shape)
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    amount = values[1] + 0.1
    np.testing.assert_allclose(
        shrink_singular_values(matrix, amount), left * np.maximum(values - amount, 0) @ right, atol=1e-10
    )


def test_the_supervised_gradient_matches_finite_differences_of_the_papers_objective():
    vectors, labels = make_clusters(30)
    context = (np.random.default_rng(1).random((30, 5)) < 0.3).astype(float)
    paper = make_equation_18(vectors, labels, slice(20), context, eta=0.02)
    ours = s_c2mr.make_smooth_objective(
        np.hstack([vectors, np.ones((30, 1))]),
        make_targets(labels, slice(20)),
        0.02 * s_c2mr.compute_context_gram(vectors, csr_array(context)),
        np.random.default_rng(0),
    )
    point = np.random.default_rng(2).standard_normal((7, 4))
    value, gradient = ours(point)
    assert value == pytest.approx(paper(point[:-1], point[-1]))
    np.testing.assert_allclose(
        gradient, compute_finite_differences(lambda at: paper(at[:-1], at[-1]), point), atol=1e-6
    )


def test_sampling_a_large_problem_leaves_the_loss_unbiased(monkeypatch):
    vectors, labels = make_clusters(400)
    point = np.random.default_rng(2).standard_normal((6, 4))
    exact = s_c2mr.make_logistic_loss(vectors, make_targets(labels), np.random.default_rng(0))(point)[0]
    for name, size in ("_MAX_DENSE_CELLS", 1), ("_MIN_DENSE_ROWS", 100), ("_MAX_SPARSE_CELLS", 100):
        monkeypatch.setattr(s_c2mr, name, size)
    sampled = [
        s_c2mr.make_logistic_loss(vectors, make_targets(labels), np.random.default_rng(seed))(point)[0]
        for seed in range(200)
    ]
    assert np.std(sampled) > 1
    assert np.mean(sampled) == pytest.approx(exact, rel=0.01)


def test_s_c2mr_reaches_the_optimum_that_an_independent_solver_finds():
    vectors, labels = make_clusters(40)
    context = csr_array((np.random.default_rng(1).random((40, 5)) < 0.3).astype(float))
    known = make_targets(labels, slice(30))
    settings = s_c2mr.SC2MRSettings(context=0.3, low_rank=0.5, steps=2000, tolerance=1e-9)
    gram, mu = s_c2mr.compute_penalties(vectors, known, context, settings)
    eta = np.trace(gram) / np.trace(s_c2mr.compute_context_gram(vectors, context))
    paper = make_equation_18(vectors, labels, slice(30), context.toarray(), eta)

    weights = s_c2mr.solve_s_c2mr(vectors, known, context, settings)

    reached = paper(weights.coefficients, weights.intercepts) + mu * compute_nuclear_norm(weights.coefficients)
    assert reached == pytest.approx(find_independent_optimum(paper, (6, 4), mu, extra=4), rel=1e-5)


def test_tags_on_unlabelled_images_help_s_c2mr():
    vectors, labels = make_clusters(600, size=30, noise=0.35)
    seen, new = slice(400), slice(400, None)

    def measure_quality(context):
        settings = s_c2mr.SC2MRSettings(context=context, steps=300)
        weights = s_c2mr.solve_s_c2mr(
            vectors[seen], make_targets(labels[seen], slice(12)), csr_array(labels[seen]), settings
        )
        return compute_map(weights.predict(ScorerInputs(vectors[new])), labels[new])

    # The tags' Laplacian penalises what varies within a tag, so a dimension of noise that it shares is needed.
    vectors[:, :5] += 0.6 * np.random.default_rng(3).standard_normal((600, 5))
    assert measure_quality(1.0) > measure_quality(0.0) + 0.05


@pytest.fixture
def completion():
    vectors, labels = make_clusters(14, clusters=3)
    known = make_targets(labels, slice(9))
    graph = build_graph(vectors, [make_empty_targets(vectors), known], GraphSettings(neighbors=4))
    laplacian, links = build_content_laplacian(graph.neighbors), known.present.toarray()

    def equation_12(estimate, _=None):
        return np.square(links - estimate)[:9].sum() + 0.7 * np.trace(estimate.T @ laplacian.toarray() @ estimate)

    return links, known.annotated, laplacian, equation_12


def test_the_unsupervised_gradient_matches_finite_differences_of_the_papers_objective(completion):
    links, tagged, laplacian, paper = completion
    point = np.random.default_rng(0).standard_normal(links.shape)
    value, gradient = u_c2mr.make_smooth_objective(links, tagged, 0.7 * laplacian)(point)
    assert value == pytest.approx(paper(point))
    np.testing.assert_allclose(gradient, compute_finite_differences(paper, point), atol=1e-6)


def test_u_c2mr_reaches_the_optimum_that_an_independent_solver_finds(completion):
    links, tagged, laplacian, paper = completion
    settings = u_c2mr.UC2MRSettings(content=0.7, low_rank=0.8, steps=3000, tolerance=1e-10)
    estimate = u_c2mr.complete_links(links, tagged, laplacian, settings)
    reached = paper(estimate) + 0.8 * compute_nuclear_norm(estimate)
    assert reached == pytest.approx(find_independent_optimum(paper, links.shape, 0.8), rel=1e-5)


def test_content_links_carry_tags_to_untagged_images():
    vectors, labels = make_clusters(200, noise=0.15)
    known = make_targets(labels, slice(12))
    laplacian = build_content_laplacian(
        build_graph(vectors, [make_empty_targets(vectors), known], GraphSettings()).neighbors
    )

    def measure_quality(content):
        estimate = u_c2mr.complete_links(
            known.present.toarray(), known.annotated, laplacian, u_c2mr.UC2MRSettings(content)
        )
        return compute_map(estimate[12:], labels[12:])

    assert measure_quality(0.0) < 0.4
    assert measure_quality(0.3) > 0.9
