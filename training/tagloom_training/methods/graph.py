"""The content links: one sparse neighbor graph, which serves U-C2MR and MPMF."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array, diags_array

from tagloom.arrays import FloatArray, IntArray, make_row_slices, normalize_rows
from tagloom.model.space import Landmarks, Neighbors
from tagloom_training.methods.linear_algebra import compute_leading_eigenpairs, fit_ridge_regression
from tagloom_training.methods.targets import Targets, sample_rows

MAX_LANDMARKS = 5_000
_MAX_METRIC_ROWS = 20_000
_LEARNED_DIRECTIONS = 128
_POINT_SIZE = 256
_LAPLACIAN_NEIGHBORS = 10


@dataclass(frozen=True)
class GraphSettings:
    """The similarity of two images."""

    stored_names: ClassVar = {"learned_share": "learned_fraction"}

    learned_fraction: float = 0.5
    """The fraction of the metric that is learned from the labels; the rest is Euclidean."""
    temperature: float = 0.07
    neighbors: int = 30


@dataclass(frozen=True)
class NeighborGraph:
    """The landmarks, their links to each other, and their labels of each kind."""

    landmarks: Landmarks
    neighbors: Neighbors
    kinds: list[Targets]


def compute_label_directions(vectors: FloatArray, kinds: Sequence[Targets], random: np.random.Generator) -> FloatArray:
    """Return features x directions: those along which the labels vary, by a strongly regularised ridge regression."""
    rows = sample_rows(kinds, _MAX_METRIC_ROWS, random)
    vectors = vectors[rows]
    parts = []
    for targets in (kind.select_rows(rows) for kind in kinds if kind.label_count):
        part = fit_ridge_regression(vectors[targets.annotated], targets.present[targets.annotated], shrinkage=1.0)[0]
        part *= targets.priors**-0.25
        parts.append(part / max(float(np.linalg.norm(part)), 1e-9))
    coefficients = np.hstack(parts)
    directions: FloatArray
    if coefficients.shape[1] < len(coefficients):
        squares, mixes = compute_leading_eigenpairs(coefficients.T @ coefficients, _LEARNED_DIRECTIONS)
        directions = coefficients @ mixes / np.sqrt(squares + 1e-7)
    else:
        squares, directions = compute_leading_eigenpairs(coefficients @ coefficients.T, _LEARNED_DIRECTIONS)
    # The power flattens the spectrum, so that rare labels' directions count as well as the most common.
    learned: FloatArray = directions * squares**0.25
    return learned


def fit_landmarks(
    vectors: FloatArray, kinds: Sequence[Targets], settings: GraphSettings, seed: int
) -> tuple[Landmarks, IntArray]:
    """Learn the metric, and select up to `MAX_LANDMARKS` images. Return the landmarks and their rows."""
    random = np.random.default_rng(seed)
    rows = sample_rows(kinds, MAX_LANDMARKS, random, include_unlabeled=True)
    selected = vectors[rows]
    learned = compute_label_directions(vectors, kinds, random)
    learned /= max(float(np.linalg.norm(learned)), 1e-9)
    # Everything but the points themselves follows from the Gram matrix, which is cheaper than images x features.
    gram = selected.T @ selected
    learned *= min(float(np.trace(gram) / max(np.vdot(learned, gram @ learned), 1e-18)) ** 0.5, 100)
    metric = settings.learned_fraction * (learned @ learned.T)
    metric[np.diag_indices_from(metric)] += 1 - settings.learned_fraction
    projection = np.linalg.cholesky(metric)
    projection = projection @ compute_leading_eigenpairs(projection.T @ gram @ projection, _POINT_SIZE)[1]
    return Landmarks(projection, normalize_rows(selected @ projection), settings.neighbors, settings.temperature), rows


def build_graph(vectors: FloatArray, kinds: Sequence[Targets], settings: GraphSettings, seed: int = 0) -> NeighborGraph:
    """Link the landmarks. Each other labeled image adds its labels to those of its nearest landmark."""
    landmarks, rows = fit_landmarks(vectors, kinds, settings, seed)
    others = np.setdiff1d(np.flatnonzero(np.logical_or.reduce([kind.informative for kind in kinds])), rows)
    nearest = replace(landmarks, neighbor_count=1)
    groups = [np.arange(len(rows))] + [
        nearest.find_neighbors(nearest.project(vectors[others[part]])).indices[:, 0]
        for part in make_row_slices(len(others), vectors.shape[1])
    ]
    members = np.concatenate([rows, others])
    pooled = [kind.select_rows(members).pool_rows(np.concatenate(groups), len(rows)) for kind in kinds]
    return NeighborGraph(landmarks, landmarks.find_neighbors(landmarks.points, exclude_self=True), pooled)


def build_similarity_matrix(neighbors: Neighbors, count: int | None = None) -> csr_array:
    """Return `Q`: landmarks x landmarks, each row holding the weights of its `count` nearest."""
    columns, weights = neighbors.indices[:, :count], neighbors.weights[:, :count]
    starts = np.arange(0, columns.size + 1, columns.shape[1])
    return csr_array((weights.flatten(), columns.flatten(), starts), shape=(len(columns),) * 2)


def build_content_laplacian(neighbors: Neighbors) -> csr_array:
    """Return `L = D - Q` (Qi et al., eq. 9) of the graph made symmetric, scaled to a mean degree of one."""
    weights = build_similarity_matrix(neighbors, _LAPLACIAN_NEIGHBORS)
    weights = weights + weights.T
    degrees = weights.sum(axis=1)
    return csr_array((diags_array(degrees) - weights) * (1 / degrees.mean()), dtype=neighbors.weights.dtype)
