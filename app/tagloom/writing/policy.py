"""Which labels a photo should have: those that are accepted at the required precision."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tagloom.annotation.tagger import PhotoInputs, Tagger
from tagloom.annotation.vocabulary import Feedback
from tagloom.arrays import FloatArray
from tagloom.atomic_io import compute_checksum
from tagloom.labels import LABEL_KINDS, Label, fold_text
from tagloom.metadata.fields import Keyword, KeywordSet, make_flat_keyword
from tagloom.metadata.selection import select_labels

# A written label stays while it reaches a precision this much lower, at odds that are this many times lower.
_PRECISION_MARGIN = 0.1
_ODDS_MARGIN = 2.0
_MAX_LISTED_NAMES = 100


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """The options of `write` that select labels.

    Attributes:
        min_precision: Each label is written from the score at which its held-out precision reaches this.
        min_score: The score that a label needs in addition.
        top_k: The maximum number of labels of each kind for one photo.
        include: If not empty, the only labels and branches to add or take back.
        exclude: The labels and branches that no photo should have.
    """

    min_precision: float = 0.8
    min_score: float | None = None
    top_k: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()


class Selection(NamedTuple):
    """The labels that one photo should have, and those of its written labels that the user has ruled out."""

    keywords: KeywordSet = KeywordSet()
    revoked: KeywordSet = KeywordSet()


class WritePolicy:
    """Selects the labels to write, from the model of `tagger` under their current names.

    Attributes:
        model_checksum: Identifies the model version and the options.
        checksum: Also covers the edits of the vocabulary, so it differs if two policies could select differently.
    """

    def __init__(self, tagger: Tagger, options: WriteOptions | None = None) -> None:
        self.tagger, self.vocabulary, self.options = tagger, tagger.get_vocabulary(), options or WriteOptions()
        self._mapping = tagger.repository.get_label_mapping(None)
        self.model_checksum = compute_checksum(ascii((tagger.model.version, self.options)).encode())[:16]
        self.checksum = f"{self.model_checksum}-{self.vocabulary.checksum}"

    @cached_property
    def min_scores(self) -> FloatArray:
        """For each of `vocabulary.cards`, the score from which it is added; infinite if it is withheld."""
        vocabulary = self.vocabulary
        thresholds = vocabulary.get_thresholds(self.options.min_precision)
        # A keyword has no kind, so a starter label is withheld with the user's imprecise label of the same name.
        names = [fold_text(card.label.leaf) for card in vocabulary.cards]
        imprecise_names = {names[column] for column in np.flatnonzero(np.isinf(thresholds))}
        is_writable = [
            self._is_selected(card.label) and (card.learned or name not in imprecise_names)
            for card, name in zip(vocabulary.cards, names, strict=True)
        ]
        return np.where(is_writable, np.maximum(thresholds, self.options.min_score or 0), np.inf)

    def get_reason(self, column: int) -> str | None:
        """Return why the label `vocabulary.cards[column]` is withheld, or None if it is not."""
        if np.isfinite(self.min_scores[column]):
            return None
        if not self._is_selected(self.vocabulary.cards[column].label):
            return "Left out by --include or --exclude."
        return f"The precision is below {self.options.min_precision:g} (--min-precision) at every score."

    def select_labels(self, photos: Sequence[PhotoInputs], written: Sequence[KeywordSet]) -> list[Selection]:
        """Score `photos` as one batch, and select from each. Its `written` labels have the benefit of the margins."""
        if not photos:
            return []
        vocabulary = self.vocabulary
        is_written = np.zeros((len(photos), len(vocabulary.cards)), dtype=bool)
        for row, keywords in enumerate(written):
            for keyword in filter(None, map(self.rename_keyword, keywords)):
                is_written[row, self.find_columns(keyword)] = True
        features = {block: np.concatenate([photo.features[block] for photo in photos]) for block in photos[0].features}
        decisions = vocabulary.decide_labels(
            vocabulary.predict_scores(features, captures=[photo.capture for photo in photos]),
            [photo.feedback for photo in photos],
            np.where(is_written[:, vocabulary.card_indexes], *self._model_thresholds),
        )
        scores = np.where(is_written, _scale_odds(decisions.scores, _ODDS_MARGIN), decisions.scores)
        # A descendant, or feedback on one, can make a label accepted that is itself withheld.
        is_candidate = decisions.accepted & (scores >= (self.options.min_score or 0))
        is_candidate &= is_written | np.isfinite(self.min_scores)
        return [
            self._select(sorted(np.flatnonzero(mask), key=lambda column: -row[column]), photo.feedback, keywords)
            for photo, keywords, row, mask in zip(photos, written, scores, is_candidate, strict=True)
        ]

    def find_columns(self, keyword: Keyword) -> list[int]:
        """Return the indexes in `vocabulary.cards` of the labels, of either kind, that `keyword` names."""
        columns = (self.vocabulary.get_label_column(Label.from_levels(kind, keyword)) for kind in LABEL_KINDS)
        return [column for column in columns if column is not None]

    def rename_keyword(self, keyword: Keyword) -> Keyword | None:
        """Return the current name of a label written earlier, or None if it was deleted from the vocabulary."""
        if not self._mapping or any(
            self._get_keyword(self.vocabulary.cards[column].label) == keyword for column in self.find_columns(keyword)
        ):
            return keyword
        for kind in LABEL_KINDS:
            renamed = self._mapping.apply(label := Label.from_levels(kind, keyword))
            if renamed is None or renamed.levels != label.levels:
                return self._get_keyword(renamed) if renamed else None
        return keyword

    def format_summary(self) -> str:
        """Return the labels that may be written, and the withheld ones grouped by reason."""
        groups: dict[str | None, list[int]] = defaultdict(list)
        for column in range(len(self.vocabulary.cards)):
            groups[self.get_reason(column)].append(column)
        writable = groups.pop(None, [])
        lines = [f"{len(writable):,} of the model's {len(self.vocabulary.cards):,} labels may be written."]
        if writable:
            lines.append(
                f"  From the score at which the precision reaches {self.options.min_precision:g} (--min-precision): "
                f"{self._format_names(writable)}"
            )
        for reason, columns in groups.items():
            lines.append(f"  Withheld. {str(reason).removesuffix('.')}: {self._format_names(columns)}")
        return "\n".join(lines)

    @cached_property
    def _model_thresholds(self) -> tuple[FloatArray, FloatArray]:
        """For each of the model's columns, the score from which a label is kept, and that from which it is added."""
        vocabulary, min_precision = self.vocabulary, self.options.min_precision
        keeping = vocabulary.get_model_thresholds(max(0, min_precision - _PRECISION_MARGIN))
        return _scale_odds(keeping, 1 / _ODDS_MARGIN), vocabulary.get_model_thresholds(min_precision)

    def _select(self, columns: Iterable[int], feedback: Feedback, written: KeywordSet) -> Selection:
        """Limit the number of `columns`, which are in descending order of score, and apply the photo's `feedback`."""
        options, vocabulary = self.options, self.vocabulary
        labels = [label for label, is_accepted in feedback.items() if is_accepted and vocabulary.allows_label(label)]
        confirmed_columns = set(map(vocabulary.get_label_column, labels))
        # The runners-up of a label that is scored from its name are mostly look-alikes, as `reindeer` is of `elk`.
        starter_limit = options.top_k or (1 if options.min_precision else np.inf)
        counts: Counter[tuple[str, bool]] = Counter()
        for card in (vocabulary.cards[column] for column in columns if column not in confirmed_columns):
            starter_count, own_count = counts[card.kind, False], counts[card.kind, True]
            has_room = starter_count + own_count < (options.top_k or np.inf)
            if has_room and (card.learned or starter_count < starter_limit) and self._is_selected(card.label):
                counts[card.kind, card.learned] += 1
                labels.append(card.label)
        rejected = KeywordSet(self._get_keyword(label) for label, is_accepted in feedback.items() if not is_accepted)
        revoked, out_of_scope = [], []
        for keyword in written:
            label = Label.from_levels("tag", keyword)
            if keyword in rejected or not select_labels([label], exclude=options.exclude):
                revoked.append(keyword)
            elif not self._is_selected(label):
                out_of_scope.append(keyword)
            elif self.rename_keyword(keyword) != keyword:
                revoked.append(keyword)
        selected = KeywordSet(map(self._get_keyword, filter(self._is_selected, labels)), out_of_scope)
        return Selection(selected - rejected, KeywordSet(revoked))

    def _is_selected(self, label: Label) -> bool:
        return bool(select_labels([label], self.options.include, self.options.exclude))

    def _get_keyword(self, label: Label) -> Keyword:
        """Return `label` as a keyword, in the model's spelling and under its branch if it has none of its own."""
        column = None if label.path else self.vocabulary.get_label_column(label)
        known = label if column is None else self.vocabulary.cards[column].label
        return tuple(level for name in known.levels for level in make_flat_keyword(name))

    def _format_names(self, columns: list[int]) -> str:
        """List the user's commonest labels, each with its minimum score, and count the others."""
        cards = self.vocabulary.cards
        own = sorted((column for column in columns if cards[column].learned), key=lambda column: -cards[column].count)
        texts = [
            cards[column].name + (f" ({self.min_scores[column]:.2f})" if np.isfinite(self.min_scores[column]) else "")
            for column in own[:_MAX_LISTED_NAMES]
        ]
        if len(own) > len(texts):
            texts.append(f"{len(own) - len(texts):,} more of yours")
        if len(columns) > len(own):
            texts.append(f"{len(columns) - len(own):,} of the starter's labels")
        return ", ".join(texts)


def _scale_odds(scores: FloatArray, factor: float) -> FloatArray:
    """Return the probabilities whose odds are `factor` times those of `scores`. A score above 1 is unchanged."""
    bounded = np.minimum(scores, 1)
    return np.where(scores > 1, scores, factor * bounded / (1 + (factor - 1) * bounded))
