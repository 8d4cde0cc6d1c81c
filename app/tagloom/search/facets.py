"""Counts images by directory, capture date and node of the label tree, from columns that are held in memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from heapq import nlargest

import numpy as np
from numpy.typing import NDArray

from tagloom.arrays import BoolArray, IntArray
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.synced import SyncedIndex
from tagloom.labels import LEVEL_SEPARATOR, Label, fold_text
from tagloom.library.database import sort_distinct
from tagloom.limits import MAX_FACET_VALUES
from tagloom.search.schemas import BranchCount, DateCount, DirectoryCount, Facets

type Branch = tuple[str, ...]

_BATCH_ROWS = 50_000
_SECONDS_PER_DAY = 86_400
_EPOCH = date(1970, 1, 1)
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH).days for day in (date.min, date.max))
_RECORD_DTYPE = np.dtype([("row", np.int64), ("directory", np.int32), ("day", np.float32)])


@dataclass(frozen=True)
class FacetSnapshot:
    """One record for each image: the index of its directory, and its days since 1970 or NaN."""

    revision: int
    records: NDArray[np.void]
    directories: tuple[str, ...]
    rows_by_branch: dict[Branch, IntArray]


class FacetIndex(SyncedIndex[FacetSnapshot]):
    """Reads an image's id and capture time only when it changes. It does not depend on the model."""

    def __init__(self, indexes: IndexRegistry) -> None:
        super().__init__(indexes.library, indexes.timeout, indexes.progress)

    def _advance_snapshot(self, snapshot: FacetSnapshot | None) -> FacetSnapshot:
        snapshot = snapshot or FacetSnapshot(0, np.zeros(0, _RECORD_DTYPE), (), {})
        changes = self._library.get_changes(snapshot.revision)
        parts = [snapshot.records]
        if len(stale_rows := np.concatenate([changes.encoded, changes.removed])):
            parts = [snapshot.records[~np.isin(snapshot.records["row"], stale_rows)]]
        codes = {directory: code for code, directory in enumerate(snapshot.directories)}
        for start in range(0, len(changes.encoded), _BATCH_ROWS):
            self._report_progress("Counting", start, len(changes.encoded))
            images = self._library.get_ids_and_capture_times(changes.encoded[start : start + _BATCH_ROWS])
            records = [
                (
                    row,
                    codes.setdefault(id[: id.rfind("/") + 1], len(codes)),
                    np.nan if taken_at is None else taken_at // _SECONDS_PER_DAY,
                )
                for row, id, taken_at in images
            ]
            parts.append(np.array(records, _RECORD_DTYPE))
        rows_by_branch = _group_by_branch(self._library.get_rows_by_label())
        return FacetSnapshot(changes.revision, np.concatenate(parts), tuple(codes), rows_by_branch)


def count_facets(indexes: IndexRegistry, allowed_rows: IntArray | None = None) -> Facets:
    """Count `allowed_rows`, or all images. A day outside the years 1 to 9999 counts as undated."""
    snapshot = indexes.get_index("facets", partial(FacetIndex, indexes)).get_snapshot()
    records = snapshot.records
    if allowed_rows is None:
        branches = {branch: len(rows) for branch, rows in snapshot.rows_by_branch.items()}
    else:
        is_allowed: BoolArray = np.zeros(allowed_rows.max(initial=0) + 2, dtype=bool)  # The last stands for later rows.
        is_allowed[allowed_rows] = True
        records = records[is_allowed.take(records["row"], mode="clip")]
        branches = {
            branch: count
            for branch, rows in snapshot.rows_by_branch.items()
            if (count := int(np.count_nonzero(is_allowed.take(rows, mode="clip"))))
        }
    directories = _count_prefixes(snapshot.directories, np.bincount(records["directory"]))
    days, day_counts = np.unique(
        records["day"][(records["day"] >= _FIRST_DAY) & (records["day"] <= _LAST_DAY)], return_counts=True
    )
    dates = {_EPOCH + timedelta(day): count for day, count in zip(days.tolist(), day_counts.tolist(), strict=True)}
    paths = sorted(_select_most_frequent(branches), key=lambda path: [*map(fold_text, path)])
    return Facets(
        total=len(records),
        directories=[
            DirectoryCount(prefix=prefix, count=directories[prefix])
            for prefix in sorted(_select_most_frequent(directories))
        ],
        dates=[DateCount(date=day, count=dates[day]) for day in sorted(_select_most_frequent(dates))],
        undated=len(records) - int(day_counts.sum()),
        labels=[BranchCount(path=[*path], name=LEVEL_SEPARATOR.join(path), count=branches[path]) for path in paths],
        truncated=max(len(directories), len(dates), len(branches)) > MAX_FACET_VALUES,
    )


def _group_by_branch(rows_by_label: Mapping[Label, IntArray]) -> dict[Branch, IntArray]:
    """Return each node of the label tree, in its first spelling -> the distinct rows with a label at or under it."""
    members: dict[Branch, list[IntArray]] = defaultdict(list)
    displayed_nodes: dict[Branch, Branch] = {}
    for label, rows in rows_by_label.items():
        node: Branch = ()
        for level in label.levels:
            node = displayed_nodes.setdefault((*node, fold_text(level)), (*node, level))
            members[node].append(rows)
    return {
        node: parts[0] if len(parts) == 1 else sort_distinct(np.concatenate(parts)) for node, parts in members.items()
    }


def _count_prefixes(directories: tuple[str, ...], image_counts: IntArray) -> Counter[str]:
    """Return each id prefix that ends in a slash -> the images under it."""
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(image_counts).tolist():
        prefix = ""
        for component in directories[code].split("/")[:-1]:
            prefix += f"{component}/"
            counts[prefix] += int(image_counts[code])
    return counts


def _select_most_frequent[Value](counts: Mapping[Value, int]) -> list[Value]:
    return nlargest(MAX_FACET_VALUES, counts, key=counts.__getitem__)
