"""Looking up images, and reading them with their labels and feedback."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select, union_all

from tagloom.arrays import IntArray
from tagloom.errors import NotFoundError
from tagloom.images import Fingerprint
from tagloom.labels import Label, escape_unstorable
from tagloom.library.contents import read_thumbnails
from tagloom.library.database import is_in, read_mapping, read_sorted_integers
from tagloom.library.legacy import LEGACY_RENDERING
from tagloom.library.records import LibraryEntry, Rows, StoredOriginal
from tagloom.library.schema import (
    PRESENT_STATES,
    REJECTED_STATES,
    LabelState,
    contents,
    feedback,
    image_labels,
    images,
    labels,
    photos,
    spellings,
)
from tagloom.library.vocabulary import SpellingIndex, read_labels
from tagloom.metadata.capture import CaptureMetadata

IMAGES = select(images, photos.c.identity).join(photos, photos.c.number == images.c.photo)
IMAGES_WITH_FINGERPRINTS = IMAGES.join(contents, contents.c.number == images.c.content).add_columns(
    contents.c.rendering
)

_PHOTO_NUMBER = select(photos.c.number).where(photos.c.identity == bindparam("identity")).scalar_subquery()
_STATES_BY_IDENTITY = union_all(
    select(spellings.c.label, feedback.c.state)
    .join_from(feedback, spellings, spellings.c.number == feedback.c.spelling)
    .where(feedback.c.photo == _PHOTO_NUMBER, spellings.c.label.is_not(None)),
    select(image_labels.c.label, image_labels.c.state)
    .join(images, images.c.row == image_labels.c.row)
    .where(images.c.photo == _PHOTO_NUMBER),
)
_FINGERPRINT_BY_FILE = IMAGES_WITH_FINGERPRINTS.with_only_columns(photos.c.identity, contents.c.rendering).where(
    images.c.stamp == bindparam("stamp"), images.c.path == bindparam("path"), contents.c.rendering != LEGACY_RENDERING
)


def find_images(connection: Connection, ids: Iterable[str], column: ColumnElement[int]) -> dict[str, int]:
    """Return stored id -> `column` in the order of `ids`, or raise `NotFoundError` if any id is unknown."""
    stored_ids = list(dict.fromkeys(map(escape_unstorable, ids)))
    values = read_mapping(connection, select(images.c.id, column).where(is_in(images.c.id, stored_ids)))
    if missing := [id for id in stored_ids if id not in values]:
        others = f", nor with {len(missing) - 1:,} more of the ids" if len(missing) > 1 else ""
        raise NotFoundError(f"The library has no image with the id {missing[0]!r}{others}.")
    return {id: values[id] for id in stored_ids}


def find_row(connection: Connection, id: str) -> int:
    [row] = find_images(connection, [id], images.c.row).values()
    return row


def find_fingerprint(connection: Connection, path: Path, stamp: str) -> Fingerprint | None:
    """Return the fingerprint of a file that is unchanged since it was stored."""
    row = connection.execute(_FINGERPRINT_BY_FILE, {"stamp": stamp, "path": os.fsencode(path)}).first()
    return None if row is None else Fingerprint(*row)


def get_capture_metadata(image: Any) -> CaptureMetadata:
    return CaptureMetadata(
        taken_at=image.taken_at, latitude=image.latitude, longitude=image.longitude, directory=image.directory
    )


def read_entries(connection: Connection, rows: Rows) -> dict[int, LibraryEntry]:
    """Return the entries of those `rows` that exist."""
    cells = connection.execute(select(image_labels).where(is_in(image_labels.c.row, rows))).all()
    label_by_number = read_labels(connection, {cell.label for cell in cells})
    rank = {number: position for position, number in enumerate(label_by_number)}
    states: dict[int, dict[Label, int]] = defaultdict(dict)
    for row, number, state, _ in sorted(cells, key=lambda cell: rank[cell[1]]):
        states[row][label_by_number[number]] = state
    return {
        image.row: LibraryEntry(
            image.row,
            image.id,
            image.identity,
            tuple(label for label, state in states[image.row].items() if state in PRESENT_STATES),
            _get_verdicts(states[image.row]),
            get_capture_metadata(image),
            image.width,
            image.height,
            image.byte_count,
            image.added_at,
        )
        for image in connection.execute(IMAGES.where(is_in(images.c.row, rows)).order_by(images.c.row))
    }


def read_ids_and_capture_times(connection: Connection, rows: Rows) -> Sequence[tuple[int, str, float | None]]:
    query = select(images.c.row, images.c.id, images.c.taken_at).where(is_in(images.c.row, rows))
    return connection.execute(query.order_by(images.c.row)).all()


def read_originals(connection: Connection, rows: Rows) -> list[StoredOriginal]:
    jpegs = read_thumbnails(connection, rows)
    return [
        StoredOriginal(
            Fingerprint(image.identity, image.rendering),
            image.path and Path(os.fsdecode(image.path)),
            image.stamp,
            jpegs[image.row],
            image.id,
            image.source,
        )
        for image in connection.execute(IMAGES_WITH_FINGERPRINTS.where(is_in(images.c.row, rows)))
    ]


def read_feedback(connection: Connection, identity: str) -> dict[Label, bool]:
    states: dict[int, int] = {}
    for number, state in connection.execute(_STATES_BY_IDENTITY, {"identity": identity}):
        states[number] = max(state, states.get(number, state))
    verdicts = _get_verdicts(states)
    return {label: verdicts[number] for number, label in read_labels(connection, verdicts).items()} if verdicts else {}


def read_present_labels(connection: Connection) -> list[Label]:
    uses = select(image_labels).where(image_labels.c.label == labels.c.number, image_labels.c.state.in_(PRESENT_STATES))
    return list(read_labels(connection, connection.scalars(select(labels.c.number).where(uses.exists()))).values())


def read_rejecting_rows(connection: Connection, label: Label) -> IntArray:
    """Return the sorted rows on which feedback rejected exactly this label."""
    has_label = is_in(image_labels.c.label, SpellingIndex(connection, [label]).find_labels(label))
    query = select(image_labels.c.row).where(has_label, image_labels.c.state.in_(REJECTED_STATES))
    return read_sorted_integers(connection, query)


def _get_verdicts[Key](states: dict[Key, int]) -> dict[Key, bool]:
    return {
        key: state == LabelState.ACCEPTED
        for key, state in states.items()
        if state == LabelState.ACCEPTED or state in REJECTED_STATES
    }
