"""YOLO: a text file of boxes for each image, and a list of class names, which is complete. So they are concepts."""

import os
import re
from pathlib import Path
from typing import Any

from tagloom.connectors.examples import Example, SourceListing
from tagloom.connectors.label_lists import decode_text, read_file_bytes, read_small_file
from tagloom.connectors.splits import parse_split
from tagloom.connectors.tables.listing import normalize_separators
from tagloom.errors import SourceError
from tagloom.images import escape_path, find_images
from tagloom.labels import Label
from tagloom.metadata.fields import KeywordSet, make_flat_keyword

YAML_SUFFIXES = (".yaml", ".yml")
IMAGE_DIRECTORY_NAMES = frozenset({"images", "jpegimages"})

_MAX_FILE_BYTES = 4 * 2**20
# A class number, and then a box, a polygon or keypoints.
_SHAPE = re.compile(r"\s*(\d{1,9})(?:\.0+)?(?:[\s,]+-?[\d.]++(?:[eE][-+]?\d+)?){4,}+\s*")


def read_yolo_text(path: Path, encoding: str | None) -> str:
    return decode_text(read_small_file(path, _MAX_FILE_BYTES), encoding)


def has_boxes(text: str) -> bool:
    """Return whether the first line of `text` is a class number followed by coordinates."""
    return bool(_SHAPE.fullmatch(text.lstrip().partition("\n")[0]))


def parse_boxes(text: str, class_names: dict[int, str]) -> tuple[Label, ...]:
    """Return the classes of the boxes in `text`, or raise `SourceError`."""
    names = []
    for number, line in enumerate(text.splitlines(), start=1):
        if not line.strip():
            continue
        if not (match := _SHAPE.fullmatch(line)):
            raise SourceError(f"line {number} is not a class number followed by coordinates: {line[:80]!r}")
        if not (name := class_names.get(int(match[1]))):
            raise SourceError(f"line {number} has the class {match[1]}, which has no name. The first class is 0")
        names.append(name)
    return KeywordSet(map(make_flat_keyword, names)).to_labels("concept")


def read_class_names(path: Path, encoding: str | None) -> dict[int, str]:
    """Return the names by class number, from a YAML file or a text file with one name on each line."""
    text = read_yolo_text(path, encoding)
    if path.suffix.lower() in YAML_SUFFIXES:
        return _get_class_names(_parse_configuration(text))
    return dict(enumerate(line.strip() for line in text.strip().splitlines()))


def _parse_configuration(text: str) -> dict[str, Any]:
    """Return the mapping in a `data.yaml`. Every scalar is text, so a class called `no` or `007` keeps its name."""
    import yaml

    try:
        configuration = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SourceError(f"it is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(configuration, dict) or not isinstance(configuration.get("names"), list | dict):
        raise SourceError("it has no list called names, as the data.yaml of a YOLO data set does")
    return configuration


def _get_class_names(configuration: dict[str, Any]) -> dict[int, str]:
    names = configuration["names"]
    items = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(str(number).isdecimal() and isinstance(name, str) for number, name in items):
        raise SourceError("names must be a list of class names, or a mapping from class numbers to names")
    return {int(number): name for number, name in items}


def get_parallel_directory(image_directory: Path, name: str) -> Path | None:
    """Return `image_directory` with `name` in place of its last `images`, or None if it has no such part."""
    parts = image_directory.parts
    indexes = [index for index, part in enumerate(parts) if part.lower() in IMAGE_DIRECTORY_NAMES]
    return Path(*parts[: indexes[-1]], name, *parts[indexes[-1] + 1 :]) if indexes else None


def read_yolo_configuration(path: Path, encoding: str | None) -> SourceListing:
    """Return the images of the splits that the `data.yaml` at `path` names."""
    configuration = _parse_configuration(read_yolo_text(path, encoding))
    class_names, listing = _get_class_names(configuration), SourceListing(escape_path(path.resolve()))
    seen = set()
    for key, value in configuration.items():
        split = parse_split(key)
        for entry in value if isinstance(value, list) else [value]:
            if split is None or not isinstance(entry, str) or entry in {"", "null", "~"}:
                continue
            for image in _list_split_images(path, str(configuration.get("path", "")), entry, encoding, listing):
                # `train` and `val` often name the same directory.
                if (image, split) not in seen:
                    seen.add((image, split))
                    id = escape_path(normalize_separators(os.path.relpath(image, path.parent)))
                    labels = _read_image_labels(image, id, class_names, encoding, listing)
                    listing.examples.append(Example(id, image, labels, split, id))
    if not listing.examples:
        raise SourceError("; ".join(["its train, val and test name no images", *listing.problems]))
    return listing


def _list_split_images(path: Path, root: str, entry: str, encoding: str | None, listing: SourceListing) -> list[Path]:
    """Return the images of `entry`, a directory or a text file of paths, relative to `root` or to the YAML file."""
    # Roboflow writes `../train/images` for a directory beside the YAML file, and `root` is often another machine's.
    entry = normalize_separators(entry)
    candidates = [path.parent / root / entry, path.parent / entry.removeprefix("../"), path.parent / entry]
    if entry.startswith("../") and not root:
        candidates.pop(0)
    location = next((Path(os.path.normpath(candidate)) for candidate in candidates if candidate.exists()), None)
    if location is None:
        listing.problems.append(f"there is no directory or file {entry}")
        return []
    if location.is_dir():
        return list(find_images(location, skipped=listing.skipped))
    lines = map(str.strip, decode_text(read_file_bytes(location), encoding).splitlines())
    return [location.parent / normalize_separators(line) for line in lines if line]


def _read_image_labels(
    image: Path, id: str, class_names: dict[int, str], encoding: str | None, listing: SourceListing
) -> tuple[Label, ...]:
    directories = filter(None, (get_parallel_directory(image.parent, "labels"), image.parent))
    label_path = next(filter(Path.exists, (directory / f"{image.stem}.txt" for directory in directories)), None)
    if label_path is None:
        return ()
    try:
        return parse_boxes(read_yolo_text(label_path, encoding), class_names)
    except SourceError as error:
        listing.problems.append(f"{id}: its labels are left out: {escape_path(label_path.name)}: {error}")
        listing.unreadable.append(id)
        return ()
