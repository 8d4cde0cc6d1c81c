// Browse, search, select and upload.

import {
  renderButton,
  renderFilePicker,
  renderHeading,
  renderIcon,
  renderNotice,
  renderPager,
  renderParameterSelect,
  renderQuery,
} from "../components/controls.js";
import { renderFacets, renderFilterChips, renderSearchForm, useSearchResults } from "../components/search.js";
import { renderGrid, renderSelectionToolbar, useResultSelection } from "../components/selection.js";
import { div, h } from "../core/dom.js";
import { buildUrl, getRoute, getViewState, updateViewState } from "../core/router.js";
import { formatCount } from "../core/text.js";
import { uploadFiles } from "../core/uploads.js";

const SORT_ORDERS = { taken: "Newest taken", added: "Newest added", id: "By path" };

export function renderLibrary(model) {
  const { query, isRanked, idRequest, getBadge } = useSearchResults();
  const { tag, like } = Object.fromEntries(getRoute().parameters);
  const { selection, selectAll: onselectall } = useResultSelection(query.data?.results ?? [], idRequest);
  const { isSidebarOpen } = getViewState("facets");
  const toggleSidebar = () => updateViewState({ isSidebarOpen: !isSidebarOpen }, "facets");
  const renderResults = (page) =>
    page.results.length === 0
      ? renderEmptyState(model, tag)
      : [
          page.weak &&
            h("p", { class: "callout", role: "status" }, "Nothing matches well. These are the nearest pictures."),
          renderGrid(page.results, selection, { getBadge, onselectall }),
          renderPager(page),
        ];
  const toolbar = div(
    "row",
    renderButton({ class: "sidebar-toggle", "aria-expanded": String(Boolean(isSidebarOpen)) }, toggleSidebar, "Browse"),
    h("p", { class: "grow muted result-summary" }, describeResults(query.data)),
    tag && h("a", { href: buildUrl("label", { name: tag }) }, "Check predictions"),
    isRanked && h("a", { href: buildUrl("library") }, "Show all"),
    like &&
      model.methods.includes("u-c2mr") &&
      renderParameterSelect("Similarity", "space", { visual: "By look", latent: "By learned tags" }),
    !isRanked && renderParameterSelect("Order", "sort", SORT_ORDERS),
    renderButton({ disabled: !query.data?.results.length }, onselectall, "Select all results"),
  );
  const upload = renderFilePicker({ class: "primary" }, uploadFiles, renderIcon("plus"), "Add photos");
  return [
    renderHeading("Library", formatCount(model.library_images, "picture"), upload),
    renderSearchForm(),
    renderFilterChips(),
    toolbar,
    div(
      "workspace",
      h("aside", { class: isSidebarOpen ? "stack open" : "stack", "aria-label": "Browse" }, renderFacets()),
      query.error?.status === 404 && tag ? renderEmptyState(model, tag) : renderQuery(query, renderResults),
    ),
    renderSelectionToolbar(selection),
  ];
}

function describeResults(page) {
  const { text, tag, like } = Object.fromEntries(getRoute().parameters);
  if (like) return `Pictures like ${like}`;
  if (tag) return `Labelled “${tag}”, then the model's suggestions`;
  return text ? `Matches for “${text}”, best first` : page && formatCount(page.total, "result");
}

function renderEmptyState(model, tag) {
  if (model.library_images === 0) {
    const description = [
      "Drop photos here, or read a whole directory with ",
      h("code", {}, "tagloom train DIRECTORY"),
      ".",
    ];
    return renderNotice("grid", "The library is empty", description);
  }
  const teach = tag && h("a", { class: "button", href: buildUrl("teach", { label: tag }) }, "Teach this label");
  return renderNotice("search", "No pictures found", "Try other words, or remove a filter.", teach);
}
