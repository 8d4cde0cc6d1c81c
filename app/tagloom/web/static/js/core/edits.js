// Every change to the library. Changes run one at a time in the order requested, refresh the views, and offer undo.

import { deleteResource, getLabelPath, joinPath, postJson, sendJson } from "./api.js";
import { scheduleRender } from "./dom.js";
import { confirmAction, showToast } from "./overlays.js";
import { invalidateQueries, waitForQueries } from "./queries.js";
import { fetchLabel, isUndoable } from "./references.js";

const runningActions = new Set();
let lastChange = Promise.resolve();
let queuedChangeCount = 0;

/** Queue `change`. Resolves to its result, or to undefined after showing its error. */
export function runChange(change) {
  queuedChangeCount += 1;
  scheduleRender();
  lastChange = lastChange
    .then(change)
    .catch((error) => showToast(error.message, { isError: true }))
    .finally(() => {
      queuedChangeCount -= 1;
      invalidateQueries();
    });
  return lastChange;
}

/** Run `action`, unless the last one with this `key` is unfinished, or its result is not on screen yet. */
export async function runExclusively(key, action) {
  if (runningActions.has(key)) return;
  runningActions.add(key);
  scheduleRender();
  try {
    await action();
    await waitForQueries();
  } finally {
    runningActions.delete(key);
    scheduleRender();
  }
}

export const isActionRunning = (key) => runningActions.has(key);

export const hasPendingChanges = () => queuedChangeCount + runningActions.size > 0;

/** Queue `request`, which resolves to a history entry, and show the service's summary of it. */
export const runEdit = (request) =>
  runChange(async () => {
    const edit = await request();
    showToast(edit.summary, { onundo: isUndoable(edit) && (() => undoEdit(edit.id)) });
    return edit;
  });

const postFeedback = async (json) => (await postJson("feedback", { json })).edit;

/** Send one `/feedback` body, which may create labels. Resolves to its history entry. */
export const sendFeedback = (json) => runEdit(() => postFeedback(json));

/** Accept and reject an existing label on lists of image ids, as one edit. It never creates the label again. */
export const judgeLabel = (reference, { accept = [], reject = [] }) =>
  runEdit(async () => {
    const summary = await fetchLabel(reference);
    if (!summary) throw new Error(`Nothing was saved: the label ${reference.label} was renamed or deleted.`);
    const groups = Object.entries({ accept, reject })
      .filter(([, ids]) => ids.length > 0)
      .map(([action, ids]) => ({ ids, [action]: [summary.name] }));
    return postFeedback({ kind: summary.kind, groups });
  });

/** Record whether the question's `label` applies to its image `id`. */
export const answerQuestion = (question, applies) =>
  judgeLabel(question, { [applies ? "accept" : "reject"]: [question.id] });

export const undoEdit = (id) =>
  runChange(async () => showToast(`Undone: ${(await postJson(`history/${id}/undo`)).summary}`));

export const renameLabel = ({ from, to, kind }) =>
  runEdit(() => postJson("labels/rename", { json: { from, to, kind } }));

/** Change the fields `json` of a label. */
export const updateLabel = ({ name, kind }, json) =>
  runEdit(() => sendJson("PATCH", getLabelPath(name), { query: { kind }, json }));

export const deleteLabel = (name, kind) => runEdit(() => sendJson("DELETE", getLabelPath(name), { query: { kind } }));

/** Ask for confirmation, then delete. Resolves to whether the image was deleted. */
export async function deleteImage(id) {
  const explanation = `${id} leaves the library, and training will not bring it back. Its file is not touched.`;
  if (!(await confirmAction("Delete this picture?", explanation, "Delete"))) return false;
  return Boolean(await runChange(() => deleteResource(joinPath("images", id))));
}
