"""The two fields of an XMP sidecar that affect the image itself: which file it describes, and its orientation."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tagloom.errors import ImageError
from tagloom.images.files import open_file
from tagloom.images.photo import IMAGE_SUFFIXES, PROPRIETARY_RAW_SUFFIXES, split_name
from tagloom.limits import MAX_XML_BYTES

# Each is an attribute or an element.
_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>\s*)([1-8])\b""")
_OWNER_EXTENSION = re.compile(rb"""photoshop:SidecarForExtension\s*(?:=\s*["']|>\s*)\.?(\w+)""")


class SidecarFields(NamedTuple):
    orientation: int | None = None
    """As an EXIF value."""
    owner_suffix: str | None = None
    """The lower-case suffix of the file that the sidecar describes, such as `.mov`."""


def read_sidecar_fields(path: Path) -> SidecarFields:
    """Return the fields of the sidecar at `path`. An unreadable one has none, and the keyword reader reports it."""
    try:
        with open_file(path) as stream:
            data = stream.read(min(os.fstat(stream.fileno()).st_size, MAX_XML_BYTES))
    except ImageError:
        return SidecarFields()
    orientation, extension = _ORIENTATION.search(data), _OWNER_EXTENSION.search(data)
    return SidecarFields(
        int(orientation[1]) if orientation else None, f".{extension[1].decode().lower()}" if extension else None
    )


def find_sidecar_orientation(image_path: Path) -> int | None:
    """Return the orientation in `photo.jpg.xmp` or else `photo.xmp`, without listing the directory.

    `photo.xmp` counts only if it describes this very file: the JPEG exported from a raw file is already upright.
    """
    stem, suffix = split_name(image_path.name)
    long_sidecar = _find_file(image_path.parent, image_path.name, [".xmp"])
    if long_sidecar and (orientation := read_sidecar_fields(long_sidecar).orientation):
        return orientation
    if not (short_sidecar := _find_file(image_path.parent, stem, [".xmp"])):
        return None
    orientation, owner_suffix = read_sidecar_fields(short_sidecar)
    if orientation is None or owner_suffix:
        return orientation if owner_suffix == suffix else None
    is_shared = suffix not in PROPRIETARY_RAW_SUFFIXES and _find_file(
        image_path.parent, stem, IMAGE_SUFFIXES - {suffix}
    )
    return None if is_shared else orientation


def _find_file(directory: Path, stem: str, suffixes: Iterable[str]) -> Path | None:
    """Return an existing file with `stem` in either Unicode form, and one of `suffixes` in lower or upper case."""
    stems = dict.fromkeys([stem, unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)])
    paths = (f"{directory}/{name}{case}" for name in stems for suffix in suffixes for case in (suffix, suffix.upper()))
    return next(map(Path, filter(os.path.isfile, paths)), None)
