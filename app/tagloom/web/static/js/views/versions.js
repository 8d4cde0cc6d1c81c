// The retained versions of the model, and the comparison of two.

import {
  getPageCount,
  renderActionButton,
  renderButton,
  renderHeading,
  renderMoreButton,
  renderNotice,
  renderQuery,
  renderSelect,
  useJson,
} from "../components/controls.js";
import { renderTileGroup } from "../components/images.js";
import { getFilters, renderFilterChips } from "../components/search.js";
import { joinPath, postJson } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { runChange } from "../core/edits.js";
import { showToast } from "../core/overlays.js";
import { buildUrl, deriveUrl, getRoute, navigate } from "../core/router.js";
import { isTraining, startTraining } from "../core/status.js";
import { formatCount, formatNumber, formatPercent, formatTime } from "../core/text.js";

const PAGE_SIZE = 20;

const activateVersion = (version) =>
  runChange(async () => {
    const { served } = await postJson(`${joinPath("versions", version)}/activate`);
    showToast(`Version ${version} ${served ? "is answering" : "will answer when its indexes are built"}.`);
  });

const renderActivateButton = (version, className) =>
  renderActionButton(
    "activate",
    { class: className, "aria-label": `Activate ${version}` },
    () => activateVersion(version),
    "Activate",
  );

export function renderVersions() {
  const train = renderButton(
    { class: "primary", disabled: isTraining() },
    () => startTraining({ activate: false }),
    "Train without serving",
  );
  return [
    renderHeading("Versions", "Compare a version with the one that answers, before or after you activate it.", train),
    renderQuery(useJson("versions"), ({ results }) =>
      h("ul", { class: "card history", "aria-label": "Versions" }, results.map(renderVersion)),
    ),
  ];
}

function renderVersion({ version, created, current, served, images, label_count, held_out, error }) {
  const facts = [
    created && formatTime(created),
    images > 0 && `${formatCount(images, "picture")}, ${formatCount(label_count, "label")}`,
    ...Object.entries(held_out ?? {}).map(
      ([kind, quality]) => `${kind} quality ${formatPercent(quality.mean_average_precision)}`,
    ),
  ];
  const state = served ? "Answering" : current && "Loading";
  return h(
    "li",
    { key: version },
    div(
      "",
      h("p", {}, h("strong", {}, version), " ", state && h("span", { class: "concept" }, state)),
      h("p", { class: error ? "error-text small" : "muted small" }, error ?? facts.filter(Boolean).join(" · ")),
    ),
    !current &&
      !error &&
      div(
        "row input-group",
        h("a", { class: "button", href: buildUrl("compare", { to: version }) }, "Compare"),
        renderActivateButton(version),
      ),
  );
}

export function renderComparison(model) {
  const { from = model.version, to = model.version } = Object.fromEntries(getRoute().parameters);
  const retained = useJson("versions").data?.results.map(({ version }) => version) ?? [];
  const options = new Map([...retained, from, to].map((version) => [version, version]));
  const renderChoice = (title, name, version) =>
    h(
      "label",
      { class: "row version-choice" },
      title,
      renderSelect(title, options, version, (next) => navigate(deriveUrl({ from, to, [name]: next }))),
    );
  return [
    renderHeading(
      "Compare versions",
      "The labels whose accepted pictures moved most come first. Counts are the models' own, before your corrections.",
      to !== model.version && renderActivateButton(to, "primary"),
    ),
    div("row", renderChoice("From", "from", from), renderChoice("To", "to", to)),
    renderFilterChips(),
    renderQuery(useJson("versions/compare", { ...getFilters(), from, to }), renderDifferences),
  ];
}

function renderDifferences({ image_count: imageCount, held_out: heldOut, labels }) {
  const moved = labels.filter((label) => label.gained_count + label.lost_count > 0);
  const shown = moved.slice(0, PAGE_SIZE * getPageCount());
  return [
    heldOut &&
      h(
        "p",
        { class: "callout" },
        `Quality on ${formatCount(heldOut.images, "held-out picture")}: `,
        formatChange(formatPercent, heldOut.from_mean_average_precision, heldOut.to_mean_average_precision),
        heldOut.comparable ? "." : ". These figures are not comparable.",
      ),
    moved.length === 0 &&
      renderNotice("yes", "No difference", `Both accept the same labels on ${formatCount(imageCount, "picture")}.`),
    shown.map(renderDifference),
    shown.length < moved.length && renderMoreButton(shown.length, moved.length),
  ];
}

const formatChange = (format, before, after) => `${format(before)} → ${format(after)}`;

function renderDifference(difference) {
  const { label, kind, from_quality: before, to_quality: after } = difference;
  const quality = formatChange(formatPercent, before?.average_precision, after?.average_precision);
  return h(
    "section",
    { key: `${kind}:${label}`, class: "card stack", "aria-label": `${label} (${kind})` },
    div(
      "row",
      h("h2", {}, label, h("span", { class: "muted kind" }, ` ${kind}`)),
      h(
        "p",
        { class: "muted" },
        `${formatChange(formatNumber, difference.from_count, difference.to_count)} pictures`,
        (before || after) && `, quality ${quality}`,
      ),
    ),
    renderTileGroup("Gained on", difference.gained_count, difference.gained_ids),
    renderTileGroup("Lost on", difference.lost_count, difference.lost_ids),
  );
}
