// Renders the page frame and the view that the URL names, and installs the page-wide event handlers.

import { renderButton, renderIcon, renderQuery, useJson } from "./components/controls.js";
import { renderImageDialog } from "./components/image-dialog.js";
import { renderStatusBar } from "./components/status-bar.js";
import { div, h, patchChildren, startRendering } from "./core/dom.js";
import { hasPendingChanges } from "./core/edits.js";
import { trackQueries } from "./core/queries.js";
import { buildUrl, getRoute, restoreScroll, startRouter } from "./core/router.js";
import { isTraining, serviceStatus, startPolling, startTraining } from "./core/status.js";
import { foldText, formatCount } from "./core/text.js";
import { guardUploads, uploadFiles } from "./core/uploads.js";
import { renderActivity } from "./views/activity.js";
import { annotateFiles, renderAnnotate } from "./views/annotate.js";
import { renderAudit } from "./views/audit.js";
import { renderDuplicates } from "./views/duplicates.js";
import { renderLabel } from "./views/label.js";
import { renderLabels } from "./views/labels.js";
import { renderLibrary } from "./views/library.js";
import { renderPrecision } from "./views/precision.js";
import { handleReviewKey, renderReview } from "./views/review.js";
import { addExampleFiles, renderTeach } from "./views/teach.js";
import { renderComparison, renderVersions } from "./views/versions.js";
import { renderVocabulary } from "./views/vocabulary.js";
import { renderWritePreview } from "./views/write-preview.js";

const MAX_COMPLETIONS = 100;

// `render(model)` describes a view. One with an `icon` is in the navigation; `section` names the link to highlight.
const VIEWS = {
  annotate: { title: "Annotate", icon: "photo", render: renderAnnotate },
  library: { title: "Library", icon: "grid", render: renderLibrary, onfiles: uploadFiles },
  review: { title: "Review", icon: "question", render: renderReview, onkeydown: handleReviewKey },
  audit: { title: "Audit", icon: "flag", render: renderAudit },
  duplicates: { title: "Duplicates", icon: "copies", render: renderDuplicates },
  labels: { title: "Labels", icon: "tag", render: renderLabels },
  activity: { title: "Activity", icon: "clock", render: renderActivity },
  label: { title: "Predictions", section: "labels", render: renderLabel },
  teach: { title: "Teach a label", section: "labels", render: renderTeach, onfiles: addExampleFiles },
  write: { title: "Write preview", section: "labels", render: renderWritePreview },
  vocabulary: { title: "Vocabulary", section: "labels", render: renderVocabulary },
  precision: { title: "Precision", section: "labels", render: renderPrecision },
  versions: { title: "Versions", section: "activity", render: renderVersions },
  compare: { title: "Compare versions", section: "activity", render: renderComparison },
};

function getView() {
  const name = Object.hasOwn(VIEWS, getRoute().name) ? getRoute().name : "annotate";
  return { name, section: name, onfiles: annotateFiles, ...VIEWS[name] };
}

function renderHeader(section) {
  const links = Object.entries(VIEWS).map(
    ([name, { title, icon }]) =>
      icon && h("a", { href: buildUrl(name), "aria-current": name === section && "page" }, renderIcon(icon), title),
  );
  const logo = h("img", { src: "static/icon.svg", alt: "", width: 28, height: 28 });
  const retrain = {
    disabled: isTraining() || serviceStatus.state?.read_only,
    title: "Train a new version on the library and your corrections",
  };
  return h(
    "header",
    {},
    div(
      "masthead",
      h("a", { class: "brand", href: buildUrl("annotate") }, logo, "tagloom"),
      h("nav", { "aria-label": "Sections" }, links),
      renderButton(retrain, () => startTraining(), renderIcon("refresh"), "Retrain"),
    ),
    renderStatusBar(),
  );
}

function renderFooter(model) {
  const description = model?.starter
    ? "The starter model"
    : model && `Model ${model.version}, trained on ${formatCount(model.images, "picture")}`;
  const syncLink =
    serviceStatus.state?.sync && h("a", { href: buildUrl("activity") }, `Sync: ${serviceStatus.state.sync.state}`);
  return h(
    "footer",
    {},
    h("span", { class: "grow" }, description),
    serviceStatus.state?.read_only && h("span", {}, "Read-only key"),
    syncLink,
    h("a", { href: buildUrl("versions") }, "Versions"),
    h("a", { href: "docs" }, "API reference"),
  );
}

/** Completions for label inputs, fetched only while one has the focus. */
function renderLabelNames() {
  const input = document.activeElement;
  const labels = input.list ? (useJson("labels", { untrained: true }).data?.labels ?? []) : [];
  const text = foldText(input.list ? input.value : "");
  const isMatch = ({ name, origin, library_count: count }) =>
    (origin === "library" || count > 0) && foldText(name).includes(text);
  const matches = labels.values().filter(isMatch).take(MAX_COMPLETIONS);
  const names = new Set(matches.map(({ name }) => name));
  return h(
    "datalist",
    { id: "label-names" },
    [...names].map((value) => h("option", { value })),
  );
}

function renderPage() {
  const view = getView();
  document.title = `${view.title} · tagloom`;
  const isLoading = trackQueries(() => {
    const modelQuery = useJson("model");
    patchChildren(document.body, [
      renderHeader(view.section),
      h("main", { key: view.name }, renderQuery(modelQuery, view.render)),
      renderFooter(modelQuery.data),
      renderImageDialog(),
      renderLabelNames(),
    ]);
  });
  document.body.dataset.state = isLoading || hasPendingChanges() ? "loading" : "idle";
  if (!isLoading) restoreScroll();
}

/** The second click of a double click, or a held key, would act on whatever replaced the first target. */
function ignoreRepeatedActivation() {
  const cancel = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", (event) => event.detail > 1 && cancel(event), { capture: true });
  const isActivation = ({ key, target }) => key === "Enter" || (key === " " && target.matches("button"));
  addEventListener("keydown", (event) => event.repeat && isActivation(event) && cancel(event), { capture: true });
}

/** Pass files that are dropped or pasted anywhere to the current view. */
function acceptDroppedFiles() {
  const setDragging = (isDragging) => document.body.classList.toggle("dragging", isDragging);
  const acceptFiles = (event, transfer) => {
    setDragging(false);
    if (!transfer?.files.length) return;
    event.preventDefault();
    getView().onfiles([...transfer.files]);
  };
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    setDragging(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false));
  addEventListener("drop", (event) => acceptFiles(event, event.dataTransfer));
  addEventListener("paste", (event) => {
    // Copied spreadsheet cells include an image of themselves.
    const isText = event.target instanceof HTMLInputElement && event.clipboardData.types.includes("text/plain");
    if (!isText) acceptFiles(event, event.clipboardData);
  });
}

ignoreRepeatedActivation();
acceptDroppedFiles();
addEventListener("keydown", (event) => getView().onkeydown?.(event));
guardUploads();
startRouter();
await startPolling();
startRendering(renderPage);
