"""Fits every registered method on the same rows, and scores validation folds with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from tagloom.arrays import FloatArray
from tagloom.model.ensemble.refinement import RefinementContext
from tagloom.model.ensemble.stacking import BaseModelPredictions, BaseModels, LabelStatistics
from tagloom_training.fitting.splits import Fold
from tagloom_training.fitting.tasks import run_tasks
from tagloom_training.methods import METHOD_SPECS, TrainingSet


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
        kind: LabelStatistics(columns.start, targets.counts, targets.priors, csr_array((0, 0)), name_priors.get(kind))
        for kind, targets, columns in data.list_kinds()
    }
    models = BaseModels(graph.landmarks, scorers, np.zeros((data.vectors.shape[1], 0), np.float32), statistics)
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
    inputs: dict[str, dict[str, FloatArray]] = {
        kind: {name: predictions.compute_inputs([name], kind)[0].astype(np.float16) for name in input_names}
        for kind in models.statistics
    }
    return FoldScores(inputs, context, predictions.inputs.points @ models.landmarks.points.T)
