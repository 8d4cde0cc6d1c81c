"""Bounded random access to a file whose structure is untrusted."""

import io
import os
import re
import struct
from bisect import bisect_right
from collections.abc import Buffer, Iterator
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple, Self

_BLOCK_BYTES = 2**18
# A valid file needs at most one read for each 255 bytes (GIF's sub-blocks), beside its headers and directories.
_BASE_READ_COUNT = 2**17
_BYTES_PER_EXTRA_READ = 128
# A valid file's bytes are searched once and hashed once. Ranges that overlap again and again are damage.
_MAX_PASS_COUNT = 4
_BASE_BYTE_COUNT = 2**24


class StructureError(Exception):
    """The container is truncated or inconsistent. The exception never leaves `tagloom.images`."""


class ByteRange(NamedTuple):
    """The bytes from `start` up to, but not including, `end`."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


type PictureData = Iterator[bytes | ByteRange]
"""The picture data of a file in a canonical order: literal bytes, and ranges of the file."""


class FileView:
    """Reads a seekable stream by offset. The total work is linear in its size, whatever its offsets say."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.size = stream.seek(0, os.SEEK_END)
        self._remaining_reads = _BASE_READ_COUNT + self.size // _BYTES_PER_EXTRA_READ
        self._remaining_bytes = _BASE_BYTE_COUNT + _MAX_PASS_COUNT * self.size

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(io.BytesIO(data))

    def peek(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes at `offset`: fewer at the end of the file."""
        size = max(0, min(size, self.size - offset))
        self._remaining_reads -= 1
        self._remaining_bytes -= size
        if offset < 0 or self._remaining_reads < 0 or self._remaining_bytes < 0:
            raise StructureError("its structure has invalid offsets or too many parts")
        self._stream.seek(min(offset, self.size))
        return self._stream.read(size)

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes at `offset`, or raise `StructureError`."""
        if size < 0 or offset + size > self.size or len(data := self.peek(offset, size)) != size:
            raise StructureError(f"{size:,} bytes at offset {offset:,} lie outside the file")
        return data

    def read_range(self, extent: ByteRange) -> bytes:
        return self.read(extent.start, extent.size)

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        """Return the fields of the `struct` format `layout` at `offset`."""
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def iter_blocks(self, extent: ByteRange) -> Iterator[bytes]:
        """Yield the bytes of `extent` in blocks of bounded size."""
        if not 0 <= extent.start <= extent.end <= self.size:
            raise StructureError(f"{extent.size:,} bytes at offset {extent.start:,} lie outside the file")
        for offset in range(extent.start, extent.end, _BLOCK_BYTES):
            yield self.read(offset, min(_BLOCK_BYTES, extent.end - offset))

    def search(self, pattern: re.Pattern[bytes], offset: int, match_size: int) -> int:
        """Return the offset of the first match at or after `offset`, or the file size.

        `match_size` is the maximum length of a match. Blocks grow, so that a near match costs little.
        """
        block_size = 2 * match_size
        while offset < self.size:
            if match := pattern.search(self.peek(offset, block_size + match_size - 1)):
                return offset + match.start()
            offset += block_size
            block_size = min(2 * block_size, _BLOCK_BYTES)
        return self.size


class RangeStream(io.RawIOBase):
    """Some ranges of a stream, read as one file: a codec sees the picture data without a copy of it."""

    def __init__(self, stream: BinaryIO, extents: list[ByteRange]) -> None:
        self._stream, self._extents, self._position = stream, extents, 0
        self._offsets = [0, *accumulate(extent.size for extent in extents)]

    @classmethod
    def open(cls, stream: BinaryIO, extents: list[ByteRange]) -> BinaryIO:
        """Return a buffered stream over `extents` of `stream`."""
        return io.BufferedReader(cls(stream, extents))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._offsets[-1])[whence]
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        index = bisect_right(self._offsets, self._position) - 1
        if index >= len(self._extents):
            return 0
        output = memoryview(buffer)
        self._stream.seek(self._extents[index].start + self._position - self._offsets[index])
        data = self._stream.read(min(len(output), self._offsets[index + 1] - self._position))
        output[: len(data)] = data
        self._position += len(data)
        return len(data)
