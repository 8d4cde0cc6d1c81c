"""Format 3: the terms of a controlled vocabulary, and the vectors of their texts.

The definitions come from `schema.py`. Before a later revision changes one of them, copy it here.
"""

from alembic import op
from sqlalchemy import Column, delete, inspect

from tagloom.library import schema
from tagloom.library.database import read_setting, write_setting

revision = "0003"
down_revision = "0002"

_NEW_COLUMNS = (
    schema.tombstones.c.signature,
    schema.spellings.c.current_kind,
    schema.label_rules.c.term_checksum,
    schema.label_rules.c.term_renames,
    schema.label_rules.c.term_change,
)


def upgrade() -> None:
    connection = op.get_bind()
    schema.metadata.create_all(connection)
    for column in _NEW_COLUMNS:
        # The migration from format 1 creates its tables from the current schema.
        if column.name not in {stored["name"] for stored in inspect(connection).get_columns(column.table.name)}:
            op.add_column(column.table.name, Column(column.name, column.type))
    connection.execute(delete(schema.provenance).filter_by(target="completed"))  # Format 2's skip cache of `write`.
    training = read_setting(connection, "training") or {}
    if isinstance(training.get("starter"), bool):  # As format 1 stored it.
        write_setting(connection, "training", training | {"starter": "concepts" if training["starter"] else "none"})
