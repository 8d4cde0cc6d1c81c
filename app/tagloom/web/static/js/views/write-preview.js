// What `tagloom write` would add to the library's photos, by label.

import {
  getPageCount,
  renderHeading,
  renderMoreButton,
  renderNotice,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { renderTiles } from "../components/images.js";
import { getFilters, renderFilterChips } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { buildUrl } from "../core/router.js";
import { formatCount, formatPercent } from "../core/text.js";

const PAGE_SIZE = 20;
const MAX_WITHHELD_LABELS = 500;

export function renderWritePreview() {
  const description = [
    "The labels that ",
    h("code", {}, "tagloom write"),
    " would add with its default options. Nothing is written from here.",
  ];
  return [
    renderHeading("Write preview", description),
    renderFilterChips(),
    renderQuery(useJson("write/preview", getFilters()), renderLabels),
  ];
}

function renderLabels({ labels }) {
  const writable = labels.filter(({ writable, count }) => writable && count > 0);
  const withheld = labels.filter(({ writable }) => !writable);
  const shown = writable.slice(0, PAGE_SIZE * getPageCount());
  const renderWithheld = ({ label, reason }) =>
    h("li", {}, h("strong", {}, label), h("span", { class: "muted" }, `: ${reason}`));
  return [
    withheld.length > 0 &&
      h(
        "details",
        { class: "card" },
        h("summary", {}, `${formatCount(withheld.length, "label")} withheld`),
        h("ul", {}, withheld.slice(0, MAX_WITHHELD_LABELS).map(renderWithheld)),
      ),
    writable.length === 0 &&
      renderNotice("tag", "Nothing would be written", "Accept or reject some predictions, then retrain."),
    shown.map(renderWritable),
    shown.length < writable.length && renderMoreButton(shown.length, writable.length),
  ];
}

function renderWritable({ label, kind, precision, min_score, count, ids }) {
  return h(
    "section",
    { key: `${kind}:${label}`, class: "card stack", "aria-label": label },
    div(
      "row",
      h("h2", {}, label),
      h(
        "p",
        { class: "muted grow" },
        formatCount(count, "picture"),
        precision != null && `, precision ${formatPercent(precision)}`,
      ),
      h("a", { href: buildUrl("label", { name: label, kind, min_score, ...getFilters() }) }, "Check them"),
    ),
    renderTiles(
      ids.map((id) => ({ id })),
      "compact",
      { hasCaption: false },
    ),
  );
}
