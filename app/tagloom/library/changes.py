"""The change log, from which indexes catch up and training learns whether it has new input.

It holds one entry for each image, and a bounded number for removed images.
"""

import numpy as np
from sqlalchemy import ColumnElement, Connection, Select, delete, func, insert, literal, select, update

from tagloom.library.database import (
    delete_rows,
    get_next_number,
    insert_rows,
    read_setting,
    read_sorted_integers,
    write_setting,
)
from tagloom.library.records import RowChanges, TrainingCollection
from tagloom.library.schema import Number, changes, images, state, trainings

_TRIMMED_SETTING = "trimmed_changes"
_REVISION: Select[int] = select(state.c.revision)
_VOCABULARY_REVISION: Select[int] = select(state.c.vocabulary_revision)
_ROW_EXISTS = select(images.c.row).where(images.c.row == changes.c.row).exists()


def read_revision(connection: Connection) -> int:
    return connection.execute(_REVISION).scalar_one()


def read_vocabulary_revision(connection: Connection) -> int:
    return connection.execute(_VOCABULARY_REVISION).scalar_one()


def log_changes(connection: Connection, image_condition: ColumnElement[bool]) -> int:
    """Record that this transaction relabels or removes the images that meet the condition, and return their count."""
    statement = update(changes).where(changes.c.row.in_(select(images.c.row).where(image_condition)))
    return connection.execute(statement.values(revision=read_revision(connection))).rowcount


def log_input_changes(connection: Connection, image_condition: ColumnElement[bool]) -> None:
    """Record that this transaction adds the images that meet the condition, or changes the model's input for them."""
    rows, revision = select(images.c.row).where(image_condition), literal(read_revision(connection), Number)
    connection.execute(delete(changes).where(changes.c.row.in_(rows)))
    connection.execute(insert(changes).from_select(list(changes.c), rows.add_columns(revision, revision.label("copy"))))


def trim_changes(connection: Connection) -> None:
    """Keep no more entries of removed rows than there are images. The highest row stays, to number the next."""
    highest_row = get_next_number(connection, changes.c.row) - 1
    image_count = connection.execute(select(func.count()).select_from(images)).scalar_one()
    query = select(changes.c.row, changes.c.revision).where(~_ROW_EXISTS, changes.c.row < highest_row)
    if surplus := connection.execute(query.order_by(changes.c.revision.desc()).offset(image_count)).all():
        delete_rows(connection, changes.c.row, [entry.row for entry in surplus])
        write_setting(connection, _TRIMMED_SETTING, surplus[0].revision)


def read_changes(connection: Connection, since: int) -> RowChanges:
    """If entries after revision `since` were trimmed, `removed` holds every row that no longer exists."""
    modified = select(changes.c.row).where(changes.c.revision > since)
    if since < (read_setting(connection, _TRIMMED_SETTING) or 0):
        all_rows = np.arange(1, get_next_number(connection, changes.c.row))
        removed = np.setdiff1d(all_rows, read_sorted_integers(connection, select(images.c.row)), assume_unique=True)
    else:
        removed = read_sorted_integers(connection, modified.where(~_ROW_EXISTS))
    return RowChanges(
        read_revision(connection),
        read_sorted_integers(connection, modified.where(_ROW_EXISTS)),
        removed,
        read_sorted_integers(connection, modified.where(_ROW_EXISTS, changes.c.input_revision > since)),
    )


def record_training(connection: Connection, version: str, collection: TrainingCollection) -> None:
    delete_rows(connection, trainings.c.version, [version])
    revisions = {"revision": collection.revision, "vocabulary_revision": collection.vocabulary_revision}
    insert_rows(connection, trainings, [{"version": version, **revisions}])


def read_training_revisions(connection: Connection, version: str | None) -> tuple[int, int] | None:
    """Return the revision and the vocabulary revision on which `version` was trained, if recorded."""
    row = connection.execute(select(trainings).where(trainings.c.version == version)).first()
    return None if row is None else (row.revision, row.vocabulary_revision)


def count_changes_since_training(connection: Connection, version: str | None) -> int | None:
    if (revisions := read_training_revisions(connection, version)) is None:
        return None
    row_count = connection.execute(select(func.count()).where(changes.c.revision > revisions[0])).scalar_one()
    return row_count + read_vocabulary_revision(connection) - revisions[1]
