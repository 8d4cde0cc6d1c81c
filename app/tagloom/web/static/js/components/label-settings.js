// One label's vocabulary fields and threshold, and the precision that each threshold gives.

import { div, h } from "../core/dom.js";
import { updateLabel } from "../core/edits.js";
import { openDialog } from "../core/overlays.js";
import { getViewState, updateViewState } from "../core/router.js";
import { formatPercent } from "../core/text.js";
import { renderActionButton, renderButton, renderQuery, renderTable, useJson } from "./controls.js";

const parseText = (text) => text.trim() || null;

/** Each field's `format(summary)` gives the text of its input, and `parse(text)` its value in the request. */
const FIELDS = {
  synonyms: {
    title: "Synonyms, one on each line",
    tag: "textarea",
    format: ({ synonyms }) => synonyms.join("\n"),
    parse: (text) => text.split("\n").map(parseText).filter(Boolean),
  },
  description: { title: "Description", tag: "textarea" },
  group: { title: "Group, of which at most one label is accepted" },
  id: { title: "Id in your vocabulary" },
  threshold: {
    title: "Threshold, from 0 to 1",
    properties: { type: "number", min: 0, max: 1, step: "any", placeholder: "Automatic" },
    format: (summary) => (summary.has_manual_threshold ? String(summary.threshold) : ""),
    parse: (text) => (text ? Number(text) : null),
  },
};

/** Sends only the fields that were edited, so a concurrent change to another one is kept. */
async function promptForFields(summary) {
  const texts = {};
  const inputs = Object.entries(FIELDS).map(([name, { title, tag = "input", properties, format }]) => {
    const onmount = (input) => {
      input.value = format?.(summary) ?? summary[name] ?? "";
      texts[name] = input.value;
    };
    return h("label", { class: "stack tight" }, title, h(tag, { name, onmount, ...properties }));
  });
  const form = await openDialog(`Edit ${summary.name}`, inputs, "Save");
  const changes = [...(form ?? [])]
    .filter(([name, text]) => text !== texts[name])
    .map(([name, text]) => [name, (FIELDS[name].parse ?? parseText)(text)]);
  if (changes.length > 0) await updateLabel(summary, Object.fromEntries(changes));
}

function renderThresholds(summary) {
  const renderRow = ({ min_precision: target, threshold, precision, recall }) => [
    formatPercent(target),
    formatPercent(threshold),
    formatPercent(precision),
    formatPercent(recall),
    renderActionButton(
      "threshold",
      { "aria-label": `Use the threshold for ${formatPercent(target)}` },
      () => updateLabel(summary, { threshold }),
      "Use",
    ),
  ];
  return renderQuery(useJson("precision", { label: summary.name, kind: summary.kind }), ({ curves }) => {
    const points = curves.flatMap((curve) => curve.points).filter(({ threshold }) => threshold !== null);
    const distinctPoints = [...new Map(points.map((point) => [point.threshold, point])).values()];
    return points.length > 0
      ? renderTable("Thresholds", ["Target", "Threshold", "Precision", "Recall", ""], distinctPoints.map(renderRow))
      : h("p", { class: "muted" }, "No held-out picture measures this label yet.");
  });
}

export function renderLabelSettings(summary) {
  const { isSettingsOpen } = getViewState();
  const threshold = `${formatPercent(summary.threshold)}${summary.has_manual_threshold ? ", set by hand" : ""}`;
  const facts = Object.entries({
    Path: summary.path.length > 1 && summary.path.join(" › "),
    Synonyms: summary.synonyms.join(", "),
    Description: summary.description,
    Group: summary.group,
    Id: summary.id,
  }).filter(([, text]) => text);
  return h(
    "details",
    {
      class: "card",
      open: Boolean(isSettingsOpen),
      ontoggle: ({ target }) => updateViewState({ isSettingsOpen: target.open }),
    },
    h("summary", {}, `Threshold and fields: accepted from ${threshold}`),
    isSettingsOpen &&
      div(
        "stack",
        facts.length > 0 &&
          h(
            "dl",
            {},
            facts.map(([name, text]) => [h("dt", {}, name), h("dd", {}, text)]),
          ),
        div(
          "row",
          renderButton({}, () => promptForFields(summary), "Edit fields"),
        ),
        renderThresholds(summary),
      ),
  );
}
