"""Refinement: the evidence that an image's known tags give about its other labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, logit
from tagloom.model.ensemble.stacking import stack_inputs

REFINEMENT_INPUTS = (
    "logit",
    "probability",
    "near_vote",
    "near_vote_lift",
    "far_vote",
    "far_vote_lift",
    "known_probability",
    "log_known_count",
)
_VOTE_FLOOR, _LIFT_FLOOR = 0.003, 0.01
"""Smoothing: a smaller fraction of the votes is treated as none."""


@dataclass(frozen=True)
class RefinementContext:
    """The landmarks' labels, from which label co-occurrence near an image is computed."""

    stored_names: ClassVar = {"labels": "landmark_labels"}

    landmark_labels: csr_array
    """landmarks x labels."""
    temperatures: tuple[float, float]
    """Of the near vote and the far vote: the drop in cosine that divides a landmark's weight by e."""

    @cached_property
    def _landmarks_by_label(self) -> csr_array:
        return csr_array(self.landmark_labels.T)

    def compute_inputs(
        self, probabilities: FloatArray, cosines: FloatArray, images: IntArray, known: csr_array
    ) -> FloatArray:
        """Return `REFINEMENT_INPUTS` x cases x labels. The landmarks that have a known tag vote on every label.

        Args:
            probabilities: images x labels, before refinement.
            cosines: images x landmarks.
            images: For each case, its row in `probabilities` and `cosines`.
            known: cases x labels, 1 for each known tag.
        """
        cases = np.repeat(np.arange(known.shape[0]), np.diff(known.indptr))
        sizes = np.maximum(np.diff(known.indptr), 1).astype(np.float32)
        # Cases of one image share their known tags' votes, so each pair of an image and a tag is computed once.
        pairs, pair_indices = np.unique(images[cases] * known.shape[1] + known.indices, return_inverse=True)
        pair_images, pair_tags = np.divmod(pairs, known.shape[1])
        by_case = csr_array((1 / sizes[cases], pair_indices, known.indptr), shape=(len(sizes), len(pairs)))
        voters = self._landmarks_by_label[pair_tags]
        exponents = cosines[np.repeat(pair_images, np.diff(voters.indptr)), voters.indices] - 1
        unrefined = probabilities[images]
        inputs = [logit(unrefined), unrefined]
        for temperature in self.temperatures:
            weights = csr_array(
                (voters.data * np.exp(exponents / temperature), voters.indices, voters.indptr), voters.shape
            )
            pair_votes = (weights @ self.landmark_labels).toarray() / (weights.sum(axis=1) + 1e-20)[:, None]
            all_weights = np.exp((cosines - 1) / temperature)
            baseline = (all_weights @ self.landmark_labels / all_weights.sum(axis=1, keepdims=True))[images]
            votes = by_case @ pair_votes
            inputs += [np.log(votes + _VOTE_FLOOR), np.log((votes + _LIFT_FLOOR) / (baseline + _LIFT_FLOOR))]
        return stack_inputs(
            [*inputs, (by_case @ probabilities[pair_images, pair_tags])[:, None], np.log(sizes)[:, None]]
        )
