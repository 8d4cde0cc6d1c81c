"""Cross-validates the base models, and calibrates the ensemble on their held-out scores."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, make_row_slices, sigmoid
from tagloom.labels import Label
from tagloom.model import HeldOutPredictions, Model
from tagloom.model.ensemble.ensemble import Calibration, Ensemble, NoveltyDetector, compute_min_distances
from tagloom.model.scorers import LatentScorer
from tagloom.progress import ProgressCallback
from tagloom_training.fitting.base_models import fit_base_models, score_fold
from tagloom_training.fitting.cards import choose_thresholds
from tagloom_training.fitting.few_shot import FewShotFitter
from tagloom_training.fitting.refinement import RefinementFitter, select_audit_cells
from tagloom_training.fitting.splits import Fold, Split
from tagloom_training.fitting.stacking import calibrate_method, estimate_completeness, list_stacker_inputs
from tagloom_training.fitting.tasks import run_local_tasks, run_tasks
from tagloom_training.fitting.tuning import Hyperparameters
from tagloom_training.methods import TrainingSet
from tagloom_training.methods.targets import sample_rows

_MAX_REFERENCES = 2_000
_MIN_ROWS_TO_REUSE = 1_000
_MAX_CHANGED_FRACTION = 0.02


def cross_validate(
    data: TrainingSet,
    novelty_vectors: FloatArray,
    split: Split,
    hyperparameters: Hyperparameters,
    few_shot_fitter: FewShotFitter,
    label_weights: FloatArray,
    identities: Sequence[str],
    excluded_inputs: Collection[str],
    progress: ProgressCallback,
) -> tuple[Ensemble, HeldOutPredictions]:
    """Fit the base models on each fold and on all rows, then learn from the folds how to combine and calibrate.

    The held-out predictions are those of the served model: they include the correction for omitted tags, the novelty
    multiplier, and the few-shot classifier, which has a weight of `1 - label_weights`.
    """
    progress("Fitting", 1, 3)
    settings = hyperparameters.methods
    input_names = list_stacker_inputs(settings, has_names=data.texts is not None, excluded=excluded_inputs)
    all_names = list(dict.fromkeys(name for names in input_names.values() for name in names))
    label_count = len(label_weights)

    def predict_few_shot(fold: Fold) -> tuple[FloatArray, FloatArray]:
        classifier, _ = few_shot_fitter.fit(fold.training_mask)
        by_name = few_shot_fitter.get_name_probabilities(fold.test_rows)
        by_examples = classifier.predict(data.vectors[fold.test_rows], by_name)
        return by_name[:, :label_count].copy(), by_examples[:, :label_count].copy()

    name_parts, few_shot_parts = zip(*run_local_tasks([partial(predict_few_shot, x) for x in split.folds]), strict=True)
    tasks: list[partial[Any]] = [
        partial(score_fold, data, fold, settings, all_names, few_shot_probabilities)
        for fold, few_shot_probabilities in zip(split.folds, few_shot_parts, strict=True)
    ]
    (base_models, context), *folds = run_tasks([partial(fit_base_models, data, settings), *tasks])

    progress("Fitting", 2, 3)
    test = data.select_rows(split.rows)
    calibration_tasks = {
        (method, kind): partial(
            calibrate_method,
            [{name: fold.inputs[kind][name] for name in names} for fold in folds],
            names,
            targets,
            split.groups,
            is_blend=method == "blend",
            seed=data.seed,
        )
        for method, names in input_names.items()
        for kind, targets, _ in test.list_kinds()
    }
    fitted = dict(zip(calibration_tasks, run_tasks(list(calibration_tasks.values())), strict=True))
    probabilities = {m: np.hstack([fitted[m, kind][1] for kind, _, _ in test.list_kinds()]) for m in input_names}
    networks = {key: network for key, (network, _) in fitted.items()}
    del calibration_tasks, fitted
    folds = [replace(fold, inputs={}) for fold in folds]
    refinement_fitter = RefinementFitter(test, folds, probabilities["blend"])
    refinements = refinement_fitter.fit_networks()
    plausibility = refinement_fitter.predict_plausibility(refinements)

    calibrations: dict[str, Calibration] = {}
    for kind, targets, columns in test.list_kinds():
        # Concepts are complete. Without an encoder, confident predictions are too often wrong to reveal omissions.
        can_estimate = kind == "tag" and data.embeddings is not None
        completeness = estimate_completeness(probabilities["blend"][:, columns], targets) if can_estimate else 1.0
        kind_networks = {method: networks[method, kind] for method in input_names}
        calibrations[kind] = Calibration(kind_networks, refinements.get(kind), completeness)
    novelty, inliers = _fit_novelty_detector(data, novelty_vectors, split)
    ensemble = Ensemble(base_models, calibrations, context, novelty, label_weights)
    served_inputs = inliers, np.vstack(name_parts), np.vstack(few_shot_parts)

    def adjust_in_place(scores: FloatArray) -> None:
        for rows in make_row_slices(len(scores), label_count, cells=200_000):
            scores[rows] = ensemble.adjust_probabilities(scores[rows], *(values[rows] for values in served_inputs))

    run_local_tasks([partial(adjust_in_place, scores) for scores in (plausibility, *probabilities.values())])

    # Each half of the rows is judged by thresholds that were chosen on the other half.
    halves, thresholds = (split.groups % 2).astype(np.uint8), np.zeros((2, label_count), dtype=np.float32)
    for half, (_, targets, columns) in product((0, 1), test.list_kinds()):
        rows = targets.annotated & (halves != half)
        scores, truth = probabilities["blend"][rows, columns], targets.present[rows].toarray() > 0
        thresholds[half, columns] = choose_thresholds(scores, truth, label_weights[columns])

    latent_scorer = base_models.scorers["u-c2mr"]
    assert isinstance(latent_scorer, LatentScorer)
    digests = np.array([identities[row] for row in split.rows], dtype=np.bytes_)
    held_out = HeldOutPredictions(
        digests=digests.view(np.uint8).reshape(len(digests), -1),
        probabilities={method: scores.astype(np.float16) for method, scores in probabilities.items()},
        present=test.present,
        listed={kind: targets.annotated for kind, targets, _ in test.list_kinds()},
        plausibility=select_audit_cells(plausibility, test.present),
        latent=latent_scorer.embed(base_models.create_inputs(test.vectors, None)).astype(np.float16),
        halves=halves,
        thresholds=thresholds,
    )
    return ensemble, held_out


def reuse_validation(
    data: TrainingSet,
    novelty_vectors: FloatArray,
    hyperparameters: Hyperparameters,
    identities: Sequence[str],
    labels: Sequence[Label],
    previous: Model,
) -> tuple[Ensemble, HeldOutPredictions] | None:
    """Refit every method, but keep the calibration of `previous`. Return `None` if too much has changed.

    Changes are counted from the last validation, not the last version, so small edits add up to a new validation.
    """
    ensemble, held_out = previous.weights.ensemble, previous.load_held_out()
    if ensemble is None or held_out is None or len(held_out.hashes) < _MIN_ROWS_TO_REUSE:
        return None
    if [card.label for card in previous.labels[: ensemble.label_count]] != labels:
        return None
    _, kept, rows = np.intersect1d(held_out.hashes, identities, return_indices=True)
    kept = np.sort(kept[abs(held_out.present[kept] - data.present[rows]).sum(axis=1) == 0])
    current, validated = count_sizes(data, len(kept)), hyperparameters.validated_on
    scales = validated | {"answers": validated["labels"], "seed": 0}
    if any(abs(current[name] - validated[name]) > _MAX_CHANGED_FRACTION * scales[name] for name in validated):
        return None
    base_models, context = fit_base_models(data, hyperparameters.methods, parallel=True)
    novelty = replace(ensemble.novelty, references=novelty_vectors[_sample_references(data)])
    return replace(ensemble, base_models=base_models, context=context, novelty=novelty), HeldOutPredictions(
        held_out.digests[kept],
        {method: scores[kept] for method, scores in held_out.probabilities.items()},
        csr_array(held_out.present[kept]),
        {kind: annotated[kept] for kind, annotated in held_out.listed.items()},
        csr_array(held_out.plausibility[kept]),
        held_out.latent[kept],
        held_out.halves[kept],
        held_out.thresholds,
    )


def count_sizes(data: TrainingSet, held_out_count: int) -> dict[str, int]:
    """Return the sizes by which `reuse_validation` measures change."""
    return {
        "images": len(data.vectors),
        "held_out_images": held_out_count,
        "labels": data.present.nnz,
        "answers": sum(kind.feedback.nnz for kind in data.kinds),
        "seed": data.seed,
    }


def _sample_references(data: TrainingSet) -> IntArray:
    return sample_rows(data.kinds, _MAX_REFERENCES, np.random.default_rng(data.seed))


def _fit_novelty_detector(data: TrainingSet, vectors: FloatArray, split: Split) -> tuple[NoveltyDetector, FloatArray]:
    """Set the limit slightly past the distance within which 99% of held-out images have a reference.

    Also return the held-out rows' inlier probabilities.
    """
    rows = _sample_references(data)
    distances = [
        compute_min_distances(vectors[fold.test_rows], vectors[rows[fold.training_mask[rows]]]) for fold in split.folds
    ]
    median, quantile = np.quantile(np.concatenate(distances), [0.5, 0.99]).tolist()
    spread = max(quantile - median, 0.05)
    # The margin grows for small samples, whose high quantile underestimates the population's. The scale puts the
    # median image at a logit of 9 or more.
    max_distance = max(quantile + spread * (0.05 + 6 / len(split.rows) ** 0.75), 0.3)
    detector = NoveltyDetector(vectors[rows], max_distance, spread / 9)
    return detector, sigmoid((max_distance - np.concatenate(distances)) / detector.scale)
