"""Opening a model directory, and access to its versions and its library."""

import os
import shutil
import tempfile
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self, cast

from platformdirs import user_data_path
from pydantic import ValidationError

from tagloom.atomic_io import create_private_directory
from tagloom.errors import ModelError, NotFoundError, StorageError
from tagloom.repository.state import STARTER_VERSION, TrainingStatus, VersionHistory
from tagloom.repository.version_store import HISTORY_FILE, LocalVersionStore, VersionStore

if TYPE_CHECKING:
    from tagloom.arrays import Features
    from tagloom.images import Fingerprint
    from tagloom.labels import Label
    from tagloom.library import ExtractorKeys, LabelMapping, Library
    from tagloom.library.backends.postgres import PostgresDatabase
    from tagloom.library.database import Database
    from tagloom.model import Model

LIBRARY_FILE = "library.sqlite"
FILE_SYSTEM_ENTRIES = frozenset({"lost+found", ".DS_Store"})
"""Names that an otherwise empty directory can contain."""

_CACHE_DIRECTORY = "cache"
# With less free space than this the disk counts as full, and the cache goes to the temporary directory.
_MIN_CACHE_FREE_BYTES = 2**20


class ModelRepository:
    """A model directory. It is thread-safe; opening it writes nothing, and SQLAlchemy loads only with the library."""

    def __init__(self, path: Path, database_url: str | None, *, starts_with_starter: bool) -> None:
        self.path = path
        self.database_url = database_url
        self._starts_with_starter = starts_with_starter
        self._can_restore_starter = starts_with_starter and not database_url
        self._lock = threading.RLock()
        self._resources = ExitStack()
        self._library: Library | None = None
        self._version_store: VersionStore | None = None
        self._temporary_directory: Path | None = None
        self._empty_mapping: LabelMapping | None = None

    @classmethod
    def open(
        cls, path: str | os.PathLike[str] | None = None, *, database_url: str | None = None, create: bool = False
    ) -> Self:
        """Open a model directory.

        Args:
            path: Defaults to `TAGLOOM_MODEL`, or else to a directory in the user's data directory.
            database_url: Defaults to `TAGLOOM_DATABASE_URL`. An empty string selects SQLite.
            create: Whether to create the directory if it does not exist.
        """
        if database_url is None:
            database_url = os.environ.get("TAGLOOM_DATABASE_URL")
        user_directory = user_data_path("tagloom", appauthor=False) / "model"
        default = Path(os.environ.get("TAGLOOM_MODEL") or user_directory).expanduser().absolute()
        directory = default if path is None else Path(path).expanduser().absolute()
        if directory.exists() and not directory.is_dir():
            raise ModelError(f"{directory} is a file, not a model directory.")
        if not (directory.exists() or create or database_url or directory == user_directory):
            raise ModelError(
                f"The model directory {directory} does not exist. Create it with: tagloom train SOURCE --out DIR"
            )
        starts_with_starter = create or directory == default or bool(database_url) or _is_unused(directory)
        repository = cls(directory, database_url or None, starts_with_starter=starts_with_starter)
        if create:
            repository._create_directory()
        return repository

    @property
    def library(self) -> Library:
        """The library, created on first use. In a read-only directory it refuses writes."""
        with self._lock:
            if self._library is None:
                from tagloom.library import Library

                self._library = Library(self._open_database())
                self._resources.callback(self._library.database.close)
            return self._library

    @property
    def has_library(self) -> bool:
        return bool(self._library or self.database_url) or (self.path / LIBRARY_FILE).exists()

    @property
    def version_store(self) -> VersionStore:
        with self._lock:
            if self._version_store is None and self.database_url:
                from tagloom.repository.postgres_version_store import PostgresVersionStore

                database = cast("PostgresDatabase", self.library.database)
                self._version_store = PostgresVersionStore(self.cache_directory, database)
            self._version_store = self._version_store or LocalVersionStore(self.path)
            return self._version_store

    @property
    def cache_directory(self) -> Path:
        """A directory for derived data. It is temporary if the model directory is read-only or its disk is full."""
        with self._lock:
            if self._temporary_directory is None:
                with suppress(OSError):
                    self._create_directory()
                    if os.access(self.path, os.W_OK) and shutil.disk_usage(self.path).free >= _MIN_CACHE_FREE_BYTES:
                        return create_private_directory(self.path / _CACHE_DIRECTORY)
                try:
                    temporary = tempfile.TemporaryDirectory(prefix="tagloom-")
                except OSError:  # The temporary directory is on the full disk too. Existing entries remain readable.
                    return self.path / _CACHE_DIRECTORY
                self._temporary_directory = Path(self._resources.enter_context(temporary))
            return self._temporary_directory

    def identify(self, source: Path | bytes | BinaryIO) -> Fingerprint:
        """Call `Library.identify`, without creating a library."""
        from tagloom.images import compute_fingerprint

        return self.library.identify(source) if self.has_library else compute_fingerprint(source)

    def find_features(self, fingerprint: Fingerprint, keys: ExtractorKeys) -> Features | None:
        """Call `Library.find_features`, without creating a library."""
        return self.library.find_features(fingerprint, keys) if self.has_library else None

    def get_feedback(self, identity: str) -> dict[Label, bool]:
        """Call `Library.get_feedback`, without creating a library."""
        return self.library.get_feedback(identity) if self.has_library else {}

    def get_label_mapping(self, version: str | None) -> LabelMapping:
        """Call `Library.get_label_mapping`, without creating a library."""
        if self.has_library:
            return self.library.get_label_mapping(version)
        if self._empty_mapping is None:
            from tagloom.library import LabelMapping

            self._empty_mapping = LabelMapping()
        return self._empty_mapping

    def get_default_blocks(self) -> tuple[str, ...]:
        """Return the feature blocks for a directory without a trained version, keeping any encoder that it uses."""
        from tagloom.encoders import ENCODERS
        from tagloom.features import DEFAULT_BLOCKS, get_extractor_key
        from tagloom.features.classic import CLASSIC_BLOCKS

        if not self.has_library:
            return DEFAULT_BLOCKS
        if blocks := (self.library.read_setting("training") or {}).get("blocks"):
            return tuple(blocks)
        stored_keys = self.library.get_extractor_keys()
        encoders = [name for name, encoder in ENCODERS.items() if encoder.image.key in stored_keys]
        if not encoders or stored_keys >= set(map(get_extractor_key, DEFAULT_BLOCKS)):
            return DEFAULT_BLOCKS
        return (*(block for block in DEFAULT_BLOCKS if block in CLASSIC_BLOCKS), encoders[0])

    def get_current_version(self) -> str | None:
        """Return the current version, or `None` if there is only the starter. It is cheap enough to poll."""
        history = self.version_store.read_history()
        return history.current if history else None

    def load_model(self, version: str | None = None) -> Model:
        """Load `version`. The default is the current version, or the starter if the directory is untrained."""
        from tagloom.model import load_model, load_starter_model

        version = version or self.get_current_version()
        if version and version != STARTER_VERSION:
            return load_model(self.version_store.get_version_directory(version))
        if version is None and self.database_url and (self.path / HISTORY_FILE).exists():
            raise ModelError(f"The database has no model, but {self.path} has. Copy it with: tagloom move-library")
        if version or self._starts_with_starter or self._has_served_starter():
            return load_starter_model(self.get_default_blocks())
        raise ModelError(f"{self.path} holds no trained model. Create one with: tagloom train SOURCE --out DIR")

    def lease_version(self, version: str | None) -> AbstractContextManager[None]:
        """Return a context during which neither `version` nor its predecessor is pruned."""
        return self.version_store.lease_version(version)

    def read_history(self) -> VersionHistory:
        """Return the retained versions. There are none before the first training."""
        return self.version_store.read_history() or VersionHistory(versions=())

    def check_version(self, version: str) -> None:
        """Raise NotFoundError unless `version` is retained, or is the starter and the directory can serve that."""
        history = self.read_history()
        has_starter = history.current is None or self._can_restore_starter
        versions = [*history.all_versions, *([STARTER_VERSION] if has_starter else [])]
        if version not in versions:
            raise NotFoundError(f"{version[:100]!r} is not among the retained versions: {', '.join(versions)}.")

    def select_comparison(self, from_version: str | None = None, to_version: str | None = None) -> tuple[str, str]:
        """Check two versions to compare, and fill in the defaults.

        Args:
            from_version: By default the current version, or the one before it if `to_version` is the current one.
            to_version: By default the last version that is retained beside the current one, else the current one.
        """
        for version in filter(None, (from_version, to_version)):
            if version != STARTER_VERSION:
                self.check_version(version)
        history = self.read_history()
        to_version = to_version or (STARTER_VERSION, *history.all_versions)[-1]
        earlier_versions = (STARTER_VERSION, *(version for version in history.versions if version != to_version))
        return from_version or earlier_versions[-1], to_version

    def activate_version(self, version: str) -> Model:
        """Make a retained version current, unless it is damaged, and return it. The library does not change."""
        history = self.read_history()
        self.check_version(version)
        model = self.load_model(version)

        def select_version(stored: VersionHistory) -> VersionHistory:
            if stored != history:
                raise StorageError(f"The versions changed concurrently, so {version} was not activated.")
            return history.select_version(None if version == STARTER_VERSION else version)

        if version != (history.current or STARTER_VERSION):
            self.version_store.update_history(select_version)
        return model

    def rollback(self, to: str | None = None) -> Model:
        """Activate the version `to`, by default the one before the current one, and return it."""
        if to is None:
            earlier_versions = (STARTER_VERSION, *self.read_history().versions)[:-1]
            if not earlier_versions or (earlier_versions[-1] == STARTER_VERSION and not self._can_restore_starter):
                raise NotFoundError("There is no earlier version to roll back to.")
            to = earlier_versions[-1]
        return self.activate_version(to)

    def get_training_status(self) -> TrainingStatus:
        """Return the status of the training in any process that uses this directory or database, even a killed one."""
        if self.version_store.is_training():
            status = self._read_training_status()
            return status if status.state == "running" else TrainingStatus(state="running")
        status = self._read_training_status()
        if status.state == "running" and not self.version_store.is_training():
            return TrainingStatus(state="failed", message="The training was interrupted. Run it again to resume.")
        return status

    def close(self) -> None:
        with self._lock:
            self._resources.close()
            self._library = self._version_store = self._temporary_directory = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _has_served_starter(self) -> bool:
        """Return whether the directory has a library but no training, or was rolled back to the starter."""
        history = self.version_store.read_history()
        return self.has_library if history is None else bool(history.rolled_back)

    def _read_training_status(self) -> TrainingStatus:
        try:
            return TrainingStatus.model_validate_json(self.version_store.read_status() or "{}")
        except ValidationError:
            return TrainingStatus()

    def _create_directory(self) -> None:
        create_private_directory(self.path)
        if os.access(self.path, os.W_OK) and not any(self.path.iterdir()):
            with suppress(PermissionError):  # A volume may belong to another user. Each file is private regardless.
                self.path.chmod(0o700)

    def _open_database(self) -> Database:
        if self.database_url:
            from tagloom.library.backends.postgres import PostgresDatabase

            return PostgresDatabase(self.database_url)
        from tagloom.library.backends.sqlite import SqliteDatabase

        try:
            self._create_directory()
            return SqliteDatabase(self.path / LIBRARY_FILE)
        except OSError as error:
            raise StorageError(f"The library in {self.path} cannot be opened: {error.strerror}.") from error


def _is_unused(directory: Path) -> bool:
    """Return whether `directory` is empty, apart from what the file system or an idle service creates."""
    try:
        return all(path.name in FILE_SYSTEM_ENTRIES | {_CACHE_DIRECTORY} for path in directory.iterdir())
    except OSError:
        return False
