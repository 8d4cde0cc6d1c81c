// The image that the URL's `image` parameter names: its labels, the model's suggestions and similar images.

import { joinPath } from "../core/api.js";
import { div, h } from "../core/dom.js";
import { answerQuestion, deleteImage, sendFeedback } from "../core/edits.js";
import { getVerdict } from "../core/references.js";
import { buildUrl, closeImage, getRoute, getViewState, updateViewState } from "../core/router.js";
import { formatImageSize, formatTime } from "../core/text.js";
import {
  NON_BLANK,
  renderButton,
  renderForm,
  renderIcon,
  renderIconButton,
  renderKindSelect,
  renderQuery,
  renderTextInput,
  useJson,
} from "./controls.js";
import { Explanation } from "./explanation.js";
import { renderId, renderLabelLink, renderScores, renderThumbnail, renderTiles, selectBestLabels } from "./images.js";

const SUGGESTION_COUNTS = { concepts: 3, tags: 6 };

export function renderImageDialog() {
  const id = getRoute().parameters.get("image");
  if (id === null) return null;
  const imageQuery = useJson(joinPath("images", id));
  const annotationQuery = useJson(joinPath("annotations", id), { top_k: 40, min_score: 0.01, explain: true });
  const explanation = new Explanation(annotationQuery.data, `image:${id}`);
  const similarImages = useJson("similar", { id, top_k: 6 }).data?.results ?? [];
  const image = imageQuery.data;
  const facts = image && [formatImageSize(image), image.taken_at && formatTime(image.taken_at)].filter(Boolean);
  const opener = document.activeElement;
  const properties = {
    class: "detail",
    "aria-label": `Picture ${id}`,
    onmount: (dialog) => {
      dialog.showModal();
      // The render removes the dialog without closing it, so the browser does not restore the focus.
      new MutationObserver((_, observer) => {
        if (dialog.isConnected) return;
        observer.disconnect();
        opener.focus({ preventScroll: true });
      }).observe(dialog.parentNode, { childList: true });
    },
    onclose: closeImage,
    onclick: ({ target, currentTarget }) => target === currentTarget && closeImage(),
  };
  const content = div(
    "stack",
    div(
      "row input-group title-bar",
      h("h2", { class: "grow clipped" }, renderId(id)),
      renderIconButton("no", "Close", closeImage),
    ),
    div(
      "columns inspection",
      div(
        "stack subject",
        renderThumbnail(id, id, "contain", explanation.renderRegion()),
        explanation.renderDetails(),
        h("p", { class: "muted small" }, facts?.join(" · ")),
        div(
          "row",
          h("a", { class: "button", href: buildUrl("library", { like: id }) }, renderIcon("search"), "Find similar"),
          renderButton(
            { class: "danger" },
            async () => (await deleteImage(id)) && closeImage(),
            renderIcon("bin"),
            "Delete",
          ),
        ),
      ),
      div(
        "stack",
        renderLabelForm(id),
        renderQuery(imageQuery, () => [
          renderUserLabels(image, explanation),
          renderQuery(annotationQuery, (annotation) => renderSuggestions(image, annotation, explanation)),
        ]),
      ),
    ),
    similarImages.length > 0 && [h("h3", {}, "Similar pictures"), renderTiles(similarImages, "compact")],
  );
  return h("dialog", properties, content);
}

function renderLabelForm(id) {
  const stateKey = `image:${id}`;
  const { label = "", kind } = getViewState(stateKey);
  const submit = async () => {
    updateViewState({ label: "" }, stateKey); // Before the request, so that the next label is typed into an empty field.
    const edit = await sendFeedback({ id, kind, accept: [label.trim()] });
    if (!edit && !getViewState(stateKey).label) updateViewState({ label }, stateKey);
  };
  return renderForm(
    { class: "row input-group" },
    submit,
    renderTextInput("New label", "label", { stateKey, placeholder: "Add a label", list: "label-names", ...NON_BLANK }),
    renderKindSelect("kind", stateKey),
    h("button", {}, "Add"),
  );
}

function renderUserLabels({ id, tags, concepts, rejected, rejected_concepts: rejectedConcepts }, explanation) {
  const renderChip = (label, kind, action, description) =>
    h(
      "li",
      { key: `${kind}:${label}`, class: "chip", ...explanation.getProperties({ label, kind }) },
      renderLabelLink(label),
      kind === "concept" && h("span", { class: "muted small kind" }, "concept"),
      renderIconButton("no", `${description} ${label}`, () => sendFeedback({ id, kind, [action]: [label] })),
    );
  const renderChips = (conceptNames, tagNames, ...action) => [
    ...conceptNames.map((label) => renderChip(label, "concept", ...action)),
    ...tagNames.map((label) => renderChip(label, "tag", ...action)),
  ];
  const chips = renderChips(concepts, tags, "remove", "Remove");
  const rejectedChips = renderChips(rejectedConcepts, rejected, "clear", "Stop rejecting");
  return [
    chips.length > 0
      ? h("ul", { class: "row", "aria-label": "Your labels" }, chips)
      : h("p", { class: "muted" }, "No labels yet. Accept a suggestion, or add your own."),
    rejectedChips.length > 0 &&
      div(
        "stack tight",
        h("h3", {}, "Rejected"),
        h("ul", { class: "row rejected", "aria-label": "Rejected labels" }, rejectedChips),
      ),
  ];
}

function renderSuggestions(image, annotation, explanation) {
  const isUndecided = ({ label }) => !["tag", "concept"].some((kind) => getVerdict(image, { label, kind }));
  const selectSuggestions = (list) => selectBestLabels(annotation[list].filter(isUndecided), SUGGESTION_COUNTS[list]);
  const renderControls = ({ label, kind }) =>
    div(
      "row",
      renderIconButton("yes", `Accept ${label}`, () => answerQuestion({ id: image.id, label, kind }, true)),
      renderIconButton("no", `Reject ${label}`, () => answerQuestion({ id: image.id, label, kind }, false)),
    );
  const suggestions = { concepts: selectSuggestions("concepts"), tags: selectSuggestions("tags") };
  return renderScores(suggestions, explanation, renderControls);
}
