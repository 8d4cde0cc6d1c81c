"""The public interface of the library."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from sqlalchemy import select

from tagloom.arrays import Features, FloatArray, IntArray
from tagloom.errors import NotFoundError, StorageError
from tagloom.images import Fingerprint, compute_content_hash, compute_fingerprint, refresh_fingerprint
from tagloom.images.files import get_file_stamp
from tagloom.labels import Label, LabelKind, escape_unstorable, validate_label
from tagloom.library import changes, contents, edits, legacy, queries, schema, text_vectors, vocabulary_edits
from tagloom.library.database import Database, is_in, read_mapping, read_setting, write_setting
from tagloom.library.filters import ImageSelection
from tagloom.library.images import delete_with_tombstones, prepare_uploads, store_images, withdraw_source_rejections
from tagloom.library.label_rules import LabelMapping, read_rules
from tagloom.library.provenance import ProvenanceStore
from tagloom.library.records import (
    Edit,
    EditPage,
    EncodedImage,
    EntryPage,
    ExtractorKeys,
    FeedbackGroup,
    ImageFilter,
    ImageRecord,
    LabelNames,
    LabelTable,
    LibraryEntry,
    RowChanges,
    Rows,
    SortKey,
    StoredOriginal,
    TrainingCollection,
    validate_id,
)
from tagloom.library.schema import images, photos
from tagloom.library.sources import SourceStore
from tagloom.library.terms import Term, TermFields, TermSet
from tagloom.library.vocabulary import normalize_label
from tagloom.metadata.capture import CaptureMetadata
from tagloom.progress import ProgressCallback, ignore_progress

_ALL_IMAGES = ImageFilter()
_FEATURE_BATCH_ROWS = 2_000
_LINK_BATCH_FILES = 256


class Library:
    """Safe to share between threads and processes. A write is atomic, and durable when its method returns."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.provenance = ProvenanceStore(database)
        self.sources = SourceStore(database)
        self._may_have_unlinked_hashes = True
        self._label_mappings: dict[str | None, tuple[int, LabelMapping]] = {}

    # Identity

    def identify(self, source: Path | bytes | BinaryIO) -> Fingerprint:
        """Return the fingerprint under which the library knows, or would store, an image file.

        A stored file that is unchanged is not read. A format-1 photo with the file's SHA-256 is linked to it.
        """
        if isinstance(source, Path) and (stamp := get_file_stamp(path := source.absolute())):
            with self.database.connect() as connection:
                if stored := queries.find_fingerprint(connection, path, stamp):
                    return stored if stored.rendering == legacy.LEGACY_RENDERING else refresh_fingerprint(stored, path)
        fingerprint = compute_fingerprint(source)
        if self._may_have_unlinked_hashes:
            with self.database.connect() as connection:
                self._may_have_unlinked_hashes = legacy.has_unlinked_hashes(connection)
        if not self._may_have_unlinked_hashes:
            return fingerprint
        file_hash = compute_content_hash(source)
        with self.database.connect() as connection:
            if not legacy.is_unlinked_hash(connection, file_hash):
                return fingerprint
        try:
            with self.database.write() as connection:
                legacy.link_hashes(connection, {file_hash: fingerprint})
        except StorageError:  # The library is read-only or its disk is full, so the photo keeps its format-1 key.
            return Fingerprint(file_hash, legacy.LEGACY_RENDERING)
        return fingerprint

    def resolve_identities(self, identities: Sequence[str]) -> list[str]:
        """Replace format-1 file hashes, as in old versions' held-out predictions, with current identities."""
        with self.database.connect() as connection:
            resolved = legacy.resolve_identities(connection, identities)
        return [resolved.get(identity, identity) for identity in identities]

    def resolve_legacy_photos(self, progress: ProgressCallback = ignore_progress) -> None:
        """Link every format-1 photo whose file is still at its path. An interrupted call resumes."""
        with self.database.connect() as connection:
            files = legacy.read_unlinked_files(connection)
        for start in range(0, len(files), _LINK_BATCH_FILES):
            progress("Identifying photos", start, len(files))
            with self.database.connect() as connection:
                fingerprints = {
                    image.file_hash: fingerprint
                    for image in files[start : start + _LINK_BATCH_FILES]
                    if (fingerprint := legacy.identify_stored_file(connection, image))
                }
            if fingerprints:
                with self.database.write() as connection:
                    legacy.link_hashes(connection, fingerprints)

    # Images

    def add_images(self, records: Sequence[ImageRecord], encodings: Sequence[EncodedImage]) -> None:
        """Store uploads. Each replaces the image with its id, and restores its photo if that was deleted.

        Args:
            records: The uploads.
            encodings: Thumbnails and vectors. They may be omitted for fingerprints that are stored.

        Raises:
            NotFoundError: A record's fingerprint is neither stored nor in `encodings`. Nothing is stored.
        """
        records = [replace(record, id=validate_id(record.id)) for record in records]
        for label in {label for record in records for label in record.labels}:
            validate_label(normalize_label(label))
        with self.database.write() as connection:
            records = prepare_uploads(connection, records)
            stored_ids, released = store_images(
                connection, records, encodings, changes.read_vocabulary_revision(connection)
            )
            if missing := [record.id for record in records if record.id not in stored_ids]:
                raise NotFoundError(f"The library has no thumbnail or features for the upload {missing[0]!r}.")
            has_erased = contents.erase_unused_contents(connection, released)
        if has_erased:
            self.database.purge_deleted_data()

    def delete_images(self, ids: Iterable[str]) -> None:
        """Erase the images' thumbnails and features. No source brings them back; an upload does."""
        with self.database.write() as connection:
            delete_with_tombstones(connection, list(queries.find_images(connection, ids, images.c.row).values()))
        self.database.purge_deleted_data()

    def delete_image(self, id: str) -> None:
        """Apply `delete_images` to one id."""
        self.delete_images([id])

    def get_entry(self, id: str) -> LibraryEntry:
        """Return the image with this id, or raise `NotFoundError`."""
        with self.database.read() as connection:
            row = queries.find_row(connection, id)
            return queries.read_entries(connection, [row])[row]

    def get_entries(self, rows: Rows) -> dict[int, LibraryEntry]:
        """Return the entries of those `rows` that exist."""
        with self.database.read() as connection:
            return queries.read_entries(connection, _sort_rows(rows))

    def get_ids(self, rows: Rows) -> dict[int, str]:
        """Return the ids of those `rows` that exist."""
        query = select(images.c.row, images.c.id).where(is_in(images.c.row, _sort_rows(rows)))
        with self.database.connect() as connection:
            return read_mapping(connection, query)

    def get_capture_metadata(self, rows: Rows) -> list[CaptureMetadata]:
        """Return the capture metadata of each of `rows`, in order. It is empty for a row that does not exist."""
        query = select(images.c.row, images.c.taken_at, images.c.latitude, images.c.longitude, images.c.directory)
        with self.database.connect() as connection:
            stored = connection.execute(query.where(is_in(images.c.row, _sort_rows(rows))))
            captures = {image.row: queries.get_capture_metadata(image) for image in stored}
        return [captures.get(row) or CaptureMetadata() for row in rows]

    def get_thumbnail(self, id: str) -> bytes:
        with self.database.read() as connection:
            row = queries.find_row(connection, id)
            return contents.read_thumbnails(connection, [row])[row]

    def get_thumbnails(self, rows: Rows) -> dict[int, bytes]:
        with self.database.connect() as connection:
            return contents.read_thumbnails(connection, _sort_rows(rows))

    def get_originals(self, rows: Rows) -> list[StoredOriginal]:
        """Return what is needed to encode again those `rows` that exist."""
        with self.database.read() as connection:
            return queries.read_originals(connection, _sort_rows(rows))

    # Features

    def get_stored_fingerprints(
        self, fingerprints: Iterable[Fingerprint], keys: ExtractorKeys | None = None
    ) -> set[Fingerprint]:
        """Return the `fingerprints` that have a thumbnail and, for all `keys`, vectors from the original image."""
        with self.database.read() as connection:
            return contents.find_encoded_fingerprints(connection, fingerprints, keys or {})

    def find_features(self, fingerprint: Fingerprint, keys: ExtractorKeys) -> Features | None:
        """Return block -> shape (1, dimensions) if all `keys` have vectors from the original image."""
        with self.database.connect() as connection:
            return contents.find_features(connection, fingerprint, keys)

    def get_features(self, id: str, keys: ExtractorKeys) -> Features:
        """Return block -> shape (1, dimensions) for an image, or raise `NotFoundError`."""
        with self.database.read() as connection:
            _, features = contents.read_features(connection, keys, [queries.find_row(connection, id)])
        if not features:
            raise NotFoundError(f"The image {id!r} has not been encoded for this model yet.")
        return features

    def iter_features(self, keys: ExtractorKeys, rows: Rows | None = None) -> Iterator[tuple[IntArray, Features]]:
        """Yield batches of ascending rows with features of shape (rows, dimensions). Incomplete rows are skipped."""
        for batch in batched(_sort_rows(self.get_rows() if rows is None else rows), _FEATURE_BATCH_ROWS, strict=False):
            with self.database.read() as connection:
                complete_rows, features = contents.read_features(connection, keys, batch)
            if features:
                yield complete_rows, features

    def get_extractor_keys(self) -> set[str]:
        """Return the keys of all extractors whose vectors were ever stored."""
        with self.database.connect() as connection:
            return set(connection.scalars(select(schema.extractors.c.name)))

    def find_missing_features(self, keys: ExtractorKeys) -> dict[tuple[str, ...], list[int]]:
        """Return missing blocks -> one image row for each fingerprint that lacks exactly those blocks."""
        with self.database.read() as connection:
            return contents.find_missing_features(connection, keys)

    def store_features(self, encodings: Sequence[EncodedImage]) -> None:
        """Add vectors to stored fingerprints. Other fingerprints are skipped."""
        if encodings:
            with self.database.write() as connection:
                contents.store_encodings(connection, encodings, incoming=set())

    # Queries. `rows` restricts a query to those image rows.

    def get_page(
        self,
        image_filter: ImageFilter = _ALL_IMAGES,
        *,
        sort: SortKey = "id",
        descending: bool = False,
        limit: int = 50,
        after: str | None = None,
        rows: Rows | None = None,
    ) -> EntryPage:
        """Return up to `limit` matching images. `after` is the previous page's `next`; undated images sort last."""
        with self.database.read() as connection:
            return ImageSelection(connection, image_filter, rows).read_page(sort, descending, limit, after)

    def get_rows(self, image_filter: ImageFilter = _ALL_IMAGES) -> IntArray:
        """Return the sorted rows of the matching images."""
        with self.database.read() as connection:
            return ImageSelection(connection, image_filter).rows

    def count_images(self, image_filter: ImageFilter = _ALL_IMAGES) -> int:
        with self.database.read() as connection:
            return ImageSelection(connection, image_filter).count_images()

    def count_by_label(self, image_filter: ImageFilter = _ALL_IMAGES, rows: Rows | None = None) -> dict[Label, int]:
        """Return label -> the number of matching images that have it."""
        with self.database.read() as connection:
            return ImageSelection(connection, image_filter, rows).count_by_label()

    def get_rows_by_label(self) -> dict[Label, IntArray]:
        """Return label -> the rows that have it, for the labels that any image has."""
        with self.database.read() as connection:
            return ImageSelection(connection, _ALL_IMAGES).read_rows_by_label()

    def get_ids_and_capture_times(self, rows: Rows) -> Sequence[tuple[int, str, float | None]]:
        """Return the row, id and capture time of those `rows` that exist, in ascending order of row."""
        with self.database.connect() as connection:
            return queries.read_ids_and_capture_times(connection, rows)

    def get_labels(self) -> list[Label]:
        """Return the labels that at least one image has, in the order of `Label.key`."""
        with self.database.read() as connection:
            return queries.read_present_labels(connection)

    def get_rows_rejecting_label(self, label: Label) -> IntArray:
        with self.database.read() as connection:
            return queries.read_rejecting_rows(connection, label)

    def get_rows_by_id(self, ids: Iterable[str]) -> dict[str, int]:
        """Return the rows of those `ids` that exist."""
        query = select(images.c.id, images.c.row).where(is_in(images.c.id, map(escape_unstorable, ids)))
        with self.database.connect() as connection:
            return read_mapping(connection, query)

    def get_rows_by_identity(self, identities: Iterable[str]) -> dict[str, list[int]]:
        """Return the sorted rows of each identity, or format-1 file hash, that has an image."""
        requested = list(identities)
        resolved = self.resolve_identities(requested)
        query = queries.IMAGES.with_only_columns(photos.c.identity, images.c.row).order_by(images.c.row)
        rows: dict[str, list[int]] = {}
        with self.database.connect() as connection:
            for identity, row in connection.execute(query.where(is_in(photos.c.identity, resolved))):
                rows.setdefault(identity, []).append(row)
        return {key: rows[identity] for key, identity in zip(requested, resolved, strict=True) if identity in rows}

    # Edits

    def apply_feedback(
        self,
        ids: Iterable[str],
        *,
        accept: LabelNames = (),
        reject: LabelNames = (),
        remove: LabelNames = (),
        clear: LabelNames = (),
        clear_all: bool = False,
        kind: LabelKind | None = None,
        final_summary: str | None = None,
    ) -> Edit:
        """Store feedback on the photos of `ids` as one edit. It holds for every copy of those photos.

        Args:
            ids: Image ids. An unknown id raises `NotFoundError`.
            accept: Labels to add.
            reject: Labels to remove and learn as negative examples.
            remove: Labels to remove without rejecting them.
            clear: Labels whose earlier feedback is withdrawn.
            clear_all: Whether to withdraw all earlier feedback.
            kind: The kind of the labels that are given as text. By default, that of the existing label, a concept
                before a tag; a new label is a tag.
            final_summary: Marks the edit as one that cannot be undone, and describes it in the history.
        """
        group = FeedbackGroup(ids, accept, reject, remove, clear, clear_all)
        return self.apply_feedback_groups([group], kind, final_summary=final_summary)

    def apply_feedback_groups(
        self,
        groups: Sequence[FeedbackGroup],
        kind: LabelKind | None = None,
        *,
        find_kind: edits.KindFinder | None = None,
        final_summary: str | None = None,
    ) -> Edit:
        """Like `apply_feedback`, with different feedback for each of the disjoint `groups`, as one edit."""
        with self.database.write() as connection:
            photos_by_group = [queries.find_images(connection, group.ids, images.c.photo) for group in groups]
            return edits.apply_feedback(connection, groups, photos_by_group, kind, find_kind, final_summary)

    def add_feedback(
        self, id: str, accept: LabelNames, reject: LabelNames, kind: LabelKind | None = None
    ) -> LibraryEntry:
        """Apply `apply_feedback` to one image, and return its entry."""
        self.apply_feedback([id], accept=accept, reject=reject, kind=kind)
        return self.get_entry(id)

    def get_feedback(self, identity: str) -> dict[Label, bool]:
        """Return label -> whether it is accepted, including rejections from photo tools."""
        with self.database.read() as connection:
            return queries.read_feedback(connection, identity)

    def withdraw_source_rejections(self, identities: Iterable[str]) -> None:
        """Remove the photo-tool rejections of these photos until their source reports them again."""
        with self.database.write() as connection:
            withdraw_source_rejections(connection, identities)

    def rename_label(self, old: str, new: str, kind: LabelKind | None = None, *, known: Iterable[Label] = ()) -> Edit:
        """Rename a label and its descendants, or merge it into `new` if that exists.

        Args:
            old: The current name. A bar separates levels.
            new: The new name. If both names are flat, the label keeps its parent.
            kind: The kind of both labels. By default, that of the existing label, a concept before a tag.
            known: Labels that exist outside the library, such as the starter's, under their current names.
        """
        with self.database.write() as connection:
            return vocabulary_edits.rename_label(connection, old, new, kind, list(known))

    def delete_label(self, name: str, kind: LabelKind | None = None, *, known: Iterable[Label] = ()) -> Edit:
        """Remove a label, but not its descendants, from the vocabulary. The arguments are as in `rename_label`."""
        with self.database.write() as connection:
            return vocabulary_edits.delete_label(connection, name, kind, list(known))

    def update_label(
        self,
        name: str,
        fields: TermFields,
        kind: LabelKind | None = None,
        *,
        new_name: str | None = None,
        known: Iterable[Label] = (),
    ) -> Edit:
        """Set `fields` of a label, which makes it a term. The other arguments are as in `rename_label`."""
        with self.database.write() as connection:
            return vocabulary_edits.update_label(connection, name, kind, new_name, fields, list(known))

    def import_terms(self, terms: Sequence[Term], *, is_closed: bool = False) -> Edit:
        """Replace all terms. Labels follow a term whose id has a new name; no image loses a label."""
        with self.database.write() as connection:
            return vocabulary_edits.import_terms(connection, terms, is_closed)

    def set_closed(self, is_closed: bool) -> Edit:
        """Close or open the vocabulary, and keep its terms."""
        with self.database.write() as connection:
            return vocabulary_edits.set_closed(connection, is_closed)

    def get_terms(self) -> TermSet:
        """Return the current terms. The same object is returned until the vocabulary changes."""
        return self.get_label_mapping(None).terms

    def check_labels(self, labels: Sequence[Label]) -> None:
        """Raise `UsageError` if a user may not give one of `labels`: it is ambiguous, or the vocabulary is closed."""
        if labels and self.get_terms():
            mapping = self.get_label_mapping(None)
            for label in labels:  # An upload may use a term's earlier name.
                is_term = mapping.terms.find_term(label)
                mapping.terms.check_allowed(label if is_term else mapping.rename(label) or label)

    def get_other_labels(self) -> list[Label]:
        """Return the labels that images have and that are not terms."""
        with self.database.read() as connection:
            return vocabulary_edits.list_other_labels(connection, read_rules(connection).terms)

    def read_text_vectors(self, tower_key: str, phrases: Iterable[str]) -> dict[str, FloatArray]:
        """Return the stored float16 vectors of those `phrases` that have one."""
        with self.database.connect() as connection:
            return text_vectors.read_text_vectors(connection, tower_key, phrases)

    def store_text_vectors(self, tower_key: str, vectors: Mapping[str, FloatArray]) -> None:
        """Store phrase -> the vector that the text tower with `tower_key` computes."""
        with self.database.write() as connection:
            text_vectors.store_text_vectors(connection, tower_key, vectors)

    def get_history(self, limit: int = 50, after: int | None = None) -> EditPage:
        """Return up to `limit` edits, newest first. `after` is the previous page's `next`."""
        with self.database.read() as connection:
            return edits.read_history(connection, limit, after)

    def undo_edit(self, id: int) -> Edit:
        """Undo one edit and keep all others. Raises `NotFoundError`, or `ConflictError` if it is not undoable."""
        with self.database.write() as connection:
            return edits.undo_edit(connection, id)

    def get_label_mapping(self, version: str | None) -> LabelMapping:
        """Return the mapping from the labels of a model `version` to their current names.

        The same object is returned until the vocabulary changes.
        """
        # No transaction is needed: rules that are newer than `revision` only cause one more reload.
        with self.database.connect() as connection:
            revision = changes.read_vocabulary_revision(connection)
            if (cached := self._label_mappings.get(version)) is None or cached[0] != revision:
                _, trained_revision = changes.read_training_revisions(connection, version) or (0, 0)
                cached = self._label_mappings[version] = (
                    revision,
                    LabelMapping(read_rules(connection), trained_revision),
                )
        return cached[1]

    # Training and indexing

    def read_label_table(self, rows: Rows | None = None) -> LabelTable:
        """Return the labels of all images, or of those `rows` that exist, in ascending order of row."""
        from tagloom.library.matrices import read_label_table  # SciPy is slow to import, and most commands need none.

        with self.database.read() as connection:
            return read_label_table(connection, None if rows is None else _sort_rows(rows))

    def read_collection(self, keys: ExtractorKeys) -> TrainingCollection:
        """Return a snapshot of all photos that have vectors for all `keys`."""
        from tagloom.library.matrices import read_collection

        try:
            with self.database.read() as connection:
                return read_collection(connection, keys)
        finally:
            self.database.purge_deleted_data()  # The long read may have blocked the purge after a deletion.

    def record_training(self, version: str, collection: TrainingCollection) -> None:
        """Record that `version` was trained on `collection`. Call it before publishing the version."""
        with self.database.write() as connection:
            changes.record_training(connection, version, collection)

    def count_changes_since_training(self, version: str | None) -> int | None:
        """Count the images and label rules that changed since `version` was trained; `None` if that is unrecorded."""
        with self.database.read() as connection:
            return changes.count_changes_since_training(connection, version)

    def get_revision(self) -> int:
        """Return a number that increases with every write."""
        with self.database.connect() as connection:
            return changes.read_revision(connection)

    def get_changes(self, since: int) -> RowChanges:
        """Return the rows that were modified after revision `since`."""
        with self.database.read() as connection:
            return changes.read_changes(connection, since)

    @cached_property
    def uuid(self) -> str:
        """Differs between libraries, including copies: a cache key for derived data."""
        with self.database.connect() as connection:
            return str(connection.scalar(select(schema.state.c.uuid)))

    def read_setting(self, name: str) -> Any:
        """Return a setting's JSON value, or `None`."""
        with self.database.connect() as connection:
            return read_setting(connection, name)

    def write_setting(self, name: str, value: Any) -> None:
        """Store a JSON value, unless it is already stored."""
        if self.read_setting(name) != value:
            with self.database.write() as connection:
                write_setting(connection, name, value)


def _sort_rows(rows: Rows) -> list[int]:
    sorted_rows: list[int] = np.unique(np.asarray(rows, dtype=np.int64)).tolist()
    return sorted_rows
