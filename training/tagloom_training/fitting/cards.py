"""Each library label's card: its threshold, its measured and expected quality, and its related labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray, get_top_columns, make_row_slices, normalize_rows
from tagloom.labels import LabelKind
from tagloom.model import HeldOutPredictions, LabelCard
from tagloom.model.ensemble.ensemble import Ensemble
from tagloom.model.events import EventContext
from tagloom.model.manifest import ValidationMetrics, compute_precision_interval
from tagloom.model.scorers import LatentScorer
from tagloom.starter import STARTER_THRESHOLD
from tagloom_training.fitting.events import BOUND_THRESHOLD
from tagloom_training.fitting.vocabulary import LabelPartition
from tagloom_training.methods import TrainingSet
from tagloom_training.methods.targets import Targets
from tagloom_training.metrics import compute_average_precisions, compute_f1_and_map

_DEFAULT_THRESHOLD = 0.4
_THRESHOLDS = np.linspace(0.2, 0.8, 13).round(2)
_THRESHOLD_PENALTY = 8
_MAX_RELATED, _MIN_RELATED_COSINE = 5, 0.1
_MIN_SET_ROWS, _MIN_SET_COVERAGE = 10, 0.97
_MIN_SET_COMPLETENESS = 0.5
"""Sets are sought if this fraction of the images is annotated, or the ensemble has this weight."""
_MAX_SET_OVERLAP = 0.2
"""A concept joins a set unless more of its images than this have another member."""
_MAX_SET_SEEDS = 16
_MAX_SET_SIZE = 500
"""Each card lists the other members, so only the most frequent are kept."""
_NAME_PRECISION, _NAME_PREDICTION_COUNT = 0.85, 8
"""A meaningful name counts as this many predictions of this precision, which is about the starter's."""
_MAX_EXAMPLE_EVIDENCE = 10
"""Examples alone cannot reveal false positives, so they count as at most this many predictions."""


@dataclass(frozen=True)
class FewShotEvidence:
    """What the few-shot classifier says about a sample of the collection."""

    probabilities: FloatArray
    """sample rows x labels."""
    targets: Targets
    """The sample's examples and rejections."""
    name_reliability: FloatArray


def create_cards(
    partition: LabelPartition,
    evidence: FewShotEvidence,
    ensemble: Ensemble | None,
    held_out: HeldOutPredictions | None,
    events: EventContext | None,
) -> list[LabelCard]:
    """Create one card for each label of `partition`.

    The expected precision pools two sources, in proportion to the ensemble's weight for the label: the held-out
    predictions, and the few-shot classifier's own calibrated scores, with the name, examples and rejections.
    """
    counts, rejections = partition.targets.counts, -partition.targets.feedback.sum(axis=0)
    fields: list[dict[str, Any]] = [{"threshold": STARTER_THRESHOLD} for _ in partition.labels]
    is_accepted = (evidence.probabilities >= STARTER_THRESHOLD) & (evidence.targets.present.toarray() == 0)
    confidences = ((evidence.probabilities * is_accepted).sum(axis=0) + 2 * 0.7) / (is_accepted.sum(axis=0) + 2)
    name_counts, example_counts = (
        _NAME_PREDICTION_COUNT * evidence.name_reliability,
        np.minimum(counts, _MAX_EXAMPLE_EVIDENCE),
    )
    hits = name_counts * _NAME_PRECISION + example_counts * confidences
    predictions = (
        name_counts + example_counts + rejections * example_counts / np.maximum(counts, 1) + rejections * (counts == 0)
    )

    if ensemble is not None and held_out is not None:
        weights = np.zeros(len(counts))
        weights[: ensemble.label_count] = ensemble.label_weights
        hits, predictions = (1 - weights) * hits, (1 - weights) * predictions
        kinds = [targets for targets in partition.kinds if targets.label_count]
        for (kind, statistics), targets in zip(ensemble.base_models.statistics.items(), kinds, strict=True):
            columns = statistics.columns
            fields[columns], held_out_hits, held_out_predictions = _measure_labels(ensemble, held_out, kind, columns)
            hits[columns] += weights[columns] * held_out_hits
            predictions[columns] += weights[columns] * held_out_predictions
            names = [label.name for label in partition.labels[columns]]
            for field, related in zip(fields[columns], _find_related(ensemble, columns), strict=True):
                field["related"] = [names[column] for column in related]
            # A few examples among many unannotated images have one label each because they were chosen for it.
            is_complete = max(targets.annotated.mean(), weights[columns].max()) >= _MIN_SET_COMPLETENESS
            for members in find_exclusive_sets(targets) if kind == "concept" and is_complete else ():
                for concept in members.tolist():
                    fields[columns.start + concept]["excludes"] = [names[x] for x in sorted(members) if x != concept]
    if events is not None:
        coverages = events.event_probabilities.sum(axis=0) / events.event_probabilities.sign().sum(axis=0)
        hits[events.bound_columns] = counts[events.bound_columns]
        predictions[events.bound_columns] = counts[events.bound_columns] / coverages
        for column in events.bound_columns:
            fields[column] = {"threshold": BOUND_THRESHOLD, "event_bound": True}

    cards = []
    for label, count, field, hit_count, prediction_count in zip(
        partition.labels, counts, fields, hits, predictions, strict=True
    ):
        if count:
            # Jeffreys' prior gives a label without any evidence an estimate of 0.5, in an interval from 0 to 1.
            field["expected_precision"] = round(float((hit_count + 0.5) / (prediction_count + 1)), 4)
            low, high = compute_precision_interval(hit_count / max(prediction_count, 1e-9), prediction_count)
            field["precision_interval"] = min(low, field["expected_precision"]), max(high, field["expected_precision"])
        cards.append(
            LabelCard(kind=label.kind, name=label.name, path=label.path, count=int(count), learned=count > 0, **field)
        )
    return cards


def compute_held_out_metrics(
    held_out: HeldOutPredictions, data: TrainingSet
) -> dict[LabelKind, dict[str, ValidationMetrics]]:
    """Return the model card's figures, for each kind of label that has a held-out positive."""
    metrics: dict[LabelKind, dict[str, ValidationMetrics]] = {}
    for kind, _, columns in data.list_kinds():
        rows = held_out.listed[kind]
        truth = held_out.present[rows][:, columns]
        for method, scores in held_out.probabilities.items() if truth.nnz else ():
            f1, mean = compute_f1_and_map(scores[rows, columns].astype(np.float32), truth)
            record = ValidationMetrics(images=int(rows.sum()), f1=round(f1, 4), mean_average_precision=round(mean, 4))
            metrics.setdefault(kind, {})[method] = record
    return metrics


def choose_thresholds(scores: FloatArray, truth: BoolArray, ensemble_weights: FloatArray) -> FloatArray:
    """Return each label's threshold for the best F1 on `scores` (images x labels).

    It stays near a default when examples are few, and at the starter's when the ensemble has no weight.
    """
    positives = truth.sum(axis=0)
    objectives = [
        2 * ((accepted := scores >= threshold) & truth).sum(axis=0) / (accepted.sum(axis=0) + positives + 1)
        - _THRESHOLD_PENALTY * (threshold - _DEFAULT_THRESHOLD) ** 2 / np.sqrt(positives + 1)
        for threshold in _THRESHOLDS
    ]
    best = _THRESHOLDS[np.argmax(objectives, axis=0)]
    thresholds: FloatArray = (STARTER_THRESHOLD + ensemble_weights * (best - STARTER_THRESHOLD)).round(2)
    return thresholds


def find_exclusive_sets(concepts: Targets) -> list[IntArray]:
    """Return the disjoint sets of concepts of which nearly every annotated image has exactly one.

    That two concepts were never seen together is no evidence by itself: most pairs of rare ones never are.
    """
    rows_by_concept = csr_array(concepts.present[concepts.annotated].T)
    row_count = rows_by_concept.shape[1]
    sets: list[IntArray] = []
    candidates = np.argsort(-np.diff(rows_by_concept.indptr), kind="stable").tolist()
    for _ in range(_MAX_SET_SEEDS if row_count >= _MIN_SET_ROWS else 0):
        members, member_counts = [], np.zeros(row_count, dtype=np.intp)
        for concept in candidates:
            rows = rows_by_concept.indices[rows_by_concept.indptr[concept] : rows_by_concept.indptr[concept + 1]]
            if len(rows) and np.count_nonzero(member_counts[rows]) <= _MAX_SET_OVERLAP * len(rows):
                members.append(concept)
                member_counts[rows] += 1
        is_set = len(members) > 1 and (member_counts == 1).mean() >= _MIN_SET_COVERAGE
        if is_set:
            sets.append(np.array(members[:_MAX_SET_SIZE]))
        used = set(members if is_set else members[:1])
        candidates = [concept for concept in candidates if concept not in used]
    return sets


def _measure_labels(
    ensemble: Ensemble, held_out: HeldOutPredictions, kind: str, columns: slice
) -> tuple[list[dict[str, Any]], IntArray, IntArray]:
    """Return the measured card fields of one kind's labels, and their numbers of correct and of all predictions."""
    rows = held_out.listed[kind]
    scores, present = (
        held_out.probabilities["blend"][rows, columns].astype(np.float32),
        held_out.present[rows][:, columns],
    )
    truth, accepted = present.toarray() > 0, scores >= held_out.get_thresholds(rows, columns)
    thresholds = choose_thresholds(scores, truth, ensemble.label_weights[columns])
    hits, predictions, positives = (accepted & truth).sum(axis=0), accepted.sum(axis=0), truth.sum(axis=0)
    average_precisions = compute_average_precisions(scores, present)
    fields = [
        {
            "threshold": thresholds[label],
            "precision": round(hits[label] / predictions[label], 4) if predictions[label] else None,
            "recall": round(hits[label] / positives[label], 4) if positives[label] else None,
            "average_precision": round(average_precisions[label], 4) if positives[label] else None,
        }
        for label in range(len(thresholds))
    ]
    return fields, hits, predictions


def _find_related(ensemble: Ensemble, columns: slice) -> list[list[int]]:
    scorer, related = ensemble.base_models.scorers["u-c2mr"], []
    assert isinstance(scorer, LatentScorer)
    # Label coordinates are scaled as the images' are, so two labels are close when their columns of H agree.
    coordinates = normalize_rows(scorer.readout.T[columns] * np.linalg.norm(scorer.latent, axis=0))
    for rows in make_row_slices(len(coordinates), len(coordinates)):
        cosines = coordinates[rows] @ coordinates.T
        np.fill_diagonal(cosines[:, rows], -1)
        related += [
            [int(column) for column in nearest if row[column] > _MIN_RELATED_COSINE]
            for row, nearest in zip(cosines, get_top_columns(cosines, _MAX_RELATED), strict=True)
        ]
    return related
