"""What tables and COCO files share: they name images that may be elsewhere, missing, or listed twice."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from tagloom.connectors.examples import Example, SourceListing
from tagloom.images import escape_path, find_photos
from tagloom.images.exclusions import IGNORED_REASON, IgnorePatterns
from tagloom.images.photo import IMAGE_SUFFIXES, split_name
from tagloom.progress import ProgressCallback

type FileLocator = Callable[[Path, str], Path]

_SAMPLED_NAME_COUNT = 50
# Label Studio prefixes the name of an uploaded file with eight hexadecimal digits.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")
# Names that say nothing of where the file is on this machine: Label Studio's, and URLs.
_SERVER_NAME = re.compile(r"/data/(?:upload|local-files)/|(?!file:)\w+:/")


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


def find_image_directory(list_path: Path, names: Sequence[str], locate: FileLocator = locate_file) -> Path:
    """Return the directory, near the list at `list_path`, that holds the most of a sample of `names`.

    `annotations/instances_val2017.json` goes with `val2017/`, and CVAT's `instances_day_1.json` with `images/day_1/`.
    """
    words = list_path.stem.split("_")
    subsets = ["_".join(words[index:]) for index in range(len(words))]
    bases = list_path.parent, list_path.parent.parent
    subdirectories = ["", *(name for subset in subsets for name in (subset, f"images/{subset}"))]
    candidates = [base / name for base in bases for name in subdirectories]
    candidates += [
        base / name for base in bases for name in ("images", "data", "JPEGImages", f"{list_path.stem}_images")
    ]
    sample = names[:: max(1, len(names) // _SAMPLED_NAME_COUNT)]
    return max(candidates, key=lambda directory: sum(locate(directory, name).is_file() for name in sample))


class _SuffixCompleter:
    """Finds the files of names that are listed without a suffix, as `image_id` columns do."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, list[str]]] = {}

    def find_files(self, directory: Path, name: str) -> list[Path]:
        """Return the file that `name` lists in `directory` or, if there is none, the images with that stem."""
        path = locate_file(directory, name)
        if split_name(path.name)[1] in IMAGE_SUFFIXES or path.is_file():
            return [path]
        if path.parent not in self._indexes:
            index = self._indexes.setdefault(path.parent, defaultdict(list))
            with suppress(OSError, ValueError):
                for file in sorted(path.parent.iterdir()):
                    if file.suffix.lower() in IMAGE_SUFFIXES:
                        index[unicodedata.normalize("NFC", file.stem)].append(file.name)
        names = self._indexes[path.parent].get(unicodedata.normalize("NFC", path.name), [])
        return [path.parent / file_name for file_name in names] or [path]

    def locate(self, directory: Path, name: str) -> Path:
        return self.find_files(directory, name)[0]


def locate_listed_images(listing: SourceListing, list_path: Path) -> None:
    """Resolve each listed name against the directory of `list_path` or, if that has none of them, a nearby one."""
    completer, names = _SuffixCompleter(), [str(example.path) for example in listing.examples]
    directory = list_path.parent
    if not any(completer.locate(directory, name).is_file() for name in names):
        directory = find_image_directory(list_path, names, completer.locate)
    for index, (example, name) in enumerate(zip(listing.examples, names, strict=True)):
        path, *others = completer.find_files(directory, name)
        if others:
            listing.problems.append(
                f"{example.where}: {name} is ambiguous: it could be {path.name} or {others[0].name}"
            )
        listing.examples[index] = replace(example, path=directory / name if others else path)
    # A name with an ordinary directory is never searched for: its disk may only be unmounted.
    has_no_directories = all("/" not in normalize_separators(name) or _SERVER_NAME.match(name) for name in names)
    if has_no_directories and not any(example.path.is_file() for example in listing.examples):
        relocate_by_base_name(listing, list_path.parent, names)


def relocate_by_base_name(listing: SourceListing, root: Path, names: Sequence[str]) -> None:
    """Find under `root` the images whose listed directory is wrong, where the base name leaves no doubt.

    A file in `root` itself comes before others of its name.
    A directory is wrong if it holds none of the images listed in it. Beside others that exist, an image is missing.
    `names` are the examples' file names as listed.
    """
    correct_directories = {example.path.parent for example in listing.examples if example.path.is_file()}
    misplaced = [index for index, item in enumerate(listing.examples) if item.path.parent not in correct_directories]
    if not misplaced:
        return
    listed_paths = {os.path.normpath(example.path) for example in listing.examples}
    files_by_name = defaultdict(list)
    for path in (path for photo in find_photos(root) for path in photo.files):
        if os.path.normpath(path) not in listed_paths:
            for name in {path.name, path.stem}:
                files_by_name[unicodedata.normalize("NFC", name)].append(path)
    claims: dict[Path, list[int]] = defaultdict(list)
    for index in misplaced:
        example = listing.examples[index]
        matches = _match_base_name(normalize_separators(names[index]), files_by_name)
        matches = [path for path in matches if path.parent == root] or matches
        if len(matches) == 1:
            claims[matches[0]].append(index)
        elif matches:
            choices = " or ".join(escape_path(path) for path in matches[:2])
            listing.problems.append(f"{example.where}: {names[index]} is ambiguous: it could be {choices}")
    for path, indexes in claims.items():
        if len({names[index] for index in indexes}) == 1:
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


def merge_examples(first: Example, second: Example) -> Example:
    """Return `first` with the labels and rejections of `second` added."""
    labels, rejected = dict.fromkeys(first.labels + second.labels), dict.fromkeys(first.rejected + second.rejected)
    return replace(first, labels=tuple(labels), rejected=tuple(rejected))


def remove_ignored_examples(listing: SourceListing, directory: Path, ignore: IgnorePatterns) -> None:
    """Count and remove each example whose path, relative to `directory` if it is inside it, matches `ignore`."""
    prefix, kept = os.path.normpath(directory) + os.sep, []
    for example in listing.examples:
        if ignore.matches(normalize_separators(os.path.normpath(example.path).removeprefix(prefix))):
            listing.skipped.exclude(IGNORED_REASON, example.path)
            listing.excluded.add(example.id)
        else:
            kept.append(example)
    listing.examples = kept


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
                examples_by_path[path] = merge_examples(first, example)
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
