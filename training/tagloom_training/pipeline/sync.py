"""One pass of `tagloom sync`: import every source, refit if enough has changed, and write labels back.

Each step stores its progress in the library, so the next pass finishes the work of one that was killed.
"""

import hashlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from tagloom.annotation.tagger import Tagger
from tagloom.errors import SourceError, TagloomError
from tagloom.features import FeatureExtractor
from tagloom.images import find_photos
from tagloom.ingestion.encoding import EncodingPool, encode_missing_features
from tagloom.ingestion.sync_state import SourceSyncState, SyncState, read_sync_state, write_sync_state
from tagloom.integrations.immich import (
    READ_PERMISSIONS,
    WRITE_PERMISSIONS,
    ImmichClient,
    is_immich_url,
)
from tagloom.integrations.immich_tags import ImmichReport, ImmichTagWriter
from tagloom.labels import escape_unstorable
from tagloom.library import StoredImage, StoredSource
from tagloom.progress import MessageCallback, ProgressCallback, ignore_message, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.sidecars.policy import WriteOptions, WritePolicy
from tagloom.sidecars.report import RunReport
from tagloom.sidecars.runs import write_photos
from tagloom.sidecars.tools import Tool
from tagloom_training.pipeline.importing import SourceImporter
from tagloom_training.pipeline.planning import ImportPlanner, get_source_name, get_source_path
from tagloom_training.pipeline.run import Trainer, WorseModelError, open_source
from tagloom_training.pipeline.settings import FitRecord, SourceOptions
from tagloom_training.pipeline.status import record_status

_REFIT_SHARE = 0.05
_MAX_REFIT_COUNT = 200
"""A refit is due when this share of the library, or this many images, have changed."""
_DAY_SECONDS = 24 * 60 * 60
"""Fewer changes wait for a refit at most this long. An asset whose tags Immich dropped is retried as seldom."""
_WRITTEN_STATE_KEY = "written"


@dataclass(frozen=True, slots=True)
class SyncOptions:
    sources: Sequence[str] = ()
    """The sources to synchronize, which are added if they are new. Empty for all the stored ones."""
    write: WriteOptions | None = None
    """None to write no labels."""
    tool: Tool | None = None
    embed: bool = False
    min_changes: int | None = None
    """The number of changed images that makes a refit due. By default 5% of the library, and at most 200."""
    interval: timedelta | None = None
    """The pause before the next pass, which is only recorded."""


@dataclass
class _SourceRun:
    name: str
    location: Path | ImmichClient | None = None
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
                            self._write_labels(run)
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
        sources = library.sources.get_sources()
        locations = {get_source_name(source): source for source in self._options.sources} or {
            name: name if is_immich_url(name) else str(get_source_path(source)) for name, source in sources.items()
        }
        permissions = WRITE_PERMISSIONS if self._options.write else READ_PERMISSIONS
        self._runs = [_SourceRun(name) for name in locations]
        for run in self._runs:
            with self._catch_errors(run.errors):
                run.location = connections.enter_context(open_source(locations[run.name], permissions))
                planner = ImportPlanner(
                    library,
                    self._stored_images,
                    self._trainer.settings.blocks,
                    take_over=run.name not in sources,
                    settle=True,
                    progress=self._progress,
                )
                plan = planner.plan_import(run.location, {})
                if plan.scan.changed or plan.gone_ids or plan.superseded_ids:
                    self._forget_stored_images()
                importer = SourceImporter(library, plan, self._progress, self._report)
                importer.store_images(self._extractor, EncodingPool())
                run.name, run.importer = plan.scan.name, importer

        # Removals come last, so that a photo that moved to another source keeps its features.
        for run in self._runs:
            if run.importer:
                counts = run.importer.finish_import()
                self._encoded_count += counts.encoded
                self._waiting_count += counts.waiting
                if counts.encoded or counts.reused or counts.removed:
                    self._forget_stored_images()
                    self._notify(f"{run.name}: {counts.format_summary()}")
                for line in run.importer.plan.scan.skipped.format_summary():
                    self._report(f"{run.name}: {line}")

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
    def _tagger(self) -> Tagger:
        return Tagger(self._repository, progress=self._progress, lazy=True)

    def _write_labels(self, run: _SourceRun) -> None:
        """Write to the source's photos that changed since its last write; to all if the model or the options did."""
        library, options = self._repository.library, self._options
        if run.importer is None or options.write is None or (isinstance(run.location, Path) and run.location.is_file()):
            return  # A table is not a photo tool's collection.
        source = library.sources.get_sources()[run.name]
        written = source.state.get(_WRITTEN_STATE_KEY, {})
        revision, version = library.get_revision(), self._repository.get_current_version()
        key = hashlib.sha256(repr((version, options.write, options.tool, options.embed)).encode()).hexdigest()[:16]

        ids = {id for id, image in self._stored_images.items() if image.source == source.number}
        scan = run.importer.plan.scan
        if written.get("key") == key:
            entries = library.get_entries(library.get_changes(written["revision"]).changed).values()
            ids &= {*written["retry"], *(entry.id for entry in entries), *(image.record.id for image in scan.changed)}
            if not ids:
                return
        failed_ids = []
        if ready_ids := sorted(ids - scan.waiting_ids):
            policy = WritePolicy(self._tagger, options.write)
            if written.get("key") != key:
                self._notify(policy.format_summary())
            if isinstance(run.location, ImmichClient):
                failed_ids = self._write_to_immich(run.location, source, ready_ids, policy)
            else:
                failed_ids = self._write_to_files(source, ready_ids, policy)
        if failed_ids:
            run.errors.append(
                f"The labels of {len(failed_ids):,} photos could not be written, such as {failed_ids[0]}."
            )
        written = {"key": key, "revision": revision, "retry": sorted({*failed_ids, *(ids & scan.waiting_ids)})}
        library.sources.save_state(source.number, source.state | {_WRITTEN_STATE_KEY: written})

    def _write_to_files(self, source: StoredSource, ids: Sequence[str], policy: WritePolicy) -> list[str]:
        """Return the ids that failed."""
        id_by_path = {Path(os.fsdecode(self._stored_images[id].path or b"")): id for id in ids}
        report, failed_ids = RunReport(self._notify, self._report), []
        results = write_photos(
            find_photos(*id_by_path),
            self._tagger,
            policy,
            tool=self._options.tool,
            embed=self._options.embed,
            encoding=SourceOptions.from_stored(source.options).encoding or None,
        )
        for done, result in enumerate(results, start=1):
            self._progress("Writing", done, len(ids))
            report.add(result)
            if result.error:
                failed_ids += [id_by_path[path] for path in result.photo.files if path in id_by_path]
        self._written_count += report.changed_count
        return failed_ids

    def _write_to_immich(
        self, client: ImmichClient, source: StoredSource, ids: Sequence[str], policy: WritePolicy
    ) -> list[str]:
        """Return the ids that failed."""
        prefix = SourceOptions.from_stored(source.options).prefix
        assets = client.get_assets(id.removeprefix(prefix) for id in ids)
        writer = ImmichTagWriter(client, self._repository.library, retry_after_seconds=_DAY_SECONDS)
        report = ImmichReport(self._notify, self._report)
        writer.write_labels(list(assets), self._tagger, policy, report, self._progress)
        self._written_count += report.counts["changed"]
        return [prefix + asset_id for asset_id in report.failed_ids]

    def _create_state(self, started: SyncState, errors: list[str]) -> SyncState:
        sources, now = self._repository.library.sources.get_sources(), datetime.now(UTC)
        errors = errors + [error for run in self._runs for error in run.errors]
        return SyncState(
            state="failed" if errors else "ok",
            started_at=started.started_at,
            finished_at=now,
            last_success_at=started.last_success_at if errors else now,
            next_pass_at=now + self._options.interval if self._options.interval else None,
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
                    name=run.name,
                    ok=not run.errors,
                    message=" ".join(run.errors) or None,
                    image_count=sources[run.name].image_count if run.name in sources else 0,
                )
                for run in self._runs
            ],
        )
