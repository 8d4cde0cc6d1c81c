"""What a label's name says about an image, before any example of the label is seen."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from tagloom.arrays import FloatArray, IntArray, sigmoid
from tagloom.encoders.tokens import ImageTokens
from tagloom.labels import Label, LabelKind
from tagloom.model.manifest import LabelCard
from tagloom.starter import STARTER_THRESHOLD, StarterVocabulary

_MAX_Z_SCORE = 20
"""Keeps `exp` finite in float32."""


@dataclass(frozen=True)
class NameClassifier:
    """Scores the names of a version's own labels, then its starter labels.

    It holds a copy of the starter vocabulary, so the version's scores do not change when a release changes that.
    """

    stored_names: ClassVar = {"vocabulary": "vocabulary_tensors"}

    vocabulary_tensors: dict[str, np.ndarray]
    names: tuple[str, ...]
    texts: FloatArray
    """names x embedding size."""
    starter_columns: IntArray
    """The vocabulary's labels that the version keeps."""
    starter_threshold: float

    @classmethod
    def create(
        cls,
        vocabulary: StarterVocabulary,
        labels: Sequence[Label],
        names: Sequence[str],
        texts: FloatArray,
        kinds: Collection[LabelKind],
    ) -> Self:
        """Create the classifier for `labels`, and for the other labels of `vocabulary` of the given `kinds`.

        `names` and `texts` are what each label is scored by, as for `StarterVocabulary.predict_names`.
        """
        keys = {label.key for label in labels}
        columns = np.flatnonzero([label.kind in kinds and label.key not in keys for label in vocabulary.labels])
        return cls(vocabulary.to_tensors(), tuple(names), texts, columns, STARTER_THRESHOLD)

    @cached_property
    def vocabulary(self) -> StarterVocabulary:
        """The starter vocabulary as it was when the version was trained."""
        return StarterVocabulary(self.vocabulary_tensors)

    def create_starter_cards(self) -> list[LabelCard]:
        """Create the cards of the starter labels, which are not stored."""
        labels = (self.vocabulary.labels[column] for column in self.starter_columns.tolist())
        return [LabelCard(kind=x.kind, name=x.name, threshold=self.starter_threshold, learned=False) for x in labels]

    def predict(self, embeddings: FloatArray, tokens: ImageTokens | None) -> FloatArray:
        """Return images x (names + starter labels) probabilities."""
        starter = self.vocabulary.predict_probabilities(embeddings, tokens)
        named = self.vocabulary.predict_names(embeddings, self.names, self.texts, tokens, starter)
        return np.hstack([named, starter[:, self.starter_columns]])


@dataclass(frozen=True)
class ZeroShotClassifier:
    """The name classifier of format 1: `sigmoid(slope * (cosine - midpoint))` for each label's text vector."""

    texts: FloatArray
    """labels x embedding size."""
    slope: float
    midpoints: FloatArray
    """For each label, the cosine at which its probability is 0.5."""

    def predict(self, embeddings: FloatArray, tokens: ImageTokens | None) -> FloatArray:
        """Return images x labels probabilities. Format 1 has no tokens."""
        return sigmoid(self.slope * (embeddings @ self.texts.T - self.midpoints))


@dataclass(frozen=True)
class NamePrior:
    """The text vectors of one kind of label, standardised over the collection."""

    stored_names: ClassVar = {"trust": "reliability"}

    texts: FloatArray
    """labels x the size of `EnsembleFeatures.embeddings`. Their cosines mean the same in every collection."""
    directions: FloatArray
    """embedding size x labels."""
    offsets: FloatArray
    scales: FloatArray
    """Brings each label's mean softmax output to its frequency."""
    reliability: FloatArray
    """For each label, the probability that its name describes its images, unlike a code or a pet's name."""
    sharpness: float
    """The inverse temperature of the softmax."""
    rival_weight: float
    """The softmax mass of labels outside the vocabulary, so that a vocabulary of three has no forced winner."""

    def compute_z_scores(self, embeddings: FloatArray) -> FloatArray:
        """Return images x labels: each name's cosine, in standard deviations of the collection."""
        z_scores: FloatArray = embeddings @ self.directions + self.offsets
        return z_scores

    def compute_means(self, z_scores: FloatArray) -> FloatArray:
        """Return images x labels: a rough probability from the name alone, as a scaled softmax over the labels."""
        odds = np.exp(self.sharpness * np.minimum(z_scores, _MAX_Z_SCORE))
        means: FloatArray = np.minimum(self.scales * odds / (odds.sum(axis=1, keepdims=True) + self.rival_weight), 1)
        return means
