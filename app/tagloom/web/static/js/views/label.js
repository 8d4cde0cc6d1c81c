// One label's predictions by score. The user ticks the right ones. The view stores which pictures it has shown, so a
// training never swaps in others; one leaves the list when it is deleted, or when the label is decided on it.

import {
  renderActionButton,
  renderButton,
  renderHeading,
  renderNotice,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { renderLabelSettings } from "../components/label-settings.js";
import { PAGE_SIZE, getFilters, renderFilterChips } from "../components/search.js";
import { Selection, renderGrid } from "../components/selection.js";
import { div, h } from "../core/dom.js";
import { judgeLabel } from "../core/edits.js";
import { getVerdict, useImage, useLabel } from "../core/references.js";
import { buildUrl, getRoute, getViewState, updateViewState } from "../core/router.js";
import { formatNumber, formatPercent } from "../core/text.js";

const MIN_SCORE = 0.1;

export function renderLabel(model) {
  const { name = "", kind, source } = Object.fromEntries(getRoute().parameters);
  const query = name.trim() ? useLabel({ label: name, kind }) : { data: null };
  const description =
    source === "write"
      ? "The pictures that would get this label from a write, best first."
      : "The model's predictions, best first. Those that it accepts start ticked.";
  const link = h("a", { class: "button", href: buildUrl("library", { with_tag: name }) }, "Pictures with this label");
  const title = [query.data?.name ?? name, query.data && h("span", { class: "muted kind" }, ` ${query.data.kind}`)];
  return [
    renderHeading(title, description, query.data && link),
    renderFilterChips(),
    renderQuery(query, (summary) =>
      summary
        ? [renderLabelSettings(summary), renderPredictions({ label: summary.name, kind: summary.kind }, model)]
        : renderNotice("tag", "No such label", "It was renamed, merged or deleted."),
    ),
  ];
}

/** The best `count` undecided predictions as of now. The data is a list of `{ id, score, confident }`. */
function useCandidates({ label, kind }, count) {
  const { source, min_precision } = Object.fromEntries(getRoute().parameters);
  if (source === "write") {
    const query = useJson("write/preview", { ...getFilters(), label, kind, min_precision });
    const [{ ids = [], scores = [] } = {}] = query.data?.labels ?? [];
    const candidates = ids.slice(0, count).map((id, index) => ({ id, score: scores[index], confident: true }));
    return { ...query, data: query.data && candidates };
  }
  const search = { tag: label, kind, undecided: true, min_score: MIN_SCORE, top_k: count };
  const query = useJson("similar", { ...getFilters(), ...search });
  return { ...query, data: query.data?.results.map(({ id, score, confident }) => ({ id, score, confident })) };
}

function renderPredictions(reference, model) {
  const { pinned = [], version } = getViewState();
  const isForWrite = getRoute().parameters.get("source") === "write";
  const withVerdict = (item) => {
    const image = useImage(item.id).data;
    return image === null ? [] : [{ ...item, verdict: image && getVerdict(image, reference) }];
  };
  // A write also adds the labels that people gave, if the photo's files lack them.
  const shown = pinned.flatMap(withVerdict).filter(({ verdict }) => (isForWrite ? verdict !== "rejected" : !verdict));
  const shownIds = new Set(shown.map(({ id }) => id));
  const ticked = new Selection((id) => shownIds.has(id));
  const candidateQuery = useCandidates(reference, pinned.length + PAGE_SIZE);
  const pinnedIds = new Set(pinned.map(({ id }) => id));
  const additions = candidateQuery.data?.filter(({ id }) => !pinnedIds.has(id)).slice(0, PAGE_SIZE) ?? [];
  const pinAdditions = () => {
    updateViewState({ pinned: [...shown, ...additions], version: shown.length > 0 ? version : model.version });
    ticked.replace([...ticked.ids, ...additions.filter(({ confident }) => confident).map(({ id }) => id)]);
  };
  const moreButton =
    additions.length > 0 &&
    renderButton({ class: "centred", disabled: candidateQuery.isLoading }, pinAdditions, "Show more");

  if (shown.length === 0) {
    return renderQuery(candidateQuery.isLoading ? { isLoading: true } : candidateQuery, () => {
      if (additions.length === 0)
        return renderNotice("yes", "No predictions to check", "Retrain to learn from your answers.");
      // Only the first list appears unasked. A later one would be under the button that was just pressed.
      if (pinned.length > 0) return renderNotice("yes", "These are checked", "There are more predictions.", moreButton);
      pinAdditions();
      return null;
    });
  }
  const reloadButton = renderButton({}, () => updateViewState({ pinned: [], selectedIds: [] }), "Load its list");
  return [
    version !== model.version &&
      div("callout row", h("p", { class: "grow" }, "Another version is answering now."), reloadButton),
    renderGrid(shown, ticked, {
      isAlwaysSelecting: true,
      getBadge: ({ score, verdict }) => (verdict ? "Labelled" : formatPercent(score)),
      onselectall: () => ticked.replace(shownIds),
    }),
    moreButton,
    renderToolbar(reference, shownIds, ticked),
  ];
}

function renderToolbar(reference, shownIds, ticked) {
  const accept = [...ticked.ids];
  const reject = [...shownIds.difference(ticked.ids)];
  const renderSave = (className, decisions, text) =>
    renderActionButton("check predictions", { class: className }, () => judgeLabel(reference, decisions), text);
  const [acceptCount, rejectCount] = [accept.length, reject.length].map(formatNumber);
  return h(
    "div",
    { key: "toolbar", class: "toolbar", role: "group", "aria-label": "Decision" },
    div(
      "row grow input-group",
      h("p", { class: "grow nowrap", role: "status" }, `${acceptCount} of ${formatNumber(shownIds.size)} ticked`),
      accept.length > 0
        ? renderButton({}, () => ticked.replace([]), "Untick all")
        : renderButton({}, () => ticked.replace(shownIds), "Tick all"),
    ),
    div(
      "row actions",
      reject.length > 0 &&
        renderSave(
          false,
          { accept, reject },
          accept.length > 0 ? `Accept ${acceptCount}, reject ${rejectCount}` : `Reject ${rejectCount}`,
        ),
      accept.length > 0 && renderSave("primary", { accept }, `Accept ${acceptCount}`),
    ),
  );
}
