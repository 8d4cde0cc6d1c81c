"""Keeps an index at the library's current revision, by applying the library's change log on a background thread."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from tagloom.arrays import Features, IntArray
from tagloom.errors import BusyError, TagloomError
from tagloom.indexes.cache import CacheFile
from tagloom.library import Library
from tagloom.progress import ProgressCallback

logger = logging.getLogger(__name__)

BLOCK_ROWS = 512
MAX_IN_MEMORY_ROWS = 10_000
"""A library of at most this many images has only a delta layer."""
NO_ROWS: IntArray = np.zeros(0, dtype=np.int64)

_REBUILD_FRACTION = 0.1
"""If this fraction of the library is new, a rebuild is cheaper than an update."""
_COMPACTION_FRACTION = 0.02
"""If the delta layer holds this fraction of the library, it is merged into the base in the background."""


class Snapshot(Protocol):
    """An immutable value that reflects the library at one revision."""

    @property
    def revision(self) -> int: ...


class SyncedIndex[State: Snapshot](ABC):
    """Readers share one snapshot. The first reader that finds it stale starts an update, for which all wait."""

    def __init__(self, library: Library, timeout: float | None, progress: ProgressCallback) -> None:
        self._library = library
        self._timeout = timeout
        self._progress = progress
        self._lock = threading.RLock()
        self._snapshot: State | None = None
        self._update_job: Future[None] | None = None
        self._reader_count = 0
        self._is_closed = False
        self._completed_fraction = 0.0

    @abstractmethod
    def _advance_snapshot(self, snapshot: State | None) -> State:
        """Return the snapshot for the library's current revision, given an earlier `snapshot` if there is one."""

    def get_snapshot(self, *, ignore_timeout: bool = False) -> State:
        """Return a snapshot that includes every change made before this call. Raises BusyError on a timeout."""
        required_revision = self._library.get_revision()
        deadline = None if ignore_timeout or self._timeout is None else time.monotonic() + self._timeout
        while True:
            with self._lock:
                if self._snapshot is not None and self._snapshot.revision >= required_revision:
                    return self._snapshot
                job = self.start_update()
                self._reader_count += 1
            try:
                if not wait([job], None if deadline is None else deadline - time.monotonic()).done:
                    raise BusyError(f"The search index is being built ({self._completed_fraction:.0%}). Retry shortly.")
                if not isinstance(job.exception(), CancelledError):
                    job.result()
            finally:
                with self._lock:
                    self._reader_count -= 1

    def peek_snapshot(self) -> State | None:
        """Return the latest snapshot, which may be out of date, or `None` before the first build has finished."""
        return self._snapshot

    def start_update(self) -> Future[None]:
        """Start an update in the background, unless one is running, and return it."""
        with self._lock:
            if self._update_job is None or self._update_job.done():
                self._update_job = _start_thread(self._update_snapshot)
            return self._update_job

    def close(self) -> None:
        """Cancel, at its next progress report, any update for which no reader is waiting."""
        self._is_closed = True

    def _update_snapshot(self) -> None:
        previous = self._snapshot
        updated = self._advance_snapshot(previous)
        with self._lock:
            if self._snapshot is previous:  # Otherwise a compaction has finished meanwhile, and takes precedence.
                self._snapshot = updated

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        if self._is_closed and not self._reader_count:
            raise CancelledError
        self._completed_fraction = done / max(total, 1)
        self._progress(stage, done, total)


@dataclass(frozen=True)
class IndexLayers[Base, Delta]:
    """`base` is out of date for `stale_rows`. Those of them that still exist are in `delta`."""

    revision: int = 0
    base: Base | None = None
    stale_rows: IntArray = field(default_factory=lambda: NO_ROWS)
    delta: Delta | None = None


@dataclass(frozen=True)
class IndexUpdate:
    """The rows that an index must update, each in ascending order."""

    stale: IntArray
    """All rows whose entries are out of date, including deleted ones."""
    encoded: IntArray
    """New rows, and rows with new features or capture metadata."""
    relabeled: IntArray
    """Rows of which only the labels changed."""


class IndexBuilder[Base, Delta](Protocol):
    """Builds one kind of index from rows of the library."""

    @property
    def depends_on_labels(self) -> bool: ...

    def build_base(self, rows: IntArray, progress: ProgressCallback) -> Base | None:
        """Index `rows`. Return `None` if none of them has features."""

    def update_delta(
        self, layers: IndexLayers[Base, Delta], update: IndexUpdate, progress: ProgressCallback
    ) -> Delta | None:
        """Return a copy of `layers.delta` with `update` applied."""

    def merge_layers(self, layers: IndexLayers[Base, Delta]) -> Base | None:
        """Return one base for both layers, or `None` if that requires a rebuild."""

    def write_base(self, base: Base, path: Path) -> None: ...

    def read_base(self, path: Path) -> Base: ...


class LayeredIndex[Base, Delta](SyncedIndex[IndexLayers[Base, Delta]]):
    """A large base layer that is cached on disk, and a delta layer in memory with the changes since."""

    def __init__(
        self,
        library: Library,
        builder: IndexBuilder[Base, Delta],
        cache: CacheFile,
        timeout: float | None,
        progress: ProgressCallback,
    ) -> None:
        super().__init__(library, timeout, progress)
        self._builder = builder
        self._cache = cache
        self._compaction_job: Future[None] | None = None

    def _advance_snapshot(self, snapshot: IndexLayers[Base, Delta] | None) -> IndexLayers[Base, Delta]:
        layers = snapshot or self._load_layers()
        changes = self._library.get_changes(layers.revision)
        if self._exceeds_fraction(changes.encoded, _REBUILD_FRACTION):
            layers = self._rebuild_layers()
            changes = self._library.get_changes(layers.revision)
        changed = changes.changed if self._builder.depends_on_labels else changes.encoded
        update = IndexUpdate(
            np.union1d(changed, changes.removed), changes.encoded, np.setdiff1d(changed, changes.encoded)
        )
        if not len(update.stale):
            return replace(layers, revision=changes.revision)
        delta = self._builder.update_delta(layers, update, self._report_progress)
        stale_rows = np.union1d(layers.stale_rows, changed if layers.base is None else update.stale)
        layers = IndexLayers(changes.revision, layers.base, stale_rows, delta)
        is_compacting = self._compaction_job is not None and not self._compaction_job.done()
        if not is_compacting and self._exceeds_fraction(stale_rows, _COMPACTION_FRACTION):
            self._compaction_job = _start_thread(partial(self._compact_layers, layers))
        return layers

    def _exceeds_fraction(self, rows: IntArray, fraction: float) -> bool:
        return len(rows) > MAX_IN_MEMORY_ROWS and len(rows) > fraction * self._library.count_images()

    def _load_layers(self) -> IndexLayers[Base, Delta]:
        revision = self._cache.read_revision()
        if revision is None or revision > self._library.get_revision():  # The library was restored from a backup.
            return IndexLayers()
        return IndexLayers(revision, self._builder.read_base(self._cache.path))

    def _rebuild_layers(self) -> IndexLayers[Base, Delta]:
        changes = self._library.get_changes(0)
        return self._save_base(changes.revision, self._builder.build_base(changes.changed, self._report_progress))

    def _save_base(self, revision: int, base: Base | None) -> IndexLayers[Base, Delta]:
        if base is not None and self._cache.save_payload(revision, partial(self._builder.write_base, base)):
            # A memory-mapped index occupies only the pages in use.
            return IndexLayers(revision, self._builder.read_base(self._cache.path))
        return IndexLayers(revision, base)

    def _compact_layers(self, layers: IndexLayers[Base, Delta]) -> None:
        try:
            base = self._builder.merge_layers(layers)
            compacted = self._rebuild_layers() if base is None else self._save_base(layers.revision, base)
            compacted = self._advance_snapshot(compacted)
        except TagloomError as error:  # No reader waits for this, and the current layers remain correct.
            logger.warning("The %s index was not compacted: %s", self._cache.name, error)
            return
        with self._lock:
            self._snapshot = compacted


def iter_feature_blocks(
    library: Library, keys: Mapping[str, str], rows: IntArray, stage: str, progress: ProgressCallback
) -> Iterator[tuple[IntArray, Features]]:
    """Yield those of `rows` that have features for the extractors `keys`, `BLOCK_ROWS` at a time, with the features."""
    for start in range(0, len(rows), BLOCK_ROWS):
        progress(stage, start, len(rows))
        yield from library.iter_features(keys, rows[start : start + BLOCK_ROWS])
    if len(rows):
        progress(stage, len(rows), len(rows))


def _start_thread(function: Callable[[], None]) -> Future[None]:
    """Run `function` on a daemon thread. An executor's thread would delay the process's exit."""
    future: Future[None] = Future()

    def run_function() -> None:
        try:
            function()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="tagloom-index", daemon=True).start()
    return future
