"""Photo identity: a hash of all the picture data and none of the metadata.

Libraries and sidecars store these values. A change to what a container yields as picture data is a format change.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tagloom.errors import ImageError, NotAnImageError
from tagloom.images.containers import CONTAINERS, MetadataBlocks, read_container_metadata, read_metadata_blocks
from tagloom.images.containers.view import FileView, StructureError
from tagloom.images.files import FileSource, check_file_size, compute_content_hash, open_source
from tagloom.images.formats import detect_image_format

_RENDERING_DIGITS = 16


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Two files with equal fingerprints decode to the same pixels, so features of one are valid for the other."""

    identity: str
    """64 hexadecimal digits that survive a rename and any metadata edit."""
    rendering: str
    """16 hexadecimal digits for the metadata that changes the pixels: the orientation and the colour space."""


def compute_photo_identity(source: FileSource) -> str:
    """Return the identity of a path, bytes or a seekable stream, without decoding it. A stream is rewound.

    A file whose structure is not understood is identified by its content hash.
    Raises `ImageError` for an unreadable or empty file, and `TooLargeError` for one past the size limit.
    """
    with open_source(source) as stream:
        check_file_size(stream)
        return _hash_picture_data(stream, _detect_format(stream))


def compute_fingerprint(source: FileSource) -> Fingerprint:
    """Return the identity and the rendering hash of `source`. See `compute_photo_identity`."""
    with open_source(source) as stream:
        check_file_size(stream)
        format_name = _detect_format(stream)
        blocks = read_container_metadata(stream, format_name, source) if format_name else MetadataBlocks()
        return Fingerprint(_hash_picture_data(stream, format_name), _hash_rendering(blocks))


def refresh_fingerprint(fingerprint: Fingerprint, path: Path) -> Fingerprint:
    """Return `fingerprint`, of the unchanged image at `path`, as its sidecars are now. No picture data is read."""
    try:
        return Fingerprint(fingerprint.identity, _hash_rendering(read_metadata_blocks(path)))
    except ImageError:
        return fingerprint


def _detect_format(stream: BinaryIO) -> str | None:
    try:
        return detect_image_format(stream)
    except NotAnImageError:
        return None


def _hash_picture_data(stream: BinaryIO, format_name: str | None) -> str:
    if format_name is None:
        return compute_content_hash(stream)
    view = FileView(stream)
    digest = hashlib.sha256(f"tagloom photo identity 1: {format_name}\0".encode())
    try:
        for part in CONTAINERS[format_name].iter_picture_data(view):
            for block in [part] if isinstance(part, bytes) else view.iter_blocks(part):
                digest.update(block)
    except StructureError:
        return compute_content_hash(stream)
    return digest.hexdigest()


def _hash_rendering(blocks: MetadataBlocks) -> str:
    code_points = blocks.code_points and tuple(blocks.code_points)
    header = repr((blocks.sidecar_orientation or blocks.orientation, code_points, len(blocks.icc_profile))).encode()
    return hashlib.sha256(header + blocks.icc_profile + blocks.rendering_data).hexdigest()[:_RENDERING_DIGITS]
