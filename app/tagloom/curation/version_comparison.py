"""What changes between two versions: the images on which each accepts a label, and their held-out quality."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.curation.version_schemas import (
    EXAMPLE_COUNT,
    HeldOutComparison,
    LabelChange,
    LabelQuality,
    VersionComparison,
)
from tagloom.indexes.registry import IndexRegistry
from tagloom.indexes.score_table import LabelState, select_cells
from tagloom.labels import LabelKind
from tagloom.model import HeldOutPredictions, LabelCard
from tagloom.model.average_precision import compute_average_precisions


@dataclass(frozen=True)
class _HeldOutColumn:
    """One label of one version. The arrays have shape (shared held-out images,)."""

    scores: FloatArray
    is_accepted: BoolArray
    is_present: BoolArray
    is_annotated: BoolArray

    def measure_quality(self, is_counted: BoolArray) -> LabelQuality | None:
        is_present, is_accepted = self.is_present[is_counted], self.is_accepted[is_counted]
        if not is_present.any():
            return None
        hit_count = int((is_present & is_accepted).sum())
        return LabelQuality(
            examples=int(is_present.sum()),
            precision=hit_count / is_accepted.sum() if is_accepted.any() else None,
            recall=hit_count / is_present.sum(),
            average_precision=compute_average_precisions(self.scores[is_counted, None], csr_array(is_present[:, None]))[
                0
            ],
        )


class _VersionResults:
    """One version's decisions on `rows`, and its held-out predictions for `held_out_rows`."""

    def __init__(
        self, indexes: IndexRegistry, rows: IntArray, held_out: HeldOutPredictions | None, held_out_rows: IntArray
    ) -> None:
        self._layers, self._held_out, self._held_out_rows = indexes.get_scores(), held_out, held_out_rows
        self._is_compared = np.zeros(rows.max(initial=0) + 2, dtype=bool)  # The last entry stands for later rows.
        self._is_compared[rows] = True
        self._present = None if held_out is None else held_out.present[held_out_rows].tocsc()

    def select_accepted_rows(self, columns: Sequence[int]) -> IntArray:
        """Return the distinct rows on which any of `columns` is accepted, by descending score."""
        cells = select_cells(self._layers, list(LabelState), np.array(columns, dtype=np.intp))
        cells = cells.take_cells((cells.accepted_scores > 0) & self._is_compared.take(cells.rows, mode="clip"))
        rows = cells.rows[np.argsort(-cells.accepted_scores, kind="stable")]
        return rows[np.sort(np.unique(rows, return_index=True)[1])] if len(columns) > 1 else rows

    def read_held_out_column(self, kind: LabelKind, columns: Sequence[int]) -> _HeldOutColumn | None:
        """Merge the held-out predictions of `columns`. Return `None` if the version has none for them."""
        held_out, rows = self._held_out, self._held_out_rows
        if held_out is None or self._present is None or kind not in held_out.listed:
            return None
        if not len(measured := np.array([column for column in columns if column < self._present.shape[1]])):
            return None
        scores = held_out.probabilities["blend"][np.ix_(rows, measured)].astype(np.float32)
        return _HeldOutColumn(
            scores.max(axis=1),
            np.any(scores >= held_out.get_thresholds(rows, measured), axis=1),
            np.any(self._present[:, measured].toarray(), axis=1),
            held_out.listed[kind][rows],
        )


def compare_versions(
    old: IndexRegistry, new: IndexRegistry, rows: IntArray, top_k: int | None = None
) -> VersionComparison:
    """Compare the versions of `old` and `new` on the library's `rows`, and list `top_k` labels, or all."""
    is_skipped = np.isin(rows, _find_unencoded_rows(old, new))
    rows = rows[~is_skipped]
    old_held_out, new_held_out = old.model.load_held_out(), new.model.load_held_out()
    old_shared, new_shared = _match_held_out_rows(old, old_held_out, new_held_out)
    old_results = _VersionResults(old, rows, old_held_out, old_shared)
    new_results = _VersionResults(new, rows, new_held_out, new_shared)

    changes = []
    for card, old_columns, new_columns in _match_labels(old, new):
        old_rows, new_rows = (
            old_results.select_accepted_rows(old_columns),
            new_results.select_accepted_rows(new_columns),
        )
        if card.origin == "starter" and not len(old_rows) + len(new_rows):
            continue
        gained, lost = new_rows[~np.isin(new_rows, old_rows)], old_rows[~np.isin(old_rows, new_rows)]
        old_quality, new_quality = _measure_qualities(
            old_results.read_held_out_column(card.kind, old_columns),
            new_results.read_held_out_column(card.kind, new_columns),
        )
        change = LabelChange(
            label=card.name,
            kind=card.kind,
            origin=card.origin,
            from_count=len(old_rows),
            to_count=len(new_rows),
            gained_count=len(gained),
            lost_count=len(lost),
            gained_ids=[],
            lost_ids=[],
            from_quality=old_quality,
            to_quality=new_quality,
        )
        changes.append((change, gained[:EXAMPLE_COUNT].tolist(), lost[:EXAMPLE_COUNT].tolist()))
    changes.sort(key=lambda item: (-abs(item[0].to_count - item[0].from_count), -item[0].gained_count, item[0].label))

    ids = new.library.get_ids([row for _, *examples in changes[:top_k] for part in examples for row in part])
    for change, *examples in changes[:top_k]:
        change.gained_ids, change.lost_ids = ([ids[row] for row in part if row in ids] for part in examples)
    labels = [change for change, _, _ in changes]
    return VersionComparison(
        from_version=old.model.version,
        to_version=new.model.version,
        image_count=len(rows),
        skipped_count=int(is_skipped.sum()),
        labels=labels[:top_k],
        total=len(labels),
        held_out=_summarize_qualities(old, new, labels, len(new_shared)),
    )


def _find_unencoded_rows(old: IndexRegistry, new: IndexRegistry) -> list[int]:
    """Return the rows that only one of two versions with different feature blocks can score."""
    old_keys, new_keys, library = old.model.manifest.extractors, new.model.manifest.extractors, new.library
    if old_keys == new_keys:
        return []
    rows = [
        row for keys in (old_keys, new_keys) for part in library.find_missing_features(keys).values() for row in part
    ]
    copies = library.get_rows_by_identity({entry.identity for entry in library.get_entries(rows).values()})
    return [row for part in copies.values() for row in part]


def _match_held_out_rows(
    indexes: IndexRegistry, old: HeldOutPredictions | None, new: HeldOutPredictions | None
) -> list[IntArray]:
    """Return each side's rows for the photos that both hold. If one side has no predictions, all rows of the other."""
    if old is None or new is None:
        return [np.arange(0 if held_out is None else len(held_out.hashes)) for held_out in (old, new)]
    old_identities, new_identities = (indexes.library.resolve_identities(side.hashes) for side in (old, new))
    return list(np.intersect1d(old_identities, new_identities, return_indices=True)[1:])


def _match_labels(old: IndexRegistry, new: IndexRegistry) -> list[tuple[LabelCard, list[int], list[int]]]:
    """Return each label of either version under its current name, with its model columns in `old` and in `new`."""
    old_vocabulary, new_vocabulary = old.get_vocabulary(), new.get_vocabulary()
    cards, positions = list(new_vocabulary.cards), []
    for card in old_vocabulary.cards:
        if (position := new_vocabulary.get_label_column(card.label)) is None:
            position = len(cards)
            cards.append(card)
        positions.append(position)
    old_columns, new_columns = defaultdict(list), defaultdict(list)
    for column, index in enumerate(old_vocabulary.card_indexes.tolist()):
        if index >= 0:
            old_columns[positions[index]].append(column)
    for column, index in enumerate(new_vocabulary.card_indexes.tolist()):
        new_columns[index].append(column)
    return [(card, old_columns[index], new_columns[index]) for index, card in enumerate(cards)]


def _measure_qualities(old: _HeldOutColumn | None, new: _HeldOutColumn | None) -> list[LabelQuality | None]:
    """Measure both against one ground truth. An edit may be a correction or a mistake, so its images are omitted."""
    if old is None or new is None:
        return [column.measure_quality(column.is_annotated) if column else None for column in (old, new)]
    is_counted = old.is_annotated & new.is_annotated & (old.is_present == new.is_present)
    return [column.measure_quality(is_counted) for column in (old, new)]


def _summarize_qualities(
    old: IndexRegistry, new: IndexRegistry, labels: Sequence[LabelChange], image_count: int
) -> HeldOutComparison | None:
    pairs = [
        (label.from_quality.average_precision, label.to_quality.average_precision)
        for label in labels
        if label.from_quality and label.to_quality
    ]
    if not pairs:
        return None
    old_mean, new_mean = np.mean(pairs, axis=0)
    old_flag, new_flag = (side.model.manifest.hyperparameters.get("across_events", False) for side in (old, new))
    return HeldOutComparison(
        images=image_count,
        label_count=len(pairs),
        from_mean_average_precision=old_mean,
        to_mean_average_precision=new_mean,
        comparable=old_flag == new_flag,
    )
