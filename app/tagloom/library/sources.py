"""The stored side of sources: their options, state and images."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import case, delete, func, select, update

from tagloom.errors import NotFoundError
from tagloom.images import Fingerprint
from tagloom.library.contents import erase_unused_contents, find_unused_contents
from tagloom.library.database import Database, get_next_number, insert_rows, is_in
from tagloom.library.images import exclude_tombstoned, remove_images, store_images
from tagloom.library.queries import IMAGES_WITH_FINGERPRINTS
from tagloom.library.records import EncodedImage, ImageRecord
from tagloom.library.schema import contents, images, photos, sources, tombstones


class StoredSource(NamedTuple):
    number: int
    name: str
    options: dict[str, Any]
    state: dict[str, Any]
    image_count: int
    labeled_count: int
    """The images to which the source gives at least one label."""


class StoredImage(NamedTuple):
    """The fields of an `ImageRecord` that show whether its source has changed."""

    fingerprint: Fingerprint
    source: int | None
    stamp: str | None
    source_stamp: str | None
    digest: str
    label_count: int
    path: bytes | None
    """As `os.fsencode` returns it."""


class SourceStore:
    """For the holder of the training lock. Concurrent uploads and deletions take precedence over a source."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_sources(self) -> dict[str, StoredSource]:
        """Return the sources by name, oldest first."""
        query = select(images.c.source, func.count(), func.count(case((images.c.label_count > 0, 1))))
        with self._database.read() as connection:
            counts = {number: values for number, *values in connection.execute(query.group_by(images.c.source))}
            rows = connection.execute(select(sources).order_by(sources.c.number)).all()
        return {row.name: StoredSource._make((*row, *counts.get(row.number, (0, 0)))) for row in rows}

    def get_images(self) -> dict[str, StoredImage]:
        """Return every image of the library, including uploads, by id."""
        columns = (images.c[name] for name in StoredImage._fields[1:])
        query = IMAGES_WITH_FINGERPRINTS.with_only_columns(
            images.c.id, photos.c.identity, contents.c.rendering, *columns
        )
        with self._database.connect() as connection:
            return {
                id: StoredImage(Fingerprint(identity, rendering), *values)
                for id, identity, rendering, *values in connection.execute(query)
            }

    def save_source(self, name: str, options: dict[str, Any], number: int | None) -> int:
        """Create a source, or set the name and options of source `number`. Return its number."""
        if number is not None:
            self._update_source(number, name=name, options=options)
            return number
        with self._database.write() as connection:
            number = get_next_number(connection, sources.c.number)
            insert_rows(connection, sources, [{"number": number, "name": name, "options": options, "state": {}}])
        return number

    def save_state(self, number: int, state: dict[str, Any]) -> None:
        """Set the JSON state of source `number`."""
        self._update_source(number, state=state)

    def remove_source(self, number: int) -> int:
        """Remove a source and its images, and return their count. Feedback, deletions and provenance stay."""
        with self._database.write() as connection:
            if not connection.execute(delete(sources).filter_by(number=number)).rowcount:
                raise NotFoundError(f"The library has no source with the number {number}.")
            rows = connection.scalars(select(images.c.row).filter_by(source=number)).all()
            remove_images(connection, rows)
            erase_unused_contents(connection)
            # The next source may reuse the number.
            connection.execute(update(tombstones).filter_by(source=number).values(source=None))
        self._database.purge_deleted_data()
        return len(rows)

    def exclude_deleted(self, records: Iterable[ImageRecord]) -> list[ImageRecord]:
        """Return the records that users have not deleted from the library."""
        with self._database.read() as connection:
            return exclude_tombstoned(connection, records)

    def store_images(self, records: Sequence[ImageRecord], encodings: Sequence[EncodedImage]) -> None:
        """Store a batch of a source's images in one transaction, except deleted ones and ids of uploads.

        Contents that lose their last image stay until `prune_images`, since the photo may appear under another id.
        """
        if not records and not encodings:
            return
        with self._database.write() as connection:
            query = select(images.c.id).where(is_in(images.c.id, [record.id for record in records]))
            upload_ids = set(connection.scalars(query.filter_by(source=None)))
            allowed = exclude_tombstoned(connection, (record for record in records if record.id not in upload_ids))
            store_images(connection, allowed, encodings)

    def prune_images(self, removed_ids: Iterable[str]) -> None:
        """Remove the images with `removed_ids`, except uploads, and erase all unused contents."""
        query = select(images.c.row).where(is_in(images.c.id, removed_ids), images.c.source.is_not(None))
        with self._database.read() as connection:
            if connection.scalar(query.limit(1)) is None and not find_unused_contents(connection):
                return
        with self._database.write() as connection:
            remove_images(connection, connection.scalars(query).all())
            erase_unused_contents(connection)
        self._database.purge_deleted_data()

    def _update_source(self, number: int, **values: Any) -> None:
        """Write only if a value differs, so that an idle pass leaves the revision unchanged."""
        with self._database.connect() as connection:
            stored = connection.execute(select(sources).filter_by(number=number)).first()
        if stored is None:
            raise NotFoundError(f"The library has no source with the number {number}.")
        if any(getattr(stored, name) != value for name, value in values.items()):
            with self._database.write() as connection:
                connection.execute(update(sources).filter_by(number=number).values(values))
