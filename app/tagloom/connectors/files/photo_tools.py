"""Which files each photo tool reads, and what its user must do to see the labels."""

import os
import sqlite3
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Literal

from tagloom.errors import UsageError
from tagloom.images import Photo, escape_path

type Tool = Literal["lightroom", "digikam", "darktable"]

NEXT_STEPS: dict[Tool | None, str] = {
    None: "Tools differ in which sidecars they read: see --for.",
    "lightroom": "In Lightroom Classic, select the photos and choose Metadata > Read Metadata from Files. That command "
    "replaces the catalog's metadata. If the catalog has changes that are not saved to the files, choose Metadata > "
    "Save Metadata to Files instead, and then run this command again.",
    "digikam": "In digiKam, turn on Settings > Configure digiKam > Metadata > Sidecars > Read from sidecar files, and "
    "reread the metadata from the files.",
    "darktable": "darktable reads the labels when it imports a photo. For photos that it has already imported, turn on "
    "its search for updated XMP files (preferences > storage), restart it, and keep the XMP edits.",
}
DARKTABLE_IMPORT_STEP = (
    "darktable reads the labels when it imports a photo. If it has already imported these photos, do not load their "
    "sidecars yet: {count:,} of them lack darktable's edit history. Select the photos in darktable, choose 'write "
    "sidecar files' (history stack), and run this command again."
)

EMBEDDABLE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".tif", ".tiff", ".dng", ".png", ".webp", ".psd", ".psb", ".heic", ".heif", ".hif", ".avif"}
    | {".jxl", ".jp2", ".gif"}
)
"""The formats in which ExifTool writes XMP, except proprietary raw files, which editors never change."""


def select_targets(photo: Photo, tool: Tool | None, *, embed: bool = False) -> list[Path]:
    """Return the files that receive the labels of `photo`: sidecars, which may be new, and images to embed in."""
    short_name = f"{photo.path.stem}.xmp"
    short_path = photo.find_sibling(short_name) or photo.path.with_name(short_name)
    long_paths = [photo.find_sibling(f"{path.name}.xmp") or path.with_name(f"{path.name}.xmp") for path in photo.files]
    # A `photo.xmp` that two photos share would give each the other's labels.
    is_short_own = photo.has_proprietary_raw or not photo.conflicting_names
    sidecars, duplicates = photo.find_sidecars(".xmp"), photo.find_version_sidecars()
    existing = [path for path in sidecars if path not in duplicates and (is_short_own or path != short_path)]

    if tool is None:
        targets = (existing or long_paths) + duplicates
    elif tool == "lightroom" and is_short_own:
        targets = [short_path]
    elif tool == "digikam" and short_path in existing:  # digiKam reads `photo.xmp` whenever it exists.
        targets = existing
    else:
        targets = long_paths + (duplicates if tool == "darktable" else [])
    images = [path for path in photo.files if embed and path.suffix.lower() in EMBEDDABLE_SUFFIXES]
    if not images:
        return targets
    # Most tools read an existing sidecar in place of the image. Only a file that cannot hold the labels gets a new one.
    embedded_names = {f"{path.name}.xmp" for path in images}
    new = [path for path in targets if len(images) < len(photo.files) and path.name not in embedded_names]
    return list(dict.fromkeys([*images, *(existing or (long_paths if sidecars else [])), *duplicates, *new]))


class DarktableLibrary:
    """The photos in darktable's database, whose edits may be stored nowhere else.

    Args:
        path: darktable's `library.db`; by default those in its usual locations, if any exist.
    """

    def __init__(self, path: Path | None = None) -> None:
        if path is not None and not path.is_file():
            raise UsageError(f"--darktable-library {escape_path(path)} is not a file.")
        self._paths = [path] if path else [path for path in _get_default_library_paths() if os.path.isfile(path)]  # noqa: PTH113

    def contains(self, image: Path) -> bool:
        """Return whether darktable has imported the image file `image`."""
        return bool(self._paths) and image.name in self._names_by_directory.get(image.parent.resolve(), ())

    @cached_property
    def _names_by_directory(self) -> dict[Path, set[str]]:
        names: dict[str, set[str]] = {}
        for path in self._paths:
            try:
                # `immutable` reads the file although a running darktable has it locked.
                with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as connection:
                    connection.text_factory = os.fsdecode
                    query = "SELECT folder, filename FROM images JOIN film_rolls ON film_rolls.id = film_id"
                    for directory, name in connection.execute(query):
                        names.setdefault(directory, set()).add(name)
            except sqlite3.Error as error:
                raise UsageError(f"darktable's library {escape_path(path)} cannot be read: {error}.") from error
        resolved: dict[Path, set[str]] = {}
        for directory, directory_names in names.items():
            resolved.setdefault(Path(directory).resolve(), set()).update(directory_names)
        return resolved


def _get_default_library_paths() -> list[Path]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - `Path.home` raises for a user without a home directory.
    config_directories = [
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config"),
        Path(os.environ.get("LOCALAPPDATA") or home / "AppData/Local"),
        home / ".var/app/org.darktable.Darktable/config",
        home / "snap/darktable/current/.config",
    ]
    return [directory / "darktable/library.db" for directory in config_directories]
