"""What is known about one kind of label, as sparse matrices, and how to sample rows by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, diags_array

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices


@dataclass(frozen=True)
class Targets:
    """The tags, or the concepts, of some images."""

    present: csr_array
    """`A`: images x labels, 1 where the image has the label."""
    annotated: BoolArray
    """The rows in which an absent label counts as a zero."""
    feedback: csr_array
    """images x labels, in any row: +1 accepted, -1 rejected. Accepted cells are in `present` too."""

    @classmethod
    def from_labels(cls, present: csr_array) -> Self:
        """Create targets without feedback, in which a row with no label is unknown."""
        return cls(present, present.sum(axis=1) > 0, csr_array(present.shape, dtype=present.dtype))

    @property
    def label_count(self) -> int:
        """The number of labels."""
        return self.present.shape[1]

    @cached_property
    def counts(self) -> FloatArray:
        """For each label, the number of images that have it."""
        return np.asarray(self.present.sum(axis=0))

    @cached_property
    def priors(self) -> FloatArray:
        """Each label's fraction of the annotated rows, smoothed by Jeffreys' prior."""
        priors: FloatArray = (self.present[self.annotated].sum(axis=0) + 0.5) / (int(self.annotated.sum()) + 1)
        return priors

    @cached_property
    def informative(self) -> BoolArray:
        """The rows that are annotated or have feedback."""
        rows: BoolArray = self.annotated | (np.diff(self.feedback.indptr) > 0)
        return rows

    def select_rows(self, rows: IntArray | BoolArray) -> Self:
        """Return the targets of some of the images."""
        return type(self)(self.present[rows], self.annotated[rows], self.feedback[rows])

    def pool_rows(self, groups: IntArray, group_count: int) -> Self:
        """Merge each image into the row that `groups` names, which gets the mean labels of its annotated images."""
        dtype, size = self.present.dtype, len(groups)
        members = csr_array((np.ones(size, dtype), (groups, np.arange(size))), (group_count, size))
        annotated_members = members @ diags_array(self.annotated.astype(dtype))
        sizes = annotated_members.sum(axis=1)
        means = diags_array(1 / np.maximum(sizes, 1)) @ annotated_members @ self.present
        feedback = (members @ self.feedback).sign()
        return type(self)(csr_array(means.maximum(feedback)), sizes > 0, csr_array(feedback))

    def get_observed_cells(self) -> csr_array:
        """Return `present`, with an explicit zero for each rejection."""
        cells = csr_array(self.present + self.feedback.minimum(0))
        cells.data = np.maximum(cells.data, 0)
        return cells


def sample_rows(
    kinds: Sequence[Targets], max_rows: int, random: np.random.Generator, *, include_unlabeled: bool = False
) -> IntArray:
    """Return at most `max_rows` sorted row indices: labeled rows first, favouring those with rare labels."""
    labeled = np.logical_or.reduce([kind.informative for kind in kinds])
    rarity = sum(kind.present @ (1 / np.maximum(kind.counts, 1)) for kind in kinds) + 1 / len(labeled)
    # Sorting by exponential noise over the weight draws a weighted sample without replacement.
    order = np.lexsort((random.exponential(size=len(labeled)) / rarity, ~labeled))
    return np.sort(order[: max_rows if include_unlabeled else min(max_rows, int(labeled.sum()))])


def get_cell_rows(cells: csr_array) -> IntArray:
    """Return the row index of each stored cell."""
    return np.repeat(np.arange(cells.shape[0]), np.diff(cells.indptr))


def compute_cell_products(cells: csr_array, left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `left @ right.T` at the stored cells only."""
    rows = get_cell_rows(cells)
    products = np.zeros(cells.nnz, dtype=left.dtype)
    for part in make_row_slices(cells.nnz, left.shape[1], cells=65_536):
        products[part] = np.vecdot(left.take(rows[part], axis=0), right.take(cells.indices[part], axis=0))
    return products


def replace_values(cells: csr_array, values: FloatArray) -> csr_array:
    """Return a matrix with the sparsity pattern of `cells`, holding `values`."""
    return csr_array((values, cells.indices, cells.indptr), shape=cells.shape)
