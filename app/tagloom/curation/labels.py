"""The vocabulary as a whole: listing and editing it, and exporting people's labels as a table."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.atomic_io import compute_checksum, create_private_directory, stage_file, write_atomically
from tagloom.connectors.tables.cells import format_text_cell
from tagloom.curation.schemas import LabelSummary
from tagloom.errors import NotFoundError, UsageError
from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKind, escape_unstorable, fold_text
from tagloom.library import Edit, FeedbackGroup, Library, StoredOriginal, TermFields
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository

_TABLE_COLUMNS = "path", "id", "tags", "concepts", "rejected_tags", "rejected_concepts"
_EXPORT_BATCH_ROWS = 512


class ExportCounts(NamedTuple):
    """What `export_labels` wrote."""

    image_count: int
    thumbnail_count: int
    thumbnail_directory: Path


def list_labels(repository: ModelRepository, vocabulary: ServedVocabulary) -> list[LabelSummary]:
    """Return the labels of the served `vocabulary`, then those that only the library has."""
    counts, untrained = _count_labels(repository, vocabulary)
    return [
        *(_summarize_card(vocabulary, column, counts[column]) for column in range(len(vocabulary.cards))),
        *untrained,
    ]


def get_label(
    repository: ModelRepository, vocabulary: ServedVocabulary, name: str, kind: LabelKind | None = None
) -> LabelSummary:
    """Return the label that `name` is a spelling, path or synonym of, or raise `NotFoundError`."""
    counts, untrained = _count_labels(repository, vocabulary)
    column = find_label_column(vocabulary, name, kind)
    summaries = [] if column is None else [_summarize_card(vocabulary, column, counts[column])]
    summaries += [
        summary
        for summary in untrained
        if kind in {None, summary.kind} and fold_text(name) in map(fold_text, (summary.name, summary.label.full_name))
    ]
    if not summaries:
        raise NotFoundError(f"The vocabulary has no {kind or 'label'} named {name!r}.")
    return min(summaries, key=lambda summary: summary.origin == "starter" and not summary.library_count)


def find_label_column(vocabulary: ServedVocabulary, name: str, kind: LabelKind | None) -> int | None:
    """Return the index in `vocabulary.cards` for `name`. Without a `kind`, a concept precedes a tag."""
    return vocabulary.find_column(name) if kind is None else vocabulary.get_column(kind, name)


def apply_feedback(
    library: Library, vocabulary: ServedVocabulary, groups: Sequence[FeedbackGroup], kind: LabelKind | None = None
) -> Edit:
    """Like `Library.apply_feedback_groups`. Without a `kind`, a name that only `vocabulary` has keeps its kind."""

    def find_kind(label: Label) -> LabelKind | None:
        return None if (column := vocabulary.find_column(label.full_name)) is None else vocabulary.cards[column].kind

    return library.apply_feedback_groups(groups, kind, find_kind=find_kind)


def rename_label(
    library: Library, vocabulary: ServedVocabulary, old_name: str, new_name: str, kind: LabelKind | None = None
) -> Edit:
    """Rename a label of `library` or of `vocabulary`. If `new_name` exists, the two are merged."""
    return library.rename_label(old_name, new_name, kind, known=[card.label for card in vocabulary.cards])


def delete_label(library: Library, vocabulary: ServedVocabulary, name: str, kind: LabelKind | None = None) -> Edit:
    """Remove a label of `library` or of `vocabulary` from all images and from all future predictions."""
    return library.delete_label(name, kind, known=[card.label for card in vocabulary.cards])


def update_label(
    library: Library,
    vocabulary: ServedVocabulary,
    name: str,
    fields: TermFields,
    kind: LabelKind | None = None,
    new_name: str | None = None,
) -> Edit:
    """Set `fields` of a label of `library` or of `vocabulary`, which makes it a term, and optionally rename it."""
    if not fields and new_name is None:
        raise UsageError("Give at least one field to change.")
    return library.update_label(name, fields, kind, new_name=new_name, known=[card.label for card in vocabulary.cards])


def export_labels(library: Library, path: Path, progress: ProgressCallback = ignore_progress) -> ExportCounts:
    """Write every image's labels and rejections to `path` as a table that `train` reads.

    The table is tab-separated if `path` ends in `.tsv`, else comma-separated. An image that has no file, such as an
    upload, is represented by its thumbnail, written to a directory beside the table.
    """
    rows, thumbnail_directory = library.get_rows().tolist(), path.with_name(f"{path.stem}_images")
    image_count = thumbnail_count = 0
    # The byte order mark makes Excel read UTF-8.
    with stage_file(path) as staging_path, staging_path.open("w", encoding="utf-8-sig", newline="") as file:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        csv.writer(file, delimiter=delimiter).writerow(_TABLE_COLUMNS)
        # Quoting every cell stops a spreadsheet that splits at semicolons from finding a formula inside one.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        for batch in batched(rows, _EXPORT_BATCH_ROWS, strict=False):
            progress("Exporting", image_count, len(rows))
            originals = {original.id: original for original in library.get_originals(batch)}
            for entry in library.get_entries(batch).values():
                if (original := originals.get(entry.id)) is None:
                    continue
                if (image_path := _get_original_path(original)) is None:
                    name = compute_checksum(entry.id.encode())[:32] + ".jpg"
                    write_atomically(create_private_directory(thumbnail_directory) / name, original.thumbnail)
                    image_path = f"{thumbnail_directory.name}/{name}"
                    thumbnail_count += 1
                rejected = [label for label, is_accepted in entry.feedback.items() if not is_accepted]
                cells = [
                    _format_cell(labels, kind) for labels in (entry.labels, rejected) for kind in ("tag", "concept")
                ]
                writer.writerow([format_text_cell(image_path), format_text_cell(entry.id), *cells])
                image_count += 1
    return ExportCounts(image_count, thumbnail_count, thumbnail_directory)


def _count_labels(repository: ModelRepository, vocabulary: ServedVocabulary) -> tuple[Counter[int], list[LabelSummary]]:
    """Return the number of images for each column of `vocabulary`, and the labels that it does not serve."""
    counts, untrained = Counter[int](), []
    for label, count in (repository.library.count_by_label() if repository.has_library else {}).items():
        if (column := vocabulary.get_label_column(label)) is None or not vocabulary.allows_label(label):
            fields = {"kind": label.kind, "name": label.name, "path": label.path, "threshold": 1}
            untrained.append(LabelSummary.model_validate({**fields, "library_count": count, "trained": False}))
        else:
            counts[column] += count
    return counts, untrained


def _summarize_card(vocabulary: ServedVocabulary, column: int, count: int) -> LabelSummary:
    fields = dict(vocabulary.cards[column])
    if term := vocabulary.card_terms[column]:
        fields |= {"id": term.id, "synonyms": term.synonyms, "description": term.description, "group": term.group}
        fields |= {"in_vocabulary": True, "has_manual_threshold": term.threshold is not None}
    return LabelSummary(**fields, library_count=count, trained=True)


def _get_original_path(original: StoredOriginal) -> str | None:
    """Return the image's path, unless it has no file or the path is not valid Unicode."""
    path = str(original.path)
    return path if original.path and path == escape_unstorable(path) and original.path.is_file() else None


def _format_cell(labels: Iterable[Label], kind: str) -> str:
    """Return a JSON list, so that no label is split at a separator or evaluated as a formula."""
    items = [
        [*label.levels] if label.path or LEVEL_SEPARATOR in label.name else label.name
        for label in labels
        if label.kind == kind
    ]
    return json.dumps(items, ensure_ascii=False) if items else ""
