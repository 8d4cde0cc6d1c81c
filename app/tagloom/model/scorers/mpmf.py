"""Scoring with MPMF (Li et al. 2010, eq. 6): folding a new image into the factorisation."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from tagloom.arrays import FloatArray, make_row_slices, sigmoid
from tagloom.model.scorers.base import PhotoMerger, ScorerInputs
from tagloom.model.space import Neighbors

_MAX_CURVATURE = 0.08
"""An upper bound on the second derivative of a sigmoid's halved squared error, which gives a safe step size."""


@dataclass(frozen=True)
class MpmfScorer:
    """The factors that a new image is folded in against."""

    stored_names: ClassVar = {"words": "word_factors", "images": "image_factors", "links": "link_factors"}
    is_bounded: ClassVar = True

    word_factors: FloatArray
    """`W`: labels x rank."""
    image_factors: FloatArray
    """`P`: landmarks x rank."""
    link_factors: FloatArray
    """`Z`: landmarks x rank."""
    similarity_weight: float
    """`lambda_S`."""
    prior_weight: float
    fold_in_steps: int
    agreement_power: float
    """A neighbor's weight is multiplied by its mean probability for the known labels, to this power."""
    vote_weight: float
    """The weight of the neighbors' completed rows of `R`, in a geometric mean with the fold-in's own."""

    def weigh_neighbors(self, inputs: ScorerInputs) -> Neighbors:
        """Return the images' neighbors, with more weight on those whose factors give the known labels."""
        neighbors = inputs.neighbors
        if inputs.known_columns is None:
            return neighbors
        fitted = sigmoid(self.image_factors[neighbors.indices] @ self.word_factors[inputs.known_columns].T)
        agreement = np.log(fitted + 1e-3).mean(axis=2)
        return replace(neighbors, weights=neighbors.weights * np.exp(self.agreement_power * agreement))

    def fold_in(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x rank: the factors of new images, solved with all else fixed.

            min over p:  |1 - g(W_known p)|^2 + lambda_S |s - g(Z p)|^2 + prior |p - neighbors' mean P|^2

        The prior is centred on the neighbors, not on zero, because a few links cannot determine every coordinate.
        """
        neighbors = inputs.neighbors
        words = self.word_factors[:0] if inputs.known_columns is None else self.word_factors[inputs.known_columns]
        prior_means = self.weigh_neighbors(inputs).average_rows(self.image_factors)
        factors = prior_means.copy()
        for rows in make_row_slices(len(factors), neighbors.weights.shape[1] * factors.shape[1], cells=250_000):
            links, factor = self.link_factors[neighbors.indices[rows]], factors[rows]
            curvature = self.similarity_weight * np.square(links).sum(axis=(1, 2)) + np.square(words).sum()
            step_size = 1 / (self.prior_weight + _MAX_CURVATURE * curvature[:, None])
            for _ in range(self.fold_in_steps):
                link_slopes = compute_error_slope(sigmoid(np.matvec(links, factor)), neighbors.weights[rows])
                gradient = self.similarity_weight * np.vecmat(link_slopes, links)
                gradient += compute_error_slope(sigmoid(factor @ words.T), 1.0) @ words
                factor -= step_size * (gradient + self.prior_weight * (factor - prior_means[rows]))
        return factors

    def export(self, merger: PhotoMerger) -> Self:
        groups = merger.landmark_groups
        return replace(self, image_factors=groups @ self.image_factors, link_factors=groups @ self.link_factors)

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels: `g(W' p)`, smoothed by the neighbors' votes."""
        scores = sigmoid(self.fold_in(inputs) @ self.word_factors.T)
        if not self.vote_weight:
            return scores
        neighbors = self.weigh_neighbors(inputs)
        landmarks, indices = np.unique(neighbors.indices, return_inverse=True)
        completed = sigmoid(self.image_factors[landmarks] @ self.word_factors.T)
        votes = replace(neighbors, indices=indices).average_rows(completed)
        return np.asarray(scores ** (1 - self.vote_weight) * votes**self.vote_weight)


def compute_error_slope(fitted: FloatArray, target: FloatArray | float) -> FloatArray:
    """Return the derivative of `(target - g(x))^2 / 2` with respect to `x`, given `fitted = g(x)`."""
    slope: FloatArray = (fitted - target) * fitted * (1 - fitted)
    return slope
