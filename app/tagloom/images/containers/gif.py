"""The blocks of GIF 87a and 89a."""

import re
from collections.abc import Iterator

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_VERSION_BYTES = 6
_IMAGE, _EXTENSION, _TRAILER = b",", b"!", b";"
_METADATA_EXTENSIONS = {b"!\xfe", b"!\xff"}  # Comment and application.
_XMP_HEADER = b"!\xff\x0bXMP DataXMP"
# The packet is stored bare. A ramp of 257 bytes after it leads a reader of sub-blocks to the terminator.
_XMP_TRAILER = re.compile(rb"\x01\xff\xfe\xfd")


def _get_palette_size(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


def _iter_blocks(view: FileView) -> Iterator[tuple[bytes, ByteRange]]:
    """Yield the first two bytes and the range of the screen descriptor, then of each image and extension."""
    position = 13 + _get_palette_size(view.read(10, 1)[0])
    yield b"", ByteRange(_VERSION_BYTES, position)
    while (introducer := view.peek(position, 2))[:1] not in {_TRAILER, b""}:
        start = position
        if introducer.startswith(_IMAGE):
            position += 11 + _get_palette_size(view.read(position + 9, 1)[0])
        elif introducer.startswith(_EXTENSION):
            position += 2
        else:
            raise StructureError(f"the GIF block at offset {position:,} has an invalid type")
        while size := view.read(position, 1)[0]:
            position += 1 + size
        position += 1
        yield introducer, ByteRange(start, position)


def iter_picture_data(view: FileView) -> PictureData:
    """Yield the palettes and all frames. An editor changes the version from 87a to 89a, so that is left out."""
    blocks = [block for block in _iter_blocks(view) if block[0] not in _METADATA_EXTENSIONS]
    if not any(introducer.startswith(_IMAGE) for introducer, _ in blocks):
        raise StructureError("the GIF has no image data")
    yield from (extent for _, extent in blocks)


def read_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size and the XMP extension into `blocks`."""
    blocks.stored_size = view.unpack("<HH", _VERSION_BYTES)
    blocks.container_orientation = 1  # No viewer rotates a GIF.
    for introducer, extent in _iter_blocks(view):
        if introducer == _XMP_HEADER[:2] and view.peek(extent.start, len(_XMP_HEADER)) == _XMP_HEADER:
            start = extent.start + len(_XMP_HEADER)
            end = min(view.search(_XMP_TRAILER, start, 4), extent.end)
            blocks.add_xmp_packet(blocks.read_block(view, ByteRange(start, end)))
