"""MPMF, multi-correlation probabilistic matrix factorisation (Li et al. 2010, eq. 6).

    min over W, P, X, Z:  (|R - g(W' P)|^2 + lambda_C |C - g(W' X)|^2 + lambda_S |S - g(P' Z)|^2
                           + lambda (|W|^2 + |P|^2 + |X|^2 + |Z|^2)) / 2

Factors are stored as rows. The words are the concepts, then the tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, hstack

from tagloom.arrays import BoolArray, FloatArray, normalize_rows, sigmoid
from tagloom.model.scorers.mpmf import MpmfScorer, compute_error_slope
from tagloom_training.methods.base import MethodSpec, TrainingSet
from tagloom_training.methods.graph import NeighborGraph, build_similarity_matrix
from tagloom_training.methods.linear_algebra import compute_principal_directions
from tagloom_training.methods.targets import Targets, compute_cell_products, get_cell_rows, replace_values

# The weights and the learning rate were chosen on held-out training rows of Corel5k.
_ZERO_WEIGHT = 0.15
_LINK_ZERO_WEIGHT = 0.01
_MIN_CORRELATION = 0.05
_MIN_SAMPLED_COLUMNS, _MAX_SAMPLED_COLUMNS = 128, 384
_SAMPLED_LINKS = 64
_LINKS_PER_IMAGE = 10
_LEARNING_RATE = 0.07
_MOMENTUM_DECAY, _VARIANCE_DECAY = 0.8, 0.95
"""Adam's betas, shorter than the usual ones because a fit has only a few dozen steps."""
_FOLD_IN_STEPS = 6
_AGREEMENT_POWER = 3.0
_VOTE_WEIGHT = 0.5


@dataclass(frozen=True)
class MpmfSettings:
    """The weights of eq. 6, and the size of the fit."""

    correlation: float = 1.0
    """`lambda_C`."""
    similarity: float = 0.1
    """`lambda_S`."""
    shrinkage: float = 0.01
    """`lambda`."""
    fold_in_prior: float = 3.0
    rank: int = 64
    steps: int = 20


class Factors(NamedTuple):
    """`W`, `P`, `X` and `Z`, or their gradients."""

    words: FloatArray
    images: FloatArray
    contexts: FloatArray
    links: FloatArray


@dataclass(frozen=True)
class Relation:
    """A matrix to factorise: its stored cells, and zeros of a lower weight everywhere else in its `annotated` rows."""

    cells: csr_array
    annotated: BoolArray
    zero_weight: float
    sampled: int
    """About how many zeros of each row one gradient evaluates."""

    def compute_gradients(
        self, left: FloatArray, right: FloatArray, random: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return the gradients of half the weighted squared error of `g(left right')`, by `left` and by `right`.

        Every cell of an annotated row is first counted as a zero, and the stored cells then subtract that term. Rows
        and columns are split into random blocks, and only the blocks on the diagonal are visited: that is unbiased,
        reaches every row and column at every step, and is exact when one block holds them all.
        """
        fitted = sigmoid(compute_cell_products(self.cells, left, right))
        counted = self.annotated[get_cell_rows(self.cells)]
        slopes = (
            compute_error_slope(fitted, self.cells.data) - self.zero_weight * compute_error_slope(fitted, 0) * counted
        )
        errors = replace_values(self.cells, slopes)
        by_left, by_right = errors @ right, errors.T @ left

        block_count = max(1, -(-len(right) // self.sampled))
        rows, columns = random.permutation(np.flatnonzero(self.annotated)), random.permutation(len(right))
        left_blocks, right_blocks = _split_rows(left[rows], block_count), _split_rows(right[columns], block_count)
        slopes = sigmoid(left_blocks @ right_blocks.mT)
        slopes *= slopes - slopes * slopes  # The error slope for a target of 0.
        weight = self.zero_weight * block_count
        by_left[rows] += weight * _join_rows(slopes @ right_blocks, len(rows))
        by_right[columns] += weight * _join_rows(slopes.mT @ left_blocks, len(columns))
        return by_left, by_right


@dataclass(frozen=True)
class MpmfObjective:
    """`R` for each kind of word, `C` and `S`."""

    words: list[Relation]
    correlations: Relation
    similarities: Relation
    settings: MpmfSettings

    def compute_gradient(self, factors: Factors, random: np.random.Generator) -> Factors:
        """Return the gradient of eq. 6."""
        settings = self.settings
        by_words, by_contexts = self.correlations.compute_gradients(factors.words, factors.contexts, random)
        by_images, by_links = self.similarities.compute_gradients(factors.images, factors.links, random)
        by_words, by_images = settings.correlation * by_words, settings.similarity * by_images
        start = 0
        for relation in self.words:
            columns = slice(start, start := start + relation.cells.shape[1])
            from_images, from_words = relation.compute_gradients(factors.images, factors.words[columns], random)
            by_images += from_images
            by_words[columns] += from_words
        fit = (by_words, by_images, settings.correlation * by_contexts, settings.similarity * by_links)
        return Factors(*(slope + settings.shrinkage * factor for slope, factor in zip(fit, factors, strict=True)))


def compute_zero_weight(targets: Targets) -> float:
    """Return the weight of a missing word. It grows with the words' frequency, or the fit would be 1 everywhere."""
    return float(np.clip(4 * targets.priors.mean(), _ZERO_WEIGHT, 1))


def compute_word_correlations(kinds: Sequence[Targets]) -> csr_array:
    """Return `C`: `c_iq = N(i, q) / N(i)`. The weakest count as zeros, which keeps it sparse."""
    present = hstack([kind.present for kind in kinds], format="csr")
    correlations = csr_array(diags_array(1 / np.maximum(present.sum(axis=0), 1e-6)) @ (present.T @ present))
    correlations.data[correlations.data < _MIN_CORRELATION] = 0
    correlations.eliminate_zeros()
    return correlations


def build_objective(graph: NeighborGraph, settings: MpmfSettings) -> MpmfObjective:
    """Build the three relations of a graph's landmarks."""
    kinds = [kind for kind in graph.kinds if kind.label_count]
    correlations = compute_word_correlations(kinds)
    links = build_similarity_matrix(graph.neighbors, _LINKS_PER_IMAGE)
    links = csr_array(links.maximum(eye_array(links.shape[0], dtype=links.dtype)))
    return MpmfObjective(
        [
            Relation(kind.get_observed_cells(), kind.annotated, compute_zero_weight(kind), _get_sample_size(kind))
            for kind in kinds
        ],
        Relation(correlations, np.ones(correlations.shape[0], bool), _ZERO_WEIGHT, _MAX_SAMPLED_COLUMNS),
        Relation(links, np.ones(links.shape[0], bool), _LINK_ZERO_WEIGHT, _SAMPLED_LINKS),
        settings,
    )


def fit_mpmf(data: TrainingSet, settings: MpmfSettings) -> MpmfScorer:
    """Minimise eq. 6 with Adam, keeping one second moment for each row and decaying the step size linearly."""
    graph, random = data.graph, np.random.default_rng(data.seed)
    objective = build_objective(graph, settings)
    factors = _initialize_factors(graph, settings.rank, random)
    means = [np.zeros_like(factor) for factor in factors]
    squares = [np.zeros_like(factor[:, 0]) for factor in factors]
    for step in range(1, settings.steps + 1):
        bias_correction = (1 - _VARIANCE_DECAY**step) ** 0.5 / (1 - _MOMENTUM_DECAY**step)
        step_size = _LEARNING_RATE * min(1, 2 * (1 - step / (settings.steps + 1))) * bias_correction
        for factor, slope, mean, square in zip(
            factors, objective.compute_gradient(factors, random), means, squares, strict=True
        ):
            mean += (1 - _MOMENTUM_DECAY) * (slope - mean)
            square += (1 - _VARIANCE_DECAY) * (np.vecdot(slope, slope) / settings.rank - square)
            factor -= mean * (step_size / (np.sqrt(square) + 1e-8))[:, None]
    return MpmfScorer(
        factors.words,
        factors.images,
        factors.links,
        settings.similarity,
        settings.fold_in_prior,
        _FOLD_IN_STEPS,
        _AGREEMENT_POWER,
        _VOTE_WEIGHT,
    )


def _get_sample_size(targets: Targets) -> int:
    """Return how many zeros of each row a step visits. Half of them give the same held-out accuracy as all."""
    return min(max(-(-targets.label_count // 2), _MIN_SAMPLED_COLUMNS), _MAX_SAMPLED_COLUMNS)


def _initialize_factors(graph: NeighborGraph, rank: int, random: np.random.Generator) -> Factors:
    """Images start at their principal coordinates, and words among their images.

    The first coordinate starts every product at "absent". From a random start, the first steps push all products
    so far down that the sigmoid's gradient vanishes, and rare words never recover.
    """
    points = graph.landmarks.points
    present = hstack([kind.present for kind in graph.kinds], format="csr")
    images = (0.02 * random.standard_normal((len(points), rank))).astype(points.dtype)
    principal = points @ compute_principal_directions(points, rank - 1)
    images[:, 1 : 1 + principal.shape[1]] += 2 * normalize_rows(principal)
    words = (present.T @ images) * (1.2 / (present.sum(axis=0) + 1))[:, None]
    contexts, links = words.copy(), images.copy()
    words[:, 0], images[:, 0], contexts[:, 0], links[:, 0] = -2, 2, 1.5, -1.5
    return Factors(words, images, contexts, links)


def _split_rows(factor: FloatArray, block_count: int) -> FloatArray:
    """Return blocks x rows x rank, with the rows assigned in turn. The padding is zeros, which add to no gradient."""
    padded = np.concatenate([factor, np.zeros((-len(factor) % block_count, factor.shape[1]), factor.dtype)])
    return padded.reshape(-1, block_count, factor.shape[1]).swapaxes(0, 1)


def _join_rows(blocks: FloatArray, row_count: int) -> FloatArray:
    """The inverse of `_split_rows`."""
    return blocks.swapaxes(0, 1).reshape(-1, blocks.shape[2])[:row_count]


SPEC = MethodSpec(MpmfScorer, fit_mpmf, MpmfSettings(), {"shrinkage": 2.5, "similarity": 3})
