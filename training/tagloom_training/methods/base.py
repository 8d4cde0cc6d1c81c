"""What every method is fitted on, and the description through which training and the estimators use a method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.labels import LABEL_KINDS, LabelKind
from tagloom.model.names import NamePrior
from tagloom.model.scorers import Scorer, ScorerInputs
from tagloom_training.methods.graph import GraphSettings, NeighborGraph, build_graph
from tagloom_training.methods.names import fit_name_prior
from tagloom_training.methods.targets import Targets


@dataclass(frozen=True)
class TrainingSet:
    """Images in the feature space, with their labels. Inputs that methods share are computed on first use."""

    vectors: FloatArray
    """`F`: images x features."""
    kinds: list[Targets]
    """The concepts, then the tags. Either may have no labels."""
    embeddings: FloatArray | None = None
    """As in `EnsembleFeatures`; `None` without an encoder."""
    texts: FloatArray | None = None
    """labels x the size of `embeddings`."""
    graph_settings: GraphSettings = field(default_factory=GraphSettings)
    seed: int = 0

    @property
    def annotated(self) -> BoolArray:
        """The rows that are annotated with labels of either kind."""
        return self.kinds[0].annotated | self.kinds[1].annotated

    @cached_property
    def present(self) -> csr_array:
        """images x all labels."""
        return csr_array(hstack([kind.present for kind in self.kinds], format="csr"))

    @property
    def context(self) -> csr_array:
        """The context links `A`: the tags, or the concepts if there are no tags."""
        concepts, tags = self.kinds
        return (tags if tags.label_count else concepts).present

    @cached_property
    def graph(self) -> NeighborGraph:
        """The content links."""
        return build_graph(self.vectors, self.kinds, self.graph_settings, self.seed)

    @cached_property
    def name_priors(self) -> dict[str, NamePrior]:
        """By label kind; empty without an encoder."""
        if self.embeddings is None or self.texts is None:
            return {}
        return {
            kind: fit_name_prior(self.embeddings, self.texts[columns], targets)
            for kind, targets, columns in self.list_kinds()
        }

    def list_kinds(self) -> list[tuple[LabelKind, Targets, slice]]:
        """Return each kind that has labels, with its targets and its columns."""
        ends = np.cumsum([kind.label_count for kind in self.kinds]).tolist()
        return [
            (kind, targets, slice(end - targets.label_count, end))
            for kind, targets, end in zip(LABEL_KINDS, self.kinds, ends, strict=True)
            if targets.label_count
        ]

    def select_rows(self, rows: IntArray | BoolArray) -> Self:
        """Return the training set of some of the images."""
        return replace(
            self,
            vectors=self.vectors[rows],
            kinds=[kind.select_rows(rows) for kind in self.kinds],
            embeddings=None if self.embeddings is None else self.embeddings[rows],
        )

    def create_inputs(self, images: TrainingSet, uses_graph: bool) -> ScorerInputs:
        """Return `images` as inputs for scorers that were fitted on this set."""
        landmarks = self.graph.landmarks if uses_graph else None
        return ScorerInputs(images.vectors, landmarks, images.embeddings, self.name_priors)


@dataclass(frozen=True)
class MethodSpec:
    """One entry of the method registry."""

    scorer_type: type[Scorer]
    fit: Callable[[TrainingSet, Any], Scorer]
    """(training set, settings) -> scorer."""
    default_settings: Any
    """A frozen dataclass."""
    search_factors: Mapping[str, float] = field(default_factory=dict)
    """Setting -> the factor by which tuning multiplies or divides it."""
    optional_terms: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Setting that is 0 unless validation prefers otherwise -> its first trial value, and its search factor."""
    max_search_steps: int = 2
    uses_graph: bool = True
