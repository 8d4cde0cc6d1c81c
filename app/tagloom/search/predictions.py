"""The accepted predictions of some images, read from the score table, which is cheaper than scoring them."""

from collections.abc import Sequence

import numpy as np

from tagloom.curation.schemas import Prediction
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import keep_layer_rows


def read_stored_predictions(indexes: IndexRegistry, rows: Sequence[int]) -> dict[int, list[Prediction]]:
    """Return the labels that the model accepts before feedback, for those `rows` on which the table is up to date.

    It neither builds the table nor waits for an update.
    """
    vocabulary = indexes.get_vocabulary()
    if (layers := indexes.peek_scores(vocabulary)) is None:
        return {}
    cells = keep_layer_rows(layers, np.setdiff1d(rows, indexes.library.get_changes(layers.revision).encoded))
    predictions: dict[int, dict[int, Prediction]] = {row: {} for row in np.unique(cells.rows).tolist()}
    cells = cells.take_cells(cells.accepted_scores > 0)
    card_indexes = vocabulary.card_indexes[cells.columns]
    for row, index, score in zip(
        cells.rows.tolist(), card_indexes.tolist(), cells.accepted_scores.tolist(), strict=True
    ):
        card = vocabulary.cards[index]
        predictions[row][index] = Prediction(
            label=card.name, kind=card.kind, score=float(f"{score:.6g}"), origin=card.origin
        )
    return {row: list(by_card.values()) for row, by_card in predictions.items()}
