// The state of `tagloom sync`, and the history of label edits with undo.

import { renderActionButton, renderHeading, renderNotice, renderPager, renderQuery } from "../components/controls.js";
import { renderIdTiles } from "../components/images.js";
import { PAGE_SIZE, usePages } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { undoEdit } from "../core/edits.js";
import { isUndoable, useImage } from "../core/references.js";
import { buildUrl } from "../core/router.js";
import { serviceStatus } from "../core/status.js";
import { formatCount, formatTime } from "../core/text.js";

const MAX_THUMBNAILS = 3;

export function renderActivity() {
  const renderHistory = (page) =>
    page.results.length === 0
      ? renderNotice("clock", "No edits yet", "Every edit of labels is listed here.")
      : [h("ul", { class: "card history", "aria-label": "History" }, page.results.map(renderEdit)), renderPager(page)];
  return [
    renderHeading(
      "Activity",
      "Edits of labels, newest first.",
      h("a", { class: "button", href: buildUrl("versions") }, "Model versions"),
    ),
    renderSync(serviceStatus.state?.sync),
    renderQuery(usePages("history", { limit: PAGE_SIZE }), renderHistory),
  ];
}

function renderEdit(edit) {
  const { id, summary, created_at: createdAt, undone, details } = edit;
  const imageIds = (details.ids ?? []).slice(0, MAX_THUMBNAILS).filter((imageId) => useImage(imageId).data !== null);
  const undoButton = renderActionButton(
    `undo:${id}`,
    { disabled: undone },
    () => undoEdit(id),
    undone ? "Undone" : "Undo",
  );
  return h(
    "li",
    { key: id, class: undone && "muted" },
    div("", h("p", { class: "summary" }, summary), h("p", { class: "muted small" }, formatTime(createdAt))),
    div("row input-group", renderIdTiles(imageIds, "miniature"), (isUndoable(edit) || undone) && undoButton),
  );
}

function renderSync(sync) {
  if (!sync || sync.state === "never") return null;
  const facts = [
    sync.last_success_at && `Last success: ${formatTime(sync.last_success_at)}.`,
    sync.next_pass_at && `Next pass: ${formatTime(sync.next_pass_at)}.`,
    `The last pass encoded ${formatCount(sync.encoded_count, "picture")} and labelled ${sync.written_count}.`,
    sync.waiting_count > 0 && `Still being copied: ${formatCount(sync.waiting_count, "file")}.`,
  ];
  const renderSource = ({ name, ok, message, image_count: count }) =>
    h("li", {}, h("p", { class: !ok && "error-text" }, `${name}: ${ok ? formatCount(count, "picture") : message}`));
  return h(
    "section",
    { class: "card stack tight", "aria-label": "Sync" },
    h("h2", {}, `Sync: ${sync.state}`),
    sync.message && h("p", { class: sync.state === "failed" && "error-text" }, sync.message),
    h("p", { class: "muted" }, facts.filter(Boolean).join(" ")),
    h("ul", {}, sync.sources.map(renderSource)),
  );
}
