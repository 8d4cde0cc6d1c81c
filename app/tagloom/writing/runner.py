"""`write` and `undo` on any target, for the commands, `sync`, dry runs and the preview.

A photo that fails is reported, and the others continue.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import batched

from tagloom.annotation.tagger import PhotoInputs, limit_blas_threads
from tagloom.connectors.target import AnyTarget, Outcome, TagChange, TagState, TargetItem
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


class LossyWriteError(UsageError):
    """A run would take back most of the written labels, which suggests a wrong model or option."""


@dataclass(slots=True)
class _Job:
    """One photo on its way through a run. An error in `outcome` ends it."""

    outcome: Outcome
    inputs: PhotoInputs = field(default_factory=lambda: PhotoInputs({}))
    state: TagState = field(default_factory=TagState)
    selection: Selection = field(default_factory=Selection)
    change: TagChange = field(default_factory=TagChange)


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
    items, dry_run = target.list_items(), target.options.dry_run
    if not dry_run:
        _check_library(policy.tagger.repository)
    cache = SkipCache(target, policy)
    written_count = lost_count = 0
    deferred: list[_Job] = []

    def finish_jobs(jobs: list[_Job]) -> Iterator[Outcome]:
        for job in _apply_plans(target, jobs):
            job.outcome.withheld = KeywordSet() if reset else job.state.removed
            cache.add_outcome(job.outcome, job.inputs, job.change.kept | job.change.added)
            yield job.outcome

    with limit_blas_threads(), ThreadPoolExecutor(get_cpu_count()) as pool:
        loader = InputLoader(target, policy.tagger, pool)
        for batch in _iter_batches(items, "Writing", progress):
            jobs = []
            for item in batch:
                if not reset and cache.is_up_to_date(item):
                    written_count += len(cache.entries[item.key].labels)
                    yield Outcome(item)
                else:
                    jobs.append(_Job(Outcome(item)))
            _select_labels(target, jobs, loader, policy, reset=reset)
            _plan_changes(target, jobs, policy, reset=reset)
            for job in jobs:
                written_count += len(job.state.written)
                # With the model and options of the last write, only the user's own edits can take a label back.
                entry = cache.entries.get(job.outcome.item.key)
                if not prune and (entry is None or entry.model_checksum != policy.model_checksum):
                    lost_count += len(job.outcome.removed - job.selection.revoked)
            if lost_count and not dry_run:  # Whether the loss is acceptable is known only after the last photo.
                deferred += (
                    _Job(Outcome(job.outcome.item), replace(job.inputs, features={}), selection=job.selection)
                    for job in jobs
                    if job.outcome.edits
                )
                jobs = [job for job in jobs if not job.outcome.edits]
            yield from finish_jobs(jobs)

    if lost_count >= _MIN_LOST_COUNT and lost_count > _MAX_LOST_SHARE * written_count:
        raise LossyWriteError(
            f"This would take back {lost_count:,} of the {written_count:,} labels that tagloom wrote, so none is taken "
            "back. Check --model and the options, or accept the loss: write with --prune."
        )
    for jobs in map(list, batched(deferred, _PHOTOS_PER_BATCH, strict=False)):
        _read_states(target, jobs)
        _plan_changes(target, jobs, policy, reset=reset)
        yield from finish_jobs(jobs)
    if not dry_run:
        cache.save(items)
        loader.clear_cache()


def undo_labels(
    target: AnyTarget, repository: ModelRepository, *, progress: ProgressCallback = ignore_progress
) -> Iterator[Outcome]:
    """Take back all that tagloom provably wrote to `target`, opened with `is_undo`, and yield each outcome."""
    for batch in _iter_batches(target.list_items(), "Undoing", progress):
        jobs = [_Job(Outcome(item)) for item in batch]
        _read_states(target, jobs)
        _plan_changes(target, jobs)
        for job in _apply_plans(target, jobs):
            if uncertain := job.state.uncertain:
                job.outcome.notes.append(
                    f"left in place, because there is no proof that tagloom wrote them: {uncertain}"
                )
            yield job.outcome
        if repository.has_library and not target.options.dry_run:
            with suppress(StorageError):  # `undo` works with a read-only library.
                save_entries(repository.library, target, {job.outcome.item.key: None for job in _filter_active(jobs)})


def _iter_batches(
    items: Sequence[TargetItem], stage: str, progress: ProgressCallback
) -> Iterator[Sequence[TargetItem]]:
    for start in range(0, len(items), _PHOTOS_PER_BATCH):
        yield items[start : start + _PHOTOS_PER_BATCH]
        progress(stage, min(start + _PHOTOS_PER_BATCH, len(items)), len(items))


def _filter_active(jobs: list[_Job]) -> list[_Job]:
    return [job for job in jobs if not job.outcome.error]


def _read_states(target: AnyTarget, jobs: list[_Job]) -> None:
    jobs = _filter_active(jobs)
    for job, state in zip(jobs, target.read_tags([job.outcome.item for job in jobs]), strict=True):
        if isinstance(state, TagloomError):
            job.outcome.error = str(state)
        else:
            job.state = state


def _select_labels(
    target: AnyTarget, jobs: list[_Job], loader: InputLoader, policy: WritePolicy, *, reset: bool
) -> None:
    """Load the inputs of `jobs`, which may take long, and only then read their tags and score them."""
    for job, inputs in zip(jobs, loader.load_inputs([job.outcome.item for job in jobs]), strict=True):
        if isinstance(inputs, TagloomError):
            job.outcome.error = str(inputs)
        else:
            job.inputs = inputs
    _read_states(target, jobs)
    jobs = _filter_active(jobs)
    for job in jobs:
        job.inputs = replace(job.inputs, capture=job.state.capture)
        if reset and job.state.removed:
            _withdraw_rejections(policy.tagger.repository, job, dry_run=target.options.dry_run)
    selections = policy.select_labels([job.inputs for job in jobs], [job.state.written for job in jobs])
    for job, selection in zip(jobs, selections, strict=True):
        job.selection = selection


def _plan_changes(
    target: AnyTarget, jobs: list[_Job], policy: WritePolicy | None = None, *, reset: bool = False
) -> None:
    rename = policy.rename_keyword if policy else None
    for job in _filter_active(jobs):
        job.change = compute_change(job.state, job.selection.keywords, rename, reset=reset)
        job.outcome = target.plan_change(job.outcome.item, job.state, job.change)


def _apply_plans(target: AnyTarget, jobs: list[_Job]) -> list[_Job]:
    """Return `jobs`, with their outcomes in place of their plans unless this is a dry run."""
    if not target.options.dry_run and (active := _filter_active(jobs)):
        for job, outcome in zip(active, target.apply_plans([job.outcome for job in active]), strict=True):
            job.outcome = outcome
    return jobs


def _withdraw_rejections(repository: ModelRepository, job: _Job, *, dry_run: bool) -> None:
    """Take the rejections that training derived from the labels that the user removed out of the job's feedback."""
    assert job.inputs.fingerprint is not None
    identity = job.inputs.fingerprint.identity
    if dry_run:
        verdicts = job.inputs.feedback.items()
        feedback = {label: value for label, value in verdicts if value or label.levels not in job.state.removed}
    else:
        repository.library.withdraw_source_rejections([identity])
        feedback = repository.get_feedback(identity)
    job.inputs = replace(job.inputs, feedback=feedback)


def _check_library(repository: ModelRepository) -> None:
    try:
        repository.library.provenance.save_records({"probe": None})
    except StorageError as error:
        raise UsageError(
            f"Nothing was written, because the model directory {escape_path(repository.path)} cannot record which "
            f"labels are tagloom's. Use a writable copy of it. {error}"
        ) from error
