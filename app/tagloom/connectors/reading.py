"""The entry point: it tells the kinds of source apart, and validates the labels of all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.files.directory import ReadFilter, TagsFrom, read_directory
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.tables.list_files import read_list_file
from tagloom.connectors.tables.listing import remove_ignored_examples, remove_invalid_examples
from tagloom.errors import SourceError, UsageError
from tagloom.images import escape_path
from tagloom.images.exclusions import IgnorePatterns
from tagloom.labels import Label, validate_label
from tagloom.metadata.text import validate_encoding
from tagloom.progress import ProgressCallback, ignore_progress

READER_VERSION = 2
"""Part of every change token. It rises when unchanged files give other examples, so that they are read again."""


def read_source(
    path: Path,
    *,
    tags_from: TagsFrom = "keywords",
    encoding: str | None = None,
    ignore: Sequence[str] = (),
    provenance: ProvenanceIndex | None = None,
    should_read: ReadFilter | None = None,
    progress: ProgressCallback = ignore_progress,
) -> SourceListing:
    """List the examples of a directory, a table, a COCO file or a YOLO `data.yaml`.

    Args:
        path: The source.
        tags_from: For a directory, where the tags come from.
        encoding: The encoding of a table, of caption files, and of IPTC text that is not UTF-8.
        ignore: Glob patterns for the paths to leave out. See `IgnorePatterns`.
        provenance: The library's record of what `tagloom write` wrote, which is never returned as a label.
        should_read: For a directory, called before a photo is opened. The photos that it declines are not listed,
            nor are those of a test split. If it accepts a raw file and a JPEG that prove to be two photos, it is called
            again for each.
        progress: Receives the stage and the counts.

    Raises:
        SourceError: The source is unreadable or ambiguous. One bad file or row goes to `problems` instead.
    """
    validate_encoding(encoding)
    if path.is_dir():
        provenance = ProvenanceIndex() if provenance is None else provenance
        listing = read_directory(
            path.resolve(),
            tags_from,
            provenance=provenance,
            encoding=encoding,
            ignore=IgnorePatterns(ignore),
            should_read=should_read,
            progress=progress,
        )
    elif tags_from != "keywords" and path.exists():
        raise UsageError(f"--tags-from is for a directory, and {escape_path(path)} is a file that lists its own labels")
    else:
        try:
            listing = read_list_file(path.absolute(), encoding)
        except SourceError as error:
            raise SourceError(f"{escape_path(path)}: {error}") from error
        if ignore:
            remove_ignored_examples(listing, path.absolute().parent, IgnorePatterns(ignore))
        remove_invalid_examples(listing, progress)
    for index, example in enumerate(listing.examples):
        labels, rejected = (
            _select_valid(group, example.where, listing) for group in (example.labels, example.rejected)
        )
        if (labels, rejected) != (example.labels, example.rejected):
            listing.examples[index] = replace(example, labels=labels, rejected=rejected)
    return listing


def _select_valid(labels: Iterable[Label], location: str, listing: SourceListing) -> tuple[Label, ...]:
    valid_labels, first_error = [], None
    for label in labels:
        try:
            valid_labels.append(validate_label(label))
        except UsageError as error:
            first_error = first_error or error
    if first_error:
        listing.problems.append(f"{location}: a label is left out. {first_error}")
    return tuple(valid_labels)
