"""Verifying by content what file names suggest: that two files are one photo, and whose a `photo.xmp` is."""

from dataclasses import replace
from pathlib import Path

from PIL.ExifTags import Base as Tag

from tagloom.errors import TagloomError
from tagloom.images.containers import Exif, read_metadata_blocks
from tagloom.images.containers.exif import get_text_bytes
from tagloom.images.photo import CAMERA_SUFFIXES, Photo, split_name
from tagloom.images.sidecar_fields import read_sidecar_fields
from tagloom.images.timestamps import parse_timestamp

_MAX_DIFFERENCE_SECONDS = 10
"""A phone finishes the JPEG of a multi-frame shot some seconds after the raw file."""


def verify_photo(photo: Photo) -> list[Photo]:
    """Return `photo` as the content of its files groups it, followed by its raw file if that is another photo.

    No file is opened unless another file that is not a sidecar shares the photo's stem.
    """
    if not photo.has_namesakes:
        return [photo]
    short_sidecar = photo.find_sibling(f"{split_name(photo.path.name)[0]}.xmp")
    if short_sidecar and (suffix := read_sidecar_fields(short_sidecar).owner_suffix) in photo.sibling_suffixes:
        photo = replace(photo, short_sidecar_owner=suffix)
    if photo.raw is None:
        return [photo]
    raw_exif = _read_exif(photo.raw)
    if not _is_contradictory(_read_exif(photo.path), raw_exif):
        return [photo]
    # Every JPEG and HEIC of the stem claims the raw file by name. If none keeps it, the first releases it.
    images = [photo.path.with_name(name) for name in photo.sibling_names if split_name(name)[1] in CAMERA_SUFFIXES]
    is_released = photo.path == images[0] and all(_is_contradictory(_read_exif(path), raw_exif) for path in images[1:])
    return [replace(photo, path=path, raw=None) for path in (photo.files if is_released else [photo.path])]


def _read_exif(path: Path) -> Exif:
    try:
        return read_metadata_blocks(path).exif
    except TagloomError:  # The code that decodes the file reports it.
        return Exif()


def _is_contradictory(first: Exif, second: Exif) -> bool:
    """Return whether the camera models or capture times differ. A missing value is no evidence."""
    models = {get_text_bytes(exif.image, Tag.Model).strip().lower() for exif in (first, second)} - {b""}
    times = [time for exif in (first, second) if (time := _get_capture_time(exif))]
    return len(models) > 1 or (len(times) > 1 and max(times) - min(times) > _MAX_DIFFERENCE_SECONDS)


def _get_capture_time(exif: Exif) -> float | None:
    text = get_text_bytes(exif.photo, Tag.DateTimeOriginal) or get_text_bytes(exif.image, Tag.DateTimeOriginal)
    return parse_timestamp(text.decode("latin-1"))
