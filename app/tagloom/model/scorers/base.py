"""The interface of every method, and the inputs that methods share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Protocol, Self

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray
from tagloom.model.names import NamePrior
from tagloom.model.space import Landmarks, Neighbors


@dataclass(frozen=True)
class ScorerInputs:
    """Some images, as scorers read them. Derived inputs are computed on first use, and once."""

    vectors: FloatArray
    """`F`: images x features."""
    landmarks: Landmarks | None = None
    embeddings: FloatArray | None = None
    """As in `EnsembleFeatures`; `None` without an encoder."""
    name_priors: Mapping[str, NamePrior] = field(default_factory=dict)
    """By label kind, in column order; empty without an encoder."""
    few_shot_probabilities: FloatArray | None = None
    """images x labels."""
    known_columns: IntArray | None = None
    """Labels that every one of the images is known to have."""

    @cached_property
    def points(self) -> FloatArray:
        """images x metric size: the images in the landmarks' metric."""
        assert self.landmarks is not None
        return self.landmarks.project(self.vectors)

    @cached_property
    def neighbors(self) -> Neighbors:
        """The images' content links."""
        assert self.landmarks is not None
        return self.landmarks.find_neighbors(self.points)

    @cached_property
    def name_z_scores(self) -> dict[str, FloatArray]:
        """By label kind: images x labels."""
        if self.embeddings is None:
            return {}
        return {kind: prior.compute_z_scores(self.embeddings) for kind, prior in self.name_priors.items()}

    @cached_property
    def name_means(self) -> FloatArray | None:
        """images x labels: the name prior's probabilities; `None` without an encoder."""
        means = [self.name_priors[kind].compute_means(z_scores) for kind, z_scores in self.name_z_scores.items()]
        return np.hstack(means) if means else None


class PhotoMerger(Protocol):
    """What an export offers a scorer, to replace the vectors of single photos."""

    @property
    def landmark_groups(self) -> csr_array:
        """groups x landmarks: the weights that average rows of the landmarks into those of the export."""
        ...

    def merge_photos(self, vectors: FloatArray) -> FloatArray:
        """Return the unit means of groups of similar rows of `vectors`."""
        ...

    def remove_photos(self, weights: FloatArray, photos: FloatArray | None = None) -> FloatArray:
        """Zero each column of `weights` that is nearly one row of `photos`, by default one training photo's `F`."""
        ...


class Scorer(Protocol):
    """The fitted weights of one method, as a frozen dataclass."""

    is_bounded: ClassVar[bool]
    """Whether scores are strictly between 0 and 1. A regression's scores can leave that range."""

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels uncalibrated scores. The columns are the concepts, then the tags."""
        ...

    def export(self, merger: PhotoMerger) -> Self:
        """Return a scorer with about the same scores, from which no single photo's vector can be read."""
        ...
