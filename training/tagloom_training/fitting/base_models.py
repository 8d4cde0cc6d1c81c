"""Fits every registered method on the same rows, and scores validation folds with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.model.ensemble.refinement import RefinementContext
from tagloom.model.ensemble.stacking import BaseModelPredictions, BaseModels, LabelStatistics
from tagloom.model.scorers import Scorer, ScorerInputs
from tagloom_training.fitting.splits import Fold
from tagloom_training.fitting.tasks import run_tasks
from tagloom_training.methods import METHOD_SPECS, TrainingSet
from tagloom_training.methods.targets import Targets

_MAX_PROTOTYPE_ROWS = 5_000
_PROTOTYPE_EXAMPLE_WEIGHT = 0.6
"""An unlabeled image has its squared prediction as its weight, and an example about that of a confident one."""
_MIN_COOCCURRENCE = 0.02
_COOCCURRENCE_PSEUDO_COUNT = 3


@dataclass(frozen=True)
class FoldScores:
    """One fold's held-out rows, scored by base models that were fitted without them."""

    inputs: dict[str, dict[str, FloatArray]]
    """By label kind, then by stacker input name. Each broadcasts to rows x labels. They are most of a fit's
    memory, and so in float16."""
    context: RefinementContext
    cosines: FloatArray
    """rows x that fold's landmarks."""


def fit_base_models(
    data: TrainingSet, settings: Mapping[str, Any], *, parallel: bool = False
) -> tuple[BaseModels, RefinementContext]:
    """Fit each method in `settings`. Return the models, and the landmarks' labels that refinement reads."""
    graph, name_priors = data.graph, data.name_priors
    tasks = [partial(METHOD_SPECS[name].fit, data, method_settings) for name, method_settings in settings.items()]
    scorers = dict(zip(settings, run_tasks(tasks) if parallel else [task() for task in tasks], strict=True))
    statistics: dict[str, LabelStatistics] = {
        kind: LabelStatistics(
            columns.start, targets.counts, targets.priors, _compute_cooccurrence(targets), name_priors.get(kind)
        )
        for kind, targets, columns in data.list_kinds()
    }
    models = BaseModels(graph.landmarks, scorers, _fit_prototypes(data, scorers["kernel-ridge"]), statistics)
    landmark_labels = csr_array(hstack([kind.present for kind in graph.kinds], format="csr"))
    return models, RefinementContext(landmark_labels, (0.06, 0.3))


def score_fold(
    data: TrainingSet,
    fold: Fold,
    settings: Mapping[str, Any],
    input_names: Sequence[str],
    few_shot_probabilities: FloatArray,
) -> FoldScores:
    """Fit on the fold's training rows, and compute the named stacker inputs of its test rows."""
    models, context = fit_base_models(data.select_rows(fold.training_mask), settings)
    test = data.select_rows(fold.test_rows)
    predictions = BaseModelPredictions(
        models, models.create_inputs(test.vectors, test.embeddings, few_shot_probabilities)
    )
    inputs = {
        kind: {name: predictions.compute_inputs([name], kind)[0].astype(np.float16) for name in input_names}
        for kind in models.statistics
    }
    return FoldScores(inputs, context, predictions.inputs.points @ models.landmarks.points.T)


def _fit_prototypes(data: TrainingSet, scorer: Scorer) -> FloatArray:
    """Return the mean of each label's examples and of the unlabeled images that `scorer` predicts it for."""
    rows = np.flatnonzero(~data.annotated)
    rows = rows[:: len(rows) // _MAX_PROTOTYPE_ROWS + 1]
    sums = data.present.T @ data.vectors
    if len(rows):
        embeddings = None if data.embeddings is None else data.embeddings[rows]
        inputs = ScorerInputs(data.vectors[rows], data.graph.landmarks, embeddings, data.name_priors)
        sums = _PROTOTYPE_EXAMPLE_WEIGHT * sums + (scorer.predict(inputs).clip(0, 1) ** 2).T @ inputs.vectors
    directions, sample = normalize_rows(sums).T, data.vectors[:: len(data.vectors) // _MAX_PROTOTYPE_ROWS + 1]
    deviations = np.sqrt(np.square(sample @ directions).mean(axis=0))
    prototypes: FloatArray = directions / (deviations + 0.01)
    return prototypes


def _compute_cooccurrence(targets: Targets) -> csr_array:
    present = targets.present[targets.annotated]
    pairs = csr_array(present.T @ present)
    counts = pairs.diagonal()
    fractions = csr_array(diags_array(1 / (counts + _COOCCURRENCE_PSEUDO_COUNT)) @ (pairs - diags_array(counts)))
    fractions.data[fractions.data < _MIN_COOCCURRENCE] = 0
    fractions.eliminate_zeros()
    return fractions
