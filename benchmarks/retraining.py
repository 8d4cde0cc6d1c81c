"""The time from pressing Retrain until the new version is served, after corrections. Run it on an idle machine.

python -m benchmarks.retraining MODEL [--baseline CHECKOUT MODEL] [--corrections 200] [--rounds 3]

The corrections are too many for a refit to keep its last validation. The baseline is another release's checkout, with
a model directory that it trained on the same collection. Each round works on a copy of the model directory.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.server import run_tagloom

_POLL_SECONDS = 0.2


def time_retraining(checkout: Path, model_directory: Path, correction_count: int) -> float:
    """Replace one tag on each of `correction_count` images by the previous image's, and time `POST /train`."""
    environment = {"PYTHONPATH": os.pathsep.join(str(checkout.resolve() / name) for name in ("app", "training"))}
    with (
        tempfile.TemporaryDirectory() as directory,
        run_tagloom(shutil.copytree(model_directory, Path(directory, "model")), env=environment) as server,
    ):
        client = server.client
        page = client.get("/images", params={"limit": correction_count}).raise_for_status().json()["results"]
        images = [image for image in page if image["tags"]]
        for previous, image in zip([images[-1], *images], images, strict=False):
            accepted = sorted(set(previous["tags"]) - set(image["tags"]))[:1]
            feedback = {"id": image["id"], "accept": accepted, "reject": image["tags"][:1]}
            client.post("/feedback", json=feedback).raise_for_status()
        start_time = time.perf_counter()
        status = client.post("/train").raise_for_status().json()
        while status["state"] == "running":
            time.sleep(_POLL_SECONDS)
            status = client.get("/train").raise_for_status().json()
        if status["state"] != "done":
            raise RuntimeError(f"The training failed: {status['message']}")
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--baseline", type=Path, nargs=2, metavar=("CHECKOUT", "MODEL"))
    parser.add_argument("--corrections", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    releases = [(Path(__file__).parents[1], options.model), *([options.baseline] if options.baseline else [])]
    rounds = [
        [time_retraining(checkout, model_directory, options.corrections) for checkout, model_directory in releases]
        for _ in range(options.rounds)
    ]
    seconds, *baseline_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(f"this checkout: {seconds:.1f} s")
    for other_seconds in baseline_seconds:
        print(f"baseline: {other_seconds:.1f} s, a ratio of {other_seconds / seconds:.2f}x")


if __name__ == "__main__":
    main()
