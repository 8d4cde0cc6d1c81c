"""Scoring with U-C2MR (Qi et al. 2012, eq. 11)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tagloom.arrays import FloatArray
from tagloom.model.scorers.base import PhotoMerger, ScorerInputs


@dataclass(frozen=True)
class LatentScorer:
    """The landmarks' latent vectors, and a linear map from them to the labels."""

    is_bounded: ClassVar = False

    latent: FloatArray
    """`X = U S`: landmarks x rank."""
    readout: FloatArray
    """rank x labels: `V'` for the tags, so that their scores are rows of `H`, and a classifier for each concept."""
    intercepts: FloatArray

    def embed(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x rank: the weighted mean of each image's neighbors' latent vectors."""
        return inputs.neighbors.average_rows(self.latent)

    def export(self, merger: PhotoMerger) -> Self:
        return replace(self, latent=merger.landmark_groups @ self.latent)

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels, on the scale of `A`."""
        scores: FloatArray = self.embed(inputs) @ self.readout + self.intercepts
        return scores
