"""A directory of photos, labelled by keywords, directory names or caption files, and by a data set's annotations."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from tagloom.connectors.examples import Example, SourceListing, get_directory_prefixes
from tagloom.connectors.files.annotations import (
    ANNOTATION_SUFFIXES,
    AnnotationFiles,
    AnnotationReader,
    DataSetError,
    make_missing_classes_error,
)
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.label_lists import decode_text, infer_separator, parse_labels, read_small_file
from tagloom.connectors.splits import Split, find_split_directories
from tagloom.connectors.tables.yolo import has_boxes
from tagloom.errors import SourceError
from tagloom.images import DiscoveryReport, Photo, escape_path
from tagloom.images.discovery import find_candidates
from tagloom.images.exclusions import IgnorePatterns
from tagloom.images.grouping import verify_photo
from tagloom.images.photo import split_name
from tagloom.labels import Label
from tagloom.metadata.fields import KeywordSet, make_flat_keyword
from tagloom.progress import ProgressCallback

type TagsFrom = Literal["keywords", "folders", "text"]
type ReadFilter = Callable[[str, Sequence[Path]], bool]
"""Given a photo's id and all the files that its example depends on, the image first, returns whether to read it."""

_MAX_CAPTION_BYTES = 2**20
_PROGRESS_INTERVAL = 100
_CAPTION_WARNING = "its caption has several words and no separator, so it is one tag. Separate tags with commas"


class _Entry(NamedTuple):
    """A photo that is to be read."""

    id: str
    photo: Photo
    split: Split
    annotation_files: AnnotationFiles | None


@dataclass(slots=True)
class _DeferringReport(DiscoveryReport):
    """Sets aside the files that may annotate a photo in another directory, which are not left out if they do."""

    deferred: list[Path] = field(default_factory=list)

    def add(self, reason: str, path: Path) -> None:
        if reason == "not an image" and split_name(path.name)[1] in ANNOTATION_SUFFIXES:
            self.deferred.append(path)
        else:
            super().add(reason, path)


def read_directory(
    root: Path,
    tags_from: TagsFrom,
    *,
    provenance: ProvenanceIndex,
    encoding: str | None,
    ignore: IgnorePatterns,
    should_read: ReadFilter | None,
    progress: ProgressCallback,
) -> SourceListing:
    """Read the photos under `root`, a resolved path. See `read_source` for the parameters."""
    reader = _DirectoryReader(root, tags_from, encoding, ignore, progress)
    entries = list(reader.iter_entries(should_read))
    for entry in entries:
        reader.listing.examples.append(reader.read_example(entry, provenance))
        progress("Reading keywords", len(reader.listing.examples), len(entries))
    reader.report_doubts()
    return reader.listing


class _DirectoryReader:
    """Walks `root` when it is created, and accounts for everything but the examples in `listing`."""

    def __init__(
        self, root: Path, tags_from: TagsFrom, encoding: str | None, ignore: IgnorePatterns, progress: ProgressCallback
    ) -> None:
        self._root, self._tags_from, self._encoding = root, tags_from, encoding
        self._prefix_length = len(root.as_posix().rstrip("/")) + 1
        self.listing = SourceListing(escape_path(root))
        self._warned_ids: dict[str, list[str]] = defaultdict(list)
        self._captions: dict[str, str] = {}

        report = _DeferringReport()
        self._candidates: list[tuple[str, Photo]] = []
        for photo_count, photo in enumerate(find_candidates(root, report, ignore)):
            self._candidates.append((self._get_id(photo.path), photo))
            if photo_count % _PROGRESS_INTERVAL == 0:
                progress("Finding photos", photo_count + 1, 0)
        self._record_report(report)
        self._other_paths = report.deferred
        self._annotations = AnnotationReader(root, report.deferred, encoding, self.listing)
        self._splits, doubts = find_split_directories({id[: id.rfind("/") + 1] for id, _ in self._candidates})
        self.listing.problems += doubts

    def _get_id(self, path: Path) -> str:
        """Return `path` relative to the root, by slicing: `Path.relative_to` would dominate an idle scan."""
        return escape_path(path.as_posix()[self._prefix_length :])

    def _record_report(self, report: DiscoveryReport) -> None:
        self.listing.skipped = DiscoveryReport(report.counts, report.examples, report.errors, report.excluded)
        for directory, message in report.errors:
            if directory == self._root:
                raise SourceError(f"{self.listing.name}: {message}")
            self.listing.unreadable.append(f"{self._get_id(directory)}/")
            self.listing.problems.append(f"{self.listing.unreadable[-1]}: {message}")
        for id in map(self._get_id, report.excluded):
            self.listing.excluded |= {id, f"{id}/"}

    def iter_entries(self, should_read: ReadFilter | None) -> Iterator[_Entry]:
        """Yield the photos to read. No file of a photo is opened unless `should_read` accepts it."""
        for candidate_id, candidate in self._candidates:
            entry = self._make_entry(candidate_id, candidate)
            if should_read and entry.split == "test":
                self.listing.skipped.add("image of the test split", candidate.path)
                self.listing.excluded.add(candidate_id)
            elif should_read is None or should_read(entry.id, self._get_input_files(entry)):
                yield from self._iter_verified_entries(entry, should_read)
        for path in self._other_paths:
            if path not in self._annotations.used_paths:
                self.listing.skipped.add("not an image", path)

    def _iter_verified_entries(self, candidate: _Entry, should_read: ReadFilter | None) -> Iterator[_Entry]:
        for photo in verify_photo(candidate.photo):
            if photo == candidate.photo:
                yield candidate
                continue
            entry = self._make_entry(self._get_id(photo.path), photo)
            # The filter already has the answer for a photo whose files are the same.
            is_offered = photo.files == candidate.photo.files
            if should_read is None or is_offered or should_read(entry.id, self._get_input_files(entry)):
                yield entry

    def _make_entry(self, id: str, photo: Photo) -> _Entry:
        files = None if self._tags_from == "folders" else self._annotations.find_files(photo)
        is_test = bool(self._splits) and "test" in (self._splits.get(prefix) for prefix in get_directory_prefixes(id))
        is_test = is_test or (files is not None and self._annotations.is_test_photo(photo))
        return _Entry(id, photo, "test" if is_test else "train", files)

    def _get_input_files(self, entry: _Entry) -> list[Path]:
        photo = entry.photo
        captions = photo.find_sidecars(".txt")[:1] if self._tags_from == "text" else []
        annotations = entry.annotation_files.paths if entry.annotation_files else []
        return [*photo.files, *photo.find_sidecars(".xmp"), *captions, *annotations]

    def read_example(self, entry: _Entry, provenance: ProvenanceIndex) -> Example:
        keywords = PhotoKeywords.read(entry.photo, provenance, encoding=self._encoding)
        labels, errors, warnings = self._read_tags(entry, keywords)
        rejected = keywords.get_removed_keywords().to_labels()
        example = Example(
            entry.id, entry.photo.path, labels, entry.split, entry.id, keywords.capture, keywords.size, rejected
        )
        if entry.annotation_files:
            example, annotation_errors = self._annotations.add_annotations(example, entry.annotation_files)
            errors = [*errors, *annotation_errors]
        if errors:
            self.listing.problems += [f"{entry.id}: {error}" for error in errors]
            self.listing.unreadable.append(entry.id)
        for warning in dict.fromkeys(warnings):
            self._warned_ids[warning].append(entry.id)
        return example

    def _read_tags(
        self, entry: _Entry, keywords: PhotoKeywords
    ) -> tuple[tuple[Label, ...], Sequence[str], Sequence[str]]:
        """Return the tags that `tags_from` selects, the errors that leave them unknown, and any warnings."""
        if self._tags_from == "keywords":
            return keywords.get_user_keywords().to_labels(), keywords.problems, keywords.warnings
        if self._tags_from == "folders":
            # Flat, not a hierarchy: `2023/beach` and `2024/beach` are the same beach.
            prefixes = [prefix for prefix in get_directory_prefixes(entry.id) if prefix not in self._splits]
            return KeywordSet(make_flat_keyword(prefix.split("/")[-2]) for prefix in prefixes).to_labels(), (), ()
        if not (path := next(iter(entry.photo.find_sidecars(".txt")), None)):
            return (), (), ()
        try:
            labels, warnings = self._read_caption(entry, path)
        except DataSetError:
            raise
        except SourceError as error:
            return (), [f"its text file {escape_path(path.name)}: {error}"], ()
        return labels, (), warnings

    def _read_caption(self, entry: _Entry, path: Path) -> tuple[tuple[Label, ...], list[str]]:
        """Return the labels in `photo.jpg.txt` or `photo.txt`, and any warning."""
        text = decode_text(read_small_file(path, _MAX_CAPTION_BYTES), self._encoding).strip()
        if has_boxes(text):
            if not (entry.annotation_files and entry.annotation_files.classes):
                raise make_missing_classes_error(path)
            return (), []
        separator, doubt = infer_separator([text])
        if separator:
            return parse_labels(text, "tag", separator), []
        self._captions.setdefault(text, entry.id)
        return parse_labels(text, "tag"), [_CAPTION_WARNING] if doubt else []

    def report_doubts(self) -> None:
        """Add one message for each warning: a whole collection usually has the same one."""
        # Only changed captions are read, so their labels must not depend on the others. These only raise a doubt.
        texts = list(self._captions)
        if not self._warned_ids.get(_CAPTION_WARNING) and (doubt := infer_separator(texts)[1]):
            text = texts[doubt.text_index]
            warning = f"its caption {text[:80]!r} is one tag, although other captions list its parts. Use commas"
            self._warned_ids[warning].append(self._captions[text])
        for warning, (first_id, *other_ids) in self._warned_ids.items():
            others = f" and {len(other_ids):,} more" if other_ids else ""
            self.listing.problems.append(f"{first_id}{others}: {warning}")
