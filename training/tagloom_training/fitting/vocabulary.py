"""Decides how each label of a collection is learned, and how much weight the ensemble has for it."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.errors import SourceError
from tagloom.labels import LABEL_KINDS, Label
from tagloom.library import TrainingCollection
from tagloom_training.methods.targets import Targets

MIN_TAUGHT_COUNT = 5
"""From this many examples, a label that annotated images lack may be new. A rarer one scores as rare labels earn."""
MAX_LABELS = 50_000
MAX_ENSEMBLE_LABELS = 10_000
_MAX_ENSEMBLE_LABELS_WITH_RARE = 1_200
"""Labels with fewer than `_MIN_COMMON_COUNT` examples join the ensemble only up to this vocabulary size."""
_MIN_COMMON_COUNT = 3
_MAX_LABELS_PER_IMAGE = 100
"""An image with more labels counts as only a fraction of an example of each."""
_MIN_ANNOTATED_ROWS = 3
_MIN_RELATIVE_COMPLETENESS = 2 / 3

_HALF_WEIGHT_ROWS = 50
"""With this many annotated images, the ensemble and the few-shot classifier are about equally accurate."""
_EXAMPLE_HALF_WEIGHT_ROWS = 1_000
_LABELS_PER_ROW_RANGE = (1.3, 2.0)
_COVERAGE_RANGE = (0.4, 0.75)
_COVERED_PROBABILITY = 0.25
_COMPLETENESS_RANGE = (0.05, 0.25)
_COMPLETENESS_PSEUDO_COUNT = 1
_CONFIDENT_PROBABILITY = 0.6
_MAX_NEW_LABEL_COUNT = 10
_MAX_OMITTED_COUNT, _MAX_OMITTED_FRACTION = 100, 0.02


@dataclass(frozen=True)
class LabelPartition:
    """A collection's labels in the model's order: the ensemble's, the other library labels, the rejected-only ones."""

    labels: list[Label]
    columns: IntArray
    """Each label's column in the collection."""
    targets: Targets
    """The examples and rejections of all labels."""
    kinds: list[Targets]
    """The ensemble's concepts, then its tags."""

    @property
    def ensemble_count(self) -> int:
        """The number of labels that the ensemble is fitted to."""
        return sum(kind.label_count for kind in self.kinds)


def find_supported_labels(collection: TrainingCollection) -> BoolArray:
    """Return the labels that are worth the cost of a text vector. Raises SourceError past `MAX_LABELS`.

    A label that occurs only among one image's hundreds of keywords is not, and is learned from its example alone.
    """
    if len(collection.labels) > MAX_LABELS:
        raise SourceError(
            f"The library has {len(collection.labels):,} distinct labels, and the limit is {MAX_LABELS:,}. "
            "Select fewer with --include or --exclude."
        )
    evidence = _count_evidence(collection)
    supported: BoolArray = (evidence >= 0.5) | (evidence == 0)
    return supported


def partition_labels(collection: TrainingCollection, is_event_bound: BoolArray, is_kept: BoolArray) -> LabelPartition:
    """Find each kind's annotated rows, and the labels that have both examples and counter-examples among them.

    Labels given by feedback annotate a row as a source's do, unless the sources' rows have markedly more labels. A
    label has no counter-example if no annotation gave it, or if it is on every annotated row while other rows exist,
    as when five photos are tagged "Rex" and the rest not at all.

    Args:
        is_event_bound: For each label, whether it names an occasion or a place, and so stays out of the ensemble.
        is_kept: For each label without an example, whether to keep it for its rejections.
    """
    present, evidence = collection.present, _count_evidence(collection)
    ranks = np.argsort(np.argsort(-evidence, kind="stable"))
    limits = np.where(evidence >= _MIN_COMMON_COUNT, MAX_ENSEMBLE_LABELS, _MAX_ENSEMBLE_LABELS_WITH_RARE)
    in_ensemble, kinds = np.zeros(len(collection.labels), dtype=bool), []
    for kind in LABEL_KINDS:
        is_kind = np.array([label.kind == kind for label in collection.labels], dtype=bool) & ~is_event_bound
        label_counts = present @ is_kind.astype(np.float32)
        annotated = (collection.listed @ is_kind.astype(np.float32)) > 0
        by_feedback = ~annotated & (label_counts > 0)
        if annotated.any() and by_feedback.any():
            by_feedback &= (
                label_counts[by_feedback].mean() >= _MIN_RELATIVE_COMPLETENESS * label_counts[annotated].mean()
            )
        annotated |= by_feedback
        is_given = collection.listed.sum(axis=0) + by_feedback @ present > 0
        selected = is_kind & is_given & (evidence >= 0.5) & (ranks < limits) & (annotated.sum() >= _MIN_ANNOTATED_ROWS)
        selected &= (annotated @ present < annotated.sum()) | annotated.all()
        feedback = csr_array(collection.accepted.multiply(~by_feedback[:, None]) - collection.rejected)
        feedback.eliminate_zeros()
        kinds.append(Targets(present[:, selected], annotated & selected.any(), feedback[:, selected]))
        in_ensemble |= selected
    has_examples = evidence > 0
    masks = in_ensemble, has_examples & ~in_ensemble, is_kept & ~has_examples
    columns = np.concatenate([np.flatnonzero(mask) for mask in masks])
    rejections = -collection.rejected[:, columns]
    targets = Targets(present[:, columns], present.sum(axis=1) > 0, csr_array(rejections))
    return LabelPartition([collection.labels[column] for column in columns.tolist()], columns, targets, kinds)


def estimate_ensemble_weights(targets: Targets, sample: Targets, probabilities: FloatArray) -> tuple[float, FloatArray]:
    """Return the weight of the ensemble beside the few-shot classifier: for one kind, and for each of its labels.

    The ensemble reads an absent label as a zero, and learns only from annotated images. So its weight is near 1 when
    those are many, when its labels also cover the other images, and when the label was given wherever it applies.

    Args:
        targets: The labels of one kind.
        sample: The same, on a sample of the rows.
        probabilities: sample rows x labels, from the few-shot classifier.
    """
    row_count, annotated_fraction = int(targets.annotated.sum()), float(targets.annotated.mean())
    is_covered = probabilities[~sample.annotated].max(axis=1) >= _COVERED_PROBABILITY
    coverage = annotated_fraction + (1 - annotated_fraction) * (is_covered.mean() if len(is_covered) else 1)
    # One label each on a minority of the images is a set of examples, in which an absent label says little.
    example_factor = np.interp(targets.present[targets.annotated].nnz / row_count, _LABELS_PER_ROW_RANGE, (1, 0))
    half_weight_rows = _HALF_WEIGHT_ROWS + _EXAMPLE_HALF_WEIGHT_ROWS * float(example_factor) * (1 - annotated_fraction)
    weight = row_count**2 / (row_count**2 + half_weight_rows**2) * float(np.interp(coverage, _COVERAGE_RANGE, (0, 1)))
    is_given = sample.present[sample.annotated].toarray() > 0
    omitted = ((probabilities[sample.annotated] >= _CONFIDENT_PROBABILITY) & ~is_given).sum(axis=0)
    given = is_given.sum(axis=0) + _COMPLETENESS_PSEUDO_COUNT
    # Where every label is often omitted, the ensemble's own correction applies, up to its limit of twofold.
    completeness = given / (given + omitted) / max(float(np.median(given / (given + omitted))), 0.5)
    # A label with many examples is not new, and a broad word that is rarely given is rarely wanted.
    max_omitted = max(_MAX_OMITTED_COUNT, _MAX_OMITTED_FRACTION * len(is_given))
    is_new = (targets.counts >= MIN_TAUGHT_COUNT) & (targets.counts <= _MAX_NEW_LABEL_COUNT) & (omitted <= max_omitted)
    completeness[~is_new] = 1
    return weight, (weight * np.interp(completeness, _COMPLETENESS_RANGE, (0, 1))).astype(np.float32)


def _count_evidence(collection: TrainingCollection) -> FloatArray:
    present = collection.present
    evidence: FloatArray = (_MAX_LABELS_PER_IMAGE / np.maximum(present.sum(axis=1), _MAX_LABELS_PER_IMAGE)) @ present
    return evidence
