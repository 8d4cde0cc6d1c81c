"""JPEG, decoded at reduced scale. A file that lacks only its end marker is told apart from a truncated one."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import batched, product
from typing import BinaryIO, NamedTuple

from PIL import Image, ImageFile

from tagloom.errors import ImageError
from tagloom.images.containers import MetadataBlocks
from tagloom.images.containers.jpeg import END_OF_IMAGE, FRAME_MARKERS, START_OF_SCAN, iter_segments
from tagloom.images.containers.view import ByteRange, FileView, RangeStream, StructureError
from tagloom.images.formats import make_unsupported_error
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.reduction import get_reduction_factor, reduce_image

_END_MARKER = b"\xff\xd9"
_MAX_SCAN_COUNT = 256
_MAX_SCALE = 8
# libjpeg-turbo leaves its fast Huffman decoder near the end of each block. Pillow's 64 KiB cost 6% more time.
_READ_BLOCK_BYTES = 2**20
_COEFFICIENT_COUNT = 64
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_PROGRESSIVE_MARKERS, _LOSSLESS_MARKERS = {0xC2, 0xCA}, {0xC3, 0xCB}
_HIERARCHICAL_MARKERS = {0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF}
_JPEG_LS_MARKER = 0xF7
# Bytes that decode as image data wherever a scan stopped, also at a restart marker.
_FILLER = b"".join(bytes(range(128)) + bytes((0xFF, restart)) for restart in range(0xD0, 0xD8)) + bytes(range(128))


class _Frame(NamedTuple):
    """The frame header, and whether the first scan holds the whole image."""

    marker: int
    size: tuple[int, int]
    component_ids: bytes
    sample_counts: list[int]
    """Each component's blocks in a minimum coded unit."""
    is_single_scan: bool


class _Scan(NamedTuple):
    """Where a scan lies in the file, and which bits of which coefficients it holds."""

    extent: ByteRange
    component_ids: bytes
    coefficients: range
    dropped_bit_count: int


class _ScaledJpeg(ImageFile.ImageFile):
    """Pillow's JPEG codec without its header parser, which fails on faulty metadata and applies a global size limit."""

    format = "JPEG"

    def __init__(self, stream: BinaryIO, frame: _Frame, scale: int) -> None:
        self._frame, self._scale = frame, scale
        super().__init__(stream)

    def _open(self) -> None:
        width, height = (-(-side // self._scale) for side in self._frame.size)
        self._size, self._mode = (width, height), _MODES[len(self._frame.component_ids)]
        self.decoderconfig, self.decodermaxblock = (self._scale, 0), _READ_BLOCK_BYTES
        raw_mode = "CMYK;I" if self.mode == "CMYK" else self.mode  # Adobe's CMYK is stored inverted.
        self.tile = [ImageFile._Tile("jpeg", (0, 0, width, height), 0, (raw_mode, ""))]


def read_jpeg(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the first image of a JPEG or MPO file."""
    frame = _read_frame(FileView(stream))
    check_pixel_count(frame.size)
    try:
        with _load_scaled(stream, frame, short_side) as image:
            return ReducedImage.from_metadata(reduce_image(image, short_side), blocks)
    except OSError as error:
        if "truncated" not in str(error).lower():
            raise
    stream.seek(0)
    data = stream.read().removesuffix(b"\xff")
    if not _lacks_only_end_marker(data, frame, short_side):
        raise ImageError("the JPEG file is cut short")
    with _load_scaled(io.BytesIO(data + _END_MARKER), frame, short_side) as image:
        return ReducedImage.from_metadata(reduce_image(image, short_side), blocks)


def _read_frame(view: FileView) -> _Frame:
    frame = None
    for marker, _, payload in iter_segments(view, header_only=True):
        if marker in _HIERARCHICAL_MARKERS or marker == _JPEG_LS_MARKER:
            raise make_unsupported_error("JPEG-LS" if marker == _JPEG_LS_MARKER else "hierarchical JPEG")
        if marker in FRAME_MARKERS and frame is None:
            bit_depth, height, width, component_count = view.unpack(">BHHB", payload.start)
            if bit_depth != 8 or component_count not in _MODES:
                raise make_unsupported_error(f"JPEG with {component_count} components of {bit_depth} bits")
            components = view.read(payload.start + 6, 3 * component_count)
            sample_counts = [(factors >> 4) * (factors & 15) for factors in components[1::3]]
            frame = _Frame(marker, (width, height), components[::3], sample_counts, is_single_scan=False)
        elif marker == START_OF_SCAN and frame:
            has_all_components = view.read(payload.start, 1)[0] == len(frame.component_ids)
            return frame._replace(is_single_scan=has_all_components and frame.marker not in _PROGRESSIVE_MARKERS)
    raise StructureError("its header cannot be read")


@contextmanager
def _load_scaled(stream: BinaryIO, frame: _Frame, short_side: int) -> Iterator[Image.Image]:
    """Yield the image at the smallest of libjpeg's scales that keeps `short_side`, inside its memory reservation."""
    width, height = frame.size
    scale = min(_MAX_SCALE, get_reduction_factor(frame.size, short_side))
    scale = 1 if frame.marker in _LOSSLESS_MARKERS else scale
    coefficient_bytes = 0.0
    if not frame.is_single_scan:
        # libjpeg holds every coefficient of the full-size image, in 2 bytes.
        coefficient_bytes = 2 * width * height * sum(frame.sample_counts) / max(1, *frame.sample_counts)
        view = FileView(stream)
        scans, has_end_marker = _read_scans(view)
        if scale == _MAX_SCALE and has_end_marker and frame.sample_counts[0] == max(frame.sample_counts):
            stream = RangeStream.open(stream, _skip_detail_scans(scans, frame.component_ids[:1], view.size))
    image = _ScaledJpeg(stream, frame, scale)
    with reserve_memory(coefficient_bytes + 4 * image.width * image.height):
        image.load()
        yield image


def _read_scans(view: FileView) -> tuple[list[_Scan], bool]:
    """Return the scans, and whether the end marker follows them."""
    scans, marker = [], None
    with suppress(StructureError):
        for marker, extent, payload in iter_segments(view):
            if marker == START_OF_SCAN and len(header := view.read_range(payload)) >= 6:
                scans.append(_Scan(extent, header[1:-3:2], range(header[-3], header[-2] + 1), header[-1] & 15))
            if len(scans) > _MAX_SCAN_COUNT:
                raise ImageError(f"the JPEG file is damaged: it has more than {_MAX_SCAN_COUNT} scans")
    return scans, marker == END_OF_IMAGE


def _skip_detail_scans(scans: list[_Scan], component_ids: bytes, file_size: int) -> list[ByteRange]:
    """Return the ranges needed at one eighth of the size, where a full-resolution component needs only DC terms.

    Its first AC scan stays, because without any libjpeg would smooth the blocks.
    """
    skipped = [scan.extent for scan in scans if scan.coefficients.start > 0 and scan.component_ids == component_ids][1:]
    edges = [0, *(edge for extent in skipped for edge in extent), file_size]
    return [ByteRange(start, end) for start, end in batched(edges, 2, strict=True)]


def _lacks_only_end_marker(data: bytes, frame: _Frame, short_side: int) -> bool:
    """Return whether every scan is present, and the last is complete.

    libjpeg pads a short scan with gray and only warns, which Pillow hides. But it ignores whatever follows a
    complete scan, so the scan is complete exactly if more data changes no pixel.
    """
    is_progressive = frame.marker in _PROGRESSIVE_MARKERS
    completed: set[tuple[int, int]] = set()
    for scan in _read_scans(FileView.from_bytes(data))[0]:
        if not is_progressive or not scan.dropped_bit_count:
            coefficients = scan.coefficients if is_progressive else range(_COEFFICIENT_COUNT)
            completed.update(product(scan.component_ids, coefficients))
    if len(completed) < _COEFFICIENT_COUNT * len(frame.component_ids):
        return False
    # A progressive file ends in fine detail, which the smallest scales never read.
    short_side = max(1, min(frame.size) // 2) if is_progressive else short_side
    checksums = set()
    for ending in (_END_MARKER, _FILLER + _END_MARKER):
        with _load_scaled(io.BytesIO(data + ending), frame, short_side) as image:
            checksums.add(zlib.crc32(image.tobytes()))
    return len(checksums) == 1
