// The review queue, one question at a time. The view stores which questions it has queued and which were skipped.
// Whether one is answered, and whether its image and label still exist, comes from the service.

import {
  renderActionButton,
  renderButton,
  renderHeading,
  renderIcon,
  renderNotice,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { renderId, renderThumbnail } from "../components/images.js";
import { getFilters, renderFilterChips } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { answerQuestion } from "../core/edits.js";
import { getQuestionKey, getVerdict, useImage, useLabel } from "../core/references.js";
import { buildUrl, getViewKey, getViewState, updateViewState } from "../core/router.js";
import { startTraining } from "../core/status.js";
import { foldText, formatCount, formatPercent } from "../core/text.js";

const BATCH_SIZE = 20;
const MAX_PAGE_SIZE = 1000;
const KEY_SHORTCUTS = { y: "y", arrowright: "y", n: "n", arrowleft: "n", s: "s", b: "b", backspace: "b" };
const VERDICT_TEXTS = {
  accepted: "You answered yes.",
  rejected: "You answered no.",
  given: "The picture has this label.",
};

/** A key presses the button on screen, so it can only answer the question that is shown. */
export function handleReviewKey(event) {
  const shortcut = KEY_SHORTCUTS[event.key.toLowerCase()];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (!shortcut || hasModifier || event.repeat || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  document.querySelector(`.question [aria-keyshortcuts=${shortcut}]`)?.click();
}

/** Whether the question's label still has its name. It is assumed to while that is loading. */
function useHasName(question) {
  const summary = useLabel(question).data;
  return summary === undefined || (summary !== null && foldText(summary.name) === foldText(question.label));
}

export function renderReview(model) {
  const { questions = [], revisitedIndex = Infinity } = getViewState();
  const entries = questions.map((question, index) => {
    const query = useImage(question.id);
    return { question, index, query, verdict: query.data && getVerdict(query.data, question) };
  });
  const exists = ({ question, query }) => query.data !== null && useHasName(question);
  const isOpen = ({ question, verdict }) => !verdict && !question.isSkipped;
  const current = entries.find((entry) => (entry.index >= revisitedIndex || isOpen(entry)) && exists(entry));
  const previous = entries.slice(0, current?.index).findLast(exists);
  const answerCount = entries.filter(({ verdict }) => verdict === "accepted" || verdict === "rejected").length;
  const renderCurrent = () =>
    renderQuery(current.query, () =>
      renderQuery(useLabel(current.question), () => renderQuestion(current, previous, model)),
    );
  return [
    renderHeading("Review", "The questions whose answers teach the model most come first."),
    renderFilterChips(),
    h(
      "div",
      { class: "stack", "aria-live": "polite" },
      current ? renderCurrent() : renderNextBatch(questions, answerCount, model),
    ),
    h(
      "p",
      { class: "muted small centred answer-count" },
      answerCount > 0 && `${formatCount(answerCount, "answer")} saved. Retrain to learn from them.`,
    ),
  ];
}

/** Append the questions that the view has not queued yet. */
function renderNextBatch(questions, answerCount, model) {
  const pageSize = Math.min(BATCH_SIZE + questions.length - answerCount, MAX_PAGE_SIZE);
  const query = useJson("review", { ...getFilters(), top_k: pageSize });
  return renderQuery(query.isLoading ? { isLoading: true } : query, ({ results }) => {
    const queuedKeys = new Set(questions.map(getQuestionKey));
    const additions = results
      .filter((question) => !queuedKeys.has(getQuestionKey(question)))
      .map((question) => ({ ...question, version: model.version }));
    if (additions.length === 0) return renderEmptyState(answerCount);
    updateViewState({ questions: [...questions, ...additions], revisitedIndex: undefined });
    return null;
  });
}

function renderQuestion({ question, index, verdict }, previous, model) {
  const { id, label, kind, score, version } = question;
  const viewKey = getViewKey();
  const { questions, revisitedIndex } = getViewState(viewKey);
  const isScoreCurrent = version === model.version;
  const isRevisiting = index >= revisitedIndex && Boolean(verdict || question.isSkipped);
  // The questions after the last one shown are dropped if an earlier version chose them.
  const isKept = (other, otherIndex) => otherIndex <= index || other.version === model.version;
  const advance = () =>
    updateViewState(
      isRevisiting ? { revisitedIndex: index + 1 } : { revisitedIndex: undefined, questions: questions.filter(isKept) },
      viewKey,
    );
  const answer = async (applies) => (await answerQuestion(question, applies)) && advance();
  const skip = () => {
    advance();
    question.isSkipped = !verdict;
  };
  const goBack = () => updateViewState({ revisitedIndex: previous.index }, viewKey);
  // The actions share a key, so that a repeated press cannot answer a question that was never shown.
  const renderAction = (shortcut, action, properties, ...children) =>
    renderActionButton(
      "review",
      { "aria-keyshortcuts": shortcut, ...properties },
      action,
      children,
      h("kbd", { "aria-hidden": "true" }, shortcut.toUpperCase()),
    );
  const estimate = isScoreCurrent ? `The model gives this ${kind} ${formatPercent(score)}.` : `It is a ${kind}.`;
  return div(
    "card stack question",
    renderThumbnail(id, id, "contain"),
    div(
      "",
      h("h2", {}, "Does ", h("strong", {}, label), " apply?"),
      h("p", { class: "muted small verdict" }, VERDICT_TEXTS[verdict] ?? estimate),
      h("p", { class: "small" }, renderId(id)),
    ),
    div(
      "row",
      renderAction("n", () => answer(false), {}, renderIcon("no"), "No"),
      renderAction("y", () => answer(true), { class: "primary" }, renderIcon("yes"), "Yes"),
    ),
    div("row", renderAction("b", goBack, { disabled: !previous }, "Back"), renderAction("s", skip, {}, "Skip")),
  );
}

function renderEmptyState(answerCount) {
  if (answerCount > 0) {
    const retrain = renderButton({ class: "primary" }, () => startTraining(), "Retrain now");
    return renderNotice(
      "yes",
      "That was the last question",
      "Retrain to learn from your answers and get new ones.",
      retrain,
    );
  }
  const link = h("a", { class: "button", href: buildUrl("library") }, "Open the library");
  return renderNotice(
    "question",
    "No questions just now",
    "Questions appear when the model is unsure of a picture.",
    link,
  );
}
