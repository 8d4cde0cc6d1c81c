"""Floods a service with many times the clients that its queue holds, and the largest images, while it retrains.

It fails unless every request gets 200 or 503, and the service stays up. The memory cap is enforced by watching: the
service is killed as soon as it and its training together are seen past it.
"""

import argparse
import asyncio
import math
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from PIL import Image

from benchmarks.load import add_model_options, measure_resident_megabytes, serve_drawn_collection
from tagloom.api.server import raise_descriptor_limit
from tagloom.limits import MAX_BATCH_FILES, MAX_IMAGE_BYTES, MAX_PIXELS
from tagloom.settings import ServiceSettings
from tagloom_training.demo import draw_picture
from tests.support.sample_files import save_to_bytes
from tests.support.server import RunningServer

_ORDINARY_CLIENT_WEIGHT = 6
_CHUNK_BYTES = 2**20
_BOUNDARY = b"0f6c2b7e91d4"
_BATCH_KIND = "batch of 64 files"
_REQUEST_TIMEOUT_SECONDS = 900


@dataclass
class LoadStatistics:
    """The observations of one run."""

    statuses: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    health_seconds: list[float] = field(default_factory=list)
    peak_megabytes: float = 0


def make_largest_images() -> dict[str, bytes]:
    """Files at the limit of pixels, and at that of bytes."""
    picture, side = draw_picture(1)[0], math.isqrt(MAX_PIXELS)
    largest = picture.resize((side, side), Image.Resampling.NEAREST)
    side = math.isqrt((MAX_IMAGE_BYTES - 2**16) // 3)
    return {
        "PNG, most pixels": save_to_bytes(largest, "PNG", compress_level=1),
        "JPEG, most pixels": save_to_bytes(largest, "JPEG"),
        "TIFF, most bytes": save_to_bytes(picture.resize((side, side), Image.Resampling.NEAREST), "TIFF"),
    }


async def request_status(server: RunningServer, request_line: str, body: bytes = b"") -> str:
    """One request on its own connection, or the name of the error. Like curl, it asks before it sends a body.

    Written on streams, as httpx would spend both cores on a pool of so many connections.
    """
    address = urlsplit(server.url)
    head = f"{request_line} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n"
    if request_line.endswith("/batch"):
        head += f"Content-Type: multipart/form-data; boundary={_BOUNDARY.decode()}\r\n"
    try:
        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            with closing(writer):
                writer.write(f"{head}{'Expect: 100-continue\r\n' if body else ''}\r\n".encode())
                while (status := (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()) == "100":
                    for start in range(0, len(body), _CHUNK_BYTES):
                        writer.write(memoryview(body)[start : start + _CHUNK_BYTES])
                        await writer.drain()
                return status
    except (OSError, EOFError) as error:
        return type(error).__name__


async def generate_load(
    server: RunningServer, kinds: list[tuple[str, bytes]], clients: int, seconds: float, cap: float
) -> LoadStatistics:
    """Run `clients` clients for `seconds`. Each repeats one of `kinds`, and waits a second after a 503."""
    results, deadline = LoadStatistics(), time.monotonic() + seconds

    async def run_client(name: str, body: bytes) -> None:
        while time.monotonic() < deadline:
            status = await request_status(
                server, "POST /annotate/batch" if name == _BATCH_KIND else "POST /annotate", body
            )
            results.statuses[name][status] += 1
            await asyncio.sleep(0 if status == "200" else 1)

    async def run_probes() -> None:
        while True:
            started = time.perf_counter()
            results.statuses["GET /healthz"][await request_status(server, "GET /healthz")] += 1
            results.health_seconds.append(time.perf_counter() - started)
            results.statuses["POST /train"][await request_status(server, "POST /train?force=true")] += 1
            await asyncio.sleep(0.25)

    def watch_memory() -> None:
        while not all_clients.done():
            results.peak_megabytes = max(results.peak_megabytes, measure_resident_megabytes(server))
            if results.peak_megabytes > cap:
                server.process.kill()
            time.sleep(0.05)

    all_clients = asyncio.gather(*(run_client(*kinds[number % len(kinds)]) for number in range(clients)))
    prober = asyncio.create_task(run_probes())
    await asyncio.gather(all_clients, asyncio.to_thread(watch_memory))
    prober.cancel()
    return results


def print_report(results: LoadStatistics, clients: int, version_count: int) -> None:
    """Print the tables."""
    print("| request | answers |\n| --- | --- |")
    for name, counts in sorted(results.statuses.items()):
        print(f"| {name} | {', '.join(f'{count:,} x {status}' for status, count in sorted(counts.items()))} |")
    median, worst = 1000 * statistics.median(results.health_seconds), 1000 * max(results.health_seconds)
    print("\n| clients | new versions served | peak memory | /healthz, median / worst |\n| --- | --- | --- | --- |")
    print(f"| {clients:,} | {version_count} | {results.peak_megabytes:,.0f} MB | {median:.0f} / {worst:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--clients", type=int, default=20 * ServiceSettings.model_fields["queue_size"].default)
    parser.add_argument("--seconds", type=float, default=60, help="for how long new requests are sent")
    parser.add_argument("--cap", type=float, default=2000, help="in megabytes")
    options = parser.parse_args()

    photo = save_to_bytes(draw_picture(2)[0].resize((4000, 3000)), "JPEG", quality=95)
    kinds = [*make_largest_images().items(), *[("JPEG, 12 megapixels", photo)] * _ORDINARY_CLIENT_WEIGHT]
    batch_file = save_to_bytes(draw_picture(3)[0].resize((640, 480)), "TIFF")  # Just under the limit for memory.
    part = b'--%s\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n' % (_BOUNDARY, batch_file)
    kinds.append((_BATCH_KIND, part * MAX_BATCH_FILES + b"--%s--" % _BOUNDARY))
    with serve_drawn_collection(options.features, options.library) as server:
        raise_descriptor_limit()  # After the service has started, so that it does not inherit the limit.
        results = asyncio.run(generate_load(server, kinds, options.clients, options.seconds, options.cap))
        print_report(results, options.clients, server.read_log().count("serving a new version"))
        if server.process.poll() is not None:
            sys.exit(
                "the service passed the memory cap" if results.peak_megabytes > options.cap else "the service died"
            )
    if any(results.statuses[name].keys() - {"200", "503"} or not results.statuses[name]["200"] for name, _ in kinds):
        sys.exit("a request got neither 200 nor 503, or one kind of image was never served")
    if results.statuses["GET /healthz"].keys() != {"200"} or not results.statuses["POST /train"]["202"]:
        sys.exit("/healthz failed, or no training started")


if __name__ == "__main__":
    main()
