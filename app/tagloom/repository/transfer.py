"""Copying a model directory: export, backup, and the move to PostgreSQL."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tagloom.atomic_io import STAGING_PREFIX, create_staging_directory, inherit_owner, rename_durably, sync_directory
from tagloom.errors import BusyError, ModelError, UsageError
from tagloom.library.backends.postgres import PostgresDatabase
from tagloom.library.backends.sqlite import SqliteDatabase
from tagloom.library.database import read_setting, write_setting
from tagloom.library.transfer import copy_library, is_library_empty, upload_version
from tagloom.model import export_version
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository.model_repository import FILE_SYSTEM_ENTRIES, LIBRARY_FILE, ModelRepository
from tagloom.repository.postgres_version_store import HISTORY_SETTING, STATUS_SETTING, parse_history_setting
from tagloom.repository.state import VersionHistory
from tagloom.repository.version_store import HISTORY_FILE, LocalVersionStore


def export_model(repository: ModelRepository, destination: Path) -> str:
    """Write a model directory that holds only the current version's shareable weights, and return that version."""
    version = repository.get_current_version()
    if version is None:
        raise ModelError(f"{repository.path} holds no trained model to export.")
    with repository.lease_version(version), _create_model_directory(destination, private=False) as copy:
        mapping = repository.get_label_mapping(version)
        for card in repository.load_model(version).labels:  # Loading also checks that the version is undamaged.
            if card.origin == "library" and mapping.apply(card.label) != card.label:
                raise UsageError(
                    f"The label {card.name!r} was renamed or deleted after version {version} was trained, and the "
                    "export would still contain it. Run tagloom train first."
                )
        output_directory = copy.get_version_directory(version)
        output_directory.parent.mkdir()
        export_version(repository.version_store.get_version_directory(version), output_directory)
        copy.write_history(VersionHistory(versions=(version,)))
    return version


def create_backup(repository: ModelRepository, destination: Path, progress: ProgressCallback = ignore_progress) -> None:
    """Copy the versions and a snapshot of the library while they are in use. The copy always uses SQLite."""
    if not repository.has_library and repository.get_current_version() is None:
        raise ModelError(f"{repository.path} holds no model and no library to back up.")
    owner_reference = None if repository.database_url else repository.path
    with _create_model_directory(destination, private=True, owner_reference=owner_reference) as copy:
        with _lease_history(repository) as history:
            if history is not None:
                for version in history.all_versions:
                    source_directory = repository.version_store.get_version_directory(version)
                    shutil.copytree(source_directory, copy.get_version_directory(version))
                copy.write_history(history)
        if not repository.has_library:
            return
        if isinstance(database := repository.library.database, SqliteDatabase):
            progress("Copying the library", 0, 0)
            database.copy_to(copy.root / LIBRARY_FILE)
            return
        with (
            closing(SqliteDatabase(copy.root / LIBRARY_FILE)) as target_database,
            database.read() as source,
            target_database.write() as target,
        ):
            copy_library(source, target, progress, excluded_settings=[HISTORY_SETTING, STATUS_SETTING])


def move_to_database(repository: ModelRepository, url: str, progress: ProgressCallback = ignore_progress) -> None:
    """Copy a SQLite library and its versions into the empty PostgreSQL database at `url`, in one transaction."""
    if not repository.has_library and repository.get_current_version() is None:
        raise ModelError(f"{repository.path} holds no model and no library to move.")
    if repository.version_store.get_leased_versions():
        raise BusyError(f"{repository.path} is being served. Stop the service first, or its later writes are lost.")
    with (
        closing(PostgresDatabase(url)) as database,
        repository.version_store.lock_training(),
        repository.library.database.read() as source,
        database.write() as target,
    ):
        target_history = parse_history_setting(read_setting(target, HISTORY_SETTING))
        if (target_history and target_history.all_versions) or not is_library_empty(target):
            raise UsageError("The database already holds a library or a model. Give an empty one.")
        copy_library(source, target, progress)
        if history := repository.version_store.read_history():
            for version in history.all_versions:
                upload_version(target, version, repository.version_store.get_version_directory(version))
            write_setting(target, HISTORY_SETTING, history.model_dump_json())


@contextmanager
def _lease_history(repository: ModelRepository) -> Iterator[VersionHistory | None]:
    """Yield the history while holding a lease on each of its versions."""
    while True:
        with ExitStack() as leases:
            history = repository.version_store.read_history()
            for version in history.all_versions if history else ():
                leases.enter_context(repository.lease_version(version))
            if repository.version_store.read_history() == history:
                yield history
                return


@contextmanager
def _create_model_directory(
    destination: Path, *, private: bool, owner_reference: Path | None = None
) -> Iterator[LocalVersionStore]:
    """Yield a staging store whose files become `destination` if the block exits without an exception.

    An existing empty `destination` may be a mount point, which cannot be replaced, so it is filled from inside.
    `HISTORY_FILE` arrives last and the versions first, so an interrupted copy is refused as damaged.
    """
    destination = destination.expanduser().resolve()
    if exists := destination.exists():
        entries = list(destination.iterdir()) if destination.is_dir() else [destination]
        if any(path.name not in FILE_SYSTEM_ENTRIES and not path.name.startswith(STAGING_PREFIX) for path in entries):
            raise UsageError(f"{destination} already exists and is not an empty directory. Name a new directory.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(destination if exists else destination.parent) as staging_directory:
        yield LocalVersionStore(staging_directory)
        sync_directory(staging_directory, private=private, owner_reference=owner_reference)
        if not exists:
            rename_durably(staging_directory, destination)
            return
        for path in sorted(
            staging_directory.iterdir(), key=lambda path: (not path.is_dir(), path.name == HISTORY_FILE)
        ):
            rename_durably(path, destination / path.name)
        if owner_reference:
            inherit_owner(destination, owner_reference)
