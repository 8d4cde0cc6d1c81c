"""Scores the starter's labels from an image's token vectors together with its embedding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray, sigmoid
from tagloom.encoders.tokens import ImageTokens

type DescendantMaxima = Callable[[FloatArray], FloatArray]

_CANDIDATE_COUNT = 640
"""Tokens are compared with the everyday labels and with the others that fit the embedding best, this many in all. The
rest get a typical gain from their best token. That takes a fifth of the multiplications."""
_COMPETITOR_COUNT = 96
"""Only an image's highest-scoring labels compete. The others are too low for their share to matter."""


class TokenSigmoid(BaseModel):
    """`sigmoid(slope * (cosine - midpoint))`, for a weighted mean of the embedding's cosine and the best token's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    token_weight: float
    slope: float
    midpoint: float
    descendant_weight: float = 0
    """The fraction by which a label's cosine moves up to that of its best descendant."""
    breadth_weight: float = 0
    hubness_weight: float = 0
    """The midpoint falls by these, as in `ScoringParameters`."""

    def mix_cosines(self, image_cosines: FloatArray, token_cosines: FloatArray) -> FloatArray:
        return image_cosines + self.token_weight * (token_cosines - image_cosines)


class TokenParameters(BaseModel):
    """The constants of scoring with tokens. Each is shared by a whole class of labels."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    everyday: TokenSigmoid
    """For things that are often in a photo without being its subject. The best token says most about them."""
    subject: TokenSigmoid
    """For every other label. Among thousands of rare words some fit a token by chance, so the embedding leads."""
    free_text: TokenSigmoid
    ubiquitous_logit: float
    """The higher prior log-odds of the few things that are in a quarter of all photos."""
    competition_token_weight: float
    """The weight of a label's best token, beside the embedding, in the cosines with which others compete for it."""
    competition_slope: float
    unrelated_weight: float
    """How strongly two labels that are neither relatives nor look-alikes compete for one token."""


@dataclass(frozen=True)
class TokenScorer:
    """Arrays have one entry for each label of the vocabulary."""

    parameters: TokenParameters
    is_everyday: BoolArray
    is_ubiquitous: BoolArray
    hubness: FloatArray
    breadth: FloatArray
    family_roots: IntArray
    relations: csr_array
    """labels x labels: -1 where the column's label is a descendant of the row's, and the weight of a look-alike."""

    def predict(
        self, cosines: FloatArray, tokens: ImageTokens, directions: FloatArray, get_maxima: DescendantMaxima
    ) -> FloatArray:
        """Return labels x images probabilities.

        Args:
            cosines: labels x images, for the images' embeddings.
            tokens: The images' tokens.
            directions: labels x token size.
            get_maxima: Maps labels x images values to each label's maximum over itself and its descendants.
        """
        best_cosines, matches = np.empty_like(cosines), []
        for image, image_cosines in enumerate(np.ascontiguousarray(cosines.T)):
            columns = np.argpartition(image_cosines + self.is_everyday, -_CANDIDATE_COUNT)[-_CANDIDATE_COUNT:]
            token_cosines = tokens[image : image + 1].compute_cosines(directions[columns])[0]
            maxima = token_cosines.max(axis=0)
            best_cosines[:, image] = image_cosines + np.quantile(maxima - image_cosines[columns], 0.25, method="lower")
            best_cosines[columns, image] = maxima
            matches.append((columns, token_cosines))

        logits = np.empty_like(cosines)
        for shape, labels in (self.parameters.everyday, self.is_everyday), (self.parameters.subject, ~self.is_everyday):
            mixed = shape.mix_cosines(cosines, best_cosines)
            midpoints = shape.midpoint - shape.hubness_weight * self.hubness - shape.breadth_weight * self.breadth
            margins = mixed + shape.descendant_weight * (get_maxima(mixed) - mixed) - midpoints[:, None]
            logits[labels] = shape.slope * margins[labels]
        logits[self.is_ubiquitous] += self.parameters.ubiquitous_logit

        probabilities = sigmoid(logits)
        for image, (columns, token_cosines) in enumerate(matches):
            indices = np.argpartition(logits[columns, image], -_COMPETITOR_COUNT)[-_COMPETITOR_COUNT:]
            top = columns[indices]
            probabilities[top, image] *= self._compute_shares(top, cosines[top, image], token_cosines[:, indices])
        return probabilities

    def _compute_shares(self, columns: IntArray, cosines: FloatArray, token_cosines: FloatArray) -> FloatArray:
        """Return each label's softmax share against the competitors that claim its best token.

        So a dog and a cat side by side both keep their probability, while two breeds on one dog divide it.
        """
        mixed = cosines + self.parameters.competition_token_weight * (token_cosines - cosines)
        on_best_tokens = mixed[token_cosines.argmax(axis=0)]
        odds = np.exp(self.parameters.competition_slope * (on_best_tokens - on_best_tokens.diagonal()[:, None]))
        relations, roots = self.relations[columns][:, columns].toarray(), self.family_roots[columns]
        is_own = (relations < 0) | np.eye(len(columns), dtype=bool)
        weights = np.maximum(relations, roots == roots[:, None]).clip(min=self.parameters.unrelated_weight) * ~(
            is_own | is_own.T
        )
        mass = (odds * is_own).sum(axis=1)
        shares: FloatArray = mass / (mass + (odds * weights).sum(axis=1))
        return shares
