"""Features -> calibrated probabilities, by any method, for the labels that have positive and negative examples."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, logit, sigmoid
from tagloom.model.ensemble.refinement import RefinementContext
from tagloom.model.ensemble.stacking import BaseModelPredictions, BaseModels, StackingNetwork, stack_inputs


@dataclass(frozen=True)
class Calibration:
    """What was learned from the held-out scores of one kind of label."""

    networks: dict[str, StackingNetwork]
    """By method."""
    refinement: StackingNetwork | None
    completeness: float
    """The fraction of the applicable labels that users gave."""

    def correct_omissions(self, probabilities: FloatArray) -> FloatArray:
        """Convert P(label was given) to P(label applies): divide by `completeness`, saturating smoothly at 1."""
        scaled = probabilities / self.completeness
        # NumPy vectorises the powers 2 and 0.5, but not 4 and 0.25.
        corrected: FloatArray = scaled / ((1 + (self.completeness**-4 - 1) * (probabilities**2) ** 2) ** 0.5) ** 0.5
        return np.minimum(corrected, 1)


@dataclass(frozen=True)
class NoveltyDetector:
    """Detects out-of-distribution images by their distance to a sample of the labeled images."""

    stored_names: ClassVar = {"reach": "max_distance", "softness": "scale"}

    references: FloatArray
    max_distance: float
    scale: float

    def predict_inliers(self, vectors: FloatArray) -> FloatArray:
        """Return, for each unit row, about 1 for an ordinary image, 0.5 at `max_distance`, and 0 well beyond."""
        return sigmoid((self.max_distance - compute_min_distances(vectors, self.references)) / self.scale)


def compute_min_distances(vectors: FloatArray, references: FloatArray) -> FloatArray:
    """Return each unit row's Euclidean distance to the nearest row of `references`."""
    distances: FloatArray = np.sqrt(np.maximum(2 - 2 * (vectors @ references.T).max(axis=1, initial=-1), 0))
    return distances


@dataclass(frozen=True)
class Ensemble:
    """The base models, with everything that converts their scores to probabilities."""

    stored_names: ClassVar = {"base": "base_models"}

    base_models: BaseModels
    calibrations: dict[str, Calibration]
    """By label kind, in column order."""
    context: RefinementContext
    novelty: NoveltyDetector
    label_weights: FloatArray
    """Each label's weight, from 0 to 1, in a mean of logits with the few-shot classifier."""

    @property
    def label_count(self) -> int:
        """The number of columns that it scores."""
        return len(self.label_weights)

    def predict(
        self,
        vectors: FloatArray,
        embeddings: FloatArray | None,
        inliers: FloatArray,
        name_probabilities: FloatArray,
        few_shot_probabilities: FloatArray,
        method: str,
        known_columns: IntArray | None = None,
    ) -> FloatArray:
        """Return images x labels probabilities.

        Args:
            vectors: `F`, images x features.
            embeddings: As in `EnsembleFeatures`.
            inliers: From `novelty.predict_inliers`.
            name_probabilities: images x labels, from the names alone.
            few_shot_probabilities: images x labels, from the names and the examples.
            method: `blend`, or the name of a scorer.
            known_columns: Labels that every one of the images has. MPMF uses them in its fold-in, and the other
                methods through the refinement network.
        """
        models = self.base_models
        inputs = models.create_inputs(
            vectors, embeddings, few_shot_probabilities, known_columns if method == "mpmf" else None
        )
        predictions, parts = BaseModelPredictions(models, inputs), []
        for kind, calibration in self.calibrations.items():
            network = calibration.networks[method]
            parts.append(network.predict(stack_inputs(predictions.compute_inputs(network.input_names, kind))))
        probabilities = np.hstack(parts)
        if known_columns is not None and method != "mpmf":
            self._refine(probabilities, inputs.points, known_columns)
        return self.adjust_probabilities(probabilities, inliers, name_probabilities, few_shot_probabilities)

    def adjust_probabilities(
        self,
        probabilities: FloatArray,
        inliers: FloatArray,
        name_probabilities: FloatArray,
        few_shot_probabilities: FloatArray,
    ) -> FloatArray:
        """Correct the stacker's images x labels output for omitted tags and novelty, and mix in the few-shot scores.

        For out-of-distribution images the multiplier moves from 1 toward `name_reliability * name_probability`.
        """
        parts = []
        for kind, calibration in self.calibrations.items():
            labels, multipliers = self.base_models.statistics[kind], inliers[:, None]
            if labels.name_prior is not None:
                support = labels.name_prior.reliability * name_probabilities[:, labels.columns]
                multipliers = multipliers + (1 - multipliers) * support
            parts.append(multipliers * calibration.correct_omissions(probabilities[:, labels.columns]))
        adjusted, weights = np.hstack(parts), self.label_weights
        mixed = sigmoid(weights * logit(adjusted) + (1 - weights) * logit(few_shot_probabilities))
        return np.where(weights < 1, mixed, adjusted)

    def _refine(self, probabilities: FloatArray, points: FloatArray, known_columns: IntArray) -> None:
        known = np.zeros_like(probabilities)
        known[:, known_columns] = 1
        cosines = points @ self.base_models.landmarks.points.T
        inputs = self.context.compute_inputs(probabilities, cosines, np.arange(len(known)), csr_array(known))
        for kind, calibration in self.calibrations.items():
            if calibration.refinement is not None:
                columns = self.base_models.statistics[kind].columns
                probabilities[:, columns] = calibration.refinement.predict(inputs[:, :, columns])
