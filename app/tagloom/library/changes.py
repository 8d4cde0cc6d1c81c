"""The change log, from which indexes catch up and training learns whether it has new input.

It holds one entry for each image row, so it never needs trimming.
"""

from sqlalchemy import ColumnElement, Connection, Select, delete, func, insert, literal, select, update

from tagloom.library.database import delete_rows, insert_rows, read_sorted_integers
from tagloom.library.records import RowChanges, TrainingCollection
from tagloom.library.schema import Number, changes, images, state, trainings

_REVISION: Select[int] = select(state.c.revision)
_VOCABULARY_REVISION: Select[int] = select(state.c.vocabulary_revision)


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


def read_changes(connection: Connection, since: int) -> RowChanges:
    modified = select(changes.c.row).where(changes.c.revision > since)
    row_exists = select(images.c.row).where(images.c.row == changes.c.row).exists()
    return RowChanges(
        read_revision(connection),
        read_sorted_integers(connection, modified.where(row_exists)),
        read_sorted_integers(connection, modified.where(~row_exists)),
        read_sorted_integers(connection, modified.where(row_exists, changes.c.input_revision > since)),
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
