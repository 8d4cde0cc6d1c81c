"""A model's labels under their current names, and the rules that relate them: merges, hierarchy and exclusion."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tagloom.annotation.precision import PrecisionTable
from tagloom.arrays import BoolArray, FloatArray
from tagloom.atomic_io import compute_checksum
from tagloom.labels import LABEL_KINDS, LEVEL_SEPARATOR, Label, LabelKey, LabelKind, fold_text
from tagloom.library import LabelMapping
from tagloom.model import LabelCard, Model
from tagloom.model.manifest import index_cards
from tagloom.repository import ModelRepository

type LabelRenamer = Callable[[LabelCard], Label | None]
"""Maps a model's label to its current name, or to `None` if it was deleted."""
type Feedback = Mapping[Label, bool]
"""The labels of one image that a user accepted (`True`) or rejected (`False`)."""


@dataclass(frozen=True, slots=True)
class LabelDecisions:
    """Arrays of shape (images, labels), with the columns of `ServedVocabulary.cards`."""

    scores: FloatArray
    accepted: BoolArray
    suppressed: BoolArray
    """Starter labels that are omitted because one of the collection's own is accepted."""


class ServedVocabulary:
    """The labels that answers use: those of `model` after the library's renames, merges and deletions. Immutable."""

    def __init__(self, model: Model, rename: LabelRenamer | None = None) -> None:
        self.model, self.model_labels, self.predict_scores = model, model.labels, model.predict_scores
        self.is_closed = False
        self.cards, self._model_columns = _rename_cards(model, rename)
        """One card for each label, in column order."""
        self._columns = index_cards(self.cards)
        self.columns_by_kind = {
            kind: np.flatnonzero([card.kind == kind for card in self.cards]) for kind in LABEL_KINDS
        }
        self.card_indexes = np.full(len(model.labels), -1)
        """For each column of `model.labels`, its index in `cards`, or -1 if it was deleted."""
        for column, sources in enumerate(self._model_columns):
            self.card_indexes[sources] = column
        self._thresholds = np.array([card.threshold for card in model.labels], dtype=np.float32)
        self._first_columns = np.array([columns[0] for columns in self._model_columns], dtype=np.intp)
        self._merges = [(column, sources) for column, sources in enumerate(self._model_columns) if len(sources) > 1]
        self._is_renumbered = not np.array_equal(self._first_columns, np.arange(len(model.labels)))

        self._descendants: dict[LabelKey, list[int]] = defaultdict(list)
        for column, card in enumerate(self.cards):
            for branch in _list_branches(card.label):
                self._descendants[card.kind, fold_text(branch)].append(column)
        # Format 1 predates the hierarchy rule, and its versions keep their answers.
        self._parents = [
            (column, self._get_descendants(card.kind, card.label.full_name))
            for column, card in enumerate(self.cards)
            if model.manifest.format_version > 1
        ]
        self._parents = [(column, descendants) for column, descendants in self._parents if descendants]

        self._exclusive_columns = np.flatnonzero([bool(card.excludes) for card in self.cards])
        self._exclusions = self._build_exclusions()
        self.is_library_label = np.array([card.learned for card in self.cards], dtype=bool)
        self._is_fallback = ~self.is_library_label & np.array(
            [card.kind in model.starter_fallback_kinds for card in self.cards], bool
        )

    def get_column(self, kind: LabelKind, name: str) -> int | None:
        """The index in `cards` of a label, given its name or full path in any spelling."""
        return self._columns.get((kind, fold_text(name)))

    def get_label_column(self, label: Label) -> int | None:
        """The index in `cards` of `label`, matched by its full path first and then by its name."""
        column = self.get_column(label.kind, label.full_name) if label.path else None
        return self.get_column(label.kind, label.name) if column is None else column

    def find_column(self, name: str) -> int | None:
        """The index in `cards` for a name without a kind. Own labels precede the starter's, and tags concepts."""
        columns = [column for kind in reversed(LABEL_KINDS) if (column := self.get_column(kind, name)) is not None]
        return min(columns, key=lambda column: not self.is_library_label[column], default=None)

    def get_model_columns(self, kind: LabelKind, name: str, descendants: bool = False) -> list[int]:
        """The columns of `model.labels` behind the current `name`, and behind its `descendants` if requested."""
        column = self.get_column(kind, name)
        columns = [] if column is None else [column]
        if descendants:
            path = () if column is None else self.cards[column].path
            columns += self._get_descendants(kind, LEVEL_SEPARATOR.join(path) or name)
        return sorted({source for column in columns for source in self._model_columns[column]})

    @cached_property
    def checksum(self) -> str:
        """Differs between two vocabularies of one model that could decide differently."""
        return compute_checksum(repr([(card.label, card.threshold) for card in self.cards]).encode())

    def allows_label(self, label: Label) -> bool:
        """Whether `label` may appear in an answer."""
        return not self.is_closed or self.get_label_column(label) is not None

    def get_model_thresholds(self, min_precision: float | None = None) -> FloatArray:
        """The score from which each of `model_labels` is accepted; infinite if none reaches `min_precision`."""
        if not min_precision:
            return self._thresholds
        return self._precision_table.raise_thresholds(self._thresholds, min_precision)

    def get_thresholds(self, min_precision: float | None = None) -> FloatArray:
        """Like `get_model_thresholds`, for each of `cards`."""
        return self.get_model_thresholds(min_precision)[self._first_columns]

    @cached_property
    def _precision_table(self) -> PrecisionTable:
        return PrecisionTable.measure(self.model, self.model.load_held_out())

    def decide_labels(
        self,
        model_scores: FloatArray,
        feedback: Sequence[Feedback] = (),
        thresholds: FloatArray | None = None,
        min_precision: float | None = None,
    ) -> LabelDecisions:
        """Apply thresholds, merges, the hierarchy, feedback, exclusions and starter suppression, in this order.

        Args:
            model_scores: Shape (images, len(model.labels)), from `Model.predict_scores`. It is not modified.
            feedback: One mapping for each image, or empty for no feedback at all.
            thresholds: Replaces the thresholds of the model's cards. It has the shape of `model_scores`.
        """
        thresholds = self.get_model_thresholds(min_precision) if thresholds is None else thresholds
        scores = self._merge_columns(model_scores)
        accepted = self._merge_columns(model_scores >= thresholds)
        for column, descendants in self._parents:
            scores[:, column] = np.maximum(scores[:, column], scores[:, descendants].max(axis=1))
            accepted[:, column] |= accepted[:, descendants].any(axis=1)
            accepted[:, column] |= scores[:, column] >= thresholds[..., self._first_columns[column]]

        confirmed = np.zeros_like(accepted)
        for row, image_feedback in enumerate(feedback):
            for column, is_accepted in self._resolve_feedback(image_feedback).items():
                scores[row, column] = accepted[row, column] = confirmed[row, column] = is_accepted
        self._apply_exclusions(scores, accepted, confirmed)

        suppressed = (accepted & self.is_library_label).any(axis=1, keepdims=True) & self._is_fallback & ~confirmed
        return LabelDecisions(scores, accepted & ~suppressed, suppressed)

    def _get_descendants(self, kind: LabelKind, branch: str) -> list[int]:
        return self._descendants.get((kind, fold_text(branch)), [])

    def _build_exclusions(self) -> BoolArray:
        """A square matrix over `_exclusive_columns`. A label never excludes its own ancestor or descendant."""
        indices = {column: index for index, column in enumerate(self._exclusive_columns.tolist())}
        exclusions = np.zeros((len(indices), len(indices)), dtype=bool)
        for column, index in indices.items():
            card = self.cards[column]
            excluded = (self.get_column(card.kind, name) for name in card.excludes)
            exclusions[index, [indices[other] for other in excluded if other in indices]] = True
        for column, descendants in self._parents:
            if column in indices:
                related = [indices[other] for other in descendants if other in indices]
                exclusions[indices[column], related] = exclusions[related, indices[column]] = False
        return exclusions

    def _merge_columns[Values: (FloatArray, BoolArray)](self, values: Values) -> Values:
        """Copy (images, model labels) to (images, served labels). A merged label takes its sources' maximum."""
        merged = values.take(self._first_columns, axis=1) if self._is_renumbered else values.copy()
        for column, sources in self._merges:
            merged[:, column] = values[:, sources].max(axis=1)
        return merged

    def _resolve_feedback(self, feedback: Feedback) -> dict[int, bool]:
        """Map feedback to columns. A rejection extends to descendants, and an acceptance to ancestors."""
        rejected_descendants: dict[int, bool] = {}
        accepted_ancestors: dict[int, bool] = {}
        other_kind: dict[int, bool] = {}
        explicit: dict[int, bool] = {}
        for label, is_accepted in feedback.items():
            column = self.get_label_column(label)
            if column is not None:
                explicit[column] = explicit.get(column, True) and is_accepted
                label = self.cards[column].label if self.cards[column].path else label
            # Feedback defaults to the kind `tag`, also for a concept's name.
            if (column is None or not self.is_library_label[column]) and (
                other := self.find_column(label.name)
            ) is not None:
                other_kind[other] = is_accepted
            if is_accepted:
                ancestors = (self.get_column(label.kind, branch) for branch in _list_branches(label))
                accepted_ancestors |= {ancestor: True for ancestor in ancestors if ancestor is not None}
            else:
                descendants = self._get_descendants(label.kind, label.full_name)
                rejected_descendants |= dict.fromkeys(descendants, False)
        return rejected_descendants | accepted_ancestors | other_kind | explicit

    def _apply_exclusions(self, scores: FloatArray, accepted: BoolArray, confirmed: BoolArray) -> None:
        """Of mutually exclusive concepts, keep in `accepted` those that feedback confirmed, or else the best."""
        columns = self._exclusive_columns
        candidates = accepted[:, columns]
        for row in np.flatnonzero((candidates @ self._exclusions & candidates).any(axis=1)):
            kept = confirmed[row, columns]
            for index in np.argsort(-scores[row, columns], kind="stable"):
                kept[index] |= candidates[row, index] and not self._exclusions[kept, index].any()
            accepted[row, columns] = kept


class VocabularyCache:
    """Keeps the `ServedVocabulary` of `model` current with the library of `repository`. Thread-safe."""

    def __init__(self, repository: ModelRepository, model: Model) -> None:
        self._repository, self._model = repository, model
        self._cached: tuple[LabelMapping, ServedVocabulary] | None = None

    def get(self) -> ServedVocabulary:
        """The vocabulary as of now. It is the same object until a label is renamed, merged or deleted."""
        mapping, cached = self._repository.get_label_mapping(self._model.version), self._cached
        if cached is None or cached[0] is not mapping:

            def rename(card: LabelCard) -> Label | None:
                return mapping.apply(card.label, from_starter=card.origin == "starter")

            cached = self._cached = mapping, ServedVocabulary(self._model, rename if mapping else None)
        return cached[1]


def _list_branches(label: Label) -> list[str]:
    """The full names of a label's ancestors: `a` and `a|b` for `a|b|c`."""
    return [LEVEL_SEPARATOR.join(label.path[:depth]) for depth in range(1, len(label.path))]


def _rename_cards(model: Model, rename: LabelRenamer | None) -> tuple[list[LabelCard], list[list[int]]]:
    """The cards under their current names, and for each one the model's columns that it merges."""
    if rename is None:
        return list(model.labels), [[column] for column in range(len(model.labels))]
    labels = [rename(card) for card in model.labels]
    groups: dict[LabelKey, list[int]] = defaultdict(list)
    for column, label in enumerate(labels):
        if label is not None:
            groups[label.key].append(column)

    def rename_all(kind: LabelKind, names: Sequence[str], own_name: str) -> list[str]:
        renamed = (labels[column] for name in names if (column := model.get_column(kind, name)) is not None)
        return list(dict.fromkeys(label.name for label in renamed if label and label.name != own_name))

    cards = []
    for columns in groups.values():
        primary = max(columns, key=lambda column: (model.labels[column].learned, model.labels[column].count))
        card, label = model.labels[primary], labels[primary]
        assert label is not None
        update = {
            "name": label.name,
            "path": label.path,
            "count": sum(model.labels[column].count for column in columns),
            "related": rename_all(card.kind, card.related, label.name),
            "excludes": rename_all(card.kind, card.excludes, label.name),
        }
        cards.append(card.model_copy(update=update))
    return cards, list(groups.values())
