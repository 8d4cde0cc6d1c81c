"""Format 2: photo identities, capture metadata, edit history and label rules; vectors no longer need pgvector.

The new tables come from `schema.py`. Before a later revision changes one of them, copy its definition here.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from alembic import op
from sqlalchemy import Connection, select, text

from tagloom.atomic_io import compute_checksum
from tagloom.labels import LEVEL_SEPARATOR, fold_text
from tagloom.library import schema
from tagloom.library.database import insert_rows, is_in, read_mapping

revision = "0002"
down_revision = "0001"

_REBUILT_TABLES = ("contents", "images", "spellings", "feedback", "tombstones")
_VECTOR_BATCH_ROWS = 2_000


def upgrade() -> None:
    connection = op.get_bind()
    execute = connection.exec_driver_sql
    execute("ALTER TABLE state RENAME COLUMN identity TO uuid")
    execute("ALTER TABLE state ADD COLUMN vocabulary_revision BIGINT NOT NULL DEFAULT 0")
    execute("UPDATE state SET revision = revision + 1")
    execute("ALTER TABLE sources ADD COLUMN state JSON NOT NULL DEFAULT '{}'")
    execute("ALTER TABLE changes ADD COLUMN input_revision BIGINT NOT NULL DEFAULT 0")
    execute("UPDATE changes SET input_revision = revision")
    if connection.dialect.name == "postgresql":
        _convert_pgvector_column(connection)
    else:
        execute("ALTER TABLE features ADD COLUMN from_thumbnail BOOLEAN NOT NULL DEFAULT 0")

    old = {name: execute(f"SELECT * FROM {name}").all() for name in _REBUILT_TABLES}
    for name in _REBUILT_TABLES:
        execute(f"DROP TABLE {name}")
    schema.metadata.create_all(connection)

    photo_numbers = _insert_photos(connection, old)
    _insert_images(connection, old)
    _insert_labels(connection, old, photo_numbers)
    _insert_tombstones(connection, old, photo_numbers)
    insert_rows(
        connection,
        schema.provenance,
        [
            {"target": "files", "key": f"{json.loads(note)['fingerprint']}:".encode() + path, "record": note}
            for path, note in execute("SELECT path, note FROM written")
        ],
    )
    execute("DROP TABLE written")
    execute("DROP TABLE given")


def _convert_pgvector_column(connection: Connection) -> None:
    connection.exec_driver_sql("ALTER TABLE features DROP CONSTRAINT features_pkey")
    connection.exec_driver_sql("ALTER TABLE features RENAME TO pgvector_features")
    schema.features.create(connection)
    connection.exec_driver_sql(
        "DECLARE vectors CURSOR FOR SELECT content, extractor, vector_send(vector) FROM pgvector_features"
    )
    while batch := connection.execute(text(f"FETCH {_VECTOR_BATCH_ROWS} FROM vectors")).all():
        # pgvector's binary form is a 4-byte header followed by big-endian float32 values.
        rows = (
            (content, extractor, np.frombuffer(data, ">f4", offset=4).astype("<f4").tobytes(), False)
            for content, extractor, data in batch
        )
        insert_rows(
            connection, schema.features, (dict(zip(schema.features.c.keys(), row, strict=True)) for row in rows)
        )
    connection.exec_driver_sql("CLOSE vectors")
    connection.exec_driver_sql("DROP TABLE pgvector_features")


def _insert_photos(connection: Connection, old: dict[str, Any]) -> dict[str, int]:
    """Create one photo for each file hash, with the number of its content if it has one."""
    numbers = {row.hash: row.number for row in old["contents"]}
    insert_rows(connection, schema.contents, ({"number": n, "photo": n, "rendering": ""} for n in numbers.values()))
    query = select(schema.thumbnails.c.content, schema.thumbnails.c.jpeg)
    with_feedback = {numbers[row.hash] for row in old["feedback"] if row.hash in numbers}
    jpegs = connection.execute(query.where(is_in(schema.thumbnails.c.content, with_feedback)))
    checksums = {content: compute_checksum(jpeg) for content, jpeg in jpegs}

    other_hashes = {row.hash for row in (*old["feedback"], *old["tombstones"]) if row.hash} - numbers.keys()
    start = max(numbers.values(), default=0) + 1
    numbers |= {file_hash: number for number, file_hash in enumerate(sorted(other_hashes), start)}
    insert_rows(connection, schema.photos, ({"number": n, "identity": file_hash} for file_hash, n in numbers.items()))
    insert_rows(
        connection,
        schema.legacy_hashes,
        (
            {"file_hash": file_hash, "photo": n, "is_linked": False, "thumbnail_checksum": checksums.get(n)}
            for file_hash, n in numbers.items()
        ),
    )
    return numbers


def _insert_images(connection: Connection, old: dict[str, Any]) -> None:
    """An empty digest makes the next import store each image again, with its capture metadata and size."""
    label_counts: dict[int, int] = dict(
        connection.exec_driver_sql('SELECT "row", count(*) FROM given GROUP BY "row"').all()
    )
    insert_rows(
        connection,
        schema.images,
        (
            image._asdict()
            | {"folded_id": fold_text(image.id), "photo": image.content}
            | {"label_count": label_counts.get(image.row, 0), "digest": ""}
            for image in old["images"]
        ),
    )


def _insert_labels(connection: Connection, old: dict[str, Any], photo_numbers: dict[str, int]) -> None:
    state = schema.LabelState
    connection.exec_driver_sql(f'INSERT INTO source_labels SELECT "row", spelling, {state.GIVEN.value} FROM given')
    given_spellings = set(connection.scalars(text("SELECT DISTINCT spelling FROM given")))
    spellings = []
    for number, kind, levels, family, use_count in old["spellings"]:
        path = json.loads(levels)
        if number not in given_spellings and len(path) == 1:  # Format 1 stored feedback with bars as a flat label.
            path = [level.strip() for level in path[0].split(LEVEL_SEPARATOR) if level.strip()] or path
        encoded = json.dumps(path, ensure_ascii=False)
        columns = {"levels": encoded, "current_levels": encoded, "vocabulary_revision": 0, "use_count": use_count}
        spellings.append({"number": number, "kind": kind, "family": family, **columns})
    insert_rows(connection, schema.spellings, spellings)

    # Feedback on an earlier version of a file sorts before feedback on the stored version.
    stored_hashes = {row.hash for row in old["contents"]}
    events = [
        {
            "photo": photo_numbers[row.hash],
            "spelling": row.spelling,
            "state": (state.ACCEPTED if row.accepted else state.REJECTED).value,
            "edit": 0 if row.hash in stored_hashes else -1,
        }
        for row in old["feedback"]
    ]
    insert_rows(connection, schema.feedback_events, events)
    connection.exec_driver_sql("INSERT INTO feedback SELECT photo, spelling, state FROM feedback_events")


def _insert_tombstones(connection: Connection, old: dict[str, Any], photo_numbers: dict[str, int]) -> None:
    """Format 1 kept no path for a deleted image, so it is derived from the source and the id."""
    names = read_mapping(connection, select(schema.sources.c.number, schema.sources.c.name))
    options = read_mapping(connection, select(schema.sources.c.number, schema.sources.c.options))
    tombstones = []
    for id, source, file_hash in old["tombstones"]:
        path = None
        if source in names:
            root = Path(names[source])
            directory = root.parent if root.is_file() else root
            path = os.fsencode(directory / id.removeprefix(options[source].get("prefix", "")))
        photo = photo_numbers.get(file_hash)
        tombstones.append({"id": id, "source": source, "path": path, "photo": photo, "covers_copies": bool(photo)})
    insert_rows(connection, schema.tombstones, tombstones)
