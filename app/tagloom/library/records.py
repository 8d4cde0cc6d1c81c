"""The values that the library stores and returns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from tagloom.arrays import BoolArray, Features, FloatArray, IntArray
from tagloom.atomic_io import compute_checksum
from tagloom.errors import UsageError
from tagloom.images import Fingerprint
from tagloom.labels import Label, LabelKind, escape_unstorable
from tagloom.limits import MAX_ID_LENGTH
from tagloom.metadata.capture import CaptureMetadata

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type ExtractorKeys = Mapping[str, str]
"""Block name -> the key of the exact extractor that computes the block."""

type LabelNames = Iterable[str | Label]
"""Labels, or names in which a bar separates levels."""

type Rows = Sequence[int] | IntArray
type SortKey = Literal["id", "added", "taken"]
type EditAction = Literal["feedback", "rename", "merge", "delete", "import", "update", "close", "open"]

_DIGEST_LENGTH = 16


def validate_id(id: str) -> str:
    """Return the stored form of a new image id, or raise `UsageError`."""
    id = escape_unstorable(id)
    if not 0 < len(id.encode()) <= MAX_ID_LENGTH:
        raise UsageError(f"An id must have 1 to {MAX_ID_LENGTH} bytes of UTF-8; this one has {len(id.encode())}.")
    return id


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image to store. An upload has no `source`, `path` or stamps."""

    id: str
    fingerprint: Fingerprint
    labels: tuple[Label, ...] = ()
    rejected: tuple[Label, ...] = ()
    """Labels that tagloom wrote and the user removed in a photo tool."""
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    width: int | None = None
    height: int | None = None
    byte_count: int | None = None
    source: int | None = None
    path: Path | None = None
    stamp: str | None = None
    """Changes when the image file does."""
    source_stamp: str | None = None
    """Changes when anything else that the source reads for this image does, such as a sidecar."""

    @property
    def digest(self) -> str:
        """A checksum of the labels, rejections, capture metadata and sizes."""
        capture = self.capture
        values = (
            [sorted({(label.kind, label.levels) for label in group}) for group in (self.labels, self.rejected)],
            (capture.taken_at, capture.latitude, capture.longitude, capture.directory),
            (self.width, self.height, self.byte_count),
        )
        return compute_checksum(json.dumps(values).encode())[:_DIGEST_LENGTH]


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """What was computed from the pixels of one photo."""

    fingerprint: Fingerprint
    vectors: Mapping[str, FloatArray]
    """Extractor key -> a vector of shape (dimensions,)."""
    thumbnail: bytes | None = None
    from_thumbnail: bool = False
    """Whether the vectors come from the stored thumbnail. Vectors from the original replace those."""

    @classmethod
    def from_features(
        cls,
        fingerprint: Fingerprint,
        features: Features,
        keys: ExtractorKeys,
        thumbnail: bytes | None = None,
        from_thumbnail: bool = False,
    ) -> Self:
        """Create from one image's `features`, each of shape (1, dimensions)."""
        vectors = {keys[block]: matrix[0] for block, matrix in features.items()}
        return cls(fingerprint, vectors, thumbnail, from_thumbnail)


class StoredOriginal(NamedTuple):
    """Where the pixels of a stored image can be read again."""

    fingerprint: Fingerprint
    path: Path | None
    stamp: str | None
    thumbnail: bytes
    id: str
    source: int | None


@dataclass(frozen=True, slots=True)
class LibraryEntry:
    """An image of the library, with people's labels after feedback and label rules."""

    row: int
    """Identifies this id with this fingerprint, and is never reused."""
    id: str
    identity: str
    labels: tuple[Label, ...]
    feedback: Mapping[Label, bool]
    """True for an accepted label, False for a rejected one."""
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    width: int | None = None
    height: int | None = None
    byte_count: int | None = None
    added_at: float | None = None

    @property
    def tags(self) -> list[str]:
        return [label.name for label in self.labels if label.kind == "tag"]

    @property
    def concepts(self) -> list[str]:
        return [label.name for label in self.labels if label.kind == "concept"]

    @property
    def rejected(self) -> list[str]:
        return [label.name for label, is_accepted in self.feedback.items() if not is_accepted]


@dataclass(frozen=True, slots=True)
class ImageFilter:
    """Conditions that an image must all meet. Label names match as in `label_matches`."""

    with_tags: Sequence[str] = ()
    without_tags: Sequence[str] = ()
    untagged: bool = False
    id_prefix: str = ""
    id_contains: str = ""
    """Compared without regard to case."""
    taken_after: float | None = None
    """Inclusive, in seconds since 1970."""
    taken_before: float | None = None
    """Exclusive."""
    added_after: float | None = None
    """Inclusive, in seconds since 1970 UTC."""
    added_before: float | None = None
    """Exclusive."""
    ids: Sequence[str] = ()
    """If not empty, the only ids that can match."""
    kind: LabelKind | None = None
    """If given, `with_tags` and `without_tags` name only labels of this kind."""

    def __bool__(self) -> bool:
        times = self.taken_after, self.taken_before, self.added_after, self.added_before
        others = self.with_tags, self.without_tags, self.untagged, self.id_prefix, self.id_contains, self.ids
        return any(time is not None for time in times) or any(others)


@dataclass(frozen=True, slots=True)
class EntryPage:
    """One page of images. `next` is the `after` argument for the following page."""

    entries: list[LibraryEntry]
    next: str | None
    total: int


@dataclass(frozen=True, slots=True)
class FeedbackGroup:
    """Feedback that is the same for some images. The fields are as in `Library.apply_feedback`."""

    ids: Iterable[str]
    accept: LabelNames = ()
    reject: LabelNames = ()
    remove: LabelNames = ()
    clear: LabelNames = ()
    clear_all: bool = False


@dataclass(frozen=True, slots=True)
class Edit:
    """One atomic, undoable change to labels."""

    id: int
    created_at: float
    action: EditAction
    kind: LabelKind
    image_count: int
    details: dict[str, Any]
    undone: bool
    undoable: bool = True
    """False if it is undone, if it is final, or if a later edit must be undone first."""


@dataclass(frozen=True, slots=True)
class EditPage:
    """One page of edits, newest first. `next` is the `after` argument for the following page."""

    edits: list[Edit]
    next: int | None
    total: int


@dataclass(frozen=True, slots=True)
class RowChanges:
    """The rows modified between an earlier revision and `revision`."""

    revision: int
    changed: IntArray
    """Added, or given other labels, feedback, capture metadata or features."""
    removed: IntArray
    encoded: IntArray
    """The subset of `changed` that needs scoring again: added, or given other features or capture metadata."""


@dataclass(frozen=True)
class LabelTable:
    """People's labels as sparse binary matrices of shape (images, labels)."""

    rows: IntArray
    identities: list[str]
    labels: list[Label]
    present: csr_array
    """After feedback."""
    listed: csr_array
    """Given by a source or an upload, before feedback."""
    accepted: csr_array
    rejected: csr_array
    annotated_rows: dict[LabelKind, BoolArray]
    """The images to which a source or an upload gave a label of that kind. Feedback does not count."""


@dataclass(frozen=True)
class TrainingCollection:
    """The input of training: one row for each photo, sorted by identity.

    The matrices are as in `LabelTable`. Every label has at least one example or rejection. `taken_at` (seconds since
    1970), `latitude` and `longitude` (degrees) are float64 arrays of shape (photos,) with NaN where unknown.
    """

    identities: list[str]
    features: dict[str, FloatArray]
    labels: list[Label]
    present: csr_array
    listed: csr_array
    accepted: csr_array
    rejected: csr_array
    annotated_rows: dict[LabelKind, BoolArray]
    taken_at: np.ndarray
    latitude: np.ndarray
    longitude: np.ndarray
    directories: list[str | None]
    revision: int = 0
    vocabulary_revision: int = 0
