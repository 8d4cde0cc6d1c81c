// Thumbnails, tiles and score bars. Images are fetched by script, because an <img> cannot send the API key.

import { fetchThumbnail, isTransient } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { buildUrl, deriveUrl, navigate } from "../core/router.js";
import { formatCount, formatPercent } from "../core/text.js";
import { removeChecksum } from "../core/uploads.js";

const MAX_GROUP_TILES = 6;
const RETRY_MILLISECONDS = 2000;
const blobLoaders = new WeakMap();
const visibilityObserver = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && loadImage(target)),
  { rootMargin: "400px" },
);

async function loadImage(image) {
  visibilityObserver.unobserve(image);
  const blob = await blobLoaders
    .get(image)()
    .catch((error) => {
      const retry = () => image.isConnected && visibilityObserver.observe(image);
      if (isTransient(error)) setTimeout(retry, RETRY_MILLISECONDS);
    });
  image.toggleAttribute("data-failed", !blob);
  if (!blob) return;
  image.src = URL.createObjectURL(blob);
  await image.decode().catch(() => image.toggleAttribute("data-failed", true));
  URL.revokeObjectURL(image.src);
  image.parentNode?.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
}

/** A frame that calls `loadBlob` when it comes into view. `key` identifies the image. */
export function renderFrame(key, loadBlob, description, className = "", overlay = null) {
  const onmount = (image) => {
    blobLoaders.set(image, loadBlob);
    visibilityObserver.observe(image);
  };
  return h("span", { class: `frame ${className}` }, h("img", { key, alt: description, onmount }), overlay);
}

export const renderThumbnail = (id, ...options) => renderFrame(id, () => fetchThumbnail(id), ...options);

/** An id that is too long loses its start, since its end tells files apart. */
export const renderId = (id) => h("span", { class: "image-id muted", title: id }, h("bdi", {}, removeChecksum(id)));

export const openImage = (id) => navigate(deriveUrl({ image: id }));

/** A button with an image's thumbnail, its people's labels (or its id) and its predictions. */
export function renderTile(image, { badge, hasCaption = true, ...properties } = {}) {
  const { id, tags = [], concepts = [] } = image;
  const labels = [...concepts.map((name) => `concept ${name}`), ...tags];
  const captions = [...concepts.map((name) => h("span", { class: "concept", title: "Concept" }, name)), ...tags];
  const caption = captions.flatMap((item, index) => (index > 0 ? [", ", item] : [item]));
  const predictions = (image.predictions ?? []).map(({ label }) => label).join(", ");
  const description = [id, ...labels].join(", ") + (predictions && `; predicted: ${predictions}`);
  return h(
    "button",
    {
      type: "button",
      class: "tile",
      title: id,
      "aria-label": description,
      onclick: () => openImage(id),
      ...properties,
    },
    renderThumbnail(id, ""),
    badge && h("span", { class: "badge" }, badge),
    hasCaption && (labels.length ? h("span", { class: "labels clipped" }, caption) : renderId(id)),
    hasCaption && predictions && h("span", { class: "predictions clipped" }, predictions),
  );
}

export const renderTiles = (images, className = "", options = {}) =>
  h(
    "ul",
    { class: `tiles ${className}` },
    images.map((image) => h("li", { key: image.id }, renderTile(image, options))),
  );

/** Tiles without captions, for image ids. */
export const renderIdTiles = (ids, className = "compact") =>
  renderTiles(
    ids.map((id) => ({ id })),
    className,
    { hasCaption: false },
  );

/** A heading with a number of pictures, and the first few of their `ids`. */
export const renderTileGroup = (title, count, ids) =>
  count > 0 &&
  div(
    "stack tight",
    h("h3", {}, `${title} ${formatCount(count, "picture")}`),
    renderIdTiles(ids.slice(0, MAX_GROUP_TILES)),
  );

export const renderBar = (fraction) => h("meter", { value: fraction, "aria-hidden": "true" });

export const renderLabelLink = (label) =>
  h("a", { class: "clipped", href: buildUrl("library", { tag: label }), title: label }, label);

/** The first `count` of a list of scored labels, and every later one that is accepted. */
export const selectBestLabels = (labels, count) => labels.filter(({ accepted }, index) => accepted || index < count);

/** An annotation's concepts and tags. `renderControls({ label, kind })` may add buttons to each row. */
export function renderScores({ concepts, tags }, explanation, renderControls = () => null) {
  const renderRow = ({ label, score, accepted, origin }, kind) =>
    h(
      "li",
      {
        key: label,
        class: !accepted && "unaccepted",
        title: origin === "starter" && "From the starter's vocabulary",
        ...explanation.getProperties({ label, kind }),
      },
      renderLabelLink(label),
      renderBar(score),
      h("span", { class: "figure" }, formatPercent(score)),
      h("span", { class: "visually-hidden" }, accepted ? "accepted" : "not accepted"),
      renderControls({ label, kind }),
    );
  const renderList = (title, kind, labels) =>
    labels.length > 0 &&
    div(
      "stack tight",
      h("h3", {}, title),
      h(
        "ul",
        { class: "scores", "aria-label": title },
        labels.map((label) => renderRow(label, kind)),
      ),
    );
  if (concepts.length + tags.length === 0) return h("p", { class: "muted" }, "The model has nothing to suggest.");
  return [renderList("Concepts", "concept", concepts), renderList("Tags", "tag", tags)];
}
