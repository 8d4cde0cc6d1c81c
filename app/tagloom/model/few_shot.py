"""The path from name to examples: each label's name score, corrected by a linear detector of its examples."""

from dataclasses import dataclass
from typing import ClassVar

from tagloom.arrays import FloatArray, logit, make_row_slices, sigmoid


@dataclass(frozen=True)
class FewShotClassifier:
    """`sigmoid(name_slope * logit(name probability) + F w + b)`. It needs no image that is known to lack the label."""

    stored_names: ClassVar = {"name_weights": "noisy_or_weights"}

    coefficients: FloatArray
    """features x labels."""
    intercepts: FloatArray
    name_slopes: FloatArray
    example_cosines: FloatArray
    """Each detector's highest cosine with one example, by which an export finds those that reveal a photo."""
    noisy_or_weights: FloatArray | None = None
    """Format 1 combined the detector with this multiple of the name's probability by a noisy OR."""

    def predict(self, vectors: FloatArray, name_probabilities: FloatArray) -> FloatArray:
        """Return images x labels probabilities, given `F` and the names' images x labels probabilities."""
        probabilities: FloatArray = vectors @ self.coefficients
        for rows in make_row_slices(len(vectors), len(self.intercepts), cells=500_000):
            logits = probabilities[rows] + self.intercepts + self.name_slopes * logit(name_probabilities[rows])
            probabilities[rows] = sigmoid(logits)
        if self.noisy_or_weights is not None:
            probabilities += self.noisy_or_weights * name_probabilities * (1 - probabilities)
        return probabilities
