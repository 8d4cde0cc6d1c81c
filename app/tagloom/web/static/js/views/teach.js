// Teach a label: name it, pick a few examples from any number of searches, and retrain.

import {
  NON_BLANK,
  renderButton,
  renderFilePicker,
  renderForm,
  renderHeading,
  renderNotice,
  renderPager,
  renderQuery,
  renderTextInput,
} from "../components/controls.js";
import { renderTile } from "../components/images.js";
import { renderFilterChips, renderSearchForm, useSearchResults } from "../components/search.js";
import { Selection, renderGrid } from "../components/selection.js";
import { div, h } from "../core/dom.js";
import { runExclusively, sendFeedback } from "../core/edits.js";
import { useImage } from "../core/references.js";
import { buildUrl, deriveUrl, getRoute, getViewState, navigate, updateViewState } from "../core/router.js";
import { startTraining } from "../core/status.js";
import { uploadFiles } from "../core/uploads.js";

const STATE_KEY = "teach";

export async function addExampleFiles(files) {
  const ids = await uploadFiles(files);
  updateViewState({ selectedIds: [...(getViewState(STATE_KEY).selectedIds ?? []), ...ids] }, STATE_KEY);
}

export function renderTeach() {
  const examples = new Selection((id) => useImage(id).data !== null, STATE_KEY);
  const ids = [...examples.ids];
  const { query, getBadge } = useSearchResults();
  const defaultValue = getRoute().parameters.get("label") ?? "";
  const teach = async () => {
    const label = (getViewState(STATE_KEY).label ?? defaultValue).trim();
    if (!(await sendFeedback({ ids, accept: [label] }))) return;
    await startTraining();
    updateViewState({ label: undefined, selectedIds: [] }, STATE_KEY);
    navigate(buildUrl("library", { tag: label }));
  };
  const renderExample = (id) =>
    h("li", { key: id }, renderTile({ id }, { hasCaption: false, onclick: () => examples.toggle(id) }));
  const findSimilar = () => navigate(deriveUrl({ like: ids.at(-1), text: null, tag: null }));
  const renderResults = (page) =>
    page.results.length === 0
      ? renderNotice("search", "No pictures found", "Try another search, or drop example photos here.")
      : [renderGrid(page.results, examples, { getBadge, isAlwaysSelecting: true }), renderPager(page)];
  return [
    renderHeading(
      "Teach a label",
      "Name it and pick five or so examples. The model then retrains, and finds the rest.",
    ),
    div(
      "card stack",
      renderForm(
        { class: "row input-group" },
        () => runExclusively("teach", teach),
        renderTextInput("Name of the label", "label", {
          stateKey: STATE_KEY,
          defaultValue,
          placeholder: "The label's name",
          ...NON_BLANK,
        }),
        h("button", { class: "primary", disabled: ids.length === 0 }, "Teach"),
      ),
      h(
        "ul",
        { class: "filmstrip", "aria-label": "Examples" },
        ids.length ? ids.map(renderExample) : h("li", { class: "muted placeholder" }, "Pick examples below."),
      ),
    ),
    renderSearchForm(),
    renderFilterChips(),
    div(
      "row",
      renderButton(
        { disabled: ids.length === 0, title: "Show pictures like the last example" },
        findSimilar,
        "More like it",
      ),
      renderFilePicker({}, addExampleFiles, "Upload photos"),
    ),
    renderQuery(query, renderResults),
  ];
}
