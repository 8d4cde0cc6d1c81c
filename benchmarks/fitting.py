"""The time and peak memory of a whole fit, and the time of a refit with validation, on generated collections.

python -m benchmarks.fitting [IMAGESxTAGSxCONCEPTS ...] [--features LIST]

Run it on an idle machine.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from tagloom.features import parse_blocks
from tests.support.collections import fit_collection, generate_collection

SIZES = ["5000x260x0", "300x5000x0", "50000x260x0", "500000x260x0", "55615x1000x81", "74763x8037x0"]


def measure_fit(size: str, features: str) -> str:
    """Return one table row. Run it in a process of its own, whose peak memory is then that of this size."""
    images, tags, concepts = map(int, size.split("x"))
    collection = generate_collection(images, tags, concepts, parse_blocks(features))
    start = time.perf_counter()
    model = fit_collection(collection)
    middle = time.perf_counter()
    # The first version's directory is gone, so only its hyperparameters are reused.
    fit_collection(collection, previous=model)
    seconds = f"{middle - start:.0f} | {time.perf_counter() - middle:.0f}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    mean = model.manifest.held_out["tag"]["blend"].mean_average_precision
    return f"| {images:,} | {tags:,} | {concepts} | {seconds} | {peak:.2f} | {mean:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--features", default="color,edge")
    options = parser.parse_args()
    print("| images | tags | concepts | first fit, s | refit, s | peak GB | held-out mAP |\n" + "| --- " * 7 + "|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for size in options.sizes:
            print(pool.submit(measure_fit, size, options.features).result(), flush=True)


if __name__ == "__main__":
    main()
