"""An image as a file: opening it, its size limit, its content hash, its stamp and its printable name."""

import io
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tagloom.atomic_io import compute_checksum
from tagloom.errors import ImageError, TooLargeError
from tagloom.limits import MAX_IMAGE_BYTES

type FileSource = Path | bytes | BinaryIO
"""A file by its path, its content, or a seekable binary stream."""


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file for reading, or raise `ImageError`. A pipe or a device could block, so it is refused."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ImageError("not a regular file")
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise ImageError(f"the file cannot be read: {error.strerror}") from error


@contextmanager
def open_source(source: FileSource) -> Iterator[BinaryIO]:
    """Yield `source` as a stream at offset 0. The caller's own stream is left open, and rewound."""
    if isinstance(source, Path):
        with open_file(source) as stream:
            yield stream
        return
    stream = io.BytesIO(source) if isinstance(source, bytes) else source
    stream.seek(0)
    try:
        yield stream
    finally:
        stream.seek(0)


def check_file_size(stream: BinaryIO) -> None:
    """Refuse a file that is empty or larger than `MAX_IMAGE_BYTES`, and rewind `stream`."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if size == 0:
        raise ImageError("the file is empty")
    if size > MAX_IMAGE_BYTES:
        raise TooLargeError(f"the file has {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")


def read_image_bytes(path: Path) -> bytes:
    """Return the whole file, for a caller that both hashes and decodes it."""
    with open_file(path) as stream:
        check_file_size(stream)
        return stream.read()


def compute_content_hash(source: FileSource) -> str:
    """Return the SHA-256 of the whole file, metadata included, in hexadecimal."""
    with open_source(source) as stream:
        return compute_checksum(stream)


def escape_path(path: Path | str) -> str:
    r"""Return a file name as valid text for ids, JSON and terminals: a byte that is not UTF-8 shows as `\xe9`."""
    try:
        return str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:  # JSON can spell a lone surrogate that stands for no byte.
        return str(path).encode(errors="backslashreplace").decode()


def get_file_stamp(path: Path) -> str | None:
    """Return a value that differs after any write to the file, or None if the file is missing.

    The change time is part of it because keyword editors can keep both the size and the modification time.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}-{zlib.crc32(os.fsencode(path)):x}"
