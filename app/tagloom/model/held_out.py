"""`heldout.safetensors`: each method's scores for training images, from fits that excluded those images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class HeldOutPredictions:
    """Rows are a sample of the labeled images, and columns the model's first labels. It identifies private photos."""

    digests: np.ndarray
    """images x bytes: each hash as text, padded with zeros."""
    probabilities: dict[str, FloatArray]
    """By method: images x labels, in float16."""
    present: csr_array
    listed: dict[str, BoolArray]
    """By label kind: the rows that are annotated with labels of that kind."""
    plausibility: csr_array
    """The blend's probability given the image's other labels, for its given labels and its best other labels."""
    latent: FloatArray
    halves: IntArray
    """For each image, its row in `thresholds`."""
    thresholds: FloatArray
    """2 x labels: the thresholds that were chosen on the other half of the images."""

    @cached_property
    def hashes(self) -> list[str]:
        """The images' photo identities; in a format-1 version, their file hashes."""
        return [row.tobytes().rstrip(b"\0").decode() for row in self.digests]

    def get_scores(self, method: str, rows: BoolArray | IntArray, columns: IntArray) -> FloatArray:
        """Return one method's probabilities, `rows` x `columns`."""
        return self.probabilities[method][rows][:, columns].astype(np.float32)

    def get_thresholds(self, rows: BoolArray | IntArray, columns: IntArray | slice) -> FloatArray:
        """Return `rows` x `columns` thresholds. Each was chosen without its row, except in a format-1 version."""
        return self.thresholds[:, columns][self.halves[rows]]
