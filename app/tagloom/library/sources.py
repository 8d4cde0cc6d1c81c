"""The stored side of sources: their options, state and images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError
from sqlalchemy import case, delete, func, select, update

from tagloom.errors import ModelError, NotFoundError
from tagloom.images import Fingerprint
from tagloom.library.changes import read_vocabulary_revision, trim_changes
from tagloom.library.contents import assign_numbers, erase_unused_contents, find_unused_contents
from tagloom.library.database import Database, get_next_number, insert_rows, is_in
from tagloom.library.images import find_resaved_deletions, find_tombstoned_ids, remove_images, store_images
from tagloom.library.queries import IMAGES_WITH_FINGERPRINTS
from tagloom.library.records import EncodedImage, ImageRecord
from tagloom.library.schema import contents, images, photos, sources, tombstones


class StoredOptions(BaseModel, frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True):
    """JSON that the library stores. The field names, or their aliases, are part of its format."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Raises `ModelError` if a key is missing or unknown, or a value is invalid."""
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"The library's stored option {first['loc'][0]!r} is invalid: {first['msg']}.") from error

    def to_stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def apply_overrides(self, overrides: Mapping[str, object]) -> Self:
        """Return a copy with those of `overrides`, by field name, that are not None."""
        return self.model_validate(dict(self) | {name: value for name, value in overrides.items() if value is not None})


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

    def get_vocabulary_revision(self) -> int:
        """Return a number that increases with every edit of the vocabulary, and with its undoing."""
        with self._database.connect() as connection:
            return read_vocabulary_revision(connection)

    def save_source(self, name: str, options: dict[str, Any], number: int | None) -> int:
        """Create a source, or set the name and options of source `number`. Return its number."""
        if number is not None:
            self._update_source(number, name=name, options=options)
            return number
        with self._database.write() as connection:
            number = get_next_number(connection, sources.c.number)
            insert_rows(connection, sources, [{"number": number, "name": name, "options": options, "state": {}}])
        return number

    def update_state(self, number: int, values: Mapping[str, Any]) -> None:
        """Set these keys of the JSON state of source `number`, if it still exists."""
        with self._database.connect() as connection:
            state = connection.scalar(select(sources.c.state).filter_by(number=number))
        if state is not None:
            self._update_source(number, state={**state, **values})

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

    def find_deleted_ids(self, records: Sequence[ImageRecord]) -> set[str]:
        """Return the ids of the records that users have deleted from the library."""
        with self._database.read() as connection:
            return find_tombstoned_ids(connection, records)

    def extend_deletions(self, records: Sequence[ImageRecord], encodings: Mapping[Fingerprint, EncodedImage]) -> bool:
        """Mark as deleted each record that is a deleted picture saved again in place. Return whether there is any."""
        with self._database.read() as connection:
            rows = find_resaved_deletions(connection, records, encodings)
        if rows:
            with self._database.write() as connection:
                numbers = assign_numbers(connection, photos.c.identity, rows)
                insert_rows(connection, tombstones, (row | {"photo": numbers[key]} for key, row in rows.items()))
        return bool(rows)

    def store_images(self, records: Sequence[ImageRecord], encodings: Sequence[EncodedImage]) -> list[ImageRecord]:
        """Store a batch of a source's images in one transaction, except deleted ones and ids of uploads.

        Contents that lose their last image stay until `prune_images`, since the photo may appear under another id.
        Returns the records that are a stored picture saved again, and so took over its feedback.
        """
        if not records and not encodings:
            return []
        with self._database.write() as connection:
            query = select(images.c.id).where(is_in(images.c.id, [record.id for record in records]))
            excluded_ids = {
                *connection.scalars(query.filter_by(source=None)),
                *find_tombstoned_ids(connection, records),
            }
            allowed = [record for record in records if record.id not in excluded_ids]
            is_resaved, _ = store_images(connection, allowed, encodings)
        return [record for record in allowed if is_resaved.get(record.id)]

    def prune_images(self, removed_ids: Iterable[str]) -> None:
        """Remove the images with `removed_ids`, except uploads, and erase all unused contents."""
        query = select(images.c.row).where(is_in(images.c.id, removed_ids), images.c.source.is_not(None))
        with self._database.read() as connection:
            if connection.scalar(query.limit(1)) is None and not find_unused_contents(connection):
                return
        with self._database.write() as connection:
            remove_images(connection, connection.scalars(query).all())
            erase_unused_contents(connection)
            trim_changes(connection)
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
