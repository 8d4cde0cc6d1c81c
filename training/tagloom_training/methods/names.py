"""Fits the name prior, and learns for each label whether its name describes its images."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray
from tagloom.model.names import NamePrior
from tagloom_training.methods.targets import Targets

_MAX_CELLS = 5_000_000
_MIN_SAMPLE_ROWS = 1_000

# These were chosen on held-out training rows of the collections in docs/accuracy.md.
_SHARPNESS = 1.2
_RIVAL_WEIGHT = 20.0
_CENTERING_PSEUDO_LABELS = 10
"""The mean text vector is removed only as far as a vocabulary is large enough to estimate it."""
_POOLED_VARIANCE_WEIGHT = 0.2
"""A name that fits no image varies little. Pooling keeps its noise from being scaled to unit variance."""
_POOLED_FREQUENCY_WEIGHT = 0.3
_EM_STEPS = 30


def fit_name_prior(embeddings: FloatArray, texts: FloatArray, targets: Targets) -> NamePrior:
    """Standardise each name over all images, labeled or not, and check it against the label's examples.

    Args:
        embeddings: images x embedding size.
        texts: labels x embedding size.
        targets: The labels of one kind.
    """
    sample = embeddings[:: -(-len(embeddings) // max(_MIN_SAMPLE_ROWS, _MAX_CELLS // len(texts)))]
    directions = (texts - texts.sum(axis=0) / (len(texts) + _CENTERING_PSEUDO_LABELS)).T
    cosines = sample @ directions
    variances = cosines.var(axis=0)
    deviations = np.sqrt(variances + _POOLED_VARIANCE_WEIGHT * (variances.mean() - variances) + 1e-8)
    directions, offsets = directions / deviations, -cosines.mean(axis=0) / deviations

    # A suggestion in an otherwise unlabeled image was selected for fitting the name, so it is no evidence for it.
    examples = csr_array(targets.present.multiply(targets.annotated[:, None]))
    counts = examples.sum(axis=0)
    mean_scores = np.vecdot(examples.T @ embeddings, directions.T) / np.maximum(counts, 1) + offsets * (counts > 0)
    reliability = estimate_name_reliability(mean_scores, counts, targets.priors)
    # A small trial scale keeps the softmax under its cap of 1.
    trial = NamePrior(texts, directions, offsets, np.full_like(offsets, 1e-3), reliability, _SHARPNESS, _RIVAL_WEIGHT)
    fractions = trial.compute_means((cosines - cosines.mean(axis=0)) / deviations).mean(axis=0) / trial.scales
    frequencies = targets.priors + _POOLED_FREQUENCY_WEIGHT * (targets.priors.mean() - targets.priors)
    return replace(trial, scales=frequencies / fractions)


def estimate_name_reliability(mean_scores: FloatArray, counts: FloatArray, priors: FloatArray) -> FloatArray:
    """Return the probability that each name is meaningful, from the mean z-score of its label's examples.

    A mixture of two Gaussians is fitted by EM across the labels. A meaningless name scores about 0 on its examples.
    A meaningful one scores a fraction, `strength`, of the highest mean that a label of its frequency can reach. If
    the names are codes, the whole vocabulary loses reliability. A label with no example gets the mixture weight.
    """
    counts, has_examples = np.maximum(counts, 1), counts > 0
    max_scores = np.minimum(np.sqrt(-2 * np.log(priors)) * (1 - priors), 3)
    # A label's examples resemble each other, so only part of the variance of their mean falls with their count.
    null_variance = (0.35 + 0.65 / counts) * (1 - priors) + 0.01
    variance = (0.25 * max_scores) ** 2 + 1.2 / counts
    mixture_weight, strength = 0.7, 0.7
    for _ in range(_EM_STEPS):
        meaningless = -(mean_scores**2) / (2 * null_variance) - np.log(null_variance) / 2
        meaningful = -(np.minimum(mean_scores - strength * max_scores, 0) ** 2) / (2 * variance) - np.log(variance) / 2
        odds = np.exp(np.clip(meaningful - meaningless, -30, 30)) * mixture_weight / (1 - mixture_weight)
        reliability = np.where(has_examples, odds / (1 + odds), mixture_weight)
        mixture_weight = min(float(reliability[has_examples].sum() + 1) / int(has_examples.sum() + 2), 0.95)
        weights = reliability * has_examples * max_scores / variance
        # The start value 0.7 is a prior of weight 10. The lower bound keeps the two components apart.
        strength = max((weights @ mean_scores + 7) / (weights @ max_scores + 10), 0.45)
    return reliability.astype(np.float32)
