"""Setup for the load tests: a service on a drawn collection, and its memory use."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tagloom_training.demo import draw_collection
from tests.support.server import RunningServer, run_tagloom


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `serve_drawn_collection` needs."""
    parser.add_argument("--features", default="color,edge", help="add an encoder to include its cost")
    parser.add_argument("--library", type=int, default=300, help="drawn images to train on")


@contextmanager
def serve_drawn_collection(features: str, image_count: int) -> Iterator[RunningServer]:
    """Train on drawn pictures, then serve that model with the default settings."""
    with tempfile.TemporaryDirectory() as directory:
        table, model = draw_collection(Path(directory, "drawn"), image_count), Path(directory, "model")
        command = ["tagloom", "train", str(table), f"--out={model}", f"--features={features}"]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
        with run_tagloom(model) as server:
            yield server


def measure_resident_megabytes(server: RunningServer) -> float:
    """Return the resident memory of the service and its children. Shared pages are counted for each process."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        service = psutil.Process(server.process.pid)
        for process in service, *service.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total / 1e6
