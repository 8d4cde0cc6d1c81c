"""A sparse images x labels table of scores, sorted so that each label's cells are one slice, and queries on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.indexes.synced import IndexLayers

type ScoreLayers = IndexLayers[ScoreTable, ScoreTable]

COLUMN_BITS = 24

_KEY, _ROW, _SCORE, _ACCEPTED_SCORE = range(4)


class LabelState(IntEnum):
    """The ground truth for one label on one image."""

    GIVEN = 0
    """A source or an upload gave the label."""
    ACCEPTED = 1
    REJECTED = 2
    OMITTED = 3
    """Unknown, but the image has other labels of this kind."""
    UNKNOWN = 4


UNDECIDED_STATES = LabelState.OMITTED, LabelState.UNKNOWN


@dataclass(frozen=True)
class ScoreTable:
    """`data` has shape (4, cells), so that one file can be memory-mapped."""

    data: NDArray[np.uint32]

    @classmethod
    def from_cells(
        cls, states: IntArray, rows: IntArray, columns: IntArray, scores: FloatArray, accepted_scores: FloatArray
    ) -> Self:
        """Create an unsorted table. Every argument has shape (cells,)."""
        keys = states.astype(np.uint32) << COLUMN_BITS | columns.astype(np.uint32)
        score_bits = (np.abs(values, dtype=np.float32).view(np.uint32) for values in (scores, accepted_scores))
        return cls(np.stack([keys, rows.astype(np.uint32), *score_bits]))

    @classmethod
    def concatenate(cls, tables: Iterable[ScoreTable]) -> Self:
        return cls(np.hstack([np.zeros((4, 0), dtype=np.uint32), *(table.data for table in tables)]))

    def __len__(self) -> int:
        return int(self.data.shape[1])

    @property
    def columns(self) -> IntArray:
        """Columns of `ServedVocabulary.model_labels`."""
        columns: IntArray = self.data[_KEY, :] & np.uint32(2**COLUMN_BITS - 1)
        return columns

    @property
    def states(self) -> IntArray:
        return self.data[_KEY, :] >> np.uint32(COLUMN_BITS)

    @property
    def rows(self) -> IntArray:
        return self.data[_ROW, :]

    @property
    def scores(self) -> FloatArray:
        """The held-out score if training stored one, else the served score."""
        return self.data[_SCORE, :].view(np.float32)

    @property
    def accepted_scores(self) -> FloatArray:
        """The served score where the model accepts the label, else 0."""
        return self.data[_ACCEPTED_SCORE, :].view(np.float32)

    @cached_property
    def column_sums(self) -> FloatArray:
        """The sum of each column's scores, up to the last column that has a cell."""
        return np.bincount(self.columns, self.scores).astype(np.float64)

    def take_cells(self, selection: BoolArray | IntArray) -> ScoreTable:
        """Return the cells that a mask or an array of indexes selects."""
        return ScoreTable(np.take(self.data, np.flatnonzero(selection) if selection.dtype == bool else selection, 1))

    def keep_rows(self, rows: IntArray | None) -> ScoreTable:
        """Return the cells of `rows`, or all cells for `None`."""
        return self if rows is None else self.take_cells(np.isin(self.rows, rows))

    def drop_rows(self, rows: IntArray) -> ScoreTable:
        return self.take_cells(~np.isin(self.rows, rows)) if len(rows) else self

    def sort_cells(self) -> ScoreTable:
        """Sort by state, column and descending score. Non-negative floats sort like their bit patterns."""
        keys = self.data[_KEY].astype(np.uint64)
        keys <<= 32
        keys |= ~self.data[_SCORE]
        # Stable, because it merges the sorted runs of an updated table in linear time.
        return self.take_cells(np.argsort(keys, kind="stable"))

    # The methods below require a sorted table.

    def find_bounds(self, state: LabelState, columns: IntArray) -> tuple[IntArray, IntArray]:
        """Return the start and stop index of each of `columns` in `state`."""
        keys = (state << COLUMN_BITS) + columns.astype(np.uint32)
        return np.searchsorted(self.data[_KEY], keys, "left"), np.searchsorted(self.data[_KEY], keys, "right")

    def select_columns(
        self, states: Sequence[LabelState], columns: IntArray, min_scores: FloatArray | None = None
    ) -> ScoreTable:
        """Return the cells of `columns` in `states` that reach each column's entry in `min_scores`, if given."""
        slices = []
        for state in states:
            starts, stops = self.find_bounds(state, columns)
            slices += self._slice_cells(
                starts, stops if min_scores is None else self._bisect(starts, stops, min_scores)
            )
        return ScoreTable.concatenate(slices)

    def select_near(self, score: float, state: LabelState, columns: IntArray, counts: IntArray) -> ScoreTable:
        """For each of `columns`, return its entry in `counts` of the cells on each side of `score`."""
        starts, stops = self.find_bounds(state, columns)
        pivots = self._bisect(starts, stops, np.full(len(columns), score))
        return ScoreTable.concatenate(
            self._slice_cells(np.maximum(starts, pivots - counts), np.minimum(stops, pivots + counts))
        )

    def _bisect(self, low: IntArray, high: IntArray, scores: FloatArray) -> IntArray:
        """Binary search in all slices at once, for the first cell below each of `scores`."""
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_above = is_open & (self.scores[np.minimum(middle, len(self) - 1)] >= scores)
            low, high = np.where(is_above, middle + 1, low), np.where(is_above, high, middle)
        return low

    def _slice_cells(self, starts: IntArray, stops: IntArray) -> list[ScoreTable]:
        bounds = zip(starts[starts < stops].tolist(), stops[starts < stops].tolist(), strict=True)
        return [ScoreTable(self.data[:, start:stop]) for start, stop in bounds]


def select_cells(
    layers: ScoreLayers,
    states: Sequence[LabelState],
    columns: IntArray,
    rows: IntArray | None = None,
    min_scores: FloatArray | None = None,
) -> ScoreTable:
    """Return the current cells that `restrict_layers` keeps, unsorted."""
    return flatten_layers(restrict_layers(layers, states, columns, rows, min_scores))


def restrict_layers(
    layers: ScoreLayers,
    states: Sequence[LabelState],
    columns: IntArray,
    rows: IntArray | None = None,
    min_scores: FloatArray | None = None,
) -> ScoreLayers:
    """Apply `select_columns` and `keep_rows` to both layers. They stay sorted if `states` and `columns` ascend."""
    base, delta = (
        None if table is None else table.select_columns(states, columns, min_scores).keep_rows(rows)
        for table in (layers.base, layers.delta)
    )
    return replace(layers, base=base, delta=delta)


def flatten_layers(layers: ScoreLayers) -> ScoreTable:
    """Return the current cells of both layers, unsorted."""
    tables = [] if layers.base is None else [layers.base.drop_rows(layers.stale_rows)]
    return ScoreTable.concatenate([*tables, *([] if layers.delta is None else [layers.delta])])


def keep_layer_rows(layers: ScoreLayers, rows: IntArray) -> ScoreTable:
    """Return the current cells of `rows` in both layers, unsorted."""
    base, delta = (None if table is None else table.keep_rows(rows) for table in (layers.base, layers.delta))
    return flatten_layers(replace(layers, base=base, delta=delta))


def select_uncertain_cells(
    layers: ScoreLayers, states: Sequence[LabelState], columns: IntArray, count: int
) -> ScoreTable:
    """For each of `columns`, return up to `count` cells in `states` whose scores are nearest to 0.5."""
    tables, counts = [], np.full(len(columns), count)
    if layers.delta is not None:
        tables += [layers.delta.select_near(0.5, state, columns, counts) for state in states]
        for state in LabelState.ACCEPTED, LabelState.REJECTED:
            starts, stops = layers.delta.find_bounds(state, columns)
            counts += stops - starts  # The base still lists answered cells among its most uncertain ones.
    if layers.base is not None:
        tables += [
            layers.base.select_near(0.5, state, columns, counts).drop_rows(layers.stale_rows) for state in states
        ]
    cells = ScoreTable.concatenate(tables)
    cells = cells.take_cells(np.argsort(cells.columns + np.abs(cells.scores.astype(np.float64) - 0.5), kind="stable"))
    return cells.take_cells(np.arange(len(cells)) - np.searchsorted(cells.columns, cells.columns) < count)


def estimate_image_counts(layers: ScoreLayers, column_count: int) -> FloatArray:
    """Return, for each column, the expected number of images to which its label applies."""
    counts = np.zeros(column_count)
    for table in layers.base, layers.delta:
        if table is not None:
            counts[: len(table.column_sums)] += table.column_sums
    return counts
