"""`write` and `undo` on any target, for the commands, `sync`, dry runs and the preview.

A photo that fails is reported, and the others continue.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tagloom.annotation.tagger import PhotoInputs, limit_blas_threads
from tagloom.annotation.vocabulary import Feedback
from tagloom.connectors.target import AnyTarget, Outcome, TagState, TargetItem
from tagloom.cpus import get_cpu_count
from tagloom.errors import StorageError, TagloomError, UsageError
from tagloom.images import escape_path
from tagloom.metadata.fields import KeywordSet
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.writing.diff import compute_change
from tagloom.writing.inputs import InputLoader
from tagloom.writing.policy import Selection, WritePolicy
from tagloom.writing.skip_cache import SkipCache, save_entries

# Scoring reads all the weights once per batch, and a photo server is waited for once per batch.
_PHOTOS_PER_BATCH = 128
_MAX_LOST_SHARE = 0.5
_MIN_LOST_COUNT = 20
_UNCERTAIN_NOTE = "left in place, because there is no proof that tagloom wrote them"


class LossyWriteError(UsageError):
    """A run would take back most of the written labels, which suggests a wrong model or option."""


@dataclass(slots=True)
class _Job:
    """One photo on its way through a run. An error in `outcome` ends it."""

    outcome: Outcome
    inputs: PhotoInputs = field(default_factory=lambda: PhotoInputs({}))
    selection: Selection = field(default_factory=Selection)
    state: TagState = field(default_factory=TagState)
    labels: KeywordSet = field(default_factory=KeywordSet)


def write_labels(
    target: AnyTarget,
    policy: WritePolicy,
    *,
    reset: bool = False,
    prune: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[Outcome]:
    """Make tagloom's labels in `target` those that `policy` selects, and yield the outcome for each photo.

    Args:
        target: The photos. With `target.options.dry_run`, the outcomes are only planned.
        policy: The model and the options.
        reset: Whether to forget which labels the user removed.
        prune: Whether to allow taking back most of the written labels.
        progress: Receives the number of photos done.

    Raises:
        UsageError: The library cannot record a write. Nothing has changed.
        LossyWriteError: No photo has changed since the first that would lose a label to another model or option.
    """
    items, repository = target.list_items(), policy.tagger.repository
    if not target.options.dry_run:
        _check_library(repository)
    with limit_blas_threads(), ThreadPoolExecutor(get_cpu_count()) as pool:
        run = _WriteRun(target, policy, InputLoader(target, policy.tagger, pool), reset=reset, prune=prune)
        for batch in _iter_batches(items, "Writing", progress):
            yield from run.write_batch(batch)
        yield from run.finish(items)


def undo_labels(
    target: AnyTarget, repository: ModelRepository, *, progress: ProgressCallback = ignore_progress
) -> Iterator[Outcome]:
    """Take back all that tagloom provably wrote to `target`, opened with `is_undo`, and yield each outcome."""
    for batch in _iter_batches(target.list_items(), "Undoing", progress):
        jobs = [_Job(Outcome(item)) for item in batch]
        for job in _read_states(target, jobs):
            job.outcome = target.plan_change(job.outcome.item, job.state, compute_change(job.state, KeywordSet()))
        for job in _apply_plans(target, jobs):
            if job.state.uncertain:
                job.outcome.notes.append(f"{_UNCERTAIN_NOTE}: {job.state.uncertain}")
            yield job.outcome
        if repository.has_library and not target.options.dry_run:
            with suppress(StorageError):  # `undo` works with a read-only library.
                save_entries(repository.library, target, {job.outcome.item.key: None for job in _filter_active(jobs)})


class _WriteRun:
    """The state of one call of `write_labels`."""

    def __init__(
        self, target: AnyTarget, policy: WritePolicy, loader: InputLoader, *, reset: bool, prune: bool
    ) -> None:
        self._target, self._policy, self._loader, self._reset, self._prune = target, policy, loader, reset, prune
        self._cache = SkipCache(target, policy)
        self._written_count = self._lost_count = 0
        self._deferred: list[_Job] = []

    def write_batch(self, items: Sequence[TargetItem]) -> Iterator[Outcome]:
        """Yield the outcomes of `items`, except for those whose edits must wait for `finish`."""
        jobs = []
        for item in items:
            if not self._reset and self._cache.is_up_to_date(item):
                self._written_count += len(self._cache.entries[item.key].labels)
                yield Outcome(item)
            else:
                jobs.append(_Job(Outcome(item)))
        for job in self._select_labels(jobs):
            self._plan_change(job)
            self._written_count += len(job.state.written)
            # With the model and options of the last write, only the user's own edits can take a label back.
            entry = self._cache.entries.get(job.outcome.item.key)
            if not self._prune and (entry is None or entry.model_checksum != self._policy.model_checksum):
                self._lost_count += len(job.outcome.removed - job.selection.revoked)
        if self._lost_count and not self._target.options.dry_run:  # Only the total tells whether that is too many.
            changed, jobs = [job for job in jobs if job.outcome.edits], [job for job in jobs if not job.outcome.edits]
            self._deferred += (_Job(Outcome(job.outcome.item), job.inputs, job.selection) for job in changed)
        yield from self._complete_jobs(jobs)

    def finish(self, items: Sequence[TargetItem]) -> Iterator[Outcome]:
        """Check the loss over all `items`, then plan the deferred photos again and yield their outcomes."""
        if self._lost_count >= _MIN_LOST_COUNT and self._lost_count > _MAX_LOST_SHARE * self._written_count:
            raise LossyWriteError(
                f"This would take back {self._lost_count:,} of the {self._written_count:,} labels that tagloom wrote, "
                "so none is taken back. Check --model and the options, or accept the loss: write with --prune."
            )
        while jobs := self._deferred[:_PHOTOS_PER_BATCH]:
            del self._deferred[:_PHOTOS_PER_BATCH]
            for job in _read_states(self._target, jobs):
                self._plan_change(job)
            yield from self._complete_jobs(jobs)
        if not self._target.options.dry_run:
            self._cache.save(items)
            self._loader.clear_cache()

    def _select_labels(self, jobs: list[_Job]) -> list[_Job]:
        """Load the inputs of `jobs`, which may take long, then read their tags. Return those that can be scored."""
        for job, inputs in zip(jobs, self._loader.load_inputs([job.outcome.item for job in jobs]), strict=True):
            if isinstance(inputs, TagloomError):
                job.outcome.error = str(inputs)
            else:
                job.inputs = inputs
        jobs = _read_states(self._target, jobs)
        photos = [replace(job.inputs, capture=job.state.capture, feedback=self._get_feedback(job)) for job in jobs]
        selections = self._policy.select_labels(photos, [job.state.written for job in jobs])
        for job, photo, selection in zip(jobs, photos, selections, strict=True):
            job.inputs, job.selection = replace(photo, features={}), selection
        return jobs

    def _get_feedback(self, job: _Job) -> Feedback:
        """A reset also withdraws the rejections that training derived from the labels that the user removed."""
        feedback, fingerprint, repository = job.inputs.feedback, job.inputs.fingerprint, self._policy.tagger.repository
        if not (self._reset and job.state.removed and fingerprint):
            return feedback
        if self._target.options.dry_run:
            return {label: value for label, value in feedback.items() if value or label.levels not in job.state.removed}
        repository.library.withdraw_source_rejections([fingerprint.identity])
        return repository.get_feedback(fingerprint.identity)

    def _plan_change(self, job: _Job) -> None:
        change = compute_change(job.state, job.selection.keywords, self._policy.rename_keyword, reset=self._reset)
        job.outcome, job.labels = self._target.plan_change(job.outcome.item, job.state, change), change.labels

    def _complete_jobs(self, jobs: Sequence[_Job]) -> Iterator[Outcome]:
        for job in _apply_plans(self._target, jobs):
            job.outcome.withheld = KeywordSet() if self._reset else job.state.removed
            self._cache.add_outcome(job.outcome, job.inputs, job.labels)
            yield job.outcome


def _iter_batches[Item](items: Sequence[Item], stage: str, progress: ProgressCallback) -> Iterator[Sequence[Item]]:
    for start in range(0, len(items), _PHOTOS_PER_BATCH):
        yield items[start : start + _PHOTOS_PER_BATCH]
        progress(stage, min(start + _PHOTOS_PER_BATCH, len(items)), len(items))


def _filter_active(jobs: Sequence[_Job]) -> list[_Job]:
    return [job for job in jobs if not job.outcome.error]


def _read_states(target: AnyTarget, jobs: Sequence[_Job]) -> list[_Job]:
    """Read the tags of the active `jobs`, and return those that are still active."""
    jobs = _filter_active(jobs)
    for job, state in zip(jobs, target.read_tags([job.outcome.item for job in jobs]), strict=True):
        if isinstance(state, TagloomError):
            job.outcome.error = str(state)
        else:
            job.state = state
    return _filter_active(jobs)


def _apply_plans(target: AnyTarget, jobs: Sequence[_Job]) -> Sequence[_Job]:
    """Return `jobs`, with their outcomes in place of their plans unless this is a dry run."""
    if not target.options.dry_run and (active := _filter_active(jobs)):
        for job, outcome in zip(active, target.apply_plans([job.outcome for job in active]), strict=True):
            job.outcome = outcome
    return jobs


def _check_library(repository: ModelRepository) -> None:
    try:
        repository.library.provenance.save_records({"probe": None})
    except StorageError as error:
        raise UsageError(
            f"Nothing was written, because the model directory {escape_path(repository.path)} cannot record which "
            f"labels are tagloom's. Use a writable copy of it. {error}"
        ) from error
