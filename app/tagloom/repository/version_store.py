"""Storage of model versions, with their history, their leases, and the training lock and status."""

import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from tagloom.atomic_io import (
    STAGING_PREFIX,
    commit_directory,
    create_file_lock,
    create_private_directory,
    create_staging_directory,
    is_locked,
    read_replaceable,
    remove_directory,
    write_atomically,
)
from tagloom.errors import BusyError, ModelError
from tagloom.repository.state import VERSION_NAME, VersionHistory

HISTORY_FILE = "current.json"
TRAINING_BUSY_MESSAGE = "Another training of this model is running. Wait for it to end."

_STATUS_FILE = "training.json"
# `is_training` holds the training lock for an instant, so a training that starts must be able to wait.
_TRAINING_LOCK_TIMEOUT_SECONDS = 1

type HistoryUpdate = Callable[[VersionHistory], VersionHistory]


class VersionStore(ABC):
    """Versions are directories under `root / "versions"`, either the originals or cached copies."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._versions_directory = root / "versions"
        self._locks_directory = root / "locks"

    @abstractmethod
    def read_history(self) -> VersionHistory | None:
        """Return the history, or `None` if no training has ever started."""

    @abstractmethod
    def update_history(self, update: HistoryUpdate, new_version: tuple[str, Path] | None = None) -> VersionHistory:
        """Atomically replace the history with `update(history)`, adding `new_version` (name, staging directory)."""

    @abstractmethod
    def lock_training(self) -> AbstractContextManager[None]:
        """Hold the training lock, or raise `BusyError`."""

    @abstractmethod
    def is_training(self) -> bool:
        """Return whether any process holds the training lock."""

    @abstractmethod
    def read_status(self) -> str | None:
        """Return the text that `write_status` stored last."""

    @abstractmethod
    def write_status(self, text: str) -> None:
        """Store a serialized `TrainingStatus`."""

    def get_version_directory(self, version: str) -> Path:
        if not VERSION_NAME.fullmatch(version):
            raise ModelError(f"{version!r} is not the name of a version.")
        return self._versions_directory / version

    def create_staging_directory(self) -> AbstractContextManager[Path]:
        """Return a context with a directory in which to write a version for `publish`."""
        return create_staging_directory(create_private_directory(self._versions_directory))

    def publish(self, version: str, staging_directory: Path, *, activate: bool = True) -> None:
        """Store a staged version, make it current if `activate` is set, and prune old versions."""
        self.update_history(
            lambda history: history.append_version(version, self.get_leased_versions(), activate=activate),
            (version, staging_directory),
        )

    @contextmanager
    def lease_version(self, version: str | None) -> Iterator[None]:
        """Keep `version` and its predecessor from being pruned. The lease ends if this process dies."""
        with ExitStack() as stack:
            # Serving must start on a read-only or full disk, where no lease can be created.
            if version and VERSION_NAME.fullmatch(version):
                with suppress(OSError), self._lock_versions():
                    self.get_leased_versions()  # Removes the leases of dead processes.
                    path = self._locks_directory / f"{version}.{secrets.token_hex(8)}.lease"
                    stack.callback(path.unlink, missing_ok=True)
                    stack.enter_context(create_file_lock(path))
            yield

    def get_leased_versions(self) -> set[str]:
        """Return the versions on which a running process holds a lease."""
        leased = set()
        for path in self._locks_directory.glob("*.lease"):
            with suppress(PermissionError):  # Another user's lease cannot be tested, so it counts as held.
                if not is_locked(path):
                    path.unlink(missing_ok=True)
                    continue
            leased.add(path.name.partition(".")[0])
        return leased

    def _lock_versions(self) -> AbstractContextManager[object]:
        return create_file_lock(self._locks_directory / "versions.lock")

    def _prune_versions(self, history: VersionHistory) -> None:
        retained = {*history.all_versions, *self.get_leased_versions()}
        for path in list(self._versions_directory.glob("*")):
            if VERSION_NAME.fullmatch(path.name) and path.name not in retained:
                remove_directory(path)

    def _remove_staged_files(self) -> None:
        """Clean up after a killed training. The caller holds the training lock."""
        with self._lock_versions():
            for path in list(self._versions_directory.glob(f"{STAGING_PREFIX}*")):
                shutil.rmtree(path, ignore_errors=True)
            for path in list(self.root.glob(f"{STAGING_PREFIX}*.json")):
                path.unlink(missing_ok=True)


class LocalVersionStore(VersionStore):
    """Keeps everything as files in the model directory."""

    def read_history(self) -> VersionHistory | None:
        path = self.root / HISTORY_FILE
        has_versions = self._versions_directory.is_dir()  # Checked first: the history is written before any version.
        try:
            return VersionHistory.parse(read_replaceable(path), path)
        except FileNotFoundError:
            if has_versions:
                raise ModelError(f"{self.root} is damaged: it has versions, but no {HISTORY_FILE}.") from None
            return None
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}.") from error

    def update_history(self, update: HistoryUpdate, new_version: tuple[str, Path] | None = None) -> VersionHistory:
        with self._lock_versions():
            history = update(self.read_history() or VersionHistory(versions=()))
            if new_version:
                commit_directory(new_version[1], self.get_version_directory(new_version[0]))
            self.write_history(history)
            if new_version:
                self._prune_versions(history)
        return history

    def write_history(self, history: VersionHistory) -> None:
        write_atomically(self.root / HISTORY_FILE, history.model_dump_json(indent=2) + "\n", follow_symlinks=False)

    @contextmanager
    def lock_training(self) -> Iterator[None]:
        try:
            lock = create_file_lock(self._locks_directory / "training.lock").acquire(_TRAINING_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise BusyError(TRAINING_BUSY_MESSAGE) from None
        with lock:
            self._remove_staged_files()
            yield

    def is_training(self) -> bool:
        return os.access(self.root, os.W_OK) and is_locked(self._locks_directory / "training.lock")

    def read_status(self) -> str | None:
        path = self.root / _STATUS_FILE
        return read_replaceable(path).decode() if path.exists() else None

    def write_status(self, text: str) -> None:
        write_atomically(self.root / _STATUS_FILE, text, follow_symlinks=False)
