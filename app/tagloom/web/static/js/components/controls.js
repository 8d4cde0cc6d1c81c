// Buttons, inputs, headings and the loading, empty and error states.

import { getJson, isTransient } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { isActionRunning, runExclusively } from "../core/edits.js";
import { invalidateQueries, useQuery } from "../core/queries.js";
import { deriveUrl, getRoute, getViewState, navigate, updateViewState } from "../core/router.js";
import { formatNumber, formatPercent } from "../core/text.js";

/** The service's limit on a label's length. */
export const MAX_LABEL_LENGTH = 256;

export const renderIcon = (name) =>
  h("svg", { class: "icon", "aria-hidden": "true" }, h("use", { href: `static/icons.svg#${name}` }));

export const renderButton = (properties, onclick, ...children) =>
  h("button", { type: "button", ...properties, onclick }, children);

/** A button that ignores presses until the last `action` with this `key` is on screen. It keeps the focus meanwhile. */
export const renderActionButton = (key, properties, action, ...children) =>
  renderButton(
    { "aria-disabled": isActionRunning(key) && "true", ...properties },
    () => void runExclusively(key, action),
    children,
  );

export const renderIconButton = (iconName, label, onclick) =>
  renderButton({ class: "bare", "aria-label": label, title: label }, onclick, renderIcon(iconName));

export const renderHeading = (title, description, ...actions) =>
  div("heading", div("", h("h1", {}, title), h("p", {}, description)), div("row", actions));

export const renderNotice = (iconName, title, description, ...actions) =>
  div("notice", renderIcon(iconName), h("h2", {}, title), h("p", {}, description), actions);

/** Without any completed step the bar is indeterminate, and not empty. */
export const renderProgress = (label, done, total) =>
  h("progress", { "aria-label": label, value: total > 0 && done > 0 && done / total });

/** A table of figures. `rows` are lists of cell contents. */
export function renderTable(label, columnTitles, rows) {
  const renderRow = (tag, cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h(tag, { class: "figure" }, cell)),
    );
  const head = h("thead", {}, renderRow("th", columnTitles));
  const body = rows.map((cells) => renderRow("td", cells));
  return div("table figures", h("table", { "aria-label": label }, head, h("tbody", {}, body)));
}

/** `options` maps values to their text, as an object or a `Map`. `onchange` receives the chosen value. */
export function renderSelect(label, options, value, onchange) {
  const entries = options instanceof Map ? [...options] : Object.entries(options);
  return h(
    "select",
    { "aria-label": label, value, onchange: (event) => onchange(event.target.value) },
    entries.map(([key, text]) => h("option", { key, value: key }, text)),
  );
}

/** A select that is bound to the URL parameter `name`. Its first option is the default. */
export function renderParameterSelect(label, name, options) {
  const [defaultValue] = options instanceof Map ? options.keys() : Object.keys(options);
  const value = getRoute().parameters.get(name) ?? defaultValue;
  return renderSelect(label, options, value, (next) => navigate(deriveUrl({ [name]: next !== defaultValue && next })));
}

/** A select that is bound to the field `name` of the view state `stateKey`. Left empty, the service finds the kind. */
export const renderKindSelect = (name, stateKey) =>
  renderSelect(
    "Kind of label",
    { "": "Any kind", tag: "Tag", concept: "Concept" },
    getViewState(stateKey)[name] ?? "",
    (kind) => updateViewState({ [name]: kind || undefined }, stateKey),
  );

/** A select that is bound to the URL parameter `min_precision`. */
export function renderPrecisionSelect(defaultText) {
  const values = [0.5, 0.7, 0.8, 0.9, 0.95, 0.99].map(String);
  const options = [...new Set([...values, ...getRoute().parameters.getAll("min_precision")])]
    .sort()
    .map((value) => [value, `Precision ${formatPercent(Number(value))}`]);
  return renderParameterSelect("Minimum precision", "min_precision", new Map([["", defaultText], ...options]));
}

/** A text input that is bound to the field `name` of the view state `stateKey`. */
export const renderTextInput = (label, name, { defaultValue = "", stateKey, ...properties } = {}) =>
  h("input", {
    "aria-label": label,
    maxlength: MAX_LABEL_LENGTH,
    value: getViewState(stateKey)[name] ?? defaultValue,
    oninput: (event) => updateViewState({ [name]: event.target.value }, stateKey),
    ...properties,
  });

/** Properties that make an input mandatory and not blank. */
export const NON_BLANK = { required: true, pattern: ".*\\S.*", title: "Enter a name." };

export function renderForm(properties, onsubmit, ...children) {
  const submit = (event) => {
    event.preventDefault();
    onsubmit();
  };
  return h("form", { ...properties, onsubmit: submit }, children);
}

/** A button that opens the file picker. */
export function renderFilePicker({ multiple = true, ...properties }, onfiles, ...children) {
  const onchange = ({ target }) => {
    if (target.files.length > 0) onfiles([...target.files]);
    target.value = "";
  };
  return [
    renderButton(properties, (event) => event.currentTarget.nextSibling.click(), children),
    h("input", { type: "file", multiple, hidden: true, onchange }),
  ];
}

/** Render a query's data with `renderData`, or else its error or a spinner. */
export function renderQuery({ data, error, isLoading }, renderData) {
  if (error && data === undefined && !isLoading) {
    const retry = isTransient(error) && renderButton({}, invalidateQueries, "Try again");
    const notice = renderNotice("warning", "That did not work", error.message, retry);
    return h("div", { key: "error", class: "error", role: "alert" }, notice);
  }
  if (data === undefined) {
    const spinner = h("div", { class: "spinner", role: "img", "aria-label": "Loading" });
    return h("div", { key: "loading", class: "notice", "aria-busy": "true" }, spinner);
  }
  const warning = error && h("p", { class: "error-text", role: "alert" }, `This is out of date. ${error.message}`);
  return div("stack", warning, renderData(data));
}

/** Fetch `path` with `query`, through the cache. */
export const useJson = (path, query) => useQuery([path, query], () => getJson(path, query));

/** The number of pages that the URL asks for. */
export const getPageCount = () => Math.min(Number(getRoute().parameters.get("pages")) || 1, 200);

export function renderMoreButton(shownCount, totalCount) {
  const loadPage = () => navigate(deriveUrl({ pages: getPageCount() + 1 }), { replace: true });
  const progress = totalCount !== null && `${formatNumber(shownCount)} of ${formatNumber(totalCount)}`;
  return renderButton(
    { key: "more", class: "centred" },
    loadPage,
    "Show more",
    h("span", { class: "muted small" }, progress),
  );
}

/** The Show more button of a paged response, if it has another page. */
export const renderPager = ({ results, next, total }) => next !== null && renderMoreButton(results.length, total);
