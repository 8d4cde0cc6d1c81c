"""The RIFF chunks of WebP (RFC 9649)."""

from collections.abc import Iterator

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_HEADER_BYTES = 12
_IMAGE_CHUNKS = {b"VP8 ", b"VP8L", b"ANMF"}
_DIMENSION_MASK = 2**14 - 1


def _iter_chunks(view: FileView) -> Iterator[tuple[bytes, ByteRange]]:
    position, end = _HEADER_BYTES, min(view.size, 8 + view.unpack("<I", 4)[0])
    while position + 8 <= end:
        chunk_type, size = view.unpack("<4sI", position)
        yield chunk_type, ByteRange(position + 8, position + 8 + size)
        position += 8 + size + size % 2


def iter_picture_data(view: FileView) -> PictureData:
    """Yield the image, alpha and animation chunks.

    An editor adds the VP8X chunk along with the first metadata, so its canvas size counts only in an animation.
    """
    chunks = list(_iter_chunks(view))
    chunk_types = {chunk_type for chunk_type, _ in chunks}
    if not chunk_types & _IMAGE_CHUNKS:
        raise StructureError("the WebP has no image data")
    for chunk_type, extent in chunks:
        if chunk_type in _IMAGE_CHUNKS or chunk_type in {b"ALPH", b"ANIM"}:
            yield ByteRange(extent.start - 8, extent.end)
        elif chunk_type == b"VP8X" and b"ANIM" in chunk_types:
            yield ByteRange(extent.start + 4, extent.end)


def read_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size and the metadata chunks into `blocks`."""
    for chunk_type, extent in _iter_chunks(view):
        if chunk_type in {b"XMP ", b"XMP\0"}:
            blocks.add_xmp_packet(blocks.read_block(view, extent))
        elif chunk_type == b"EXIF":
            blocks.exif = Exif.from_bytes(blocks.read_block(view, extent))
        elif chunk_type == b"ICCP":
            blocks.icc_profile = blocks.read_block(view, extent)
        elif chunk_type == b"VP8X":
            width, height = (int.from_bytes(side, "little") + 1 for side in view.unpack("4x3s3s", extent.start))
            blocks.stored_size = width, height
        elif chunk_type == b"VP8 " and blocks.stored_size is None:
            width, height = view.unpack("<6xHH", extent.start)
            blocks.stored_size = width & _DIMENSION_MASK, height & _DIMENSION_MASK
        elif chunk_type == b"VP8L" and blocks.stored_size is None:
            (bits,) = view.unpack("<xI", extent.start)
            blocks.stored_size = (bits & _DIMENSION_MASK) + 1, (bits >> 14 & _DIMENSION_MASK) + 1
