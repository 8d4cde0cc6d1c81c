"""The keywords of a photo across its image files and sidecars, divided into the user's and tagloom's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Self

from tagloom.connectors.files.attribution import (
    MetadataFile,
    attribute_keywords,
    find_written_keywords,
    read_sidecar,
    subtract_keywords,
)
from tagloom.connectors.files.copied_properties import find_edits
from tagloom.connectors.files.format_1 import compute_sample_checksum
from tagloom.connectors.files.marker import ProvenanceMarker
from tagloom.connectors.files.provenance import FileRecord, PhotoRecord, ProvenanceIndex, RecordStore
from tagloom.connectors.files.reconciler import RecordReconciler
from tagloom.errors import MetadataError, TagloomError
from tagloom.images import FileSource, Photo
from tagloom.images.photo import fold_name
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.embedded import EmbeddedMetadata, read_embedded_metadata
from tagloom.metadata.fields import Keyword, KeywordSet
from tagloom.metadata.xmp import CAPTURE_TAGS, TAGS_LIST

COMPANION_ROOT = "tagloom"
"""A photo server gets each label with a companion tag under this root, and copies both into its sidecar."""


@dataclass(frozen=True, slots=True)
class PhotoKeywords:
    """The metadata of one photo, with each keyword attributed.

    Attributes:
        photo: The photo.
        images: The metadata embedded in its readable image files.
        sidecars: Its readable sidecars.
        capture: The capture metadata. A correction in a sidecar takes precedence over the image.
        size: The upright width and height.
        sidecar_errors: Why a sidecar is missing from `sidecars`.
        image_errors: Why the metadata of an image file is incomplete.
        warnings: Doubts about keywords that are usable all the same.
        identity: The photo's identity; None if nothing required computing it.
        record: The library's record, brought up to date with the files.
    """

    photo: Photo
    images: tuple[MetadataFile, ...]
    sidecars: tuple[MetadataFile, ...]
    capture: CaptureMetadata
    size: tuple[int, int] | None
    sidecar_errors: tuple[str, ...]
    image_errors: tuple[str, ...]
    warnings: tuple[str, ...]
    identity: str | None = None
    record: PhotoRecord = field(default_factory=lambda: PhotoRecord(""))

    @classmethod
    def read(cls, photo: Photo, index: ProvenanceIndex, *, encoding: str | None = None) -> Self:
        """Read the files of `photo`, and stage in `index` what has changed since its record was saved.

        Args:
            photo: The photo.
            index: The library's records.
            encoding: The encoding of IPTC text that is not UTF-8.
        """
        embedded: dict[Path, EmbeddedMetadata] = {}
        for path in photo.files:
            with suppress(TagloomError):  # The code that decodes the file reports it.
                embedded[path] = read_embedded_metadata(path, encoding=encoding)
        sidecars, sidecar_errors = [], []
        for path in photo.find_sidecars(".xmp"):
            try:
                sidecars.append(read_sidecar(path, get_file_suffix(photo, path)))
            except MetadataError as error:
                sidecar_errors.append(str(error))
        captures = [*map(_read_corrections, sidecars), *(item.capture for item in embedded.values())]
        captures += [sidecar.xmp.get_capture_metadata() for sidecar in sidecars if sidecar.marker]
        keywords = cls(
            photo,
            tuple(_make_image_file(path, get_file_suffix(photo, path), item) for path, item in embedded.items()),
            tuple(sidecars),
            reduce(CaptureMetadata.fill_missing, captures, CaptureMetadata()),
            next((item.size for item in embedded.values()), None),
            tuple(sidecar_errors),
            tuple(f"its embedded metadata: {item.xmp_error}" for item in embedded.values() if item.xmp_error),
            tuple(item.warning for item in embedded.values() if item.warning),
        )
        has_history = any(file.marker for file in keywords.files) or any(
            sidecar.get_field_keywords(TAGS_LIST) for sidecar in sidecars
        )
        if not (has_history or (index and keywords.files)):
            return keywords
        try:
            identity = index.identify(photo.path)
        except TagloomError:
            files = [attribute_keywords(file, file.marker, FileRecord()) for file in keywords.files]
        else:
            reconciler = RecordReconciler(photo, keywords.files, index, identity)
            files, record = reconciler.reconcile(is_complete=not sidecar_errors)
            keywords = replace(keywords, identity=identity, record=record)
        return replace(keywords, images=tuple(files[: len(embedded)]), sidecars=tuple(files[len(embedded) :]))

    @property
    def files(self) -> tuple[MetadataFile, ...]:
        """The image files, then the sidecars."""
        return self.images + self.sidecars

    @property
    def embedded(self) -> KeywordSet:
        """All keywords in the image files, tagloom's included."""
        return KeywordSet(*(image.keywords for image in self.images))

    @property
    def claimed(self) -> KeywordSet:
        """The keywords that the user has put into any file, even if they then deleted or overrode them in another."""
        return KeywordSet(*(file.other_keywords | file.other_deleted | file.deleted_copies for file in self.files))

    @property
    def uncertain(self) -> KeywordSet:
        """The keywords that are probably tagloom's, and that it must neither learn nor remove from the files."""
        return self.record.uncertain | _find_companions(file.other_keywords for file in self.files)

    @property
    def problems(self) -> tuple[str, ...]:
        """Why `get_user_keywords` may be incomplete. The image does not matter if a sidecar has its own keywords."""
        is_overridden = any(sidecar.has_own_keywords for sidecar in self.sidecars)
        return self.sidecar_errors + (() if is_overridden else self.image_errors)

    def get_user_keywords(self) -> KeywordSet:
        """Return the keywords that training learns from. None that tagloom wrote or may have written is among them."""
        return self.merge_keywords(self.sidecars, exclude_uncertain=True)

    def get_removed_keywords(self) -> KeywordSet:
        """Return the written labels that the user removed and has not added again."""
        return self.record.removed - self.get_user_keywords() if self.record.removed else self.record.removed

    def merge_keywords(self, edited_sidecars: Sequence[MetadataFile], *, exclude_uncertain: bool = False) -> KeywordSet:
        """Return the original keywords with the user's edits to the copies of them in `edited_sidecars`.

        The original keywords are those of the sidecars that have their own or, if there are none, of the image.
        """

        uncertain = self.uncertain if exclude_uncertain else KeywordSet()

        def get_keywords(file: MetadataFile) -> KeywordSet:
            return subtract_keywords(file.other_keywords, find_written_keywords(file, uncertain))

        originals = [sidecar for sidecar in self.sidecars if sidecar.has_own_keywords]
        keywords = KeywordSet(*map(get_keywords, originals))
        if not keywords and not any(sidecar.other_deleted for sidecar in originals):
            keywords = KeywordSet(*map(get_keywords, self.images))
        additions: list[Keyword] = []
        for sidecar in edited_sidecars:
            if sidecar.carried is not None:
                keywords -= sidecar.deleted_copies
                additions += subtract_keywords(get_keywords(sidecar), sidecar.carried)
        return KeywordSet(keywords, additions) if additions else keywords


def get_file_suffix(photo: Photo, path: Path) -> str:
    """Return the part of the name of `path` that a rename of `photo` keeps, in lower case."""
    name, stem = fold_name(path.name), fold_name(photo.path.stem)
    if photo.raw is None or name.startswith(stem):
        return name[len(stem) :]
    return "raw" + name[len(fold_name(photo.raw.stem)) :]


def read_upload_keywords(
    source: FileSource, identity: str, store: RecordStore, encoding: str | None = None
) -> KeywordSet:
    """Return the keywords embedded in an upload, without the labels that tagloom wrote to any copy of the photo."""
    try:
        file = _make_image_file(Path(), "", read_embedded_metadata(source, encoding=encoding))
    except TagloomError:
        return KeywordSet()
    if not file.keywords:
        return file.keywords
    marker = file.marker or ProvenanceMarker()
    prefixes = (f"{checksum}:" for checksum in (identity, compute_sample_checksum(source)))
    index = ProvenanceIndex(dict(item for prefix in prefixes for item in store.read_records(prefix=prefix).items()))
    labels = KeywordSet(
        marker.added, _find_companions([file.keywords]), *(record.labels for record in index.get_all_records())
    )
    return subtract_keywords(file.keywords, find_written_keywords(file, labels, marker.preexisting))


def iter_written_labels(store: RecordStore) -> Iterator[tuple[str, KeywordSet]]:
    """Yield the path of each photo whose files have, or once had, labels of tagloom's, with those labels."""
    records = ProvenanceIndex(store.read_records()).get_all_records()
    return ((record.path, labels) for record in records if (labels := record.labels | record.withdrawn))


def _find_companions(groups: Iterable[KeywordSet]) -> KeywordSet:
    """Return the companion tags in `groups`, and the labels that they accompany."""
    companions = [keyword for group in groups for keyword in group if len(keyword) > 1 and keyword[0] == COMPANION_ROOT]
    return KeywordSet(companions, (keyword[1:] for keyword in companions))


def _read_corrections(sidecar: MetadataFile) -> CaptureMetadata:
    """Return the capture metadata of `sidecar`, unless it is only tagloom's copy of the image's."""
    copied = (sidecar.marker and sidecar.marker.copied) or {}
    is_copy = CAPTURE_TAGS & copied.keys() and not CAPTURE_TAGS & find_edits(sidecar).keys()
    return CaptureMetadata() if is_copy else sidecar.xmp.get_capture_metadata()


def _make_image_file(path: Path, suffix: str, embedded: EmbeddedMetadata) -> MetadataFile:
    return MetadataFile(path, suffix, embedded.xmp, embedded.keywords, marker=ProvenanceMarker.read(embedded.xmp))
