"""Records of what tagloom wrote to sidecars or to a photo server, so that training never learns from it."""

import os
from collections.abc import Iterable, Mapping

from sqlalchemy import bindparam, delete, select, update

from tagloom.library.database import Database, insert_rows, is_in
from tagloom.library.schema import images, photos, provenance

FILES_TARGET = "files"


class ProvenanceStore:
    """A key-value store for each target. The writers define keys and records, and nothing prunes them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def read_records(self, target: str = FILES_TARGET, *, prefix: str = "") -> dict[str, str]:
        """Return key -> record for the keys of `target` that start with `prefix`."""
        start = os.fsencode(prefix)
        query = select(provenance.c.key, provenance.c.record).filter_by(target=target).where(provenance.c.key >= start)
        if stem := start.rstrip(b"\xff"):
            query = query.where(provenance.c.key < stem[:-1] + bytes([stem[-1] + 1]))
        with self._database.connect() as connection:
            return {os.fsdecode(key): record for key, record in connection.execute(query)}

    def save_records(
        self, records: Mapping[str, str | None], target: str = FILES_TARGET, *, identities: Iterable[str] = ()
    ) -> None:
        """Replace records atomically.

        Args:
            records: Key -> record, or `None` to delete the key.
            target: `FILES_TARGET`, or the name of a photo server.
            identities: The photos concerned. Their `source_stamp` is cleared, so the next import rereads them.
        """
        if not records:
            return
        rows = [{"target": target, "key": os.fsencode(key), "record": record} for key, record in records.items()]
        photo_numbers = select(photos.c.number).where(is_in(photos.c.identity, identities))
        with self._database.write() as connection:
            connection.execute(
                delete(provenance).filter_by(target=target, key=bindparam("old")), [{"old": row["key"]} for row in rows]
            )
            insert_rows(connection, provenance, (row for row in rows if row["record"] is not None))
            connection.execute(update(images).where(images.c.photo.in_(photo_numbers)).values(source_stamp=None))
