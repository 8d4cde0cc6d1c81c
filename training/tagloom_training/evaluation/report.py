"""The evaluation report: one self-contained HTML page with inline SVG charts."""

import base64
import io
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files

import numpy as np
from lxml.html import HtmlElement, tostring
from lxml.html.builder import E
from PIL import Image, ImageOps

from tagloom.arrays import BoolArray, FloatArray, normalize_rows
from tagloom.curation.schemas import PrecisionCurve
from tagloom_training.evaluation.predictions import Evaluation, KindPredictions
from tagloom_training.evaluation.summary import (
    METRIC_TITLES,
    LabelMetrics,
    MethodSummary,
    format_metric,
    format_precision,
    get_table_columns,
)

_THUMBNAIL_SIZE = (96, 96)
_MAX_THUMBNAILS_PER_CELL = 3
_MAX_ILLUSTRATED_LABELS = 500
_MAX_HIGHLIGHTED_LABELS = 6
"""The number of colors in `report.css`."""
_MAX_CURVE_POINTS = 60
_MAX_SCATTER_POINTS = 2_500
_INVALID_HTML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

type ThumbnailLoader = Callable[[int], tuple[str, str] | None]
"""Returns the id and the data URL of an image, or `None` if it no longer exists."""


def render_report(evaluation: Evaluation, summaries: Sequence[MethodSummary]) -> str:
    """Render the page. It runs no script and fetches nothing."""

    @cache
    def load_thumbnail(image_index: int) -> tuple[str, str] | None:
        if (thumbnail := evaluation.load_thumbnail(image_index)) is None:
            return None
        image_id, jpeg = thumbnail
        ImageOps.fit(Image.open(io.BytesIO(jpeg)), _THUMBNAIL_SIZE).save(output := io.BytesIO(), "JPEG", quality=65)
        return _sanitize_text(image_id), "data:image/jpeg;base64," + base64.b64encode(output.getvalue()).decode()

    title = f"tagloom: model {evaluation.version}"
    head = E.head(
        E.meta(charset="utf-8"),
        E.meta(name="viewport", content="width=device-width, initial-scale=1"),
        E.meta(
            {"http-equiv": "Content-Security-Policy"},
            content="default-src 'none'; img-src data:; style-src 'unsafe-inline'",
        ),
        E.title(title),
        E.style((files(__package__) / "report.css").read_text(encoding="utf-8")),
    )
    introduction = E.p(
        f"Measured on {evaluation.description}. Precision is the share of accepted labels that the images have, and "
        "recall the share of the images' labels that were accepted. Brackets hold 95% intervals."
    )
    sections = [
        _render_section(
            kind,
            [summary for summary in summaries if summary.kind == kind.kind],
            [curve for curve in evaluation.curves if curve.kind == kind.kind],
            load_thumbnail,
        )
        for kind in evaluation.kinds
    ]
    page = E.html(head, E.body(E.h1(title), introduction, *sections), lang="en")
    return tostring(page, doctype="<!doctype html>", encoding="unicode")


def _render_section(
    predictions: KindPredictions,
    summaries: Sequence[MethodSummary],
    precision_curves: Sequence[PrecisionCurve],
    load_thumbnail: ThumbnailLoader,
) -> HtmlElement:
    truth, default, columns = predictions.truth.toarray() > 0, summaries[0], get_table_columns(summaries)
    summary_table = _render_table(
        ["", *columns],
        (
            [E.th(title), *(_render_number(format_metric(metrics, name)) for metrics in columns.values())]
            for name, title in METRIC_TITLES.items()
        ),
    )
    curves = [
        _draw_precision_recall_curve(output.scores, truth, color)
        for color, output in enumerate(predictions.methods.values(), 1)
    ]
    chart = _draw_chart("Precision against recall", *curves, size="large")
    figures = [_render_figure(chart, "Precision (up) against recall (across), all labels pooled.", predictions.methods)]
    counts = truth.sum(axis=0)
    by_frequency = [column for column in np.argsort(-counts, kind="stable").tolist() if counts[column]]
    if predictions.latent is not None:
        highlighted = by_frequency[:_MAX_HIGHLIGHTED_LABELS]
        chart = _draw_latent_map(predictions.latent, truth, highlighted)
        names = (predictions.cards[column].name for column in highlighted)
        figures.append(_render_figure(chart, "The images in U-C2MR's latent space.", names))

    illustrated, output = set(by_frequency[:_MAX_ILLUSTRATED_LABELS]), predictions.methods[default.method]
    starter_labels = {label.label: label for label in default.starter.labels} if default.starter else {}
    rows = []
    for label, column in sorted(
        zip(default.metrics.labels, sorted(by_frequency), strict=True), key=lambda pair: -pair[0].average_precision
    ):
        cells = [E.th(_sanitize_text(label.label)), _render_number(str(label.examples)), *_render_accepted(label)]
        if default.starter:
            cells += _render_accepted(starter_labels.get(label.label))[1:]
        meter = E.meter(value=f"{label.average_precision:.3f}")
        cells.append(_render_number(meter, f"{label.average_precision:.2f}"))
        if column in illustrated:
            cells += _render_errors(
                output.scores[:, column],
                output.accepted[:, column],
                truth[:, column],
                lambda row: load_thumbnail(int(predictions.image_indices[row])),
            )
        rows.append(cells)
    titles = ["label", "images", "accepted", "precision", "recall"]
    titles += ["starter's precision", "starter's recall"] if default.starter else []
    return E.section(
        E.h2(f"{predictions.kind.capitalize()}s: {len(by_frequency):,} labels on {default.metrics.images:,} images"),
        summary_table,
        E.div({"class": "figures"}, *figures),
        *(element for curve in precision_curves for element in _render_operating_points(curve)),
        E.h3(f"Each label, by {default.method}"),
        _render_table([*titles, "average precision", "curve", "wrongly accepted", "missed"], rows),
    )


def _render_operating_points(curve: PrecisionCurve) -> list[HtmlElement]:
    """A heading, a chart and a table, from which a reader chooses `min_precision`."""
    points = [point for point in curve.points if point.precision is not None]
    positions = [(f"{100 * x.coverage:.1f}", f"{100 - 100 * (x.precision or 0):.1f}") for x in points]
    markers = (
        E.circle({"class": "c1"}, E.title(f"min_precision {point.min_precision:g}"), cx=x, cy=y, r="1")
        for point, (x, y) in zip(points, positions, strict=True)
    )
    line = E.polyline({"class": "c1"}, points=" ".join(map(",".join, positions)))
    chart = _draw_chart("Precision against coverage", line, *markers, size="large")
    caption = "Precision (up) against coverage (across): the share of images that get an accepted label."
    rows = (
        [
            E.th(f"{point.min_precision:g}" if point.min_precision else "none"),
            *(
                _render_number("-" if x is None else f"{x:.3f}")
                for x in (point.precision, point.recall, point.coverage)
            ),
            _render_number(f"{point.labels:,}"),
        ]
        for point in curve.points
    )
    table = _render_table(["min_precision", "precision", "recall", "coverage", "labels"], rows)
    return [E.h3("Precision against coverage"), E.div({"class": "figures"}, _render_figure(chart, caption, ()), table)]


def _render_accepted(label: LabelMetrics | None) -> list[HtmlElement]:
    """Three cells: the count, the precision and the recall of a label's accepted predictions."""
    texts = (str(label.accepted), format_precision(label), f"{label.accepted_recall:.2f}") if label else "---"
    return [_render_number(text) for text in texts]


def _render_errors(
    scores: FloatArray, accepted: BoolArray, truth: BoolArray, load_thumbnail: ThumbnailLoader
) -> list[HtmlElement]:
    """Three cells for one label: its curve, its highest false positives and its lowest false negatives."""
    cells = [E.td(_draw_chart("Precision against recall", _draw_precision_recall_curve(scores, truth, 1)))]
    order = np.argsort(-scores, kind="stable")
    errors = order[(accepted != truth)[order]]
    for rows in errors[~truth[errors]], errors[truth[errors]][::-1]:
        thumbnails = [(row, thumbnail) for row in rows[:_MAX_THUMBNAILS_PER_CELL] if (thumbnail := load_thumbnail(row))]
        images = (E.img(src=url, alt=name, title=f"{name}: {scores[row]:.2f}") for row, (name, url) in thumbnails)
        cells.append(E.td({"class": "pictures"}, *images))
    return cells


def _draw_precision_recall_curve(scores: FloatArray, truth: BoolArray, color: int) -> HtmlElement:
    """A polyline in a 100 x 100 chart, with recall on the x axis and precision on the y axis."""
    ranks = np.flatnonzero(truth.ravel()[np.argsort(-scores.ravel(), kind="stable")]) + 1
    hit_counts = np.unique(np.linspace(1, len(ranks), _MAX_CURVE_POINTS).round().astype(int))
    recalls = np.append(0, hit_counts / len(ranks))
    precisions = np.append(1 / ranks[0], hit_counts / ranks[hit_counts - 1])
    points = " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(recalls, precisions, strict=True))
    return E.polyline({"class": f"c{color}"}, points=points)


def _draw_latent_map(latent: FloatArray, truth: BoolArray, highlighted: list[int]) -> HtmlElement:
    """The images on the latent space's two principal axes (Qi et al., figure 5), colored by `highlighted` labels."""
    rows = np.arange(0, len(latent), -(-len(latent) // _MAX_SCATTER_POINTS))
    centered = normalize_rows(latent[rows]) - normalize_rows(latent[rows]).mean(axis=0)
    positions = np.zeros((len(rows), 2))
    axes = np.linalg.svd(centered, full_matrices=False)[2][:2]
    positions[:, : len(axes)] = centered @ axes.T
    positions = 3 + 94 * (positions - positions.min(axis=0)) / np.maximum(np.ptp(positions, axis=0), 1e-9)
    # An image takes the color of its rarest highlighted label. Uncolored images are drawn first, underneath.
    colors = (truth[np.ix_(rows, highlighted)] * np.arange(1, len(highlighted) + 1)).max(axis=1)
    circles = [
        E.circle({"class": f"c{colors[row]}"}, cx=f"{positions[row, 0]:.1f}", cy=f"{positions[row, 1]:.1f}", r="0.6")
        for row in np.argsort(colors, kind="stable")
    ]
    return _draw_chart("The images in the latent space", *circles, size="large")


def _draw_chart(description: str, *shapes: HtmlElement, size: str = "small") -> HtmlElement:
    border = E.rect(x="0", y="0", width="100", height="100")
    attributes = {"class": size, "viewBox": "-2 -2 104 104", "role": "img", "aria-label": description}
    return E.svg(attributes, border, *shapes)


def _render_figure(chart: HtmlElement, caption: str, names: Iterable[str]) -> HtmlElement:
    entries = (E.span({"class": f"c{color}"}, _sanitize_text(name)) for color, name in enumerate(names, 1))
    return E.figure(chart, E.figcaption(caption, E.div({"class": "legend"}, *entries)))


def _render_table(titles: Sequence[str], rows: Iterable[Sequence[HtmlElement]]) -> HtmlElement:
    return E.div({"class": "scroll"}, E.table(E.tr(*map(E.th, titles)), *(E.tr(*cells) for cells in rows)))


def _render_number(*content: str | HtmlElement) -> HtmlElement:
    return E.td({"class": "number"}, *content)


def _sanitize_text(text: str) -> str:
    return _INVALID_HTML_CHARACTERS.sub("\ufffd", text)
