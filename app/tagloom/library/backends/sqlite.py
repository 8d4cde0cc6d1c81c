"""A library in a SQLite file, in write-ahead log (WAL) mode.

The `-wal` and `-shm` files are kept when the last connection closes. A process that cannot write to the directory
cannot create them, and without them it cannot coordinate with a process that can.

Commits and checkpoints are serialized by a file lock. Before 3.51.3, SQLite can corrupt a database if one connection
checkpoints while another resets the log (the WAL-reset bug).
"""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import Timeout
from sqlalchemy import Connection, Engine, NullPool, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from tagloom.atomic_io import create_file_lock, create_private_file
from tagloom.errors import StorageError
from tagloom.images.files import get_file_stamp
from tagloom.library.database import Database
from tagloom.library.migrations import is_current, migrate

_WRITE_TIMEOUT_SECONDS = 60
_PURGE_TIMEOUT_SECONDS = 2
_LOCK_POLL_SECONDS = 0.005
_POOL_SIZE = 8
_NO_SPACE_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR")


class SqliteDatabase(Database):
    """Opens the file at `path`, creating or migrating it first.

    If that is impossible because the directory is read-only or the disk is full, a migrated snapshot in a temporary
    directory serves reads until the file itself is usable.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._is_read_only = not all(os.access(entry, os.W_OK) for entry in (path.parent, path) if entry.exists())
        self._temporary_files = ExitStack()
        self._snapshot_path: Path | None = None
        self._fallback_lock = threading.RLock()
        # Not None while connections cannot follow writes to the file: the file stamps when that began.
        self._fallback_stamps: tuple[str | None, ...] | None = None
        super().__init__(
            create_engine(
                "sqlite://",
                creator=self._open_connection,
                poolclass=QueuePool,
                pool_size=_POOL_SIZE,
                max_overflow=-1,
                hide_parameters=True,
            )
        )
        if not self._is_file_current() and not self._try_migration():
            self._create_snapshot()
        self._checkpoint(timeout=0)  # A process may have died between a deletion and its purge.

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        if self._fallback_stamps is not None and self._fallback_stamps != self._get_file_stamps():
            self._leave_fallback(may_migrate=False)
        with super().connect() as connection:
            yield connection

    def purge_deleted_data(self) -> None:
        """Empty the log, which holds old page images. A long read blocks this, and must purge when it ends."""
        self._checkpoint(_PURGE_TIMEOUT_SECONDS)

    def copy_to(self, path: Path) -> None:
        """Copy a snapshot to a new file at `path` while other connections continue to write."""
        try:
            with closing(self._open_connection()) as source, closing(_connect(create_private_file(path))) as target:
                source.backup(target)
                target.execute("UPDATE state SET uuid = ?", [uuid.uuid4().hex])  # The copy needs its own indexes.
                target.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            raise StorageError(f"The library cannot be copied: {error}") from error
        finally:
            self.purge_deleted_data()

    def close(self) -> None:
        super().close()
        self._checkpoint(timeout=0)
        self._temporary_files.close()

    @contextmanager
    def _lock_writes(self) -> Iterator[None]:
        if self._is_read_only:
            raise StorageError(f"The library cannot be modified: {self.path.parent} is read-only.")
        with super()._lock_writes():
            if self._fallback_stamps is not None:
                self._leave_fallback(may_migrate=True)
            with self._lock_file(_WRITE_TIMEOUT_SECONDS):
                yield

    def _describe_error(self, error: DBAPIError) -> str:
        is_full = _is_out_of_space(error) or (self._fallback_stamps is not None and not self._is_read_only)
        return super()._describe_error(error) + (f". Is the disk of {self.path.parent} full?" if is_full else "")

    @contextmanager
    def _lock_file(self, timeout: float) -> Iterator[None]:
        try:
            lock = create_file_lock(self.path.with_suffix(".lock")).acquire(timeout, poll_interval=_LOCK_POLL_SECONDS)
        except Timeout as error:
            raise StorageError(f"Another process has held the library's write lock for {timeout} s.") from error
        except OSError as error:
            raise StorageError(f"The library in {self.path.parent} cannot be locked: {error.strerror}.") from error
        with lock:
            yield

    def _open_connection(self) -> sqlite3.Connection:
        if self._snapshot_path:
            return _connect(self._snapshot_path, "immutable=1")
        if self._is_read_only and Path(f"{self.path}-wal").exists():
            return _connect(self.path, "mode=ro")
        if self._is_read_only:  # No process has the file open. `connect` notices when one opens it.
            self._fallback_stamps = self._get_file_stamps()
            return _connect(self.path, "immutable=1")
        try:
            return _connect(self.path)
        except sqlite3.OperationalError as error:
            if not _is_out_of_space(error):
                raise
            self._fallback_stamps = self._get_file_stamps()
            return _connect(self.path, "mode=ro&readonly_shm=1")  # Keeps the log's index in memory.

    def _get_file_stamps(self) -> tuple[str | None, ...]:
        return get_file_stamp(self.path), get_file_stamp(Path(f"{self.path}-wal"))

    def _is_file_current(self) -> bool:
        if not self.path.exists():
            return False
        with super().connect() as connection:
            return is_current(connection)

    def _try_migration(self) -> bool:
        """Create or migrate the file, and return False if it is read-only or its disk is full."""
        if self._is_read_only:
            return False
        self.engine.dispose()  # A pooled connection with `readonly_shm` makes all of this process's read-only.
        with self._lock_file(timeout=-1):  # Another process may be migrating a large library.
            try:
                _migrate_file(create_private_file(self.path))
            except DBAPIError as error:
                if _is_out_of_space(error):
                    return False
                raise StorageError(f"The library cannot be migrated: {self._describe_error(error)}") from error
        return True

    def _create_snapshot(self) -> None:
        stamps = self._get_file_stamps()
        try:
            directory = self._temporary_files.enter_context(TemporaryDirectory(prefix="tagloom-"))
            path = create_private_file(Path(directory) / self.path.name)
            if self.path.exists():
                with closing(self._open_connection()) as source, closing(_connect(path)) as target:
                    source.backup(target)
            _migrate_file(path)
        except (OSError, sqlite3.Error, DBAPIError) as error:
            raise StorageError(
                f"{self.path} must be migrated, but it cannot be written, nor copied to the temporary directory: "
                f"{getattr(error, 'orig', error)}"
            ) from error
        self._snapshot_path, self._fallback_stamps = path, stamps
        self.engine.dispose()

    def _leave_fallback(self, *, may_migrate: bool) -> None:
        """Reconnect, and drop the snapshot if the file itself has become usable."""
        with self._fallback_lock:
            stamps = self._get_file_stamps()
            if self._snapshot_path and not (self._try_migration() if may_migrate else _is_migrated(self.path)):
                self._fallback_stamps = stamps
                return
            self._snapshot_path = self._fallback_stamps = None
            self.engine.dispose()

    def _checkpoint(self, timeout: float) -> None:
        if self._is_read_only or self._snapshot_path:
            return
        # Committed data is safe in the log if this fails, as it may on a full disk.
        with (
            suppress(sqlite3.Error, StorageError),
            self._lock_file(timeout),
            closing(_connect(self.path, timeout=timeout)) as connection,
        ):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _connect(path: Path, options: str = "mode=rw", timeout: float = _WRITE_TIMEOUT_SECONDS) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    connection = sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None, check_same_thread=False)
    try:
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _create_unpooled_engine(path: Path, options: str) -> Engine:
    return create_engine("sqlite://", creator=lambda: _connect(path, options), poolclass=NullPool, hide_parameters=True)


def _is_migrated(path: Path) -> bool:
    with suppress(DBAPIError), _create_unpooled_engine(path, "mode=ro").connect() as connection:
        return is_current(connection)
    return False


def _migrate_file(path: Path) -> None:
    with _create_unpooled_engine(path, "mode=rw").connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        migrate(connection)
        connection.commit()
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _is_out_of_space(error: BaseException) -> bool:
    return getattr(getattr(error, "orig", error), "sqlite_errorname", "").startswith(_NO_SPACE_ERRORS)
