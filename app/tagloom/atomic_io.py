"""Crash-safe file operations that preserve ownership, file locks and checksums."""

import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

STAGING_PREFIX = ".unfinished-"
"""Starts the name of every staging file and directory. A killed process can leave one behind."""

_IS_WINDOWS = os.name == "nt"
# Windows refuses to replace a file that is open, and to open one that is being replaced. Both states are brief.
_SHARING_RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0)
_CHECKSUM_CHUNK_BYTES = 2**20


def compute_checksum(source: bytes | BinaryIO | Path) -> str:
    """Return the SHA-256 of `source` in hex. A stream is read from offset 0 and rewound."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    if isinstance(source, Path):
        with source.open("rb") as stream:
            return compute_checksum(stream)
    digest = hashlib.sha256()
    source.seek(0)
    while chunk := source.read(_CHECKSUM_CHUNK_BYTES):
        digest.update(chunk)
    source.seek(0)
    return digest.hexdigest()


def inherit_owner(path: Path, reference: Path | None = None) -> None:
    """When running as root, give `path` the owner of `reference`, by default its parent directory."""
    if not _IS_WINDOWS and os.geteuid() == 0:
        _copy_owner(reference or path.parent, path)


def create_private_directory(path: Path) -> Path:
    """Create `path` with mode 0700 unless it exists, and return it."""
    if not path.is_dir():
        missing = [directory for directory in (path, *path.parents) if not directory.exists()]
        path.mkdir(0o700, parents=True, exist_ok=True)
        for directory in reversed(missing):
            inherit_owner(directory)
    return path


def create_private_file(path: Path) -> Path:
    """Create an empty file with mode 0600 unless `path` exists, and return it. An existing file is not opened."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        inherit_owner(path)
    return path


@contextmanager
def stage_file(path: Path, *, mode: int | None = 0o600, follow_symlinks: bool = True) -> Iterator[Path]:
    """Yield an empty staging file that atomically replaces `path` if the block exits without an exception.

    Args:
        path: The destination. An existing file keeps its mode, owner and extended attributes.
        mode: The mode of a new file, before the umask. `None` means 0666.
        follow_symlinks: Whether to replace the target of a symbolic link instead of the link.
    """
    path = path.resolve() if follow_symlinks else path
    is_replacement = path.exists() and not path.is_symlink()
    staging_path = path.with_name(STAGING_PREFIX + secrets.token_hex(8) + path.suffix)
    try:
        staging_path.touch(0o600 if is_replacement else 0o666 if mode is None else mode, exist_ok=False)
        yield staging_path
        _sync_path(staging_path)
        if is_replacement:
            _copy_attributes(path, staging_path)
        else:
            inherit_owner(staging_path)
        _retry_sharing_violations(lambda: staging_path.replace(path))
    finally:
        with suppress(OSError):
            staging_path.unlink()
    _sync_path(path.parent)


def write_atomically(path: Path, data: str | bytes, *, mode: int | None = 0o600, follow_symlinks: bool = True) -> None:
    """Replace `path` with `data`, encoding text as UTF-8. The options are those of `stage_file`."""
    with stage_file(path, mode=mode, follow_symlinks=follow_symlinks) as staging_path:
        staging_path.write_bytes(data.encode() if isinstance(data, str) else data)


def read_replaceable(path: Path) -> bytes:
    """Read a file that another process may be replacing with `write_atomically`."""
    return _retry_sharing_violations(path.read_bytes)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a private directory in `parent`. It is removed on exit unless `commit_directory` has renamed it."""
    staging_directory = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=parent))
    try:
        inherit_owner(staging_directory)
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def sync_directory(directory: Path, *, private: bool = True, owner_reference: Path | None = None) -> None:
    """Set the modes (0600/0700 if `private`, else 0644/0755) and the owner of a tree, and flush it to disk."""
    file_mode, directory_mode = (0o600, 0o700) if private else (0o644, 0o755)
    for entry in [*directory.rglob("*"), directory]:
        entry.chmod(directory_mode if entry.is_dir() else file_mode)
        _sync_path(entry)
        inherit_owner(entry, owner_reference or directory.parent)


def commit_directory(staging_directory: Path, path: Path, *, private: bool = True) -> None:
    """Apply `sync_directory` to `staging_directory`, then rename it to `path`."""
    sync_directory(staging_directory, private=private)
    rename_durably(staging_directory, path)


def rename_durably(source: Path, destination: Path) -> None:
    """Rename `source` and flush the new directory entry to disk."""
    _retry_sharing_violations(lambda: source.rename(destination))
    _sync_path(destination.parent)


def remove_directory(path: Path) -> None:
    """Rename `path` before deleting it, so that no reader sees a partial tree."""
    with create_staging_directory(path.parent) as staging_directory:
        path.rename(staging_directory / path.name)


def create_file_lock(path: Path) -> BaseFileLock:
    """Return an unacquired lock that the operating system releases when its holder exits."""
    create_private_directory(path.parent)
    return FileLock(create_private_file(path), mode=0o600, thread_local=False)


def is_locked(path: Path) -> bool:
    """Return whether any process holds the file lock at `path`."""
    if not path.exists():
        return False
    try:
        with create_file_lock(path).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _copy_owner(source: Path, destination: Path) -> None:
    if not _IS_WINDOWS:
        with suppress(OSError):  # Some file systems have no owners, and only root may give a file away.
            status = source.stat()
            os.chown(destination, -1, status.st_gid, follow_symlinks=False)
            os.chown(destination, status.st_uid, -1, follow_symlinks=False)


def _copy_attributes(source: Path, destination: Path) -> None:
    """Copy the owner, mode and extended attributes, but not the timestamps."""
    status = destination.stat()
    with suppress(OSError):
        shutil.copystat(source, destination)
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
    _copy_owner(source, destination)


def _retry_sharing_violations[Result](operation: Callable[[], Result]) -> Result:
    for delay in _SHARING_RETRY_DELAYS if _IS_WINDOWS else ():
        with suppress(PermissionError):
            return operation()
        time.sleep(delay)
    return operation()


def _sync_path(path: Path) -> None:
    if not path.is_dir():
        with path.open("r+b") as stream:
            os.fsync(stream.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
