"""Time filters, facets and edits of labels through HTTP on a generated library.

python -m benchmarks.library --images 100000 [--database-url postgresql://...]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from tagloom.atomic_io import compute_checksum
from tagloom.features import FeatureExtractor, get_block_size
from tagloom.images import Fingerprint
from tagloom.labels import parse_label
from tagloom.library import EncodedImage, ImageRecord, Library
from tagloom.metadata.capture import CaptureMetadata
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_collection
from tagloom_training.pipeline import train
from tests.support.server import run_tagloom

BLOCKS = ("color",)
_BATCH_SIZE = 5_000
_LABEL_COUNT = 1_000
_LABELS_PER_BRANCH = 20
_LABELS_PER_IMAGE = 5
_TAGGED_FRACTION = 0.7
_DATED_FRACTION = 0.9
_IMAGES_PER_DIRECTORY = 200
_START_OF_2015 = 1_420_070_400
_SECONDS_PER_YEAR = 31_557_600
_FEEDBACK_ID_COUNT = 10_000
_REPEAT_COUNT = 7

_QUERIES = {
    "first page": "/images",
    "most frequent tag": "/images?with_tag=tag 0",
    "rare tag": "/images?with_tag=tag 999",
    "parent of 20 tags, newest first": "/images?with_tag=branch 0&sort=taken&order=desc",
    "two tags, without a third": "/images?with_tag=tag 0&with_tag=tag 1&without_tag=tag 2",
    "without a tag": "/images?without_tag=tag 0&sort=added",
    "untagged": "/images?untagged=true",
    "directory": "/images?id_prefix=2016/",
    "text in the id": "/images?id_contains=img_0123",
    "one year, by date": "/images?taken_after=2018-01-01&taken_before=2019-01-01&sort=taken",
    "facets of the whole library": "/facets",
}


def generate_records(image_count: int, source: int) -> Iterator[list[ImageRecord]]:
    """Yield batches of images from ten years. Label frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    labels = [parse_label(f"branch {index // _LABELS_PER_BRANCH}|tag {index}") for index in range(_LABEL_COUNT)]
    weights = 1 / np.arange(1, _LABEL_COUNT + 1)
    for start in range(0, image_count, _BATCH_SIZE):
        numbers = range(start, min(start + _BATCH_SIZE, image_count))
        choices = rng.choice(_LABEL_COUNT, (len(numbers), _LABELS_PER_IMAGE), p=weights / weights.sum())
        records = []
        for number, indices in zip(numbers, choices.tolist(), strict=True):
            years = 10 * number / image_count
            id = f"{2015 + int(years)}/album {number // _IMAGES_PER_DIRECTORY}/IMG_{number:07}.jpg"
            path = Path("/home/user/Pictures", id)
            taken_at = _START_OF_2015 + years * _SECONDS_PER_YEAR if rng.random() < _DATED_FRACTION else None
            identity = compute_checksum(id.encode())
            record = ImageRecord(
                id,
                Fingerprint(identity, "upright"),
                tuple(labels[index] for index in set(indices)) if rng.random() < _TAGGED_FRACTION else (),
                capture=CaptureMetadata(taken_at, directory=str(path.parent)),
                source=source,
                path=path,
                stamp=identity[:50],
                source_stamp=identity[:16],
            )
            records.append(record)
        yield records


def fill_library(library: Library, image_count: int) -> None:
    rng, keys = np.random.default_rng(0), FeatureExtractor(BLOCKS).keys
    source = library.sources.save_source("/home/user/Pictures", {}, None)
    for records in generate_records(image_count, source):
        encodings = [
            EncodedImage(
                record.fingerprint,
                {key: rng.random(get_block_size(block), dtype=np.float32) for block, key in keys.items()},
                b"thumbnail",
            )
            for record in records
        ]
        library.sources.store_images(records, encodings)


def time_request(client: httpx.Client, method: str, url: str, body: object = None) -> tuple[float, Any]:
    """Return the milliseconds and the JSON response."""
    start = time.perf_counter()
    response = client.request(method, url, json=body).raise_for_status()
    return 1_000 * (time.perf_counter() - start), response.json()


def iter_timings(client: httpx.Client, ids: list[str]) -> Iterator[tuple[str, int, float]]:
    """Yield each request's name, the number of images that it covers, and its milliseconds."""
    for name, url in _QUERIES.items():
        results = [time_request(client, "GET", url) for _ in range(_REPEAT_COUNT)]
        yield name, results[0][1]["total"], statistics.median(milliseconds for milliseconds, _ in results)
    edits = {
        "feedback: accept one tag, reject one": ("/feedback", {"ids": ids, "accept": ["new"], "reject": ["tag 3"]}),
        "merge the two most frequent tags": ("/labels/rename", {"from": "tag 1", "to": "tag 0"}),
        "rename the most frequent tag": ("/labels/rename", {"from": "tag 0", "to": "renamed"}),
    }
    for name, (url, body) in edits.items():
        milliseconds, response = time_request(client, "POST", url, body)
        edit = response.get("edit", response)
        yield name, edit["image_count"], milliseconds
        yield "undo that", edit["image_count"], time_request(client, "POST", f"/history/{edit['id']}/undo")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--database-url", default="", help="An empty PostgreSQL database. The default is SQLite.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary) / "model"
        train(
            draw_collection(Path(temporary) / "drawn", 40),
            directory,
            features=BLOCKS,
            database_url=options.database_url,
        )
        with ModelRepository.open(directory, database_url=options.database_url) as repository:
            fill_library(repository.library, options.images)
            rows = np.random.default_rng(0).permutation(repository.library.get_rows())[:_FEEDBACK_ID_COUNT]
            ids = list(repository.library.get_ids(rows).values())
        with run_tagloom(directory, env={"TAGLOOM_DATABASE_URL": options.database_url}) as server:
            print("| request | images | ms |\n| --- | --- | --- |")
            for name, image_count, milliseconds in iter_timings(server.client, ids):
                print(f"| {name} | {image_count:,} | {milliseconds:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
