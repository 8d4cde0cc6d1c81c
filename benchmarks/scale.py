"""CPU time and peak memory of the service and of a fit, as a generated library grows. It runs on Linux.

    python -m benchmarks.scale DIRECTORY [--sizes 100000 1000000] [--no-fit]

CPU time depends little on other load, and each figure is printed as soon as it is known. DIRECTORY keeps the library,
which needs 5 GB for a million images. `benchmarks.sync --count 1000000` measures an idle `sync`.
"""

import argparse
import ctypes
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.search import get_json, measure_searches
from benchmarks.search_library import PhotoGenerator, format_image_id, grow_library
from tests.support.server import run_tagloom

type Measurement = tuple[str, float]


def create_cpu_clock(pid: int) -> Callable[[], float]:
    """Return a function that reads the CPU seconds of process `pid`, more finely than the 10 ms of `/proc`."""
    clock_id = ctypes.c_int()
    if error_number := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock_id)):
        raise OSError(error_number, os.strerror(error_number))
    return partial(time.clock_gettime, clock_id.value)


def read_megabytes(pid: int, field: str) -> float:
    """Return a memory `field` of the status of process `pid`."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def measure_service(model_directory: Path, size: int) -> Iterator[Measurement]:
    """Build the indexes from nothing, then send each kind of request."""
    tags = [label.name for label in PhotoGenerator().tags]
    shutil.rmtree(model_directory / "cache", ignore_errors=True)
    with run_tagloom(model_directory) as server:
        client, pid = server.client, server.process.pid
        get_cpu_time = create_cpu_clock(pid)
        for name, path, parameters in (
            ("facet columns", "/facets", {}),
            ("vector index", "/similar", {"id": format_image_id(0)}),
            ("score table", "/similar", {"tag": tags[0]}),
        ):
            started_at = get_cpu_time()
            get_json(client, path, **parameters)
            yield f"build the {name}, CPU s", get_cpu_time() - started_at
        yield "peak memory of the service during the builds, MB", read_megabytes(pid, "VmHWM")
        yield from measure_searches(client, size, tags, get_cpu_time).items()
        yield "private memory of the service after all requests, MB", read_megabytes(pid, "RssAnon")


def measure_fit(model_directory: Path) -> Iterator[Measurement]:
    """Refit on the whole library. The version is not activated, so that every size is served by the same one."""
    command = [sys.executable, "-m", "tagloom", "train", f"--out={model_directory}", "--force", "--no-activate"]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise RuntimeError(f"The training ended with status {os.waitstatus_to_exitcode(status)}.")
    yield "fit, CPU s", usage.ru_utime + usage.ru_stime
    yield "peak memory of the fit, MB", usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="Multiples of 1,000.")
    parser.add_argument("--no-fit", action="store_true")
    options = parser.parse_args()
    for size in sorted(options.sizes):
        started_at = time.process_time()
        grow_library(options.directory, size)
        print(f"| {size:,} | add the generated images, CPU s | {time.process_time() - started_at:,.1f} |", flush=True)
        for measurements in (
            measure_service(options.directory, size),
            () if options.no_fit else measure_fit(options.directory),
        ):
            for name, value in measurements:
                print(f"| {size:,} | {name} | {value:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
