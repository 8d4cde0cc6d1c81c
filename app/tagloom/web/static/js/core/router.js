// View state. The URL holds what identifies a view: filters, sort order, page count and the open image. Session
// storage holds the rest (scroll position, selection, unsubmitted text), so Back and reload restore both.

import { scheduleRender } from "./dom.js";

/** Parameters that change without changing the view's result set. */
const TRANSIENT_PARAMETERS = ["image", "pages"];
const viewStates = new Map();
let pendingScrollTop = null;

/** The current view's name and its `URLSearchParams`. */
export function getRoute() {
  const [, name = "", query = ""] = location.hash.match(/^#\/([a-z]+)\??(.*)/) ?? [];
  return { name, parameters: new URLSearchParams(query) };
}

/** Encode `values` as a query. An array repeats its parameter, and an empty value omits it. */
export function encodeQuery(values, base = "") {
  const parameters = new URLSearchParams(base);
  for (const [name, value] of Object.entries(values)) {
    parameters.delete(name);
    for (const item of [value].flat()) if (item != null && item !== "" && item !== false) parameters.append(name, item);
  }
  return String(parameters);
}

const joinUrl = (name, query) => `#/${name}${query && `?${query}`}`;

/** The URL of a view, such as `buildUrl("library", { with_tag: ["sky"] })`. */
export const buildUrl = (name, values = {}) => joinUrl(name, encodeQuery(values));

/** The current URL with `changes` applied. Changing a filter resets the transient parameters. */
export function deriveUrl(changes) {
  const { name, parameters } = getRoute();
  const changesResults = Object.keys(changes).some((key) => !TRANSIENT_PARAMETERS.includes(key));
  const resets = changesResults && Object.fromEntries(TRANSIENT_PARAMETERS.map((key) => [key, null]));
  return joinUrl(name, encodeQuery({ ...resets, ...changes }, parameters));
}

/** Identifies the current view and its result set. */
export const getViewKey = () => deriveUrl({ image: null, pages: null });

/** Go to `url`. A new result set starts at the top; opening an image or loading a page keeps the scroll position. */
export function navigate(url, { replace = false } = {}) {
  const previousKey = getViewKey();
  if (replace || url === location.hash) history.replaceState(history.state, "", url);
  else history.pushState({ previousUrl: location.hash }, "", url);
  if (getViewKey() !== previousKey && !replace) pendingScrollTop = 0;
  scheduleRender();
}

/** Close the open image, through Back if that is where it was opened from. */
export function closeImage() {
  const url = deriveUrl({ image: null });
  if (history.state?.previousUrl === url) history.back();
  else navigate(url, { replace: true });
}

/** The stored state of the view `key`. */
export function getViewState(key = getViewKey()) {
  if (!viewStates.has(key)) viewStates.set(key, JSON.parse(sessionStorage.getItem(key)) ?? {});
  return viewStates.get(key);
}

export function updateViewState(changes, key = getViewKey()) {
  Object.assign(getViewState(key), changes);
  scheduleRender();
}

/** Apply a pending scroll position. Call it after a render in which no request is outstanding. */
export function restoreScroll() {
  if (pendingScrollTop !== null) scrollTo(0, pendingScrollTop);
  pendingScrollTop = null;
}

function saveViewStates() {
  for (const [key, state] of viewStates) {
    try {
      sessionStorage.setItem(key, JSON.stringify(state));
    } catch {
      sessionStorage.removeItem(key); // A very large selection exceeds the quota, and must not revert to an older one.
    }
  }
}

export function startRouter() {
  const restoreView = () => {
    pendingScrollTop = getViewState().scrollTop ?? 0;
    scheduleRender();
  };
  history.scrollRestoration = "manual";
  addEventListener("popstate", restoreView);
  addEventListener("pagehide", saveViewStates);
  addEventListener("scroll", () => pendingScrollTop === null && (getViewState().scrollTop = scrollY));
  for (const type of ["wheel", "touchmove"]) addEventListener(type, () => (pendingScrollTop = null));
  addEventListener("click", (event) => {
    const url = event.target.closest("a[href^='#/']")?.getAttribute("href");
    if (!url || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(url);
  });
  restoreView();
}
