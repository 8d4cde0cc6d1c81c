// The search form, the filters and the queries behind them. All of their state is in the URL.

import { getJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { usePagedQuery } from "../core/queries.js";
import { deriveUrl, getRoute, getViewState, navigate, updateViewState } from "../core/router.js";
import { formatNumber, formatPercent } from "../core/text.js";
import {
  getPageCount,
  renderForm,
  renderIcon,
  renderIconButton,
  renderSelect,
  renderTextInput,
  useJson,
} from "./controls.js";

export const PAGE_SIZE = 48;
const MIN_SUGGESTION_SCORE = 0.1;
const MAX_TREE_CHILDREN = 200;

/** The API's filters, with the text of each one's chip. */
const FILTERS = {
  with_tag: (value) => `With ${value}`,
  without_tag: (value) => `Without ${value}`,
  predicted: () => "Counting predictions",
  untagged: () => "Untagged",
  id_prefix: (value) => `In ${value}`,
  id_contains: (value) => `Name contains ${value}`,
  taken_after: (value) => `From ${value}`,
  taken_before: (value) => `Before ${value}`,
};

/** Filter name -> its values in the URL. */
export const getFilters = () =>
  Object.fromEntries(Object.keys(FILTERS).map((name) => [name, getRoute().parameters.getAll(name)]));

/** Fetch the URL's pages of `path`. `query` includes the page size. */
export const usePages = (path, query) =>
  usePagedQuery([path, query], (after) => getJson(path, { ...query, after }), getPageCount());

/** The images that the URL asks for: `{ query, isRanked, idRequest, getBadge }`. */
export function useSearchResults() {
  const { text, tag, like: id, space, sort = "taken" } = Object.fromEntries(getRoute().parameters);
  const isRanked = Boolean(text || tag || id);
  const search = { ...getFilters(), text, tag, id, space, min_score: tag && MIN_SUGGESTION_SCORE };
  const order = sort === "id" ? "asc" : "desc";
  return {
    isRanked,
    query: isRanked
      ? usePages("similar", { ...search, top_k: PAGE_SIZE, predictions: true })
      : usePages("images", { ...getFilters(), sort, order, limit: PAGE_SIZE, predictions: true }),
    idRequest: [isRanked ? "similar/ids" : "ids", search],
    getBadge: ({ matched_by: reason, score }) => reason === "prediction" && `${formatPercent(score)} likely`,
  };
}

export function renderSearchForm() {
  const { parameters } = getRoute();
  const { searchText, searchMode = parameters.has("tag") ? "tag" : "text" } = getViewState();
  const defaultValue = parameters.get("text") ?? parameters.get("tag") ?? "";
  const submit = () => {
    const value = (searchText ?? defaultValue).trim();
    const isFilter = searchMode in FILTERS;
    const changes = isFilter
      ? { [searchMode]: searchMode === "id_contains" ? value : [...parameters.getAll(searchMode), value] }
      : { text: null, tag: null, like: null, space: null, [searchMode]: value };
    updateViewState({ searchText: undefined, searchMode: undefined });
    navigate(deriveUrl(changes));
  };
  const modes = {
    text: "Anything",
    tag: "Label",
    with_tag: "Filter: with",
    without_tag: "Filter: without",
    id_contains: "Filter: name",
  };
  const list = searchMode.endsWith("tag") && "label-names";
  const placeholder = list
    ? "A tag or a concept"
    : searchMode === "text"
      ? "Labels, a file name or a description"
      : "Part of a path";
  return renderForm(
    { class: "row input-group", role: "search" },
    submit,
    renderTextInput("Search", "searchText", { type: "search", role: "searchbox", defaultValue, placeholder, list }),
    renderSelect("Search by", modes, searchMode, (mode) => updateViewState({ searchMode: mode })),
    h("button", { "aria-label": "Find" }, renderIcon("search")),
  );
}

/** A removable chip for each active filter. */
export function renderFilterChips() {
  const chips = Object.entries(getFilters()).flatMap(([name, values]) =>
    values.map((value) => {
      const text = FILTERS[name](value);
      const remove = () => navigate(deriveUrl({ [name]: values.filter((other) => other !== value) }));
      return h(
        "li",
        { class: "chip" },
        h("span", { class: "clipped" }, text),
        renderIconButton("no", `Remove filter: ${text}`, remove),
      );
    }),
  );
  return chips.length > 0 && h("ul", { class: "row", "aria-label": "Filters" }, chips);
}

/** A tree of `{ path, count, url }`, in which every node's parent is listed too. Only open nodes are rendered. */
function renderTree(title, nodes) {
  const childrenByParent = Map.groupBy(nodes, ({ path }) => JSON.stringify(path.slice(0, -1)));
  const openNodes = getViewState("facets");
  const renderBranch = (path, summary, isOpenByDefault) => {
    const key = title + JSON.stringify(path);
    const children = childrenByParent.get(JSON.stringify(path));
    if (!children) return div("leaf", summary);
    const open = openNodes[key] ?? isOpenByDefault;
    const ontoggle = ({ target }) => updateViewState({ [key]: target.open }, "facets");
    const renderChild = ({ path, count, url }) => {
      const link = h(
        "a",
        { href: url },
        h("span", { class: "clipped" }, path.at(-1)),
        h("span", { class: "muted" }, formatNumber(count)),
      );
      return h("li", { key: path.at(-1) }, renderBranch(path, link, false));
    };
    const hiddenCount = children.length - MAX_TREE_CHILDREN;
    const overflow =
      hiddenCount > 0 && h("li", { class: "muted leaf" }, `${formatNumber(hiddenCount)} more: use the search box`);
    const list = open && h("ul", {}, children.slice(0, MAX_TREE_CHILDREN).map(renderChild), overflow);
    return h("details", { open, ontoggle }, h("summary", {}, summary), list);
  };
  return nodes.length > 0 && h("section", { "aria-label": title }, renderBranch([], h("h3", {}, title), true));
}

/** Years, months and days, newest first, from the counts of single days. */
function buildDateNodes(dates) {
  const counts = new Map();
  for (const { date, count } of dates.toReversed()) {
    for (const prefix of [4, 7, 10].map((length) => date.slice(0, length)))
      counts.set(prefix, (counts.get(prefix) ?? 0) + count);
  }
  return [...counts].map(([prefix, count]) => {
    const path = [4, 7, 10].filter((length) => length <= prefix.length).map((length) => prefix.slice(0, length));
    const start = new Date(prefix);
    const end = new Date(start);
    const unit = ["FullYear", "Month", "Date"][path.length - 1];
    end[`setUTC${unit}`](end[`getUTC${unit}`]() + 1);
    const [after, before] = [start, end].map((time) => time.toISOString().slice(0, 10));
    return { path, count, url: deriveUrl({ taken_after: after, taken_before: before }) };
  });
}

/** The directory, date and label trees of the filtered images. */
export function renderFacets() {
  const filters = getFilters();
  const { directories = [], dates = [], labels = [] } = useJson("facets", filters).data ?? {};
  const renderToggle = (name, text) => {
    const onchange = ({ target }) => navigate(deriveUrl({ [name]: target.checked }));
    return h(
      "label",
      { class: "row" },
      h("input", { type: "checkbox", checked: filters[name].length > 0, onchange }),
      text,
    );
  };
  const directoryNodes = directories.map(({ prefix, count }) => ({
    path: prefix.split("/").slice(0, -1),
    count,
    url: deriveUrl({ id_prefix: prefix }),
  }));
  const labelNodes = labels
    .toSorted((a, b) => b.count - a.count)
    .map(({ path, name, count }) => ({
      path,
      count,
      url: deriveUrl({ with_tag: [...new Set([...filters.with_tag, name])] }),
    }));
  return [
    div(
      "stack tight",
      renderToggle("untagged", "Untagged only"),
      renderToggle("predicted", "Count predictions as labels"),
    ),
    renderTree("Directories", directoryNodes),
    renderTree("Dates", buildDateNodes(dates)),
    renderTree("Labels", labelNodes),
  ];
}
