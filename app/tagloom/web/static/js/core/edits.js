// Every change to the library. Changes run one at a time in the order requested, refresh the views, and offer undo.

import { deleteResource, joinPath, postJson } from "./api.js";
import { confirmAction, showToast } from "./overlays.js";
import { invalidateQueries } from "./queries.js";

let lastChange = Promise.resolve();

/** Queue `change`. Resolves to its result, or to undefined after showing its error. */
export function runChange(change) {
  lastChange = lastChange
    .then(change)
    .catch((error) => showToast(error.message, { isError: true }))
    .finally(invalidateQueries);
  return lastChange;
}

/** Announce history entries that were made together, and return them. */
function announceEdits(edits) {
  showToast(edits.map(({ summary }) => summary).join(". "), { onundo: () => undoEdits(edits) });
  return edits;
}

/** Send each `/feedback` body. Resolves to their history entries. */
export const sendFeedback = (...bodies) =>
  runChange(async () => {
    const edits = [];
    for (const json of bodies) edits.push((await postJson("feedback", { json })).edit);
    return announceEdits(edits);
  });

/** Record whether `label` applies to the image `id`. */
export const answerQuestion = ({ id, label, kind }, applies) =>
  sendFeedback({ id, kind, [applies ? "accept" : "reject"]: [label] });

export const undoEdits = (edits) =>
  runChange(async () => {
    for (const { id } of edits.toReversed()) await postJson(`history/${id}/undo`);
    showToast(`Undone: ${edits.map(({ summary }) => summary).join(". ")}`);
    return edits;
  });

export const renameLabel = ({ from, to, kind }) =>
  runChange(async () => announceEdits([await postJson("labels/rename", { json: { from, to, kind } })]));

export const deleteLabel = (name, kind) =>
  runChange(async () => announceEdits([await (await deleteResource(joinPath("labels", name), { kind })).json()]));

/** Ask for confirmation, then delete. Resolves to whether the image was deleted. */
export async function deleteImage(id) {
  const explanation = `${id} leaves the library, and training will not bring it back. Its file is not touched.`;
  if (!(await confirmAction("Delete this picture?", explanation, "Delete"))) return false;
  return Boolean(await runChange(() => deleteResource(joinPath("images", id))));
}
