"""Solvers that the methods share: eigenvectors, ridge regression, and proximal gradient with a nuclear norm."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray

type SmoothObjective = Callable[[FloatArray], tuple[float, FloatArray]]
"""A point -> the smooth term's value and gradient there."""


_MAX_SAMPLE_ROWS = 20_000


def compute_leading_eigenpairs(gram: FloatArray, count: int) -> tuple[FloatArray, FloatArray]:
    """Return the `count` largest eigenvalues of a Gram matrix, descending, and their eigenvectors as columns."""
    values, vectors = eigh(gram, driver="evd", check_finite=False)
    return np.maximum(values[: -count - 1 : -1], 0), np.ascontiguousarray(vectors[:, : -count - 1 : -1])


def compute_principal_directions(vectors: FloatArray, count: int) -> FloatArray:
    """Return features x `count`: the leading right singular vectors of `vectors`, which are not centered."""
    sample = vectors[:: max(1, len(vectors) // _MAX_SAMPLE_ROWS)]
    return compute_leading_eigenpairs(sample.T @ sample, count)[1]


def fit_ridge_regression(vectors: FloatArray, labels: csr_array, shrinkage: float) -> tuple[FloatArray, FloatArray]:
    """Return features x labels coefficients, and intercepts. The penalty is `shrinkage` x the mean eigenvalue."""
    row_count, size = max(len(vectors), 1), vectors.shape[1]
    mean = vectors.sum(axis=0) / row_count
    centered = vectors - mean
    gram = centered.T @ centered
    gram[np.diag_indices(size)] += shrinkage * np.trace(gram) / size + 1e-6
    coefficients = np.linalg.solve(gram, (labels.T @ centered).T)
    return coefficients, labels.sum(axis=0) / row_count - mean @ coefficients


def shrink_singular_values(matrix: FloatArray, amount: float) -> FloatArray:
    """Return `U (S - amount)+ V'`, the proximal map of the nuclear norm (Qi et al., theorem 1).

    It works through the Gram matrix of the shorter side, so a long matrix costs only two products.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return shrink_singular_values(matrix.T, amount).T
    squares, directions = np.linalg.eigh(matrix.T @ matrix)
    kept = squares > amount**2
    directions = directions[:, kept]
    shrunk: FloatArray = matrix @ ((directions * (1 - amount / np.sqrt(squares[kept]))) @ directions.T)
    return shrunk


def minimize_proximal(
    smooth: SmoothObjective,
    start: FloatArray,
    penalty: float,
    *,
    inverse_step: float,
    steps: int,
    tolerance: float,
    free_rows: int = 0,
) -> FloatArray:
    """Minimise `smooth(W) + penalty |W|_*`, leaving the last `free_rows` rows of `W` out of the norm.

    `inverse_step` is the paper's alpha, and an initial value. The paper multiplies it by 0.7 when the quadratic
    bound fails, which cannot converge: here it grows then, and shrinks by a tenth while the bound holds. The bound is
    checked at the next point of the momentum, whose gradient is needed anyway, so a step costs one evaluation.
    """
    penalised = len(start) - free_rows
    current = lookahead = start
    value, gradient = smooth(start)
    momentum = 1.0
    for _ in range(steps):
        candidate = lookahead - gradient / inverse_step
        candidate[:penalised] = shrink_singular_values(candidate[:penalised], penalty / inverse_step)
        advance, correction = candidate - current, candidate - lookahead
        if np.linalg.norm(correction) <= tolerance * np.linalg.norm(candidate):
            return candidate
        if np.vdot(correction, advance) < 0:
            momentum = 1.0
        next_momentum = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
        ahead = candidate + (momentum - 1) / next_momentum * advance
        ahead_value, ahead_gradient = smooth(ahead)
        move = ahead - lookahead
        bound = value + float(np.vdot(gradient, move)) + inverse_step / 2 * float(np.vdot(move, move))
        if ahead_value > bound + 10 * np.finfo(start.dtype).eps * abs(value):
            inverse_step *= 2
            continue
        current, lookahead, value, gradient, momentum = candidate, ahead, ahead_value, ahead_gradient, next_momentum
        inverse_step *= 0.9
    return current
