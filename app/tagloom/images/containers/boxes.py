"""The boxes of the ISO base media file format, and the simple formats made of them: JPEG 2000 and JPEG XL."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError
from tagloom.limits import MAX_XML_BYTES

XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_EXIF_UUIDS = {b"JpgTiffExif->JP2", bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e")}
_IPTC_UUIDS = {bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"), bytes.fromhex("09a14e97c0b442e0bebf36df6f0ce36f")}
_PHOTOSHOP_UUID = bytes.fromhex("2c4c0100850440b9a03e562148d6dfeb")
_JPEG2000_CODESTREAM, _JPEG_XL_CODESTREAM = b"\xff\x4f", b"\xff\x0a"
_MAX_JPEG_XL_HEADER_BYTES = 2**20
_MIN_BROTLI_BOX_BYTES = 2**20  # What a box counts for against the limit, which so bounds their number too.


def iter_boxes(view: FileView, extent: ByteRange | None = None) -> Iterator[tuple[bytes, ByteRange]]:
    """Yield the type and content of each box in `extent`, or in the file. A `uuid` box's type is its 16 bytes.

    The last box of a truncated file ends past the end of the file.
    """
    position, end = extent or (0, view.size)
    while position + 8 <= min(end, view.size):
        size, box_type = view.unpack(">I4s", position)
        start = position + 8
        if size == 1:
            (size,), start = view.unpack(">Q", start), start + 8
        if box_type == b"uuid":
            box_type, start = view.read(start, 16), start + 16
        position = position + size if size else end
        if position < start:
            raise StructureError(f"the box before offset {start:,} is smaller than its header")
        yield box_type, ByteRange(start, position)


def find_boxes(view: FileView, extent: ByteRange | None, *path: bytes) -> Iterator[ByteRange]:
    """Yield the content of each box that the nested types in `path` lead to."""
    for box_type, content in iter_boxes(view, extent):
        if box_type == path[0]:
            yield from find_boxes(view, content, *path[1:]) if path[1:] else [content]


def parse_exif_box(data: bytes) -> Exif:
    """Parse the EXIF of HEIF or JPEG XL, which starts with the offset of the TIFF header."""
    return Exif.from_bytes(data[4 + int.from_bytes(data[:4]) :])


def iter_jpeg2000_picture_data(view: FileView) -> PictureData:
    """Yield the codestreams and their header boxes, but for the colour space and the resolution."""
    codestreams = [] if view.peek(0, 2) == _JPEG2000_CODESTREAM else list(find_boxes(view, None, b"jp2c"))
    if not codestreams:
        raise StructureError("the JPEG 2000 file has no codestream box")
    for header in find_boxes(view, None, b"jp2h"):
        for box_type, content in iter_boxes(view, header):
            if box_type not in {b"colr", b"res "}:
                yield from (box_type + content.size.to_bytes(8), content)
    yield from codestreams


def read_jpeg2000_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size and the metadata boxes into `blocks`."""
    blocks.container_orientation = 1  # No viewer rotates JPEG 2000 by its EXIF.
    if view.peek(0, 2) == _JPEG2000_CODESTREAM:
        right, bottom, left, top = view.unpack(">4I", 8)
        blocks.stored_size = right - left, bottom - top
        return
    for box_type, content in iter_boxes(view):
        if box_type == b"jp2h":
            for header in find_boxes(view, content, b"ihdr"):
                height, width = view.unpack(">II", header.start)
                blocks.stored_size = width, height
            blocks.rendering_data = b"".join(blocks.read_block(view, box) for box in find_boxes(view, content, b"colr"))
        elif box_type in {XMP_UUID, b"xml "}:
            if b"rdf-syntax-ns#" in (packet := blocks.read_block(view, content)):
                blocks.add_xmp_packet(packet)
        elif box_type in _EXIF_UUIDS:
            blocks.exif = Exif.from_bytes(blocks.read_block(view, content))
        elif box_type in _IPTC_UUIDS:
            blocks.iptc = blocks.read_block(view, content)
        elif box_type == _PHOTOSHOP_UUID:
            blocks.add_photoshop_resources(blocks.read_block(view, content))


def iter_jpeg_xl_picture_data(view: FileView) -> Iterator[ByteRange]:
    """Yield the codestream, which is the same bare or in boxes: an editor adds the boxes along with metadata."""
    if view.peek(0, 2) == _JPEG_XL_CODESTREAM:
        yield ByteRange(0, view.size)
        return
    # A partial codestream box starts with a 4-byte sequence number.
    parts = [
        ByteRange(content.start + 4 * (box_type == b"jxlp"), content.end)
        for box_type, content in iter_boxes(view)
        if box_type in {b"jxlc", b"jxlp"}
    ]
    if not parts:
        raise StructureError("the JPEG XL file has no codestream box")
    yield from parts


def read_jpeg_xl_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size and the metadata boxes into `blocks`. A `brob` box holds another, compressed with Brotli."""
    from imagecodecs import BrotliError, brotli_decode, jpegxl_info

    blocks.container_orientation = 1  # The codestream has its own, which overrides EXIF's and is in its size.
    for box_type, content in () if view.peek(0, 2) == _JPEG_XL_CODESTREAM else iter_boxes(view):
        inner_type = view.peek(content.start, 4) if box_type == b"brob" else box_type
        if inner_type not in {b"Exif", b"xml "}:
            continue
        data = blocks.read_block(view, content)
        if box_type == b"brob":
            try:
                data = bytes(brotli_decode(data[4:], out=max(1, min(blocks.remaining_bytes, MAX_XML_BYTES))))
            except BrotliError:
                blocks.error, blocks.remaining_bytes = "a compressed metadata box is damaged or too large", 0
                break
            blocks.reserve_bytes(max(len(data), _MIN_BROTLI_BOX_BYTES))
        if inner_type == b"Exif":
            blocks.exif = parse_exif_box(data)
        else:
            blocks.add_xmp_packet(data)
    parts = islice(iter_jpeg_xl_picture_data(view), 2)
    header = b"".join(view.peek(part.start, min(part.size, _MAX_JPEG_XL_HEADER_BYTES)) for part in parts)
    with suppress(RuntimeError, ValueError):
        shape = jpegxl_info(header, planar=True)["shape"]
        blocks.stored_size = shape[-1], shape[-2]
