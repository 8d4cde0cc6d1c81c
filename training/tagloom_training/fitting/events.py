"""Infers events from capture times, positions and directories, and learns which labels belong to them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, hstack

from tagloom.arrays import BoolArray, FloatArray, IntArray, logit, make_row_slices, normalize_rows, sigmoid
from tagloom.library import TrainingCollection
from tagloom.model import HeldOutPredictions
from tagloom.model.events import EventContext, EventIndex, compute_distances, compute_positions
from tagloom_training.methods import TrainingSet

_HOUR = 3_600
_MAX_GAP_SECONDS = 8 * _HOUR
"""A night ends an event."""
_MAX_GAP_ACROSS_DIRECTORIES_SECONDS = _HOUR
_MAX_OCCASION_GAP_SECONDS = 72 * _HOUR
"""Events this close together, such as the days of one trip, are no independent evidence about a label."""
_MAX_STEP_KILOMETERS = 50
_SITE_RADII_KILOMETERS = (10.0, 2.0, 0.3)
"""A city, a district, a venue."""
_MAX_SITES_PER_LABEL = 200
_MAX_SAMPLE_ROWS = 2_000

_MIN_EXAMPLES = 3
_MIN_COVERAGE, _FULL_COVERAGE = 0.45, 0.9
"""Of the annotated images in a label's events, the fraction that have it."""
_MAX_SUBSET_DISTANCE = 2.5
"""The squared distance between the means of two random subsets of an event is 1 in these units."""
_MIN_REPEAT_COSINE = 0.35
"""Between a label's centered mean images on different occasions. Unrelated occasions have about 0."""
_OUTSIDE_FACTOR, _UNKNOWN_FACTOR = 0.02, 0.3
BOUND_THRESHOLD = 0.4

_OFFSET_PSEUDO_COUNT = 0.5
_OFFSET_SLOPE_PENALTY = 5.0
_OFFSET_SHRINKAGE = 0.5
"""The served fit has seen the event's annotated images, so it already explains part of a held-out residual."""
_MIN_OFFSET = 0.1


@dataclass(frozen=True)
class Events:
    """The events of a collection."""

    index: EventIndex
    ids: IntArray
    """Each image's event, or -1."""
    positions: FloatArray
    """images x 3, in kilometers; NaN where unknown."""

    @property
    def count(self) -> int:
        """The number of events."""
        return len(self.index.start_times) + len(self.index.directories)

    def get_membership(self, rows: IntArray | None = None) -> csr_array:
        """Return events x images, or events x `rows`: 1 where the image is in the event."""
        ids = self.ids if rows is None else self.ids[rows]
        members = np.flatnonzero(ids >= 0)
        return csr_array((np.ones(len(members), np.float32), (ids[members], members)), shape=(self.count, len(ids)))


def infer_events(collection: TrainingCollection) -> Events:
    """Group dated images by gaps in time and position, and undated images by directory."""
    times, positions = collection.taken_at, compute_positions(collection.latitude, collection.longitude)
    directories = np.array(collection.directories, dtype=object)
    dated = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    gaps = np.diff(times[dated], prepend=-np.inf)
    is_start = gaps > _MAX_GAP_SECONDS
    is_start[1:] |= (gaps[1:] > _MAX_GAP_ACROSS_DIRECTORIES_SECONDS) & (
        directories[dated[1:]] != directories[dated[:-1]]
    )
    located = np.flatnonzero(np.isfinite(positions[dated, 0]))
    steps = np.linalg.norm(np.diff(positions[dated[located]], axis=0), axis=1)
    is_start[located[1:]] |= (steps > _MAX_STEP_KILOMETERS) & (gaps[located[1:]] > 0)
    firsts = np.flatnonzero(is_start)
    margins = np.minimum(np.append(gaps[firsts], np.inf), _MAX_GAP_SECONDS) / 2
    index = EventIndex(
        times[dated[firsts]] - margins[:-1],
        np.maximum.reduceat(times[dated], firsts) + margins[1:],
        np.fmin.reduceat(positions[dated], firsts) - _MAX_STEP_KILOMETERS,
        np.fmax.reduceat(positions[dated], firsts) + _MAX_STEP_KILOMETERS,
        _find_event_directories(collection),
    )
    return Events(index, index.find_events(times, positions, collection.directories), positions)


def _find_event_directories(collection: TrainingCollection) -> tuple[str, ...]:
    """The directories of undated images, except a collection's only directory and those that are classes.

    In a class directory, such as `--tags-from folders` reads, every image has the same labels.
    """
    rows_by_directory: dict[str, list[int]] = {}
    for row in np.flatnonzero(np.isnan(collection.taken_at)).tolist():
        if (directory := collection.directories[row]) is not None:
            rows_by_directory.setdefault(directory, []).append(row)
    if len(set(collection.directories) - {None}) < 2:
        return ()
    return tuple(
        directory
        for directory, rows in sorted(rows_by_directory.items())
        if len(rows) > 1 and set(Counter(collection.listed[rows].indices.tolist()).values()) != {len(rows)}
    )


def get_validation_groups(events: Events, present: csr_array) -> IntArray:
    """Return each image's event for cross-validation, or -1.

    Directories count only if most labels (`present` is images x labels) also occur outside their own directory.
    Otherwise they group images by subject, and holding one out would remove the subject from training.
    """
    timed_count = len(events.index.start_times)
    counts = csr_array(events.get_membership()[timed_count:] @ present)
    confined = counts.data[counts.data > 0.8 * present.sum(axis=0)[counts.indices]].sum()
    return np.where((events.ids < timed_count) | (confined <= 0.3 * counts.sum()), events.ids, -1)


def find_bound_candidates(collection: TrainingCollection, events: Events, vectors: FloatArray) -> BoolArray:
    """Return, for each label, whether its examples suggest an occasion or a place rather than something visible.

    Such a tag covers its events, regardless of what the images show (`vectors` is images x features), and either has
    one occasion, has one location, or looks different on each occasion.
    """
    is_candidate = np.zeros(len(collection.labels), dtype=bool)
    present, membership = collection.present, events.get_membership()
    hits, annotated_counts, sizes = _count_by_event(collection, events)
    totals = present.sum(axis=0)
    coverages = hits.sum(axis=1) / np.maximum(hits.sign() @ annotated_counts, 1)
    is_eligible = (totals >= _MIN_EXAMPLES) & (hits.sum(axis=1) >= 0.8 * totals) & (coverages >= _MIN_COVERAGE)
    examples_by_label, mean = csr_array(present.T), vectors.mean(axis=0)
    for label in np.flatnonzero(
        is_eligible & np.array([label.kind == "tag" for label in collection.labels], bool)
    ).tolist():
        label_events, rows = hits[[label]].indices, examples_by_label[[label]].indices
        examples = _subsample(rows[events.ids[rows] >= 0])
        others = _subsample(np.setdiff1d(membership[label_events].indices, rows))
        covers_all = coverages[label] >= _FULL_COVERAGE and totals[label] >= sizes[label_events].sum() / 2
        if not covers_all and not _is_random_subset(vectors[examples], vectors[others]):
            continue
        positions = events.positions[examples][np.isfinite(events.positions[examples, 0])]
        is_located = len(positions) > len(examples) / 2
        occasions = _number_occasions(events, label_events)[events.ids[examples]]
        is_candidate[label] = (
            is_located and compute_distances(positions, positions[:1]).max() <= _MAX_STEP_KILOMETERS
        ) or not _looks_alike_on_each_occasion(vectors[examples] - mean, occasions)
    return is_candidate


def _count_by_event(collection: TrainingCollection, events: Events) -> tuple[csr_array, FloatArray, FloatArray]:
    """Return labels x events example counts, and each event's numbers of annotated images and of all images."""
    membership = events.get_membership()
    is_annotated = (collection.present + collection.rejected).sum(axis=1) > 0
    return csr_array((membership @ collection.present).T), membership @ is_annotated, membership.sum(axis=1)


def _subsample(rows: IntArray) -> IntArray:
    return rows[:: len(rows) // _MAX_SAMPLE_ROWS + 1]


def _is_random_subset(examples: FloatArray, others: FloatArray) -> bool:
    if not len(others):
        return True
    variance = np.vstack([examples, others]).var(axis=0, ddof=1).sum() * (1 / len(examples) + 1 / len(others))
    return bool(np.square(examples.mean(axis=0) - others.mean(axis=0)).sum() <= _MAX_SUBSET_DISTANCE * variance)


def _number_occasions(events: Events, label_events: IntArray) -> IntArray:
    """Return an occasion number for every event, in which consecutive `label_events` share one."""
    occasions, index = np.arange(events.count), events.index
    timed = np.sort(label_events[label_events < len(index.start_times)])
    is_start = index.start_times[timed] - np.r_[-np.inf, index.end_times[timed[:-1]]] > _MAX_OCCASION_GAP_SECONDS
    occasions[timed] = np.maximum.accumulate(np.where(is_start, timed, 0))
    return occasions


def _looks_alike_on_each_occasion(centered: FloatArray, occasions: IntArray) -> bool:
    sums = np.array([centered[occasions == occasion].sum(axis=0) for occasion in np.unique(occasions)])
    cosines = np.vecdot(normalize_rows(sums), normalize_rows(sums.sum(axis=0) - sums))
    return len(sums) > 1 and float(cosines.mean()) >= _MIN_REPEAT_COSINE


def fit_event_context(
    collection: TrainingCollection, events: Events, columns: IntArray, is_bound: BoolArray, offsets: csr_array
) -> EventContext:
    """Collect the events and sites of each event-bound label.

    Args:
        columns: For each of the model's labels, its column in the collection.
        is_bound: For each of the collection's labels, whether it is event-bound.
        offsets: events x the ensemble's labels, from `fit_event_offsets`.
    """
    bound_columns = np.flatnonzero(is_bound[columns])
    hits, annotated_counts, _ = _count_by_event(collection, events)
    probabilities = hits[columns[bound_columns]]
    probabilities.data = (probabilities.data / (annotated_counts[probabilities.indices] + 0.5)).astype(np.float32)
    examples_by_label = csr_array(collection.present[:, columns[bound_columns]].T)
    is_located = np.isfinite(events.positions[:, 0])
    located = np.flatnonzero(is_located & (collection.present.sum(axis=1) > 0))
    sites: list[FloatArray] = [np.zeros((0, 3))]
    radii, site_labels, site_probabilities = [], [], []
    for label in range(len(bound_columns)):
        examples, label_probabilities = examples_by_label[[label]].indices, probabilities[[label]]
        if not len(positions := events.positions[examples[is_located[examples]]]):
            continue
        grid = np.round(positions / _SITE_RADII_KILOMETERS[-1])
        positions = positions[np.unique(grid, axis=0, return_index=True)[1]]
        positions = positions[:: len(positions) // _MAX_SITES_PER_LABEL + 1]
        # Annotated images of other events nearby lack the label, so it is an occasion, or a smaller place.
        others = events.positions[located[~np.isin(events.ids[located], label_probabilities.indices)]]
        distances = [
            compute_distances(others[part], positions).min(axis=1) for part in make_row_slices(len(others), 200)
        ]
        nearby = np.concatenate([np.zeros(0), *distances])
        if radius := next((r for r in _SITE_RADII_KILOMETERS if (nearby <= r).sum() <= len(examples) // 10), 0):
            sites.append(positions)
            radii += [radius] * len(positions)
            site_labels += [label] * len(positions)
            site_probabilities += [label_probabilities.data.mean()] * len(positions)
    cells = np.array(site_probabilities, np.float32), np.array(site_labels, np.intp), np.arange(len(radii) + 1)
    return EventContext(
        events.index,
        offsets,
        bound_columns,
        csr_array(probabilities.T),
        np.vstack(sites),
        np.array(radii, dtype=float),
        csr_array(cells, shape=(len(radii), len(bound_columns))),
        _OUTSIDE_FACTOR,
        _UNKNOWN_FACTOR,
    )


def fit_event_offsets(
    events: Events, held_out: HeldOutPredictions, identities: Sequence[str], data: TrainingSet
) -> csr_array:
    """Return events x the ensemble's labels: the logit offsets that the held-out predictions support."""
    _, indices, rows = np.intersect1d(held_out.hashes, identities, return_indices=True)
    parts = []
    for kind, _, columns in data.list_kinds():
        is_used = held_out.listed[kind][indices] & (events.ids[rows] >= 0)
        probabilities = held_out.probabilities["blend"][indices[is_used], columns].astype(np.float32)
        truth = held_out.present[indices[is_used]][:, columns].toarray()
        parts.append(_fit_offsets(events.get_membership(rows[is_used]), probabilities, truth))
    return csr_array(hstack(parts, format="csr"))


def _fit_offsets(membership: csr_array, probabilities: FloatArray, truth: FloatArray) -> csr_array:
    """Return events x labels logit offsets: a learned multiple of `log(observed count / predicted count)`.

    Each label's multiple is fitted by predicting every image from the other images of its event, and is shrunk
    toward the multiple of all labels. It is 0 where events say nothing that the pixels do not.

    Args:
        membership: events x held-out rows.
        probabilities: held-out rows x labels, from the pixels alone.
        truth: held-out rows x labels, 0 or 1.
    """
    used = np.flatnonzero(membership.sum(axis=1))
    members = membership[used].tocoo()
    observed, predicted = (members @ values + _OFFSET_PSEUDO_COUNT for values in (truth, probabilities))
    truth, probabilities = truth[members.col], probabilities[members.col]
    lifts = np.log((observed[members.row] - truth) / (predicted[members.row] - probabilities).clip(1e-3))
    logits, slopes = logit(probabilities), np.zeros(truth.shape[1], dtype=np.float32)
    for _ in range(6):  # Newton's method, with a step limit.
        fitted = sigmoid(logits + slopes * lifts)
        curvatures = (fitted * (1 - fitted) * lifts**2).sum(axis=0)
        targets = curvatures * slopes + ((truth - fitted) * lifts).sum(axis=0)
        shared = targets.sum() / (curvatures.sum() + _OFFSET_SLOPE_PENALTY)
        updated = (targets + _OFFSET_SLOPE_PENALTY * shared) / (curvatures + _OFFSET_SLOPE_PENALTY)
        slopes = updated.clip(slopes - 0.5, slopes + 0.5).clip(0, 2)
    offsets = _OFFSET_SHRINKAGE * slopes * np.log(observed / predicted)
    rows, columns = np.nonzero(np.abs(offsets) >= _MIN_OFFSET)
    cells = offsets[rows, columns].astype(np.float32), (used[rows], columns)
    return csr_array(cells, shape=(membership.shape[0], truth.shape[1]))
