"""Adding, replacing and deleting images, and tombstones. Each function runs in the caller's transaction."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, select, update

from tagloom.images import Fingerprint
from tagloom.labels import Label, escape_unstorable, fold_text
from tagloom.library.changes import log_changes, log_input_changes
from tagloom.library.contents import erase_unused_contents, find_contents, read_thumbnails, store_encodings
from tagloom.library.database import delete_rows, get_next_number, insert_rows, is_in, read_mapping
from tagloom.library.edits import replay_feedback
from tagloom.library.label_rules import LabelMapping, read_rules
from tagloom.library.legacy import link_equal_thumbnails
from tagloom.library.queries import get_capture_metadata
from tagloom.library.records import EncodedImage, ImageRecord
from tagloom.library.schema import (
    LabelState,
    changes,
    contents,
    feedback_events,
    images,
    legacy_hashes,
    photos,
    source_labels,
    tombstones,
)
from tagloom.library.signatures import compute_signature, matches_signature
from tagloom.library.vocabulary import (
    SpellingIndex,
    assign_spellings,
    normalize_label,
    refresh_image_labels,
    update_use_counts,
)


def store_images(
    connection: Connection,
    records: Sequence[ImageRecord],
    encodings: Sequence[EncodedImage],
    vocabulary_revision: int = 0,
) -> tuple[dict[str, bool], set[int]]:
    """Store images, replacing those with equal ids. A record without stored content or a thumbnail is skipped.

    Args:
        connection: A write transaction.
        records: The images. Of several with one id, the last counts.
        encodings: The thumbnails and vectors that the library may lack.
        vocabulary_revision: The revision at which the records' labels are interpreted.

    Returns:
        For each id stored, whether it inherited the feedback of an earlier version of its picture; and the contents of
        the replaced images, which may now be unused.
    """
    fingerprints = {record.fingerprint for record in records}
    link_equal_thumbnails(connection, encodings)
    store_encodings(connection, encodings, fingerprints)
    content_numbers = find_contents(connection, fingerprints)
    photo_query = select(contents.c.number, contents.c.photo).where(is_in(contents.c.number, content_numbers.values()))
    photo_by_content = read_mapping(connection, photo_query)
    record_by_id = {record.id: record for record in records if record.fingerprint in content_numbers}
    previous = {image.id: image for image in connection.execute(select(images).where(is_in(images.c.id, record_by_id)))}

    unused_rows = count(get_next_number(connection, changes.c.row))
    new_images, replaced_images, new_input_rows, modified = [], [], [], {}
    for id, record in record_by_id.items():
        content, old = content_numbers[record.fingerprint], previous.get(id)
        columns = _get_columns(record) | {"content": content, "photo": photo_by_content[content]}
        row = old.row if old and old.content == content else next(unused_rows)
        added_at = old.added_at if old and old.photo == columns["photo"] else time.time()
        new_images.append(columns | {"row": row, "added_at": added_at})
        if old and old.row != row:
            replaced_images.append(old)
        if not old or old.row != row or get_capture_metadata(old) != record.capture:
            new_input_rows.append(row)
        if not old or old.row != row or old.digest != columns["digest"]:
            modified[row] = record

    old_thumbnails = read_thumbnails(connection, [image.row for image in replaced_images]) if replaced_images else {}
    remove_images(connection, [image.row for image in replaced_images])
    delete_rows(connection, images.c.id, previous)
    insert_rows(connection, images, new_images)
    log_input_changes(connection, is_in(images.c.row, new_input_rows))
    _replace_source_labels(connection, modified, vocabulary_revision)
    resaved_ids = {old.id for old in replaced_images if _inherit_feedback(connection, old, old_thumbnails[old.row])}
    return {id: id in resaved_ids for id in record_by_id}, {image.content for image in replaced_images}


def remove_images(connection: Connection, rows: Sequence[int]) -> None:
    """Remove images without tombstones. Their contents stay until `erase_unused_contents`."""
    if rows:
        log_changes(connection, is_in(images.c.row, rows))
        delete_rows(connection, images.c.row, rows)
        update_use_counts(connection, _delete_source_labels(connection, is_in(source_labels.c.row, rows)))
        refresh_image_labels(connection, rows)


def delete_with_tombstones(connection: Connection, rows: Sequence[int]) -> None:
    """Delete images and erase their pixels, so that no source brings them back under any id."""
    deleted = connection.execute(select(images).where(is_in(images.c.row, rows))).all()
    thumbnails = read_thumbnails(connection, rows)
    remove_images(connection, rows)
    erase_unused_contents(connection, {image.content for image in deleted})
    query = select(images.c.photo).where(is_in(images.c.photo, {image.photo for image in deleted}))
    remaining_photos = set(connection.scalars(query))
    new_rows = (_get_tombstone(image, image.photo not in remaining_photos, thumbnails[image.row]) for image in deleted)
    insert_rows(connection, tombstones, new_rows)


def prepare_uploads(connection: Connection, uploads: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Update tombstones for `uploads`, and return the records with current label names.

    An upload restores its own photo. A source's image that it replaces stays excluded, even after the upload is
    deleted. A renamed label follows the rename unless the old name is in use again; a deleted label is restored.
    """
    identities = {upload.fingerprint.identity for upload in uploads}
    restored_photos = select(photos.c.number).where(is_in(photos.c.identity, identities))
    connection.execute(delete(tombstones).where(tombstones.c.covers_copies, tombstones.c.photo.in_(restored_photos)))
    query = select(images).where(is_in(images.c.id, [upload.id for upload in uploads]), images.c.source.is_not(None))
    insert_rows(connection, tombstones, [_get_tombstone(image, False, None) for image in connection.execute(query)])

    if not (mapping := LabelMapping(read_rules(connection))):
        return list(uploads)
    names = {label for upload in uploads for label in upload.labels}
    index = SpellingIndex(connection, names)
    current: dict[Label, Label] = {
        name: name if name in index else mapping.rename(normalize_label(name)) or name for name in names
    }
    return [replace(upload, labels=tuple(current[label] for label in upload.labels)) for upload in uploads]


def find_tombstoned_ids(connection: Connection, records: Sequence[ImageRecord]) -> set[str]:
    """Return the ids of those records of a source that users have deleted from the library."""
    identity_unknown = select(legacy_hashes).where(
        legacy_hashes.c.photo == tombstones.c.photo, ~legacy_hashes.c.is_linked
    )
    query = select(tombstones.c.source, tombstones.c.id).where(
        is_in(tombstones.c.id, [record.id for record in records]),
        tombstones.c.photo.is_(None) | identity_unknown.exists(),
    )
    excluded_ids = {(source, id) for source, id in connection.execute(query)}

    def group_by_identity(table: Any, identities: Iterable[str]) -> dict[str, list[Any]]:
        groups = defaultdict(list)
        join = select(table, photos.c.identity).join(photos, photos.c.number == table.c.photo)
        for row in connection.execute(join.where(is_in(photos.c.identity, identities))):
            groups[row.identity].append(row)
        return groups

    deleted = group_by_identity(tombstones, {record.fingerprint.identity for record in records})
    remaining = group_by_identity(images, deleted)
    return {
        record.id
        for record in records
        if (record.source, record.id) in excluded_ids
        or _is_deleted(record, deleted[record.fingerprint.identity], remaining[record.fingerprint.identity])
    }


def find_resaved_deletions(
    connection: Connection, records: Sequence[ImageRecord], encodings: Mapping[Fingerprint, EncodedImage]
) -> dict[str, dict[str, Any]]:
    """Return new identity -> tombstone, for each record that looks like the deleted image that had its id."""
    record_by_key = {(record.source, record.id): record for record in records if record.fingerprint in encodings}
    is_stored = select(images.c.id).where(images.c.id == tombstones.c.id).exists()
    query = select(tombstones).where(is_in(tombstones.c.id, [record.id for record in records]), ~is_stored)
    return {
        record.fingerprint.identity: tombstone._asdict()
        for tombstone in connection.execute(query.where(tombstones.c.signature.is_not(None)))
        if (record := record_by_key.get((tombstone.source, tombstone.id)))
        and matches_signature(tombstone.signature, encodings[record.fingerprint].thumbnail, record.capture.taken_at)
    }


def withdraw_source_rejections(connection: Connection, identities: Iterable[str]) -> None:
    has_photo = images.c.photo.in_(select(photos.c.number).where(is_in(photos.c.identity, identities)))
    rows = connection.scalars(select(images.c.row).where(has_photo)).all()
    is_rejection = is_in(source_labels.c.row, rows) & (source_labels.c.state == LabelState.SOURCE_REJECTED.value)
    if differences := _delete_source_labels(connection, is_rejection):
        update_use_counts(connection, differences)
        refresh_image_labels(connection, rows)
        log_changes(connection, has_photo)
        connection.execute(update(images).where(has_photo).values(digest="", source_stamp=None))


def _inherit_feedback(connection: Connection, old: Any, old_thumbnail: bytes) -> bool:
    """Copy the feedback on the replaced image `old` to its successor, if that is another version of the picture.

    An upload always is, because its caller chose the id. A file may be an unrelated photo that got the name.
    """
    new = connection.execute(select(images).filter_by(id=old.id)).one()
    signature, thumbnail = (
        compute_signature(old_thumbnail, old.taken_at),
        read_thumbnails(connection, [new.row])[new.row],
    )
    if new.photo == old.photo or not (new.source is None or matches_signature(signature, thumbnail, new.taken_at)):
        return False
    events = connection.execute(
        select(feedback_events).where(feedback_events.c.photo.in_([old.photo, new.photo]))
    ).all()
    existing = {(event.spelling, event.edit) for event in events if event.photo == new.photo}
    copies = [
        event._asdict() | {"photo": new.photo} for event in events if (event.spelling, event.edit) not in existing
    ]
    insert_rows(connection, feedback_events, copies)
    replay_feedback(connection, [new.photo], {event["spelling"] for event in copies})
    return True


def _is_deleted(record: ImageRecord, photo_tombstones: Sequence[Any], copies: Sequence[Any]) -> bool:
    """Decide from the tombstones of the record's photo and the copies of it that remain in the library."""
    if not photo_tombstones or any(copy.id == record.id and copy.source is not None for copy in copies):
        return False
    path = record.path and os.fsencode(record.path)
    for tombstone in photo_tombstones:
        is_same_file = (tombstone.source, tombstone.id) == (record.source, record.id) or (
            path and path == tombstone.path
        )
        if tombstone.covers_copies or is_same_file:
            return True
    # One of several copies was deleted. A new file is that copy if the copy's file has moved, unless it is more
    # likely to be a remaining copy whose file has moved.
    moved_deleted, moved_remaining = (
        {os.path.basename(row.path) for row in rows if row.path and not os.path.lexists(row.path)}  # noqa: PTH119
        for rows in (photo_tombstones, copies)
    )
    if not (path and moved_deleted and copies):  # Without a remaining copy, it may be the one that the user kept.
        return False
    name = os.path.basename(path)  # noqa: PTH119
    return not moved_remaining or (name in moved_deleted and name not in moved_remaining)


def _replace_source_labels(connection: Connection, records: dict[int, ImageRecord], vocabulary_revision: int) -> None:
    """Set the labels and rejections of image row -> record."""
    if not records:
        return
    differences = _delete_source_labels(connection, is_in(source_labels.c.row, records))
    names = (label for record in records.values() for label in (*record.labels, *record.rejected))
    numbers = assign_spellings(connection, names, vocabulary_revision)
    states = {
        (row, numbers[label]): state.value
        for row, record in records.items()
        for state, group in ((LabelState.SOURCE_REJECTED, record.rejected), (LabelState.GIVEN, record.labels))
        for label in group
    }
    insert_rows(
        connection,
        source_labels,
        ({"row": row, "spelling": spelling, "state": state} for (row, spelling), state in states.items()),
    )
    differences.update(spelling for _, spelling in states)
    update_use_counts(connection, differences)
    refresh_image_labels(connection, list(records))
    log_changes(connection, is_in(images.c.row, records))


def _delete_source_labels(connection: Connection, condition: ColumnElement[bool]) -> Counter[int]:
    """Return the resulting (negative) change to each spelling's use count."""
    differences: Counter[int] = Counter()
    differences.subtract(
        connection.scalars(delete(source_labels).where(condition).returning(source_labels.c.spelling)).all()
    )
    return differences


def _get_tombstone(image: Any, covers_copies: bool, thumbnail: bytes | None) -> dict[str, Any]:
    location = {"id": image.id, "source": image.source, "path": image.path}
    signature = compute_signature(thumbnail, image.taken_at)
    return location | {"photo": image.photo, "covers_copies": covers_copies, "signature": signature}


def _get_columns(record: ImageRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "folded_id": fold_text(record.id),
        "source": record.source,
        "taken_at": record.capture.taken_at,
        "latitude": record.capture.latitude,
        "longitude": record.capture.longitude,
        "directory": record.capture.directory and escape_unstorable(record.capture.directory),
        "width": record.width,
        "height": record.height,
        "byte_count": record.byte_count,
        "label_count": len(record.labels),
        "digest": record.digest,
        "stamp": record.stamp,
        "source_stamp": record.source_stamp,
        "path": record.path and os.fsencode(record.path),
    }
