"""The metrics of one method on one kind of label, with confidence intervals, and their text tables."""

from collections.abc import Sequence
from itertools import groupby
from typing import SupportsFloat

import numpy as np
from pydantic import BaseModel
from scipy.stats import binomtest

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.labels import LabelKind
from tagloom_training.evaluation.predictions import KindPredictions, MethodPredictions
from tagloom_training.metrics import (
    PerLabelMetrics,
    compute_average_precisions,
    compute_calibration_error,
    select_top_labels,
)

_MIN_RESAMPLES = 20
_MAX_RESAMPLES = 100
_MAX_RESAMPLED_CELLS = 60_000_000
"""Bounds the bootstrap's time on large test sets, where fewer resamples are taken."""
_NORMAL_QUANTILE_95 = 1.96

METRIC_TITLES = {
    "accepted_precision": "accepted: precision",
    "accepted_recall": "accepted: recall",
    "accepted_f1": "accepted: F1",
    "mean_average_precision": "mAP",
    "f1": "top 5: F1",
    "precision": "top 5: precision",
    "recall": "top 5: recall",
    "words_recalled": "top 5: words recalled",
    "best_words_precision": "best 49: precision",
    "best_words_recall": "best 49: recall",
    "calibration_error": "calibration error",
    "coverage": "true labels at 0.1+",
}


class LabelMetrics(BaseModel):
    """One label. `precision`, `recall` and `f1` are for the top five labels of each image."""

    label: str
    examples: int
    accepted: int
    """The number of images on which the label was accepted."""
    accepted_precision: float | None
    """`None` if the label was never accepted."""
    accepted_recall: float
    precision: float
    recall: float
    f1: float
    average_precision: float


class PredictionMetrics(BaseModel):
    """The quality of one set of predictions. `docs/evaluation.md` defines each metric."""

    images: int
    accepted_precision: float
    accepted_recall: float
    accepted_f1: float
    precision: float
    recall: float
    f1: float
    words_recalled: float
    best_words_precision: float
    best_words_recall: float
    mean_average_precision: float
    calibration_error: float
    coverage: float
    intervals: dict[str, tuple[float, float]]
    """The 95% confidence interval of each metric."""
    labels: list[LabelMetrics]
    """The labels that have a positive."""


class MethodSummary(BaseModel):
    """One line of `tagloom evaluate --json`."""

    model: str
    kind: LabelKind
    method: str
    metrics: PredictionMetrics
    starter: PredictionMetrics | None
    """The starter on the same images and labels. Only the default method has it."""

    def to_record(self) -> dict[str, object]:
        """The JSON object, with the fields of `metrics` at the top level."""
        record = self.model_dump()
        metrics, starter = record.pop("metrics"), record.pop("starter")
        return {**record, **metrics, "starter": starter}


def summarize_methods(predictions: KindPredictions, version: str) -> list[MethodSummary]:
    """One summary for each method, the default first."""
    starter = None if predictions.starter is None else _compute_metrics(predictions, predictions.starter)
    return [
        MethodSummary(
            model=version,
            kind=predictions.kind,
            method=method,
            metrics=metrics,
            starter=starter if index == 0 else None,
        )
        for index, (method, output) in enumerate(predictions.methods.items())
        if (metrics := _compute_metrics(predictions, output)) is not None
    ]


def get_table_columns(summaries: Sequence[MethodSummary]) -> dict[str, PredictionMetrics]:
    """The columns of one kind's table by title: the default method, the starter, then the other methods."""
    default, *others = summaries
    starter = {"starter": default.starter} if default.starter else {}
    return {default.method: default.metrics, **starter, **{other.method: other.metrics for other in others}}


def format_metric(metrics: PredictionMetrics, name: str) -> str:
    """A metric with its interval, for the terminal and the report."""
    value, bounds = getattr(metrics, name), metrics.intervals[name]
    if name == "words_recalled":
        return f"{value:.0f} ({bounds[0]:.0f}-{bounds[1]:.0f})"
    low, high = (f"{bound:.2f}".removeprefix("0").replace("1.00", "1") for bound in bounds)
    return f"{value:.3f} ({low}-{high})"


def format_precision(label: LabelMetrics) -> str:
    """The precision of a label's accepted predictions, or a dash if it has none."""
    return "-" if label.accepted_precision is None else f"{label.accepted_precision:.2f}"


def format_tables(summaries: Sequence[MethodSummary], per_label: bool) -> str:
    """For each kind, the methods side by side. With `per_label`, also each label under the default method."""
    lines = []
    for kind, group in groupby(summaries, lambda summary: summary.kind):
        columns = get_table_columns(list(group))
        default = next(iter(columns.values()))
        lines += ["", f"{kind.capitalize()}s: {len(default.labels):,} labels on {default.images:,} images"]
        lines.append(" " * 23 + "".join(f"{title:<17}" for title in columns))
        lines += [
            f"{title:<23}" + "".join(f"{format_metric(metrics, name):<17}" for metrics in columns.values())
            for name, title in METRIC_TITLES.items()
        ]
        if per_label:
            lines += ["", "accepted  precision  recall     AP  images  label"]
            lines += [
                f"{label.accepted:8}{format_precision(label):>11}{label.accepted_recall:8.2f}"
                f"{label.average_precision:7.3f}{label.examples:8}  {label.label}"
                for label in sorted(default.labels, key=lambda label: -label.average_precision)
            ]
    return "\n".join(line.rstrip() for line in lines)


def _compute_metrics(predictions: KindPredictions, output: MethodPredictions) -> PredictionMetrics | None:
    """The metrics on the images that have scores, or `None` if they have no positive. Intervals are bootstrapped."""
    scores, accepted, truth = output.scores, output.accepted, predictions.truth.toarray() > 0
    scored_rows = np.flatnonzero(~np.isnan(scores[:, 0]))
    if not truth[scored_rows].any():
        return None
    in_top_five = select_top_labels(np.nan_to_num(scores))

    def compute_values(rows: IntArray) -> tuple[dict[str, float], PerLabelMetrics, FloatArray]:
        average_precisions = compute_average_precisions(scores[rows], predictions.truth[rows])
        has_positive = np.isfinite(average_precisions)
        top_five = PerLabelMetrics.from_predictions(in_top_five[rows], truth[rows]).select_labels(has_positive)
        pooled = _compute_pooled_metrics(accepted[rows], truth[rows])
        calibration_error, coverage = compute_calibration_error(scores[rows], truth[rows])
        values: dict[str, SupportsFloat] = {
            "accepted_precision": pooled.precision.item(),
            "accepted_recall": pooled.recall.item(),
            "accepted_f1": pooled.f1,
            "precision": top_five.precision.mean(),
            "recall": top_five.recall.mean(),
            "f1": top_five.f1,
            "words_recalled": (top_five.recall > 0).sum(),
            "best_words_precision": top_five.select_best().precision.mean(),
            "best_words_recall": top_five.select_best().recall.mean(),
            "mean_average_precision": average_precisions[has_positive].mean(),
            "calibration_error": calibration_error,
            "coverage": coverage,
        }
        return {name: float(value) for name, value in values.items()}, top_five, average_precisions

    values, top_five, average_precisions = compute_values(scored_rows)
    resample_count = np.clip(_MAX_RESAMPLED_CELLS // scores.size, _MIN_RESAMPLES, _MAX_RESAMPLES)
    resamples = np.random.default_rng(0).choice(scored_rows, size=(resample_count, len(scored_rows)))
    # A resample loses rare labels, which biases its metrics. Only its spread is used, centered on the actual value.
    has_positive = truth.any(axis=1)
    resampled = [list(compute_values(rows)[0].values()) for rows in resamples if has_positive[rows].any()]
    margins = _NORMAL_QUANTILE_95 * np.std(resampled, axis=0)
    columns = np.flatnonzero(np.isfinite(average_precisions))
    intervals = {
        name: (
            round(max(value - margin, 0), 4),
            round(min(value + margin, len(columns) if name == "words_recalled" else 1), 4),
        )
        for (name, value), margin in zip(values.items(), margins, strict=True)
    }
    # The bootstrap has no spread when a handful of predictions are all right, so the binomial interval widens it.
    hit_count = int((accepted & truth)[scored_rows].sum())
    for name, cells in ("accepted_precision", accepted), ("accepted_recall", truth):
        count = int(cells[scored_rows].sum())
        low, high = binomtest(hit_count, count).proportion_ci(method="wilson") if count else (0.0, 1.0)
        intervals[name] = min(intervals[name][0], round(low, 4)), max(intervals[name][1], round(high, 4))

    per_label = PerLabelMetrics.from_predictions(accepted[scored_rows], truth[scored_rows])
    example_counts, accepted_counts = truth[scored_rows].sum(axis=0), accepted[scored_rows].sum(axis=0)
    labels = [
        LabelMetrics(
            label=predictions.cards[column].name,
            examples=example_counts[column],
            accepted=accepted_counts[column],
            accepted_precision=round(float(per_label.precision[column]), 4) if accepted_counts[column] else None,
            accepted_recall=round(float(per_label.recall[column]), 4),
            precision=round(float(top_five.precision[index]), 4),
            recall=round(float(top_five.recall[index]), 4),
            f1=round(float(f1), 4),
            average_precision=round(float(average_precisions[column]), 4),
        )
        for index, (column, f1) in enumerate(zip(columns.tolist(), top_five.per_label_f1, strict=True))
    ]
    rounded_values = {name: round(value, 4) for name, value in values.items()}
    return PredictionMetrics(images=len(scored_rows), intervals=intervals, labels=labels, **rounded_values)


def _compute_pooled_metrics(accepted: BoolArray, truth: BoolArray) -> PerLabelMetrics:
    """Micro-averaged precision and recall: all cells count as one label."""
    return PerLabelMetrics.from_predictions(accepted.reshape(-1, 1), truth.reshape(-1, 1))
