"""The two spaces that scorers read: the weighted feature space, and the landmarks' learned metric."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tagloom.arrays import Features, FloatArray, IntArray, get_top_columns, make_row_slices, normalize_rows


@dataclass(frozen=True)
class BlockScaling:
    """The normalisation of one feature block, and its learned weight."""

    stored_names: ClassVar = {"transform": "matrix"}

    mean: FloatArray
    matrix: FloatArray
    """size x size: standardisation and partial whitening."""
    weight: float
    """The block's fraction of the squared length. The fractions sum to 1."""

    def transform(self, block: FloatArray) -> FloatArray:
        """Centre and whiten `block` (images x size), and return unweighted unit rows."""
        return normalize_rows((block - self.mean) @ self.matrix)


@dataclass(frozen=True)
class FeatureSpace:
    """Maps extracted blocks to `F`, one unit vector for each image."""

    blocks: dict[str, BlockScaling]

    def transform(self, features: Features) -> FloatArray:
        """Return images x the summed block sizes, with the blocks sorted by name."""
        return np.hstack(
            [scaling.weight**0.5 * scaling.transform(features[name]) for name, scaling in sorted(self.blocks.items())]
        )


@dataclass(frozen=True)
class Neighbors:
    """The content links of some images: their nearest landmarks, nearest first."""

    indices: IntArray
    """images x neighbors."""
    weights: FloatArray
    """images x neighbors: the Gaussian weights `Q`, relative to the nearest landmark, whose weight is 1."""
    max_cosines: FloatArray
    """Each image's cosine to its nearest landmark."""

    def average_rows(self, values: FloatArray) -> FloatArray:
        """Return images x columns: the weighted mean of the neighbors' rows of `values` (landmarks x columns)."""
        fractions = self.weights / self.weights.sum(axis=1, keepdims=True)
        means = np.zeros((len(fractions), values.shape[1]), dtype=values.dtype)
        for rows in make_row_slices(len(fractions), fractions.shape[1] * values.shape[1], cells=250_000):
            means[rows] = np.vecmat(fractions[rows], values[self.indices[rows]])
        return means


@dataclass(frozen=True)
class Landmarks:
    """The training images that the graph methods were solved on, in a metric learned from their labels.

    Their number is capped, so the cost of scoring does not grow with the library.
    """

    stored_names: ClassVar = {"count": "neighbor_count"}

    projection: FloatArray
    """features x metric size."""
    points: FloatArray
    """landmarks x metric size."""
    neighbor_count: int
    temperature: float
    """Half the Gaussian's squared radius: a weight falls by a factor of e for each such drop in cosine."""

    def project(self, vectors: FloatArray) -> FloatArray:
        """Map `vectors` (images x features) to unit points of the learned metric."""
        return normalize_rows(vectors @ self.projection)

    def find_neighbors(self, points: FloatArray, *, exclude_self: bool = False) -> Neighbors:
        """Find the neighbors of projected images. Set `exclude_self` if `points` are the landmarks themselves."""
        count = max(1, min(self.neighbor_count, len(self.points) - exclude_self))
        indices = np.zeros((len(points), count), dtype=np.intp)
        cosines = np.zeros((len(points), count), dtype=points.dtype)
        for rows in make_row_slices(len(points), len(self.points), cells=500_000):
            block = points[rows] @ self.points.T
            if exclude_self:
                np.fill_diagonal(block[:, rows], -1)
            indices[rows] = get_top_columns(block, count)
            cosines[rows] = np.take_along_axis(block, indices[rows], axis=1)
        return Neighbors(indices, np.exp((cosines - cosines[:, :1]) / self.temperature), cosines[:, 0])
