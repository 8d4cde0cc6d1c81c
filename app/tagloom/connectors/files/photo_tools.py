"""What each photo tool reads, as data, and the sidecars that follow from it."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from tagloom.errors import UsageError
from tagloom.images import Photo, escape_path
from tagloom.images.photo import fold_name
from tagloom.metadata.xmp import HIERARCHY, SUBJECT, TAGS_LIST, XmpField

type SidecarName = Literal["long", "short"]
"""`photo.jpg.xmp` or `photo.xmp`."""


@dataclass(frozen=True, slots=True)
class PhotoTool:
    """How a program reads a photo's keywords.

    Attributes:
        sidecar_names: The sidecars that it reads. The last is created unless another exists.
        keyword_fields: It shows the first of these that has items.
        next_step: What its user must do to see the labels.
        merges_image: Whether a field that the sidecar lacks comes from the image. Otherwise the sidecar hides it.
        reads_versions: Whether it reads the sidecars of duplicates, such as `photo_01.jpg.xmp`.
        reads_only_raw_sidecars: Whether it ignores the sidecar of any file but a proprietary raw one.
        history_step: Replaces `next_step` if `{count}` sidecars lack its edit history.
    """

    sidecar_names: tuple[SidecarName, ...]
    keyword_fields: tuple[XmpField, ...]
    next_step: str
    merges_image: bool = False
    reads_versions: bool = False
    reads_only_raw_sidecars: bool = False
    history_step: str | None = None


TOOLS = {
    "lightroom": PhotoTool(
        ("short",),
        (HIERARCHY, SUBJECT),
        "In Lightroom Classic, select the photos and choose Metadata > Read Metadata from Files. That command replaces "
        "the catalog's metadata. If the catalog has changes that are not saved to the files, choose Metadata > Save "
        "Metadata to Files instead, and then run this command again.",
        reads_only_raw_sidecars=True,
    ),
    "digikam": PhotoTool(
        ("short", "long"),
        (TAGS_LIST, HIERARCHY, SUBJECT),
        "In digiKam, turn on Settings > Configure digiKam > Metadata > Sidecars > Read from sidecar files, and reread "
        "the metadata from the files.",
    ),
    "darktable": PhotoTool(
        ("long",),
        (HIERARCHY, SUBJECT),
        "darktable reads the labels when it imports a photo. For photos that it has already imported, turn on its "
        "search for updated XMP files (preferences > storage), restart it, and keep the XMP edits.",
        reads_versions=True,
        history_step="darktable reads the labels when it imports a photo. If it has already imported these photos, do "
        "not load their sidecars yet: {count:,} of them lack darktable's edit history. Select the photos in darktable, "
        "choose 'write sidecar files' (history stack), and run this command again.",
    ),
    "immich": PhotoTool(
        ("short", "long"),
        (TAGS_LIST, HIERARCHY, SUBJECT),
        "In Immich, open Administration > Jobs, and run Discover and then Sync under Sidecar metadata.",
        merges_image=True,
    ),
}
ANY_TOOL = PhotoTool((), (SUBJECT,), "Tools differ in which sidecars they read: see --for.", reads_versions=True)
"""Without `--for`, labels go into the sidecars that a photo has."""


def select_sidecars(photo: Photo, tool: PhotoTool, embedded_paths: Sequence[Path] = ()) -> list[Path]:
    """Return the sidecars, which need not exist, that receive the labels of `photo` beside `embedded_paths`."""

    def resolve_name(name: str) -> Path:
        return photo.find_sibling(name) or photo.path.with_name(name)

    sidecars, versions = photo.find_sidecars(".xmp"), photo.find_version_sidecars()
    long_paths = [resolve_name(f"{path.name}.xmp") for path in photo.files]
    # A `photo.xmp` that two photos share would give each the other's labels.
    short_paths = [resolve_name(f"{photo.path.stem}.xmp")] if photo.owns_short_sidecar else long_paths
    existing = [path for path in sidecars if path not in versions and (photo.owns_short_sidecar or path in long_paths)]
    choices = [long_paths if name == "long" else short_paths for name in tool.sidecar_names] or [existing, long_paths]
    selected = existing if any(set(paths) & set(existing) for paths in choices[:-1]) else choices[-1]
    if not embedded_paths:
        return selected + (versions if tool.reads_versions else [])
    # Most tools read an existing sidecar in place of the image. Only a file that cannot hold the labels gets a new one.
    covered_names = {fold_name(f"{path.name}.xmp") for path in embedded_paths}
    is_covered = len(embedded_paths) == len(photo.files)
    new = [path for path in selected if not is_covered and fold_name(path.name) not in covered_names]
    return list(dict.fromkeys([*(existing or (long_paths if sidecars else [])), *versions, *new]))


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
