"""Resolves filters to rows. The library evaluates people's labels, and the score table adds predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

import numpy as np

from tagloom.arrays import IntArray
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import UNDECIDED_STATES, select_cells
from tagloom.labels import LABEL_KINDS, Label, LabelKind
from tagloom.library import ImageFilter, Library

_CACHED_FILTER_COUNT = 16


@dataclass(frozen=True, slots=True)
class SearchFilter(ImageFilter):
    """An `ImageFilter` whose label conditions can include predictions."""

    predicted: bool = False
    """Whether accepted predictions count for `with_tags`, `without_tags` and `untagged`."""

    @property
    def needs_predictions(self) -> bool:
        return self.predicted and bool(self.with_tags or self.without_tags or self.untagged)


NO_FILTER = SearchFilter()


class FilterResolver:
    """Caches recent results until the library changes, since consecutive pages repeat a filter. Thread-safe."""

    def __init__(self, indexes: IndexRegistry) -> None:
        self._indexes = indexes
        self._compute_rows = lru_cache(_CACHED_FILTER_COUNT)(partial(_compute_rows, indexes))
        self._count_images = lru_cache(1)(lambda revision: indexes.library.count_images())

    def get_rows(self, search_filter: SearchFilter) -> IntArray:
        """Return the ascending rows that pass `search_filter`. The array must not be modified."""
        with_tags, without_tags = tuple(search_filter.with_tags), tuple(search_filter.without_tags)
        hashable_filter = replace(
            search_filter, with_tags=with_tags, without_tags=without_tags, ids=tuple(search_filter.ids)
        )
        return self._compute_rows(hashable_filter, self._indexes.library.get_revision())

    def get_allowed_rows(self, search_filter: SearchFilter) -> IntArray | None:
        """Like `get_rows`, but `None` stands for all rows."""
        return self.get_rows(search_filter) if search_filter else None

    def split_filter(self, search_filter: SearchFilter) -> tuple[ImageFilter, IntArray | None]:
        """Return the `image_filter` and `rows` arguments for a library query."""
        if search_filter.needs_predictions:
            return ImageFilter(), self.get_rows(search_filter)
        return search_filter, None

    def count_images(self) -> int:
        """Return the size of the library."""
        return self._count_images(self._indexes.library.get_revision())


def _compute_rows(indexes: IndexRegistry, search_filter: SearchFilter, revision: int) -> IntArray:
    """`revision` is only a cache key."""
    library = indexes.library
    if not search_filter.needs_predictions:
        return library.get_rows(search_filter)
    row_sets = [
        np.union1d(library.get_rows(ImageFilter(with_tags=(name,))), _find_predicted_rows(indexes, name))
        for name in search_filter.with_tags
    ]
    if (other_conditions := replace(search_filter, with_tags=())) or not row_sets:
        row_sets.append(library.get_rows(other_conditions))
    rows = reduce(partial(np.intersect1d, assume_unique=True), row_sets)
    for name in search_filter.without_tags:
        rows = rows[~np.isin(rows, _find_predicted_rows(indexes, name))]
    if search_filter.untagged:
        live_columns = np.flatnonzero(indexes.get_vocabulary().card_indexes >= 0)
        rows = rows[~np.isin(rows, _select_predicted_rows(indexes, live_columns))]
    return rows


def _select_predicted_rows(indexes: IndexRegistry, columns: IntArray) -> IntArray:
    """Return the rows on which the model accepts one of `columns` that people neither gave nor rejected."""
    cells = select_cells(indexes.get_scores(), UNDECIDED_STATES, columns)
    return cells.rows[cells.accepted_scores > 0]


def _find_predicted_rows(indexes: IndexRegistry, name: str) -> IntArray:
    rows = _select_predicted_rows(indexes, indexes.find_columns(name))
    return rows[~np.isin(rows, find_rejecting_rows(indexes.library, name))]


def find_rejecting_rows(library: Library, name: str, kinds: Sequence[LabelKind] = LABEL_KINDS) -> IntArray:
    """Return the ascending rows on which people rejected `name`, as a label of any of `kinds`."""
    return np.unique(np.concatenate([library.get_rows_rejecting_label(Label(kind, name)) for kind in kinds]))
