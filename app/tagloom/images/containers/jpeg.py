"""The marker segments of JPEG (ITU-T T.81, annex B), and the further frames of MPO (CIPA DC-007)."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

START_OF_SCAN, END_OF_IMAGE = 0xDA, 0xD9
APP0, APP1, APP2, APP13, APP14, COMMENT = 0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xFE
METADATA_MARKERS = frozenset({*range(APP0, 0xF0), COMMENT})
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

# Stuffed zeros, fill bytes, restart markers and the other markers without a length are not segments.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_IMAGE = b"\xff\xd8\xff"
_MAX_FRAME_PADDING_BYTES = 4096
_MAX_FRAME_COUNT = 256
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/"
_EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
_ICC_PREFIX = b"ICC_PROFILE\0"
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"


class Segment(NamedTuple):
    """A marker segment. `extent` starts at the marker; a scan's includes its entropy-coded data."""

    marker: int
    extent: ByteRange
    payload: ByteRange


def iter_segments(view: FileView, start: int = 0, *, header_only: bool = False) -> Iterator[Segment]:
    """Yield the segments of the image at `start`, through its end marker if it has one.

    With `header_only`, stop at the header of the first scan, and read none of its data.
    """
    position = view.search(_MARKER, start, 2)
    while position < view.size:
        if view.read(position + 1, 1)[0] == END_OF_IMAGE:
            yield Segment(END_OF_IMAGE, ByteRange(position, position + 2), ByteRange(position + 2, position + 2))
            return
        marker, size = view.unpack(">xBH", position)
        payload = ByteRange(position + 4, position + 2 + max(2, size))
        if marker == START_OF_SCAN and header_only:
            yield Segment(marker, ByteRange(position, payload.end), payload)
            return
        next_position = view.search(_MARKER, payload.end, 2)
        end = max(next_position, payload.end) if marker == START_OF_SCAN else payload.end
        yield Segment(marker, ByteRange(position, end), payload)
        position = next_position


def iter_picture_data(view: FileView, start: int = 0) -> PictureData:
    """Yield the tables and scans of the first image, and of each further MPO frame of the same size.

    The rest of a trailer is left out: previews, gain maps and the video of a motion photo are derived or
    auxiliary, and metadata editors drop or rewrite them.
    """
    segments = list(iter_segments(view, start))
    yield from _get_picture_ranges(segments)
    if not any(segment.marker == APP2 and view.peek(segment.payload.start, 4) == b"MPF\0" for segment in segments):
        return
    size = _read_frame_size(view, segments)
    with suppress(StructureError):
        for _ in range(_MAX_FRAME_COUNT):
            end = segments[-1].extent.end
            padding = view.peek(end, _MAX_FRAME_PADDING_BYTES).find(_START_OF_IMAGE)
            segments = list(iter_segments(view, end + padding)) if padding >= 0 else []
            if not segments or segments[-1].marker != END_OF_IMAGE:
                return
            if _read_frame_size(view, segments) == size:
                yield from _get_picture_ranges(segments)


def _get_picture_ranges(segments: list[Segment]) -> list[ByteRange]:
    if not any(segment.marker == START_OF_SCAN for segment in segments):
        raise StructureError("the JPEG has no scan")
    return [extent for marker, extent, _ in segments if marker not in METADATA_MARKERS and marker != END_OF_IMAGE]


def _read_frame_size(view: FileView, segments: list[Segment]) -> tuple[int, int] | None:
    for segment in segments:
        if segment.marker in FRAME_MARKERS:
            height, width = view.unpack(">xHH", segment.payload.start)
            return width, height
    return None


def read_metadata(view: FileView, blocks: MetadataBlocks, start: int = 0) -> None:
    """Read the application segments of the image at `start` into `blocks`."""
    icc_parts, resource_parts = [], []
    extended_xmp_parts: dict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
    with suppress(StructureError):
        for segment in iter_segments(view, start, header_only=True):
            if segment.marker in FRAME_MARKERS:
                blocks.stored_size = _read_frame_size(view, [segment])
            if segment.marker not in {APP1, APP2, APP13, APP14}:
                continue
            data = blocks.read_block(view, segment.payload)
            if data.startswith(b"Exif\0") and not blocks.exif.image:
                blocks.exif = Exif.from_bytes(data)
            elif data.startswith(_XMP_PREFIX):
                blocks.add_xmp_packet(data[len(_XMP_PREFIX) + 1 :])
            elif data.startswith(_EXTENDED_XMP_PREFIX) and len(data) > len(_EXTENDED_XMP_PREFIX) + 40:
                digest, offset = struct.unpack_from(">32s4xI", data, len(_EXTENDED_XMP_PREFIX))
                extended_xmp_parts[digest].append((offset, data[len(_EXTENDED_XMP_PREFIX) + 40 :]))
            elif data.startswith(_ICC_PREFIX):
                icc_parts.append(data[len(_ICC_PREFIX) :])
            elif data.startswith(_PHOTOSHOP_PREFIX):
                resource_parts.append(data[len(_PHOTOSHOP_PREFIX) :])
            elif data.startswith(b"Adobe") and segment.marker == APP14:
                blocks.rendering_data += data[11:12]  # The colour transform: RGB, YCbCr or YCCK.
    blocks.add_photoshop_resources(b"".join(resource_parts))
    # Each part starts with its sequence number and the number of parts.
    blocks.icc_profile = b"".join(part[2:] for part in sorted(icc_parts))
    for digest, parts in extended_xmp_parts.items():
        # An extension that the main packet does not name is stale (XMP specification, part 3, 1.1.3.1).
        if blocks.xmp_packets and digest in blocks.xmp_packets[0][: 2**16]:
            blocks.add_xmp_packet(b"".join(part for _, part in sorted(parts)))
