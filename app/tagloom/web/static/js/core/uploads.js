// The upload queue. It belongs to the page and not to a view, so navigation neither stops it nor hides its failures.

import { postJson } from "./api.js";
import { invalidateQueries } from "./queries.js";
import { getViewState, updateViewState } from "./router.js";

const STORAGE_KEY = "uploads";
const EMPTY_REPORT = { pendingNames: [], addedCount: 0, failures: [] };
const MAX_FILE_BYTES = 2 ** 28; // The service's limit. A larger file is refused before it is read into memory.
let lastUpload = Promise.resolve();

export const getUploadReport = () => ({ ...EMPTY_REPORT, ...getViewState(STORAGE_KEY) });

export const clearUploadReport = () => updateViewState(EMPTY_REPORT, STORAGE_KEY);

/** A 64-bit checksum of the file. `crypto.subtle` is unavailable on plain HTTP, which is how the service is reached. */
async function computeChecksum(file) {
  let [low, high] = [0x811c9dc5, file.size];
  for (const byte of new Uint8Array(await file.arrayBuffer())) {
    low = Math.imul(low ^ byte, 0x01000193);
    high = Math.imul(high ^ (high >>> 15) ^ byte, 0x5bd1e995);
  }
  return (low >>> 0).toString(36) + (high >>> 0).toString(36);
}

/** Adding an id replaces its image, so the id includes the content's checksum. Resolves to the id, or null. */
async function uploadFile(file) {
  let id = null;
  let failure = null;
  try {
    if (file.size > MAX_FILE_BYTES) throw new Error("The file is larger than the limit of 256 MiB.");
    const form = { id: `uploads/${await computeChecksum(file)}/${file.name}`, file };
    ({ id } = await postJson("images", { form }));
  } catch (error) {
    failure = `${file.name}: ${error.message}`;
  }
  const { pendingNames, addedCount, failures } = getUploadReport();
  const changes = failure ? { failures: [...failures, failure] } : { addedCount: addedCount + 1 };
  updateViewState({ pendingNames: pendingNames.slice(1), ...changes }, STORAGE_KEY);
  return id;
}

/** Queue `files`. Resolves to the ids of those that were added. */
export async function uploadFiles(files) {
  const { pendingNames, addedCount } = getUploadReport();
  const names = files.map(({ name }) => name);
  const changes = { pendingNames: [...pendingNames, ...names], addedCount: pendingNames.length ? addedCount : 0 };
  updateViewState(changes, STORAGE_KEY);
  const ids = await Promise.all(files.map((file) => (lastUpload = lastUpload.then(() => uploadFile(file)))));
  invalidateQueries();
  return ids.filter(Boolean);
}

/** A reload discards the queued files. Warn before it, and afterwards name the files that were not confirmed. */
export function guardUploads() {
  const { pendingNames, failures } = getUploadReport();
  const interrupted = pendingNames.map((name) => `${name}: A reload interrupted the upload. Add it again.`);
  updateViewState({ pendingNames: [], failures: [...failures, ...interrupted] }, STORAGE_KEY);
  addEventListener("beforeunload", (event) => getUploadReport().pendingNames.length > 0 && event.preventDefault());
}
