// Held-out precision against coverage, for choosing `min_precision`.

import { renderHeading, renderNotice, renderQuery, renderTable, useJson } from "../components/controls.js";
import { div, h } from "../core/dom.js";
import { buildUrl } from "../core/router.js";
import { formatCount, formatNumber, formatPercent } from "../core/text.js";

const PLOT = { left: 56, top: 10, width: 270, height: 200 };
const TICKS = [0, 0.25, 0.5, 0.75, 1];
const COLUMNS = ["Target", "Precision", "Coverage", "Recall", "Labels"];

export function renderPrecision() {
  const description = [
    "What each ",
    h("code", {}, "min_precision"),
    " gives on held-out pictures. Coverage is the share that get a label. Open a target to preview its write.",
  ];
  const renderCurves = ({ curves }) =>
    curves.length === 0
      ? renderNotice("tag", "Nothing is measured yet", "Label some pictures, then retrain.")
      : curves.map(renderCurve);
  return [renderHeading("Precision", description), renderQuery(useJson("precision"), renderCurves)];
}

function renderCurve({ kind, images, points }) {
  const title = kind === "tag" ? "Tags" : "Concepts";
  const renderRow = ({ min_precision, precision, coverage, recall, labels }) => [
    h("a", { href: buildUrl("write", { min_precision }) }, min_precision ? formatPercent(min_precision) : "None"),
    ...[precision, coverage, recall].map(formatPercent),
    formatNumber(labels),
  ];
  return h(
    "section",
    { key: kind, class: "card stack", "aria-label": title },
    h("h2", {}, title, h("span", { class: "muted kind" }, ` on ${formatCount(images, "picture")}`)),
    div(
      "columns",
      renderChart(points.filter(({ precision }) => precision !== null)),
      renderTable(`${title} by target`, COLUMNS, points.map(renderRow)),
    ),
  );
}

function renderChart(points) {
  const { left, top, width, height } = PLOT;
  const getX = (coverage) => left + width * coverage;
  const getY = (precision) => top + height * (1 - precision);
  const renderTick = (tick) => [
    h("path", { class: "grid", d: `M${left} ${getY(tick)}h${width}M${getX(tick)} ${top}v${height}` }),
    h("text", { x: left - 6, y: getY(tick) + 4, "text-anchor": "end" }, formatPercent(tick)),
    h("text", { x: getX(tick), y: top + height + 18 }, formatPercent(tick)),
  ];
  const coordinates = points.map(({ coverage, precision }) => [getX(coverage), getY(precision)]);
  return h(
    "svg",
    { class: "chart", viewBox: "0 0 346 252", role: "img", "aria-label": "Precision against coverage" },
    TICKS.map(renderTick),
    h("text", { x: getX(0.5), y: top + height + 36 }, "Coverage"),
    h("text", { transform: `translate(11 ${getY(0.5)}) rotate(-90)` }, "Precision"),
    h("polyline", { points: coordinates.join(" ") }),
    coordinates.map(([cx, cy]) => h("circle", { cx, cy, r: 3.5 })),
  );
}
