"""Scoring with kernel ridge regression, whose prior mean comes from the labels' names."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from tagloom.arrays import FloatArray
from tagloom.model.scorers.base import PhotoMerger, ScorerInputs


@dataclass(frozen=True)
class KernelRidgeScorer:
    """A Gaussian kernel expansion over a capped number of anchor images."""

    stored_names: ClassVar = {"reads_points": "uses_metric"}
    is_bounded: ClassVar = False

    anchors: FloatArray
    """anchors x features."""
    sharpness: float
    dual: FloatArray
    """anchors x labels."""
    linear: FloatArray | None
    """features x labels. An export uses it for the part of the function that its merged anchors cannot express."""
    intercepts: FloatArray
    name_slopes: FloatArray
    """For each label, the multiple of its name prior that is added to the regression."""
    uses_metric: bool
    """Whether it reads the landmarks' metric, which helps histograms but not the encoder's vectors."""

    def export(self, merger: PhotoMerger) -> Self:
        """Keep the constant and linear terms of the kernel exactly, and project the rest onto the merged anchors."""
        anchors, sharpness = merger.merge_photos(self.anchors), self.sharpness
        constant, slope = np.float32(np.exp(-sharpness)), np.float32(sharpness * np.exp(-sharpness))

        def compute_remainder(others: FloatArray) -> FloatArray:
            linear_part: FloatArray = constant + slope * (anchors @ others.T)
            return compute_gaussian_kernel(anchors, others, sharpness) - linear_part

        system = compute_remainder(anchors).astype(np.float64) + 1e-4 * np.eye(len(anchors))
        dual = np.linalg.solve(system, compute_remainder(self.anchors) @ self.dual).astype(np.float32)
        linear: FloatArray = slope * (self.anchors.T @ self.dual - anchors.T @ dual)
        intercepts = self.intercepts + constant * (self.dual.sum(axis=0) - dual.sum(axis=0))
        linear = merger.remove_photos(linear if self.linear is None else linear + self.linear, self.anchors)
        return replace(self, anchors=anchors, dual=dual, linear=linear, intercepts=intercepts)

    def predict(self, inputs: ScorerInputs) -> FloatArray:
        """Return images x labels, mostly between 0 and 1."""
        vectors = inputs.points if self.uses_metric else inputs.vectors
        scores: FloatArray = compute_gaussian_kernel(vectors, self.anchors, self.sharpness) @ self.dual
        scores += self.intercepts
        if self.linear is not None:
            scores += vectors @ self.linear
        if inputs.name_means is not None:
            scores += self.name_slopes * inputs.name_means
        return scores


def compute_gaussian_kernel(vectors: FloatArray, anchors: FloatArray, sharpness: float) -> FloatArray:
    """Return vectors x anchors: `exp(-sharpness |x - y|^2 / 2)` between unit rows."""
    kernel: FloatArray = vectors @ anchors.T
    kernel -= 1
    kernel *= sharpness
    np.exp(kernel, out=kernel)
    return kernel
