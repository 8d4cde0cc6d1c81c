"""What tables and COCO files share: they name images that may be elsewhere, missing, or listed twice."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from tagloom.connectors.examples import Example, SourceListing
from tagloom.images import escape_path, find_photos
from tagloom.progress import ProgressCallback

_SAMPLED_NAME_COUNT = 50
# Label Studio prefixes the name of an uploaded file with eight hexadecimal digits.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")


def normalize_separators(name: str) -> str:
    """Return a listed file name with forward slashes, which is the default id."""
    return name.replace("\\", "/")


def locate_file(directory: Path, name: str) -> Path:
    """Return the file that `name` lists in `directory`. Windows writes backslashes, and macOS decomposes accents."""
    normalized = normalize_separators(name)
    spellings = [name, normalized, unicodedata.normalize("NFC", normalized), unicodedata.normalize("NFD", normalized)]
    if normalized.startswith(("file:/", "~/")):
        spellings.append(os.path.expanduser(unquote(re.sub("^file:/+", "/", normalized))))  # noqa: PTH111
    paths = [directory / spelling for spelling in dict.fromkeys(spellings)]
    return next((path for path in paths if len(paths) > 1 and path.is_file()), directory / normalized)


def find_image_directory(list_path: Path, names: Sequence[str]) -> Path:
    """Return the directory, near the list at `list_path`, that holds the most of a sample of `names`.

    `annotations/instances_val2017.json` goes with `val2017/`, and CVAT's `instances_day_1.json` with `images/day_1/`.
    """
    words = list_path.stem.split("_")
    subsets = ["_".join(words[index:]) for index in range(len(words))]
    bases = list_path.parent, list_path.parent.parent
    subdirectories = ["", *(name for subset in subsets for name in (subset, f"images/{subset}"))]
    candidates = [base / name for base in bases for name in subdirectories]
    candidates += [base / name for base in bases for name in ("images", "data")]
    sample = names[:: max(1, len(names) // _SAMPLED_NAME_COUNT)]
    return max(candidates, key=lambda directory: sum(locate_file(directory, name).is_file() for name in sample))


def relocate_by_base_name(listing: SourceListing, root: Path) -> None:
    """Find under `root` the images whose listed directory is wrong, where the base name leaves no doubt.

    A directory is wrong if it holds none of the images listed in it. Beside others that exist, an image is missing.
    """
    correct_directories = {example.path.parent for example in listing.examples if example.path.is_file()}
    misplaced = [index for index, item in enumerate(listing.examples) if item.path.parent not in correct_directories]
    if not misplaced:
        return
    listed_paths = {os.path.normpath(example.path) for example in listing.examples}
    files_by_name = defaultdict(list)
    for path in (path for photo in find_photos(root) for path in photo.files):
        if os.path.normpath(path) not in listed_paths:
            files_by_name[unicodedata.normalize("NFC", path.name)].append(path)
    claims: dict[Path, list[int]] = defaultdict(list)
    for index in misplaced:
        example = listing.examples[index]
        matches = _match_base_name(example.id, files_by_name)
        if len(matches) == 1:
            claims[matches[0]].append(index)
        elif matches:
            names = " or ".join(escape_path(path) for path in matches[:2])
            listing.problems.append(f"{example.where}: {example.id} is ambiguous: it could be {names}")
    for path, indexes in claims.items():
        if len({listing.examples[index].id for index in indexes}) == 1:
            for index in indexes:
                listing.examples[index] = replace(listing.examples[index], path=path)


def _match_base_name(name: str, files_by_name: dict[str, list[Path]]) -> list[Path]:
    """Return the files with the base name of `name` that also share the most of its last directories."""
    # Label Studio lists local files as `/data/local-files/?d=directory/a%20b.jpg`, and cloud files as signed URLs.
    for spelling in (name, unquote(name.rpartition("?d=")[2].partition("?")[0])):
        *directories, base_name = PurePosixPath(unicodedata.normalize("NFC", spelling)).parts or [""]
        matches = files_by_name.get(base_name) or files_by_name.get(_UPLOAD_PREFIX.sub("", base_name), [])
        for depth, directory in enumerate(reversed(directories), start=2):
            if not (closer := [path for path in matches if path.parts[-depth:][0] == directory]):
                break
            matches = closer
        if matches:
            return matches
    return []


def remove_invalid_examples(listing: SourceListing, progress: ProgressCallback) -> None:
    """Report and remove each missing or repeated image. Test rows never change what training sees."""
    examples_by_path: dict[str, Example] = {}
    locations_by_id: dict[str, str] = {}
    for done_count, example in enumerate(listing.training + listing.test, start=1):
        progress("Reading the list", done_count, len(listing.examples))
        path = os.path.normpath(example.path)
        if first := examples_by_path.get(path):
            outcome = "its labels are added there" if first.split == example.split else "it cannot also test"
            listing.problems.append(f"{example.where}: {escape_path(example.path)} repeats {first.where}; {outcome}")
            if first.split == example.split:
                labels = tuple(dict.fromkeys(first.labels + example.labels))
                rejected = tuple(dict.fromkeys(first.rejected + example.rejected))
                examples_by_path[path] = replace(first, labels=labels, rejected=rejected)
        elif example.id in locations_by_id:
            other_location = locations_by_id[example.id]
            listing.problems.append(f"{example.where}: skipped, because {other_location} has the id {example.id}")
            listing.skipped.add("repeated id", example.path)
        elif example.split == "train" and not example.path.is_file():
            listing.problems.append(f"{example.where}: there is no file {escape_path(example.path)}")
            listing.skipped.add("missing file", example.path)
        else:
            examples_by_path[path] = example
            locations_by_id[example.id] = example.where
    listing.examples = list(examples_by_path.values())
