// Import, export and close the vocabulary.

import {
  renderActionButton,
  renderButton,
  renderFilePicker,
  renderHeading,
  renderProgress,
  renderQuery,
  renderTextInput,
  useJson,
} from "../components/controls.js";
import { fetchBlob, sendJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { isActionRunning, runChange, runEdit, runExclusively } from "../core/edits.js";
import { confirmAction } from "../core/overlays.js";
import { getViewState, updateViewState } from "../core/router.js";
import { readState, serviceStatus } from "../core/status.js";
import { formatCount, formatNumber, formatSentence } from "../core/text.js";

const STATE_KEY = "vocabulary";
const EXPORT_FORMATS = [
  { format: "csv", suffix: "csv", title: "Table" },
  { format: "turtle", suffix: "ttl", title: "SKOS Turtle" },
  { format: "rdf-xml", suffix: "rdf", title: "SKOS RDF/XML" },
  { format: "lightroom", suffix: "txt", title: "Lightroom list" },
];

async function importFile(file, closed) {
  const { language = "", encoding = "" } = getViewState(STATE_KEY);
  const query = { closed: String(closed), language: language.trim(), encoding: encoding.trim() };
  updateViewState({ refusal: undefined }, STATE_KEY);
  // A refusal names a line of the file, so it stays on screen for longer than a toast.
  const recordRefusal = (error) => updateViewState({ refusal: `${file.name}: ${error.message}` }, STATE_KEY);
  await runChange(() => sendJson("PUT", "vocabulary", { query, form: { file } }).catch(recordRefusal));
  await readState();
}

async function downloadVocabulary({ format, suffix }) {
  const blob = await runChange(() => fetchBlob("vocabulary", { format }));
  if (!blob) return;
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: `vocabulary.${suffix}` }).click();
  URL.revokeObjectURL(href);
}

async function promptForRemoval(termCount) {
  const explanation = `Its ${formatCount(termCount, "term")} go. The pictures keep their labels, and you can undo it.`;
  if (await confirmAction("Remove the vocabulary?", explanation, "Remove"))
    await runEdit(() => sendJson("DELETE", "vocabulary"));
}

export function renderVocabulary() {
  return [
    renderHeading("Vocabulary", "Your own terms, with their synonyms and hierarchy. They apply without a training."),
    renderQuery(useJson("labels"), (list) => div("columns", renderImport(list), renderCurrent(list))),
  ];
}

function renderImport({ closed }) {
  const status = serviceStatus.state?.vocabulary;
  const { isClosed = closed, refusal } = getViewState(STATE_KEY);
  const isImporting = isActionRunning("import") || status?.state === "running";
  const onchange = ({ target }) => updateViewState({ isClosed: target.checked }, STATE_KEY);
  const renderOption = (title, name, placeholder) =>
    h(
      "label",
      { class: "stack tight grow" },
      title,
      renderTextInput(title, name, { stateKey: STATE_KEY, placeholder }),
    );
  return h(
    "section",
    { class: "card stack", "aria-label": "Import" },
    h("h2", {}, "Import"),
    h(
      "p",
      { class: "muted" },
      "SKOS, a Lightroom keyword list or a table. It replaces the current terms, as one edit.",
    ),
    h(
      "label",
      { class: "row input-group" },
      h("input", { type: "checkbox", checked: isClosed, onchange }),
      "Closed: predict no other label",
    ),
    div("row", renderOption("SKOS language", "language", "en"), renderOption("Text encoding", "encoding", "utf-8")),
    renderFilePicker(
      { class: "primary", disabled: isImporting, multiple: false },
      ([file]) => runExclusively("import", () => importFile(file, isClosed)),
      "Choose a file",
    ),
    isImporting
      ? renderImportProgress(status?.state === "running" ? status : {})
      : renderImportOutcome(refusal ? { state: "failed", message: refusal } : status),
  );
}

const renderImportProgress = ({ completed = 0, total = 0 }) => [
  h(
    "p",
    { role: "status" },
    total > 0 ? `Importing: ${formatNumber(completed)} of ${formatNumber(total)}…` : "Importing…",
  ),
  renderProgress("Import progress", completed, total),
];

function renderImportOutcome({ state, message, warnings, edit } = {}) {
  if (state === "failed") return h("p", { class: "error-text", role: "alert" }, message);
  if (state !== "done" || !edit) return null;
  const { other_labels: otherCount, other_label_examples: examples = [] } = edit.details;
  const notes = [
    ...warnings.map(formatSentence),
    otherCount > 0 && `Not in it, and kept: ${formatCount(otherCount, "label")}, such as ${examples.join(", ")}.`,
  ];
  return [
    h("p", { role: "status" }, `Last import: ${edit.summary}`),
    h(
      "ul",
      { class: "muted small" },
      notes.map((note) => note && h("li", {}, note)),
    ),
  ];
}

function renderCurrent({ term_count: termCount, closed }) {
  const toggleClosed = () => runEdit(() => sendJson("PATCH", "vocabulary", { json: { closed: !closed } }));
  const renderExport = (format) => renderButton({}, () => downloadVocabulary(format), format.title);
  const description = closed ? "It is closed: no other label is predicted." : "Other labels are predicted too.";
  return h(
    "section",
    { class: "card stack", "aria-label": "Current vocabulary" },
    h("h2", {}, formatCount(termCount, "term")),
    h("p", { class: "muted" }, description),
    termCount > 0 &&
      div(
        "row",
        renderActionButton("close vocabulary", {}, toggleClosed, closed ? "Open it" : "Close it"),
        renderButton({ class: "danger" }, () => promptForRemoval(termCount), "Remove"),
      ),
    h("h3", {}, "Export"),
    div("row", EXPORT_FORMATS.map(renderExport)),
  );
}
