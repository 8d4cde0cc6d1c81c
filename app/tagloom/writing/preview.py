"""What `write` would do to the library's photos, by label: a dry run through the same runner."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.files.provenance import get_record_path
from tagloom.connectors.files.target import FilesTarget
from tagloom.connectors.stored import StoredItem, StoredTarget
from tagloom.connectors.target import Outcome, TargetOptions
from tagloom.labels import Label, LabelKind, fold_text
from tagloom.library import LibraryEntry
from tagloom.metadata.fields import Keyword
from tagloom.writing.policy import WriteOptions, WritePolicy
from tagloom.writing.runner import LossyWriteError, write_labels
from tagloom.writing.skip_cache import read_written_labels

_EXAMPLE_COUNT = 12
_FEEDBACK_REASON = "Only the photos on which feedback accepts it get it."


class LabelPreview(BaseModel):
    """What `tagloom write` would do with one label. The lists of ids are complete only for a single label."""

    label: str
    kind: LabelKind
    writable: bool
    reason: str | None = Field(description="Why its predictions are withheld.")
    precision: float | None = Field(description="The lower bound of its own precision interval, if it has one.")
    min_score: float | None = Field(description="The score from which it is written.")
    count: int = Field(description="The photos that gain it.")
    ids: list[str] = Field(description="The first of them, best first.")
    scores: list[float]
    removed_count: int = Field(description="The photos from which it is taken back.")
    removed_ids: list[str]
    withheld_count: int = Field(description="The photos that lack it and accept it at a score too low for writing.")
    withheld_ids: list[str]


class WritePreview(BaseModel):
    """What `tagloom write` would do. Writable labels come first."""

    model: str
    image_count: int = Field(description="The photos that gain or lose a label.")
    added_count: int
    removed_count: int
    estimated_count: int = Field(description="The photos without a readable file, judged by their last import.")
    skipped: dict[str, int] = Field(description="Why `write` would refuse a photo -> the number of such photos.")
    warning: str | None = Field(description="Why `write` would stop.")
    labels: list[LabelPreview]


def build_preview(
    tagger: Tagger,
    rows: Sequence[int],
    options: WriteOptions | None = None,
    *,
    label: str | None = None,
    kind: LabelKind | None = None,
) -> WritePreview:
    """Return the changes to the library's `rows`. With `label`, list only that one, of `kind`, and all of its ids."""
    policy, entries = WritePolicy(tagger, options), list(tagger.repository.library.get_entries(rows).values())
    dry_run = _DryRun(policy, entries)
    scores, withheld = _score_entries(policy, entries, dry_run.added)
    vocabulary, limit = policy.vocabulary, None if label else _EXAMPLE_COUNT
    candidates = [card.label for card in vocabulary.cards if card.learned]
    previews = []
    for candidate in dict.fromkeys([*candidates, *dry_run.added, *dry_run.removed, *withheld]):
        names = {fold_text(candidate.name), fold_text(candidate.full_name)}
        if (label and fold_text(label) not in names) or kind not in {None, candidate.kind}:
            continue
        column = vocabulary.get_label_column(candidate)
        interval = None if column is None else vocabulary.cards[column].precision_interval
        reason = "The model does not have it." if column is None else policy.get_reason(column)
        # A label that the model lacks is written because feedback accepts it.
        added = sorted((-scores.get((candidate, id), 1.0), id) for id in dry_run.added[candidate])
        previews.append(
            LabelPreview(
                label=candidate.name,
                kind=candidate.kind,
                writable=bool(added) or not reason,
                reason=f"{reason} {_FEEDBACK_REASON}" if reason and added else reason,
                precision=interval[0] if interval else None,
                min_score=None if reason else float(policy.min_scores[column]),
                count=len(added),
                ids=[id for _, id in added[:limit]],
                scores=[-score for score, _ in added[:limit]],
                removed_count=len(dry_run.removed[candidate]),
                removed_ids=sorted(dry_run.removed[candidate])[:limit],
                withheld_count=len(withheld[candidate]),
                withheld_ids=[id for _, id in sorted(withheld[candidate])[:limit]],
            )
        )
    return WritePreview(
        model=tagger.model.version,
        image_count=len(set().union(*dry_run.added.values(), *dry_run.removed.values())),
        added_count=sum(map(len, dry_run.added.values())),
        removed_count=sum(map(len, dry_run.removed.values())),
        estimated_count=dry_run.estimated_count,
        skipped=dry_run.error_counts,
        warning=dry_run.warning,
        labels=sorted(previews, key=lambda preview: (not preview.writable, -preview.count, -preview.withheld_count)),
    )


class _DryRun:
    """A dry run over `entries`: on its files for each that has them here, and else on what the library knows."""

    def __init__(self, policy: WritePolicy, entries: Sequence[LibraryEntry]) -> None:
        self.added: dict[Label, set[str]] = defaultdict(set)
        self.removed: dict[Label, set[str]] = defaultdict(set)
        self.error_counts: Counter[str] = Counter()
        self.warning: str | None = None
        self._policy, repository = policy, policy.tagger.repository
        images = repository.library.sources.get_images()
        self._entries: dict[str, LibraryEntry] = {}
        paths, items = [], []
        for entry in entries:
            if (image := images.get(entry.id)) and image.path and os.access(image.path, os.R_OK):
                paths.append(Path(os.fsdecode(image.path)))
                self._entries[get_record_path(paths[-1])] = entry
            elif image:
                items.append(StoredItem(f"row {entry.row}", entry.id, entry, image.fingerprint))
                self._entries[items[-1].key] = entry
        self.estimated_count = len(items)
        with FilesTarget(paths, repository, TargetOptions(dry_run=True)) as files:
            self._count_outcomes(write_labels(files, policy))
        if items:
            stored = StoredTarget(repository.library, items, read_written_labels(repository.library))
            self._count_outcomes(write_labels(stored, policy))

    def _count_outcomes(self, outcomes: Iterator[Outcome]) -> None:
        try:
            for outcome in outcomes:
                if outcome.error:
                    self.error_counts[outcome.error] += 1
                elif outcome.edits and (entry := self._entries.get(outcome.item.key)):
                    for keywords, ids in ((outcome.added, self.added), (outcome.removed, self.removed)):
                        for keyword in keywords:
                            ids[self._find_label(keyword, entry)].add(entry.id)
        except LossyWriteError as error:
            self.warning = str(error)

    def _find_label(self, keyword: Keyword, entry: LibraryEntry) -> Label:
        """A keyword has no kind. It stands for the user's label, before one that only the starter has."""
        cards = [self._policy.vocabulary.cards[column] for column in self._policy.find_columns(keyword)]
        labels = [card.label for card in sorted(cards, key=lambda card: (not card.learned, card.kind != "tag"))]
        labels += [label for label in entry.feedback if label.levels == keyword]
        return labels[0] if labels else Label.from_levels("tag", keyword)


def _score_entries(
    policy: WritePolicy, entries: Sequence[LibraryEntry], added: dict[Label, set[str]]
) -> tuple[dict[tuple[Label, str], float], dict[Label, list[tuple[float, str]]]]:
    """Return the score of each label and id in `added`, and by label the negated score and id where it is withheld."""
    vocabulary, library, by_row = (
        policy.vocabulary,
        policy.tagger.repository.library,
        {item.row: item for item in entries},
    )
    labels = [card.label for card in vocabulary.cards]
    scores, withheld = {}, defaultdict(list)
    for rows, features in library.iter_features(policy.tagger.extractor.keys, list(by_row)):
        batch = [by_row[row] for row in rows.tolist()]
        model_scores = vocabulary.predict_scores(features, captures=[entry.capture for entry in batch])
        decisions = vocabulary.decide_labels(model_scores, [entry.feedback for entry in batch])
        for index, column in zip(*np.nonzero(decisions.accepted), strict=True):
            label, entry, score = labels[column], batch[index], float(decisions.scores[index, column])
            if entry.id in added.get(label, ()):
                scores[label, entry.id] = score
            elif score < policy.min_scores[column] and all(other.key != label.key for other in entry.labels):
                withheld[label].append((-score, entry.id))
    return scores, withheld
