"""Active learning: chooses the yes-or-no questions whose answers improve the next training the most.

For each label, questions are chosen greedily to minimize the posterior variance of a Gaussian process over its
uncertain images. That favours images that resemble many other uncertain ones and differ from those already answered.
The labels' lists are then merged, weighted toward rare labels.
"""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from tagloom.arrays import FloatArray, IntArray
from tagloom.curation.schemas import ReviewQuestion
from tagloom.indexes.paging import Page, PageRequest
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import (
    UNDECIDED_STATES,
    LabelState,
    ScoreTable,
    estimate_image_counts,
    restrict_layers,
    select_uncertain_cells,
)

_MIN_CANDIDATES_PER_LABEL = 32
_MAX_CANDIDATES_PER_LABEL = 256
_MIN_LABEL_COUNT = 48
_ANSWER_NOISE_VARIANCE = 0.05
_RARITY_EXPONENT = 0.75
_STARTER_WEIGHT = 0.005
"""The weight of the most frequent starter label: that of a library label with about 1,000 images."""


class _Candidate(NamedTuple):
    negative_gain: float
    row: int
    column: int
    score: float


def list_questions(
    indexes: IndexRegistry, page: PageRequest, allowed_rows: IntArray | None = None, label: str | None = None
) -> Page[ReviewQuestion]:
    """Return one `page` of questions about `allowed_rows`, or all rows, and only about `label` if it is given.

    Copies of one photo share their feedback, so a page asks about only one of them.
    """
    vocabulary = indexes.get_vocabulary()
    columns = indexes.find_columns(label) if label else _select_reviewable_columns(indexes)
    ranking, total = _rank_candidates(indexes, columns, page.size, allowed_rows)
    ranking, position = islice(ranking, page.offset, None), page.offset
    questions: dict[tuple[str, int], ReviewQuestion] = {}
    while batch := list(islice(ranking, page.size - len(questions))):
        position += len(batch)
        entries = indexes.library.get_entries([candidate.row for candidate in batch])
        for _, row, column, score in batch:
            if entry := entries.get(row):
                card = vocabulary.cards[card_index := int(vocabulary.card_indexes[column])]
                question = ReviewQuestion(id=entry.id, label=card.name, kind=card.kind, score=score)
                questions.setdefault((entry.identity, card_index), question)
    # Every answer reorders the queue, so the cursor is only an offset.
    cursor = PageRequest(position).format_cursor(0, 0) if position < total else None
    return Page(results=list(questions.values()), next=cursor, total=total)


def _select_reviewable_columns(indexes: IndexRegistry) -> IntArray:
    """All labels, except deleted ones and starter labels that serve only as a fallback."""
    fallback_kinds, cards = indexes.model.starter_fallback_kinds, indexes.get_vocabulary().model_labels
    is_primary = [card.origin == "library" or card.kind not in fallback_kinds for card in cards]
    return np.flatnonzero(np.array(is_primary, dtype=bool) & (indexes.get_vocabulary().card_indexes >= 0))


def _rank_candidates(
    indexes: IndexRegistry, columns: IntArray, page_size: int, allowed_rows: IntArray | None
) -> tuple[Iterator[_Candidate], int]:
    """Return the candidates in descending order of gain, computed lazily, and their number."""
    layers, label_count = indexes.get_scores(), len(indexes.get_vocabulary().model_labels)
    count = min(max(_MIN_CANDIDATES_PER_LABEL, 4 * page_size // max(len(columns), 1)), _MAX_CANDIDATES_PER_LABEL)
    allowed = layers if allowed_rows is None else restrict_layers(layers, UNDECIDED_STATES, columns, allowed_rows)
    undecided = select_uncertain_cells(allowed, UNDECIDED_STATES, columns, count)
    weights = _compute_label_weights(indexes, estimate_image_counts(layers, label_count))

    # Vectors are read only for the labels with the highest potential gain.
    potentials = weights * np.bincount(undecided.columns, _compute_variances(undecided) ** 2, label_count)
    columns = np.argsort(-potentials)[: min(max(page_size, _MIN_LABEL_COUNT), int(np.count_nonzero(potentials)))]
    undecided = undecided.take_cells(np.isin(undecided.columns, columns))
    answered_states = LabelState.ACCEPTED, LabelState.REJECTED
    answered = select_uncertain_cells(layers, answered_states, columns, _MAX_CANDIDATES_PER_LABEL)
    embeddings = indexes.create_vector_builder("visual").read_vectors(np.union1d(undecided.rows, answered.rows))
    if embeddings is None:
        return iter(()), 0
    undecided, answered = undecided.keep_rows(embeddings.rows), answered.keep_rows(embeddings.rows)

    def iter_candidates(column: int) -> Iterator[_Candidate]:
        candidates, observed = (cells.take_cells(cells.columns == column) for cells in (undecided, answered))
        vectors = embeddings.vectors[np.searchsorted(embeddings.rows, np.concatenate([candidates.rows, observed.rows]))]
        for gain, index in _iter_by_variance_reduction(vectors, _compute_variances(candidates)):
            row, score = int(candidates.rows[index]), float(candidates.scores[index])
            yield _Candidate(-gain * weights[column], row, column, score)

    return heapq.merge(*map(iter_candidates, columns.tolist())), len(undecided)


def _compute_label_weights(indexes: IndexRegistry, image_counts: FloatArray) -> FloatArray:
    """One answer affects a rare library label most. Of the starter's labels, only the frequent ones matter."""
    is_own = np.array([card.origin == "library" for card in indexes.get_vocabulary().model_labels], dtype=bool)
    starter_weights = _STARTER_WEIGHT * image_counts / image_counts.max(initial=1)
    return np.where(is_own, (1 + image_counts) ** -_RARITY_EXPONENT, starter_weights)


def _compute_variances(cells: ScoreTable) -> FloatArray:
    scores = cells.scores.astype(np.float64)
    return np.maximum(scores * (1 - scores), 1e-9)


def _iter_by_variance_reduction(vectors: FloatArray, label_variances: FloatArray) -> Iterator[tuple[float, int]]:
    """Yield each candidate's gain and index, in descending order of gain.

    Args:
        vectors: Shape (candidates + observations, dimensions). The observations are already answered.
        label_variances: Shape (candidates,): the Bernoulli variance of each candidate's score.
    """
    count = len(label_variances)
    if not count:
        return
    distances = np.maximum(1 - (vectors @ vectors.T).astype(np.float64), 0)
    kernel = np.exp(-distances / (2 * np.median(distances[:count, :count]) + 1e-3))
    observed, cross = kernel[count:, count:], kernel[count:, :count]
    noise = _ANSWER_NOISE_VARIANCE * np.eye(len(observed))
    covariance = kernel[:count, :count] - cross.T @ np.linalg.solve(observed + noise, cross)
    is_pending, gain = np.ones(count, dtype=bool), np.inf
    while is_pending.any():
        variances = covariance.diagonal() + _ANSWER_NOISE_VARIANCE
        gains = np.where(is_pending, label_variances * (covariance**2 @ label_variances) / variances, -np.inf)
        index = int(gains.argmax())
        is_pending[index], gain = False, min(gain, gains[index])
        yield float(gain), index
        covariance = covariance - np.outer(covariance[index], covariance[index]) / variances[index]
