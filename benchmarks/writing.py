"""`tagloom write` on photos that the library knows, against a first pass that encodes them. Use an idle machine.

python -m benchmarks.writing TABLE [--images N] [--features BLOCKS] [--keep DIR]

A third of the photos get their labels as keywords. Every time is that of the whole command, including start-up.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.sax.saxutils import escape

from tagloom.connectors.reading import read_source
from tests.support.sample_files import make_xmp


def time_command(*arguments: str | Path) -> tuple[float, float]:
    """Run `tagloom`, and return its wall-clock and CPU seconds."""
    start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "tagloom", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start


def copy_photos(table: Path, directory: Path, image_count: int) -> None:
    """Copy the first `image_count` images of `table`, with a sidecar of keywords for every third one."""
    directory.mkdir()
    for index, example in enumerate(read_source(table).examples[:image_count]):
        path = Path(shutil.copyfile(example.path, directory / f"{index}{example.path.suffix}"))
        if index % 3 == 0:
            keywords = [escape(label.name) for label in example.labels]
            path.with_name(f"{path.name}.xmp").write_bytes(make_xmp(dc_subject=keywords))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--features", help="The feature blocks; by default those of `tagloom train`.")
    parser.add_argument("--keep", type=Path, help="Work in this new directory, and keep it.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.keep or Path(temporary_directory)
        root.mkdir(exist_ok=True)
        photos, model, export = root / "photos", root / "model", root / "export"
        copy_photos(options.table, photos, options.images)
        time_command("train", photos, "--out", model, *(("--features", options.features) if options.features else ()))
        time_command("export", export, "--model", model)

        times = {"first pass (the same model without its library)": time_command("write", photos, "--model", export)}
        time_command("undo", photos, "--model", export)
        times["known photos, --dry-run"] = time_command("write", photos, "--model", model, "--dry-run")
        times["known photos, writing their sidecars"] = time_command("write", photos, "--model", model)
        times["known photos, nothing to change"] = time_command("write", photos, "--model", model)
        times["start-up (one known photo)"] = time_command("write", min(photos.glob("1.*")), "--model", model)
        print(f"{options.images:,} photos, {len(list(photos.glob('*.xmp'))):,} sidecars after writing")
    first_seconds = next(iter(times.values()))[0]
    for name, (seconds, cpu_seconds) in times.items():
        print(f"{name}: {seconds:.1f} s ({cpu_seconds:.1f} CPU s), {first_seconds / seconds:.1f}x")


if __name__ == "__main__":
    main()
