"""The operating point: the score from which each label reaches a required precision on held-out images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices
from tagloom.labels import LABEL_KINDS
from tagloom.model import HeldOutPredictions, Model

_SCORE_GRID = np.append(np.arange(1, 100) / 100, [0.995, 0.999]).astype(np.float32)
_POOLED_PREDICTION_COUNT = 20
"""The pooled precision of a kind counts as this many predictions of each of its labels."""
_CALIBRATED_PREDICTION_COUNT = 10
"""The score itself, being a probability, counts as this many predictions of the pool."""


@dataclass(frozen=True)
class PrecisionTable:
    """The estimated precision of each measured label's predictions at or above each score of a grid."""

    precisions: FloatArray
    """Shape (the model's first labels, grid scores)."""

    @classmethod
    def measure(cls, model: Model, held_out: HeldOutPredictions | None, rows: BoolArray | None = None) -> Self:
        """Estimate from the `rows` of `held_out`, by default all of them.

        A label's own hits and predictions are shrunk toward those of its whole kind, and those toward the score.
        """
        if held_out is None:
            return cls(np.zeros((0, len(_SCORE_GRID)), dtype=np.float32))
        precisions = np.tile(_SCORE_GRID, (held_out.present.shape[1], 1))
        for kind in LABEL_KINDS:
            columns = np.flatnonzero([card.kind == kind for card in model.labels[: len(precisions)]])
            if not len(columns):
                continue
            annotated_rows = np.flatnonzero(held_out.listed[kind] & (True if rows is None else rows))
            # Where the ensemble has little weight, an absent label is weak evidence of a false positive.
            weights = get_ensemble_weights(model)[columns, None]
            hits, predictions = (weights * counts for counts in _count_predictions(held_out, annotated_rows, columns))
            pooled = _shrink(hits.sum(axis=0), predictions.sum(axis=0), _SCORE_GRID, _CALIBRATED_PREDICTION_COUNT)
            precisions[columns] = _shrink(hits, predictions, pooled, _POOLED_PREDICTION_COUNT)
        return cls(precisions)

    def raise_thresholds(self, thresholds: FloatArray, min_precision: float) -> FloatArray:
        """Return each label's lowest threshold, from its value in `thresholds` up, that reaches `min_precision`.

        It is infinite if none does. A label without held-out scores needs a probability of `min_precision`.
        """
        raised = np.maximum(thresholds, np.float32(min_precision))
        floors = thresholds[: len(self.precisions), None]
        first_indexes = np.searchsorted(_SCORE_GRID, floors, side="right") - 1
        is_sufficient = (self.precisions >= np.float32(min_precision)) & (np.arange(len(_SCORE_GRID)) >= first_indexes)
        lowest = np.where(is_sufficient, _SCORE_GRID, np.inf).min(axis=1)
        raised[: len(floors)] = np.maximum(lowest, floors[:, 0])
        return raised


def get_ensemble_weights(model: Model) -> FloatArray:
    """Return, for each of the model's first labels, the share of its score that is fitted to annotated images."""
    return np.zeros(0, dtype=np.float32) if model.weights.ensemble is None else model.weights.ensemble.label_weights


def _count_predictions(held_out: HeldOutPredictions, rows: IntArray, columns: IntArray) -> FloatArray:
    """Return (2, columns, grid scores): the correct predictions at or above each score, and all predictions."""
    counts = np.zeros((2, len(columns), len(_SCORE_GRID)))
    for part in make_row_slices(len(rows), len(columns)):
        scores = held_out.get_scores("blend", rows[part], columns)
        images, labels = np.nonzero(scores >= _SCORE_GRID[0])
        bins = np.searchsorted(_SCORE_GRID, scores[images, labels], side="right") - 1
        np.add.at(counts[0], (labels, bins), held_out.present[rows[part]][:, columns].toarray()[images, labels] > 0)
        np.add.at(counts[1], (labels, bins), 1)
    return counts[..., ::-1].cumsum(axis=-1)[..., ::-1]


def _shrink(hits: FloatArray, predictions: FloatArray, prior: FloatArray, prior_count: float) -> FloatArray:
    return (hits + prior_count * prior) / (predictions + prior_count)
