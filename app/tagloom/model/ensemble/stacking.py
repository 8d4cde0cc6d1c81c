"""The stacker: named inputs for each image and label, and the small network that maps them to a probability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, logit, make_row_slices, sigmoid
from tagloom.model.names import NamePrior
from tagloom.model.scorers import SCORERS, Scorer, ScorerInputs
from tagloom.model.space import Landmarks


@dataclass(frozen=True)
class StackingNetwork:
    """Logistic regression plus one hidden layer. All labels share it, so rare labels learn from common ones."""

    stored_names: ClassVar = {
        "inputs": "input_names",
        "hidden": "hidden_weights",
        "output": "output_weights",
        "direct": "skip_weights",
    }

    input_names: tuple[str, ...]
    hidden_weights: FloatArray
    """inputs x units."""
    hidden_biases: FloatArray
    output_weights: FloatArray
    skip_weights: FloatArray
    bias: float

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Map inputs x ... to probabilities of shape ... ."""
        flat = inputs.reshape(len(inputs), -1)
        logits = np.empty(flat.shape[1], dtype=np.float32)
        for cells in make_row_slices(len(logits), len(self.output_weights), cells=200_000):
            block = flat[:, cells].astype(np.float32, copy=False)
            units = np.tanh(self.hidden_weights.T @ block + self.hidden_biases[:, None])
            logits[cells] = self.output_weights @ units + self.skip_weights @ block
        return sigmoid(logits + self.bias).reshape(inputs.shape[1:])


@dataclass(frozen=True)
class LabelStatistics:
    """Statistics of one kind of label on the training rows. Its labels are the columns from `start`."""

    stored_names: ClassVar = {"companions": "cooccurrence", "names": "name_prior"}

    start: int
    counts: FloatArray
    priors: FloatArray
    cooccurrence: csr_array
    """labels x labels: the probability of the column's label, given the row's. Empty from format 3."""
    name_prior: NamePrior | None

    @property
    def columns(self) -> slice:
        """This kind's columns among all labels."""
        return slice(self.start, self.start + len(self.counts))


@dataclass(frozen=True)
class BaseModels:
    """Every method, fitted on the same rows. The columns are the concepts, then the tags."""

    stored_names: ClassVar = {"kinds": "statistics"}

    landmarks: Landmarks
    scorers: Annotated[dict[str, Scorer], SCORERS]
    prototypes: FloatArray
    """features x labels: each label's mean image, scaled so that a product is in standard deviations. Empty
    from format 3."""
    statistics: dict[str, LabelStatistics]
    """By label kind, in column order."""

    def create_inputs(
        self,
        vectors: FloatArray,
        embeddings: FloatArray | None,
        few_shot_probabilities: FloatArray | None = None,
        known_columns: IntArray | None = None,
    ) -> ScorerInputs:
        """Wrap `vectors` (images x features) and the encoder's `embeddings` for the scorers."""
        priors = {kind: labels.name_prior for kind, labels in self.statistics.items() if labels.name_prior}
        return ScorerInputs(vectors, self.landmarks, embeddings, priors, few_shot_probabilities, known_columns)


class BaseModelPredictions:
    """The base models' scores for some images. Each scorer runs on first use, and once."""

    def __init__(self, models: BaseModels, inputs: ScorerInputs) -> None:
        self.models, self.inputs = models, inputs
        self._scores: dict[str, FloatArray] = {}

    def get_scores(self, method: str) -> FloatArray:
        """Return images x labels: one scorer's uncalibrated scores."""
        if method not in self._scores:
            self._scores[method] = self.models.scorers[method].predict(self.inputs)
        return self._scores[method]

    def compute_inputs(self, names: Sequence[str], kind: str) -> list[FloatArray]:
        """Compute the named stacker inputs for one kind of label. Each broadcasts to images x labels.

        A name is a key of `STACKER_INPUTS`, or `METHOD:TRANSFORM` with a key of `SCORE_TRANSFORMS`.
        """
        view, inputs = _KindView(self, kind), []
        for name in names:
            method, _, transform = name.partition(":")
            inputs.append(
                SCORE_TRANSFORMS[transform](self.get_scores(method)[:, view.labels.columns], view.labels)
                if transform
                else STACKER_INPUTS[name](view)
            )
        return inputs


class _KindView:
    """The values of one kind of label that several stacker inputs share."""

    def __init__(self, predictions: BaseModelPredictions, kind: str) -> None:
        self.models, self.inputs, self.kind = predictions.models, predictions.inputs, kind
        self.labels = self.models.statistics[kind]

    @property
    def name_prior(self) -> NamePrior:
        assert self.labels.name_prior is not None
        return self.labels.name_prior

    @property
    def z_scores(self) -> FloatArray:
        return self.inputs.name_z_scores[self.kind]

    @property
    def name_means(self) -> FloatArray:
        assert self.inputs.name_means is not None
        return self.inputs.name_means[:, self.labels.columns]

    @property
    def few_shot_logits(self) -> FloatArray:
        assert self.inputs.few_shot_probabilities is not None
        return logit(self.inputs.few_shot_probabilities[:, self.labels.columns])

    @property
    def rarity(self) -> FloatArray:
        rarity: FloatArray = 1 / np.sqrt(1 + self.labels.counts)
        return rarity

    @cached_property
    def name_cosines(self) -> FloatArray:
        assert self.inputs.embeddings is not None
        cosines = self.inputs.embeddings @ self.name_prior.texts.T
        scaled: FloatArray = self.name_prior.reliability * (_COSINE_SCALE * cosines - _COSINE_OFFSET)
        return scaled


# These constants are part of the definitions below. Stored networks refer to an input by name, so a changed
# definition needs a new name. Only versions before format 3 use `prototype`, `nearest_cosine`, `cooccurrence` and
# `image_energy`.
_COSINE_SCALE, _COSINE_OFFSET = 10, 1.5
"""Put a name's cosine near unit scale, with 0 slightly under the zero-shot midpoint."""
_LOG_FLOOR = 1e-3
_SOFT_LOGIT_WIDTH = 0.005
"""The score under which `compute_soft_logit` is linear: about the noise of a regression on a rare label."""


def compute_soft_logit(scores: FloatArray) -> FloatArray:
    """Return a logit for regression scores that stays monotonic below 0 and above 1."""
    logits: FloatArray = np.arcsinh(scores / _SOFT_LOGIT_WIDTH) - np.arcsinh((1 - scores) / (10 * _SOFT_LOGIT_WIDTH))
    return logits - np.float32(np.log(10))


def stack_inputs(inputs: Sequence[FloatArray]) -> FloatArray:
    """Broadcast per-cell, per-image and per-label inputs into one array, inputs x images x labels."""
    return np.stack(np.broadcast_arrays(*inputs), dtype=np.float32)


SCORE_TRANSFORMS: dict[str, Callable[[FloatArray, LabelStatistics], FloatArray]] = {
    "logit": lambda scores, _: logit(scores),
    "soft_logit": lambda scores, _: compute_soft_logit(scores),
    "clipped": lambda scores, _: scores.clip(0, 1),
    "lift": lambda scores, labels: np.arcsinh((scores - labels.priors) / np.sqrt(labels.priors) * 4),
    "cooccurrence": lambda scores, labels: np.log(scores.clip(0, 1) ** 2 @ labels.cooccurrence + _LOG_FLOOR),
    "image_max": lambda scores, _: scores.clip(0, 1).max(axis=1, keepdims=True),
    "image_energy": lambda scores, _: np.log1p(np.square(scores.clip(0, 1)).sum(axis=1, keepdims=True)),
}

STACKER_INPUTS: dict[str, Callable[[_KindView], FloatArray]] = {
    "nearest_cosine": lambda view: view.inputs.neighbors.max_cosines[:, None],
    "prototype": lambda view: view.inputs.vectors @ view.models.prototypes[:, view.labels.columns],
    "few_shot": lambda view: view.few_shot_logits,
    "name_reliability": lambda view: view.name_prior.reliability,
    "name_z_score": lambda view: view.name_prior.reliability * view.z_scores,
    "name_margin": lambda view: view.name_prior.reliability * (view.z_scores - view.z_scores.max(axis=1)[:, None]),
    "name_lift": lambda view: view.name_prior.reliability * np.log(view.name_means / view.labels.priors + _LOG_FLOOR),
    "name_cosine": lambda view: view.name_cosines,
    "name_cosine_rare": lambda view: view.name_cosines * view.rarity,
    "log_prior": lambda view: np.log(view.labels.priors),
    "rarity": lambda view: view.rarity,
}
