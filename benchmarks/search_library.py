"""A generated library whose embeddings are distributed like the encoder's on real photos."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tagloom.arrays import FloatArray, IntArray, normalize_rows
from tagloom.atomic_io import compute_checksum
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.features import get_extractor_key
from tagloom.images import Fingerprint, make_thumbnail
from tagloom.labels import Label
from tagloom.library import EncodedImage, ImageRecord, Library
from tagloom.metadata.capture import CaptureMetadata
from tagloom.repository import ModelRepository
from tagloom.starter import load_starter_vocabulary
from tagloom_training.pipeline import train

BLOCK_SIZE = 1_000
"""Images are generated, and numbered, in blocks of this size."""

_BLOCKS = (DEFAULT_ENCODER.name, DEFAULT_ENCODER.token_block)
_SUBJECT_COUNT = 260
_SCENE_COUNT = 2_000
_MEAN_EVENT_SIZE = 6
_TAGGED_FRACTION = 0.5
_TRAINING_IMAGE_COUNT = 2 * BLOCK_SIZE
_START_OF_2010 = 1_262_304_000
_SECONDS_PER_BLOCK = 50 * 86_400
_SECONDS_PER_EVENT = 6 * 3_600


class PhotoGenerator:
    """An embedding is the sum of a direction common to all photos, three subjects, a scene, an event, and noise.

    Subjects and scenes follow Zipf's law. The common direction's length and the spectrum are those of Corel5k.
    """

    def __init__(self) -> None:
        generator, size = np.random.default_rng(0), DEFAULT_ENCODER.embedding_size
        variances = np.exp(-np.arange(size) / 400) / (np.arange(size) + 3)
        self._deviations = np.sqrt(variances / variances.sum()).astype(np.float32)
        self._common = normalize_rows(generator.standard_normal(size, dtype=np.float32))
        self._scene_subjects = generator.choice(_SUBJECT_COUNT, (_SCENE_COUNT, 3), p=_compute_zipf(_SUBJECT_COUNT))
        subjects = self._sample_offsets(generator, _SUBJECT_COUNT)[self._scene_subjects].sum(axis=1)
        self._scenes = (0.35 / 3) ** 0.5 * subjects + 0.25**0.5 * self._sample_offsets(generator, _SCENE_COUNT)
        names = [label.leaf for label in load_starter_vocabulary().labels if label.kind == "tag"]
        self.tags = [Label("tag", name) for name in dict.fromkeys(names)][:_SUBJECT_COUNT]
        """In descending order of expected frequency."""

    def generate_block(self, block_index: int) -> tuple[FloatArray, list[ImageRecord], IntArray]:
        """Return the embeddings, of shape (BLOCK_SIZE, embedding size), the records and the scenes of one block."""
        generator = np.random.default_rng([1, block_index])
        events: IntArray = np.cumsum(generator.random(BLOCK_SIZE) < 1 / _MEAN_EVENT_SIZE)
        event_count = int(events[-1]) + 1
        scenes = generator.choice(_SCENE_COUNT, event_count, p=_compute_zipf(_SCENE_COUNT))[events]
        offsets = 0.15**0.5 * self._sample_offsets(generator, event_count)[events]
        offsets += 0.25**0.5 * self._sample_offsets(generator, BLOCK_SIZE)
        is_tagged = generator.random(BLOCK_SIZE) < _TAGGED_FRACTION
        records = []
        for index, subjects in enumerate(self._scene_subjects[scenes].tolist()):
            id = format_image_id(block_index * BLOCK_SIZE + index)
            labels = tuple(self.tags[subject] for subject in set(subjects)) if is_tagged[index] else ()
            taken_at = _START_OF_2010 + block_index * _SECONDS_PER_BLOCK + int(events[index]) * _SECONDS_PER_EVENT
            fingerprint = Fingerprint(compute_checksum(id.encode()), "")
            records.append(ImageRecord(id, fingerprint, labels, capture=CaptureMetadata(taken_at + index)))
        return normalize_rows(0.76 * self._common + 0.65 * (self._scenes[scenes] + offsets)), records, scenes

    def store_blocks(self, library: Library, block_indexes: range) -> None:
        """Add blocks to `library`. All their images share one tiny thumbnail."""
        thumbnail = make_thumbnail(Image.new("RGB", (8, 8)))
        embedding_key, token_key = map(get_extractor_key, _BLOCKS)
        assert embedding_key
        assert token_key
        get_tokens = cache(self._generate_tokens)
        for vectors, records, scenes in map(self.generate_block, block_indexes):
            encodings = [
                EncodedImage(record.fingerprint, {embedding_key: vector, token_key: get_tokens(scene)}, thumbnail)
                for record, vector, scene in zip(records, vectors, scenes.tolist(), strict=True)
            ]
            library.add_images(records, encodings)

    def _generate_tokens(self, scene: int) -> Any:
        """Return the packed tokens that all images of `scene` share. Their cost in a search is that of real ones."""
        assert DEFAULT_ENCODER.tokens
        token_format, generator = DEFAULT_ENCODER.tokens.token_format, np.random.default_rng([2, scene])
        vectors = self._scenes[scene] + self._sample_offsets(generator, token_format.token_count)
        patch_tokens = np.arange(token_format.grid_side**2) % token_format.token_count
        return token_format.pack_tokens(vectors @ token_format.projection, patch_tokens)

    def _sample_offsets(self, generator: np.random.Generator, count: int) -> FloatArray:
        offsets: FloatArray = generator.standard_normal((count, len(self._deviations)), dtype=np.float32)
        return offsets * self._deviations


def format_image_id(number: int) -> str:
    """Return the id of the generated image `number`. Each block is one directory."""
    return f"album {number // BLOCK_SIZE}/IMG_{number:07}.jpg"


def grow_library(model_directory: Path, image_count: int) -> None:
    """Add generated images until the library has `image_count`. A new directory is trained on its first 2,000."""
    photos = PhotoGenerator()
    with ModelRepository.open(model_directory, database_url="", create=True) as repository:
        library = repository.library
        if repository.get_current_version() is None:
            photos.store_blocks(library, range(_TRAINING_IMAGE_COUNT // BLOCK_SIZE))
            train(None, model_directory, features=_BLOCKS, database_url="")
        photos.store_blocks(library, range(library.count_images() // BLOCK_SIZE, image_count // BLOCK_SIZE))


def _compute_zipf(count: int) -> FloatArray:
    weights = 1 / (np.arange(count) + 10)
    probabilities: FloatArray = weights / weights.sum()
    return probabilities
