"""A directory of photos, tagged by their keywords, by the directories above them, or by caption files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from tagloom.connectors.examples import Example, SourceListing
from tagloom.connectors.label_lists import has_separator, is_space_separated, parse_labels, read_text_file
from tagloom.errors import SourceError
from tagloom.images import Photo, escape_path, find_photos
from tagloom.labels import Label
from tagloom.metadata.fields import KeywordSet, make_flat_keyword
from tagloom.metadata.photo_keywords import PhotoKeywords
from tagloom.metadata.provenance import ProvenanceIndex
from tagloom.progress import ProgressCallback

type TagsFrom = Literal["keywords", "folders", "text"]
type ReadFilter = Callable[[str, Sequence[Path]], bool]
"""Given a photo's id and all the files that its example depends on, the image first, returns whether to read it."""

_MAX_CAPTION_BYTES = 2**20
_MIN_AMBIGUOUS_WORD_COUNT = 3
_PROGRESS_INTERVAL = 100
_CAPTION_WARNING = "its caption has several words and no separator, so it is one tag. Separate tags with commas"


def read_directory(
    root: Path,
    tags_from: TagsFrom,
    *,
    provenance: ProvenanceIndex,
    encoding: str | None,
    should_read: ReadFilter | None,
    progress: ProgressCallback,
) -> SourceListing:
    """Read the photos under `root`, a resolved path. See `read_source` for the parameters."""
    listing = SourceListing(escape_path(root))
    photos: list[tuple[str, Photo]] = []
    for photo_count, photo in enumerate(find_photos(root, skipped=listing.skipped)):
        photo_id = _get_id(photo.path, root)
        if should_read is None or should_read(photo_id, _get_input_files(photo, tags_from)):
            photos.append((photo_id, photo))
        if photo_count % _PROGRESS_INTERVAL == 0:
            progress("Finding photos", photo_count + 1, 0)
    for directory, message in listing.skipped.errors:
        if directory == root:
            raise SourceError(f"{listing.name}: {message}")
        listing.unreadable.append(f"{_get_id(directory, root)}/")
        listing.problems.append(f"{listing.unreadable[-1]}: {message}")

    warned_ids: dict[str, list[str]] = defaultdict(list)
    for photo_id, photo in photos:
        keywords = PhotoKeywords.read(photo, provenance, encoding=encoding)
        errors: Sequence[str] = ()
        warnings: Sequence[str] = ()
        if tags_from == "keywords":
            labels, errors, warnings = keywords.get_user_keywords().to_labels(), keywords.problems, keywords.warnings
        elif tags_from == "folders":
            # Flat, not a hierarchy: `2023/beach` and `2024/beach` are the same beach.
            labels = KeywordSet(map(make_flat_keyword, photo_id.split("/")[:-1])).to_labels()
        else:
            try:
                labels, warnings = _read_caption(photo, encoding)
            except SourceError as error:
                labels, errors = (), [str(error)]
        listing.problems += [f"{photo_id}: {error}" for error in errors]
        listing.unreadable += [photo_id] * bool(errors)
        for warning in dict.fromkeys(warnings):
            warned_ids[warning].append(photo_id)
        rejected = keywords.get_removed_keywords().to_labels()
        listing.examples.append(
            Example(photo_id, photo.path, labels, "train", photo_id, keywords.capture, keywords.size, rejected)
        )
        progress("Reading keywords", len(listing.examples), len(photos))
    # One message for each warning: a whole collection usually has the same one.
    for warning, (first_id, *other_ids) in warned_ids.items():
        listing.problems.append(f"{first_id}{f' and {len(other_ids):,} more' if other_ids else ''}: {warning}")
    return listing


def _get_id(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, by slicing: `Path.relative_to` would dominate a scan of unchanged files."""
    return escape_path(path.as_posix()[len(root.as_posix().rstrip("/")) + 1 :])


def _get_input_files(photo: Photo, tags_from: TagsFrom) -> list[Path]:
    captions = photo.find_sidecars(".txt")[:1] if tags_from == "text" else []
    return [*photo.files, *photo.find_sidecars(".xmp"), *captions]


def _read_caption(photo: Photo, encoding: str | None) -> tuple[tuple[Label, ...], list[str]]:
    """Return the labels in `photo.jpg.txt` or else `photo.txt`, and any warning."""
    path = next(iter(photo.find_sidecars(".txt")), None)
    if path is None:
        return (), []
    try:
        if not path.is_file() or path.stat().st_size > _MAX_CAPTION_BYTES:
            raise SourceError(f"it is not a file of at most {_MAX_CAPTION_BYTES:,} bytes")
        text = read_text_file(path, encoding).strip()
        split_on_spaces = is_space_separated([text])
        is_ambiguous = not (split_on_spaces or has_separator(text)) and len(text.split()) >= _MIN_AMBIGUOUS_WORD_COUNT
        return parse_labels(text, "tag", split_on_spaces=split_on_spaces), [_CAPTION_WARNING] * is_ambiguous
    except SourceError as error:
        raise SourceError(f"its text file {escape_path(path.name)}: {error}") from error
