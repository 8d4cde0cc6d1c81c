"""The tables of the library. A change here needs a migration and a new `REVISION`.

Write transactions are serialized (see `Database.write`), so each assigns its own row numbers and no table needs a
sequence. `labels`, `image_labels` and `feedback` are derived from the other tables in the same transaction.
"""

from enum import IntEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

REVISION = "0003"

Number = BigInteger().with_variant(Integer(), "sqlite")
"""In SQLite, only an `INTEGER` primary key is the table's rowid."""

SortableText = Text().with_variant(Text(collation="C"), "postgresql")
"""Sorts by code point in both databases."""


class LabelState(IntEnum):
    """What is known about one label on one image. If several states apply, the highest takes precedence."""

    SOURCE_REJECTED = 0
    """tagloom wrote the label, and the user removed it in a photo tool."""
    GIVEN = 1
    """A source or an upload has the label."""
    ACCEPTED = 2
    REMOVED = 3
    """Feedback removed the label without rejecting it."""
    REJECTED = 4


PRESENT_STATES = (LabelState.GIVEN.value, LabelState.ACCEPTED.value)
REJECTED_STATES = (LabelState.SOURCE_REJECTED.value, LabelState.REJECTED.value)

metadata = MetaData()


def _create_key(name: str, column_type: Any = Number) -> Column[Any]:
    return Column(name, column_type, primary_key=True, autoincrement=False)


def _create_required(name: str, column_type: Any, *, index: bool = False, unique: bool = False) -> Column[Any]:
    return Column(name, column_type, nullable=False, index=index, unique=unique)


# One row. `revision` counts write transactions; `vocabulary_revision` counts label rules applied or undone.
state = Table(
    "state",
    metadata,
    _create_key("uuid", Text),
    _create_required("revision", Number),
    _create_required("vocabulary_revision", Number),
)

settings = Table("settings", metadata, _create_key("name", Text), _create_required("value", JSON))

sources = Table(
    "sources",
    metadata,
    _create_key("number"),
    _create_required("name", Text),
    _create_required("options", JSON),
    _create_required("state", JSON),
)

# One row for each photo identity. It outlives the photo's images, as feedback and tombstones do.
photos = Table("photos", metadata, _create_key("number"), _create_required("identity", SortableText, unique=True))

# Format 1 identified photos by the file's SHA-256. Until `is_linked`, that hash is also the photo's identity.
legacy_hashes = Table(
    "legacy_hashes",
    metadata,
    _create_key("file_hash", SortableText),
    _create_required("photo", Number, index=True),
    _create_required("is_linked", Boolean, index=True),
    Column("thumbnail_checksum", SortableText, index=True),  # Only for photos with feedback.
)

# One row for each fingerprint. Images with equal fingerprints share one thumbnail and one set of features.
contents = Table(
    "contents",
    metadata,
    _create_key("number"),
    _create_required("photo", Number),
    _create_required("rendering", SortableText),
    Index("ix_contents_fingerprint", "photo", "rendering", unique=True),
)

# Rows are only appended and blanked. Deleting a row makes SQLite rebalance neighbouring rows, which leaves fragments
# of their pixels in the file where `secure_delete` does not reach.
thumbnails = Table("thumbnails", metadata, _create_key("content"), _create_required("jpeg", LargeBinary))

extractors = Table("extractors", metadata, _create_key("number"), _create_required("name", Text, unique=True))

features = Table(
    "features",
    metadata,
    _create_key("content"),
    _create_key("extractor"),
    _create_required("vector", LargeBinary),  # Of the type that `get_vector_dtype` gives.
    _create_required("from_thumbnail", Boolean),
)

images = Table(
    "images",
    metadata,
    _create_key("row"),
    _create_required("id", SortableText, unique=True),
    _create_required("folded_id", Text),
    _create_required("photo", Number, index=True),
    _create_required("content", Number, index=True),
    Column("source", Number),  # NULL for an upload.
    Column("taken_at", Double),
    Column("latitude", Double),
    Column("longitude", Double),
    Column("width", Number),
    Column("height", Number),
    Column("byte_count", Number),
    Column("added_at", Double),
    _create_required("label_count", Number),
    _create_required("digest", Text),
    Column("stamp", Text, index=True),
    Column("source_stamp", Text),
    Column("directory", Text),
    Column("path", LargeBinary),
    Index("ix_images_taken_at", "taken_at", "row"),
)

# Each way in which a label was written. `levels` is a JSON array from root to leaf, as written at
# `vocabulary_revision`; `current_levels` is the same after later label rules, or NULL if one deleted the label.
# Spellings that could be one label have the same `family`.
spellings = Table(
    "spellings",
    metadata,
    _create_key("number"),
    _create_required("kind", Text),
    _create_required("levels", Text),
    _create_required("vocabulary_revision", Number),
    Column("current_levels", Text),
    _create_required("family", SortableText, index=True),
    _create_required("use_count", Number),
    Column("label", Number, index=True),  # NULL if deleted or unused.
    Column("current_kind", Text),  # NULL unless the spelling names a term of the other kind.
)

# Derived: each group of equivalent spellings, in its most frequent form.
labels = Table(
    "labels",
    metadata,
    _create_key("number"),
    _create_required("kind", Text),
    _create_required("name", Text),
    _create_required("levels", Text),
    _create_required("search_path", Text),
)

source_labels = Table(
    "source_labels",
    metadata,
    _create_key("row"),
    _create_key("spelling"),
    _create_required("state", Integer),
    Index("ix_source_labels_spelling", "spelling", "row", "state"),
    sqlite_with_rowid=False,
)

edits = Table(
    "edits",
    metadata,
    _create_key("number"),
    _create_required("created_at", Double),
    _create_required("action", Text),
    _create_required("kind", Text),
    _create_required("image_count", Number),
    _create_required("details", JSON),
    _create_required("is_undone", Boolean),
)

# What each edit that is not undone did to feedback. A NULL state withdraws earlier feedback. Format 1's feedback has
# edit numbers below 1.
feedback_events = Table(
    "feedback_events",
    metadata,
    _create_key("photo"),
    _create_key("spelling"),
    _create_key("edit"),
    Column("state", Integer),
    Index("ix_feedback_events_edit", "edit"),
    sqlite_with_rowid=False,
)

# Derived: the latest event for each photo and spelling.
feedback = Table(
    "feedback",
    metadata,
    _create_key("photo"),
    _create_key("spelling"),
    _create_required("state", Integer),
    Index("ix_feedback_spelling", "spelling", "photo", "state"),
    sqlite_with_rowid=False,
)

# Derived: the highest `LabelState` for each image and label. `is_given` is 1 if `GIVEN` is among the states.
image_labels = Table(
    "image_labels",
    metadata,
    _create_key("row"),
    _create_key("label"),
    _create_required("state", Integer),
    _create_required("is_given", Integer),
    Index("ix_image_labels_label", "label", "state", "row"),
    sqlite_with_rowid=False,
)

# The fields of `LabelRule`. The two JSON columns of terms can be megabytes long, so readers cache them by checksum.
label_rules = Table(
    "label_rules",
    metadata,
    _create_key("edit"),
    _create_required("kind", Text),
    _create_required("patterns", JSON),
    _create_required("original", JSON),
    _create_required("target", JSON),
    _create_required("is_merge", Boolean),
    _create_required("applied_at", Number),
    Column("undone_at", Number),
    Column("term_checksum", Text),
    Column("term_renames", Text),
    Column("term_change", Text),
)

# The text tower's output for each phrase of the vocabulary's terms.
text_vectors = Table(
    "text_vectors",
    metadata,
    _create_key("checksum", SortableText),  # Of the tower's key and the phrase.
    _create_required("vector", LargeBinary),  # Little-endian float16.
)

# What tagloom wrote to sidecars or to a photo server. The writers define the keys and the records.
provenance = Table(
    "provenance",
    metadata,
    _create_key("target", Text),
    _create_key("key", LargeBinary),
    _create_required("record", Text),
)

# Deleted images. `covers_copies` is false if another image of the photo stayed in the library. `photo` is NULL only
# for a format-1 tombstone whose file was not found.
tombstones = Table(
    "tombstones",
    metadata,
    _create_required("id", SortableText, index=True),
    Column("source", Number),
    Column("path", LargeBinary),
    Column("photo", Number, index=True),
    _create_required("covers_copies", Boolean),
    Column("signature", Text),  # Recognizes the picture if its file is saved again. NULL before format 3.
)

# For each image row that ever existed, the last revision that modified it, and the last that modified the model's
# input: its features or capture metadata.
changes = Table(
    "changes",
    metadata,
    _create_key("row"),
    _create_required("revision", Number, index=True),
    _create_required("input_revision", Number),
)

# The revisions of the library on which each model version was trained.
trainings = Table(
    "trainings",
    metadata,
    _create_key("version", Text),
    _create_required("revision", Number),
    _create_required("vocabulary_revision", Number),
)

# The files of model versions, in parts, for replicas to share. Empty in SQLite, where versions are directories.
version_files = Table(
    "version_files",
    metadata,
    _create_key("version", Text),
    _create_key("name", Text),
    _create_key("part"),
    _create_required("data", LargeBinary),
)
