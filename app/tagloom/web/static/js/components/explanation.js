// Why the model gives a label: where in the picture it is, and which library images support it.

import { div, h } from "../core/dom.js";
import { getViewState, updateViewState } from "../core/router.js";
import { formatPercent } from "../core/text.js";
import { renderIdTiles } from "./images.js";

const MIN_UNUSUAL_NOVELTY = 0.98;

/**
 * The explanation of the label of `annotation` that was last pointed at, focused or tapped. The choice outlasts the
 * pointer, so that it can move on to the examples. `stateKey` identifies the picture.
 */
export class Explanation {
  constructor(annotation, stateKey) {
    this.annotation = annotation;
    this.stateKey = stateKey;
    const { label, kind } = getViewState(stateKey).explained ?? {};
    this.scoredLabel = this.findScoredLabel({ label, kind });
  }

  findScoredLabel({ label, kind }) {
    return this.annotation?.[`${kind}s`]?.find((candidate) => candidate.label === label);
  }

  /** The properties that make an element choose the label `{ label, kind }`. */
  getProperties(reference) {
    const explain = () => updateViewState({ explained: reference }, this.stateKey);
    const isExplained = Boolean(this.scoredLabel) && this.findScoredLabel(reference) === this.scoredLabel;
    return { onpointerenter: explain, onfocusin: explain, "data-explained": isExplained };
  }

  /** An overlay for the picture's frame. */
  renderRegion() {
    if (!this.scoredLabel?.region) return null;
    const { x, y, width, height } = this.scoredLabel.region;
    const description = `The region of ${this.scoredLabel.label}`;
    return h(
      "svg",
      { class: "region", viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": description },
      h("path", { d: `M0 0H1V1H0ZM${x} ${y}h${width}v${height}h${-width}Z` }),
      h("rect", { x, y, width, height }),
    );
  }

  renderDetails() {
    const { label, region, examples } = this.scoredLabel ?? {};
    const novelty = this.annotation?.novelty;
    const sentences = label
      ? [
          h("strong", {}, label),
          region ? ": in the marked region" : ": no single region",
          examples.length > 0 ? ". Supported by:" : ".",
        ]
      : "Point at a label, or tap its bar, to see its evidence.";
    return h(
      "section",
      { class: "explanation small", "aria-label": "Explanation" },
      div(
        "stack tight",
        h("p", {}, sentences),
        novelty != null &&
          h(
            "p",
            { class: "muted", title: "The share of the library's pictures that have a closer neighbour than this one" },
            `Novelty ${formatPercent(novelty)}`,
            novelty >= MIN_UNUSUAL_NOVELTY && ": unlike the library",
          ),
      ),
      renderIdTiles(examples ?? [], "miniature"),
    );
  }
}
