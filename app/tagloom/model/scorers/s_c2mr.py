"""Scoring with S-C2MR (Qi et al. 2012, eq. 17)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tagloom.arrays import FloatArray, sigmoid
from tagloom.model.scorers.base import PhotoMerger, ScorerInputs


@dataclass(frozen=True)
class LinearScorer:
    """One linear classifier for each label."""

    is_bounded: ClassVar = True

    coefficients: FloatArray
    """`W`: features x labels."""
    intercepts: FloatArray

    def export(self, merger: PhotoMerger) -> Self:
        return replace(self, coefficients=merger.remove_photos(self.coefficients))

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels: `g(F W + b)`."""
        return sigmoid(inputs.vectors @ self.coefficients + self.intercepts)
