"""Which of a model's labels are reliable enough to write into a user's collection."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from tagloom.annotation.tagger import PhotoInputs, Tagger
from tagloom.annotation.vocabulary import Feedback
from tagloom.atomic_io import compute_checksum
from tagloom.labels import LABEL_KINDS, Label, fold_text
from tagloom.metadata.fields import Keyword, KeywordSet, make_flat_keyword
from tagloom.metadata.selection import select_labels
from tagloom.model import LabelCard

DEFAULT_MIN_PRECISION = 0.8

# A label scored from its name has no measured precision. Its runners-up are mostly look-alikes, such as `reindeer`
# beside `elk`, so only the best one of each kind is written, and only at a high score.
_STARTER_MIN_SCORE = 0.7
_STARTER_TOP_K = 1
_MAX_LISTED_NAMES = 100


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """The options of `write` that select labels.

    Attributes:
        min_precision: The required lower bound of a label's precision interval. 0 admits every accepted label.
        min_score: The score that a label needs in addition to being accepted.
        top_k: The maximum number of labels of each kind for one photo.
        include: If not empty, the only labels and branches to write.
        exclude: The labels and branches not to write.
    """

    min_precision: float = DEFAULT_MIN_PRECISION
    min_score: float | None = None
    top_k: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class LabelDecision:
    """Whether one label may be written.

    Attributes:
        card: The label.
        writable: Whether it is written where it is accepted and reaches `min_score`.
        reason: Why it is withheld; None if it is writable.
        min_score: The score from which it is written.
        precision: The lower bound of its precision interval; None for a starter label.
        uses_starter_rule: Whether it is written only as a photo's best label of its kind.
    """

    card: LabelCard
    writable: bool
    reason: str | None
    min_score: float
    precision: float | None
    uses_starter_rule: bool = False

    @property
    def score_floor(self) -> float:
        """The score required beyond acceptance, which a descendant or a merge can give below the threshold."""
        return self.min_score if self.min_score > self.card.threshold else 0.0


class KeywordSelection(NamedTuple):
    """The keywords to write to one photo, and those that its feedback rejects."""

    keywords: KeywordSet
    rejected: KeywordSet


class WritePolicy:
    """Selects the labels to write, from the model of `tagger` under their current names.

    Names, years and marks such as `to print` cannot be seen in a picture, so their precision is low and they are
    withheld. A starter label that the user has begun to teach keeps the starter's rule until its examples show that it
    is more or less precise than required, so that teaching a label never stops it from being written.

    Attributes:
        decisions: One for each of `tagger.get_vocabulary().cards`.
        checksum: Differs between two policies that could select differently.
    """

    def __init__(self, tagger: Tagger, options: WriteOptions | None = None) -> None:
        self._model, self._vocabulary = tagger.model, tagger.get_vocabulary()
        self._options = options or WriteOptions()
        self._mapping = tagger.repository.get_label_mapping(None)
        starter = self._model.starter
        starter_labels = (self._mapping.apply(label) or label for label in (starter.labels if starter else ()))
        self._starter_names = {fold_text(label.leaf) for label in starter_labels}
        # A keyword has no kind, so a starter concept is withheld with the user's imprecise tag of the same name.
        self._imprecise_names = {
            fold_text(card.label.leaf)
            for card in self._vocabulary.cards
            if card.precision_interval and card.precision_interval[1] < self._options.min_precision
        }
        self.decisions = [self._decide(card) for card in self._vocabulary.cards]
        self._min_scores = np.array(
            [item.score_floor if item.writable else np.inf for item in self.decisions], np.float32
        )
        names = [(card.kind, card.name, card.path) for card in self._vocabulary.cards]
        state = [self._model.version, tagger.extractor.keys, asdict(self._options), names, self._min_scores.tolist()]
        self.checksum = compute_checksum(json.dumps(state).encode())

    def select_for_photos(self, photos: Sequence[PhotoInputs]) -> list[KeywordSelection]:
        """Score `photos` as one batch, and select from each. A label that feedback accepts is always written."""
        if not photos:
            return []
        features = {block: np.concatenate([photo.features[block] for photo in photos]) for block in photos[0].features}
        model_scores = self._model.predict_scores(features, captures=[photo.capture for photo in photos])
        decisions = self._vocabulary.decide_labels(model_scores, [photo.feedback for photo in photos])
        selections = []
        for photo, scores, accepted in zip(photos, decisions.scores, decisions.accepted, strict=True):
            columns = np.flatnonzero(accepted & (scores >= self._min_scores))
            selections.append(
                self._select(columns[np.argsort(-scores[columns], kind="stable")].tolist(), photo.feedback)
            )
        return selections

    def rename_keyword(self, keyword: Keyword) -> Keyword | None:
        """Return the current name of a label written earlier, or None if it was deleted from the vocabulary."""
        if not self._mapping:
            return keyword
        labels = [Label.from_levels(kind, keyword) for kind in LABEL_KINDS]
        columns = (self._vocabulary.get_label_column(label) for label in labels)
        if any(
            column is not None and self._get_keyword(self.decisions[column].card.label) == keyword for column in columns
        ):
            return keyword
        for label in labels:
            if (renamed := self._mapping.apply(label)) != label:
                return None if renamed is None else self._get_keyword(renamed)
        return keyword

    def format_summary(self) -> str:
        """Return the labels that may be written, and the withheld ones grouped by reason."""
        options, writable = self._options, [decision for decision in self.decisions if decision.writable]
        lines = [f"{len(writable):,} of the model's {len(self.decisions):,} labels may be written."]
        if measured := [item for item in writable if item.card.learned and not item.uses_starter_rule]:
            lines.append(
                f"  With a precision of at least {options.min_precision:g} (--min-precision): {_format_names(measured)}"
            )
        starter_count = sum(not item.card.learned for item in writable)
        taught = [item for item in writable if item.card.learned and item.uses_starter_rule]
        groups = [f"the starter's {starter_count:,} labels"] * bool(starter_count) + [_format_names(taught)] * bool(
            taught
        )
        if any(item.uses_starter_rule for item in writable):
            min_score = _STARTER_MIN_SCORE if options.min_score is None else options.min_score
            lines.append(
                f"  Only as a photo's best {options.top_k or _STARTER_TOP_K} of a kind (--top-k), with a score of at "
                f"least {min_score:g} (--min-score): {' and '.join(groups)}"
            )
        elif groups:
            lines.append(f"  Wherever they are accepted: {groups[0]}")
        withheld: dict[str, list[LabelDecision]] = defaultdict(list)
        for decision in self.decisions:
            if decision.reason:
                withheld[decision.reason].append(decision)
        for reason, decisions in withheld.items():
            own = [decision for decision in decisions if decision.card.learned]
            names = [_format_names(own)] * bool(own)
            names += [f"{len(decisions) - len(own):,} of the starter's labels"] * (len(own) < len(decisions))
            lines.append(f"  Withheld. {reason.removesuffix('.')}: {' and '.join(names)}")
        return "\n".join(lines)

    def _decide(self, card: LabelCard) -> LabelDecision:
        required = self._options.min_precision
        lower_bound, upper_bound = card.precision_interval or (0.0, 1.0)
        has_starter_name = not card.learned or fold_text(card.label.leaf) in self._starter_names
        reason, uses_starter_rule = None, False
        if not self._is_included(card.label):
            reason = "Left out by --include or --exclude."
        elif (required == 0 and not self._model.is_starter) or (card.learned and lower_bound >= required):
            pass
        elif upper_bound < required or (not card.learned and fold_text(card.label.leaf) in self._imprecise_names):
            reason = f"The precision is below {required:g} (--min-precision)."
        elif has_starter_name and required <= DEFAULT_MIN_PRECISION:
            uses_starter_rule = True
        else:
            reason = f"There are too few examples to show a precision of {required:g} (--min-precision)."
        floor = self._options.min_score
        floor = (_STARTER_MIN_SCORE if uses_starter_rule else 0.0) if floor is None else floor
        precision = lower_bound if card.learned else None
        return LabelDecision(card, reason is None, reason, max(floor, card.threshold), precision, uses_starter_rule)

    def _select(self, columns: Iterable[int], feedback: Feedback) -> KeywordSelection:
        """Apply the limits on the number of labels to the passing `columns`, which are in descending order of score."""
        confirmed = [label for label, is_accepted in feedback.items() if is_accepted and self._is_included(label)]
        confirmed_columns = set(map(self._vocabulary.get_label_column, confirmed))
        candidates = [self.decisions[column] for column in columns if column not in confirmed_columns]
        labels = list(confirmed)
        for kind in LABEL_KINDS:
            of_kind = [decision for decision in candidates if decision.card.kind == kind]
            surplus: list[LabelDecision] = []
            for is_taught in (False, True):  # Their scores are calibrated separately, so they are ranked separately.
                ranked = [item for item in of_kind if item.uses_starter_rule and item.card.learned == is_taught]
                surplus += ranked[self._options.top_k or _STARTER_TOP_K :]
            labels += [decision.card.label for decision in of_kind if decision not in surplus][: self._options.top_k]
        rejected = (label for label, is_accepted in feedback.items() if not is_accepted)
        return KeywordSelection(
            KeywordSet(map(self._get_keyword, labels)), KeywordSet(map(self._get_keyword, rejected))
        )

    def _is_included(self, label: Label) -> bool:
        return bool(select_labels([label], self._options.include, self._options.exclude))

    def _get_keyword(self, label: Label) -> Keyword:
        """Return `label` as a keyword, in the model's spelling and under its branch if it has none of its own."""
        column = None if label.path else self._vocabulary.get_label_column(label)
        known = label if column is None else self._vocabulary.cards[column].label
        return tuple(level for name in known.levels for level in make_flat_keyword(name))


def _format_names(decisions: Sequence[LabelDecision]) -> str:
    """List the commonest labels first, each with its precision interval."""
    texts = []
    for decision in sorted(decisions, key=lambda decision: -decision.card.count)[:_MAX_LISTED_NAMES]:
        interval = decision.card.precision_interval
        texts.append(decision.card.name + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""))
    return ", ".join(texts) + (f" and {len(decisions) - len(texts):,} more" if len(decisions) > len(texts) else "")
