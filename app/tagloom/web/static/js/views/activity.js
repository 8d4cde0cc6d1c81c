// The state of `tagloom sync`, and the history of label edits with undo.

import { renderButton, renderHeading, renderNotice, renderPager, renderQuery } from "../components/controls.js";
import { PAGE_SIZE, usePages } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { undoEdits } from "../core/edits.js";
import { serviceStatus } from "../core/status.js";
import { formatCount, formatTime } from "../core/text.js";

export function renderActivity() {
  const renderHistory = (page) =>
    page.results.length === 0
      ? renderNotice("clock", "No edits yet", "Every edit of labels is listed here, and can be undone.")
      : [h("ul", { class: "card history", "aria-label": "History" }, page.results.map(renderEdit)), renderPager(page)];
  return [
    renderHeading("Activity", "Edits of labels, newest first."),
    renderSync(serviceStatus.state?.sync),
    renderQuery(usePages("history", { limit: PAGE_SIZE }), renderHistory),
  ];
}

function renderEdit(edit) {
  return h(
    "li",
    { key: edit.id, class: edit.undone ? "row input-group muted" : "row input-group" },
    div("grow", h("p", {}, edit.summary), h("p", { class: "muted small" }, formatTime(edit.created_at))),
    renderButton({ disabled: edit.undone }, () => undoEdits([edit]), edit.undone ? "Undone" : "Undo"),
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
