"""Moving data between a database and other storage: whole libraries, and the files of model versions."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, delete, func, select, update

from tagloom.errors import ModelError
from tagloom.library.changes import read_revision, read_vocabulary_revision
from tagloom.library.database import delete_rows, insert_rows, is_in
from tagloom.library.schema import changes, edits, metadata, provenance, settings, state, version_files
from tagloom.progress import ProgressCallback

_BATCH_ROWS = 1_000
_FILE_PART_BYTES = 8 * 2**20
_LIBRARY_TABLES = [table for table in metadata.sorted_tables if table not in (state, version_files)]


def is_library_empty(connection: Connection) -> bool:
    """Return whether the library has never held an image, an edit or a provenance record."""
    return not any(connection.execute(select(table).limit(1)).first() for table in (changes, edits, provenance))


def copy_library(
    source: Connection, target: Connection, progress: ProgressCallback, excluded_settings: Collection[str] = ()
) -> None:
    """Replace the contents of `target`, except its UUID and its version files."""
    revision = state.c.revision + read_revision(source)
    target.execute(update(state).values(revision=revision, vocabulary_revision=read_vocabulary_revision(source)))
    copied_count = 0
    total = sum(source.execute(select(func.count()).select_from(table)).scalar_one() for table in _LIBRARY_TABLES)
    for table in _LIBRARY_TABLES:
        target.execute(delete(table))
        query = select(table).order_by(*table.primary_key)
        for batch in source.execute(query, execution_options={"yield_per": _BATCH_ROWS}).partitions():
            insert_rows(target, table, (row._asdict() for row in batch))
            copied_count += len(batch)
            progress("Copying the library", copied_count, total)
    delete_rows(target, settings.c.name, excluded_settings)


def upload_version(connection: Connection, version: str, directory: Path) -> None:
    """Store the files in `directory` as those of `version`."""
    for path in directory.iterdir():
        with path.open("rb") as stream:
            for part, data in enumerate(iter(partial(stream.read, _FILE_PART_BYTES), b"")):
                row = {"version": version, "name": path.name, "part": part, "data": data}
                insert_rows(connection, version_files, [row])


def download_version(connection: Connection, version: str, directory: Path) -> None:
    """Write the files of `version` into the empty `directory`."""
    parts = connection.execute(select(version_files.c.name, version_files.c.part).filter_by(version=version)).all()
    if not parts:
        raise ModelError(f"The database has no version {version}.")
    for name, part in sorted(map(tuple, parts)):
        query = select(version_files.c.data).filter_by(version=version, name=name, part=part)
        with (directory / Path(name).name).open("ab") as stream:
            stream.write(connection.execute(query).scalar_one())


def delete_other_versions(connection: Connection, kept_versions: Collection[str]) -> None:
    connection.execute(delete(version_files).where(~is_in(version_files.c.version, kept_versions)))
