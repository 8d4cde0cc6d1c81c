"""CPU time and peak memory as a generated library grows. It runs on Linux.

    python -m benchmarks.scale DIRECTORY [--count 100000 1000000] [--stages filters search scores fit sync]

`filters` and `search` need no score table, whose build dominates `scores`. `sync` generates its own tiny files.
CPU time depends little on other load, and each figure is printed as soon as it is known. DIRECTORY keeps the library,
so give ascending counts across runs.
"""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.search import get_json, list_requests, measure_requests
from benchmarks.search_library import PhotoGenerator, format_image_id, grow_library
from tests.support.server import run_tagloom

type Measurement = tuple[str, float]

_STAGES = ("filters", "search", "scores", "fit", "sync")
# The child reads its own peak, because `ru_maxrss` starts from that of the parent.
_FIT_PROGRAM = """
import os, sys, time
from benchmarks.scale import read_megabytes
from tagloom_training.pipeline import train
train(None, sys.argv[1], force=True, activate=False, database_url="")
print(time.process_time(), read_megabytes(os.getpid(), "VmHWM"))
"""


def create_cpu_clock(pid: int) -> Callable[[], float]:
    """Return a function that reads the CPU seconds of process `pid`, more finely than the 10 ms of `/proc`."""
    clock_id = ctypes.c_int()
    if error_number := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock_id)):
        raise OSError(error_number, os.strerror(error_number))
    return partial(time.clock_gettime, clock_id.value)


def read_megabytes(pid: int, field: str) -> float:
    """Return a memory `field` of the status of process `pid`."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def measure_service(model_directory: Path, size: int, stages: Sequence[str]) -> Iterator[Measurement]:
    """For each of `stages`, build its index from nothing, then send each kind of request that needs no other."""
    tags = [label.name for label in PhotoGenerator().tags]
    builds = {
        "filters": ("facet columns", "/facets", {}),
        "search": ("vector index", "/similar", {"id": format_image_id(0)}),
        "scores": ("score table", "/review", {"label": tags[0]}),
    }
    if not (stages := [stage for stage in builds if stage in stages]):
        return
    shutil.rmtree(model_directory / "cache", ignore_errors=True)
    with run_tagloom(model_directory) as server:
        client, pid = server.client, server.process.pid
        get_cpu_time = create_cpu_clock(pid)
        for stage in stages:
            (name, path, parameters), started_at = builds[stage], get_cpu_time()
            get_json(client, path, **parameters)
            yield f"build the {name}, CPU s", get_cpu_time() - started_at
            yield from measure_requests(client, list_requests(size, tags)[stage], get_cpu_time).items()
            yield f"peak memory of the service after {stage}, MB", read_megabytes(pid, "VmHWM")
            yield f"private memory of the service after {stage}, MB", read_megabytes(pid, "RssAnon")


def measure_fit(model_directory: Path) -> Iterator[Measurement]:
    """Refit on the whole library. The version is not activated, so that every size is served by the same one."""
    command = [sys.executable, "-c", _FIT_PROGRAM, str(model_directory)]
    cpu_seconds, megabytes = map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
    yield "fit, CPU s", cpu_seconds
    yield "peak memory of the fit, MB", megabytes


def measure_library(model_directory: Path, size: int, stages: Sequence[str]) -> Iterator[Measurement]:
    started_at = time.process_time()
    grow_library(model_directory, size)
    yield "add the missing images, CPU s", time.process_time() - started_at
    yield from measure_service(model_directory, size, stages)
    if "fit" in stages:
        yield from measure_fit(model_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, nargs="+", default=[100_000, 1_000_000], help="Multiples of 1,000.")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES)
    options = parser.parse_args()
    for size in sorted(options.count):
        if set(options.stages) - {"sync"}:
            for name, value in measure_library(options.directory / "model", size, options.stages):
                print(f"| {size:,} | {name} | {value:,.1f} |", flush=True)
        if "sync" in options.stages:
            command = [sys.executable, "-m", "benchmarks.sync", options.directory / "sync", f"--count={size}"]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
