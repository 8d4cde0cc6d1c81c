"""Seeded mutations of generated images and sidecars. Each must give an answer or one of tagloom's errors, quickly.

python -m benchmarks.mutations [--count 10000] [--seed 0]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.mutations import run_mutations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        report = run_mutations(options.count, options.seed, Path(directory))
    print("| file | answered | refused | failed |\n| --- | --- | --- | --- |")
    for name, counts in report.outcomes.items():
        print(f"| {name} | {counts['answered']} | {counts['refused']} | {counts['failed']} |")
    sys.exit("\n".join(report.failures) or 0)


if __name__ == "__main__":
    main()
