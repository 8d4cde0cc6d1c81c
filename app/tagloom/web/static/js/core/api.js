// The HTTP API. A request prompts for the API key on 401, and retries on 503.

import { div, h } from "./dom.js";
import { openDialog } from "./overlays.js";
import { encodeQuery } from "./router.js";
import { formatSentence } from "./text.js";

const MAX_RETRIES = 3;
const MAX_RETRY_SECONDS = 10;
const API_KEY_STORAGE_NAME = "tagloom-key";
let pendingKeyPrompt = null;

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Whether repeating the request that raised `error` can succeed. */
export const isTransient = (error) => !(error.status >= 400 && error.status < 500);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Send a request, and resolve to its successful `Response`. `form` maps multipart field names to values. */
async function sendRequest(method, path, { query = {}, json, form } = {}) {
  const url = new URL(path, document.baseURI);
  url.search = encodeQuery(query);
  const body = form ? new FormData() : JSON.stringify(json);
  for (const [name, value] of Object.entries(form ?? {})) body.append(name, value);
  for (let retryCount = 0; ;) {
    const key = sessionStorage.getItem(API_KEY_STORAGE_NAME);
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(json && { "Content-Type": "application/json" }),
    };
    const response = await fetch(url, { method, headers, body }).catch(() => {
      throw new ApiError("The service does not answer. Is it still running?", 0);
    });
    if (response.ok) return response;
    if (response.status === 401) {
      // Concurrent requests share one prompt.
      if (sessionStorage.getItem(API_KEY_STORAGE_NAME) !== key) continue;
      await (pendingKeyPrompt ??= promptForKey(key !== null).finally(() => (pendingKeyPrompt = null)));
    } else if (response.status === 503 && retryCount++ < MAX_RETRIES) {
      await sleep(1000 * Math.min(Number(response.headers.get("Retry-After")) || 1, MAX_RETRY_SECONDS));
    } else {
      const { detail = `the service answered ${response.status}` } = await response.json().catch(() => ({}));
      throw new ApiError(formatSentence(detail), response.status);
    }
  }
}

async function promptForKey(wasRejected) {
  const input = h("input", {
    name: "key",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
    pattern: "[ -~]*[!-~][ -~]*",
    title: "A key consists of ASCII letters, digits and punctuation.",
  });
  const content = div(
    "stack",
    h("p", { class: "muted" }, "Enter the service's ", h("code", {}, "TAGLOOM_API_KEY"), "."),
    wasRejected && h("p", { class: "error-text", role: "alert" }, "That key was not accepted."),
    h("label", { class: "stack tight" }, "API key", input),
  );
  const fields = await openDialog("This library is locked", content, "Unlock", { isDismissible: false });
  if (fields) sessionStorage.setItem(API_KEY_STORAGE_NAME, fields.get("key").trim());
}

/** Join a route and an id or label, which may contain any character. */
export const joinPath = (route, name) => `${route}/${encodeURIComponent(name)}`;

/** The path of a label. The service ignores a trailing space, which tells these names from other paths. */
export const getLabelPath = (name) => joinPath("labels", [".", "..", "suggestions"].includes(name) ? `${name} ` : name);

export const sendJson = async (method, path, options) => (await sendRequest(method, path, options)).json();
export const getJson = (path, query) => sendJson("GET", path, { query });
export const postJson = (path, options) => sendJson("POST", path, options);
export const deleteResource = (path) => sendRequest("DELETE", path);
export const fetchBlob = async (path, query) => (await sendRequest("GET", path, { query })).blob();
export const fetchThumbnail = (id) => fetchBlob(joinPath("thumbnails", id));
export const fetchPreview = async (file) => (await sendRequest("POST", "preview", { form: { file } })).blob();
