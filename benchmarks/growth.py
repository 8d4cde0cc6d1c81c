"""The trials of a growing collection in docs/accuracy.md: first keywords, more examples, and places.

python -m benchmarks.growth DATA [--work DIR]

DATA holds corel5k/ and nuswide/. Features are cached in --work, which `benchmarks.reproduce` can share.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.trial import Trial
from tagloom.features import DEFAULT_BLOCKS
from tagloom.library import TrainingCollection
from tests.support.collections import create_collection, select_rows
from tests.support.trials import Route, measure_growth, measure_places, measure_starter_retention

EXAMPLE_COUNTS = (0, 1, 2, 5, 10, 50)
ROUTES: tuple[Route, ...] = ("table", "feedback")
LABEL_COUNT = 20
LIBRARY_SIZE = 1_300


def select_labels(collection: TrainingCollection, columns: np.ndarray) -> TrainingCollection:
    """Return the collection with only some of its labels."""
    labels = [collection.labels[column] for column in columns.tolist()]
    return create_collection(collection.features, labels, collection.present[:, columns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    options, random = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        corel, nuswide = (
            Trial(options.data / name / "labels.tsv", ",".join(DEFAULT_BLOCKS), options.work or Path(scratch))
            for name in ("corel5k", "nuswide")
        )
    photos = select_rows(corel.training, random.permutation(len(corel.ids))[:60])
    for count in 1, 6, 20:
        print(
            f"Starter tags kept after {count} of 60 photos get keywords: {measure_starter_retention(photos, count):.1%}"
        )

    # Corel's file numbers give its themes, a hundred photos each. They are used only to build the events.
    themes = np.array([int(Path(image_id).stem) // 1000 for image_id in corel.ids])
    all_themes = np.unique(themes)
    chosen_themes = random.choice(all_themes, 5, replace=False)
    rows = np.flatnonzero(np.isin(themes, chosen_themes))
    theme_indexes = np.unique(themes[rows], return_inverse=True)[1]
    for has_gps in False, True:
        new, own = measure_places(select_rows(corel.training, rows), theme_indexes, has_gps=has_gps)
        print(
            f"Places, {'with' if has_gps else 'without'} GPS: {new:.1%} of new events, {own:.1%} of their own",
            flush=True,
        )

    print(
        f"| mAP / accepted F1 | {' | '.join(map(str, EXAMPLE_COUNTS))} |\n" + "| --- " * (len(EXAMPLE_COUNTS) + 1) + "|"
    )
    for name, trial, columns in (
        ("Corel5k", corel, corel.get_columns("tag")),
        ("NUS-WIDE", nuswide, nuswide.get_columns("concept")),
    ):
        counts = trial.training.present.sum(axis=0)[columns]
        order = np.argsort(-counts)[:LABEL_COUNT]
        frequent = np.sort(columns[order])
        training = select_rows(trial.training, random.permutation(len(trial.ids))[:LIBRARY_SIZE])
        for route in ROUTES:
            results = measure_growth(
                select_labels(training, frequent), select_labels(trial.test, frequent), EXAMPLE_COUNTS, route
            )
            print(
                f"| {name}, by {route} | {' | '.join(f'{mean:.3f} / {f1:.3f}' for mean, f1 in results)} |", flush=True
            )


if __name__ == "__main__":
    main()
