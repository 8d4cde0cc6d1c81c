"""The registered methods as scikit-learn estimators, for your own arrays.

`X` is samples x features, of any scale. `Y` is samples x labels, 0 or 1, dense or sparse; or one class for each
sample. A row of `Y` that is all zeros is unlabeled: it is excluded from the loss, and still shapes the neighbor graph
or the context term.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.model.scorers import LatentScorer, ScorerInputs
from tagloom_training.fitting.space import fit_scaling
from tagloom_training.methods import METHOD_SPECS, TrainingSet
from tagloom_training.methods.graph import GraphSettings
from tagloom_training.methods.kernel_ridge import KernelRidgeSettings
from tagloom_training.methods.mpmf import MpmfSettings, compute_zero_weight
from tagloom_training.methods.s_c2mr import SC2MRSettings
from tagloom_training.methods.targets import Targets
from tagloom_training.methods.u_c2mr import UC2MRSettings

__all__ = ["MPMF", "SC2MR", "UC2MR", "KernelRidge", "MethodClassifier"]

type Indicators = ArrayLike | sparray


class MethodClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The estimator of one registered method. A subclass names the method, and maps its parameters to settings."""

    method: ClassVar[str]
    setting_names: ClassVar[dict[str, str]]
    """Estimator parameter -> field of the method's settings."""
    random_state: int

    def fit(self, X: ArrayLike, Y: Indicators, context: Indicators | None = None) -> Self:
        """Fit the method. `context` is samples x tags: the papers' context links `A`, if they differ from `Y`."""
        features = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        labels = self._encode_targets(Y, len(features))
        tags = _validate_indicators(context, "context", len(features)) if context is not None else labels[:, :0]
        self.scaling_ = fit_scaling(features)
        parameters, spec = self.get_params(), METHOD_SPECS[self.method]
        graph = GraphSettings(
            temperature=parameters.get("temperature", GraphSettings.temperature),
            neighbors=parameters.get("n_neighbors", GraphSettings.neighbors),
        )
        kinds = [Targets.from_labels(labels), Targets.from_labels(tags)]
        data = TrainingSet(self.scaling_.transform(features), kinds, graph_settings=graph, seed=self.random_state)
        settings = {field: parameters[name] for name, field in self.setting_names.items()}
        self.scorer_ = spec.fit(data, self._create_settings(settings))
        self.landmarks_ = data.graph.landmarks if spec.uses_graph else None
        self.zero_weight_ = compute_zero_weight(kinds[0]) if self.method == "mpmf" else 1.0
        self.n_iter_ = parameters.get("max_iter", 1)
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return samples x labels, from 0 to 1. They rank well; calibrate them for exact probabilities."""
        inputs = self._create_inputs(X)
        scores: FloatArray = self.scorer_.predict(inputs)[:, : len(self.classes_)].clip(1e-12, 1)
        # Weighting the zeros down multiplied every label's odds by the same factor.
        scores = np.asarray(self.zero_weight_ * scores / (1 - (1 - self.zero_weight_) * scores))
        return scores if self.is_multilabel_ else np.asarray(scores / scores.sum(axis=1, keepdims=True))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return samples x labels, 0 or 1; or each sample's class, if `Y` was a vector."""
        scores = self.predict_proba(X)
        return (scores >= 0.5).astype(np.intp) if self.is_multilabel_ else self.classes_[scores.argmax(axis=1)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _create_settings(self, values: dict[str, Any]) -> Any:
        return replace(METHOD_SPECS[self.method].default_settings, **values)

    def _encode_targets(self, targets: Indicators | None, sample_count: int) -> csr_array:
        if targets is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        values = targets if issparse(targets) else np.asarray(targets)
        self.is_multilabel_ = values.ndim == 2 and (values.shape[1] > 1 or issparse(values))  # type: ignore[union-attr]
        if self.is_multilabel_:
            present = _validate_indicators(values, "Y", sample_count)
            self.classes_ = np.arange(present.shape[1])
            return present
        values = column_or_1d(check_array(values, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(values)
        self.classes_, indices = np.unique(values, return_inverse=True)
        one_hot = csr_array((np.ones(len(indices)), (np.arange(len(indices)), indices)))
        return _validate_indicators(one_hot, "Y", sample_count)

    def _create_inputs(self, X: ArrayLike) -> ScorerInputs:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float64, reset=False)
        return ScorerInputs(self.scaling_.transform(features), self.landmarks_)


class SC2MR(MethodClassifier):
    """Low-rank logistic classifiers, smooth over the context links (Qi et al., eq. 17).

    `context_weight` is the paper's eta and `low_rank` its mu, both relative to the data's scale.
    """

    method = "s-c2mr"
    setting_names: ClassVar = {"context_weight": "context", "low_rank": "low_rank", "max_iter": "steps"}

    def __init__(
        self,
        *,
        context_weight: float = SC2MRSettings.context,
        low_rank: float = SC2MRSettings.low_rank,
        max_iter: int = 200,
        random_state: int = 0,
    ) -> None:
        self.context_weight = context_weight
        self.low_rank = low_rank
        self.max_iter = max_iter
        self.random_state = random_state


class UC2MR(TransformerMixin, MethodClassifier):  # type: ignore[misc]
    """A low-rank completion of the context links, smooth over the neighbor graph (Qi et al., eq. 11).

    `content_weight` is the paper's lambda and `low_rank` its gamma.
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
        random_state: int = 0,
    ) -> None:
        self.content_weight = content_weight
        self.low_rank = low_rank
        self.n_neighbors = n_neighbors
        self.temperature = temperature
        self.max_iter = max_iter
        self.random_state = random_state

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return samples x rank: unit vectors in the latent space."""
        inputs = self._create_inputs(X)
        assert isinstance(self.scorer_, LatentScorer)
        return normalize_rows(self.scorer_.embed(inputs))


class MPMF(MethodClassifier):
    """A joint factorisation of the word-image, word-word and image-image matrices (Li et al., eq. 6).

    `correlation_weight` is the paper's lambda_C, `similarity_weight` its lambda_S and `alpha` its L2 weight.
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
        random_state: int = 0,
    ) -> None:
        self.n_components = n_components
        self.correlation_weight = correlation_weight
        self.similarity_weight = similarity_weight
        self.alpha = alpha
        self.n_neighbors = n_neighbors
        self.temperature = temperature
        self.max_iter = max_iter
        self.random_state = random_state


class KernelRidge(MethodClassifier):
    """Kernel ridge regression with a Gaussian kernel. `alpha` is the ridge penalty."""

    method = "kernel-ridge"
    setting_names: ClassVar = {"sharpness": "sharpness", "alpha": "noise"}

    def __init__(
        self,
        *,
        sharpness: float = KernelRidgeSettings.sharpness,
        alpha: float = KernelRidgeSettings.noise[0],
        random_state: int = 0,
    ) -> None:
        self.sharpness = sharpness
        self.alpha = alpha
        self.random_state = random_state

    def _create_settings(self, values: dict[str, Any]) -> Any:
        return super()._create_settings(values | {"noise": (self.alpha, self.alpha)})


def _validate_indicators(indicators: Indicators, name: str, sample_count: int) -> csr_array:
    checked = check_array(indicators, accept_sparse="csr", dtype=np.float64, ensure_2d=False, input_name=name)
    present = csr_array(checked, copy=True)
    present.eliminate_zeros()
    if present.ndim != 2 or present.shape[0] != sample_count or not present.nnz or (present.data != 1).any():
        raise ValueError(
            f"{name} must be a matrix of {sample_count} samples x labels that holds 0 and 1, with at least one 1."
        )
    return present
