"""S-C2MR, supervised context-and-content retrieval (Qi et al. 2012, eq. 17).

min over W, b:  sum h(Y * (F W + b)) + eta tr(W' F' K F W) + mu |W|_*
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, make_row_slices, sigmoid, softplus
from tagloom.model.scorers import LinearScorer
from tagloom_training.methods.base import MethodSpec, TrainingSet
from tagloom_training.methods.linear_algebra import (
    SmoothObjective,
    compute_principal_directions,
    fit_ridge_regression,
    minimize_proximal,
)
from tagloom_training.methods.targets import Targets, compute_cell_products, get_cell_rows, replace_values, sample_rows

_MAX_DIRECTIONS = 256
"""Nearly all of a low-rank `W` lies in these principal directions: more change held-out mAP by under .01."""
_MAX_LOGIT = 80
"""Keeps `exp` finite in float32."""
_MAX_DENSE_CELLS = 6_000_000
_MIN_DENSE_ROWS = 2_000
_MAX_SPARSE_CELLS = 250_000
_MAX_START_ROWS = 20_000
_START_SHRINKAGE, _MAX_START_DEVIATION = 0.3, 0.7
"""The ridge penalty of the start, and the limit on its logits' standard deviation. Chosen on held-out training rows."""


@dataclass(frozen=True)
class SC2MRSettings:
    """Both weights are relative, so that one grid suits every collection."""

    context: float = 0.0
    """`eta`, once `F' K F` is scaled to the trace of `F' F` over the annotated rows."""
    low_rank: float = 0.07
    """`mu`, as a fraction of the largest singular value that the loss's gradient would have if labels were noise."""
    steps: int = 12
    tolerance: float = 1e-3


def compute_context_gram(vectors: FloatArray, context: csr_array) -> FloatArray:
    """Return `F' K F` for `K = diag(A A' 1) - A A'` (eq. 16), without ever forming images x images."""
    degrees = context @ context.sum(axis=0)
    gram = np.zeros((vectors.shape[1],) * 2, dtype=vectors.dtype)
    for rows in make_row_slices(*vectors.shape):
        gram += vectors[rows].T @ (degrees[rows, None] * vectors[rows])
    tag_sums = context.T @ vectors
    gram -= tag_sums.T @ tag_sums
    return gram


def make_logistic_loss(vectors: FloatArray, targets: Targets, random: np.random.Generator) -> SmoothObjective:
    """Return `sum h(Y * (F W))` with `theta = 1` (eq. 15), over the annotated rows and the cells that feedback names.

    When images x labels is large, the zeros come from a sample of the rows, and the ones of the most common labels
    from a sample of their cells, each weighted up so that the sum is unbiased.
    """
    annotated = np.flatnonzero(targets.annotated)
    sample_size = min(len(annotated), max(_MIN_DENSE_ROWS, _MAX_DENSE_CELLS // targets.label_count))
    sample = np.sort(random.choice(annotated, sample_size, replace=False))
    zero_weight = len(annotated) / max(sample_size, 1)
    dense, positive_cells = vectors[sample], targets.present[sample].nonzero()

    cells = targets.get_observed_cells()
    fractions = np.minimum(1, _compute_count_cap(targets.counts, _MAX_SPARSE_CELLS) / np.maximum(targets.counts, 1))[
        cells.indices
    ]
    # A rejection in an annotated row counts here and among the zeros: it is stronger evidence than a missing tag.
    signed = np.where(cells.data > 0, (random.random(cells.nnz) < fractions) / fractions, -1).astype(vectors.dtype)
    cells = replace_values(cells, signed)
    cells.eliminate_zeros()
    used = np.unique(get_cell_rows(cells))
    cells, sparse = cells[used], vectors[used]

    def evaluate(weights: FloatArray) -> tuple[float, FloatArray]:
        logits = dense @ weights
        logits[positive_cells] = -_MAX_LOGIT / 2
        margins = np.sign(cells.data) * compute_cell_products(cells, sparse, np.ascontiguousarray(weights.T))
        # One exponential gives both the loss and its gradient.
        odds = np.exp(np.minimum(logits, _MAX_LOGIT, out=logits), out=logits)
        denominators = odds + 1
        odds /= denominators
        zero_loss = np.log(denominators, out=denominators).sum(axis=1).sum(dtype=float)
        value = zero_weight * zero_loss + np.abs(cells.data) @ softplus(-margins)
        slopes = replace_values(cells, -cells.data * sigmoid(-margins))
        return float(value), zero_weight * (dense.T @ odds) + (slopes.T @ sparse).T

    return evaluate


def make_smooth_objective(
    vectors: FloatArray, targets: Targets, context_gram: FloatArray, random: np.random.Generator
) -> SmoothObjective:
    """Return `B(W)` of eq. 18, given `eta F' K F`. The last column of `vectors` is constant, for the intercept."""
    loss = make_logistic_loss(vectors, targets, random)

    def evaluate(weights: FloatArray) -> tuple[float, FloatArray]:
        value, gradient = loss(weights)
        penalty_gradient = context_gram @ weights[:-1]
        gradient[:-1] += 2 * penalty_gradient
        return value + float(np.vdot(weights[:-1], penalty_gradient)), gradient

    return evaluate


def compute_penalties(
    vectors: FloatArray, targets: Targets, context: csr_array, settings: SC2MRSettings
) -> tuple[FloatArray, float]:
    """Return `eta F' K F` and `mu` in the paper's units."""
    size, priors = vectors.shape[1], targets.priors
    energy = float(np.vecdot(vectors, vectors)[targets.informative].sum())
    variance = float((priors * (1 - priors)).mean())
    gram = np.zeros((size, size), dtype=vectors.dtype)
    if settings.context:
        gram = compute_context_gram(vectors, context)
        gram *= settings.context * variance * energy / max(float(np.trace(gram)), 1e-6)
    return gram, settings.low_rank * (variance * energy) ** 0.5 * (1 + (targets.label_count / size) ** 0.5)


def solve_s_c2mr(
    vectors: FloatArray, targets: Targets, context: csr_array, settings: SC2MRSettings, seed: int = 0
) -> LinearScorer:
    """Fit one kind of label. Rows whose labels are unknown stay out of the loss, and in the context term."""
    gram, low_rank = compute_penalties(vectors, targets, context, settings)
    targets, vectors = targets.select_rows(targets.informative), vectors[targets.informative]
    # An intercept column with the scale of the largest feature converges as fast as the rest.
    constant = max(float(np.square(vectors).sum(axis=0).max() / max(len(vectors), 1)) ** 0.5, 1e-3)
    extended = np.hstack([vectors, np.full((len(vectors), 1), constant, dtype=vectors.dtype)])
    random = np.random.default_rng(seed)
    start = _fit_start(vectors, targets, random)
    start[-1] /= constant
    solution = minimize_proximal(
        make_smooth_objective(extended, targets, gram, random),
        start,
        low_rank,
        inverse_step=0.2 * constant**2 * max(len(vectors), 1),
        steps=settings.steps,
        tolerance=settings.tolerance,
        free_rows=1,
    )
    return LinearScorer(solution[:-1], solution[-1] * constant)


def fit_s_c2mr(data: TrainingSet, settings: SC2MRSettings) -> LinearScorer:
    """Solve for each kind of label, in the leading principal directions of `F`."""
    directions = compute_principal_directions(data.vectors, _MAX_DIRECTIONS)
    reduced = data.vectors @ directions
    fits = [solve_s_c2mr(reduced, targets, data.context, settings, data.seed) for _, targets, _ in data.list_kinds()]
    coefficients = directions @ np.hstack([fit.coefficients for fit in fits])
    return LinearScorer(coefficients, np.hstack([fit.intercepts for fit in fits]))


def _fit_start(vectors: FloatArray, targets: Targets, random: np.random.Generator) -> FloatArray:
    """Return (features + 1) x labels: one damped Newton step for each label, with the intercepts in the last row.

    All labels share one step size, so from zero a rare label, whose loss has little curvature, would barely move.
    """
    rows, priors = sample_rows([targets], _MAX_START_ROWS, random), targets.priors
    rows = rows[targets.annotated[rows]]
    sample, row_count = vectors[rows], max(len(rows), 1)
    weights = fit_ridge_regression(sample, targets.present[rows], _START_SHRINKAGE)[0] / (priors * (1 - priors))
    mean = sample.sum(axis=0) / row_count
    covariance = sample.T @ sample / row_count - np.outer(mean, mean)
    deviations = np.sqrt(np.vecdot(weights.T, weights.T @ covariance).clip(0))
    factors = _MAX_START_DEVIATION / np.maximum(deviations, _MAX_START_DEVIATION)
    weights *= factors
    # For normally distributed logits, the last term keeps the mean odds at the prior's.
    intercepts = np.log(priors / (1 - priors)) - mean @ weights - (factors * deviations) ** 2 / 2
    return np.vstack([weights, intercepts], dtype=vectors.dtype)


def _compute_count_cap(counts: FloatArray, total: int) -> float:
    """Return the largest cap on each count that keeps their sum within `total`."""
    ordered = np.sort(counts).astype(float)
    return float(((total - (ordered.cumsum() - ordered)) / np.arange(len(ordered), 0, -1)).max())


SPEC = MethodSpec(
    LinearScorer,
    fit_s_c2mr,
    SC2MRSettings(),
    {"low_rank": 3},
    {"context": (0.05, 4)},
    max_search_steps=3,
    uses_graph=False,
)
