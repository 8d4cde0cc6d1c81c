"""Measures the accuracy and speed of grouping copies.

    python -m benchmarks.duplicates DIRECTORY... [--copies 1000] [--sizes 10000 100000]

Precision and recall are over pairs of images. Every photo in the directories counts as a different picture, however
similar to another it is. Each copy is scaled to between 0.25 and 1.5 times its photo, and saved as JPEG or WebP at a
quality of 20 to 90. The timings use random crops of the same photos.
"""

import argparse
import random
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from tagloom.images import decode_image, find_images
from tagloom.model import load_starter_model
from tagloom.search import Finder
from tests.support.copies import create_thumbnail_library, measure_duplicate_accuracy


def iter_crops(photos: list[Path], count: int, generator: random.Random) -> Iterator[tuple[str, Image.Image]]:
    """Yield `count` small random crops of `photos`, each with an id."""
    for photo_index, photo in enumerate(photos):
        image = decode_image(photo)
        for number in range(photo_index, count, len(photos)):
            fraction = generator.uniform(0.3, 0.7)
            left, top = (generator.uniform(0, side * (1 - fraction)) for side in image.size)
            box = left, top, left + image.width * fraction, top + image.height * fraction
            yield str(number), image.resize((96, 64), Image.Resampling.BILINEAR, box)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    photos, generator = list(find_images(*options.directories)), random.Random(options.seed)

    precision, recall = measure_duplicate_accuracy(photos, options.copies, generator)
    print("| photos | copies | precision | recall |\n| --- | --- | --- | --- |")
    print(f"| {len(photos):,} | {options.copies:,} | {precision:.3f} | {recall:.3f} |\n")
    if options.sizes:
        print("| images | first time, s | after a restart, s |\n| --- | --- | --- |")
    for size in options.sizes:
        model, seconds = load_starter_model(), []
        with create_thumbnail_library(iter_crops(photos, size, generator)) as repository:
            for _ in range(2):
                started_at = time.perf_counter()
                Finder(repository, model).duplicates()
                seconds.append(time.perf_counter() - started_at)
        print(f"| {size:,} | {seconds[0]:.1f} | {seconds[1]:.2f} |")


if __name__ == "__main__":
    main()
