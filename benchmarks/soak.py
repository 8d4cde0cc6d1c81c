"""Shows that memory stays flat over many requests of every kind, including invalid ones.

It fails if the last fifth of the run holds over 5% more than the second fifth. The first is the warm-up.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil

from benchmarks.load import add_model_options, measure_resident_megabytes, serve_drawn_collection
from tagloom_training.demo import draw_picture
from tests.support.sample_files import save_to_bytes

_REQUESTS_PER_ROUND = 10
_PART_COUNT = 5
_MAX_GROWTH = 0.05


def send_requests(client: httpx.Client, spooled: bytes, number: int) -> None:
    """Send ten requests about a picture that is new to the service."""
    photo, id = save_to_bytes(draw_picture(10**9 + number)[0], "JPEG"), f"soak/{number}"
    statuses = [
        client.post("/annotate", files={"file": photo}).status_code,
        client.post("/annotate", content=spooled, params={"tag": f"unknown {number}"}).status_code,
        client.post("/annotate/batch", files=[("file", photo), ("file", b"text")]).status_code,
        client.post("/annotate", content=photo[:1000]).status_code,
        client.post("/images", files={"file": photo}, data={"id": id, "tag": "sea"}).status_code,
        client.post("/feedback", json={"id": id, "reject": ["sea"]}).status_code,
        client.get("/similar", params={"id": id}).status_code,
        client.get(f"/thumbnails/{id}").status_code,
        client.delete(f"/images/{id}").status_code,
        client.get(f"/images/{id}").status_code,
    ]
    if statuses != [200, 200, 200, 400, 201, 200, 200, 200, 204, 404]:
        raise RuntimeError(f"Round {number} got the statuses {statuses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=4)
    options = parser.parse_args()
    round_count = max(1, options.requests // _REQUESTS_PER_ROUND // _PART_COUNT)
    spooled = save_to_bytes(draw_picture(1)[0].resize((1200, 900)), "TIFF")

    medians = []
    with (
        serve_drawn_collection(options.features, options.library) as server,
        ThreadPoolExecutor(options.clients) as pool,
    ):
        process = psutil.Process(server.process.pid)
        print("| requests | median resident memory | threads | open files |\n| --- | --- | --- | --- |")
        for part in range(_PART_COUNT):
            finished = pool.map(
                partial(send_requests, server.client, spooled), range(part * round_count, (part + 1) * round_count)
            )
            medians.append(statistics.median(measure_resident_megabytes(server) for _ in finished))
            done = (part + 1) * round_count * _REQUESTS_PER_ROUND
            print(f"| {done:,} | {medians[-1]:.1f} MB | {process.num_threads()} | {len(process.open_files())} |")
    if medians[-1] > (1 + _MAX_GROWTH) * medians[1]:
        sys.exit(f"memory grew from {medians[1]:.0f} to {medians[-1]:.0f} MB")


if __name__ == "__main__":
    main()
