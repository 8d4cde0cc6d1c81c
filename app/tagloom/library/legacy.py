"""Linking the photos of a format-1 library, which knew only each file's SHA-256, to their identities.

A link needs evidence: a file with that SHA-256, a file at the stored path that looks like the stored thumbnail, or
any file that yields exactly the stored thumbnail. Until then the SHA-256 serves as the identity.
"""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sqlalchemy import Connection, Select, delete, select, update

from tagloom.atomic_io import compute_checksum
from tagloom.errors import ImageError, TooLargeError
from tagloom.images import Fingerprint, compute_content_hash, compute_fingerprint, decode_image, make_thumbnail
from tagloom.images.files import get_file_stamp
from tagloom.library.changes import log_changes
from tagloom.library.contents import assign_numbers, erase_unused_contents, find_contents
from tagloom.library.database import delete_rows, is_in, read_mapping
from tagloom.library.edits import replay_feedback
from tagloom.library.records import EncodedImage
from tagloom.library.schema import (
    contents,
    feedback,
    feedback_events,
    images,
    legacy_hashes,
    photos,
    thumbnails,
    tombstones,
)

LEGACY_RENDERING = ""
"""The rendering of content whose orientation and colour profile are unknown."""

_IS_UNLINKED = legacy_hashes.c.is_linked == False  # noqa: E712 (SQLite uses the index only for an equality)
_UNLINKED_HASHES: Select[str] = select(legacy_hashes.c.file_hash).where(_IS_UNLINKED)
_UNLINKED_FILES = (
    select(legacy_hashes.c.file_hash, images.c.path, images.c.stamp, images.c.content)
    .join(images, images.c.photo == legacy_hashes.c.photo)
    .where(_IS_UNLINKED, images.c.path.is_not(None))
    .order_by(images.c.row)
)

# Thumbnails are compared as means over a grid, in which JPEG noise averages out to about 2 of 255.
_COMPARISON_GRID = (16, 16)
_MAX_GRID_DIFFERENCE = 4


def has_unlinked_hashes(connection: Connection) -> bool:
    return connection.scalar(_UNLINKED_HASHES.limit(1)) is not None


def is_unlinked_hash(connection: Connection, file_hash: str) -> bool:
    return connection.scalar(_UNLINKED_HASHES.where(legacy_hashes.c.file_hash == file_hash)) is not None


def resolve_identities(connection: Connection, hashes: Iterable[str]) -> dict[str, str]:
    """Return file hash -> identity for those of `hashes` that are format-1 file hashes."""
    query = select(legacy_hashes.c.file_hash, photos.c.identity).join(photos, photos.c.number == legacy_hashes.c.photo)
    return read_mapping(connection, query.where(is_in(legacy_hashes.c.file_hash, hashes)))


def read_unlinked_files(connection: Connection) -> Sequence[Any]:
    """Return the `file_hash`, `path`, `stamp` and `content` of each unlinked image that came from a file."""
    return connection.execute(_UNLINKED_FILES).all()


def identify_stored_file(connection: Connection, image: Any) -> Fingerprint | None:
    """Return the fingerprint for a row of `read_unlinked_files`, if its path still holds the same picture."""
    path = Path(os.fsdecode(image.path))
    with suppress(ImageError, TooLargeError):
        stamp, fingerprint = get_file_stamp(path), compute_fingerprint(path)
        if stamp != image.stamp and compute_content_hash(path) != image.file_hash:
            stored = connection.scalar(select(thumbnails.c.jpeg).filter_by(content=image.content))
            if (current := make_thumbnail(decode_image(path))) != stored:
                if not stored or not _is_same_picture(stored, current):
                    return None
                fingerprint = Fingerprint(fingerprint.identity, LEGACY_RENDERING)  # The features may be outdated.
        if get_file_stamp(path) == stamp:
            return fingerprint
    return None


def link_edited_photos(connection: Connection) -> None:
    """Link the photos that have feedback or a tombstone, before their files can be edited or renamed."""
    for image in connection.execute(_UNLINKED_FILES.where(images.c.photo.in_(select(feedback.c.photo)))).all():
        if fingerprint := identify_stored_file(connection, image):
            link_hashes(connection, {image.file_hash: fingerprint})

    query = select(tombstones, legacy_hashes.c.file_hash).where(tombstones.c.path.is_not(None))
    query = query.outerjoin(legacy_hashes, legacy_hashes.c.photo == tombstones.c.photo)
    for tombstone in connection.execute(query).all():
        path = Path(os.fsdecode(tombstone.path))
        with suppress(ImageError, TooLargeError):
            fingerprint = compute_fingerprint(path)
            if tombstone.photo is None:
                number = assign_numbers(connection, photos.c.identity, [fingerprint.identity])[fingerprint.identity]
                statement = update(tombstones).filter_by(id=tombstone.id, source=tombstone.source, photo=None)
                connection.execute(statement.values(photo=number))
            elif compute_content_hash(path) == tombstone.file_hash:
                link_hashes(connection, {tombstone.file_hash: fingerprint})


def link_equal_thumbnails(connection: Connection, encodings: Sequence[EncodedImage]) -> None:
    """Link unlinked photos with feedback to the `encodings` that have byte-identical thumbnails."""
    if not encodings or not has_unlinked_hashes(connection):
        return
    fingerprints = {compute_checksum(item.thumbnail): item.fingerprint for item in encodings if item.thumbnail}
    checksum = legacy_hashes.c.thumbnail_checksum
    matches = read_mapping(connection, select(legacy_hashes.c.file_hash, checksum).where(is_in(checksum, fingerprints)))
    link_hashes(connection, {file_hash: fingerprints[value] for file_hash, value in matches.items()})


def link_hashes(connection: Connection, fingerprints: Mapping[str, Fingerprint]) -> None:
    """Give the photo of each unlinked file hash its fingerprint, merging photos whose identities are equal."""
    query = select(legacy_hashes.c.file_hash, legacy_hashes.c.photo)
    unlinked = read_mapping(connection, query.where(is_in(legacy_hashes.c.file_hash, fingerprints), _IS_UNLINKED))
    for file_hash, photo in unlinked.items():
        fingerprint = fingerprints[file_hash]
        target = connection.scalar(select(photos.c.number).filter_by(identity=fingerprint.identity)) or photo
        content = connection.scalar(select(contents.c.number).filter_by(photo=photo, rendering=LEGACY_RENDERING))
        if target == photo:
            connection.execute(update(photos).filter_by(number=photo).values(identity=fingerprint.identity))
        if content is not None:
            _move_content(connection, content, target, fingerprint)
        if target != photo:
            _merge_photos(connection, photo, target)
    statement = update(legacy_hashes).where(is_in(legacy_hashes.c.file_hash, unlinked))
    connection.execute(statement.values(is_linked=True, thumbnail_checksum=None))


def _move_content(connection: Connection, content: int, photo: int, fingerprint: Fingerprint) -> None:
    existing = find_contents(connection, [fingerprint]).get(fingerprint, content)
    if existing == content:
        statement = update(contents).filter_by(number=content)
        connection.execute(statement.values(photo=photo, rendering=fingerprint.rendering))
    else:
        connection.execute(update(images).filter_by(content=content).values(content=existing))
        erase_unused_contents(connection, [content])


def _merge_photos(connection: Connection, photo: int, target: int) -> None:
    events, other = feedback_events.c, feedback_events.alias().c
    duplicate = select(other.edit).where(
        other.photo == target, other.spelling == events.spelling, other.edit == events.edit
    )
    spellings = set(connection.scalars(select(events.spelling).where(events.photo.in_([photo, target]))))
    connection.execute(delete(feedback_events).where(events.photo == photo, duplicate.exists()))
    for table in (images, feedback_events, tombstones, legacy_hashes):
        connection.execute(update(table).filter_by(photo=photo).values(photo=target))
    delete_rows(connection, photos.c.number, [photo])
    replay_feedback(connection, [photo, target], spellings)
    if log_changes(connection, images.c.photo == target):  # A copy with other metadata is still in the library.
        connection.execute(update(tombstones).filter_by(photo=target).values(covers_copies=False))


def _is_same_picture(first_jpeg: bytes, second_jpeg: bytes) -> bool:
    """Compare two thumbnails in all eight orientations."""
    first, second = (Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in (first_jpeg, second_jpeg))
    if sorted(first.size) != sorted(second.size):
        return False
    first_grid, second_grid = (
        np.asarray(image.resize(_COMPARISON_GRID, Image.Resampling.BOX), dtype=np.int16) for image in (first, second)
    )
    return any(
        np.abs(np.rot90(grid, turns) - second_grid).max() <= _MAX_GRID_DIFFERENCE
        for grid in (first_grid, first_grid[::-1])
        for turns in range(4)
    )
