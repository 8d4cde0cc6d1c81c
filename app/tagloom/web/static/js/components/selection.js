// A grid of selectable tiles, and the toolbar that edits the selection's labels.

import { getJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { runChange, sendFeedback } from "../core/edits.js";
import { showToast } from "../core/overlays.js";
import { getViewKey, getViewState, updateViewState } from "../core/router.js";
import { formatCount, formatNumber } from "../core/text.js";
import {
  NON_BLANK,
  renderButton,
  renderForm,
  renderIconButton,
  renderKindSelect,
  renderTextInput,
  useJson,
} from "./controls.js";
import { openImage, renderTile } from "./images.js";

/** The ids in the view state `stateKey` that pass `isAvailable`. The others are neither counted nor edited. */
export class Selection {
  constructor(isAvailable, stateKey = getViewKey()) {
    this.stateKey = stateKey;
    this.ids = new Set(getViewState(stateKey).selectedIds?.filter(isAvailable));
  }

  replace(ids, anchorId) {
    this.ids = new Set(ids);
    updateViewState({ selectedIds: [...this.ids], anchorId }, this.stateKey);
    if (this.ids.size === 0) updateViewState({ includesUnloaded: false }, this.stateKey);
  }

  /** Toggle `id`. With `isRange`, every image from the last toggled one to `id` takes the state of that one. */
  toggle(id, orderedIds = [], isRange = false) {
    const { anchorId } = getViewState(this.stateKey);
    const [first, last] = [orderedIds.indexOf(anchorId), orderedIds.indexOf(id)].sort((a, b) => a - b);
    const hasRange = isRange && first >= 0;
    const ids = new Set(hasRange ? orderedIds.slice(first, last + 1) : [id]);
    const isAdding = hasRange ? this.ids.has(anchorId) : !this.ids.has(id);
    this.replace(isAdding ? this.ids.union(ids) : this.ids.difference(ids), id);
  }
}

/**
 * The selection among a search's `images`, and the function that selects every result, loaded or not.
 * `idRequest` is the `[path, query]` that lists the ids of all results.
 */
export function useResultSelection(images, idRequest) {
  const unloadedIds = getViewState().includesUnloaded ? (useJson(...idRequest).data?.ids ?? []) : [];
  const resultIds = new Set([...images.map(({ id }) => id), ...unloadedIds]);
  const selection = new Selection((id) => resultIds.has(id));
  const selectAll = () =>
    runChange(async () => {
      const { ids, total } = await getJson(...idRequest);
      updateViewState({ includesUnloaded: true }, selection.stateKey);
      selection.replace(ids);
      if (ids.length === 0) showToast("No result matches well enough to be selected.");
      else if (ids.length < total)
        showToast(`Selected the first ${formatNumber(ids.length)} of ${formatNumber(total)}.`);
    });
  return { selection, selectAll };
}

/**
 * Options:
 * - `getBadge(image)` gives a tile's badge;
 * - `isAlwaysSelecting` makes a click select even while nothing is selected, and adds a button that opens the image;
 * - `onselectall` handles Ctrl+A.
 */
export function renderGrid(images, selection, { getBadge, isAlwaysSelecting, onselectall } = {}) {
  const ids = images.map(({ id }) => id);
  const renderItem = (image, index) => {
    const { id } = image;
    const toggle = (event) => selection.toggle(id, ids, event.shiftKey);
    const onclick = (event) => {
      const hasModifier = event.shiftKey || event.ctrlKey || event.metaKey;
      if (isAlwaysSelecting || hasModifier || selection.ids.size > 0) toggle(event);
      else openImage(id);
    };
    const onkeydown = (event) => {
      const list = event.currentTarget.closest("ul");
      const columnCount = getComputedStyle(list).gridTemplateColumns.split(" ").length;
      const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
      if (offset && ids[index + offset] !== undefined) {
        list.children[index + offset].querySelector(".tile").focus();
        if (event.shiftKey) {
          selection.replace([...selection.ids, id], id);
          selection.toggle(ids[index + offset], ids, true);
        }
      } else if (event.key === " ") toggle(event);
      else if (event.key === "Enter") openImage(id);
      else if (event.key === "Escape") selection.replace([]);
      else if (event.key === "a" && (event.ctrlKey || event.metaKey) && onselectall) onselectall();
      else return;
      event.preventDefault();
    };
    // Firefox clicks a button on Space's keyup even if its keydown was cancelled.
    const onkeyup = (event) => event.key === " " && event.preventDefault();
    const checked = selection.ids.has(id);
    return h(
      "li",
      { key: id, class: checked && "checked" },
      renderTile(image, { badge: getBadge?.(image), onclick, onkeydown, onkeyup }),
      h("input", { type: "checkbox", tabindex: "-1", "aria-label": `Select ${id}`, checked, onclick: toggle }),
      isAlwaysSelecting && renderIconButton("enlarge", `Enlarge ${id}`, () => openImage(id)),
    );
  };
  return h("ul", { class: "tiles selectable", "aria-label": "Pictures" }, images.map(renderItem));
}

/** Adds, rejects or removes one label on every selected image, as one undoable edit. */
export function renderSelectionToolbar(selection) {
  if (selection.ids.size === 0) return null;
  const { bulkLabel = "", bulkKind } = getViewState();
  const apply = (action) => sendFeedback({ ids: [...selection.ids], kind: bulkKind, [action]: [bulkLabel.trim()] });
  const renderAction = (action, text, title) =>
    renderButton({ title }, (event) => event.target.form.reportValidity() && apply(action), text);
  return renderForm(
    { key: "toolbar", class: "toolbar", "aria-label": "Selection" },
    () => apply("accept"),
    div(
      "row",
      renderIconButton("no", "Clear selection", () => selection.replace([])),
      h("strong", { role: "status" }, `${formatCount(selection.ids.size, "picture")} selected`),
    ),
    div(
      "row input-group grow",
      renderTextInput("Label for the selection", "bulkLabel", {
        placeholder: "Label",
        list: "label-names",
        ...NON_BLANK,
      }),
      renderKindSelect("bulkKind"),
    ),
    div(
      "row actions",
      h("button", { class: "primary" }, "Add"),
      renderAction("reject", "Reject", "The label is wrong here, and training learns that"),
      renderAction("remove", "Remove", "Take the label off without rejecting it"),
    ),
  );
}
