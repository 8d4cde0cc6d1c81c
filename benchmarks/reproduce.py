"""The tables of docs/accuracy.md: every method beside the baselines, on test rows.

python -m benchmarks.reproduce DATA [--work DIR] [--only TEXT ...] [--quick]

DATA holds coco/, corel5k/, nuswide/ and ucmerced/. Features are cached in --work, so a second run encodes nothing.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import baselines, objects
from benchmarks.trial import Trial
from tagloom.annotation.options import validate_options
from tagloom.annotation.ranking import build_annotations, compute_accepted
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import FloatArray, get_top_columns, normalize_rows
from tagloom.encoders import FAST_ENCODER
from tagloom.features import DEFAULT_BLOCKS
from tagloom.labels import LABEL_KINDS, Label, LabelKind
from tagloom.model import Model, export_version, load_model
from tagloom_training.fitting.vocabulary import MIN_TAUGHT_COUNT
from tagloom_training.metrics import PerLabelMetrics, compute_calibration_error, select_top_labels
from tests.support.collections import create_collection, fit_collection, select_features
from tests.support.trials import predict_zero_shot

DEFAULT, FAST = ",".join(DEFAULT_BLOCKS), f"color,edge,{FAST_ENCODER.name},tokens"
TABLES = ["coco/labels", "corel5k/labels", "corel5k/sparse", "corel5k/noisy", "nuswide/labels", "ucmerced/labels"]
TRIALS = [
    *((table, blocks) for blocks in (DEFAULT, FAST) for table in TABLES),
    ("corel5k/labels", "classic"),
    ("nuswide/labels", "color,edge"),
]
_FEW_LABELED_COUNT = 100
ABLATIONS = ["kernel-ridge", "s-c2mr", "u-c2mr", "mpmf", "few_shot", "name"]
"""Prefixes of the stacker inputs that are removed in turn."""


def predict_baselines(trial: Trial, model: Model, kind: LabelKind) -> dict[str, FloatArray]:
    """Return each baseline's test scores. They read the encoder's centered vectors, else the model's blocks."""
    training, test = (model.embed_visual(collection.features) for collection in (trial.training, trial.test))
    if model.encoder:
        training, test = (normalize_rows(vectors - training.mean(axis=0)) for vectors in (training, test))
    present, rows, columns = (
        trial.training.present.toarray(),
        trial.training.annotated_rows[kind],
        trial.get_columns(kind),
    )
    scores = {
        "probe": baselines.predict_probe(training[rows], present[rows][:, columns], test),
        "neighbors": baselines.predict_neighbors(training[rows], present[rows][:, columns], test),
    }
    if kind == "concept" and len(tags := trial.get_columns("tag")):
        scores |= baselines.predict_paradigms(training, present[:, columns], rows, present[:, tags], test)
    return scores


def iter_details(trial: Trial, model: Model) -> Iterator[tuple[str, str]]:
    """Yield the figures that the MPMF paper reports, the calibration, and the quality of accepted labels."""
    truth = trial.test.present.toarray() > 0
    for method in "blend", "mpmf":
        returned = select_top_labels(trial.predict_scores(model, method))
        words = PerLabelMetrics.from_predictions(returned, truth).select_labels(truth.any(axis=0))
        means = [f"{x.mean():.2f}" for some in (words, words.select_best()) for x in (some.precision, some.recall)]
        yield f"{method}: P, R, the best 49's, words recalled", f"{', '.join(means)}, {(words.recall > 0).sum()}"
    error, coverage = compute_calibration_error(trial.predict_scores(model), truth)
    yield "calibration error / coverage", f"{error:.3f} / {coverage:.3f}"


def iter_acceptance(trial: Trial, model: Model, kind: LabelKind) -> Iterator[tuple[str, str]]:
    """Yield the quality of accepted labels, and how well the scores of the rare ones among them are calibrated."""
    rows, columns = trial.test.annotated_rows[kind], trial.get_columns(kind)
    scores = model.predict_scores(select_features(trial.test.features, rows))
    model_columns = np.array(trial.find_model_columns(model))[columns]
    truth, accepted = (
        trial.test.present[rows][:, columns].toarray() > 0,
        compute_accepted(model, scores)[:, model_columns],
    )
    yield f"accepted {kind}s: precision / recall", f"{truth[accepted].mean():.3f} / {accepted[truth].mean():.3f}"
    if (is_rare := accepted & (trial.training.present.sum(axis=0)[columns] < MIN_TAUGHT_COUNT)).any():
        figures = f"{is_rare.sum()}, {scores[:, model_columns][is_rare].mean():.2f}, {truth[is_rare].mean():.2f}"
        yield f"accepted {kind}s with under {MIN_TAUGHT_COUNT} examples: count, mean score, precision", figures


def predict_by_name(trial: Trial, model: Model) -> FloatArray:
    """Return test rows x labels: the scores of `label=`, which also answers for labels that `model` has not learned."""
    names = [label.name for label in trial.training.labels]
    options, feedback = validate_options(labels=names, top_k=len(names)), [dict[Label, bool]()] * len(trial.test_ids)
    annotations = build_annotations(ServedVocabulary(model), trial.test.features, options, feedback)
    return np.array([[{x.label: x.score for x in answer.tags}[name] for name in names] for answer in annotations])


def iter_variants(trial: Trial, model: Model, data_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the blend's F1 / mAP with other label names, and without each group of its inputs."""
    names = [label.name for label in trial.training.labels]
    german = dict(
        line.split("\t") for line in (data_directory / "corel5k/names_de.tsv").read_text("utf-8").splitlines()
    )
    codes = np.random.default_rng(0).choice(10_000, len(names), replace=False)
    for title, renamed in ("German names", [german[x] for x in names]), ("codes", [f"k{x:04}" for x in codes]):
        collection = replace(trial.training, labels=[Label("tag", name) for name in renamed])
        scores = fit_collection(collection, starter="none").predict_scores(trial.test.features)
        yield title, trial.format_metrics("tag", scores)
    for prefix in ABLATIONS:
        # The version in memory has no held-out predictions to reuse, so it gives only hyperparameters and names.
        previous = Model(model.manifest, model.labels, model.weights)
        ablated = fit_collection(trial.training, starter="none", previous=previous, excluded_inputs=[prefix])
        yield f"without {prefix}", trial.format_metrics("tag", trial.predict_scores(ablated))


def iter_context_figures(trial: Trial, model: Model) -> Iterator[tuple[str, str]]:
    """Yield the gain from one known tag, and how often similar images share a tag."""
    truth = trial.test.present.toarray() > 0
    rows, known_tags = np.nonzero(truth & (truth.sum(axis=1, keepdims=True) > 1))
    remaining = truth[rows]
    remaining[np.arange(len(rows)), known_tags] = False
    for method in model.methods:
        plain = trial.predict_scores(model, method)[rows]
        refined, values = plain.copy(), []
        for tag in np.unique(known_tags):
            features = select_features(trial.test.features, rows[known_tags == tag])
            refined[known_tags == tag] = model.predict_scores(features, method, np.array([tag]))
        for scores in plain, refined:
            scores[np.arange(len(rows)), known_tags] = -1
            metrics = PerLabelMetrics.from_predictions(select_top_labels(scores, 3), remaining)
            values.append(f"{metrics.select_labels(remaining.any(axis=0)).f1:.3f}")
        yield f"{method}: F1 at three without / with one known tag", " / ".join(values)
    present = trial.training.present.toarray()
    for space, embed in ("visual", model.embed_visual), ("latent", model.embed_latent):
        nearest = get_top_columns(embed(trial.test.features) @ embed(trial.training.features).T, 5)
        yield (
            f"first five similar images that share a tag, {space}",
            f"{(np.matvec(present[nearest], truth) > 0).mean():.3f}",
        )


def run_trial(table: str, blocks: str, options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str]]:
    """Fit one table, and yield each measure's name and value."""
    trial = Trial(options.data / f"{table}.tsv", blocks, options.work or scratch)
    model = fit_collection(trial.training, scratch / "version", starter="none", seed=options.seed)
    export_version(scratch / "version", scratch / "export")
    scores = {method: trial.predict_scores(model, method) for method in model.methods}
    scores["export"] = trial.predict_scores(load_model(scratch / "export"))
    if model.encoder:
        scores["zero-shot"] = predict_zero_shot(trial.test.features, [label.name for label in trial.training.labels])
    for kind in (kind for kind in LABEL_KINDS if len(trial.get_columns(kind))):
        by_method = {name: values[:, trial.get_columns(kind)] for name, values in scores.items()}
        for name, values in (by_method | ({} if options.quick else predict_baselines(trial, model, kind))).items():
            yield f"{kind}s, {name}: F1 / mAP", trial.format_metrics(kind, values)
    yield "S-C2MR's context weight", str(model.manifest.hyperparameters["methods.s-c2mr.context"])
    if table.startswith("coco"):
        yield from objects.iter_figures(trial, options.data / "coco", blocks)
        given = trial.training.present.toarray() * (np.arange(len(trial.ids)) < _FEW_LABELED_COUNT)[:, None]
        few = fit_collection(
            create_collection(trial.training.features, trial.training.labels, given), seed=options.seed
        )
        yield f"{_FEW_LABELED_COUNT} labeled: F1 / mAP", trial.format_metrics("concept", predict_by_name(trial, few))
    for kind in (kind for kind in LABEL_KINDS if len(trial.get_columns(kind))):
        yield from iter_acceptance(trial, model, kind)
    if table.startswith("corel5k"):
        yield from iter_details(trial, model)
        if blocks == DEFAULT and not options.quick:
            yield from iter_variants(trial, model, options.data)
            yield from iter_context_figures(trial, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="Run the trials whose `TABLE BLOCKS` ends with a TEXT.")
    parser.add_argument("--quick", action="store_true", help="Omit the trained baselines and the ablations.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if missing := [path for table in TABLES if not (path := options.data / f"{table}.tsv").exists()]:
        parser.error(f"{missing[0]} is missing: docs/accuracy.md says how to get the data")
    print("| table | features | measure | value |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for table, blocks in TRIALS:
            if f"{table} {blocks}".endswith(tuple(options.only)):
                for measure, value in run_trial(table, blocks, options, Path(scratch)):
                    print(f"| {table} | {blocks} | {measure} | {value} |", flush=True)


if __name__ == "__main__":
    main()
