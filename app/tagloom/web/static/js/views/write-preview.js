// What `tagloom write` would add to the library's photos and take back from them, by label.

import {
  getPageCount,
  renderHeading,
  renderMoreButton,
  renderNotice,
  renderPrecisionSelect,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { renderTileGroup } from "../components/images.js";
import { getFilters, renderFilterChips } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { buildUrl, getRoute, getViewState, updateViewState } from "../core/router.js";
import { formatCount, formatNumber, formatPercent, formatSentence } from "../core/text.js";

const PAGE_SIZE = 20;

const getOptions = () => ({ ...getFilters(), min_precision: getRoute().parameters.get("min_precision") });

export function renderWritePreview() {
  const description = ["What ", h("code", {}, "tagloom write"), " would change now. Nothing is written from here."];
  return [
    renderHeading("Write preview", description, renderPrecisionSelect("Default precision")),
    renderFilterChips(),
    renderQuery(useJson("write/preview", getOptions()), renderPreview),
  ];
}

function renderPreview(preview) {
  const changed = preview.labels.filter((label) => label.count + label.removed_count > 0);
  const shown = changed.slice(0, PAGE_SIZE * getPageCount());
  return [
    preview.warning && h("p", { class: "callout error-text", role: "alert" }, formatSentence(preview.warning)),
    renderTotals(preview),
    renderWithheld(preview.labels.filter(({ writable }) => !writable)),
    changed.length === 0 &&
      renderNotice("tag", "Nothing would be written", "Accept or reject some predictions, then retrain."),
    shown.map(renderChanges),
    shown.length < changed.length && renderMoreButton(shown.length, changed.length),
  ];
}

function renderTotals(preview) {
  const notes = Object.entries(preview.skipped).map(
    ([reason, count]) => `${formatCount(count, "picture")} skipped: ${reason}`,
  );
  if (preview.estimated_count > 0)
    notes.push(`${formatCount(preview.estimated_count, "picture")} without a readable file: judged by the last import`);
  return h(
    "section",
    { class: "callout", "aria-label": "Totals" },
    h(
      "p",
      {},
      `${formatCount(preview.image_count, "picture")} would change: `,
      `${formatCount(preview.added_count, "label")} added, ${formatNumber(preview.removed_count)} taken back.`,
    ),
    notes.map((note) => h("p", { class: "muted small" }, formatSentence(note))),
  );
}

/** There can be thousands, so they are rendered only while the list is open. */
function renderWithheld(labels) {
  if (labels.length === 0) return null;
  const { isWithheldOpen } = getViewState();
  const renderItem = ({ label, kind, reason }) =>
    h(
      "li",
      {},
      h("a", { href: buildUrl("label", { name: label, kind, ...getFilters() }) }, label),
      h("span", { class: "muted" }, ` (${kind}): ${reason}`),
    );
  const ontoggle = ({ target }) => updateViewState({ isWithheldOpen: target.open });
  return h(
    "details",
    { class: "card withheld", open: Boolean(isWithheldOpen), ontoggle },
    h("summary", {}, `${formatCount(labels.length, "label")} withheld`),
    isWithheldOpen && h("ul", {}, labels.map(renderItem)),
  );
}

function renderChanges({ label, kind, precision, count, ids, removed_count: removedCount, removed_ids: removedIds }) {
  const checkUrl = buildUrl("label", { name: label, kind, source: "write", ...getOptions() });
  const precisionText = precision == null ? "precision not measured" : `precision at least ${formatPercent(precision)}`;
  return h(
    "section",
    { key: `${kind}:${label}`, class: "card stack", "aria-label": `${label} (${kind})` },
    div(
      "row",
      h("h2", { class: "grow" }, label, h("span", { class: "muted kind" }, ` ${kind}, ${precisionText}`)),
      count > 0 && h("a", { href: checkUrl }, "Check them"),
    ),
    renderTileGroup("Added to", count, ids),
    renderTileGroup("Taken back from", removedCount, removedIds),
  );
}
