"""Times every search through HTTP on generated libraries, and checks the neighbours against an exact NumPy scan.

    python -m benchmarks.search [--sizes 100000 1000000] [--directory DIR]

A million images need about 18 GB of disk, and the exact scan 3 GB of memory. Each request is timed after a write to
the library, so that no filter is cached.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.search_library import BLOCK_SIZE, PhotoGenerator, format_image_id, grow_library
from tagloom.arrays import get_top_columns
from tests.support.server import RunningServer, run_tagloom

type Measurements = dict[str, float]
type Requests = dict[str, tuple[str, dict[str, Any]]]
"""Name -> path and query parameters."""

_RECALL_QUERY_COUNT = 200
_NEIGHBOR_COUNT = 10
_REPEAT_COUNT = 9
_PAGE_SIZE = 50
_BULK_ID_COUNT = 10_000
_MAX_STREAMED_IMAGES = 100_000


def get_json(client: httpx.Client, path: str, **parameters: Any) -> Any:
    """Return the response to a GET, retrying while an index is being built."""
    while (response := client.get(path, params=parameters)).status_code == httpx.codes.SERVICE_UNAVAILABLE:
        pass
    return response.raise_for_status().json()


def time_call(function: Callable[[], object]) -> float:
    """Return the duration of `function` in seconds."""
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def list_requests(size: int, tags: list[str]) -> dict[str, Requests]:
    """Return the requests to time, grouped by what they read: the library, the vector index or the score table."""
    image_id, frequent, rare = format_image_id(7), tags[0], tags[-1]
    one_year, directory = {"taken_after": "2010", "taken_before": "2011"}, f"album {size // BLOCK_SIZE // 2}/"
    return {
        "filters": {
            "images": ("/images", {}),
            "images with a tag, by date": ("/images", {"with_tag": frequent, "sort": "taken"}),
            "images added since a date": ("/images", {"added_after": "2020"}),
            "images, scored for their predictions": ("/images", {"untagged": True, "predictions": True}),
            "facets": ("/facets", {}),
            "facets, with a tag": ("/facets", {"with_tag": frequent}),
            "facets, untagged": ("/facets", {"untagged": True}),
        },
        "search": {
            "by image": ("/similar", {"id": image_id}),
            "by image, with a rare tag": ("/similar", {"id": image_id, "with_tag": rare}),
            "by image, in one directory": ("/similar", {"id": image_id, "id_prefix": directory}),
            "by image, untagged": ("/similar", {"id": image_id, "untagged": True}),
            "by image, without a tag": ("/similar", {"id": image_id, "without_tag": frequent}),
            "by text": ("/similar", {"text": "a quiet afternoon"}),
            "by text, in one year": ("/similar", {"text": "a quiet afternoon", **one_year}),
        },
        "scores": {
            "by tag": ("/similar", {"tag": frequent}),
            "by tag, only predictions": ("/similar", {"tag": frequent, "without_tag": frequent}),
            "by text that names a label": ("/similar", {"text": frequent}),
            "by text, with an exclusion": ("/similar", {"text": f'a quiet afternoon -"{frequent}"'}),
            "images with a predicted tag": ("/images", {"with_tag": frequent, "predicted": True}),
            "images, with their predictions": ("/images", {"untagged": True, "predictions": True}),
            "audit": ("/audit", {}),
            "audit, with a tag": ("/audit", {"with_tag": frequent}),
            "review": ("/review", {}),
            "review, in one year": ("/review", one_year),
        },
    }


def measure_requests(
    client: httpx.Client, requests: Requests, get_time: Callable[[], float] = time.perf_counter
) -> Measurements:
    """Return the median duration, by the clock `get_time`, of each of `requests` for one page."""

    def time_request(path: str, parameters: dict[str, Any]) -> float:
        client.post("/feedback", json={"id": format_image_id(7), "accept": ["benchmark"]}).raise_for_status()
        page_size = {} if path == "/facets" else {"limit" if path == "/images" else "top_k": _PAGE_SIZE}
        started_at = get_time()
        page = get_json(client, path, **page_size, **parameters)
        seconds = get_time() - started_at
        if page_size and len(page["results"]) < min(_PAGE_SIZE, max(page["total"], 1)):
            raise RuntimeError(f"{path} with {parameters} returned {len(page['results'])} of {page['total']} results")
        return seconds

    return {
        f"{name}, ms": 1000 * statistics.median(time_request(*request) for _ in range(_REPEAT_COUNT))
        for name, request in requests.items()
    }


def measure_edits(client: httpx.Client, size: int, tags: list[str]) -> Measurements:
    """Return the duration of two bulk edits, and of the first search after each."""
    ids = [format_image_id(number) for number in range(0, size, size // _BULK_ID_COUNT)]
    edits = {
        f"feedback on {len(ids):,} ids": ("/feedback", {"ids": ids, "accept": [tags[2]]}),
        "merge of the two most frequent tags": ("/labels/rename", {"from": tags[1], "to": tags[0]}),
    }
    measurements = {}
    for name, (path, body) in edits.items():
        started_at = time.perf_counter()
        client.post(path, json=body).raise_for_status()
        measurements[f"{name}, s"] = time.perf_counter() - started_at
        measurements[f"first search after the {name}, s"] = time_call(
            partial(get_json, client, "/similar", tag=tags[0])
        )
        client.post(f"/history/{get_json(client, '/history')['results'][0]['id']}/undo").raise_for_status()
        get_json(client, "/similar", tag=tags[0])
    return measurements


def measure_stream(server: RunningServer) -> Measurements:
    """Return the throughput of `/annotations`, and the service's private memory early and late in the stream."""
    process, megabytes, count = psutil.Process(server.process.pid), [], 0
    started_at = time.perf_counter()
    with server.client.stream("GET", "/annotations") as response:
        for chunk in response.raise_for_status().iter_bytes():
            count += chunk.count(b"\n")
            memory = process.memory_info()
            megabytes.append((memory.rss - getattr(memory, "shared", 0)) / 1e6)
            if count >= _MAX_STREAMED_IMAGES:
                break
    return {
        "`/annotations`, images a second": count / (time.perf_counter() - started_at),
        "private memory in its first tenth, MB": max(megabytes[: len(megabytes) // 10 + 1]),
        "private memory in its last tenth, MB": max(megabytes[-len(megabytes) // 10 :]),
    }


def measure_recall(client: httpx.Client, size: int) -> Measurements:
    """Return the fraction of the exact nearest neighbours that the service finds."""
    photos, numbers = PhotoGenerator(), list(range(7, size, size // _RECALL_QUERY_COUNT))
    vectors = np.vstack([photos.generate_block(index)[0] for index in range(size // BLOCK_SIZE)])

    def iter_hit_counts() -> Iterable[int]:
        for number, scores in zip(numbers, vectors[numbers] @ vectors.T, strict=True):
            nearest = get_top_columns(scores[None], _NEIGHBOR_COUNT + 1)[0].tolist()
            page = get_json(client, "/similar", id=format_image_id(number), top_k=_NEIGHBOR_COUNT)
            yield len({result["id"] for result in page["results"]} & set(map(format_image_id, nearest)))

    return {f"recall@{_NEIGHBOR_COUNT}": statistics.mean(iter_hit_counts()) / _NEIGHBOR_COUNT}


def measure_library(model_directory: Path, size: int, *, only_requests: bool) -> Measurements:
    """Serve `model_directory`, whose library has `size` images, and return all measurements."""
    tags = [label.name for label in PhotoGenerator().tags]
    with run_tagloom(model_directory) as server:
        client = server.client
        requests = list_requests(size, tags)
        measurements = measure_requests(client, requests["filters"])
        for stage, name, query in (
            ("search", "vector index", {"id": format_image_id(0)}),
            ("scores", "score table", {"tag": tags[0]}),
        ):
            measurements[f"build or load the {name}, s"] = time_call(partial(get_json, client, "/similar", **query))
            measurements |= measure_requests(client, requests[stage])
        if only_requests:
            return measurements
        return measurements | measure_stream(server) | measure_recall(client, size) | measure_edits(client, size, tags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="Multiples of 10,000.")
    parser.add_argument("--directory", help="Keep the library and its indexes here, and reuse them.")
    parser.add_argument("--only-requests", action="store_true", help="Skip the stream, recall and bulk edits.")
    options = parser.parse_args()
    sizes, columns = sorted(options.sizes), []
    with nullcontext(options.directory) if options.directory else tempfile.TemporaryDirectory() as directory:
        for size in sizes:
            print(f"Generating {size:,} images", file=sys.stderr)
            grow_library(Path(directory), size)
            print("Measuring", file=sys.stderr)
            columns.append(measure_library(Path(directory), size, only_requests=options.only_requests))
    print("| images | " + " | ".join(f"{size:,}" for size in sizes) + " |")
    print("| --- " * (len(sizes) + 1) + "|")
    for name in columns[0]:
        cells = (f"{column[name]:.3g}" if column[name] < 100 else f"{column[name]:,.0f}" for column in columns)
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
