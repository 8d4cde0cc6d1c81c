"""Kernel ridge regression, solved as a Gaussian process so that feedback on single cells can be added exactly.

A ~ prior + slope * name mean + GP(k),  k(x, y) = exp(-sharpness |x - y|^2 / 2)
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, make_row_slices
from tagloom.labels import LABEL_KINDS
from tagloom.model.names import NamePrior
from tagloom.model.scorers.kernel_ridge import KernelRidgeScorer, compute_gaussian_kernel
from tagloom_training.methods.base import MethodSpec, TrainingSet
from tagloom_training.methods.targets import Targets, get_cell_rows, sample_rows

MAX_ANCHORS = 5_000
_SLOPE_SHRINKAGE = 500
"""A label's name slope stays near the shared slope until it has about this many times its noise as evidence."""
_FEEDBACK_NOISE = 0.05
"""Feedback is nearly certain: about a sixth of the default noise of an annotated cell."""
_FEEDBACK_BATCH_SIZE = 2_000


@dataclass(frozen=True)
class KernelRidgeSettings:
    """The kernel's sharpness, and the noise (ridge penalty) of the concepts and of the tags."""

    sharpness: float = 1.5
    noise: tuple[float, ...] = (0.3, 0.3)


@dataclass(frozen=True)
class _Regression:
    """The regression of one kind of label."""

    vectors: FloatArray
    anchor_rows: IntArray
    targets: Targets
    sharpness: float
    noise: float
    name_prior: NamePrior | None
    embeddings: FloatArray | None

    def compute_kernel(self, rows: IntArray, columns: IntArray) -> FloatArray:
        left = self.vectors[rows]
        # NumPy computes the product of a matrix and its own transpose in half the time.
        return compute_gaussian_kernel(left, left if rows is columns else self.vectors[columns], self.sharpness)

    def compute_name_means(self, rows: IntArray) -> FloatArray | None:
        if self.name_prior is None or self.embeddings is None or not len(rows):
            return None
        return self.name_prior.compute_means(self.name_prior.compute_z_scores(self.embeddings[rows]))


@dataclass(frozen=True)
class _Solution:
    dual: FloatArray
    intercepts: FloatArray
    slopes: FloatArray
    compute_gain: Callable[[IntArray], FloatArray]
    """Rows -> anchors x rows: the posterior covariance with those rows, as dual coefficients."""


def fit_kernel_ridge(data: TrainingSet, settings: KernelRidgeSettings) -> KernelRidgeScorer:
    """Fit every label.

    The solution is exact when every labeled image is an anchor. Past `MAX_ANCHORS` all images still count, by
    Nystrom's method, and the name prior is omitted, because it adds little to so many examples.
    """
    uses_metric = data.embeddings is None
    vectors = data.graph.landmarks.project(data.vectors) if uses_metric else data.vectors
    rows, solutions = sample_rows(data.kinds, MAX_ANCHORS, np.random.default_rng(data.seed)), []
    for kind, targets, _ in data.list_kinds():
        noise, name_prior = settings.noise[LABEL_KINDS.index(kind)], data.name_priors.get(kind)
        regression = _Regression(vectors, rows, targets, settings.sharpness, noise, name_prior, data.embeddings)
        is_exact = targets.informative[rows].sum() == targets.informative.sum()
        solutions.append(_solve_exactly(regression) if is_exact else _solve_nystrom(regression))
        _condition_on_feedback(solutions[-1], regression)
    dual, intercepts, slopes = (
        np.hstack(part) for part in zip(*((s.dual, s.intercepts, s.slopes) for s in solutions), strict=True)
    )
    return KernelRidgeScorer(vectors[rows], settings.sharpness, dual, None, intercepts, slopes, uses_metric)


def _solve_exactly(regression: _Regression) -> _Solution:
    """`(K + noise I)^-1 (A - mean)`, where the mean is each label's frequency plus a multiple of its name mean."""
    anchor_rows, targets = regression.anchor_rows, regression.targets
    is_annotated = targets.annotated[anchor_rows]
    rows = anchor_rows[is_annotated]
    system = regression.compute_kernel(rows, rows)
    system[np.diag_indices_from(system)] += regression.noise
    factor = cho_factor(system.T, overwrite_a=True, check_finite=False)
    centered = targets.present[rows].toarray() - targets.priors
    solved = cho_solve(factor, centered, check_finite=False)
    slopes, intercepts = np.zeros_like(targets.priors), targets.priors
    if regression.name_prior is not None and (names := regression.compute_name_means(rows)) is not None:
        reliability, name_offsets = regression.name_prior.reliability, names.mean(axis=0)
        names -= name_offsets
        solved_names = cho_solve(factor, names, check_finite=False)
        # Generalised least squares for each label, shrunk toward the slope of all reliable names (prior: 0.5).
        covariance, variance = np.vecdot(solved_names.T, centered.T), np.vecdot(solved_names.T, names.T)
        shared_slope = (reliability @ covariance + 0.05) / (reliability @ variance + 0.1)
        shrinkage = _SLOPE_SHRINKAGE * np.vecdot(solved.T, centered.T) / len(rows) + 1e-3
        slopes = reliability * np.clip((covariance + shrinkage * shared_slope) / (variance + shrinkage), 0, 2)
        solved -= slopes * solved_names
        intercepts = intercepts - slopes * name_offsets
    dual = np.zeros((len(anchor_rows), targets.label_count), dtype=system.dtype)
    dual[is_annotated] = solved

    def compute_gain(feedback_rows: IntArray) -> FloatArray:
        gain = np.zeros((len(anchor_rows), len(feedback_rows)), dtype=dual.dtype)
        gain[is_annotated] = -cho_solve(factor, regression.compute_kernel(rows, feedback_rows), check_finite=False)
        gain[np.searchsorted(anchor_rows, feedback_rows), np.arange(len(feedback_rows))] += 1
        return gain

    return _Solution(dual, intercepts, slopes, compute_gain)


def _solve_nystrom(regression: _Regression) -> _Solution:
    """`(K_mn K_nm + noise K_mm)^-1 K_mn (A - priors)`, accumulated over row blocks."""
    anchor_rows, targets, noise = regression.anchor_rows, regression.targets, regression.noise
    rows, dtype = np.flatnonzero(targets.annotated), regression.vectors.dtype
    system = regression.compute_kernel(anchor_rows, anchor_rows).astype(np.float64)
    # Kernel values share a large common part. It is summed separately, or float32 would lose the remainder.
    center = system.mean(axis=0).astype(dtype)
    system *= noise
    totals = np.zeros(len(anchor_rows))
    moments = np.zeros((targets.label_count, len(anchor_rows)), dtype=dtype)
    for part in make_row_slices(len(rows), len(anchor_rows), cells=20_000_000):
        kernel = regression.compute_kernel(rows[part], anchor_rows)
        kernel -= center
        system += kernel.T @ kernel
        totals += kernel.sum(axis=0, dtype=np.float64)
        moments += targets.present[rows[part]].T @ kernel
    system += np.outer(totals + len(rows) * center.astype(np.float64), center)
    system += np.outer(center, totals)
    system[np.diag_indices_from(system)] += 1e-3 * noise + 1e-7 * len(rows)  # Jitter for the rounding of the sums.
    factor = cho_factor(system.T, overwrite_a=True, check_finite=False)

    residual_sums = targets.present[rows].sum(axis=0) - len(rows) * targets.priors.astype(np.float64)
    dual = np.zeros((len(anchor_rows), targets.label_count), dtype=dtype)
    for labels in make_row_slices(targets.label_count, len(anchor_rows), cells=5_000_000):
        right = moments[labels].T + np.outer(center, residual_sums[labels]) - np.outer(totals, targets.priors[labels])
        dual[:, labels] = cho_solve(factor, right, check_finite=False)

    def compute_gain(feedback_rows: IntArray) -> FloatArray:
        return noise * cho_solve(factor, regression.compute_kernel(anchor_rows, feedback_rows).astype(np.float64))

    return _Solution(dual, targets.priors, np.zeros_like(targets.priors), compute_gain)


def _condition_on_feedback(solution: _Solution, regression: _Regression) -> None:
    """Update each label's dual in place with its own accepted and rejected images, as nearly noiseless points."""
    feedback = csr_array(regression.targets.feedback.T)
    feedback_labels = get_cell_rows(feedback)
    for part in make_row_slices(feedback.nnz, 1, cells=_FEEDBACK_BATCH_SIZE):
        labels, rows = feedback_labels[part], feedback.indices[part]
        residuals = (feedback.data[part] > 0) - solution.intercepts[labels]
        if (names := regression.compute_name_means(rows)) is not None:
            residuals -= solution.slopes[labels] * names[np.arange(len(rows)), labels]
        gains, kernel = solution.compute_gain(rows), regression.compute_kernel(rows, regression.anchor_rows)
        for label in np.unique(labels):
            selected = labels == label
            errors = residuals[selected] - kernel[selected] @ solution.dual[:, label]
            covariance = kernel[selected] @ gains[:, selected] + _FEEDBACK_NOISE * np.eye(len(errors))
            solution.dual[:, label] += gains[:, selected] @ np.linalg.solve(covariance, errors)


# Its settings are tuned together with the block weights, by the closed form of the leave-one-out error.
SPEC = MethodSpec(KernelRidgeScorer, fit_kernel_ridge, KernelRidgeSettings())
