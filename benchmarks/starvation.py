"""Measures the latency of plain `/annotate` while two requests with 1,000 new `label=` texts each are pending.

It fails if the median exceeds three times the idle median, or if the texts are still encoded after their clients leave.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, closing
from urllib.parse import urlencode

from tagloom.limits import MAX_LABELS_PER_REQUEST
from tests.support.http import begin_upload, get_metric, make_jpeg, wait_until
from tests.support.server import RunningServer, run_tagloom

_MAX_SLOWDOWN = 3
_MAX_CANCELLATION_SECONDS = 2


def measure_latencies(server: RunningServer, seeds: range) -> list[float]:
    """Annotate one new picture for each of `seeds`, in sequence, and return the latencies in milliseconds."""
    latencies = []
    for photo in map(make_jpeg, seeds):
        started_at = time.perf_counter()
        server.client.post("/annotate", content=photo).raise_for_status()
        latencies.append(1000 * (time.perf_counter() - started_at))
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50)
    count, photo = parser.parse_args().requests, make_jpeg(0)
    with run_tagloom() as server:

        def count_text_requests() -> float:
            return get_metric(server, "tagloom_queue_depth", queue="texts")

        server.client.post(
            "/annotate", params={"label": "a text that loads the tower"}, content=photo
        ).raise_for_status()
        idle = measure_latencies(server, range(1, count + 1))
        with ExitStack() as connections:
            for client in "ab":
                texts = [("label", f"object {client} number {number}") for number in range(MAX_LABELS_PER_REQUEST)]
                upload = begin_upload(server, len(photo), f"/annotate?{urlencode(texts)}")
                connections.enter_context(closing(upload)).send(photo)
            wait_until(lambda: count_text_requests() == 2)
            loaded = measure_latencies(server, range(count + 1, 2 * count + 1))
            if count_text_requests() != 2:
                sys.exit("The label requests ended before the measurement did. Lower --requests.")
        disconnected_at = time.perf_counter()
        wait_until(lambda: count_text_requests() == 0)
        cancellation_seconds = time.perf_counter() - disconnected_at

    slowdown = statistics.median(loaded) / statistics.median(idle)
    print("| `/annotate` | median, ms | worst, ms |\n| --- | --- | --- |")
    for name, latencies in ("idle", idle), ("beside two 1,000-label requests", loaded):
        print(f"| {name} | {statistics.median(latencies):.0f} | {max(latencies):.0f} |")
    print(f"\nSlowdown: {slowdown:.2f}x. The texts stopped {cancellation_seconds:.2f} s after their clients left.")
    if slowdown > _MAX_SLOWDOWN or cancellation_seconds > _MAX_CANCELLATION_SECONDS:
        sys.exit(f"The limits are {_MAX_SLOWDOWN}x and {_MAX_CANCELLATION_SECONDS} s.")


if __name__ == "__main__":
    main()
