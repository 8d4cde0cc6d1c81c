// Labels and similar images for photos that are not in the library. The files stay in memory until the tab reloads.

import {
  renderActionButton,
  renderButton,
  renderFilePicker,
  renderHeading,
  renderIcon,
  renderNotice,
  renderParameterSelect,
  renderPrecisionSelect,
  renderQuery,
} from "../components/controls.js";
import { Explanation } from "../components/explanation.js";
import { renderFrame, renderScores, renderTiles, selectBestLabels } from "../components/images.js";
import { fetchPreview, postJson } from "../core/api.js";
import { div, h, scheduleRender } from "../core/dom.js";
import { useQuery } from "../core/queries.js";
import { useImage } from "../core/references.js";
import { buildUrl, deriveUrl, getRoute, navigate } from "../core/router.js";
import { uploadFiles } from "../core/uploads.js";

/** Each entry is `{ key, file, batch, id }`. `batch` lists the entries chosen together; `id` is set by an upload. */
const entries = new Map();

export function annotateFiles(files) {
  const batch = [];
  for (const file of files) {
    const entry = { key: `${Math.round(performance.timeOrigin)}-${entries.size}`, file, batch };
    batch.push(entry);
    entries.set(entry.key, entry);
  }
  navigate(buildUrl("annotate", { file: batch[0].key }));
}

async function addEntries(batch) {
  await Promise.all(
    batch.map(async (entry) => {
      [entry.id] = await uploadFiles([entry.file]);
      scheduleRender();
    }),
  );
}

const useIsAdded = ({ id }) => Boolean(id && useImage(id).data);

export function renderAnnotate(model) {
  const entry = entries.get(getRoute().parameters.get("file"));
  const description = model.starter
    ? "The starter model knows a few thousand everyday labels. Add and tag your own pictures, then retrain."
    : "See what your model makes of a photo.";
  const picker = renderFilePicker({ class: "primary" }, annotateFiles, "Choose photos");
  const dropzone = renderNotice(
    "photo",
    "Drop or paste photos",
    "They are not kept unless you add them to the library.",
    picker,
  );
  return [renderHeading("Annotate", description), entry ? renderEntry(entry, model) : div("dropzone", dropzone)];
}

function renderBatch(current) {
  const { batch } = current;
  const renderItem = ({ key, file }) =>
    h(
      "li",
      { key, class: key === current.key && "checked" },
      renderButton(
        { class: "tile", "aria-label": file.name, "aria-current": key === current.key && "true" },
        () => navigate(deriveUrl({ file: key }), { replace: true }),
        renderFrame(key, () => fetchPreview(file), ""),
      ),
    );
  const addAll = renderActionButton(
    `add:${batch[0].key}:all`,
    { disabled: batch.map(useIsAdded).every(Boolean) },
    () => addEntries(batch),
    `Add all ${batch.length} to library`,
  );
  return div(
    "stack tight",
    h("ul", { class: "filmstrip", "aria-label": "Chosen photos" }, batch.map(renderItem)),
    div("row", addAll),
  );
}

function renderEntry(entry, model) {
  const { key, file } = entry;
  const isAdded = useIsAdded(entry);
  const { method, min_precision } = Object.fromEntries(getRoute().parameters);
  const usePost = (path, query) => useQuery([path, key, query], () => postJson(path, { query, form: { file } }));
  const annotationQuery = usePost("annotate", { top_k: 40, method, min_precision, explain: true });
  const explanation = new Explanation(annotationQuery.data, `file:${key}`);
  const methods = Object.fromEntries(
    model.methods.map((name) => [name, name === "blend" ? "Blend" : name.toUpperCase()]),
  );
  const renderSimilar = ({ results }) =>
    results.length > 0
      ? renderTiles(results)
      : h("p", { class: "muted" }, "The library has nothing to compare with yet.");
  return [
    entry.batch.length > 1 && renderBatch(entry),
    div(
      "columns inspection",
      div(
        "stack subject",
        renderFrame(key, () => fetchPreview(file), file.name, "contain", explanation.renderRegion()),
        explanation.renderDetails(),
        div(
          "row",
          renderActionButton(
            `add:${key}`,
            { class: "primary", disabled: isAdded || !annotationQuery.data },
            () => addEntries([entry]),
            renderIcon(isAdded ? "yes" : "plus"),
            isAdded ? "In the library" : "Add to library",
          ),
          renderFilePicker({}, annotateFiles, "Others"),
        ),
      ),
      div(
        "card stack",
        div(
          "row",
          h("h2", { class: "grow" }, "Labels"),
          renderPrecisionSelect("Own thresholds"),
          model.methods.length > 1 && renderParameterSelect("Method", "method", methods),
        ),
        renderQuery(annotationQuery, ({ concepts, tags }) =>
          renderScores({ concepts: selectBestLabels(concepts, 3), tags: selectBestLabels(tags, 8) }, explanation),
        ),
        h("p", { class: "muted small" }, "Bold labels are accepted."),
      ),
    ),
    annotationQuery.data && [
      h("h2", {}, "Similar pictures"),
      renderQuery(usePost("similar", { top_k: 12 }), renderSimilar),
    ],
  ];
}
