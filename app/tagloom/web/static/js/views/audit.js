// Labels that are probably wrong or missing. An answered finding keeps its position, so nothing moves under the pointer.

import {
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
import { answerQuestion, undoEdits } from "../core/edits.js";
import { getRoute, getViewKey, getViewState, updateViewState } from "../core/router.js";
import { formatCount, formatPercent } from "../core/text.js";

const MIN_SCORE = 0.2;
const OVERVIEW_FINDINGS_PER_LABEL = 4;
const FINDING_FILTERS = { "": "All findings", wrong: "Probably wrong", missing: "Probably missing" };

const getFindingKey = ({ id, kind, label }) => JSON.stringify([id, kind, label]);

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
  const { answers = {} } = getViewState(viewKey);

  const renderFindings = (page) => {
    const findings = page.results.filter((item) => !answers[getFindingKey(item)]);
    for (const { item, index } of Object.values(answers).sort((a, b) => a.index - b.index))
      findings.splice(index, 0, item);
    if (findings.length === 0)
      return renderNotice("yes", "Nothing looks wrong", "The audit checks the pictures that people have labelled.");
    const isCapped = page.total < findingCount;
    const answerCount = Object.keys(answers).length;
    return [
      div(
        "row summary-row",
        h(
          "p",
          { class: "muted grow", role: "status" },
          formatCount(findingCount, "finding"),
          isCapped && `; at most ${perLabel} of each label shown`,
        ),
        answerCount > 0 && renderButton({}, () => updateViewState({ answers: {} }), "Hide answered"),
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
  const key = getFindingKey(item);
  const answer = getViewState(viewKey).answers?.[key];
  const isWrong = item.finding === "wrong";
  const setAnswer = (value) => {
    const answers = { ...getViewState(viewKey).answers, [key]: value };
    if (!value) delete answers[key];
    updateViewState({ answers }, viewKey);
  };
  const save = async (applies) => {
    setAnswer({ item, index, applies });
    const edits = await answerQuestion(item, applies);
    setAnswer(edits && { item, index, applies, edits });
  };
  const undo = async () => (await undoEdits(answer.edits)) && setAnswer(null);
  const controls = answer
    ? [
        h("span", { class: "muted" }, answer.applies ? (isWrong ? "Kept" : "Added") : "Rejected"),
        renderButton({ disabled: !answer.edits }, undo, "Undo"),
      ]
    : [
        renderButton({ class: isWrong ? "danger" : "primary" }, () => save(!isWrong), isWrong ? "Reject" : "Add"),
        renderButton({}, () => save(isWrong), isWrong ? "Keep" : "Reject"),
      ];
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
