"""The chunks of PNG and APNG."""

import zlib
from collections.abc import Iterator

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

SIGNATURE_BYTES = 8
_ANCILLARY_PICTURE_CHUNKS = {b"tRNS", b"acTL", b"fcTL", b"fdAT"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
_MAX_KEYWORD_BYTES = 80
_XMP_KEYWORD = b"xml:com.adobe.xmp"
# ImageMagick's convention, which ExifTool and Exiv2 follow: a name, a size and hexadecimal digits, a line each.
_RAW_PROFILE_KEYWORDS = {b"raw profile type " + name for name in (b"xmp", b"iptc", b"8bim", b"exif", b"app1")}


def iter_chunks(view: FileView) -> Iterator[tuple[bytes, ByteRange]]:
    """Yield the type and the data range of each chunk before IEND."""
    position = SIGNATURE_BYTES
    while position < view.size:
        size, chunk_type = view.unpack(">I4s", position)
        if chunk_type == b"IEND":
            return
        if not chunk_type.isalpha():
            raise StructureError(f"the PNG chunk at offset {position:,} has an invalid type")
        yield chunk_type, ByteRange(position + 8, position + 8 + size)
        position += 12 + size


def is_picture_chunk(chunk_type: bytes) -> bool:
    """A chunk is critical if its type starts with a capital letter."""
    return chunk_type[:1].isupper() or chunk_type in _ANCILLARY_PICTURE_CHUNKS


def iter_picture_data(view: FileView) -> PictureData:
    """Yield the size, type and data of the header, palette, transparency and image chunks of all frames."""
    chunks = [(chunk_type, extent) for chunk_type, extent in iter_chunks(view) if is_picture_chunk(chunk_type)]
    if not any(chunk_type == b"IDAT" for chunk_type, _ in chunks):
        raise StructureError("the PNG has no image data")
    yield from (ByteRange(extent.start - 8, extent.end) for _, extent in chunks)


def read_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the metadata chunks into `blocks`, including those after the image data."""
    for chunk_type, extent in iter_chunks(view):
        try:
            if chunk_type == b"IHDR":
                blocks.stored_size = view.unpack(">II", extent.start)
            elif chunk_type == b"eXIf":
                blocks.exif = Exif.from_bytes(blocks.read_block(view, extent))
            elif chunk_type == b"iCCP":
                blocks.icc_profile = _decompress(blocks.read_block(view, extent).partition(b"\0")[2][1:], blocks)
            elif chunk_type in _TEXT_CHUNKS:
                _read_text_chunk(view, chunk_type, extent, blocks)
        except (zlib.error, ValueError, IndexError) as error:
            if chunk_type in _TEXT_CHUNKS:
                blocks.error = blocks.error or f"a {chunk_type.decode()} metadata chunk is damaged: {error}"


def _read_text_chunk(view: FileView, chunk_type: bytes, extent: ByteRange, blocks: MetadataBlocks) -> None:
    keyword = view.peek(extent.start, min(extent.size, _MAX_KEYWORD_BYTES)).partition(b"\0")[0].lower()
    if keyword != _XMP_KEYWORD and keyword not in _RAW_PROFILE_KEYWORDS:
        return
    text = blocks.read_block(view, extent)[len(keyword) + 1 :]
    if chunk_type == b"zTXt":
        text = _decompress(text[1:], blocks)
    elif chunk_type == b"iTXt":
        is_compressed, text = text[0], text[2:].split(b"\0", 2)[2]
        text = _decompress(text, blocks) if is_compressed else text
    if keyword == _XMP_KEYWORD:
        blocks.add_xmp_packet(text)
        return
    profile = bytes.fromhex(text.split(b"\n", 3)[3].decode())
    if keyword.endswith(b"xmp"):
        if not blocks.xmp_packets:
            blocks.add_xmp_packet(profile)
    elif profile.startswith(b"8BIM"):
        blocks.add_photoshop_resources(profile)
    elif keyword.endswith(b"iptc"):
        blocks.iptc = profile
    elif not blocks.exif.image:
        blocks.exif = Exif.from_bytes(profile)


def _decompress(data: bytes, blocks: MetadataBlocks) -> bytes:
    text = zlib.decompressobj().decompress(data, blocks.remaining_bytes + 1)
    if blocks.reserve_bytes(len(text)):
        return text
    blocks.remaining_bytes = 0  # Or each further chunk could expand to the limit again.
    return b""
