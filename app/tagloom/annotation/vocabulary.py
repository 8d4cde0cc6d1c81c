"""The labels that answers use: a model's under their current names, and the vocabulary's terms."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from tagloom.annotation.precision import PrecisionTable, get_ensemble_weights
from tagloom.annotation.structure import Hierarchy, LabelGroup
from tagloom.annotation.texts import TermScorer
from tagloom.arrays import BoolArray, Features, FloatArray, IntArray
from tagloom.labels import LABEL_KINDS, LEVEL_SEPARATOR, Label, LabelKey, LabelKind, fold_text
from tagloom.library import LabelMapping, Library, Term
from tagloom.metadata.capture import CaptureMetadata
from tagloom.model import LabelCard, Method, Model
from tagloom.model.manifest import index_cards
from tagloom.repository import ModelRepository
from tagloom.starter import STARTER_THRESHOLD

type Feedback = Mapping[Label, bool]
"""The labels of one image that a user accepted (`True`) or rejected (`False`)."""


_built_vocabularies: WeakValueDictionary[tuple[int, int], ServedVocabulary] = WeakValueDictionary()
"""By the `id` of the model and of the mapping, both of which the vocabulary keeps alive."""
_building_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class LabelDecisions:
    """Arrays of shape (images, labels), with the columns of `ServedVocabulary.cards`."""

    scores: FloatArray
    accepted: BoolArray
    suppressed: BoolArray
    """Starter labels that are omitted: duplicates of library labels, and fallbacks where one of those is accepted."""


class ServedVocabulary:
    """The labels of `model` after the library's renames, merges and deletions, with its terms. Immutable.

    Args:
        model: The version.
        mapping: From the model's labels to their current names.
        library: Holds the vectors of the terms' texts.
    """

    def __init__(self, model: Model, mapping: LabelMapping | None = None, library: Library | None = None) -> None:
        self.model, self._mapping = model, LabelMapping() if mapping is None else mapping
        self.terms, self.is_closed = self._mapping.terms, self._mapping.terms.is_closed
        self.checksum = self._mapping.rules.checksum
        """Differs between two vocabularies of one model that could decide differently."""

        labels = [self._map_card(column, card) for column, card in enumerate(model.labels)]
        trained = set(labels[: model.trained_label_count])
        named_terms = [term for term in self.terms if self.terms.get_label(term) not in trained]
        self.term_scorer = TermScorer(model, named_terms, self.terms, library)
        term_labels = list(map(self.terms.get_label, named_terms))
        self.model_labels = [*model.labels, *map(_create_term_card, term_labels)]
        """The columns of `predict_scores`: the model's labels, then the terms that it was not trained on."""
        self.cards, self._model_columns = self._merge_cards([*labels, *term_labels])
        """One card for each label, in column order."""
        self.card_indexes = np.full(len(self.model_labels), -1)
        """For each of `model_labels`, its index in `cards`, or -1 if it is not served."""
        for column, sources in enumerate(self._model_columns):
            self.card_indexes[sources] = column
        self._first_columns = np.array([columns[0] for columns in self._model_columns], dtype=np.intp)
        self._merges = [(column, sources) for column, sources in enumerate(self._model_columns) if len(sources) > 1]

        self._columns = index_cards(self.cards)
        self.card_terms: list[Term | None] = [self.terms.find_term(card.label) for card in self.cards]
        """For each of `cards`, its term if it is one."""
        self._columns_by_term = {term.label: column for column, term in enumerate(self.card_terms) if term}
        self.columns_by_kind = {
            kind: np.flatnonzero([card.kind == kind for card in self.cards]) for kind in LABEL_KINDS
        }
        self._thresholds = np.array([card.threshold for card in self.model_labels], dtype=np.float32)
        self.has_manual_threshold = np.zeros(len(self.model_labels), dtype=bool)
        for sources, term in zip(self._model_columns, self.card_terms, strict=True):
            if term and term.threshold is not None:
                self._thresholds[sources], self.has_manual_threshold[sources] = term.threshold, True

        self.hierarchy = Hierarchy([card.label for card in self.cards], self.terms)
        # Format 1 predates the hierarchy rule, and its versions keep their answers until there are terms.
        self._raises_parents = model.manifest.format_version > 1 or bool(self.terms)
        self._groups = self._build_groups()
        self.is_library_label = np.array([card.learned for card in self.cards], dtype=bool)
        fallbacks = np.array([card.kind in model.starter_fallback_kinds for card in self.cards], dtype=bool)
        self._is_fallback = ~self.is_library_label & fallbacks
        self._is_duplicate = self._find_duplicates()

    def get_column(self, kind: LabelKind, name: str) -> int | None:
        """The index in `cards` of a label, given its name or full path in any spelling, or a synonym of its term."""
        term = self.terms.find_term(Label(kind, name))
        return self._columns_by_term.get(term.label) if term else self._columns.get((kind, fold_text(name)))

    def get_label_column(self, label: Label) -> int | None:
        """The index in `cards` of `label`, matched by its full path first and then by its name."""
        column = self.get_column(label.kind, label.full_name) if label.path else None
        return self.get_column(label.kind, label.name) if column is None else column

    def find_column(self, name: str) -> int | None:
        """The index in `cards` for a name without a kind. Library labels precede the starter's, and concepts tags."""
        columns = [column for kind in LABEL_KINDS if (column := self.get_column(kind, name)) is not None]
        return min(columns, key=lambda column: not self.is_library_label[column], default=None)

    def get_model_columns(self, kind: LabelKind, name: str, descendants: bool = False) -> list[int]:
        """The columns of `model_labels` behind the current `name`, and behind its `descendants` if requested."""
        column = self.get_column(kind, name)
        columns = [] if column is None else [column]
        if descendants:
            label = Label.from_levels(kind, name.split(LEVEL_SEPARATOR)) if column is None else self.cards[column].label
            columns += self.hierarchy.get_descendants(label)
        return sorted({source for column in columns for source in self._model_columns[column]})

    def allows_label(self, label: Label) -> bool:
        """Whether `label` may appear in an answer."""
        return not self.is_closed or self.terms.find_term(label) is not None

    def get_model_thresholds(self, min_precision: float | None = None) -> FloatArray:
        """The score from which each of `model_labels` is accepted; infinite if none reaches `min_precision`."""
        if not min_precision:
            return self._thresholds
        return self._precision_table.raise_thresholds(self._thresholds, min_precision)

    def get_thresholds(self, min_precision: float | None = None) -> FloatArray:
        """Like `get_model_thresholds`, for each of `cards`."""
        return self.get_model_thresholds(min_precision)[self._first_columns]

    def predict_scores(
        self,
        features: Features,
        method: Method = "blend",
        known: IntArray | None = None,
        captures: Sequence[CaptureMetadata] | None = None,
    ) -> FloatArray:
        """Return (images, len(model_labels)) probabilities. The arguments are those of `Model.predict_scores`."""
        scores = self.model.predict_scores(features, method, known, captures)
        if len(self.model_labels) == len(self.model.labels):
            return scores
        return np.hstack([scores, self.term_scorer.predict_scores(features)], dtype=np.float32)

    def decide_labels(
        self,
        model_scores: FloatArray,
        feedback: Sequence[Feedback] = (),
        thresholds: FloatArray | None = None,
        min_precision: float | None = None,
        *,
        suppress_fallbacks: bool = True,
    ) -> LabelDecisions:
        """Apply thresholds, merges, feedback, groups, the hierarchy and starter suppression, in this order.

        Args:
            model_scores: From `predict_scores`. It is not modified.
            feedback: One mapping for each image, or empty for no feedback at all.
            thresholds: Replaces `get_model_thresholds`. It has the shape of `model_scores` or of one row of it.
            min_precision: The argument of `get_model_thresholds`.
            suppress_fallbacks: Whether an accepted library label hides the starter labels that are only a fallback.
        """
        thresholds = self.get_model_thresholds(min_precision) if thresholds is None else thresholds
        scores, accepted = self._merge_columns(model_scores), self._merge_columns(model_scores >= thresholds)
        thresholds = thresholds.take(self._first_columns, axis=-1)
        verdicts = [(row, *cell) for row, item in enumerate(feedback) for cell in self._resolve_feedback(item).items()]
        rows, columns, values = np.array(verdicts, dtype=np.intp).reshape(-1, 3).T
        confirmed = np.zeros_like(accepted)
        scores[rows, columns] = accepted[rows, columns] = confirmed[rows, columns] = values

        if self._groups:
            self._apply_groups(scores, accepted, confirmed, thresholds)
        if self._raises_parents:
            raised = self.hierarchy.raise_parents(scores)
            is_parent_accepted = (raised > scores) & (raised >= thresholds)
            scores, accepted = raised, self.hierarchy.raise_parents(accepted | is_parent_accepted)
        scores[rows, columns] = accepted[rows, columns] = values

        has_library_label = (accepted & self.is_library_label).any(axis=1, keepdims=True) & suppress_fallbacks
        suppressed = (has_library_label & self._is_fallback | self._is_duplicate) & ~confirmed
        return LabelDecisions(scores, accepted & ~suppressed, suppressed)

    @cached_property
    def _precision_table(self) -> PrecisionTable:
        return PrecisionTable.measure(self.model, self.model.load_held_out())

    def _map_card(self, column: int, card: LabelCard) -> Label | None:
        """The current label of a model's column, or `None` if it is not served."""
        is_trained = column < self.model.trained_label_count
        if (label := self._mapping.rename(card.label, from_starter=not is_trained)) is None:
            return None
        if (term := self.terms.find_term(label)) is None:
            return None if self.is_closed else label
        # A term is scored by its own meaning, not as the starter's word, unless the user merged that word into it.
        is_kept = is_trained or self._mapping.is_merged(card.label)
        return self.terms.get_label(term) if is_kept else None

    def _merge_cards(self, labels: Sequence[Label | None]) -> tuple[list[LabelCard], list[list[int]]]:
        """The cards for the current `labels` of `model_labels`, and for each the columns that it merges, best first."""
        old_cards = self.model_labels
        if not self._mapping:
            return old_cards, [[column] for column in range(len(old_cards))]
        sources: dict[LabelKey, list[int]] = defaultdict(list)
        for column, label in enumerate(labels):
            if label is not None:
                sources[label.key].append(column)

        def rename_all(kind: LabelKind, names: Sequence[str], own_name: str) -> list[str]:
            renamed = (labels[column] for name in names if (column := self.model.get_column(kind, name)) is not None)
            return list(dict.fromkeys(label.name for label in renamed if label and label.name != own_name))

        cards = []
        for columns in sources.values():
            columns.sort(key=lambda column: (not old_cards[column].learned, -old_cards[column].count))
            card, label = old_cards[columns[0]], labels[columns[0]]
            assert label is not None
            term = self.terms.find_term(label)
            fields = {
                "kind": label.kind,
                "name": label.name,
                "path": label.path,
                "learned": card.learned or term is not None,  # Rejections alone leave a card unlearned.
                "count": sum(old_cards[column].count for column in columns),
                "threshold": card.threshold if term is None or term.threshold is None else term.threshold,
                "related": card.related and rename_all(card.kind, card.related, label.name),
                "excludes": card.excludes and rename_all(card.kind, card.excludes, label.name),
            }
            is_unchanged = all(getattr(card, name) == value for name, value in fields.items())
            cards.append(card if is_unchanged else card.model_copy(update=fields))
        return cards, list(sources.values())

    def _build_groups(self) -> list[LabelGroup]:
        """The user's groups, and each set that training found to be exclusive, unless the user's overlap it."""
        by_name: dict[str, list[int]] = defaultdict(list)
        by_members: dict[frozenset[int | None], list[int]] = defaultdict(list)
        for column, (card, term) in enumerate(zip(self.cards, self.card_terms, strict=True)):
            if term and term.group:
                by_name[fold_text(term.group)].append(column)
            elif card.excludes:
                members = frozenset([column, *(self.get_column(card.kind, name) for name in card.excludes)])
                by_members[members].append(column)
        weights = np.zeros(len(self.model_labels), dtype=np.float32)
        if by_name:
            ensemble_weights = get_ensemble_weights(self.model)
            weights[: len(ensemble_weights)] = ensemble_weights
        # Versions before format 3 keep their scores.
        inferred_weight = 1.0 if self.model.manifest.format_version >= 3 else None
        return [
            *(self._create_group(x, float(weights[self._first_columns[x]].mean())) for x in by_name.values()),
            *(self._create_group(x, inferred_weight) for members, x in by_members.items() if len(members) == len(x)),
        ]

    def _create_group(self, columns: Iterable[int], joint_weight: float | None) -> LabelGroup:
        """A member that is an ancestor of another is left out, because it applies whenever that one does."""
        descendants = {column: self.hierarchy.get_descendants(self.cards[column].label) for column in columns}
        members = [column for column, below in descendants.items() if descendants.keys().isdisjoint(below)]
        subtrees = [(index, descendants[column]) for index, column in enumerate(members) if descendants[column]]
        return LabelGroup(np.array(members, dtype=np.intp), subtrees, joint_weight)

    def _apply_groups(
        self, scores: FloatArray, accepted: BoolArray, confirmed: BoolArray, thresholds: FloatArray
    ) -> None:
        """Share each group's scores, accept only its best member, and limit each member's descendants likewise."""
        raised_scores, raised_accepted = self.hierarchy.raise_parents(scores), self.hierarchy.raise_parents(accepted)
        for group in self._groups:
            columns = group.columns
            before, is_confirmed = raised_scores[:, columns], confirmed[:, columns]
            shares = group.share_scores(before, is_confirmed)
            # A merge or a descendant can accept a label below its threshold.
            passes = (shares >= thresholds[..., columns]) | (raised_accepted[:, columns] & (shares >= before))
            passes &= ~is_confirmed.any(axis=1, keepdims=True)
            best = np.where(passes, shares, 0).argmax(axis=1, keepdims=True)
            winners = is_confirmed | (passes & (shares > 0) & (np.arange(len(columns)) == best))
            scores[:, columns], accepted[:, columns] = shares, winners
            for index, below in group.subtrees:
                scores[:, below] = np.minimum(scores[:, below], shares[:, [index]])
                accepted[:, below] &= winners[:, [index]]

    def _find_duplicates(self) -> BoolArray:
        """Mark the starter labels that name a library label: as the other kind, a plural, or a synonym of its term."""
        is_duplicate = np.zeros(len(self.cards), dtype=bool)
        # Earlier versions keep their answers until they are trained again or there are terms.
        if (starter := self.model.starter) is None or (self.model.manifest.format_version < 3 and not self.terms):
            return is_duplicate
        for card, term in zip(self.cards, self.card_terms, strict=True):
            for name in (card.label.leaf, *(term.synonyms if term else ())) if card.learned else ():
                for spelling in {name, name.replace("_", " ").replace("-", " ")}:
                    if (word := starter.get_column(spelling)) is not None:
                        is_duplicate[self._columns.get(starter.labels[word].key, [])] = True
        return is_duplicate & ~self.is_library_label

    def _merge_columns[Values: (FloatArray, BoolArray)](self, values: Values) -> Values:
        """Copy (images, model labels) to (images, served labels). A merged label takes its sources' maximum."""
        merged = values.take(self._first_columns, axis=1) if self._mapping else values.copy()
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
            # Stored feedback can have the kind `tag` for a concept's name.
            is_library_label = column is not None and self.is_library_label[column]
            if not is_library_label and (other := self.find_column(label.name)) is not None:
                other_kind[other] = is_accepted
            if is_accepted:
                accepted_ancestors |= dict.fromkeys(self.hierarchy.get_ancestors(label), True)
            else:
                rejected_descendants |= dict.fromkeys(self.hierarchy.get_descendants(label), False)
        return rejected_descendants | accepted_ancestors | other_kind | explicit


class VocabularyCache:
    """Keeps the `ServedVocabulary` of `model` current with the library of `repository`. Thread-safe."""

    def __init__(self, repository: ModelRepository, model: Model) -> None:
        self._repository, self._model = repository, model
        self._cached: tuple[LabelMapping, ServedVocabulary] | None = None

    def get(self) -> ServedVocabulary:
        """The vocabulary as of now. It is the same object, in every cache of the model, until an edit changes it."""
        mapping, cached = self._repository.get_label_mapping(self._model.version), self._cached
        if cached is None or cached[0] is not mapping:
            with _building_lock:
                if (vocabulary := _built_vocabularies.get(key := (id(self._model), id(mapping)))) is None:
                    library = self._repository.library if mapping.terms else None
                    vocabulary = _built_vocabularies[key] = ServedVocabulary(self._model, mapping, library)
                    if cached:
                        vocabulary.term_scorer.keep_texts(cached[1].term_scorer)
            cached = self._cached = mapping, vocabulary
        return cached[1]


def _create_term_card(label: Label) -> LabelCard:
    return LabelCard(kind=label.kind, name=label.name, path=label.path, threshold=STARTER_THRESHOLD)
