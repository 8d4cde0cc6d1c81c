"""Creates the tables, and migrates those of an earlier release. Alembic is imported only when it is needed."""

import uuid
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tagloom.errors import ModelError
from tagloom.library.database import insert_rows
from tagloom.library.legacy import link_edited_photos
from tagloom.library.schema import REVISION, metadata, state
from tagloom.library.vocabulary import rebuild_derived_tables

_FILE_HASH_REVISION = "0001"


def is_current(connection: Connection) -> bool:
    """Return whether the tables exist and have this release's revision."""
    return _read_revision(connection) == REVISION


def migrate(connection: Connection) -> None:
    """Create or upgrade the tables in the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    if (revision := _read_revision(connection)) is None:
        metadata.create_all(connection, checkfirst=False)
        insert_rows(connection, state, [{"uuid": uuid.uuid4().hex, "revision": 0, "vocabulary_revision": 0}])
        command.stamp(config, "head")
        return
    command.upgrade(config, "head")
    if revision == _FILE_HASH_REVISION:  # These steps need the current schema, so they follow every script.
        rebuild_derived_tables(connection)
        link_edited_photos(connection)


def _read_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision > REVISION:
        raise ModelError(
            f"The library has the newer format {revision}; this tagloom reads up to {REVISION}. Upgrade it."
        )
    return revision
