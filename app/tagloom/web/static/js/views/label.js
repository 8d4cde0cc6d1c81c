// One label's predictions by score. The user unticks the wrong ones and accepts the rest.

import {
  renderButton,
  renderHeading,
  renderNotice,
  renderPager,
  renderQuery,
  useJson,
} from "../components/controls.js";
import { PAGE_SIZE, getFilters, renderFilterChips, usePages } from "../components/search.js";
import { Selection, renderGrid } from "../components/selection.js";
import { div, h } from "../core/dom.js";
import { sendFeedback } from "../core/edits.js";
import { buildUrl, getRoute } from "../core/router.js";
import { formatCount, formatNumber, formatPercent } from "../core/text.js";

const MIN_SCORE = 0.1;

export function renderLabel() {
  const { name = "", kind: requestedKind, min_score = MIN_SCORE } = Object.fromEntries(getRoute().parameters);
  const filters = getFilters();
  const query = usePages("similar", {
    ...filters,
    without_tag: [...filters.without_tag, name],
    tag: name,
    min_score,
    top_k: PAGE_SIZE,
  });
  const cards = useJson("labels", { untrained: true }).data?.labels.filter((card) => card.name === name);
  const kind =
    requestedKind ?? (cards && (cards.toSorted((a, b) => b.library_count - a.library_count)[0]?.kind ?? "tag"));
  const unticked = new Selection();

  const renderPredictions = (page) => {
    if (page.results.length === 0)
      return renderNotice("yes", "No predictions to check", "Retrain to learn from your answers.");
    const { accept = [], reject = [] } = Object.groupBy(
      page.results.map(({ id }) => id),
      (id) => (unticked.ids.has(id) ? "reject" : "accept"),
    );
    const save = async () => {
      const bodies = Object.entries({ accept, reject }).filter(([, ids]) => ids.length > 0);
      if (await sendFeedback(...bodies.map(([action, ids]) => ({ ids, kind, [action]: [name] })))) {
        unticked.replace([]);
        scrollTo(0, 0);
      }
    };
    const text = `Accept ${formatNumber(accept.length)}${reject.length ? `, reject ${formatNumber(reject.length)}` : ""}`;
    return [
      renderGrid(page.results, unticked, {
        isAlwaysSelecting: true,
        isInverted: true,
        getBadge: ({ score }) => formatPercent(score),
      }),
      renderPager(page),
      div(
        "toolbar",
        h(
          "p",
          { class: "grow" },
          `${formatCount(page.results.length, "prediction")} shown`,
        ),
        renderButton({ class: "primary", disabled: !kind || query.isLoading }, save, text),
      ),
    ];
  };
  const link = h("a", { class: "button", href: buildUrl("library", { with_tag: name }) }, "Pictures with this label");
  return [
    renderHeading(
      name,
      "The model's predictions, best first. Untick the wrong ones; Shift-click unticks a range.",
      link,
    ),
    renderFilterChips(),
    renderQuery(query, renderPredictions),
  ];
}
