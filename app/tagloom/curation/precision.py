"""Precision against coverage on held-out images, from which a user picks `min_precision`."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from tagloom.annotation.precision import PrecisionTable
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.curation.labels import find_label_column
from tagloom.curation.schemas import OperatingPoint, PrecisionCurve
from tagloom.errors import NotFoundError
from tagloom.labels import LabelKind
from tagloom.model import HeldOutPredictions

MIN_PRECISIONS = (0.0, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)


def measure_precision_curves(
    vocabulary: ServedVocabulary, name: str | None = None, kind: LabelKind | None = None
) -> list[PrecisionCurve]:
    """Return one curve for each kind that has held-out labels, or one for the label `name` of `kind`.

    Each half of the held-out images is judged by thresholds that were chosen on the other half.
    """
    model, column = vocabulary.model, None if name is None else find_label_column(vocabulary, name, kind)
    if name is not None and column is None:
        raise NotFoundError(f"The model has no {kind or 'label'} named {name!r}.")
    if (held_out := model.load_held_out()) is None:
        return []
    card_indexes = vocabulary.card_indexes[: held_out.present.shape[1]]
    tables = [PrecisionTable.measure(model, held_out, held_out.halves != half) for half in (0, 1)]
    defaults = vocabulary.get_model_thresholds()
    thresholds = np.array([[table.raise_thresholds(defaults, p) for table in tables] for p in MIN_PRECISIONS])
    curves = []
    for listed_kind, rows in held_out.listed.items():
        is_selected = np.array([card.kind == listed_kind for card in model.labels[: len(card_indexes)]], dtype=bool)
        is_selected &= card_indexes >= 0 if column is None else card_indexes == column
        if held_out.present[rows][:, np.flatnonzero(is_selected)].nnz:
            curves.append(_measure_curve(vocabulary, held_out, np.flatnonzero(rows), is_selected, thresholds))
    for point in (point for curve in curves for point in curve.points) if column is not None else ():
        threshold = float(vocabulary.get_thresholds(point.min_precision)[column])
        point.threshold = round(threshold, 4) if threshold <= 1 else None
    return curves


def _measure_curve(
    vocabulary: ServedVocabulary,
    held_out: HeldOutPredictions,
    rows: IntArray,
    is_selected: BoolArray,
    thresholds: FloatArray,
) -> PrecisionCurve:
    """`is_selected` marks held-out columns, and `thresholds` has the shape (points, halves, model labels)."""
    columns = np.flatnonzero(is_selected)
    cards, card_positions = np.unique(vocabulary.card_indexes[columns], return_inverse=True)
    merge = csr_array((np.ones(len(columns), np.float32), (np.arange(len(columns)), card_positions)))
    scores, halves = held_out.get_scores("blend", rows, columns), held_out.halves[rows]
    truth = (held_out.present[rows][:, columns] @ merge).toarray() > 0
    accepted = ((csr_array(scores >= values[:, columns][halves]) @ merge).toarray() > 0 for values in thresholds)
    return create_curve(vocabulary.cards[cards[0]].kind, accepted, truth)


def create_curve(kind: LabelKind, accepted: Iterable[BoolArray], truth: BoolArray) -> PrecisionCurve:
    """Compare with `truth` (images, labels) what each of `MIN_PRECISIONS` has `accepted`, in the same shape."""
    points = [
        OperatingPoint(
            min_precision=min_precision,
            precision=round(float(truth[cells].mean()), 4) if cells.any() else None,
            recall=round(float(cells[truth].mean()), 4),
            coverage=round(float(cells.any(axis=1).mean()), 4),
            labels=int(cells.any(axis=0).sum()),
        )
        for min_precision, cells in zip(MIN_PRECISIONS, accepted, strict=True)
    ]
    return PrecisionCurve(kind=kind, images=len(truth), points=points)


def format_curve(curve: PrecisionCurve) -> str:
    """Return a table for the terminal. One label's has its thresholds, and a kind's its number of labels."""
    has_thresholds = curve.points[0].threshold is not None
    lines = [f"min-precision  precision  recall  coverage  {'threshold' if has_thresholds else '   labels'}"]
    for point in curve.points:
        precision, threshold = ("-" if x is None else f"{x:.3f}" for x in (point.precision, point.threshold))
        rates = f"{precision:>11}{point.recall:8.3f}{point.coverage:10.3f}"
        lines.append(f"{point.min_precision:13.2f}{rates}{threshold if has_thresholds else point.labels:>11}")
    return "\n".join(lines)
