"""Normalises each feature block, and maps a collection into the weighted feature space."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tagloom.arrays import Features, FloatArray, make_row_slices
from tagloom.model.space import BlockScaling, FeatureSpace

_MAX_SAMPLE_ROWS = 20_000
# The whitening constants were chosen on held-out training rows of the collections in docs/accuracy.md.
_EMBEDDING_WHITENING_POWER, _HISTOGRAM_WHITENING_POWER = 0.1, 0.2
"""Each direction is scaled by its variance to minus this power; 0.5 would be full whitening."""
_VARIANCE_FLOOR = 0.05


def fit_scaling(block: FloatArray, *, is_embedding: bool = False) -> BlockScaling:
    """Fit the paper's `(x - mean) / (3 sd)` and unit length to `block` (images x size), with two changes.

    Nearly constant columns are not amplified, and the block is partly whitened, so that its strongest directions do
    not dominate every distance. The whitening is weaker when there are few images to estimate it from. The columns
    of an embedding already share one scale.
    """
    block = block[:: -(-len(block) // _MAX_SAMPLE_ROWS)]
    mean, deviations = block.mean(axis=0), block.std(axis=0)
    scales = np.ones_like(mean) if is_embedding else 1 / (deviations + deviations.mean() + 1e-6)
    scaled = (block - mean) * scales
    variances, directions = np.linalg.eigh(scaled.T @ scaled)
    variances = np.maximum(variances, 0) / max(float(variances.mean()), 1e-12)
    power = _EMBEDDING_WHITENING_POWER if is_embedding else _HISTOGRAM_WHITENING_POWER
    matrix = scales[:, None] * directions * (variances + _VARIANCE_FLOOR + len(mean) / len(block)) ** -power
    return BlockScaling(mean, matrix.astype(block.dtype), 1.0)


def build_space(
    features: Features, scalings: Mapping[str, BlockScaling], weights: Mapping[str, float]
) -> tuple[FeatureSpace, FloatArray]:
    """Return the space that gives each block its relative weight, and `features` in it: images x features."""
    total = sum(weights.values())
    space = FeatureSpace({name: replace(scalings[name], weight=weight / total) for name, weight in weights.items()})
    blocks = list(features.values())
    vectors = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)), np.float32)
    for rows in make_row_slices(*vectors.shape):
        vectors[rows] = space.transform({name: block[rows] for name, block in features.items()})
    return space, vectors
