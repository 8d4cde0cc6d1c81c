"""One estimator for each method, with its parameters."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import TransformerMixin

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.model.scorers import LatentScorer, LinearScorer, Scorer, ScorerInputs
from tagloom.model.scorers.mpmf import MpmfScorer
from tagloom_training.estimators.base import Matrix, MethodClassifier
from tagloom_training.methods import TrainingSet
from tagloom_training.methods.graph import GraphSettings
from tagloom_training.methods.kernel_ridge import KernelRidgeSettings
from tagloom_training.methods.mpmf import MpmfSettings, compute_zero_weight
from tagloom_training.methods.s_c2mr import SC2MRSettings
from tagloom_training.methods.targets import Targets
from tagloom_training.methods.u_c2mr import UC2MRSettings, fit_joint_u_c2mr

# These were chosen by cross-validation on the training rows of NUS-WIDE.
_CONTEXT_WEIGHT = 0.02
_KNOWN_NOISE, _MPMF_KNOWN_NOISE = 0.03, 0.1

_MIN_SINGULAR_VALUE_RATIO = 1e-3


class SC2MR(TransformerMixin, MethodClassifier):  # type: ignore[misc]
    """Low-rank logistic classifiers, smooth over the context links (Qi et al., eq. 17).

    Args:
        context_weight: The paper's eta, relative to the data's scale: how alike the scores of samples that share tags
            must be. 0 turns the context term off.
        low_rank: The paper's mu, relative to the data's scale. A higher value gives fewer latent dimensions.
        max_iter: The limit on proximal gradient steps.
        known_noise: The variance of a label passed as `known` or `context`. Raise it if those are often wrong.
        random_state: Seeds the sampling of rows, and the folds.
    """

    method = "s-c2mr"
    setting_names: ClassVar = {"context_weight": "context", "low_rank": "low_rank", "max_iter": "steps"}

    def __init__(
        self,
        *,
        context_weight: float = _CONTEXT_WEIGHT,
        low_rank: float = SC2MRSettings.low_rank,
        max_iter: int = 200,
        known_noise: float = _KNOWN_NOISE,
        random_state: int = 0,
    ) -> None:
        self.context_weight = context_weight
        self.low_rank = low_rank
        self.max_iter = max_iter
        self.known_noise = known_noise
        self.random_state = random_state

    def transform(self, X: Matrix) -> FloatArray:
        """Return samples x rank: `F U S`, where `U S V'` is `W` for the labels. The strongest dimension is first."""
        inputs = self._create_inputs(X)
        assert isinstance(self.scorer_, LinearScorer)
        directions, values, _ = np.linalg.svd(self.scorer_.coefficients[:, : len(self.classes_)], full_matrices=False)
        return np.asarray(inputs.vectors @ (directions * values)[:, values >= _MIN_SINGULAR_VALUE_RATIO * values[0]])


class UC2MR(TransformerMixin, MethodClassifier):  # type: ignore[misc]
    """A low-rank completion of the context links, smooth over the neighbor graph (Qi et al., eq. 11).

    With `context`, the labels and the tags are both completed, and the labels are read from both latent spaces.

    Args:
        content_weight: The paper's lambda: how alike the links of neighbors must be.
        low_rank: The paper's gamma. A higher value gives fewer latent dimensions.
        n_neighbors: The number of training samples from which a new sample's latent vector is averaged.
        temperature: The drop in cosine that divides a neighbor's weight by e.
        max_iter: The limit on proximal gradient steps.
        known_noise: The variance of a label passed as `known` or `context`. Raise it if those are often wrong.
        random_state: Seeds the choice of landmarks, and the folds.
    """

    method = "u-c2mr"
    setting_names: ClassVar = {"content_weight": "content", "low_rank": "low_rank", "max_iter": "steps"}

    def __init__(
        self,
        *,
        content_weight: float = UC2MRSettings.content,
        low_rank: float = UC2MRSettings.low_rank,
        n_neighbors: int = GraphSettings.neighbors,
        temperature: float = GraphSettings.temperature,
        max_iter: int = 100,
        known_noise: float = _KNOWN_NOISE,
        random_state: int = 0,
    ) -> None:
        self.content_weight = content_weight
        self.low_rank = low_rank
        self.n_neighbors = n_neighbors
        self.temperature = temperature
        self.max_iter = max_iter
        self.known_noise = known_noise
        self.random_state = random_state

    def transform(self, X: Matrix) -> FloatArray:
        """Return samples x rank: unit vectors in the latent space."""
        inputs = self._create_inputs(X)
        assert isinstance(self.scorer_, LatentScorer)
        return normalize_rows(self.scorer_.embed(inputs))

    def _fit_scorer(self, data: TrainingSet) -> Scorer:
        return fit_joint_u_c2mr(data, self._create_settings()) if self.n_context_tags_ else super()._fit_scorer(data)


class MPMF(TransformerMixin, MethodClassifier):  # type: ignore[misc]
    """A joint factorisation of the word-image, word-word and image-image matrices (Li et al., eq. 6).

    With `context`, the words are the labels and the tags.

    Args:
        n_components: The number of latent dimensions.
        correlation_weight: The paper's lambda_C, for the words' co-occurrence.
        similarity_weight: The paper's lambda_S, for the neighbor graph.
        alpha: The L2 penalty on all factors.
        n_neighbors: The number of training samples that a new sample is folded in against.
        temperature: The drop in cosine that divides a neighbor's weight by e.
        max_iter: The number of gradient steps.
        refinement: How `known` and `context` refine a new sample. `"fold-in"` is the paper's: its factor is solved
            with those words observed. `"residuals"` is what the other estimators do, and ranks better.
        known_noise: For `"residuals"`, the variance of a known label. Raise it if those are often wrong.
        random_state: Seeds the factors, the sampling of zeros, and the folds.
    """

    method = "mpmf"
    setting_names: ClassVar = {
        "n_components": "rank",
        "correlation_weight": "correlation",
        "similarity_weight": "similarity",
        "alpha": "shrinkage",
        "max_iter": "steps",
    }

    def __init__(
        self,
        *,
        n_components: int = MpmfSettings.rank,
        correlation_weight: float = MpmfSettings.correlation,
        similarity_weight: float = MpmfSettings.similarity,
        alpha: float = MpmfSettings.shrinkage,
        n_neighbors: int = GraphSettings.neighbors,
        temperature: float = GraphSettings.temperature,
        max_iter: int = 60,
        refinement: Literal["fold-in", "residuals"] = "residuals",
        known_noise: float = _MPMF_KNOWN_NOISE,
        random_state: int = 0,
    ) -> None:
        self.n_components = n_components
        self.correlation_weight = correlation_weight
        self.similarity_weight = similarity_weight
        self.alpha = alpha
        self.n_neighbors = n_neighbors
        self.temperature = temperature
        self.max_iter = max_iter
        self.refinement = refinement
        self.known_noise = known_noise
        self.random_state = random_state

    def transform(self, X: Matrix) -> FloatArray:
        """Return samples x `n_components`: the factors `p` of the samples, folded in."""
        inputs = self._create_inputs(X)
        assert isinstance(self.scorer_, MpmfScorer)
        return self.scorer_.fold_in(inputs)

    def _create_settings(self) -> Any:
        if self.refinement not in {"fold-in", "residuals"}:
            raise ValueError(f"refinement must be 'fold-in' or 'residuals', not {self.refinement!r}.")
        return super()._create_settings()

    def _get_zero_weight(self, targets: Targets) -> float:
        return compute_zero_weight(targets)

    def _refine_scores(self, inputs: ScorerInputs, evidence: csr_array) -> FloatArray:
        if self.refinement == "residuals":
            return super()._refine_scores(inputs, evidence)
        samples = (
            replace(inputs, vectors=inputs.vectors[[row]], known_columns=columns if len(columns) else None)
            for row, columns in enumerate(np.split(evidence.indices, evidence.indptr[1:-1]))
        )
        return np.vstack([self._score(self.scorer_, sample) for sample in samples])


class KernelRidge(MethodClassifier):
    """Kernel ridge regression with a Gaussian kernel, in a metric that is learned from the labels and the context.

    Args:
        sharpness: The kernel is `exp(-sharpness |x - y|^2 / 2)` on unit vectors.
        alpha: The ridge penalty.
        known_noise: The variance of a label passed as `known` or `context`. Raise it if those are often wrong.
        random_state: Seeds the choice of anchors, and the folds.
    """

    method = "kernel-ridge"
    setting_names: ClassVar = {"sharpness": "sharpness"}

    def __init__(
        self,
        *,
        sharpness: float = KernelRidgeSettings.sharpness,
        alpha: float = KernelRidgeSettings.noise[0],
        known_noise: float = _KNOWN_NOISE,
        random_state: int = 0,
    ) -> None:
        self.sharpness = sharpness
        self.alpha = alpha
        self.known_noise = known_noise
        self.random_state = random_state

    def _create_settings(self) -> Any:
        return replace(super()._create_settings(), noise=(self.alpha, self.alpha))
