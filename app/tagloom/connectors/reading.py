"""The entry point: it tells the kinds of source apart, and validates the labels of all of them."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.files.directory import ReadFilter, TagsFrom, read_directory
from tagloom.connectors.label_lists import read_text_file
from tagloom.connectors.tables.coco import read_coco
from tagloom.connectors.tables.listing import remove_invalid_examples
from tagloom.connectors.tables.table import WORKBOOK_SIGNATURES, read_delimited_table, read_workbook
from tagloom.errors import SourceError, UsageError
from tagloom.images import escape_path
from tagloom.labels import Label, validate_label
from tagloom.metadata.provenance import ProvenanceIndex
from tagloom.metadata.text import validate_encoding
from tagloom.progress import ProgressCallback, ignore_progress


def read_source(
    path: Path,
    *,
    tags_from: TagsFrom = "keywords",
    encoding: str | None = None,
    provenance: ProvenanceIndex | None = None,
    should_read: ReadFilter | None = None,
    progress: ProgressCallback = ignore_progress,
) -> SourceListing:
    """List the examples of a directory, a table, a workbook or a COCO file.

    Args:
        path: The source.
        tags_from: For a directory, where the tags come from.
        encoding: The encoding of a table, of caption files, and of IPTC text that is not UTF-8.
        provenance: The library's record of what `tagloom write` wrote, which is never returned as a label.
        should_read: For a directory, called before a photo is opened. The photos that it declines are not listed.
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
            should_read=should_read,
            progress=progress,
        )
    elif tags_from != "keywords" and path.exists():
        raise UsageError(f"--tags-from is for a directory, and {escape_path(path)} is a file that lists its own labels")
    else:
        try:
            listing = _read_list_file(path.absolute(), encoding)
        except SourceError as error:
            raise SourceError(f"{escape_path(path)}: {error}") from error
        remove_invalid_examples(listing, progress)
    for index, example in enumerate(listing.examples):
        labels, rejected = (
            _select_valid(group, example.where, listing) for group in (example.labels, example.rejected)
        )
        if (labels, rejected) != (example.labels, example.rejected):
            listing.examples[index] = replace(example, labels=labels, rejected=rejected)
    return listing


def _read_list_file(path: Path, encoding: str | None) -> SourceListing:
    if _is_workbook(path):
        return read_workbook(path)
    text = read_text_file(path, encoding)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    return read_coco(text, path) if is_json else read_delimited_table(text, path)


def _is_workbook(path: Path) -> bool:
    """A pipe is never a workbook, and must not be read twice."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(4) in WORKBOOK_SIGNATURES
    except OSError:
        return False  # Reading the text reports the cause.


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
