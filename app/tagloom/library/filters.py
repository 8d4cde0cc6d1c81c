"""Filtering images: matching rows, sorted pages and label counts.

Conditions on columns run in SQL. The rows of each label are read from an index and combined in NumPy, which is several
times faster than joining them when a label covers much of the library.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Connection, Select, func, select, tuple_

from tagloom.arrays import IntArray
from tagloom.errors import UsageError
from tagloom.labels import Label, escape_unstorable, fold_text
from tagloom.library.database import aggregate_integers, is_in, parse_integers, read_sorted_integers
from tagloom.library.queries import read_entries
from tagloom.library.records import EntryPage, ImageFilter, LibraryEntry, Rows, SortKey
from tagloom.library.schema import PRESENT_STATES, image_labels, images, labels
from tagloom.library.vocabulary import format_search_path, read_labels

# Up to this many rows are cheaper to look up and sort than to find by scanning an index in sort order.
_MAX_LOOKUP_ROWS = 4_000
_MAX_ROW = 2**63 - 1
_IS_PRESENT = image_labels.c.state.in_(PRESENT_STATES)


class ImageSelection:
    """The images that match a filter, within one read transaction.

    Args:
        connection: The transaction.
        image_filter: The conditions.
        rows: If given, only these rows can match.
    """

    def __init__(self, connection: Connection, image_filter: ImageFilter, rows: Rows | None = None) -> None:
        self._connection = connection
        self._filter = image_filter
        self._allowed_rows = rows
        self._conditions = _build_column_conditions(image_filter)
        has_label_conditions = image_filter.with_tags or image_filter.without_tags
        self._is_sql_only = rows is None and not has_label_conditions

    @cached_property
    def rows(self) -> IntArray:
        """The matching rows, sorted."""
        required = [self._read_label_rows([name]) for name in self._filter.with_tags]
        if self._conditions or not required:
            required.append(read_sorted_integers(self._connection, select(images.c.row).where(*self._conditions)))
        if self._allowed_rows is not None:
            required.append(np.asarray(self._allowed_rows, dtype=np.int64))
        rows = required[0]
        for others in required[1:]:
            rows = rows[np.isin(rows, others)]
        if self._filter.without_tags:
            rows = rows[~np.isin(rows, self._read_label_rows(self._filter.without_tags))]
        return rows

    def count_images(self) -> int:
        if not self._is_sql_only:
            return len(self.rows)
        query = select(func.count()).select_from(images)
        if self._filter.untagged and len(self._conditions) == 1:  # One scan is faster than a lookup for each image.
            labeled = select(image_labels.c.row).where(_IS_PRESENT).distinct().subquery()
            labeled_count = self._connection.execute(select(func.count()).select_from(labeled)).scalar_one()
            return self._connection.execute(query).scalar_one() - labeled_count
        return self._connection.execute(query.where(*self._conditions)).scalar_one()

    def read_page(self, sort: SortKey, descending: bool, limit: int, after: str | None) -> EntryPage:
        """Read one page by keyset. With `sort="taken"`, undated images follow the dated ones in both directions."""
        queries = _build_page_queries(sort, descending, after)
        rows = list(islice((row for query in queries for row in self._iter_matches(query, limit + 1)), limit + 1))
        entries_by_row = read_entries(self._connection, rows[:limit])
        entries = [entries_by_row[row] for row in rows[:limit]]
        next_cursor = _format_cursor(entries[-1], sort) if entries and len(rows) > limit else None
        is_complete = not after and len(rows) <= limit
        return EntryPage(entries, next_cursor, len(entries) if is_complete else self.count_images())

    def count_by_label(self) -> dict[Label, int]:
        return {label: len(rows) for label, rows in self.read_rows_by_label().items()}

    def _iter_matches(self, query: Select[Any], limit: int) -> Iterator[int]:
        """Yield at least the first `limit` matching rows of an ordered query on `images`."""
        query = query.where(*self._conditions)
        if self._is_sql_only or len(self.rows) <= _MAX_LOOKUP_ROWS:
            query = query if self._is_sql_only else query.where(is_in(images.c.row, self.rows))
            yield from self._connection.scalars(query.limit(limit)).all()
            return
        offset, batch_size = 0, _MAX_LOOKUP_ROWS
        while batch := self._connection.scalars(query.offset(offset).limit(batch_size)).all():
            candidates = np.array(batch)
            yield from candidates[np.isin(candidates, self.rows)].tolist()
            offset, batch_size = offset + batch_size, 2 * batch_size

    def _read_label_rows(self, names: Iterable[str]) -> IntArray:
        """Return the sorted rows that have a label matching any of `names`."""
        numbers: set[int] = set()
        kind = self._filter.kind
        for name in names:
            matches_name = labels.c.search_path.contains(format_search_path(name), autoescape=True)
            query = select(labels.c.number).where(matches_name)
            numbers.update(self._connection.scalars(query.where(labels.c.kind == kind) if kind else query))
        query = select(image_labels.c.row).where(is_in(image_labels.c.label, numbers), _IS_PRESENT)
        return read_sorted_integers(self._connection, query)

    def read_rows_by_label(self) -> dict[Label, IntArray]:
        """Return the matching rows of each label that has any."""
        query = select(image_labels.c.label, aggregate_integers(image_labels.c.row)).where(_IS_PRESENT)
        rows = {
            number: parse_integers(text)
            for number, text in self._connection.execute(query.group_by(image_labels.c.label))
        }
        if rows and (self._conditions or not self._is_sql_only):
            is_match = np.zeros(max(label_rows.max() for label_rows in rows.values()) + 1, dtype=bool)
            is_match[self.rows[self.rows < len(is_match)]] = True
            rows = {number: label_rows[is_match[label_rows]] for number, label_rows in rows.items()}
        used = [number for number, label_rows in rows.items() if len(label_rows)]
        return {label: rows[number] for number, label in read_labels(self._connection, used).items()}


def _build_column_conditions(image_filter: ImageFilter) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = []
    if image_filter.untagged:
        conditions.append(~select(image_labels).where(image_labels.c.row == images.c.row, _IS_PRESENT).exists())
    if prefix := escape_unstorable(image_filter.id_prefix):
        conditions += [images.c.id >= prefix, func.substr(images.c.id, 1, len(prefix)) == prefix]
        if prefix[-1] < "\ud7ff":  # An upper bound lets the index end the scan.
            conditions.append(images.c.id < prefix[:-1] + chr(ord(prefix[-1]) + 1))
    if text := fold_text(escape_unstorable(image_filter.id_contains)):
        conditions.append(images.c.folded_id.contains(text, autoescape=True))
    if image_filter.ids:
        conditions.append(is_in(images.c.id, map(escape_unstorable, image_filter.ids)))
    for column, start, stop in (
        (images.c.taken_at, image_filter.taken_after, image_filter.taken_before),
        (images.c.added_at, image_filter.added_after, image_filter.added_before),
    ):
        if start is not None:
            conditions.append(column >= start)
        if stop is not None:
            conditions.append(column < stop)
    return conditions


def _build_page_queries(sort: SortKey, descending: bool, after: str | None) -> list[Select[Any]]:
    """Return ordered queries for the rows after the cursor, to be read in sequence."""

    def build_query(keys: Sequence[ColumnElement[Any]], cursor: tuple[Any, ...] | None) -> Select[Any]:
        query = select(images.c.row).order_by(*(key.desc() if descending else key for key in keys))
        return (
            query if cursor is None else query.where(tuple_(*keys) < cursor if descending else tuple_(*keys) > cursor)
        )

    if sort == "id":
        return [build_query([images.c.id], (escape_unstorable(after),) if after else None)]
    taken_at, row = _parse_cursor(after, sort) if after else (None, None)
    by_row = build_query([images.c.row], (row,) if after and taken_at is None else None)
    if sort == "added":
        return [by_row]
    undated = by_row.where(images.c.taken_at.is_(None))
    if after and taken_at is None:
        return [undated]
    by_time = build_query([images.c.taken_at, images.c.row], (taken_at, row) if after else None)
    return [by_time.where(images.c.taken_at.is_not(None)), undated]


def _format_cursor(entry: LibraryEntry, sort: SortKey) -> str:
    if sort == "id":
        return entry.id
    taken_at = entry.capture.taken_at if sort == "taken" else None
    return f"{sort}:{'' if taken_at is None else repr(taken_at)}:{entry.row}"


def _parse_cursor(cursor: str, sort: SortKey) -> tuple[float | None, int]:
    with suppress(ValueError):
        cursor_sort, taken_at, row = cursor.split(":")
        if cursor_sort == sort and 0 <= int(row) <= _MAX_ROW and math.isfinite(float(taken_at or 0)):
            return float(taken_at) if taken_at else None, int(row)
    raise UsageError(f"`after` must be the `next` value of a page with sort={sort}.")
