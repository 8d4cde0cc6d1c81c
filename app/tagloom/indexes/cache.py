"""Index files. Each is written atomically, and ignored unless its checksum matches."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tagloom.atomic_io import (
    STAGING_PREFIX,
    compute_checksum,
    create_private_directory,
    read_replaceable,
    stage_file,
    write_atomically,
)

logger = logging.getLogger(__name__)

_FORMAT_VERSION = "2"
_RETAINED_FILE_COUNT = 3
"""For the served version, for a rollback, and for a version that is being compared."""
_STAGING_EXPIRY_SECONDS = 3600


class _CacheMetadata(BaseModel):
    revision: int
    checksum: str


class CacheFile:
    """A payload that can be memory-mapped, and a JSON file with its checksum and the library revision it reflects."""

    def __init__(self, directory: Path, name: str, *dependencies: str) -> None:
        """`dependencies` identify everything that determines the payload, except the revision."""
        digest = compute_checksum("\0".join((_FORMAT_VERSION, *dependencies)).encode())[:16]
        self.name = name
        self.path = directory / f"{name}-{digest}.cache"
        self._metadata_path = self.path.with_suffix(".json")

    def read_revision(self) -> int | None:
        """Return the revision that the payload reflects, or `None` if it is missing or corrupt."""
        try:
            metadata = _CacheMetadata.model_validate_json(read_replaceable(self._metadata_path))
            return metadata.revision if compute_checksum(self.path) == metadata.checksum else None
        except OSError, ValidationError:
            return None

    def save_payload(self, revision: int, write_payload: Callable[[Path], None]) -> bool:
        """Store the file that `write_payload` fills. Return `False` if the disk is full or read-only."""
        try:
            create_private_directory(self.path.parent)
            with stage_file(self.path) as staging_path:
                write_payload(staging_path)
                metadata = _CacheMetadata(revision=revision, checksum=compute_checksum(staging_path))
            write_atomically(self._metadata_path, metadata.model_dump_json())
        except OSError as error:
            logger.warning("The %s index cannot be saved and stays in memory: %s", self.name, error)
            return False
        self._prune_directory()
        return True

    def _prune_directory(self) -> None:
        with suppress(OSError):  # Another process may be pruning too.
            payloads = sorted(self.path.parent.glob(f"{self.name}-*.cache"), key=lambda path: path.stat().st_mtime)
            for path in payloads[:-_RETAINED_FILE_COUNT]:
                path.unlink()
                path.with_suffix(".json").unlink(missing_ok=True)
            for path in self.path.parent.glob(f"{STAGING_PREFIX}*"):
                if time.time() - path.stat().st_mtime > _STAGING_EXPIRY_SECONDS:
                    path.unlink()
