"""Holds the served model version, and replaces it without dropping a request."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger
from tagloom.api.observability import ServiceMetrics, log_event
from tagloom.curation.schemas import LibraryImage, Prediction
from tagloom.errors import TagloomError, UsageError
from tagloom.indexes.synced import MAX_IN_MEMORY_ROWS
from tagloom.ingestion.encoding import encode_missing_features
from tagloom.labels import LABEL_KINDS, fold_text
from tagloom.limits import MAX_PAGE_SIZE
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.repository.state import STARTER_VERSION
from tagloom.search import Finder

_INDEX_TIMEOUT_SECONDS = 20
_MAX_RETRY_SECONDS = 60
_MAX_UNSERVED_FINDERS = 2
_PREDICTION_OPTIONS = AnnotationOptions(top_k=100, accepted_only=True)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """One loaded version. A request reads it once and uses it until it completes."""

    version: str | None
    """The repository's name for it: `None` for the starter."""
    tagger: Tagger
    finder: Finder
    resources: ExitStack

    def add_predictions(self, images: Sequence[LibraryImage]) -> None:
        """Set each image's `predictions` to its accepted labels that people have not given."""
        if not images:
            return
        if len(images) > MAX_PAGE_SIZE:
            raise UsageError(
                f"predictions=true allows {MAX_PAGE_SIZE:,} images on a page; this one has {len(images):,}."
            )
        images_by_id, library = {image.id: image for image in images}, self.tagger.repository.library
        entries = library.get_entries([*library.get_rows_by_id(images_by_id).values()])
        predictions = self.finder.get_stored_predictions([row for row, entry in entries.items() if not entry.feedback])
        for entry, annotation in self.tagger.annotate_rows([*entries.keys() - predictions], _PREDICTION_OPTIONS):
            predictions[entry.row] = [
                Prediction(label=label.label, kind=kind, score=label.score, origin=label.origin)
                for kind, labels in zip(LABEL_KINDS, (annotation.concepts, annotation.tags), strict=True)
                for label in labels
            ]
        for row, accepted in predictions.items():
            given = {fold_text(name) for label in entries[row].labels for name in (label.name, *label.levels)}
            ranked = sorted(accepted, key=lambda prediction: (-prediction.score, prediction.label))
            images_by_id[entries[row].id].predictions = [item for item in ranked if fold_text(item.label) not in given]


@dataclass(frozen=True, slots=True)
class LoadFailure:
    """Why the repository's current version is not being served."""

    version: str | None
    reason: str
    first_attempt_at: float
    last_attempt_at: float

    def is_retry_due(self) -> bool:
        """Return whether to retry. Each delay equals the sum of the earlier ones, up to a maximum."""
        delay = min(self.last_attempt_at - self.first_attempt_at, _MAX_RETRY_SECONDS)
        return time.monotonic() - self.last_attempt_at >= delay


class ModelReloader:
    """Polls the repository for its current version every `poll_seconds`, on a background thread."""

    def __init__(
        self,
        repository: ModelRepository,
        metrics: ServiceMetrics,
        poll_seconds: float,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._repository, self._metrics, self._poll_seconds = repository, metrics, poll_seconds
        self._is_closed, self._poll_requested = False, threading.Event()
        self._finder_lock = threading.Lock()
        self._unserved_finders: dict[str, Finder] = {}
        """For comparisons, least recently used first. An activation reuses the indexes of its version's finder."""
        self.load_failure: LoadFailure | None = None
        self.served = self._load_version(repository.get_current_version(), progress)
        self._metrics.model.info({"version": self.served.tagger.model.version})
        threading.Thread(target=self._poll_repository, name="reloader", daemon=True).start()

    def request_poll(self) -> None:
        """Poll now, without waiting for the rest of the interval."""
        self._poll_requested.set()

    def get_finder(self, version: str) -> Finder:
        """Return a finder for any retained `version`. Its index builds continue between requests."""
        if version == ((served := self.served).version or STARTER_VERSION):
            return served.finder
        with self._finder_lock:
            finder = self._unserved_finders.pop(version, None) or self._create_finder(version)
            self._unserved_finders[version] = finder
            self._close_unserved_finders(_MAX_UNSERVED_FINDERS)
        return finder

    def close(self) -> None:
        """Stop polling and release the served version."""
        self._is_closed = True
        self.request_poll()
        self.served.resources.close()
        with self._finder_lock:
            self._close_unserved_finders()

    def _create_finder(self, version: str | None) -> Finder:
        return Finder(self._repository, self._repository.load_model(version), timeout=_INDEX_TIMEOUT_SECONDS)

    def _close_unserved_finders(self, retained_count: int = 0) -> None:
        while len(self._unserved_finders) > retained_count:
            self._unserved_finders.pop(next(iter(self._unserved_finders))).close()

    def _load_version(self, version: str | None, progress: ProgressCallback = ignore_progress) -> ServedModel:
        with ExitStack() as resources:
            if version is not None:
                resources.enter_context(self._repository.lease_version(version))
            with self._finder_lock:
                finder = self._unserved_finders.pop(version or STARTER_VERSION, None)
                self._close_unserved_finders()
            finder = finder or self._create_finder(version)
            resources.callback(finder.close)
            tagger = Tagger(self._repository, finder.model, progress=progress, stage_timer=self._metrics.time_stage)
            tagger.get_vocabulary().term_scorer.load_texts()
            return ServedModel(version, tagger, finder, resources.pop_all())

    def _poll_repository(self) -> None:
        last_error = None
        while True:
            self._poll_requested.wait(self._poll_seconds)
            self._poll_requested.clear()
            if self._is_closed:
                return
            try:
                self._reload_if_changed()
                last_error = None
            except Exception as error:  # After any error, the service keeps its version and continues to poll.
                if repr(error) != last_error:
                    last_error = repr(error)
                    log_event(logging.WARNING, "cannot poll the model directory", error, reason=_describe_error(error))

    def _reload_if_changed(self) -> None:
        version = self._repository.get_current_version()
        if version == self.served.version:
            self.load_failure = None
            return
        failure = self.load_failure if self.load_failure and self.load_failure.version == version else None
        if failure and not failure.is_retry_due():
            return
        try:
            loaded = self._load_version(version)
        except Exception as error:
            now, reason = time.monotonic(), _describe_error(error)
            self.load_failure = LoadFailure(version, reason, failure.first_attempt_at if failure else now, now)
            if not failure:
                self._metrics.model_refusals.inc()
                log_event(logging.ERROR, "refused a new version", version=version, reason=reason)
        else:
            self._activate_version(loaded)

    def _activate_version(self, loaded: ServedModel) -> None:
        previous = self.served
        try:
            if self._repository.has_library:
                # A small library's indexes take seconds, for which a search can wait. Annotating needs none.
                is_large = self._repository.library.count_images() > MAX_IN_MEMORY_ROWS
                loaded.finder.build_indexes(wait=is_large)
        finally:
            self.served, self.load_failure = loaded, None
            self._metrics.model.info({"version": loaded.tagger.model.version})
            log_event(logging.INFO, "serving a new version", model=loaded.tagger.model.version)
            previous.resources.close()
        if self._repository.has_library and loaded.tagger.extractor.keys != previous.tagger.extractor.keys:
            encode_missing_features(self._repository.library, loaded.tagger.extractor)


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, TagloomError | OSError) else type(error).__name__
