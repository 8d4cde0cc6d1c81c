"""Validation folds that never divide an event, a burst or a set of near-duplicates."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices
from tagloom_training.methods import TrainingSet

_MAX_ROWS, _MAX_CELLS = 6_000, 6_000_000
_MIN_ROWS = 500
_FOLD_COUNTS = {500: 8, 2_500: 5, _MAX_ROWS + 1: 3}
"""Fewer than this many rows -> folds. Small collections need larger training sets, and can afford them."""
_DUPLICATE_COSINE, _BURST_COSINE = 0.85, 0.5
_BURST_SECONDS = 30
_MAX_GROUP_FRACTION = 1 / 3
_MAX_EVENT_GROUP_FRACTION = 0.6


@dataclass(frozen=True)
class Fold:
    """The rows to score, and the rows to fit on."""

    test_rows: IntArray
    training_mask: BoolArray


@dataclass(frozen=True)
class Split:
    """Folds over the annotated rows, or over a sample of them if they are many."""

    folds: list[Fold]
    groups: IntArray
    """For each of `rows`, its group of events and near-duplicates."""
    duplicate_groups: IntArray
    """For each of `rows`, its group of near-duplicates alone."""
    is_across_events: bool

    @property
    def rows(self) -> IntArray:
        """The held-out rows, fold after fold."""
        return np.concatenate([fold.test_rows for fold in self.folds])


def split_rows(data: TrainingSet, taken_at: FloatArray, events: IntArray) -> Split:
    """Cross-validate a small collection, and hold out one sample of a large one.

    Args:
        taken_at: Each image's capture time in seconds, or NaN.
        events: Each image's event, or -1.
    """
    random, annotated = np.random.default_rng(data.seed), np.flatnonzero(data.annotated)
    max_rows = min(_MAX_ROWS, max(_MIN_ROWS, _MAX_CELLS // data.present.shape[1]))
    is_whole = len(annotated) <= max_rows
    if np.bincount(events[annotated] + 1)[1:].max(initial=0) > _MAX_EVENT_GROUP_FRACTION * len(annotated):
        events = np.full_like(events, -1)
    # An image outside every event is an event of its own.
    events = np.unique(np.where(events < 0, -1 - np.arange(len(events)), events), return_inverse=True)[1]
    sample = annotated if is_whole else _sample_events(data, events, min(max_rows, len(annotated) // 4), random)

    # Where nearly everything looks alike, as in a time-lapse, the cosine limits rise until the rows separate.
    for slack in (0, 0.5, 0.75, 0.9, 0.97, 0.995, 2):
        duplicates = _find_duplicates(data.vectors, taken_at, sample, annotated, slack)
        links = duplicates[:, np.searchsorted(annotated, sample)].tocoo()
        duplicate_groups = connected_components(links, directed=False)[1]
        if np.bincount(duplicate_groups).max() <= max(1, len(sample) * _MAX_GROUP_FRACTION) and (
            is_whole or len(np.unique(duplicates.indices)) < len(annotated) * 0.7
        ):
            break
    event_links = coo_array((links.data, (events[sample[links.row]], events[sample[links.col]])), (len(events),) * 2)
    groups: IntArray = connected_components(event_links, directed=False)[1][events[sample]]
    # If look-alikes chain most events together, each fold excludes its own rows' look-alikes instead.
    if np.bincount(groups).max() > max(1, len(sample) * _MAX_EVENT_GROUP_FRACTION):
        groups = events[sample]
    distinct, groups = np.unique(groups, return_inverse=True)
    groups = random.permutation(len(distinct))[groups]

    fold_members: list[IntArray] = [np.arange(len(sample))]
    if is_whole:
        fold_count = min(len(distinct), next(count for size, count in _FOLD_COUNTS.items() if len(sample) < size))
        fold_members = _assign_folds(groups, fold_count)
    folds = []
    for members in fold_members:
        training_mask = ~np.isin(events, events[sample[members]])
        without_duplicates = training_mask.copy()
        without_duplicates[annotated[duplicates[members].indices]] = False
        folds.append(
            Fold(sample[members], without_duplicates if without_duplicates[annotated].any() else training_mask)
        )
    order = np.concatenate(fold_members)
    return Split(folds, groups[order], duplicate_groups[order], len(set(events[sample])) < len(sample))


def _sample_events(data: TrainingSet, events: IntArray, size: int, random: np.random.Generator) -> IntArray:
    """Sample rows event by event, equally for each kind of label, leaving at least three quarters of each kind."""
    kinds = [np.flatnonzero(targets.annotated) for _, targets, _ in data.list_kinds()]
    event_order = random.permutation(len(events))[events]
    samples = [rows[np.argsort(event_order[rows])[: min(size // len(kinds), -(-len(rows) // 4))]] for rows in kinds]
    return np.unique(np.concatenate(samples))


def _find_duplicates(
    vectors: FloatArray, taken_at: FloatArray, rows: IntArray, others: IntArray, slack: float
) -> csr_array:
    """Return rows x others: the pairs that are nearly identical, or similar and taken within one burst."""
    duplicate_cosine, burst_cosine = (limit + (1 - limit) * slack for limit in (_DUPLICATE_COSINE, _BURST_COSINE))
    row_vectors, pairs = vectors[rows], []
    for part in make_row_slices(len(others), len(rows)):
        cosines = row_vectors @ vectors[others[part]].T
        left, right = np.nonzero(cosines > (duplicate_cosine if np.isnan(taken_at[rows]).all() else burst_cosine))
        seconds = np.abs(taken_at[rows[left]] - taken_at[others[part][right]])
        is_linked = (cosines[left, right] > duplicate_cosine) | (seconds <= _BURST_SECONDS)
        pairs.append(np.stack([left[is_linked], right[is_linked] + part.start]).astype(np.int32))
    left, right = np.hstack(pairs)
    return csr_array(coo_array((np.ones(len(left), dtype=bool), (left, right)), shape=(len(rows), len(others))))


def _assign_folds(groups: IntArray, fold_count: int) -> list[IntArray]:
    """Return the indices in each fold, as `GroupKFold` does. Importing scikit-learn would add 0.6 s to a retrain."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    folds, totals = np.empty(len(sizes), dtype=np.intp), np.zeros(fold_count, dtype=np.intp)
    for group in np.argsort(sizes, kind="stable")[::-1]:
        folds[group] = totals.argmin()
        totals[folds[group]] += sizes[group]
    return [np.flatnonzero(folds[groups] == fold) for fold in range(fold_count)]
