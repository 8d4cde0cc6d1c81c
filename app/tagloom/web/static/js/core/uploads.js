// The upload queue. It belongs to the page and not to a view, so navigation neither stops it nor hides its failures.

import { postJson } from "./api.js";
import { invalidateQueries } from "./queries.js";
import { fetchImage } from "./references.js";
import { getViewState, updateViewState } from "./router.js";

const STORAGE_KEY = "uploads";
const EMPTY_REPORT = { pendingNames: [], addedCount: 0, existingCount: 0, failures: [] };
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

/** Adding an id replaces its image, so the id has the content's checksum: after the name, which it sorts by. */
async function computeId(file) {
  const checksum = await computeChecksum(file);
  return `uploads/${file.name.replace(/(\.[^.]*)?$/, (suffix) => `~${checksum}${suffix}`)}`;
}

/** An id without the checksum that `computeId` adds. */
export const removeChecksum = (id) => id.replace(/^(uploads\/.*)~[0-9a-z]{8,14}(?=(\.[^.]*)?$)/, "$1");

/** Resolves to the image's id, or null if it was refused. */
async function uploadFile(file) {
  const record = (getChanges) => {
    const report = getUploadReport();
    updateViewState({ pendingNames: report.pendingNames.slice(1), ...getChanges(report) }, STORAGE_KEY);
  };
  try {
    if (file.size > MAX_FILE_BYTES) throw new Error("The file is larger than the limit of 256 MiB.");
    const id = await computeId(file);
    const existing = await fetchImage(id);
    const image = existing ?? (await postJson("images", { form: { id, file } }));
    const counter = existing ? "existingCount" : "addedCount";
    record((report) => ({ [counter]: report[counter] + 1 }));
    return image.id;
  } catch (error) {
    record(({ failures }) => ({ failures: [...failures, `${file.name}: ${error.message}`] }));
    return null;
  }
}

/** Queue `files`. Resolves to the ids of those that are in the library afterwards. */
export async function uploadFiles(files) {
  const { pendingNames } = getUploadReport();
  const counts = pendingNames.length === 0 && { addedCount: 0, existingCount: 0 };
  updateViewState({ pendingNames: [...pendingNames, ...files.map(({ name }) => name)], ...counts }, STORAGE_KEY);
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
