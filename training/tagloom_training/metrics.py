"""Metrics on images x labels arrays. `docs/evaluation.md` defines them."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, get_top_columns
from tagloom.model.average_precision import compute_average_precisions as compute_average_precisions

LABELS_PER_IMAGE = 5
BEST_LABEL_COUNT = 49


def select_top_labels(scores: FloatArray, count: int = LABELS_PER_IMAGE) -> BoolArray:
    """images x labels: each image's `count` best labels."""
    selected = np.zeros(scores.shape, dtype=bool)
    np.put_along_axis(selected, get_top_columns(scores, count), True, axis=1)
    return selected


@dataclass(frozen=True)
class PerLabelMetrics:
    """Each word's precision and recall. Precision is 0 for a word that was never returned."""

    precision: FloatArray
    recall: FloatArray

    @classmethod
    def from_predictions(cls, returned: BoolArray, truth: BoolArray) -> PerLabelMetrics:
        """Compare what was returned with the truth."""
        hits = (returned & truth).sum(axis=0)
        return cls(hits / np.maximum(returned.sum(axis=0), 1), hits / np.maximum(truth.sum(axis=0), 1))

    @property
    def per_label_f1(self) -> FloatArray:
        """Each word's own harmonic mean."""
        f1: FloatArray = 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        return f1

    @property
    def f1(self) -> float:
        """The Corel5k protocol: the harmonic mean of the mean precision and the mean recall."""
        return PerLabelMetrics(self.precision.mean(keepdims=True), self.recall.mean(keepdims=True)).per_label_f1.item()

    def select_labels(self, labels: BoolArray | np.ndarray) -> PerLabelMetrics:
        """The scores of some of the words."""
        return PerLabelMetrics(self.precision[labels], self.recall[labels])

    def select_best(self) -> PerLabelMetrics:
        """The 49 best words by their own F1, which the Corel5k papers report apart."""
        return self.select_labels(np.argsort(-self.per_label_f1, kind="stable")[:BEST_LABEL_COUNT])


def compute_f1_and_map(scores: FloatArray, truth: csr_array) -> tuple[float, float]:
    """F1 at five words an image and mean average precision, over the labels that have a positive."""
    precisions = compute_average_precisions(scores, truth)
    measured = np.isfinite(precisions)
    words = PerLabelMetrics.from_predictions(select_top_labels(scores), truth.toarray() > 0).select_labels(measured)
    return words.f1, float(precisions[measured].mean())


def compute_calibration_error(scores: FloatArray, truth: BoolArray) -> tuple[float, float]:
    """Of the scores of 0.1 and more: their expected calibration error in bins of 0.1, and the share of true labels."""
    counted = scores >= 0.1
    predictions, outcomes = scores[counted].astype(float), truth[counted]
    gaps = np.bincount(np.minimum(predictions * 10, 9).astype(int), weights=predictions - outcomes)
    return float(np.abs(gaps).sum() / max(len(predictions), 1)), float(outcomes.sum() / max(int(truth.sum()), 1))
