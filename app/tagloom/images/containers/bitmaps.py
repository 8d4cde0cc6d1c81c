"""BMP and Netpbm (PBM, PGM and PPM), which hold no metadata but for Netpbm's comments."""

import re

from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_MAX_NETPBM_HEADER_BYTES = 2**16
_NETPBM_FIELD = rb"(?:\s|#[^\r\n]*+)++(\d{1,10}+)"
# A bitmap (P1 or P4) has a width and a height; the others also have a maximum value.
_NETPBM_HEADER = re.compile(rb"(P(?:([14])|[2356]))%b%b(?(2)|%b)\s" % ((_NETPBM_FIELD,) * 3))
_BMP_CORE_HEADER_BYTES = 12


def _match_netpbm_header(view: FileView) -> re.Match[bytes]:
    if header := _NETPBM_HEADER.match(view.peek(0, _MAX_NETPBM_HEADER_BYTES)):
        return header
    raise StructureError("the Netpbm header is invalid")


def iter_netpbm_picture_data(view: FileView) -> PictureData:
    """Yield the header's fields without its comments, and the samples."""
    header = _match_netpbm_header(view)
    yield repr(header.groups()).encode()
    yield ByteRange(header.end(), view.size)


def read_netpbm_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    header = _match_netpbm_header(view)
    blocks.stored_size = int(header[3]), int(header[4])


def iter_bmp_picture_data(view: FileView) -> PictureData:
    yield ByteRange(0, view.size)


def read_bmp_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size. A negative height means that the rows are stored from the top."""
    width, height = view.unpack("<HH" if view.unpack("<I", 14) == (_BMP_CORE_HEADER_BYTES,) else "<ii", 18)
    blocks.stored_size = width, abs(height)
