// Form dialogs and toasts. Both live outside the rendered page, so a re-render does not affect them.

import { div, h, patchChildren } from "./dom.js";

const TOAST_MILLISECONDS = 10_000;
let toastTimer;

/** Show a modal form. Resolves to its `FormData` when submitted, or to null when dismissed. */
export function openDialog(title, content, submitLabel, { isDismissible = true, isDestructive = false } = {}) {
  const { promise, resolve } = Promise.withResolvers();
  const dialog = Object.assign(document.createElement("dialog"), { ariaLabel: title });
  const cancel = h(
    "button",
    { type: "button", class: "grow", autofocus: isDestructive, onclick: () => dialog.close() },
    "Cancel",
  );
  const submit = h("button", { class: isDestructive ? "danger grow" : "primary grow", value: "submit" }, submitLabel);
  const buttons = div("row", isDismissible && cancel, submit);
  patchChildren(dialog, [h("form", { class: "stack", method: "dialog" }, h("h2", {}, title), content, buttons)]);
  dialog.oncancel = () => isDismissible;
  dialog.onclose = () => {
    dialog.remove();
    resolve(dialog.returnValue === "submit" ? new FormData(dialog.firstChild) : null);
  };
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}

/** Resolves to whether the user confirmed a destructive action. */
export async function confirmAction(title, explanation, actionLabel) {
  const content = h("p", { class: "muted" }, explanation);
  return (await openDialog(title, content, actionLabel, { isDestructive: true })) !== null;
}

/** Show `message`, with an Undo button if `onundo` is given. */
export function showToast(message, { isError = false, onundo } = {}) {
  document.querySelector("#toast")?.remove();
  const toast = Object.assign(document.createElement("div"), { id: "toast", role: "status", popover: "manual" });
  toast.classList.toggle("error", isError);
  const undo = () => {
    toast.remove();
    onundo();
  };
  // Everything outside a modal dialog is inert.
  (document.querySelector("dialog.detail[open]") ?? document.body).append(toast);
  toast.showPopover();
  patchChildren(toast, [h("span", {}, message), onundo && h("button", { type: "button", onclick: undo }, "Undo")]);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.remove(), TOAST_MILLISECONDS);
}
