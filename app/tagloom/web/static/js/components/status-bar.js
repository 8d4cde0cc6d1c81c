// The strips under the header: connection, training and uploads.

import { div, h, scheduleRender } from "../core/dom.js";
import { buildUrl } from "../core/router.js";
import { forceTraining, isTraining, isTrainingQueued, serviceStatus } from "../core/status.js";
import { formatCount, formatNumber, formatSentence } from "../core/text.js";
import { clearUploadReport, getUploadReport } from "../core/uploads.js";
import { renderButton, renderIconButton, renderProgress } from "./controls.js";

const renderStrip = (label, message, ...children) =>
  h("section", { class: "strip", "aria-label": label }, h("p", { role: "status" }, message), children);

function renderTraining() {
  if (isTraining()) {
    const { stage, done, total } = serviceStatus.state.training;
    const queued = isTrainingQueued() ? " Another training follows, with your latest edits." : "";
    const message = `Training${stage ? `: ${stage.toLowerCase()}` : ""}…${queued}`;
    return renderStrip("Training", message, renderProgress("Training progress", done, total));
  }
  if (!serviceStatus.outcome) return null;
  const { state, version, message, is_regression: isRegression } = serviceStatus.outcome;
  const isServed = version === serviceStatus.state.model;
  const dismiss = () => {
    serviceStatus.outcome = null;
    scheduleRender();
  };
  return renderStrip(
    "Training",
    state === "done"
      ? `Training finished. Version ${version} is ${isServed ? "answering" : "stored, and not served"}.`
      : h(
          "span",
          { class: "error-text" },
          `The model was not replaced. ${formatSentence(message ?? "the training stopped")}`,
        ),
    state === "done" && !isServed && h("a", { class: "button", href: buildUrl("compare", { to: version }) }, "Compare"),
    isRegression && renderButton({}, forceTraining, "Use it anyway"),
    renderIconButton("no", "Dismiss", dismiss),
  );
}

function renderUploads() {
  const { pendingNames, addedCount, existingCount, failures } = getUploadReport();
  if (pendingNames.length + addedCount + existingCount + failures.length === 0) return null;
  const isUploading = pendingNames.length > 0;
  return renderStrip(
    "Uploads",
    [
      `Added ${formatCount(addedCount, "picture")}`,
      existingCount > 0 && `, ${formatNumber(existingCount)} already in the library`,
      isUploading ? `, ${formatNumber(pendingNames.length)} to go…` : ".",
    ],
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
