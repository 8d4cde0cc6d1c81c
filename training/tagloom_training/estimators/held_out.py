"""What an estimator learns from its held-out scores: how many labels to return, and how known labels move the rest."""

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray


def fit_threshold(scores: FloatArray, label_count: int) -> float:
    """Return the threshold above which `scores` (samples x labels) has `label_count` cells, with each row's best."""
    others = scores.copy()
    others[np.arange(len(scores)), scores.argmax(axis=1)] = 0
    ordered = np.append(1, np.sort(others, axis=None)[::-1])
    rank = max(0, label_count - len(scores))
    return float(ordered[rank : rank + 2].mean()) if rank else 1.0


def condition_scores(scores: FloatArray, known: csr_array, residuals: FloatArray, noise: float) -> FloatArray:
    """Return the mean of the labels given the known ones, if the errors of `scores` are jointly Gaussian.

        s + C[:, K] (C[K, K] + noise I)^-1 (1 - s[K])        C = residuals' residuals

    Only a surprise moves the other labels: a known label that already scores 1 adds nothing to the content.

    Args:
        scores: samples x labels.
        known: samples x labels, 1 in the cells `K`. A 0 is unknown, not absent.
        residuals: held-out samples x labels, divided by the square root of their number.
        noise: The variance of a known label, which may be wrong.
    """
    conditioned = scores.copy()
    labels, positions = np.unique(known.indices, return_inverse=True)
    covariances = residuals[:, labels].T @ residuals
    for row in np.flatnonzero(np.diff(known.indptr)):
        cells = slice(known.indptr[row], known.indptr[row + 1])
        columns, covariance = known.indices[cells], covariances[positions[cells]]
        system = covariance[:, columns] + noise * np.eye(len(columns))
        conditioned[row] += np.linalg.solve(system, 1 - scores[row, columns]) @ covariance
    return conditioned
