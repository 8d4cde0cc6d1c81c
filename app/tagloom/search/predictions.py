"""The predictions that the model accepts across the library, read from the score table."""

import numpy as np

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import COLUMN_BITS, UNDECIDED_STATES, LabelState, ScoreTable, select_cells
from tagloom.labels import LABEL_KINDS
from tagloom.search.schemas import IdList

_EXAMPLE_COUNT = 12


def select_predictions(indexes: IndexRegistry, columns: IntArray, rows: IntArray | None = None) -> ScoreTable:
    """Return the cells of `columns` and `rows` that the model accepts, and that people neither gave nor rejected."""
    cells = select_cells(indexes.get_scores(), UNDECIDED_STATES, columns, rows)
    return cells.take_cells(cells.accepted_scores > 0)


def summarize_predictions(
    indexes: IndexRegistry, min_scores: FloatArray, is_competing: BoolArray, rows: IntArray | None = None
) -> dict[int, IdList]:
    """Count, by label, the accepted predictions that people neither gave nor rejected.

    Args:
        indexes: The library and the model.
        min_scores: Shape (served labels,): lower scores are not counted.
        is_competing: Shape (served labels,): of these labels, only each image's best of each kind is counted.
        rows: If given, the only images to count.

    Returns:
        The index in `ServedVocabulary.cards` -> its count and its best images, for the labels that have any.
    """
    vocabulary = indexes.get_vocabulary()
    states, live_columns = (LabelState.GIVEN, *UNDECIDED_STATES), np.flatnonzero(vocabulary.card_indexes >= 0)
    cells = select_cells(indexes.get_scores(), states, live_columns, rows)
    cells = cells.take_cells(cells.accepted_scores > 0)
    cells = cells.take_cells(cells.accepted_scores >= min_scores[vocabulary.card_indexes[cells.columns]])
    cells = cells.take_cells(np.argsort(-cells.accepted_scores, kind="stable"))

    # Each image keeps its best cell in each group. A group is one served label, or the competing labels of one kind.
    kind_groups = np.array([len(vocabulary.cards) + LABEL_KINDS.index(card.kind) for card in vocabulary.cards])
    groups = np.where(is_competing, kind_groups, np.arange(len(vocabulary.cards)))
    keys = cells.rows.astype(np.int64) << COLUMN_BITS | groups[vocabulary.card_indexes[cells.columns]]
    cells = cells.take_cells(np.sort(np.unique(keys, return_index=True)[1]))
    cells = cells.take_cells(cells.states != LabelState.GIVEN)

    cells = cells.take_cells(np.argsort(vocabulary.card_indexes[cells.columns], kind="stable"))
    cards, starts, counts = np.unique(vocabulary.card_indexes[cells.columns], return_index=True, return_counts=True)
    stops = starts + np.minimum(counts, _EXAMPLE_COUNT)
    examples = [cells.rows[start:stop].tolist() for start, stop in zip(starts, stops, strict=True)]
    ids = indexes.library.get_ids([row for example_rows in examples for row in example_rows])
    return {
        card: IdList(ids=[ids[row] for row in example_rows if row in ids], total=count)
        for card, count, example_rows in zip(cards.tolist(), counts.tolist(), examples, strict=True)
    }
