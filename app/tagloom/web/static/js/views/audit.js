// Labels that are probably wrong or missing. An answered finding keeps its position, so nothing moves under the pointer.

import {
  renderActionButton,
  renderButton,
  renderHeading,
  renderNotice,
  renderPager,
  renderParameterSelect,
  renderQuery,
} from "../components/controls.js";
import { renderId, renderTile } from "../components/images.js";
import { PAGE_SIZE, getFilters, renderFilterChips, usePages } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { answerQuestion, isActionRunning, undoEdit } from "../core/edits.js";
import { getQuestionKey, getVerdict, useImage, useIsUndoable } from "../core/references.js";
import { getRoute, getViewKey, getViewState, updateViewState } from "../core/router.js";
import { formatCount, formatPercent } from "../core/text.js";

const MIN_SCORE = 0.2;
const OVERVIEW_FINDINGS_PER_LABEL = 4;
const FINDING_FILTERS = { "": "All findings", wrong: "Probably wrong", missing: "Probably missing" };

/** The stored answer to a finding, "accepted" or "rejected", or else null. */
function useAnswer(item) {
  const image = useImage(item.id).data;
  const verdict = image && getVerdict(image, item);
  return verdict === "accepted" || verdict === "rejected" ? verdict : null;
}

export function renderAudit() {
  const { finding, label } = Object.fromEntries(getRoute().parameters);
  const perLabel = !label && OVERVIEW_FINDINGS_PER_LABEL;
  const query = usePages("audit", {
    ...getFilters(),
    finding,
    label,
    per_label: perLabel,
    min_score: MIN_SCORE,
    top_k: PAGE_SIZE,
  });
  const labelOptions = new Map([["", "All labels"], ...(label ? [[label, label]] : [])]);
  let findingCount = 0;
  for (const counts of query.data?.labels ?? []) {
    labelOptions.set(counts.label, `${counts.label} (${counts.wrong + counts.missing})`);
    if (!label || label === counts.label) findingCount += counts.wrong + counts.missing;
  }
  const viewKey = getViewKey();
  // The findings that were pressed here, as `{ item, index, editId }` by key.
  const { pinned = {} } = getViewState(viewKey);

  const renderFindings = (page) => {
    const listedKeys = new Set(page.results.map(getQuestionKey));
    // An undone finding has no answer before the list has it again, so it stays while its action runs.
    const isShown = ({ item }, key) => useAnswer(item) || listedKeys.has(key) || isActionRunning(key);
    const pins = Object.entries(pinned).flatMap(([key, pin]) => (isShown(pin, key) ? [pin] : []));
    const findings = page.results.filter((item) => !pinned[getQuestionKey(item)]);
    for (const { item, index } of pins.sort((a, b) => a.index - b.index)) findings.splice(index, 0, item);
    if (findings.length === 0)
      return renderNotice("yes", "Nothing looks wrong", "The audit checks the pictures that people have labelled.");
    const isCapped = page.total < findingCount;
    const hasAnswers = pins.some(({ item }) => useAnswer(item));
    return [
      div(
        "row summary-row",
        h(
          "p",
          { class: "muted grow", role: "status" },
          formatCount(findingCount, "finding"),
          isCapped && `; at most ${perLabel} of each label shown`,
        ),
        hasAnswers && renderButton({}, () => updateViewState({ pinned: {} }), "Hide answered"),
      ),
      h(
        "ul",
        { class: "findings" },
        findings.map((item, index) => renderFinding(item, index, viewKey)),
      ),
      renderPager(page),
    ];
  };
  return [
    renderHeading(
      "Audit",
      "Where people's labels and the model disagree, most certain first.",
      renderParameterSelect("Label", "label", labelOptions),
      renderParameterSelect("Show", "finding", FINDING_FILTERS),
    ),
    renderFilterChips(),
    renderQuery(query, renderFindings),
  ];
}

function renderFinding(item, index, viewKey) {
  const key = getQuestionKey(item);
  const pin = getViewState(viewKey).pinned?.[key];
  const answer = pin && useAnswer(item);
  const isWrong = item.finding === "wrong";
  const setPin = (editId) =>
    updateViewState({ pinned: { ...getViewState(viewKey).pinned, [key]: { item, index, editId } } }, viewKey);
  const save = async (applies) => {
    setPin();
    setPin((await answerQuestion(item, applies))?.id);
  };
  const renderChoice = (applies, className, text) =>
    renderActionButton(key, { class: className }, () => save(applies), text);
  const controls = answer
    ? [
        h("span", { class: "muted answer" }, answer === "rejected" ? "Rejected" : isWrong ? "Kept" : "Added"),
        useIsUndoable(pin.editId) && renderActionButton(key, {}, () => undoEdit(pin.editId), "Undo"),
      ]
    : isWrong
      ? [renderChoice(false, "danger", "Reject"), renderChoice(true, false, "Keep")]
      : [renderChoice(true, "primary", "Add"), renderChoice(false, false, "Reject")];
  return h(
    "li",
    { key, class: answer ? "card answered" : "card" },
    renderTile(item, { hasCaption: false }),
    div(
      "stack tight",
      h("h2", {}, h("strong", {}, item.label), isWrong ? " looks wrong" : " may be missing"),
      h(
        "p",
        { class: "small row input-group" },
        h("span", { class: "muted nowrap" }, `${formatPercent(item.score)} sure`),
        renderId(item.id),
      ),
      div("row", controls),
    ),
  );
}
