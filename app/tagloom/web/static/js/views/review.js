// The review queue, one question at a time. The queue and the position in it are view state, so they survive a reload.

import { renderButton, renderHeading, renderIcon, renderNotice, renderQuery, useJson } from "../components/controls.js";
import { renderId, renderThumbnail } from "../components/images.js";
import { getFilters, renderFilterChips } from "../components/search.js";
import { div, h } from "../core/dom.js";
import { answerQuestion } from "../core/edits.js";
import { buildUrl, getViewKey, getViewState, updateViewState } from "../core/router.js";
import { startTraining } from "../core/status.js";
import { formatCount, formatPercent } from "../core/text.js";

const BATCH_SIZE = 20;
const MAX_PAGE_SIZE = 1000;
const KEY_ACTIONS = { y: "yes", arrowright: "yes", n: "no", arrowleft: "no", s: "skip", b: "back", backspace: "back" };
let isSaving = false;

const getQuestionKey = ({ id, kind, label }) => JSON.stringify([id, kind, label]);

/** Ignored while an answer is being saved, so that a repeated key cannot answer a question that was never shown. */
async function applyAction(action) {
  const viewKey = getViewKey();
  const { questions = [], index = 0 } = getViewState(viewKey);
  const question = questions[index];
  if (isSaving || (action === "back" ? index === 0 : !question)) return;
  if (action === "yes" || action === "no") {
    isSaving = true;
    const edits = await answerQuestion(question, action === "yes");
    isSaving = false;
    if (!edits) return;
    question.answer = action;
  }
  updateViewState({ index: index + (action === "back" ? -1 : 1) }, viewKey);
}

export function handleReviewKey(event) {
  const action = KEY_ACTIONS[event.key.toLowerCase()];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (!action || hasModifier || event.repeat || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  applyAction(action);
}

export function renderReview() {
  const state = getViewState();
  const { questions = [], index = 0 } = state;
  const answerCount = questions.filter(({ answer }) => answer).length;
  const renderNextBatch = () => {
    const query = useJson("review", {
      ...getFilters(),
      top_k: Math.min(BATCH_SIZE + questions.length - answerCount, MAX_PAGE_SIZE),
    });
    return renderQuery(query.isLoading ? { isLoading: true } : query, ({ results }) => {
      const seenKeys = new Set(questions.map(getQuestionKey));
      const unseen = results.filter((question) => !seenKeys.has(getQuestionKey(question)));
      if (unseen.length === 0) return renderEmptyState(answerCount);
      updateViewState({ questions: [...questions, ...unseen] });
      return null;
    });
  };
  return [
    renderHeading("Review", "The questions whose answers teach the model most come first."),
    renderFilterChips(),
    h(
      "div",
      { class: "stack", "aria-live": "polite" },
      questions[index] ? renderQuestion(questions[index], index) : renderNextBatch(),
    ),
    h(
      "p",
      { class: "muted small centred" },
      answerCount > 0 && `${formatCount(answerCount, "answer")} saved. Retrain to learn from them.`,
    ),
  ];
}

function renderQuestion({ id, label, kind, score, answer }, index) {
  const renderAction = (action, properties, ...children) =>
    renderButton(
      { "aria-keyshortcuts": action[0], ...properties },
      () => applyAction(action),
      children,
      h("kbd", { "aria-hidden": "true" }, action[0].toUpperCase()),
    );
  return div(
    "card stack question",
    renderThumbnail(id, id, "contain"),
    div(
      "",
      h("h2", {}, "Does ", h("strong", {}, label), " apply?"),
      h(
        "p",
        { class: "muted small" },
        answer ? `You answered ${answer}.` : `The model gives this ${kind} ${formatPercent(score)}.`,
      ),
      h("p", { class: "small" }, renderId(id)),
    ),
    div(
      "row",
      renderAction("no", {}, renderIcon("no"), "No"),
      renderAction("yes", { class: "primary" }, renderIcon("yes"), "Yes"),
    ),
    div("row", renderAction("back", { disabled: index === 0 }, "Back"), renderAction("skip", {}, "Skip")),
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
