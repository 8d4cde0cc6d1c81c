"""Model versions stored in PostgreSQL, so that replicas need no shared disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tagloom.atomic_io import commit_directory
from tagloom.errors import BusyError
from tagloom.library.backends.postgres import PostgresDatabase
from tagloom.library.database import read_setting, write_setting
from tagloom.library.transfer import delete_other_versions, download_version, upload_version
from tagloom.repository.state import VersionHistory
from tagloom.repository.version_store import TRAINING_BUSY_MESSAGE, HistoryUpdate, VersionStore

HISTORY_SETTING = "history"
STATUS_SETTING = "status"


def parse_history_setting(value: Any) -> VersionHistory | None:
    return None if value is None else VersionHistory.parse(value, "The model in the database")


class PostgresVersionStore(VersionStore):
    """The directories under `root` are cached copies, downloaded on first use."""

    def __init__(self, root: Path, database: PostgresDatabase) -> None:
        super().__init__(root)
        self._database = database

    def read_history(self) -> VersionHistory | None:
        with self._database.connect() as connection:
            return parse_history_setting(read_setting(connection, HISTORY_SETTING))

    def update_history(self, update: HistoryUpdate, new_version: tuple[str, Path] | None = None) -> VersionHistory:
        with self._lock_versions(), self._database.write() as connection:
            history = update(
                parse_history_setting(read_setting(connection, HISTORY_SETTING)) or VersionHistory(versions=())
            )
            write_setting(connection, HISTORY_SETTING, history.model_dump_json())
            if new_version:
                upload_version(connection, *new_version)
                delete_other_versions(connection, history.all_versions)
                commit_directory(new_version[1], super().get_version_directory(new_version[0]))  # Saves a download.
                self._prune_versions(history)
        return history

    def get_version_directory(self, version: str) -> Path:
        path = super().get_version_directory(version)
        if not path.exists():
            with self._lock_versions(), self.create_staging_directory() as staging_directory:
                if not path.exists():
                    with self._database.read() as connection:
                        download_version(connection, version, staging_directory)
                    self._prune_versions(self.read_history() or VersionHistory(versions=()))
                    commit_directory(staging_directory, path)
        return path

    @contextmanager
    def lock_training(self) -> Iterator[None]:
        with self._database.try_training_lock() as is_acquired:
            if not is_acquired:
                raise BusyError(TRAINING_BUSY_MESSAGE)
            self._remove_staged_files()
            yield

    def is_training(self) -> bool:
        return self._database.is_training_locked()

    def read_status(self) -> str | None:
        with self._database.connect() as connection:
            status: str | None = read_setting(connection, STATUS_SETTING)
        return status

    def write_status(self, text: str) -> None:
        with self._database.write() as connection:
            write_setting(connection, STATUS_SETTING, text)
