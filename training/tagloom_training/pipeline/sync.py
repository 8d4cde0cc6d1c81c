"""One pass of `tagloom sync`: import every source, refit if enough has changed, and write labels back.

Each step stores its progress in the library, so the next pass finishes the work of one that was killed.
"""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from pydantic import BaseModel

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.registry import create_source
from tagloom.connectors.source import Source, get_source_location
from tagloom.connectors.target import TargetOptions
from tagloom.errors import SourceError, TagloomError, UsageError
from tagloom.features import FeatureExtractor
from tagloom.ingestion.encoding import EncodingPool, encode_missing_features
from tagloom.ingestion.importing import SourceImporter
from tagloom.ingestion.planning import plan_import
from tagloom.ingestion.scanning import ImportContext, SourceScan
from tagloom.ingestion.sync_state import SourceSyncState, SyncState, read_sync_state, write_sync_state
from tagloom.labels import escape_unstorable
from tagloom.library import StoredImage
from tagloom.progress import MessageCallback, ProgressCallback, ignore_message, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.report import RunReport
from tagloom.writing.runner import write_labels
from tagloom_training.pipeline.run import Trainer, report_other_labels
from tagloom_training.pipeline.settings import FitRecord
from tagloom_training.pipeline.status import WorseModelError, record_status

_REFIT_SHARE = 0.05
_MAX_REFIT_COUNT = 200
"""A refit is due when this share of the library, or this many images, have changed."""
_DAY_SECONDS = 24 * 60 * 60
"""Fewer changes wait for a refit at most this long. A write that keeps failing is retried as seldom."""
_WRITTEN_STATE_KEY = "last_write"


@dataclass(frozen=True, slots=True)
class SyncOptions:
    sources: Sequence[str] = ()
    """The sources to synchronize, which are added if they are new. Empty for all the stored ones."""
    ignore: Sequence[str] | None = None
    """The patterns to store with the sources. None keeps theirs."""
    write: WriteOptions | None = None
    """None to write no labels."""
    target: TargetOptions = field(default_factory=TargetOptions)
    min_changes: int | None = None
    """The number of changed images that makes a refit due. By default 5% of the library, and at most 200."""
    interval: timedelta | None = None
    retry_delay: timedelta | None = None
    """The pauses before the next pass if this one succeeds and if it fails. They are only recorded."""


class _LastWrite(BaseModel):
    """Lets a pass skip the photos that cannot have changed. The field names are the stored format."""

    key: str = ""
    """A checksum of the model's version, the vocabulary's revision and the options."""
    revision: int = 0
    error: str | None = None
    failed_since: float = 0
    retry_at: float = 0


@dataclass
class _SourceRun:
    source: Source
    importer: SourceImporter | None = None
    errors: list[str] = field(default_factory=list)


class SyncPass:
    """One pass over `repository`. `notify` receives a line for each change, and `report` one for each problem."""

    def __init__(
        self,
        repository: ModelRepository,
        options: SyncOptions,
        *,
        progress: ProgressCallback = ignore_progress,
        report: MessageCallback = ignore_message,
        notify: MessageCallback = ignore_message,
    ) -> None:
        self._repository, self._options = repository, options
        self._progress, self._report, self._notify = progress, report, notify
        self._runs: list[_SourceRun] = []
        self._encoded_count = self._written_count = self._waiting_count = self._unfitted_count = 0
        self._published_version: str | None = None

    def run(self) -> SyncState:
        """Run the pass and return its stored state. Raises `BusyError` if a training or another pass is running.

        A source that fails is reported in the state, and the other sources are still processed.
        """
        repository = self._repository
        if not (self._options.sources or repository.has_library):
            raise SourceError(f"{repository.path} has no sources. Name one, or add it with: tagloom train SOURCE")
        stored = repository.library.sources.get_sources()
        if self._options.ignore is not None and not self._options.sources and len(stored) > 1:
            raise UsageError("--ignore is stored with a source, and there are several: name one.")
        sources = map(create_source, self._options.sources or map(get_source_location, stored.values()))
        self._runs = [_SourceRun(source) for source in {source.name: source for source in sources}.values()]
        with repository.version_store.lock_training(), ExitStack() as connections:
            previous = read_sync_state(repository)
            started = previous.model_copy(update={"state": "running", "started_at": datetime.now(UTC)})
            write_sync_state(repository, started)
            errors: list[str] = []
            with self._catch_errors(errors):
                self._trainer = Trainer(repository, {}, self._report)
                self._progress = self._trainer.estimate_time(self._progress, self._notify)
                self._import_sources(connections)
                self._refit_if_due()
                if self._options.write and repository.get_current_version():
                    for run in self._runs:
                        with self._catch_errors(run.errors):
                            if run.importer and (error := self._write_changes(run.importer.scan)):
                                run.errors.append(error)
            write_sync_state(repository, state := self._create_state(started, errors))
        return state

    @contextmanager
    def _catch_errors(self, errors: list[str]) -> Iterator[None]:
        try:
            yield
        except (TagloomError, OSError) as error:
            errors.append(escape_unstorable(str(error)))
            self._report(f"error: {error}")

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return self._trainer.create_extractor(self._progress)

    @cached_property
    def _stored_images(self) -> dict[str, StoredImage]:
        return self._repository.library.sources.get_images()

    def _forget_stored_images(self) -> None:
        with suppress(AttributeError):
            del self._stored_images

    def _import_sources(self, connections: ExitStack) -> None:
        library = self._repository.library
        library.resolve_legacy_photos(self._progress)
        stored_names, blocks = library.sources.get_sources().keys(), self._trainer.settings.blocks
        for run in self._runs:
            with self._catch_errors(run.errors):
                connections.enter_context(run.source.connect(for_writing=bool(self._options.write)))
                is_new = run.source.name not in stored_names
                context = ImportContext(
                    library, self._stored_images, blocks, take_over=is_new, settle=True, progress=self._progress
                )
                plan = plan_import(context, run.source, {"ignore": self._options.ignore})
                if plan.scan.changed or plan.scan.gone_ids or plan.superseded_ids:
                    self._forget_stored_images()
                importer = SourceImporter(plan, self._extractor, EncodingPool(), self._report)
                importer.store_images()
                run.source, run.importer = plan.scan.source, importer

        # Removals come last, so that a photo that moved to another source keeps its features.
        for importer in (run.importer for run in self._runs if run.importer):
            counts, name = importer.finish_import(), importer.scan.source.name
            self._encoded_count += counts.encoded
            self._waiting_count += counts.waiting
            if counts.encoded or counts.reused or counts.removed:
                self._forget_stored_images()
                self._notify(f"{name}: {counts.format_summary()}")
                report_other_labels(library, self._report)
            for line in importer.scan.listing.skipped.format_summary():
                self._report(f"{name}: {line}")

    def _refit_if_due(self) -> None:
        """Changes are counted from the last fit, so that a rollback or a refused version does not cause another."""
        repository, library = self._repository, self._repository.library
        if not (image_count := library.count_images()):
            return
        last_fit, current = FitRecord.read(library), self._trainer.current_model
        version = last_fit.version if last_fit else current.version if current else None
        change_count = library.count_changes_since_training(version) if version else None
        if change_count is not None:
            required_count = self._options.min_changes or min(math.ceil(_REFIT_SHARE * image_count), _MAX_REFIT_COUNT)
            is_overdue = change_count > 0 and (not last_fit or time.time() - last_fit.finished_at > _DAY_SECONDS)
            if change_count < required_count and not is_overdue:
                self._unfitted_count = change_count
                return
        try:
            with record_status(repository, self._progress) as progress:
                self._encoded_count += encode_missing_features(library, self._extractor, progress=progress)
                self._published_version = self._trainer.fit_version(self._extractor, progress=progress).version
            self._notify(f"Version {self._published_version} is now current.")
        except WorseModelError as error:
            self._report(str(error))

    @cached_property
    def _policy(self) -> WritePolicy:
        return WritePolicy(Tagger(self._repository, progress=self._progress, lazy=True), self._options.write)

    def _write_changes(self, scan: SourceScan) -> str | None:
        """Write to the photos that changed since the last write, or to all if more did. Return the standing error."""
        library, options, now = self._repository.library, self._options, time.time()
        last = _LastWrite.model_validate(scan.previous_state.get(_WRITTEN_STATE_KEY, {}))
        revision = library.get_revision()
        inputs = (
            self._repository.get_current_version(),
            library.sources.get_vocabulary_revision(),
            options.write,
            options.target,
        )
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        is_full = last.key != key or bool(last.error and now >= last.retry_at)
        changed_ids = () if is_full else library.get_ids(library.get_changes(last.revision).changed).values()
        images = {
            id.removeprefix(scan.options.prefix): image
            for id in sorted(self._stored_images if is_full else {*changed_ids, *scan.changed})
            if (image := self._stored_images.get(id)) and image.source == scan.number and id not in scan.waiting_ids
        }
        if not (images or is_full):
            return last.error
        error = self._write_images(scan, images, print_policy=last.key != key) if images else None
        if error:  # The delay grows with the age of the failure, because a retry examines every photo.
            last.failed_since = last.failed_since if last.error else now
            last.retry_at = now + min(now - last.failed_since, _DAY_SECONDS)
        last.key, last.revision, last.error = key, revision, error or (None if is_full else last.error)
        library.sources.update_state(scan.number, {_WRITTEN_STATE_KEY: last.model_dump()})
        return last.error

    def _write_images(self, scan: SourceScan, images: dict[str, StoredImage], *, print_policy: bool) -> str | None:
        report = RunReport(self._notify, self._report)
        options = replace(self._options.target, encoding=scan.options.encoding or None)
        with scan.source.open_target(self._repository, options, images) as target:
            if target is None:
                return None
            if print_policy:
                self._notify(self._policy.format_summary())
            for outcome in write_labels(target, self._policy, progress=self._progress):
                report.add(outcome)
        self._written_count += report.changed_count
        if not (names := report.failed_names):
            return None
        return f"The labels of {len(names):,} photos could not be written, such as {names[0]}."

    def _create_state(self, started: SyncState, errors: list[str]) -> SyncState:
        sources, now = self._repository.library.sources.get_sources(), datetime.now(UTC)
        errors = errors + [error for run in self._runs for error in run.errors]
        delay = self._options.retry_delay if errors else self._options.interval
        return SyncState(
            state="failed" if errors else "ok",
            started_at=started.started_at,
            finished_at=now,
            last_success_at=started.last_success_at if errors else now,
            next_pass_at=now + delay if delay else None,
            pass_count=started.pass_count + 1,
            failure_count=started.failure_count + bool(errors),
            encoded_count=self._encoded_count,
            written_count=self._written_count,
            waiting_count=self._waiting_count,
            unfitted_count=self._unfitted_count,
            version=self._published_version,
            message=" ".join(errors) or None,
            sources=[
                SourceSyncState(
                    name=run.source.name,
                    ok=not run.errors,
                    message=" ".join(run.errors) or None,
                    image_count=sources[run.source.name].image_count if run.source.name in sources else 0,
                )
                for run in self._runs
            ],
        )
