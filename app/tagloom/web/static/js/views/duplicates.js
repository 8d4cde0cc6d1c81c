// Groups of copies of one picture. Keeping one copy carries the others' labels over to it.

import { renderButton, renderHeading, renderNotice, renderPager, renderQuery } from "../components/controls.js";
import { renderId, renderTile } from "../components/images.js";
import { getFilters, renderFilterChips, usePages } from "../components/search.js";
import { postJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { runChange } from "../core/edits.js";
import { confirmAction } from "../core/overlays.js";
import { formatCount, formatImageSize } from "../core/text.js";

const PAGE_SIZE = 30;

export function renderDuplicates() {
  const renderGroups = (page) =>
    page.results.length === 0
      ? renderNotice("copies", "No duplicates", "Exact, resized and recompressed copies of a picture would show here.")
      : [
          h("p", { class: "muted" }, formatCount(page.total, "group")),
          div("columns", page.results.map(renderGroup)),
          renderPager(page),
        ];
  return [
    renderHeading(
      "Duplicates",
      "Keep one copy: it gets the labels of the others, which leave the library. No file is touched.",
    ),
    renderFilterChips(),
    renderQuery(usePages("duplicates", { ...getFilters(), top_k: PAGE_SIZE }), renderGroups),
  ];
}

async function keepCopy(keep, ids) {
  const remove = ids.filter((id) => id !== keep);
  const explanation = `${keep} gets the labels of ${formatCount(remove.length, "other picture")}, which will leave the library. This cannot be undone.`;
  if (await confirmAction("Keep only this copy?", explanation, "Keep only this")) {
    await runChange(() => postJson("duplicates/resolve", { json: { keep, remove } }));
  }
}

function renderGroup({ ids, keep, images }) {
  const renderCopy = (image) =>
    h(
      "li",
      { key: image.id, class: "small" },
      renderTile(image, { hasCaption: false, badge: image.id === keep && "Best copy" }),
      renderId(image.id),
      h("p", {}, formatImageSize(image)),
      h(
        "p",
        { class: "grow" },
        [...image.concepts, ...image.tags].join(", ") || h("span", { class: "muted" }, "No labels"),
      ),
      renderButton(
        { class: image.id === keep && "primary", "aria-label": `Keep ${image.id}` },
        () => keepCopy(image.id, ids),
        "Keep",
      ),
    );
  return h(
    "section",
    { key: ids[0], class: "card stack" },
    h("h2", {}, `${ids.length} copies`),
    h("ul", { class: "tiles copies" }, images.map(renderCopy)),
  );
}
