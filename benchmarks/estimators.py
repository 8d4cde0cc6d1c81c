"""Whether context helps the estimators, and whether their refinement beats plain co-occurrence, on test rows.

python -m benchmarks.estimators TABLE [--work DIR] [--features LIST ...]

TABLE has concepts, tags and a split, as NUS-WIDE's does. Every estimator has its default parameters. Features are
cached in --work. Brackets hold the 95% interval of a difference, from resampling the labels.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from benchmarks.trial import Trial
from tagloom.arrays import FloatArray, get_top_columns
from tagloom.library import TrainingCollection
from tagloom_training.estimators import MPMF, SC2MR, UC2MR, KernelRidge
from tagloom_training.metrics import LABELS_PER_IMAGE, compute_average_precisions

_MIN_TAG_COUNT = 5
_FEW_LABELED_COUNT = 100
_RESAMPLE_COUNT = 2_000


class Arrays(NamedTuple):
    features: FloatArray
    concepts: FloatArray
    tags: FloatArray


def load_arrays(trial: Trial) -> tuple[Arrays, Arrays]:
    """Return the training and the test rows, with the tags that occur at least `_MIN_TAG_COUNT` times in training."""
    tag_columns = trial.get_columns("tag")
    tag_columns = tag_columns[trial.training.present[:, tag_columns].sum(axis=0) >= _MIN_TAG_COUNT]

    def convert(collection: TrainingCollection) -> Arrays:
        present = collection.present.toarray()
        features = np.hstack(list(collection.features.values()))
        return Arrays(features, present[:, trial.get_columns("concept")], present[:, tag_columns])

    return convert(trial.training), convert(trial.test)


def format_difference(precisions: FloatArray, baseline: FloatArray) -> str:
    """Return the mean of `precisions`, which has one value for each label, and its difference from `baseline`."""
    differences = (precisions - baseline)[np.isfinite(precisions)]
    means = np.random.default_rng(0).choice(differences, (_RESAMPLE_COUNT, len(differences))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    return f"{np.nanmean(precisions):.3f} [{low:+.3f}, {high:+.3f}]"


def print_context_rows(training: Arrays, test: Arrays, labeled_count: int) -> None:
    """Print the mAP of the concepts when `labeled_count` training rows have them, and all keep their tags."""
    concepts = (
        training.concepts * (np.random.default_rng(0).permutation(len(training.concepts)) < labeled_count)[:, None]
    )
    learned, rows = concepts.any(axis=0), test.concepts.any(axis=1)
    truth, features = csr_array(test.concepts[rows][:, learned]), test.features[rows]
    for estimator_type in (SC2MR, UC2MR, MPMF, KernelRidge):
        plain = SC2MR(context_weight=0) if estimator_type is SC2MR else estimator_type()
        plain.fit(training.features, concepts[:, learned])
        baseline = compute_average_precisions(plain.predict_proba(features), truth)
        estimator = estimator_type().fit(training.features, concepts[:, learned], context=training.tags)
        cells = [
            format_difference(compute_average_precisions(scores, truth), baseline)
            for scores in (estimator.predict_proba(features, context=tags) for tags in (None, test.tags[rows]))
        ]
        print(f"| {estimator_type.__name__} | {labeled_count:,} | {np.nanmean(baseline):.3f} | {' | '.join(cells)} |")


def print_refinement_rows(training: Arrays, test: Arrays) -> None:
    """Print how well the hidden half of each test row's tags is found from its features and the other half."""
    known = test.tags * (np.random.default_rng(0).random(test.tags.shape) < 0.5)
    rows = known.any(axis=1) & (test.tags - known).any(axis=1)
    features, known, hidden = test.features[rows], known[rows], (test.tags - known)[rows]

    def measure(scores: FloatArray) -> tuple[FloatArray, float]:
        scores = np.where(known > 0, -1, scores)
        hits = np.take_along_axis(hidden, get_top_columns(scores, LABELS_PER_IMAGE), axis=1)
        return compute_average_precisions(scores, csr_array(hidden)), float(hits.mean())

    # The mean of P(tag | known tag) over the known tags.
    conditionals = training.tags.T @ training.tags / training.tags.sum(axis=0)[:, None]
    baseline, precision = measure(known @ conditionals / known.sum(axis=1, keepdims=True))
    print(f"| co-occurrence, {rows.sum()} rows | | {np.nanmean(baseline):.3f} | {precision:.3f} | |")
    tagged = test.tags.any(axis=1)
    for estimator in (SC2MR(), UC2MR(), MPMF(), MPMF(refinement="fold-in"), KernelRidge()):
        estimator.fit(training.features, training.tags)
        unrefined = np.nanmean(measure(estimator.predict_proba(features))[0])
        refined, precision = measure(estimator.predict_proba(features, known=known))
        counts = " / ".join(
            f"{tags[tagged].sum(axis=1).mean():.1f}" for tags in (estimator.predict(test.features), test.tags)
        )
        print(
            f"| {estimator} | {unrefined:.3f} | {format_difference(refined, baseline)} | {precision:.3f} | {counts} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--features", nargs="*", default=["siglip2", "color,edge"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for blocks in options.features:
            training, test = load_arrays(Trial(options.table, blocks, options.work or Path(temporary_directory)))
            print(f"\n{blocks}: mAP of the concepts\n")
            print(
                "| estimator | labeled rows | no context | context in fit | and the new row's |\n" + "| --- " * 5 + "|"
            )
            for labeled_count in (_FEW_LABELED_COUNT, len(training.features)):
                print_context_rows(training, test, labeled_count)
            print(f"\n{blocks}: the hidden half of the tags\n")
            print(
                "| method | mAP unrefined | mAP refined | precision at 5 | labels predicted / true |\n"
                + "| --- " * 5
                + "|"
            )
            print_refinement_rows(training, test)


if __name__ == "__main__":
    main()
