// The vocabulary: each label's count and held-out quality, with rename, merge and delete.

import {
  MAX_LABEL_LENGTH,
  NON_BLANK,
  getPageCount,
  renderActionButton,
  renderHeading,
  renderIcon,
  renderIconButton,
  renderMoreButton,
  renderNotice,
  renderParameterSelect,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { renderBar } from "../components/images.js";
import { div, h } from "../core/dom.js";
import { deleteLabel, renameLabel } from "../core/edits.js";
import { confirmAction, openDialog } from "../core/overlays.js";
import { buildUrl, deriveUrl, getRoute, navigate } from "../core/router.js";
import { foldText, formatCount, formatNumber, formatPercent } from "../core/text.js";

const PAGE_SIZE = 100;
/** With fewer pictures, a label's measured quality is mostly noise, and improving it helps few pictures. */
const MIN_PICTURES_FOR_WEAKEST = 10;
const getComparableQuality = (card) =>
  card.library_count >= MIN_PICTURES_FOR_WEAKEST ? (card.average_precision ?? 2) : 2;
const COMPARATORS = {
  count: (a, b) => b.library_count - a.library_count,
  weakest: (a, b) => getComparableQuality(a) - getComparableQuality(b) || b.library_count - a.library_count,
  name: (a, b) => a.name.localeCompare(b.name),
};
const COLUMNS = [
  ["Label"],
  ["Pictures", "figure", "The pictures that have the label now"],
  ["Quality", "", "Average precision: how well the label's pictures are ranked above the rest"],
  ["Precision", "figure optional", "Of the pictures that the model accepts, the share that have the label"],
  ["Recall", "figure optional", "Of the pictures that have the label, the share that the model accepts"],
  ["Related", "optional"],
  [h("span", { class: "visually-hidden" }, "Actions")],
];

export function renderLabels() {
  const { filter = "", sort } = Object.fromEntries(getRoute().parameters);
  const foldedFilter = foldText(filter);
  const oninput = ({ target }) => navigate(deriveUrl({ filter: target.value }), { replace: true });
  const renderList = ({ labels }) => {
    const matches = labels
      .filter(({ name, synonyms }) => [name, ...synonyms].some((text) => foldText(text).includes(foldedFilter)))
      .sort(Object.hasOwn(COMPARATORS, sort) ? COMPARATORS[sort] : COMPARATORS.count);
    if (matches.length === 0) return renderNotice("tag", "No such label", "You can teach it from a few examples.");
    const shown = matches.slice(0, PAGE_SIZE * getPageCount());
    const headers = COLUMNS.map(([name, className, title]) => h("th", { scope: "col", class: className, title }, name));
    return [
      div("card table", h("table", {}, h("thead", {}, h("tr", {}, headers)), h("tbody", {}, shown.map(renderRow)))),
      shown.length < matches.length && renderMoreButton(shown.length, matches.length),
    ];
  };
  return [
    renderHeading(
      "Labels",
      "Quality is measured on pictures that the model did not learn from. Open a label to check its predictions.",
      h("a", { class: "button", href: buildUrl("vocabulary") }, "Vocabulary"),
      h("a", { class: "button", href: buildUrl("precision") }, "Precision"),
      h("a", { class: "button", href: buildUrl("write") }, "Write preview"),
      h("a", { class: "button primary", href: buildUrl("teach") }, renderIcon("plus"), "Teach a label"),
    ),
    div(
      "row input-group",
      h("input", { type: "search", "aria-label": "Filter", placeholder: "Filter", value: filter, oninput }),
      renderParameterSelect("Order", "sort", { count: "Most pictures", weakest: "Weakest first", name: "By name" }),
    ),
    renderSuggestions(useJson("labels/suggestions").data?.results ?? []),
    renderQuery(useJson("labels", { untrained: true }), renderList),
  ];
}

function renderSuggestions(suggestions) {
  const renderItem = (suggestion) => {
    const { from, to, kind, reason, from_count: fromCount, to_count: toCount } = suggestion;
    return h(
      "li",
      { key: `${kind}:${from}:${to}`, class: "row input-group" },
      h(
        "p",
        { class: "grow" },
        `${from} (${formatNumber(fromCount)}) → ${to} (${formatNumber(toCount)}) `,
        h("span", { class: "muted small" }, reason),
      ),
      renderActionButton("merge", { "aria-label": `Merge ${from} into ${to}` }, () => renameLabel(suggestion), "Merge"),
    );
  };
  // Collapsed, so that its arrival barely moves the rows.
  return (
    suggestions.length > 0 &&
    h(
      "details",
      { class: "card suggestions" },
      h("summary", {}, formatCount(suggestions.length, "suggested merge")),
      h("ul", { class: "stack tight" }, suggestions.map(renderItem)),
    )
  );
}

async function promptForRename({ name, kind }) {
  const onmount = (input) => input.select();
  const input = h("input", {
    name: "to",
    value: name,
    autofocus: true,
    maxlength: MAX_LABEL_LENGTH,
    onmount,
    ...NON_BLANK,
  });
  const content = [
    h("label", { class: "stack tight" }, "New name", input),
    h("p", { class: "muted small" }, "The name of an existing label merges the two."),
  ];
  const to = (await openDialog(`Rename ${name}`, content, "Rename"))?.get("to").trim();
  if (to && to !== name) await renameLabel({ from: name, to, kind });
}

async function promptForDelete({ name, kind, library_count: count }) {
  const explanation = `It leaves ${formatCount(count, "picture")} and the model's answers. No file is touched, and you can undo it.`;
  if (await confirmAction(`Delete ${name}?`, explanation, "Delete")) await deleteLabel(name, kind);
}

function renderRow(card) {
  const { kind, name, origin, trained, average_precision: quality } = card;
  const status = !trained ? "Not trained yet" : origin === "starter" ? "Starter" : "Too few to tell";
  return h(
    "tr",
    { key: `${kind}:${name}` },
    h(
      "th",
      { scope: "row" },
      h("a", { href: buildUrl("label", { name, kind }) }, name),
      kind === "concept" && h("span", { class: "muted small" }, " concept"),
    ),
    h("td", { class: "figure" }, formatNumber(card.library_count)),
    h(
      "td",
      {},
      quality == null
        ? h("span", { class: "muted small" }, status)
        : div("quality", renderBar(quality), h("span", { class: "figure" }, formatPercent(quality))),
    ),
    h("td", { class: "figure optional" }, formatPercent(card.precision)),
    h("td", { class: "figure optional" }, formatPercent(card.recall)),
    h("td", { class: "optional muted small" }, card.related.slice(0, 4).join(", ")),
    h(
      "td",
      { class: "row-actions" },
      renderIconButton("pencil", `Rename ${name}`, () => promptForRename(card)),
      renderIconButton("bin", `Delete ${name}`, () => promptForDelete(card)),
    ),
  );
}
