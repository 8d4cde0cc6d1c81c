"""The raw formats with a container of their own: Fujifilm's RAF, Minolta's MRW, Canon's CRW and Sigma's X3F."""

import re
from collections.abc import Iterator

from tagloom.images.containers import jpeg, tiff
from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_RAF_OFFSET_TABLE = 84
_RAF_IMAGE_SIZE_TAG = 0x111
_MAX_RAF_RECORD_COUNT = 1024
_CRW_SENSOR_DATA_TAG = 0x2005
_X3F_IMAGE_HEADER_BYTES = 28
_X3F_JPEG_FORMAT = 18
_XMP_START, _XMP_END = b"<x:xmpmeta", b"</x:xmpmeta>"


def iter_raf_picture_data(view: FileView) -> PictureData:
    """Yield the sensor data and its header, which follow the JPEG preview that holds all the metadata."""
    preview_start, preview_size, start = view.unpack(">3I", _RAF_OFFSET_TABLE)
    if not preview_start + preview_size <= start < view.size:
        raise StructureError("the RAF has no sensor data after its preview")
    yield from jpeg.iter_picture_data(view, preview_start)
    yield ByteRange(start, view.size)


def read_raf_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the preview's metadata into `blocks`, and the image size from the records before the sensor data."""
    preview_start, position = view.unpack(">I4xI", _RAF_OFFSET_TABLE)
    jpeg.read_metadata(view, blocks, preview_start)
    (record_count,), position = view.unpack(">I", position), position + 4
    for _ in range(min(record_count, _MAX_RAF_RECORD_COUNT)):
        tag, size, height, width = view.unpack(">4H", position)
        if tag == _RAF_IMAGE_SIZE_TAG:
            blocks.stored_size = width, height
            return
        position += 4 + size


def _read_mrw_blocks(view: FileView) -> dict[bytes, ByteRange]:
    """Return the header's blocks by type, and under the empty type the sensor data that follows them."""
    position, end = 8, 8 + view.unpack(">I", 4)[0]
    extents = {b"": ByteRange(end, view.size)}
    while position < end:
        block_type, size = view.unpack(">4sI", position)
        extents[block_type] = ByteRange(position + 8, position + 8 + size)
        position += 8 + size
    return extents


def iter_mrw_picture_data(view: FileView) -> PictureData:
    """Yield the sensor's description (PRD) and data."""
    extents = _read_mrw_blocks(view)
    if b"\0PRD" not in extents or extents[b""].size <= 0:
        raise StructureError("the MRW has no sensor data")
    yield from (extents[b"\0PRD"], extents[b""])


def read_mrw_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    if extent := _read_mrw_blocks(view).get(b"\0TTW"):
        tiff.read_metadata(view, blocks, extent.start)


def iter_crw_picture_data(view: FileView) -> PictureData:
    """Yield the sensor data. The last 4 bytes of the file point to the root table of its heap (CIFF 1.0)."""
    (heap,) = view.unpack("<I", 2)
    table = heap + view.unpack("<I", view.size - 4)[0]
    for index in range(view.unpack("<H", table)[0]):
        tag, size, offset = view.unpack("<HII", table + 2 + 10 * index)
        if tag == _CRW_SENSOR_DATA_TAG and size:
            yield ByteRange(heap + offset, heap + offset + size)
            return
    raise StructureError("the CRW has no sensor data")


def read_crw_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """CIFF has no record for XMP. ExifTool appends a packet in a trailer, where a scan finds it."""
    start = view.search(re.compile(_XMP_START), 0, len(_XMP_START))
    end = view.search(re.compile(_XMP_END), start, len(_XMP_END))
    if end < view.size:
        blocks.add_xmp_packet(blocks.read_block(view, ByteRange(start, end + len(_XMP_END))))


def _iter_x3f_images(view: FileView) -> Iterator[tuple[bool, ByteRange]]:
    """Yield whether each image section is a JPEG preview, and its range. The last 4 bytes point to the table."""
    (table,) = view.unpack("<I", view.size - 4)
    for index in range(view.unpack("<I", table + 8)[0]):
        offset, size, section_type = view.unpack("<II4s", table + 12 + 12 * index)
        if section_type in {b"IMAG", b"IMA2"}:
            yield view.unpack("<I", offset + 12) == (_X3F_JPEG_FORMAT,), ByteRange(offset, offset + size)


def iter_x3f_picture_data(view: FileView) -> PictureData:
    """Yield the image sections but for the JPEG previews, which hold the metadata."""
    extents = [extent for is_jpeg, extent in _iter_x3f_images(view) if not is_jpeg]
    if not extents:
        raise StructureError("the X3F has no sensor data")
    yield from extents


def read_x3f_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    for is_jpeg, extent in _iter_x3f_images(view):
        if is_jpeg and not blocks.exif.image:
            jpeg.read_metadata(view, blocks, extent.start + _X3F_IMAGE_HEADER_BYTES)
