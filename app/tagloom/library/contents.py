"""Photos, and what is stored once for each fingerprint: the thumbnail and the features."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import count

import numpy as np
from sqlalchemy import Column, Connection, bindparam, delete, select, update

from tagloom.arrays import FloatArray, IntArray, get_vector_dtype
from tagloom.images import Fingerprint
from tagloom.library.changes import log_input_changes
from tagloom.library.database import delete_rows, get_next_number, insert_rows, is_in, read_mapping
from tagloom.library.records import EncodedImage, ExtractorKeys
from tagloom.library.schema import contents, extractors, features, images, photos, thumbnails

_CONTENTS_WITH_PHOTOS = contents.join(photos, photos.c.number == contents.c.photo)
_VECTORS_BY_FINGERPRINT = (
    select(extractors.c.name, features.c.vector)
    .select_from(_CONTENTS_WITH_PHOTOS)
    .join(features, features.c.content == contents.c.number)
    .join(extractors, extractors.c.number == features.c.extractor)
    .where(photos.c.identity == bindparam("identity"), contents.c.rendering == bindparam("rendering"))
    .where(~features.c.from_thumbnail)
)


def assign_numbers(connection: Connection, column: Column[str], values: Collection[str]) -> dict[str, int]:
    """Return the `number` of each value of a unique `column`, inserting rows for new values."""
    table = column.table
    numbers: dict[str, int] = read_mapping(connection, select(column, table.c.number).where(is_in(column, values)))
    if missing := sorted(set(values) - numbers.keys()):
        numbers |= zip(missing, count(get_next_number(connection, table.c.number)))
        insert_rows(connection, table, ({column.name: value, "number": numbers[value]} for value in missing))
    return numbers


def find_contents(connection: Connection, fingerprints: Iterable[Fingerprint]) -> dict[Fingerprint, int]:
    """Return the content number of each fingerprint that is stored."""
    requested = set(fingerprints)
    query = (
        select(photos.c.identity, contents.c.rendering, contents.c.number)
        .select_from(_CONTENTS_WITH_PHOTOS)
        .where(is_in(photos.c.identity, [fingerprint.identity for fingerprint in requested]))
    )
    stored = {Fingerprint(identity, rendering): number for identity, rendering, number in connection.execute(query)}
    return {fingerprint: number for fingerprint, number in stored.items() if fingerprint in requested}


def find_encoded_fingerprints(
    connection: Connection, fingerprints: Iterable[Fingerprint], keys: ExtractorKeys
) -> set[Fingerprint]:
    """Return the fingerprints that are stored with vectors from the original image for all `keys`."""
    numbers = find_contents(connection, fingerprints)
    encoded = set(numbers.values())
    for key in keys.values():
        query = select(features.c.content).where(is_in(features.c.content, encoded), ~features.c.from_thumbnail)
        encoded = set(connection.scalars(query.where(features.c.extractor == _find_extractor(connection, key))))
    return {fingerprint for fingerprint, number in numbers.items() if number in encoded}


def store_encodings(connection: Connection, encodings: Sequence[EncodedImage], incoming: set[Fingerprint]) -> None:
    """Store missing thumbnails and vectors.

    An encoding whose fingerprint is neither stored nor `incoming` was deleted concurrently, and is skipped.
    """
    if not encodings:
        return
    numbers = find_contents(connection, (encoding.fingerprint for encoding in encodings))
    query = select(features.c.content, features.c.extractor, features.c.from_thumbnail)
    stored_vectors = connection.execute(query.where(is_in(features.c.content, numbers.values())))
    is_from_thumbnail = {(content, extractor): flag for content, extractor, flag in stored_vectors}
    existing_contents = set(numbers.values())

    jpegs = {
        encoding.fingerprint: encoding.thumbnail
        for encoding in encodings
        if encoding.thumbnail is not None and encoding.fingerprint in incoming and encoding.fingerprint not in numbers
    }
    photo_numbers = assign_numbers(connection, photos.c.identity, [fingerprint.identity for fingerprint in jpegs])
    numbers |= zip(jpegs, count(get_next_number(connection, thumbnails.c.content)))
    insert_rows(
        connection,
        contents,
        ({"number": numbers[new], "photo": photo_numbers[new.identity], "rendering": new.rendering} for new in jpegs),
    )
    insert_rows(connection, thumbnails, ({"content": numbers[new], "jpeg": jpeg} for new, jpeg in jpegs.items()))

    keys = {key for encoding in encodings for key in encoding.vectors}
    extractor_numbers = assign_numbers(connection, extractors.c.name, keys)
    new_vectors = {}
    for encoding in encodings:
        if (content := numbers.get(encoding.fingerprint)) is None:
            continue
        for key, vector in encoding.vectors.items():
            extractor = extractor_numbers[key]
            if (content, extractor) in is_from_thumbnail:
                if encoding.from_thumbnail or not is_from_thumbnail[content, extractor]:
                    continue
                connection.execute(delete(features).filter_by(content=content, extractor=extractor))
            new_vectors[content, extractor] = {
                "content": content,
                "extractor": extractor,
                "vector": np.asarray(vector, dtype=get_vector_dtype(key)).tobytes(),
                "from_thumbnail": encoding.from_thumbnail,
            }
    insert_rows(connection, features, new_vectors.values())
    if updated_contents := existing_contents & {content for content, _ in new_vectors}:
        log_input_changes(connection, is_in(images.c.content, updated_contents))


def find_unused_contents(connection: Connection, numbers: Iterable[int] | None = None) -> list[int]:
    """Return the contents, among `numbers` or among all, to which no image refers."""
    query = select(contents.c.number).where(~select(images.c.row).where(images.c.content == contents.c.number).exists())
    return list(connection.scalars(query if numbers is None else query.where(is_in(contents.c.number, numbers))))


def erase_unused_contents(connection: Connection, numbers: Iterable[int] | None = None) -> bool:
    """Erase the contents that `find_unused_contents` returns, and return whether there were any."""
    if unused := find_unused_contents(connection, numbers):
        connection.execute(update(thumbnails).where(is_in(thumbnails.c.content, unused)).values(jpeg=b""))
        delete_rows(connection, features.c.content, unused)
        delete_rows(connection, contents.c.number, unused)
    return bool(unused)


def read_thumbnails(connection: Connection, rows: Iterable[int]) -> dict[int, bytes]:
    """Return image row -> JPEG."""
    query = select(images.c.row, thumbnails.c.jpeg).join(thumbnails, thumbnails.c.content == images.c.content)
    return read_mapping(connection, query.where(is_in(images.c.row, rows)))


def read_features(
    connection: Connection, keys: ExtractorKeys, rows: Sequence[int]
) -> tuple[IntArray, dict[str, FloatArray]]:
    """Return the `rows` that have every block, in order, and their features of shape (rows, dimensions)."""
    query = (
        select(images.c.row, features.c.vector)
        .join(features, features.c.content == images.c.content)
        .where(is_in(images.c.row, rows))
    )
    blobs = {
        block: read_mapping(connection, query.where(features.c.extractor == _find_extractor(connection, key)))
        for block, key in keys.items()
    }
    complete = [row for row in rows if all(row in block_blobs for block_blobs in blobs.values())]
    matrices = {
        block: _stack_vectors([blobs[block][row] for row in complete], key) for block, key in keys.items() if complete
    }
    return np.array(complete, dtype=np.int64), matrices


def find_features(
    connection: Connection, fingerprint: Fingerprint, keys: ExtractorKeys
) -> dict[str, FloatArray] | None:
    parameters = {"identity": fingerprint.identity, "rendering": fingerprint.rendering}
    blobs: dict[str, bytes] = dict(connection.execute(_VECTORS_BY_FINGERPRINT, parameters).all())
    if not blobs or not blobs.keys() >= set(keys.values()):
        return None
    return {block: _stack_vectors([blobs[key]], key) for block, key in keys.items()}


def find_missing_features(connection: Connection, keys: ExtractorKeys) -> dict[tuple[str, ...], list[int]]:
    missing_blocks: dict[int, list[str]] = defaultdict(list)
    row_by_content: dict[int, int] = {}
    for block, key in keys.items():
        vector = select(features.c.content).where(
            features.c.content == images.c.content, features.c.extractor == _find_extractor(connection, key)
        )
        # Of several images with one content, prefer one that has a file.
        query = select(images.c.content, images.c.row).where(~vector.exists())
        rows = read_mapping(connection, query.order_by(images.c.path.is_not(None), images.c.row))
        row_by_content |= rows
        for content in rows:
            missing_blocks[content].append(block)
    rows_by_blocks = defaultdict(list)
    for content, blocks in missing_blocks.items():
        rows_by_blocks[tuple(blocks)].append(row_by_content[content])
    return dict(rows_by_blocks)


def _find_extractor(connection: Connection, key: str) -> int:
    """Return the extractor's number, or 0, which matches no vector."""
    return connection.scalar(select(extractors.c.number).where(extractors.c.name == key)) or 0


def _stack_vectors(blobs: Sequence[bytes], key: str) -> FloatArray:
    return np.frombuffer(bytearray().join(blobs), get_vector_dtype(key)).reshape(len(blobs), -1)
