"""TIFF's image file directories (IFDs), which also hold EXIF and the structure of most raw formats."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from PIL.ExifTags import IFD, Base

from tagloom.images.containers.view import ByteRange, FileView, StructureError

type TagValue = bytes | tuple[float, ...]
"""The bytes of a BYTE, ASCII or UNDEFINED tag, or the numbers of any other."""

# The `struct` codes of each field type: TIFF 6.0 section 2, BigTIFF (16 to 18) and EXIF 3.0's UTF-8 (129).
_TYPE_CODES = {1: "B", 2: "B", 3: "H", 4: "I", 5: "II", 6: "b", 7: "B", 8: "h", 9: "i", 10: "ii", 11: "f", 12: "d"}
_TYPE_CODES |= {13: "I", 16: "Q", 17: "q", 18: "Q", 129: "B"}
_TYPE_SIZES = {field_type: struct.calcsize(f"<{codes}") for field_type, codes in _TYPE_CODES.items()}
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_BIG_TIFF_VERSION = 43
_MAX_ENTRY_COUNT = 4096
_MAX_VALUE_COUNT = 2**20
# Larger values are maker notes, previews and offset tables. Captions fit, as JPEG limits all of EXIF to 64 KiB.
_MAX_EXIF_VALUE_BYTES = 2**16
_MAX_EXIF_NUMBER_COUNT = 16


class _Entry(NamedTuple):
    field_type: int
    extent: ByteRange


class TiffDirectory:
    """One IFD. Values are read on demand; offsets count from `base`, the position of the TIFF header."""

    def __init__(self, view: FileView, base: int = 0, offset: int | None = None) -> None:
        """Read the IFD at `offset`, or the first one."""
        self._view, self.base = view, base
        if (byte_order := _BYTE_ORDERS.get(view.read(base, 2))) is None:
            raise StructureError("the TIFF header has no byte-order mark")
        self.byte_order = byte_order
        is_big = view.unpack(f"{byte_order}H", base + 2) == (_BIG_TIFF_VERSION,)
        count_code, count_size, offset_code, offset_size = ("Q", 8, "Q", 8) if is_big else ("H", 2, "I", 4)
        if offset is None:
            (offset,) = view.unpack(byte_order + offset_code, base + offset_size)
        (entry_count,) = view.unpack(byte_order + count_code, base + offset)
        if entry_count > _MAX_ENTRY_COUNT:
            raise StructureError(f"a TIFF directory has {entry_count:,} entries")
        layout = struct.Struct(f"{byte_order}HH2{offset_code}")
        position = base + offset + count_size
        self._entries: dict[int, _Entry] = {}
        for tag, field_type, count, pointer in layout.iter_unpack(view.read(position, entry_count * layout.size)):
            position += layout.size
            if field_type in _TYPE_SIZES:
                size = count * _TYPE_SIZES[field_type]
                start = position - offset_size if size <= offset_size else base + pointer
                self._entries[tag] = _Entry(field_type, ByteRange(start, start + size))
        self.next_offset = int.from_bytes(view.peek(position, offset_size), "little" if byte_order == "<" else "big")

    def __contains__(self, tag: int) -> bool:
        return tag in self._entries

    def get_extent(self, tag: int) -> ByteRange | None:
        """Return where the value of `tag` lies, whatever type it declares."""
        return self._entries[tag].extent if tag in self._entries else None

    def read_value(self, tag: int) -> TagValue:
        """Return the value of `tag`, which is empty if the tag is missing."""
        if tag not in self._entries:
            return ()
        field_type, extent = self._entries[tag]
        codes = _TYPE_CODES[field_type]
        if (count := extent.size // _TYPE_SIZES[field_type]) > _MAX_VALUE_COUNT:
            raise StructureError(f"TIFF tag {tag} has {count:,} values")
        data = self._view.read_range(extent)
        if codes == "B":
            return data
        numbers = struct.unpack(f"{self.byte_order}{count * len(codes)}{codes[0]}", data)
        if len(codes) == 1:
            return numbers
        ratios = zip(numbers[::2], numbers[1::2], strict=True)
        return tuple(numerator / denominator if denominator else math.nan for numerator, denominator in ratios)

    def read_integers(self, tag: int) -> list[int]:
        return [value for value in self.read_value(tag) if isinstance(value, int)]

    def read_integer(self, tag: int, default: int = 0) -> int:
        return next(iter(self.read_integers(tag)), default)

    def read_directory(self, offset: int) -> TiffDirectory:
        """Return another IFD of the same file."""
        return TiffDirectory(self._view, self.base, offset)

    def read_small_values(self) -> dict[int, TagValue]:
        """Return the descriptive tags. A damaged tag is left out and costs no other."""
        values = {}
        for tag, (field_type, extent) in self._entries.items():
            is_text = _TYPE_CODES[field_type] == "B"
            if extent.size <= (_MAX_EXIF_VALUE_BYTES if is_text else _MAX_EXIF_NUMBER_COUNT * _TYPE_SIZES[field_type]):
                try:
                    values[tag] = self.read_value(tag)
                except StructureError:
                    continue
        return values


@dataclass(slots=True)
class Exif:
    """The descriptive tags of IFD0 (`image`), the Exif IFD (`photo`), the GPS IFD and the Interoperability IFD."""

    image: dict[int, TagValue] = field(default_factory=dict)
    photo: dict[int, TagValue] = field(default_factory=dict)
    gps: dict[int, TagValue] = field(default_factory=dict)
    interop: dict[int, TagValue] = field(default_factory=dict)
    byte_order: str = "<"

    @classmethod
    def from_directory(cls, directory: TiffDirectory) -> Self:
        """Read IFD0 and the IFDs that it points to. A damaged IFD is left empty."""
        exif = cls(directory.read_small_values(), byte_order=directory.byte_order)
        with suppress(StructureError):
            if offset := directory.read_integer(IFD.GPSInfo):
                exif.gps = directory.read_directory(offset).read_small_values()
        with suppress(StructureError):
            if offset := directory.read_integer(IFD.Exif):
                photo = directory.read_directory(offset)
                exif.photo = photo.read_small_values()
                if offset := photo.read_integer(IFD.Interop):
                    exif.interop = directory.read_directory(offset).read_small_values()
        return exif

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read an EXIF block, with or without JPEG's `Exif` prefix. A damaged block gives no tags."""
        start = 0
        while data.startswith(b"Exif\0", start):
            start += 6
        try:
            return cls.from_directory(TiffDirectory(FileView.from_bytes(data), start))
        except StructureError:
            return cls()

    def get_image_size(self) -> tuple[int, int] | None:
        """Return the width and height that the camera recorded, for raw formats that state them nowhere else."""
        sides = [*self.photo.get(Base.ExifImageWidth, ()), *self.photo.get(Base.ExifImageHeight, ())]
        match sides:
            case [int(width), int(height)]:
                return width, height
        return None


def get_text_bytes(tags: dict[int, TagValue], tag: int) -> bytes:
    """Return an ASCII tag up to its terminator; empty if it is missing or numeric."""
    value = tags.get(tag)
    return value.partition(b"\0")[0] if isinstance(value, bytes) else b""
