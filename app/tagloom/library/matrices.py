"""The library as arrays, for training and search."""

from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sqlalchemy import Connection, select

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices
from tagloom.labels import LABEL_KINDS
from tagloom.library.changes import read_revision, read_vocabulary_revision
from tagloom.library.contents import read_features
from tagloom.library.database import is_in, read_mapping
from tagloom.library.queries import IMAGES
from tagloom.library.records import ExtractorKeys, LabelTable, Rows, TrainingCollection
from tagloom.library.schema import PRESENT_STATES, REJECTED_STATES, LabelState, image_labels, images, photos
from tagloom.library.vocabulary import read_labels

_FEATURE_BATCH_ROWS = 1_000


def read_label_table(connection: Connection, rows: Rows | None) -> LabelTable:
    """Return the labels of all images, or of those `rows` that exist, in ascending order of row."""
    image_query, cell_query = IMAGES.with_only_columns(images.c.row, photos.c.identity), select(image_labels)
    if rows is not None:
        image_query = image_query.where(is_in(images.c.row, rows))
        cell_query = cell_query.where(is_in(image_labels.c.row, rows))
    identities = read_mapping(connection, image_query.order_by(images.c.row))
    sorted_rows = np.array(list(identities), dtype=np.int64)
    cells = np.fromiter(chain.from_iterable(connection.execute(cell_query)), dtype=np.int64).reshape(-1, 4)
    cell_rows, cell_labels, states, is_given = cells.T

    labels = read_labels(connection, np.unique(cell_labels))
    column_by_number = np.zeros(max(labels, default=0) + 1, dtype=np.intp)
    column_by_number[list(labels)] = np.arange(len(labels))
    row_indices, columns = np.searchsorted(sorted_rows, cell_rows), column_by_number[cell_labels]

    def create_matrix(mask: BoolArray) -> csr_array:
        return _create_binary_matrix(row_indices[mask], columns[mask], (len(sorted_rows), len(labels)))

    listed = create_matrix(is_given == 1)
    return LabelTable(
        rows=sorted_rows,
        identities=list(identities.values()),
        labels=list(labels.values()),
        present=create_matrix(np.isin(states, PRESENT_STATES)),
        listed=listed,
        accepted=create_matrix(states == LabelState.ACCEPTED),
        rejected=create_matrix(np.isin(states, REJECTED_STATES)),
        annotated_rows={
            kind: listed @ np.array([label.kind == kind for label in labels.values()], np.float32) > 0
            for kind in LABEL_KINDS
        },
    )


def read_collection(connection: Connection, keys: ExtractorKeys) -> TrainingCollection:
    """Return every photo that has all the blocks. Copies of a photo form one row with the union of their labels."""
    table = read_label_table(connection, None)
    identities, first_indices, photo_indices = np.unique(
        np.array(table.identities, dtype="S"), return_index=True, return_inverse=True
    )
    photo_count = len(identities)

    features: dict[str, FloatArray] = {}
    is_encoded = np.zeros(photo_count, dtype=bool)
    rows_in_storage_order = table.rows[np.sort(first_indices)]
    for batch in make_row_slices(photo_count, _FEATURE_BATCH_ROWS):
        rows, blocks = read_features(connection, keys, rows_in_storage_order[batch].tolist())
        indices = photo_indices[np.searchsorted(table.rows, rows)]
        is_encoded[indices] = True
        for block, vectors in blocks.items():
            if block not in features:
                features[block] = np.empty((photo_count, vectors.shape[1]), dtype=vectors.dtype)
            features[block][indices] = vectors
    if not is_encoded.all():
        features = {block: vectors[is_encoded] for block, vectors in features.items()}

    shape = photo_count, len(photo_indices)
    merge_copies = _create_binary_matrix(photo_indices, np.arange(shape[1]), shape)[np.flatnonzero(is_encoded)]
    present = _binarize(merge_copies @ table.present)
    rejected = _binarize(_binarize(merge_copies @ table.rejected) - present)
    columns = np.union1d(present.indices, rejected.indices)
    capture, directories = _read_capture_metadata(connection, photo_indices, photo_count)
    taken_at, latitude, longitude = np.ascontiguousarray(capture[is_encoded].T)
    return TrainingCollection(
        identities=[table.identities[index] for index in first_indices[is_encoded]],
        features=features,
        labels=[table.labels[column] for column in columns],
        present=present[:, columns],
        listed=_binarize(merge_copies @ table.listed)[:, columns],
        accepted=_binarize(merge_copies @ table.accepted)[:, columns],
        rejected=rejected[:, columns],
        annotated_rows={
            kind: merge_copies @ mask.astype(np.float32) > 0 for kind, mask in table.annotated_rows.items()
        },
        taken_at=taken_at,
        latitude=latitude,
        longitude=longitude,
        directories=[directories[index] for index in np.flatnonzero(is_encoded)],
        revision=read_revision(connection),
        vocabulary_revision=read_vocabulary_revision(connection),
    )


def _read_capture_metadata(
    connection: Connection, photo_indices: IntArray, photo_count: int
) -> tuple[np.ndarray, list[str | None]]:
    """Return time, latitude and longitude of shape (photos, 3), and directories. The oldest copy with a value wins."""
    values = np.full((photo_count, 3), np.nan)
    directories: list[str | None] = [None] * photo_count
    query = select(images.c.taken_at, images.c.latitude, images.c.longitude, images.c.directory)
    newest_first = connection.execute(query.order_by(images.c.row.desc()))
    for index, (taken_at, latitude, longitude, directory) in zip(
        photo_indices[::-1].tolist(), newest_first, strict=True
    ):
        if taken_at is not None:
            values[index, 0] = taken_at
        if latitude is not None and longitude is not None:
            values[index, 1:] = latitude, longitude
        directories[index] = directory or directories[index]
    return values, directories


def _create_binary_matrix(rows: IntArray, columns: IntArray, shape: tuple[int, int]) -> csr_array:
    coordinates = rows.astype(np.int32), columns.astype(np.int32)
    return _binarize(csr_array((np.ones(len(rows), dtype=np.float32), coordinates), shape=shape))


def _binarize(counts: Any) -> csr_array:
    binary: csr_array = csr_array(counts > 0, dtype=np.float32)
    binary.sort_indices()
    return binary
