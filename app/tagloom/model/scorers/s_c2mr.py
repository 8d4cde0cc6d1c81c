"""Scoring with S-C2MR (Qi et al. 2012, eq. 17)."""

from dataclasses import dataclass
from typing import ClassVar

from tagloom.arrays import FloatArray, sigmoid
from tagloom.model.scorers.base import ScorerInputs


@dataclass(frozen=True)
class LinearScorer:
    """One linear classifier for each label."""

    stored_names: ClassVar = {"coefficients": "coefficients", "intercepts": "intercepts"}
    is_bounded: ClassVar = True

    coefficients: FloatArray
    """`W`: features x labels."""
    intercepts: FloatArray

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels: `g(F W + b)`."""
        return sigmoid(inputs.vectors @ self.coefficients + self.intercepts)
