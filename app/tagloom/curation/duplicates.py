"""Groups the copies of each picture: a k-d tree over signatures proposes pairs, and their thumbnails confirm them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from tagloom.arrays import FloatArray, IntArray
from tagloom.curation.schemas import DuplicateGroup, LibraryImage
from tagloom.curation.thumbnail_comparison import (
    MAX_SIGNATURE_DISTANCE,
    SIGNATURE_SIZE,
    compute_signature,
    is_same_picture,
)
from tagloom.errors import UsageError
from tagloom.indexes.paging import Page, PageRequest
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.synced import BLOCK_ROWS, SyncedIndex
from tagloom.library import Library, LibraryEntry
from tagloom.progress import ProgressCallback

_RECORD_DTYPE = np.dtype([("row", np.int64), ("group", np.int64), ("signature", np.float16, SIGNATURE_SIZE)])
_CANDIDATE_COUNT = 8
_MAX_MISMATCHES = 3
"""After this many of an image's nearest candidates differ from it, the farther ones are skipped."""
_MIN_NEW_RECORDS_TO_SAVE = 200


def list_duplicates(
    indexes: IndexRegistry, page: PageRequest, allowed_rows: IntArray | None = None
) -> Page[DuplicateGroup]:
    """Return one `page` of groups, largest first. With `allowed_rows`, only groups that contain one of them."""
    records = indexes.get_index("copies", partial(DuplicateIndex, indexes)).get_snapshot().records
    group_ids, sizes = np.unique(records["group"], return_counts=True)
    is_listed = sizes > 1
    if allowed_rows is not None:
        is_listed &= np.isin(group_ids, records["group"][np.isin(records["row"], allowed_rows)])
    group_ids = group_ids[is_listed]
    selection, cursor = page.select_page(sizes[is_listed].astype(np.float64), group_ids)

    members: dict[int, list[LibraryEntry]] = {group_id: [] for group_id in group_ids[selection].tolist()}
    records = records[np.isin(records["group"], group_ids[selection])]
    entries = indexes.library.get_entries(records["row"])
    for row, group_id in zip(records["row"].tolist(), records["group"].tolist(), strict=True):
        if row in entries:
            members[group_id].append(entries[row])
    groups = [_describe_group(copies) for copies in members.values() if len(copies) > 1]
    return Page(results=groups, next=cursor, total=len(group_ids))


def resolve_duplicates(library: Library, kept_id: str, removed_ids: Sequence[str]) -> LibraryEntry:
    """Give `kept_id` the labels of `removed_ids`, delete those from the library, and return the kept entry.

    The kept image's own feedback takes precedence. A label that any copy has outweighs another copy's rejection.
    """
    if kept_id in removed_ids:
        raise UsageError(f"The id {kept_id!r} is both kept and removed.")
    kept, *removed = map(library.get_entry, [kept_id, *removed_ids])
    labels = {label for entry in [kept, *removed] for label in entry.labels}
    accepted = labels - {*kept.labels, *kept.feedback}
    rejected = {label for entry in removed for label, verdict in entry.feedback.items() if not verdict}
    rejected -= {*labels, *kept.feedback}
    if accepted or rejected:  # The deletion cannot be undone, so neither can the edit.
        summary = f"Kept {kept_id} and deleted {len(removed):,} {'copy' if len(removed) == 1 else 'copies'}"
        library.apply_feedback([kept_id], accept=sorted(accepted), reject=sorted(rejected), final_summary=summary)
    library.delete_images(removed_ids)
    return library.get_entry(kept_id)


def _describe_group(copies: list[LibraryEntry]) -> DuplicateGroup:
    images = [LibraryImage.from_entry(entry) for entry in sorted(copies, key=lambda entry: entry.id)]
    best = max(
        images, key=lambda image: ((image.width or 0) * (image.height or 0), image.byte_count or 0, len(image.tags))
    )
    return DuplicateGroup(ids=[image.id for image in images], keep=best.id, images=images)


@dataclass(frozen=True)
class DuplicateSnapshot:
    """One record for each image. Copies have the same `group`."""

    revision: int
    records: NDArray[np.void]


class DuplicateIndex(SyncedIndex[DuplicateSnapshot]):
    """Examines each image once and caches the result. It does not depend on the model."""

    def __init__(self, indexes: IndexRegistry) -> None:
        super().__init__(indexes.library, indexes.timeout, indexes.progress)
        self._cache = indexes.create_cache("copies")

    def _advance_snapshot(self, snapshot: DuplicateSnapshot | None) -> DuplicateSnapshot:
        snapshot = snapshot or self._load_snapshot()
        changes = self._library.get_changes(snapshot.revision)
        existing = snapshot.records[~np.isin(snapshot.records["row"], changes.removed)]
        records = np.concatenate([existing, *self._iter_records(np.setdiff1d(changes.changed, existing["row"]))])
        if len(records) > len(existing):
            self._merge_groups(records, first_new_index=len(existing))
        if len(records) - len(existing) >= _MIN_NEW_RECORDS_TO_SAVE:
            self._cache.save_payload(changes.revision, partial(_write_records, records))
        return DuplicateSnapshot(changes.revision, records)

    def _load_snapshot(self) -> DuplicateSnapshot:
        revision = self._cache.read_revision()
        if revision is None or revision > self._library.get_revision():
            return DuplicateSnapshot(0, np.zeros(0, dtype=_RECORD_DTYPE))
        return DuplicateSnapshot(revision, np.load(self._cache.path))

    def _iter_records(self, rows: IntArray) -> Iterator[NDArray[np.void]]:
        for start in range(0, len(rows), BLOCK_ROWS):
            self._report_progress("Reading thumbnails", start, len(rows))
            thumbnails = self._library.get_thumbnails(rows[start : start + BLOCK_ROWS])
            yield np.array([(row, row, compute_signature(jpeg)) for row, jpeg in thumbnails.items()], _RECORD_DTYPE)

    def _merge_groups(self, records: NDArray[np.void], first_new_index: int) -> None:
        """Merge, in place, the group of each record from `first_new_index` on with the groups of its copies."""
        rows, groups = records["row"], records["group"]
        components: DisjointSet[int] = DisjointSet()
        for index, candidates in _iter_candidates(records["signature"], first_new_index, self._report_progress):
            mismatch_count = 0
            for candidate in candidates:
                pair = int(groups[index]), int(groups[candidate])
                for group in pair:
                    components.add(group)
                if components.connected(*pair):
                    continue
                thumbnails = self._library.get_thumbnails(rows[[index, candidate]])
                if len(thumbnails) == 2 and is_same_picture(*thumbnails.values()):
                    components.merge(*pair)
                elif (mismatch_count := mismatch_count + 1) == _MAX_MISMATCHES:
                    break
        is_affected = np.isin(groups, list(components))
        groups[is_affected] = [components[int(group)] for group in groups[is_affected]]


def _iter_candidates(
    signatures: FloatArray, first_new_index: int, progress: ProgressCallback
) -> Iterator[tuple[int, list[int]]]:
    """Yield each index from `first_new_index` on that has nearby `signatures`, with their indexes, nearest first."""
    points = np.ascontiguousarray(signatures)
    # Equal signatures are inserted once. Otherwise exact copies would fill each other's candidate lists.
    _, unique, inverse = np.unique(points.view(f"V{points[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    tree = KDTree(points[unique], leafsize=32, balanced_tree=False)
    # Querying in the tree's own order improves CPU cache locality.
    order = np.argsort(np.argsort(tree.indices)[inverse[first_new_index:]], kind="stable") + first_new_index
    for start in range(0, len(order), BLOCK_ROWS):
        progress("Comparing", start, len(order))
        block = order[start : start + BLOCK_ROWS]
        _, nearest = tree.query(points[block], k=_CANDIDATE_COUNT, eps=1, distance_upper_bound=MAX_SIGNATURE_DISTANCE)
        neighbors = unique[np.asarray(nearest) % len(unique)]
        is_candidate = (np.asarray(nearest) < len(unique)) & (neighbors != block[:, None])
        for index in np.flatnonzero(is_candidate.any(axis=1)):
            yield int(block[index]), neighbors[index, is_candidate[index]].tolist()
    progress("Comparing", len(order), len(order))


def _write_records(records: NDArray[np.void], path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, records)
