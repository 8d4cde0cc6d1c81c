"""Drawn photos and synthetic records, as uploads and as training sources."""

import io
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tagloom.arrays import Features
from tagloom.cli import main
from tagloom.features import FeatureExtractor
from tagloom.images import Fingerprint, compute_fingerprint, decode_image, make_thumbnail
from tagloom.labels import Label
from tagloom.library import EncodedImage, ImageRecord, Library, LibraryEntry
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_picture
from tagloom_training.pipeline import TrainingResult, train

EXTRACTOR = FeatureExtractor(["color", "edge"])
KEYS = EXTRACTOR.keys
SYNTHETIC_KEYS = {"synthetic": "synthetic-1"}

_SEED_OFFSET = 1_000_000  # Beyond the seeds of any drawn collection.


@cache
def make_photo(seed: int) -> bytes:
    """Return a JPEG that is in no drawn collection."""
    stream = io.BytesIO()
    draw_picture(_SEED_OFFSET + seed)[0].save(stream, "JPEG")
    return stream.getvalue()


@cache
def encode_sample(seed: int) -> tuple[Features, bytes]:
    """Return the features and the thumbnail of `make_photo(seed)`."""
    pixels = decode_image(make_photo(seed))
    return EXTRACTOR.extract(pixels), make_thumbnail(pixels)


def make_tags(names: Iterable[str]) -> tuple[Label, ...]:
    return tuple(Label.from_levels("tag", name.split("|")) for name in names)


def upload_image(library: Library, id: str, seed: int, *tags: str, concepts: Iterable[str] = ()) -> LibraryEntry:
    labels = make_tags(tags) + tuple(Label("concept", name) for name in concepts)
    features, thumbnail = encode_sample(seed)
    fingerprint = compute_fingerprint(make_photo(seed))
    encoding = EncodedImage.from_features(fingerprint, features, KEYS, thumbnail)
    library.add_images([ImageRecord(id, fingerprint, labels)], [encoding])
    return library.get_entry(id)


def make_record(id: str, *tags: str, identity: str | None = None, **fields: Any) -> ImageRecord:
    """Return a record without pixels. Its identity defaults to its id."""
    return ImageRecord(id, Fingerprint(identity or id, "upright"), make_tags(tags), **fields)


def store_records(library: Library, *records: ImageRecord) -> None:
    """Store synthetic records, either all uploads or all from sources, with vectors for `SYNTHETIC_KEYS`."""
    vectors = {SYNTHETIC_KEYS["synthetic"]: np.ones(2, dtype=np.float32)}
    encodings = [EncodedImage(record.fingerprint, vectors, b"thumbnail") for record in records]
    (library.sources.store_images if records[0].source else library.add_images)(records, encodings)


def save_photo(path: Path, seed: int) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(make_photo(seed))
    path.with_suffix(".txt").write_text(", ".join(draw_picture(_SEED_OFFSET + seed)[1]))


def train_into(repository: ModelRepository, source: Path | None = None, **options: Any) -> TrainingResult:
    """Train with `force`. A first training defaults to the classic blocks and to tags from text files."""
    defaults: dict[str, Any] = {"force": True}
    if not repository.get_current_version():
        defaults["features"] = "color,edge"
        if source and source.is_dir():
            defaults["tags_from"] = "text"
    return train(source, repository.path, database_url=repository.database_url or "", **defaults | options)


def get_ids(library: Library) -> set[str]:
    return set(library.get_ids(library.get_rows()).values())


def get_tags(library: Library) -> dict[str, list[str]]:
    return {entry.id: entry.tags for entry in library.get_entries(library.get_rows()).values()}


def run_command(*arguments: object) -> str | int | None:
    """Run the command line in this process, and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code
