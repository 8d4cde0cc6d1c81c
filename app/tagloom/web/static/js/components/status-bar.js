// The strips under the header: connection, training and uploads.

import { div, h, scheduleRender } from "../core/dom.js";
import { isTraining, isTrainingQueued, serviceStatus, startTraining } from "../core/status.js";
import { formatCount, formatSentence } from "../core/text.js";
import { clearUploadReport, getUploadReport } from "../core/uploads.js";
import { renderButton, renderIconButton } from "./controls.js";

const renderStrip = (label, message, ...children) =>
  h("section", { class: "strip", "aria-label": label }, h("p", { role: "status" }, message), children);

/** Without any completed step the bar is indeterminate, and not empty. */
const renderProgress = (label, done, total) =>
  h("progress", { "aria-label": label, value: total > 0 && done > 0 && done / total });

function renderTraining() {
  if (isTraining()) {
    const { stage, done, total } = serviceStatus.state.training;
    const queued = isTrainingQueued() ? " Another training follows, with your latest edits." : "";
    const message = `Training${stage ? `: ${stage.toLowerCase()}` : ""}…${queued}`;
    return renderStrip("Training", message, renderProgress("Training progress", done, total));
  }
  if (!serviceStatus.outcome) return null;
  const { state, version, message } = serviceStatus.outcome;
  const dismiss = () => {
    serviceStatus.outcome = null;
    scheduleRender();
  };
  return renderStrip(
    "Training",
    state === "done"
      ? `Training finished. Version ${version} is answering.`
      : h(
          "span",
          { class: "error-text" },
          `The model was not replaced. ${formatSentence(message ?? "the training stopped")}`,
        ),
    message?.includes("--force") && renderButton({}, () => startTraining({ force: true }), "Use it anyway"),
    renderIconButton("no", "Dismiss", dismiss),
  );
}

function renderUploads() {
  const { pendingNames, addedCount, failures } = getUploadReport();
  if (pendingNames.length + addedCount + failures.length === 0) return null;
  const isUploading = pendingNames.length > 0;
  return renderStrip(
    "Uploads",
    `Added ${formatCount(addedCount, "picture")}${isUploading ? `, ${pendingNames.length} to go…` : "."}`,
    isUploading
      ? renderProgress("Upload progress", addedCount, addedCount + pendingNames.length)
      : renderIconButton("no", "Dismiss uploads", clearUploadReport),
    failures.length > 0 &&
      h(
        "ul",
        { class: "error-text failures" },
        failures.map((failure) => h("li", {}, failure)),
      ),
  );
}

export const renderStatusBar = () =>
  div(
    "",
    !serviceStatus.isReachable && renderStrip("Connection", "The service does not answer. Trying again…"),
    renderTraining(),
    renderUploads(),
  );
