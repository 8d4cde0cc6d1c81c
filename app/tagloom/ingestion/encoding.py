"""Decoding and feature extraction for many images, and the backfill of features that the library lacks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

from tagloom.arrays import Features
from tagloom.cpus import get_cpu_count
from tagloom.errors import ImageError, TooLargeError
from tagloom.features import FeatureExtractor
from tagloom.features.classic import CLASSIC_BLOCKS
from tagloom.images import decode_image, make_thumbnail
from tagloom.images.files import get_file_stamp
from tagloom.library import EncodedImage, Library
from tagloom.progress import ProgressCallback, ignore_progress

type EncodingResult = tuple[Features, bytes] | ImageError | TooLargeError
"""An image's features (1 x size for each block) and JPEG thumbnail, or why it cannot be decoded."""

BACKFILL_STAGE = "Encoding the library"

_IMAGES_PER_WORKER = 32


def encode_image(extractor: FeatureExtractor, image: Path | bytes, orientation: int | None = None) -> EncodingResult:
    """Return the features and thumbnail of `image`, or the decoding error. `orientation` is as in `decode_image`."""
    try:
        pixels = decode_image(image, orientation=orientation)
    except (ImageError, TooLargeError) as error:
        return type(error)(str(error))  # A copy: the traceback of the original references the image's data.
    return extractor.extract(pixels), make_thumbnail(pixels)


class EncodingPool:
    """Encodes images on this machine's cores."""

    @property
    def batch_size(self) -> int:
        """Large enough that workers seldom wait for each other, and small enough that an interruption loses little."""
        return _IMAGES_PER_WORKER * self.get_worker_count()

    def get_worker_count(self) -> int:
        return get_cpu_count()

    def split_batches[T](self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """The first batch has one item: it loads the encoder, so that the time of the next predicts the rest."""
        if items:
            yield items[:1]
            yield from batched(items[1:], self.batch_size, strict=False)

    def encode(self, extractor: FeatureExtractor, images: Sequence[Path | bytes]) -> list[EncodingResult]:
        """Return the result for each of `images`, in order."""
        with ThreadPoolExecutor(self.get_worker_count()) as pool:
            return list(pool.map(partial(encode_image, extractor), images))


def encode_missing_features(
    library: Library,
    extractor: FeatureExtractor,
    *,
    pool: EncodingPool | None = None,
    progress: ProgressCallback = ignore_progress,
) -> int:
    """Store the features of `extractor` for the photos that lack them, and return the number of those photos.

    A photo is read from its file if that is unchanged, and otherwise from its thumbnail. Each batch is stored at once,
    so an interrupted call resumes.
    """
    pool = pool or EncodingPool()
    rows_by_blocks = library.find_missing_features(extractor.keys)
    done, total = 0, sum(map(len, rows_by_blocks.values()))
    for blocks, rows in rows_by_blocks.items():
        # Adding a classic block must not cost a pass through the encoder.
        block_extractor = FeatureExtractor(blocks) if CLASSIC_BLOCKS.keys() >= set(blocks) else extractor
        for batch in pool.split_batches(rows):
            progress(BACKFILL_STAGE, done, total)
            library.store_features(_encode_rows(library, block_extractor, pool, batch))
            done += len(batch)
    if total:
        progress(BACKFILL_STAGE, total, total)
    return total


def _encode_rows(
    library: Library, extractor: FeatureExtractor, pool: EncodingPool, rows: Sequence[int]
) -> list[EncodedImage]:
    originals = library.get_originals(rows)
    files = {item.path: item for item in originals if item.path and get_file_stamp(item.path) == item.stamp}
    encodings = {
        item.fingerprint: EncodedImage.from_features(item.fingerprint, result[0], extractor.keys)
        for (path, item), result in zip(files.items(), pool.encode(extractor, list(files)), strict=True)
        if isinstance(result, tuple) and get_file_stamp(path) == item.stamp
    }
    remaining = [item for item in originals if item.fingerprint not in encodings]
    return list(encodings.values()) + [
        EncodedImage.from_features(item.fingerprint, result[0], extractor.keys, from_thumbnail=True)
        for item, result in zip(remaining, pool.encode(extractor, [item.thumbnail for item in remaining]), strict=True)
        if isinstance(result, tuple)
    ]
