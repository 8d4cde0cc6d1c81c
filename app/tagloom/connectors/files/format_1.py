"""The upgrade of format 1's records. Their keys need each photo's file, so it happens when a photo is next read."""

import json
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from tagloom.atomic_io import compute_checksum
from tagloom.errors import TagloomError
from tagloom.images import FileSource
from tagloom.images.containers import jpeg, png
from tagloom.images.containers.view import FileView, StructureError
from tagloom.images.files import open_source
from tagloom.images.formats import detect_image_format

_SAMPLE_BYTES = 2**16


def upgrade_record(key: str, text: str) -> tuple[str, str]:
    """Return the checksum under which to look a format-1 record up, and its text in the current format.

    The checksum of a file other than a JPEG or PNG changes with any metadata edit, so its path stands in for it.
    """
    stored = json.loads(text)
    path = key.removeprefix(f"{stored['fingerprint']}:")
    suffix = PurePath(path).suffix.lower()
    # The record does not say which sidecar received a label.
    files: dict[str, Any] = {
        role: {"batches": [stored["added"]], "carried": stored["carried"].get(role)}
        for role in (f"{suffix}.xmp", ".xmp", *stored["carried"])
    }
    checksum = stored["fingerprint"] if suffix in {".jpg", ".jpeg", ".png"} else path
    return checksum, json.dumps({"path": path, "files": files, "removed": stored["removed"]})


def compute_sample_checksum(source: FileSource) -> str:
    """Return the checksum by which format 1 recognized a picture: of at most 64 KiB of its data. Empty on failure."""
    with suppress(TagloomError, StructureError, ValueError, StopIteration), open_source(source) as stream:
        format_name, view = detect_image_format(stream), FileView(stream)
        start, size = max(0, view.size // 2 - _SAMPLE_BYTES), _SAMPLE_BYTES
        if format_name == "JPEG":
            *_, scan_header = jpeg.iter_segments(view, header_only=True)
            start = scan_header.extent.end
        elif format_name == "PNG":
            chunk = next(extent for chunk_type, extent in png.iter_chunks(view) if chunk_type == b"IDAT")
            # Format 1 sampled from the chunk's type, and so left out its last four bytes.
            start, size = chunk.start - 4, min(size, chunk.end - chunk.start)
        stream.seek(start)
        return compute_checksum(stream.read(size))[:32]
    return ""
