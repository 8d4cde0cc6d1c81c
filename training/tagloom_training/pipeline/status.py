"""Progress reporting: the training status that a service shows, and the time estimate."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tagloom.errors import StorageError, TagloomError
from tagloom.ingestion.encoding import BACKFILL_STAGE
from tagloom.ingestion.importing import ENCODING_STAGE
from tagloom.labels import escape_unstorable
from tagloom.progress import MessageCallback, ProgressCallback
from tagloom.repository import ModelRepository, TrainingStatus

_WRITE_INTERVAL_SECONDS = 0.5
_LONG_RUN_SECONDS = 20 * 60


class WorseModelError(TagloomError):
    """The new version is clearly worse than the current one, which stays."""


class StatusRecorder:
    """A `ProgressCallback` that forwards to `progress` and stores the repository's training status."""

    def __init__(self, repository: ModelRepository, progress: ProgressCallback) -> None:
        self._repository, self._progress = repository, progress
        self._lock = threading.Lock()
        self._last_stage, self._last_time = "", 0.0
        self.final_message: str | None = None
        self.final_version: str | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)
        with self._lock:
            if stage != self._last_stage or time.monotonic() - self._last_time >= _WRITE_INTERVAL_SECONDS:
                self.write_status(TrainingStatus(state="running", stage=stage, done=done, total=total))
                self._last_stage, self._last_time = stage, time.monotonic()

    def write_status(self, status: TrainingStatus) -> None:
        with suppress(OSError, StorageError):  # If the disk is full, the training itself reports it.
            self._repository.version_store.write_status(status.model_dump_json())


@contextmanager
def record_status(repository: ModelRepository, progress: ProgressCallback) -> Iterator[StatusRecorder]:
    """Record the progress and the outcome of a training. The caller holds the training lock."""
    recorder = StatusRecorder(repository, progress)
    recorder.write_status(TrainingStatus(state="running"))
    try:
        yield recorder
    except Exception as error:
        message = str(error) if isinstance(error, TagloomError | OSError) else repr(error)
        status = TrainingStatus(
            state="failed", message=escape_unstorable(message), is_regression=isinstance(error, WorseModelError)
        )
        recorder.write_status(status)
        raise
    version = recorder.final_version or repository.get_current_version()
    recorder.write_status(TrainingStatus(state="done", version=version, message=recorder.final_message))


@dataclass
class TimeEstimator:
    """A `ProgressCallback` that forwards to `progress`, and tells `notify` once how long each encoding stage will take.

    `faster_features` is the `--features` value to suggest for a long run, if there is one.
    """

    progress: ProgressCallback
    notify: MessageCallback
    faster_features: str | None
    _start: tuple[float, int] | None = None
    _has_notified: bool = False

    def __call__(self, stage: str, done: int, total: int) -> None:
        self.progress(stage, done, total)
        if stage not in {ENCODING_STAGE, BACKFILL_STAGE} or (self._has_notified and done):
            return
        if done == 0:
            self._start, self._has_notified = None, False
        elif self._start is None:  # The first batch includes loading the encoder.
            self._start = time.monotonic(), done
        elif done < total:
            start_time, start_count = self._start
            seconds = (time.monotonic() - start_time) / (done - start_count) * (total - done)
            message = f"The remaining {total - done:,} images will take about {format_duration(seconds)} to encode."
            if seconds >= _LONG_RUN_SECONDS and self.faster_features:
                message += f" A faster, slightly less accurate encoder: --features {self.faster_features}"
            self.notify(message)
            self._has_notified = True


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 100 * 60 else f"{seconds / 3600:.1f} h"
