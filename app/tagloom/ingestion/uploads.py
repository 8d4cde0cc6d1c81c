"""Adding uploaded images to the library."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.files.keywords import read_upload_keywords
from tagloom.errors import NotFoundError, TagloomError, UsageError
from tagloom.images import compute_content_hash, make_thumbnail
from tagloom.labels import Label, validate_label
from tagloom.library import EncodedImage, ImageRecord, Library, LibraryEntry, validate_id
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.embedded import EmbeddedMetadata, read_embedded_metadata

_HASH_DIGITS_IN_ID = 16


@dataclass(frozen=True, slots=True)
class PreparedUpload:
    """An upload that is ready to store."""

    record: ImageRecord
    encoding: EncodedImage | None
    """None if the library has the photo's features and thumbnail."""

    @property
    def id(self) -> str:
        return self.record.id


def prepare_upload(
    tagger: Tagger,
    image: bytes | BinaryIO,
    *,
    id: str | None = None,
    labels: Iterable[Label] = (),
    read_keywords: bool = True,
    taken_at: float | None = None,
) -> PreparedUpload:
    """Identify an image and encode it, unless the library has its features. Thread-safe; nothing is stored.

    Args:
        tagger: Gives the library and the feature extractor.
        image: The file's bytes, or a seekable stream.
        id: By default, the beginning of the file's SHA-256.
        labels: The labels that the user gave.
        read_keywords: Also add the file's embedded keywords as tags, except those that tagloom wrote.
        taken_at: Seconds since 1970 by the camera's clock. It replaces the file's own capture time.

    Raises:
        ImageError, TooLargeError: The image cannot be decoded.
        UsageError: `id` or one of `labels` is invalid.
    """
    library, keys = tagger.repository.library, tagger.extractor.keys
    id, all_labels = (
        validate_id(id or compute_content_hash(image)[:_HASH_DIGITS_IN_ID]),
        list(map(validate_label, labels)),
    )
    library.check_labels(all_labels)
    fingerprint, encoding = library.identify(image), None
    if not library.get_stored_fingerprints([fingerprint], keys):
        pixels = tagger.decode_image(image)
        encoding = EncodedImage.from_features(
            fingerprint, tagger.extract_features(pixels), keys, make_thumbnail(pixels)
        )

    if read_keywords:
        for label in read_upload_keywords(image, fingerprint.identity, library.provenance).to_labels():
            with suppress(UsageError):  # A keyword that is too long for a label must not cost the image.
                all_labels.append(validate_label(label))
    try:
        metadata = read_embedded_metadata(image)
    except TagloomError:
        metadata = EmbeddedMetadata()
    width, height = metadata.size or (None, None)
    byte_count = len(image) if isinstance(image, bytes) else image.seek(0, os.SEEK_END)
    capture = CaptureMetadata(taken_at).fill_missing(metadata.capture)
    record = ImageRecord(
        id, fingerprint, tuple(all_labels), capture=capture, width=width, height=height, byte_count=byte_count
    )
    return PreparedUpload(record, encoding)


def store_uploads(library: Library, uploads: Sequence[PreparedUpload]) -> None:
    """Store `uploads` in one transaction. Each replaces the image with its id, and revives a deleted photo.

    Raises `NotFoundError` if a photo was deleted since its upload was prepared with the library's features.
    """
    library.add_images(
        [upload.record for upload in uploads], [upload.encoding for upload in uploads if upload.encoding]
    )


def ingest_upload(
    tagger: Tagger,
    image: bytes | BinaryIO,
    *,
    id: str | None = None,
    labels: Iterable[Label] = (),
    read_keywords: bool = True,
    taken_at: float | None = None,
) -> LibraryEntry:
    """Prepare and store one upload, and return its entry. The parameters are those of `prepare_upload`."""
    library = tagger.repository.library
    prepare = partial(prepare_upload, id=id, labels=tuple(labels), read_keywords=read_keywords, taken_at=taken_at)
    upload = prepare(tagger, image)
    try:
        store_uploads(library, [upload])
    except NotFoundError:
        store_uploads(library, [prepare(tagger, image)])
    return library.get_entry(upload.id)
