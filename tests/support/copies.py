"""Resized and recompressed copies of photos, for measuring how well duplicates are grouped."""

import io
import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, combinations
from pathlib import Path

from PIL import Image

from tagloom.atomic_io import compute_checksum
from tagloom.images import Fingerprint, decode_image, make_thumbnail
from tagloom.library import EncodedImage, ImageRecord
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository
from tagloom.search import Finder

_FILTERS = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS


@contextmanager
def create_thumbnail_library(images: Iterable[tuple[str, Image.Image]]) -> Iterator[ModelRepository]:
    """Yield a temporary repository with a thumbnail, and no features, for each `(id, image)`."""
    with tempfile.TemporaryDirectory() as path, ModelRepository.open(path, database_url="", create=True) as repository:
        for batch in batched(images, 1000, strict=False):
            records = [ImageRecord(id, Fingerprint(compute_checksum(id.encode()), "")) for id, _ in batch]
            thumbnails = (make_thumbnail(image) for _, image in batch)
            encodings = [EncodedImage(record.fingerprint, {}, next(thumbnails)) for record in records]
            repository.library.add_images(records, encodings)
        yield repository


def measure_duplicate_accuracy(photos: list[Path], copy_count: int, generator: random.Random) -> tuple[float, float]:
    """Return the precision and recall over pairs, with two copies each of `copy_count / 2` of the `photos`."""
    copied = generator.sample(range(len(photos)), min(copy_count // 2, len(photos)))

    def iter_images() -> Iterator[tuple[str, Image.Image]]:
        yield from ((f"{index}/original", decode_image(photo)) for index, photo in enumerate(photos))
        yield from ((f"{index}/{copy}", _make_copy(photos[index], generator)) for index in copied for copy in "ab")

    with create_thumbnail_library(iter_images()) as repository:
        groups = Finder(repository, load_starter_model()).duplicates()
    pairs = [pair for group in groups for pair in combinations(group.ids, 2)]
    correct_count = sum(first.split("/")[0] == second.split("/")[0] for first, second in pairs)
    return correct_count / max(len(pairs), 1), correct_count / (3 * len(copied))


def _make_copy(photo: Path, generator: random.Random) -> Image.Image:
    image, scale, file = decode_image(photo), generator.uniform(0.25, 1.5), io.BytesIO()
    resized = image.resize((round(image.width * scale), round(image.height * scale)), generator.choice(_FILTERS))
    resized.save(file, generator.choice(["JPEG", "JPEG", "WEBP"]), quality=generator.randint(20, 90))
    return decode_image(file.getvalue())
