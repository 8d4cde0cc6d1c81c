"""Small generated problems with a known structure."""

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import normalize_rows
from tagloom_training.methods.targets import Targets
from tagloom_training.metrics import compute_average_precisions


def make_clusters(count=60, size=6, clusters=4, noise=0.5, seed=0, dtype=np.float64):
    """Unit vectors around a few centres, and each one's cluster as a matrix of ones and zeros."""
    random = np.random.default_rng(seed)
    cluster = np.arange(count) % clusters
    vectors = normalize_rows(random.standard_normal((clusters, size)))[cluster] + noise * random.standard_normal(
        (count, size)
    )
    return normalize_rows(vectors).astype(dtype), np.eye(clusters, dtype=dtype)[cluster]


def make_targets(labels, annotated=slice(None)):
    visible = np.zeros_like(labels)
    visible[annotated] = labels[annotated]
    return Targets.from_labels(csr_array(visible))


def make_empty_targets(vectors):
    return make_targets(np.zeros((len(vectors), 0), dtype=vectors.dtype))


def compute_map(scores, labels):
    return compute_average_precisions(scores, csr_array(labels)).mean()


def compute_finite_differences(function, point, step=1e-6):
    slopes = np.zeros_like(point)
    for index in np.ndindex(point.shape):
        offset = np.zeros_like(point)
        offset[index] = step
        slopes[index] = (function(point + offset) - function(point - offset)) / (2 * step)
    return slopes
