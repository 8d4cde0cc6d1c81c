"""Fits the path from name to examples, which needs no image that is known to lack a label.

    logit = (1 - w) * name logit + w * detector logit

The detector is linear discriminant analysis of a label's examples against the rest of the collection. Its weight `w`
is 0 with no example and grows with their number, faster if the examples do not bear the name out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray, logit, make_row_slices, normalize_rows
from tagloom.model.few_shot import FewShotClassifier
from tagloom.model.space import FeatureSpace
from tagloom_training.fitting.tasks import run_local_tasks
from tagloom_training.methods.names import estimate_name_reliability
from tagloom_training.methods.targets import Targets, sample_rows

type NamePredictor = Callable[[IntArray], FloatArray]
"""Rows of the collection -> rows x labels probabilities from the names alone."""

_MAX_ROWS, _MAX_CELLS = 5_000, 20_000_000
_MIN_ROWS = 500
_BLOCK_CELLS = 1_000_000
_MAX_FEEDBACK_POINTS = 500
_NAME_BATCH_ROWS = 256
_TYPICAL_DEVIATION = 0.05
"""Of a whitened cosine between unrelated images."""


@dataclass(frozen=True)
class FewShotSettings:
    """Chosen on episodes of 1 to 50 examples, drawn from the training rows of the collections in docs/accuracy.md."""

    covariance_floor: float | FloatArray = 0.02
    """Only directions with more variance than this, of a total of 1, are whitened. It may differ by feature."""
    prior_similarity: float = 0.19
    """The expected whitened cosine of two images that share a label, until its examples measure it."""
    prior_similarity_count: float = 1.0
    max_weight: float = 0.7
    """The detector's weight beside a meaningful name, with very many examples."""
    half_weight_count: float = 6.0
    max_pseudo_count: float = 1.25
    """The images that a name accepts count as at most this many examples in all."""
    slope: float = 10.0
    """The detector's logit rises by this much from an ordinary image to a typical example."""
    midpoint: float = 0.62
    """Even odds, on a scale from 0 for an ordinary image to 1 for a typical example."""
    min_separation: float = 1.9
    """A typical example counts as at least this many times as far from an ordinary image as chance explains."""
    named_slope: float = 5.5
    """With `named_midpoint`: `slope` and `midpoint` beside a meaningful name."""
    named_midpoint: float = 0.52
    name_separation: float = 0.7
    """`min_separation` for the point of even odds on the name's own logit."""
    half_shift_count: float = 5.0
    """With this many examples, that point moves halfway to their mean."""
    rejection_logit: float = -5.0
    rejection_noise: float = 0.3
    typical_name_logit: float = -7.5
    """With `typical_name_deviation`, a name's score on unrelated images, for collections too small to measure it."""
    typical_name_deviation: float = 2.5
    typical_name_count: float = 10.0
    typical_frequency: float = 0.4
    """Sets how high a meaningful name is expected to score on its examples: a higher value expects less."""
    common_word_count: float = 6.0
    """This many examples that contradict a common word halve its reliability."""


def create_token_settings(space: FeatureSpace, block_weights: Mapping[str, float]) -> FewShotSettings:
    """Return the settings for a `space` that has pooled words.

    Names scored with tokens are better, and so keep their weight for longer. Tuning can give the pooled words most of
    the space, which suits many examples but not a few: dividing the floor by a block's change of weight makes the
    detectors those of a space with `block_weights`.
    """
    total, blocks = sum(block_weights.values()), sorted(space.blocks.items())
    ratios = [np.full(len(scaling.mean), scaling.weight * total / block_weights[name]) for name, scaling in blocks]
    floors = np.concatenate(ratios, dtype=np.float32) * FewShotSettings.covariance_floor
    return FewShotSettings(covariance_floor=floors, half_weight_count=10.0)


class _LabelBlock(NamedTuple):
    """Sample rows x some of the labels. Fitting a block at a time bounds the memory of its temporary arrays."""

    examples: FloatArray
    is_unknown: BoolArray
    name_probabilities: FloatArray
    name_logits: FloatArray


class FewShotFitter:
    """Fits every label at once, on a sample of the collection that favors the examples of rare labels.

    Args:
        vectors: `F`, images x features.
        targets: Every label's examples and rejections.
        predict_names: Without an encoder, `None`.
        is_common_word: For each label, whether the starter knows its name.
    """

    def __init__(
        self,
        vectors: FloatArray,
        targets: Targets,
        predict_names: NamePredictor | None,
        is_common_word: BoolArray,
        seed: int,
        settings: FewShotSettings | None = None,
    ) -> None:
        self.settings, random = settings or FewShotSettings(), np.random.default_rng(seed)
        max_rows = int(np.clip(_MAX_CELLS // targets.label_count, _MIN_ROWS, _MAX_ROWS))
        labeled = sample_rows([targets], max_rows, random)
        unlabeled = random.permutation(np.flatnonzero(~targets.informative))
        rejected = random.permutation(np.flatnonzero(np.diff(targets.feedback.indptr)))[: max_rows // 2]
        self.rows = np.unique(np.r_[labeled, rejected, unlabeled[: max(max_rows - len(labeled), max_rows // 5)]])
        self.vectors, self.targets = vectors[self.rows], targets.select_rows(self.rows)
        self._predict_names, self._is_common_word = predict_names, is_common_word
        self.name_probabilities: FloatArray = np.zeros(self.targets.present.shape, np.float32)
        if predict_names:
            batches = make_row_slices(len(self.rows), 1, cells=_NAME_BATCH_ROWS)
            self.name_probabilities = np.vstack(
                run_local_tasks([partial(predict_names, self.rows[x]) for x in batches])
            )
        covariance = self.vectors.T @ self.vectors / len(self.rows)
        covariance[np.diag_indices_from(covariance)] += self.settings.covariance_floor
        whitened = self.vectors @ np.linalg.inv(covariance)
        self._lengths = np.sqrt(np.vecdot(whitened, self.vectors).clip(1e-6))
        # `vectors @ detectors[i]` is about the whitened cosine with image i.
        self._detectors = whitened / (self._lengths * self._lengths.mean())[:, None]

    def get_name_probabilities(self, rows: IntArray) -> FloatArray:
        """Return rows x labels, for any `rows` of the collection."""
        indices = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        probabilities: FloatArray = self.name_probabilities[indices]
        is_missing = self.rows[indices] != rows
        if self._predict_names is not None and is_missing.any():
            probabilities[is_missing] = self._predict_names(rows[is_missing])
        return probabilities

    def fit(self, training_mask: BoolArray | None = None) -> tuple[FewShotClassifier, FloatArray]:
        """Return the classifier and each name's reliability, from the collection's rows in `training_mask`."""
        is_used = np.ones(len(self.rows), dtype=bool) if training_mask is None else training_mask[self.rows]
        blocks = make_row_slices(self.targets.label_count, len(self.rows), cells=_BLOCK_CELLS)
        reliability = self._estimate_reliability(blocks, is_used)
        parts = [
            self._fit_labels(
                self._select_labels(labels, is_used), reliability[labels], int(is_used.sum()), training_mask is None
            )
            for labels in blocks
        ]
        classifier = FewShotClassifier(*(np.hstack(arrays, dtype=np.float32) for arrays in zip(*parts, strict=True)))
        examples = csr_array(self.targets.present.multiply(is_used[:, None]).T)
        examples.eliminate_zeros()
        self._apply_rejections(classifier, examples, is_used)
        return classifier, reliability

    def _select_labels(self, labels: slice, is_used: BoolArray) -> _LabelBlock:
        examples = self.targets.present[:, labels].toarray() * is_used[:, None]
        is_unknown = is_used[:, None] & (examples == 0) & (self.targets.feedback[:, labels].toarray() == 0)
        probabilities = self.name_probabilities[:, labels]
        return _LabelBlock(examples, is_unknown, probabilities, logit(probabilities))

    def _fit_labels(
        self, block: _LabelBlock, reliability: FloatArray, row_count: int, is_served: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the first fields of `FewShotClassifier`. Only a served one needs its `example_cosines`."""
        settings, (examples, is_unknown, name_probabilities, name_logits) = self.settings, block
        counts = examples.sum(axis=0)

        # Images that a reliable name accepts are further, weaker examples, and are left out of the background.
        beliefs = reliability * name_probabilities * is_unknown
        pseudo_examples = np.square(beliefs)
        pseudo_examples *= settings.max_pseudo_count / (pseudo_examples.sum(axis=0) + settings.max_pseudo_count)
        members = examples + pseudo_examples
        totals = np.maximum(members.sum(axis=0), 1)
        directions = self._detectors.T @ members / totals
        scores = self.vectors @ directions
        background = is_unknown - beliefs
        ordinary = _compute_moments(scores, background, 0, _TYPICAL_DEVIATION, 1)[0]
        # The lower half gives the spread, because the upper half holds the label's untagged images.
        deviations = np.hypot(
            *_compute_moments(scores - ordinary, background * (scores < ordinary), 0, _TYPICAL_DEVIATION, 1)
        )

        # Each example's score with its own term left out shows what a new image with the label will score.
        self_scores = (self._lengths / self._lengths.mean()) @ np.square(members) / totals
        left_out_sums = (members * scores).sum(axis=0) - self_scores
        measured_counts = members.sum(axis=0) - np.square(members).sum(axis=0) / totals
        prior_count = settings.prior_similarity_count
        typical = (left_out_sums + prior_count * settings.prior_similarity) / (measured_counts + prior_count)
        frequencies = (counts + beliefs.sum(axis=0) + 1) / (row_count + settings.typical_name_count)
        # sqrt(-2 log f) is about the normal quantile above which a fraction f of unrelated images lie.
        chance = np.sqrt(-2 * np.log(frequencies)) * (1 - frequencies)
        gaps = np.maximum(typical - ordinary, settings.min_separation * chance * deviations)

        # A name can rank well and still score its examples too low. Even odds then move down toward them.
        name_means, name_deviations = self._describe_names(name_logits, background)
        example_logits = (examples * name_logits).sum(axis=0) / np.maximum(counts, 1)
        name_midpoints = np.maximum(example_logits, name_means + settings.name_separation * chance * name_deviations)
        name_shifts = np.maximum(-name_midpoints, 0) * counts / (counts + settings.half_shift_count)

        growth = settings.max_weight * counts / (counts + settings.half_weight_count)
        named_gains, unnamed_gains = reliability * growth * settings.named_slope, (1 - reliability) * settings.slope
        gains = (named_gains + unnamed_gains) / gaps
        offsets = named_gains * settings.named_midpoint + unnamed_gains * settings.midpoint
        name_slopes = reliability * (1 - growth)
        cosines = (examples * (self.vectors @ normalize_rows(directions.T).T)).max(axis=0) if is_served else 0 * counts
        return directions * gains, name_slopes * name_shifts - gains * ordinary - offsets, name_slopes, cosines

    def _describe_names(self, name_logits: FloatArray, background: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the mean and deviation of each name's logit, given rows x labels `background` weights."""
        settings = self.settings
        prior = settings.typical_name_logit, settings.typical_name_deviation, settings.typical_name_count
        return _compute_moments(name_logits, background, *prior)

    def _estimate_reliability(self, blocks: list[slice], is_used: BoolArray) -> FloatArray:
        """Return each name's probability of being meaningful: it is high on the examples, absolutely or relatively."""
        settings = self.settings
        if self._predict_names is None:
            return np.zeros(self.targets.label_count, dtype=np.float32)

        def measure_examples(block: _LabelBlock) -> FloatArray:
            counts = block.examples.sum(axis=0)
            means, deviations = self._describe_names(
                block.name_logits, block.is_unknown * (1 - block.name_probabilities)
            )
            logits, probabilities = (
                (block.examples * x).sum(axis=0) / np.maximum(counts, 1)
                for x in (block.name_logits, block.name_probabilities)
            )
            return np.array([counts, (logits - means) / deviations, 2 * probabilities])

        counts, z_scores, support = np.hstack([measure_examples(self._select_labels(x, is_used)) for x in blocks])
        reliability = estimate_name_reliability(z_scores, counts, np.full_like(counts, settings.typical_frequency))
        # A few atypical examples do not overrule a common word.
        support = np.maximum(support, self._is_common_word / (1 + (counts / settings.common_word_count) ** 2))
        return np.where(counts > 0, np.maximum(reliability, support.clip(max=1)), np.float32(1))

    def _apply_rejections(self, classifier: FewShotClassifier, examples: csr_array, is_used: BoolArray) -> None:
        """Add a ridge regression that lowers each rejected image to `rejection_logit` and holds the examples still."""
        rejections = csr_array((self.targets.feedback < 0).multiply(is_used[:, None]).T)
        rejections.eliminate_zeros()
        for label in np.flatnonzero(np.diff(rejections.indptr)):
            rejected, kept = (
                (rows := cells[[label]].indices)[:: len(rows) // _MAX_FEEDBACK_POINTS + 1]
                for cells in (rejections, examples)
            )
            logits = self.vectors[rejected] @ classifier.coefficients[:, label] + classifier.intercepts[label]
            logits += classifier.name_slopes[label] * logit(self.name_probabilities[rejected, label])
            residuals = np.r_[np.minimum(self.settings.rejection_logit - logits, 0), np.zeros(len(kept))]
            detectors = self._detectors[rows := np.r_[rejected, kept]]
            system = self.vectors[rows] @ detectors.T + self.settings.rejection_noise * np.eye(len(rows))
            classifier.coefficients[:, label] += np.linalg.solve(system, residuals) @ detectors


def _compute_moments(
    values: FloatArray, weights: FloatArray, prior_mean: float, prior_deviation: float, prior_count: float
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean and deviation of each column, with a prior that is worth `prior_count` rows."""
    totals, weighted = weights.sum(axis=0) + prior_count, weights * values
    means = (weighted.sum(axis=0) + prior_count * prior_mean) / totals
    squares = ((weighted * values).sum(axis=0) + prior_count * (prior_mean**2 + prior_deviation**2)) / totals
    return means, np.sqrt((squares - means**2).clip(1e-6))
