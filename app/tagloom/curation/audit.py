"""Ranks people's labels that are probably wrong, and labels that are probably missing."""

from dataclasses import dataclass

import numpy as np

from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import FloatArray, IntArray
from tagloom.curation.schemas import AuditPage, Finding, FindingCounts, FindingType
from tagloom.indexes.paging import PageRequest
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import COLUMN_BITS, LabelState, ScoreTable, select_cells
from tagloom.limits import MAX_PAGE_SIZE

_PRIOR_ERROR_RATE = 0.1
"""The assumed fraction of given labels that are wrong. It does not affect the order of the `wrong` findings."""


@dataclass(frozen=True, slots=True)
class AuditOptions:
    """Which findings to list."""

    min_score: float = 0.0
    finding: FindingType | None = None
    label: str | None = None
    """Only this label and its descendants."""
    per_label: int | None = None
    """At most this many findings for any one label."""


def list_findings(
    indexes: IndexRegistry, options: AuditOptions, page: PageRequest, allowed_rows: IntArray | None = None
) -> AuditPage:
    """Return one `page` of findings among `allowed_rows`, or all rows. Labels that feedback decided are omitted."""
    vocabulary, layers = indexes.get_vocabulary(), indexes.get_scores()
    model_labels = vocabulary.model_labels
    live_columns = np.flatnonzero(vocabulary.card_indexes >= 0)
    given = select_cells(layers, [LabelState.GIVEN], live_columns)
    labels_per_image = len(given) / max(int(np.count_nonzero(np.bincount(given.rows))), 1)
    # A starter label that the library never uses is not missing from any image.
    is_used = np.bincount(given.columns, minlength=len(model_labels)) > 0
    is_used |= np.array([card.origin == "library" for card in model_labels], dtype=bool)
    used_columns = live_columns[is_used[live_columns]]
    thresholds = np.array([model_labels[column].threshold for column in used_columns.tolist()], dtype=np.float32)

    wrong = missing = ScoreTable.concatenate([])
    if options.finding != "missing":
        wrong = _keep_best_of_merged(vocabulary, given.keep_rows(allowed_rows))
    if options.finding != "wrong":
        omitted = select_cells(layers, [LabelState.OMITTED], used_columns, allowed_rows, thresholds)
        missing = _keep_best_of_merged(vocabulary, omitted)
    # Format 1 also counted unused starter labels as possible errors, and its versions keep their answers.
    label_count = len(model_labels) if indexes.model.manifest.format_version == 1 else len(used_columns)
    error_probabilities = _compute_error_probabilities(wrong.scores, labels_per_image, label_count)
    scores = np.concatenate([error_probabilities, missing.scores])
    is_wrong = np.arange(len(scores)) < len(wrong)
    rows = np.concatenate([wrong.rows, missing.rows]).astype(np.int64)
    cards = vocabulary.card_indexes[np.concatenate([wrong.columns, missing.columns])]

    is_listed = scores >= options.min_score
    counts = _count_findings(vocabulary, cards[is_listed & is_wrong], cards[is_listed & ~is_wrong])
    if options.label:
        is_listed &= np.isin(cards, vocabulary.card_indexes[indexes.find_columns(options.label)])
    listed = np.flatnonzero(is_listed)
    if options.per_label is not None:
        listed = listed[np.argsort(2.0 * cards[listed] - scores[listed], kind="stable")]
        ranks = np.arange(len(listed)) - np.searchsorted(cards[listed], cards[listed])
        listed = listed[ranks < min(options.per_label, len(listed))]

    selection, cursor = page.select_page(scores[listed], rows[listed] << COLUMN_BITS | cards[listed])
    ids = indexes.library.get_ids(rows[listed[selection]])
    findings = [
        Finding(
            id=ids[int(rows[index])],
            label=vocabulary.cards[cards[index]].name,
            kind=vocabulary.cards[cards[index]].kind,
            finding="wrong" if is_wrong[index] else "missing",
            score=scores[index],
        )
        for index in listed[selection].tolist()
        if rows[index] in ids
    ]
    return AuditPage(results=findings, next=cursor, total=len(listed), labels=counts)


def _keep_best_of_merged(vocabulary: ServedVocabulary, cells: ScoreTable) -> ScoreTable:
    """Where merged labels give one image several cells, keep the one with the highest score."""
    cards = vocabulary.card_indexes[cells.columns]
    is_merged = (np.bincount(vocabulary.card_indexes + 1) > 1)[cards + 1]
    merged = np.flatnonzero(is_merged)
    merged = merged[np.argsort(-cells.scores[merged], kind="stable")]
    _, first = np.unique(cells.rows[merged].astype(np.int64) << COLUMN_BITS | cards[merged], return_index=True)
    return cells.take_cells(np.concatenate([np.flatnonzero(~is_merged), merged[first]])) if len(merged) else cells


def _compute_error_probabilities(scores: FloatArray, labels_per_image: float, label_count: int) -> FloatArray:
    """Apply Bayes' rule: a label is on an image either because it applies, or because a random error chose it."""
    error_likelihood = min(_PRIOR_ERROR_RATE * labels_per_image / max(label_count, 1), _PRIOR_ERROR_RATE)
    applies = scores.astype(np.float64)
    probabilities: FloatArray = error_likelihood * (1 - applies) / (error_likelihood * (1 - applies) + applies)
    return probabilities


def _count_findings(
    vocabulary: ServedVocabulary, wrong_cards: IntArray, missing_cards: IntArray
) -> list[FindingCounts]:
    cards = vocabulary.cards
    wrong, missing = (np.bincount(indexes, minlength=len(cards)) for indexes in (wrong_cards, missing_cards))
    order = np.argsort(-(wrong + missing), kind="stable")[: min(int(np.count_nonzero(wrong + missing)), MAX_PAGE_SIZE)]
    return [
        FindingCounts(label=cards[index].name, kind=cards[index].kind, wrong=wrong[index], missing=missing[index])
        for index in order.tolist()
    ]
