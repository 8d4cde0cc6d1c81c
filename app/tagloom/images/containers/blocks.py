"""What a container says about its picture, before any of it is interpreted as keywords."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from PIL import ExifTags

from tagloom.images.color import ADOBE_RGB, CodePoints
from tagloom.images.containers.exif import Exif, get_text_bytes
from tagloom.images.containers.view import ByteRange, FileView
from tagloom.limits import MAX_XML_BYTES

MAX_METADATA_BYTES = 2 * MAX_XML_BYTES
"""For all the blocks of a file together. PNG's raw profiles spell each byte as two hexadecimal digits."""

_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_UNCALIBRATED_COLOR_SPACE = (0xFFFF,)
_TRANSPOSING_ORIENTATIONS = {5, 6, 7, 8}
# Image resource ids, from Adobe's Photoshop File Formats Specification.
_IPTC_RESOURCE, _ICC_RESOURCE, _EXIF_RESOURCE, _XMP_RESOURCE = 1028, 1039, 1058, 1060
_MAX_RESOURCE_COUNT = 2**14


@dataclass(slots=True)
class MetadataBlocks:
    """The metadata blocks of one file. A container's reader fills it in, and stops at the first damage."""

    xmp_packets: list[bytes] = field(default_factory=list)
    iptc: bytes = b""
    exif: Exif = field(default_factory=Exif)
    icc_profile: bytes = b""
    stored_size: tuple[int, int] | None = None
    """Width and height before the orientation is applied."""
    container_orientation: int | None = None
    """As an EXIF value, for the formats whose own rotation overrides EXIF's."""
    sidecar_orientation: int | None = None
    """As an EXIF value, if a sidecar corrects the file's own."""
    container_code_points: CodePoints | None = None
    rendering_data: bytes = b""
    """Any other metadata that changes the decoded pixels."""
    error: str | None = None
    """Why a block is missing."""
    remaining_bytes: int = MAX_METADATA_BYTES

    @property
    def orientation(self) -> int:
        """The EXIF orientation, from 1 to 8, that makes the stored pixels upright according to the file itself."""
        values = [self.container_orientation, *self.exif.image.get(ExifTags.Base.Orientation, ())[:1]]
        orientation = next((value for value in values if value is not None), None)
        if orientation is None and (match := next(filter(None, map(_XMP_ORIENTATION.search, self.xmp_packets)), None)):
            orientation = int(match[1])
        return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1

    def set_sidecar_orientation(self, orientation: int | None) -> None:
        """Record a sidecar's `orientation`, unless it only repeats what the file says."""
        repeated = [self.orientation, *self.exif.image.get(ExifTags.Base.Orientation, ())[:1]]
        if self.container_orientation is not None:
            repeated.append(1)  # A tool whose codec applies the container's rotation calls the result unrotated.
        self.sidecar_orientation = None if orientation in repeated else orientation

    @property
    def size(self) -> tuple[int, int] | None:
        """The upright width and height."""
        if self.stored_size is None or min(self.stored_size) <= 0:
            return None
        width, height = self.stored_size
        return (
            (height, width)
            if (self.sidecar_orientation or self.orientation) in _TRANSPOSING_ORIENTATIONS
            else (width, height)
        )

    @property
    def code_points(self) -> CodePoints | None:
        """The colour space, if no ICC profile gives it. A camera set to Adobe RGB says so only in EXIF (DCF 2.0)."""
        is_adobe_rgb = (
            self.exif.photo.get(ExifTags.Base.ColorSpace) == _UNCALIBRATED_COLOR_SPACE
            and get_text_bytes(self.exif.interop, ExifTags.Interop.InteropIndex) == b"R03"
        )
        return self.container_code_points or (ADOBE_RGB if is_adobe_rgb else None)

    def reserve_bytes(self, byte_count: int) -> bool:
        """Count a block against `MAX_METADATA_BYTES`. Return False, and set `error`, if it does not fit."""
        if byte_count > self.remaining_bytes:
            self.error = f"the metadata is larger than the limit of {MAX_METADATA_BYTES:,} bytes"
            return False
        self.remaining_bytes -= byte_count
        return True

    def read_block(self, view: FileView, extent: ByteRange | None) -> bytes:
        """Return the part of `extent` that lies in the file; nothing if it is past the limit."""
        if extent is None or not self.reserve_bytes(max(0, min(extent.end, view.size) - extent.start)):
            return b""
        return view.peek(extent.start, extent.size)

    def add_xmp_packet(self, packet: bytes) -> None:
        if packet.strip(b"\0 \t\r\n"):
            self.xmp_packets.append(packet)

    def add_photoshop_resources(self, data: bytes, *, is_document: bool = False) -> None:
        """Take IPTC and XMP from image resources and, in a PSD (`is_document`), the ICC profile and EXIF too."""
        for resource_id, content in iter_resources(data):
            if resource_id == _IPTC_RESOURCE:
                self.iptc = self.iptc or content
            elif resource_id == _XMP_RESOURCE and not self.xmp_packets:
                self.add_xmp_packet(content)
            elif resource_id == _ICC_RESOURCE and is_document:
                self.icc_profile = content
            elif resource_id == _EXIF_RESOURCE and is_document:
                self.exif = Exif.from_bytes(content)


def iter_resources(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the id and content of each resource: a signature, an id, a padded name, a size and padded content."""
    position = 0
    for _ in range(_MAX_RESOURCE_COUNT):
        try:
            resource_id, name_size = struct.unpack_from(">4xHB", data, position)
            position += 7 + (name_size | 1)
            (size,) = struct.unpack_from(">I", data, position)
        except struct.error:
            return
        yield resource_id, data[position + 4 : position + 4 + size]
        position += 4 + size + size % 2
