"""Send SIGKILL to `serve`, `train`, `write` and `sync` at random times, and check that no acknowledged write is lost.

python -m benchmarks.kills --kills 100
"""

import argparse
import sys
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

from tests.support.crashes import CrashTrial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kill_counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        trial = CrashTrial(Path(directory), options.seed)
        steps = {
            "serve": trial.kill_serving,
            "train": trial.kill_training,
            "write": trial.kill_writing,
            "sync": trial.kill_sync,
        }
        for name, kill_process in cycle(steps.items()):
            if kill_counts.total() >= options.kills:
                break
            kill_counts[name] += kill_process()
            print(f"{kill_counts.total()} of {options.kills}", file=sys.stderr)
    columns = {f"kills of {name}": kill_counts[name] for name in steps}
    columns |= {"acknowledged uploads, all present": len(trial.uploads), "deletions, all held": len(trial.deleted_ids)}
    for cells in columns, ["---"] * len(columns), columns.values():
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
