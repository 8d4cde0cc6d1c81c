"""The operating point: the score from which each label reaches a required precision on held-out images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices
from tagloom.labels import LABEL_KINDS
from tagloom.model import HeldOutPredictions, Model

_SCORE_GRID = np.append(np.arange(1, 100) / 100, [0.995, 0.999]).astype(np.float32)
_POOLED_PREDICTION_COUNT = 10
"""The pool counts as this many predictions of a label that has none, and fades as the label gains its own."""
_CALIBRATION_PSEUDO_COUNT = 0.3
"""A score, being a probability, counts as this many predictions of the pool at each point of the grid."""


@dataclass(frozen=True)
class PrecisionTable:
    """The estimated precision of each measured label's predictions at or above each score of a grid."""

    precisions: FloatArray
    """Shape (the model's first labels, grid scores)."""

    @classmethod
    def measure(cls, model: Model, held_out: HeldOutPredictions | None, rows: BoolArray | None = None) -> Self:
        """Estimate from the `rows` of `held_out`, by default all of them."""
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
            thresholds = np.array([model.labels[column].threshold for column in columns.tolist()], dtype=np.float32)
            precisions[columns] = _estimate_precisions(hits, predictions, thresholds)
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
    """Return (2, columns, grid scores): the correct predictions at each score, and all predictions."""
    counts = np.zeros((2, len(columns), len(_SCORE_GRID)))
    for part in make_row_slices(len(rows), len(columns)):
        scores = held_out.get_scores("blend", rows[part], columns)
        images, labels = np.nonzero(scores >= _SCORE_GRID[0])
        bins = np.searchsorted(_SCORE_GRID, scores[images, labels], side="right") - 1
        np.add.at(counts[0], (labels, bins), held_out.present[rows[part]][:, columns].toarray()[images, labels] > 0)
        np.add.at(counts[1], (labels, bins), 1)
    return counts


def _estimate_precisions(hits: FloatArray, predictions: FloatArray, thresholds: FloatArray) -> FloatArray:
    """Return the precision at or above each score, from the counts (labels, grid scores) at each score.

    A label's own counts are shrunk toward a prior. For a rare label, that is what the same scores deliver for all
    labels pooled. For a frequent one, it leans on the label's own precision at its threshold, so that a few high
    scores that were right by chance do not make it reliable.
    """
    totals = predictions.sum(axis=0) + _CALIBRATION_PSEUDO_COUNT
    rates = _fit_isotonic(hits.sum(axis=0) + _CALIBRATION_PSEUDO_COUNT * _SCORE_GRID, totals)
    hits, expected_hits, predictions = (
        counts[:, ::-1].cumsum(axis=1)[:, ::-1] for counts in (hits, predictions * rates, predictions)
    )
    pooled = _shrink(expected_hits, predictions, rates, 1)
    indexes = np.searchsorted(_SCORE_GRID[:-1], thresholds)[:, None]
    accepted_hits, accepted_count = (np.take_along_axis(counts, indexes, axis=1) for counts in (hits, predictions))
    pool_weights = _POOLED_PREDICTION_COUNT / (_POOLED_PREDICTION_COUNT + accepted_count)
    own = _shrink(hits, predictions, _shrink(accepted_hits, accepted_count, pooled, 1), 1)
    return _shrink(hits, predictions, pool_weights * pooled + (1 - pool_weights) * own, _POOLED_PREDICTION_COUNT)


def _fit_isotonic(sums: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the isotonic regression of `sums / weights`, by its min-max formula. SciPy's is slow to import."""
    total_sums, total_weights = (np.append(0, values.cumsum()) for values in (sums, weights))
    range_weights = np.maximum(total_weights[1:] - total_weights[:-1, None], 1e-12)
    range_means = np.triu((total_sums[1:] - total_sums[:-1, None]) / range_weights)
    fitted: FloatArray = np.triu(np.minimum.accumulate(range_means[:, ::-1], axis=1)[:, ::-1]).max(axis=0)
    return fitted


def _shrink(hits: FloatArray, predictions: FloatArray, prior: FloatArray, count: float | FloatArray) -> FloatArray:
    return (hits + count * prior) / (predictions + count)
