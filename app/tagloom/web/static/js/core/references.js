// Views store references (an image's id, a label's name, an edit's id), never the facts behind them. These functions
// resolve a reference on every render, so an edit from any view, tab or program reaches every list that holds one.
// In each result, `data` is undefined until it has loaded, and null if the referent no longer exists.

import { getJson, getLabelPath } from "./api.js";
import { useQuery } from "./queries.js";
import { foldText } from "./text.js";

const MAX_BATCH_IDS = 200;
const MAX_BATCH_CHARACTERS = 6000; // Proxies commonly refuse a request line over 8 kB.
const HISTORY_LENGTH = 200;
let openBatch = null;

/** Resolve to the library image `id`, or null. Calls that are made in one task share a request. */
export async function fetchImage(id) {
  const characterCount = encodeURIComponent(id).length;
  const isFull = ({ ids, length }) => ids.length === MAX_BATCH_IDS || length + characterCount > MAX_BATCH_CHARACTERS;
  if (!openBatch || isFull(openBatch)) {
    const ids = [];
    const response = Promise.resolve().then(() => {
      openBatch = null;
      return getJson("images", { id: ids, limit: ids.length });
    });
    openBatch = { ids, length: 0, response };
  }
  openBatch.ids.push(id);
  openBatch.length += characterCount;
  return (await openBatch.response).results.find((image) => image.id === id) ?? null;
}

/** Resolve to the summary of the label that `label` names now, or null. Without `kind`, the service chooses one. */
export const fetchLabel = ({ label, kind }) =>
  getJson(getLabelPath(label), { kind }).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

export const useImage = (id) => useQuery(["image", id], () => fetchImage(id));

export const useLabel = ({ label, kind }) => useQuery(["label", label, kind], () => fetchLabel({ label, kind }));

/** Whether undoing the history entry `edit` is possible, and would change something. */
export const isUndoable = (edit) => edit.undoable && (edit.action !== "feedback" || edit.image_count > 0);

/** Whether the edit `id` is recent, and can still be undone. */
export function useIsUndoable(id) {
  const { data } = useQuery(["recent edits"], () => getJson("history", { limit: HISTORY_LENGTH }));
  return Boolean(data?.results.some((edit) => edit.id === id && isUndoable(edit)));
}

/** What people decided about a label on `image`: "rejected", "accepted", "given" (by its source), or null. */
export function getVerdict(image, { label, kind }) {
  const lists =
    kind === "concept"
      ? { rejected: image.rejected_concepts, accepted: image.accepted_concepts, given: image.concepts }
      : { rejected: image.rejected, accepted: image.accepted, given: image.tags };
  const foldedLabel = foldText(label);
  return Object.keys(lists).find((verdict) => lists[verdict].some((name) => foldText(name) === foldedLabel)) ?? null;
}

/** Identifies a question about one label on one image. */
export const getQuestionKey = ({ id, kind, label }) => JSON.stringify([id, kind, label]);
