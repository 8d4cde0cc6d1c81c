"""The cost of `tagloom sync` over many local files: an idle pass, and a pass with one new photo.

    python -m benchmarks.sync DIRECTORY [--count 100000]

DIRECTORY keeps the generated photos and the model directory for later runs. An idle pass opens no photo, so the files
are copies of 999 tiny pictures, which shortens the set-up. A third have a sidecar.
The times are those of the whole process, start-up included.
"""

import argparse
import io
import resource
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tagloom.ingestion.sync_state import read_sync_state
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import train

_PHOTOS_PER_DIRECTORY = 200
_PICTURE_COUNT = 999
_IDLE_PASS_COUNT = 3
_COLOR_NAMES = ("red", "green", "blue")
_SIDECAR = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:subject><rdf:Bag><rdf:li>{}</rdf:li></rdf:Bag>'
    "</dc:subject></rdf:Description></rdf:RDF></x:xmpmeta>"
)


@cache
def make_picture(seed: int) -> tuple[bytes, str]:
    """Return a 16 x 16 JPEG of noise, and the name of its dominant colour."""
    generator = np.random.default_rng(seed)
    pixels, channel = generator.integers(0, 128, (16, 16, 3), dtype=np.uint8), generator.integers(3)
    pixels[..., channel] += 127
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue(), _COLOR_NAMES[channel]


def save_photo(path: Path, seed: int, *, with_sidecar: bool) -> None:
    content, color_name = make_picture(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    if with_sidecar:
        path.with_name(f"{path.name}.xmp").write_text(_SIDECAR.format(color_name))
    path.write_bytes(content)


def measure_pass(name: str, model_directory: Path) -> None:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "tagloom", "sync", "--model", str(model_directory)]
    subprocess.run(command, check=True, capture_output=True)
    after, seconds = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    with ModelRepository.open(model_directory) as repository:
        state = read_sync_state(repository)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{name}: {cpu_seconds:.1f} CPU s, {seconds:.1f} s, {state.sources[0].image_count:,} images, "
        f"{state.encoded_count} encoded, published: {state.version or 'nothing'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    photo_directory, model_directory = arguments.directory / "photos", arguments.directory / "model"
    for index in range(arguments.count):
        if not (path := photo_directory / f"{index // _PHOTOS_PER_DIRECTORY:04}" / f"IMG_{index:06}.jpg").exists():
            save_photo(path, index % _PICTURE_COUNT, with_sidecar=index % 3 == 0)
    train(photo_directory, model_directory, features="moments", database_url="")

    for _ in range(_IDLE_PASS_COUNT):
        measure_pass("idle pass", model_directory)
    save_photo(photo_directory / f"new-{(seed := time.time_ns())}.jpg", seed, with_sidecar=False)
    measure_pass("one new photo", model_directory)


if __name__ == "__main__":
    main()
