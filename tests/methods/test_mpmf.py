from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from tagloom.model.scorers import ScorerInputs
from tagloom_training.methods import TrainingSet
from tagloom_training.methods.graph import GraphSettings, build_graph
from tagloom_training.methods.mpmf import Factors, MpmfSettings, build_objective, compute_word_correlations, fit_mpmf
from tests.methods.problems import (
    compute_finite_differences,
    compute_map,
    make_clusters,
    make_empty_targets,
    make_targets,
)


@pytest.fixture
def objective_and_factors():
    vectors, concepts = make_clusters(12, clusters=3)
    tags = (np.random.default_rng(1).random((12, 4)) < 0.4).astype(float)
    graph = build_graph(vectors, [make_targets(concepts, slice(9)), make_targets(tags)], GraphSettings(neighbors=3))
    random = np.random.default_rng(2)
    factors = Factors(*(random.standard_normal((count, 3)) for count in (7, 12, 7, 12)))
    return build_objective(graph, MpmfSettings(correlation=0.7, similarity=0.4, shrinkage=0.1)), factors


def evaluate_equation_6(problem, factors):
    def error(relation, products):
        cells = relation.cells.toarray()
        weights = np.where(cells > 0, 1, relation.zero_weight * relation.annotated[:, None])
        return (weights * np.square(cells - expit(products))).sum()

    words, images, contexts, links = factors
    return (
        error(problem.words[0], images @ words[:3].T)
        + error(problem.words[1], images @ words[3:].T)
        + 0.7 * error(problem.correlations, words @ contexts.T)
        + 0.4 * error(problem.similarities, images @ links.T)
        + 0.1 * sum(np.square(factor).sum() for factor in factors)
    ) / 2


@pytest.mark.parametrize("name", Factors._fields)
def test_the_gradient_matches_finite_differences_of_the_papers_objective(objective_and_factors, name):
    problem, factors = objective_and_factors
    expected = compute_finite_differences(
        lambda at: evaluate_equation_6(problem, factors._replace(**{name: at})), getattr(factors, name)
    )
    np.testing.assert_allclose(
        getattr(problem.compute_gradient(factors, np.random.default_rng(0)), name), expected, atol=1e-7
    )


def test_sampled_zeros_give_the_exact_gradient_on_average(objective_and_factors):
    problem, factors = objective_and_factors
    random = np.random.default_rng(0)
    whole = replace(problem.similarities, zero_weight=1.0)
    draws = [replace(whole, sampled=4).compute_gradients(factors.images, factors.links, random)[0] for _ in range(1500)]
    assert np.std(draws, axis=0).mean() > 0.05
    np.testing.assert_allclose(
        np.mean(draws, axis=0), whole.compute_gradients(factors.images, factors.links, random)[0], atol=0.05
    )


def test_word_correlation_is_the_share_of_a_words_images_that_have_the_other():
    labels = np.array([[1, 1], [1, 0], [1, 0], [1, 0]], dtype=float)
    np.testing.assert_allclose(compute_word_correlations([make_targets(labels)]).toarray(), [[1, 0.25], [1, 1]])


def test_image_similarity_carries_words_to_untagged_images():
    vectors, labels = make_clusters(200, size=20, noise=0.15)
    data = TrainingSet(vectors, [make_empty_targets(vectors), make_targets(labels, slice(12))])

    def measure_quality(similarity):
        weights = fit_mpmf(data, MpmfSettings(similarity=similarity, shrinkage=0.05, rank=8, steps=150))
        return compute_map(weights.image_factors[12:] @ weights.word_factors.T, labels[12:])

    assert measure_quality(1.0) > measure_quality(0.0) + 0.3


def test_a_known_tag_refines_the_fold_in():
    vectors, _ = make_clusters(300, clusters=1)
    side = np.random.default_rng(0).random(300) < 0.5  # Nothing in the picture tells the two pairs of tags apart.
    labels = np.stack([side, side, ~side, ~side], axis=1).astype(float)
    data = TrainingSet(vectors[:250], [make_empty_targets(vectors[:250]), make_targets(labels[:250])])
    scorer, inputs = fit_mpmf(data, MpmfSettings()), ScorerInputs(vectors[250:], data.graph.landmarks)
    plain, refined = scorer.predict(inputs), scorer.predict(replace(inputs, known_columns=np.array([0])))
    assert (plain[:, 1] > plain[:, 2]).mean() < 0.75
    assert (refined[:, 1] > refined[:, 2]).mean() > 0.9
