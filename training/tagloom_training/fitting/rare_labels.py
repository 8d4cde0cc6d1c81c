"""Calibrates the labels that have a few examples and are outside the ensemble.

The few-shot classifier assumes that its examples were chosen to teach a label. Among many annotated images, a keyword
with so few examples is more often an aside, such as the country in which one tiger was photographed.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from tagloom.arrays import FloatArray, logit, softplus
from tagloom.model.few_shot import FewShotClassifier
from tagloom_training.fitting.few_shot import FewShotFitter
from tagloom_training.fitting.splits import Split
from tagloom_training.fitting.vocabulary import MIN_TAUGHT_COUNT

_MAX_FOLDS = 2
_MIN_LOGIT = -3
"""Lower scores are never accepted, and are so many that they would decide the fit."""
_PRIOR_SLOPE, _PRIOR_INTERCEPT, _PRIOR_WEIGHT = 0.3, -2.5, 4.0
"""For a collection without rare labels to measure: about what the tags of the collections in docs/accuracy.md earn."""


def calibrate_rare_labels(
    classifier: FewShotClassifier, fitter: FewShotFitter, split: Split, weights: FloatArray
) -> FewShotClassifier:
    """Move each label's logit toward what rare labels earn on held-out rows, by its share in `weights` (0 to 1)."""
    if not weights.any():
        return classifier
    logits, truth = [], []
    for fold in split.folds[:_MAX_FOLDS]:
        counts = fold.training_mask[fitter.rows].astype(np.float32) @ fitter.targets.present
        rows = np.flatnonzero(np.isin(fitter.rows, fold.test_rows))
        scores = logit(fitter.fit(fold.training_mask)[0].predict(fitter.vectors[rows], fitter.name_probabilities[rows]))
        is_used = (scores > _MIN_LOGIT) & (counts > 0) & (counts < MIN_TAUGHT_COUNT)
        logits.append(scores[is_used])
        truth.append(fitter.targets.present[rows].toarray()[is_used])
    slope, intercept = _fit_sigmoid(np.concatenate(logits).astype(np.float64), np.concatenate(truth))
    gains = (1 + weights * (slope - 1)).astype(np.float32)
    return replace(
        classifier,
        coefficients=classifier.coefficients * gains,
        intercepts=(classifier.intercepts * gains + weights * intercept).astype(np.float32),
        name_slopes=classifier.name_slopes * gains,
    )


def _fit_sigmoid(logits: FloatArray, truth: FloatArray) -> tuple[float, float]:
    """Return Platt's slope and intercept. The bounds keep the ranking, and never raise a confident score."""
    prior = np.array([_PRIOR_SLOPE, _PRIOR_INTERCEPT])

    def compute_loss(parameters: FloatArray) -> float:
        calibrated = parameters[0] * logits + parameters[1]
        return float(
            (softplus(calibrated) - truth * calibrated).sum() + _PRIOR_WEIGHT * ((parameters - prior) ** 2).sum()
        )

    slope, intercept = minimize(compute_loss, prior, bounds=[(0.2, 1), (None, 0)]).x
    return float(slope), float(intercept)
