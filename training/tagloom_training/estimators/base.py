"""What all the estimators share: validation, scaling, held-out scores, and the prediction methods."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, hstack, issparse, sparray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.decomposition import TruncatedSVD
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from tagloom.arrays import FloatArray
from tagloom.model.scorers import Scorer, ScorerInputs
from tagloom_training.estimators.held_out import condition_scores, fit_threshold
from tagloom_training.fitting.space import fit_scaling
from tagloom_training.methods import METHOD_SPECS, TrainingSet
from tagloom_training.methods.graph import GraphSettings
from tagloom_training.methods.targets import Targets

type Matrix = ArrayLike | sparray

_MAX_FEATURE_COUNT, _REDUCED_FEATURE_COUNT = 4_096, 1_024
"""The scaling is a dense features x features matrix, so wider input, such as a bag of words, is reduced first."""
_FOLD_COUNT = 3
_MAX_HELD_OUT_ROWS = 2_000
_MIN_PROBABILITY = 1e-6


class MethodClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The estimator of one registered method. A subclass names the method, and maps its parameters to settings.

    Attributes:
        classes_: The classes, or the column indexes of `Y`.
        scorer_: The fitted weights. Their columns are the labels, then the context tags.
        threshold_: The score above which `predict` returns a label.
        residuals_: held-out samples x (labels + context tags): the errors of the scores, divided by the square root of
            their number. None if `Y` was a vector and there was no context.
    """

    method: ClassVar[str]
    setting_names: ClassVar[dict[str, str]]
    """Estimator parameter -> field of the method's settings."""
    known_noise: float
    random_state: int

    def fit(self, X: Matrix, Y: Matrix, context: Matrix | None = None) -> Self:
        """Fit the method and, unless `Y` is a vector and there is no context, up to three folds of it.

        Args:
            X: samples x features.
            Y: samples x labels, or one class for each sample.
            context: samples x tags. A row of zeros is untagged. By default the labels are the context links.
        """
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float64, ensure_min_samples=2)
        sample_count, feature_count = features.shape
        labels = self._encode_targets(Y, sample_count)
        tags = labels[:, :0] if context is None else _validate_training_matrix(context, "context", sample_count)
        self.n_context_tags_ = tags.shape[1]
        self.reducer_ = None
        if feature_count > _MAX_FEATURE_COUNT:
            component_count = min(_REDUCED_FEATURE_COUNT, sample_count)
            self.reducer_ = TruncatedSVD(component_count, random_state=self.random_state).fit(features)
        dense = self._densify(features)
        self.scaling_ = fit_scaling(dense)
        parameters = self.get_params()
        graph = GraphSettings(
            temperature=parameters.get("temperature", GraphSettings.temperature),
            neighbors=parameters.get("n_neighbors", GraphSettings.neighbors),
        )
        kinds = [Targets.from_labels(labels), Targets.from_labels(tags)]
        data = TrainingSet(self.scaling_.transform(dense), kinds, graph_settings=graph, seed=self.random_state)
        self.scorer_ = self._fit_scorer(data)
        self.landmarks_ = data.graph.landmarks if METHOD_SPECS[self.method].uses_graph else None
        self.zero_weights_ = np.repeat(
            [self._get_zero_weight(kind) if kind.label_count else 1 for kind in kinds],
            [kind.label_count for kind in kinds],
        )
        self.n_iter_ = parameters.get("max_iter", 1)
        self.threshold_, self.residuals_ = 1.0, None
        if self.is_multilabel_ or context is not None:
            self._fit_held_out(data)
        return self

    def predict_proba(self, X: Matrix, *, known: Matrix | None = None, context: Matrix | None = None) -> FloatArray:
        """Return samples x labels, from 0 to 1. They rank well; calibrate them for exact probabilities.

        Args:
            X: samples x features.
            known: samples x labels, 1 for each label that a sample is known to have, to refine its scores.
            context: samples x tags, likewise, for the columns of the context that `fit` had.
        """
        inputs = self._create_inputs(X)
        evidence = self._validate_evidence(known, context, len(inputs.vectors))
        scores = self._refine_scores(inputs, evidence) if evidence.nnz else self._score(self.scorer_, inputs)
        scores = _clip_probabilities(scores[:, : len(self.classes_)])
        return scores if self.is_multilabel_ else np.asarray(scores / scores.sum(axis=1, keepdims=True))

    def predict(self, X: Matrix, *, known: Matrix | None = None, context: Matrix | None = None) -> np.ndarray:
        """Return samples x labels, 0 or 1; or each sample's class, if `Y` was a vector. See `predict_proba`.

        A sample gets its best label and all above `threshold_`, at which held-out samples got as many labels as they
        had. With sparse labels, few scores reach 0.5. Refinement changes which labels those are, and raises their
        number only to that of the known ones.
        """
        scores = self.predict_proba(X, known=known, context=context)
        if not self.is_multilabel_:
            return np.asarray(self.classes_[scores.argmax(axis=1)])
        unrefined = scores if known is None and context is None else self.predict_proba(X)
        known_counts = np.diff(self._validate_evidence(known, None, len(scores)).indptr)
        counts = np.maximum((unrefined > self.threshold_).sum(axis=1), known_counts.clip(1))
        ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
        return np.asarray(ranks < counts[:, None], dtype=np.intp)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.input_tags.sparse = True
        return tags

    def _create_settings(self) -> Any:
        values = {field: getattr(self, name) for name, field in self.setting_names.items()}
        return replace(METHOD_SPECS[self.method].default_settings, **values)

    def _fit_scorer(self, data: TrainingSet) -> Scorer:
        return METHOD_SPECS[self.method].fit(data, self._create_settings())

    def _get_zero_weight(self, targets: Targets) -> float:
        """Return the weight that the method's loss gives to an absent label of `targets`."""
        return 1.0

    def _score(self, scorer: Scorer, inputs: ScorerInputs) -> FloatArray:
        """Return samples x (labels + context tags)."""
        scores = scorer.predict(inputs)
        # Weighting the zeros down multiplied every label's odds by the same factor.
        return np.asarray(self.zero_weights_ * scores / (1 - (1 - self.zero_weights_) * scores))

    def _refine_scores(self, inputs: ScorerInputs, evidence: csr_array) -> FloatArray:
        assert self.residuals_ is not None
        return condition_scores(self._score(self.scorer_, inputs), evidence, self.residuals_, self.known_noise)

    def _fit_held_out(self, data: TrainingSet) -> None:
        """Set `threshold_` and `residuals_`. A fitted sample's own scores are too good to stand for a new one's."""
        labels, tags = data.kinds
        # Dealing the rows out by what they are annotated with leaves some of each kind in every fold.
        order = np.random.default_rng(self.random_state).permutation(np.flatnonzero(data.annotated))
        order = order[np.lexsort((tags.annotated[order], labels.annotated[order]))]
        folds = [order[index::_FOLD_COUNT] for index in range(_FOLD_COUNT)]
        row_parts, score_parts = [], []
        for fold in folds[: -(-_MAX_HELD_OUT_ROWS // max(len(folds[0]), 1))]:
            training = data.select_rows(np.setdiff1d(np.arange(len(data.vectors)), fold))
            rows = fold[:: -(-max(len(fold), 1) // _MAX_HELD_OUT_ROWS)]
            if len(training.vectors) < 2 or not all(kind.present.nnz for _, kind, _ in training.list_kinds()):
                training = data
            inputs = training.create_inputs(data.select_rows(rows), METHOD_SPECS[self.method].uses_graph)
            row_parts.append(rows)
            score_parts.append(self._score(self._fit_scorer(training), inputs))
        held_out, scores = data.select_rows(np.concatenate(row_parts)), np.vstack(score_parts)
        self.residuals_ = held_out.present.toarray() - scores
        for _, kind, columns in held_out.list_kinds():
            self.residuals_[:, columns] *= kind.annotated[:, None] / max(int(kind.annotated.sum()), 1) ** 0.5
        label_scores = _clip_probabilities(scores[held_out.kinds[0].annotated, : labels.label_count])
        self.threshold_ = fit_threshold(label_scores, held_out.kinds[0].present.nnz)

    def _encode_targets(self, targets: Matrix | None, sample_count: int) -> csr_array:
        if targets is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        values = targets if issparse(targets) else np.asarray(targets)
        self.is_multilabel_ = values.ndim == 2 and (values.shape[1] > 1 or issparse(values))
        if self.is_multilabel_:
            present = _validate_training_matrix(values, "Y", sample_count)
            self.classes_ = np.arange(present.shape[1])
            return present
        values = column_or_1d(check_array(values, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(values)
        self.classes_, indices = np.unique(values, return_inverse=True)
        one_hot = csr_array((np.ones(len(indices)), (np.arange(len(indices)), indices)))
        return _validate_training_matrix(one_hot, "Y", sample_count)

    def _validate_evidence(self, known: Matrix | None, context: Matrix | None, sample_count: int) -> csr_array:
        """Return samples x (labels + context tags)."""
        if known is not None and not self.is_multilabel_:
            raise ValueError("known needs a fit on samples x labels, and Y was a vector of classes.")
        parts = []
        for name, matrix, width in (("known", known, len(self.classes_)), ("context", context, self.n_context_tags_)):
            part = csr_array((sample_count, width)) if matrix is None else _validate_matrix(matrix, name, sample_count)
            if part.shape[1] != width:
                raise ValueError(f"{name} has {part.shape[1]} columns, and the estimator was fitted with {width}.")
            parts.append(part)
        return csr_array(hstack(parts, format="csr"))

    def _densify(self, features: Any) -> FloatArray:
        if self.reducer_ is not None:
            return np.asarray(self.reducer_.transform(features))
        return np.asarray(features.toarray() if hasattr(features, "toarray") else features)

    def _create_inputs(self, X: Matrix) -> ScorerInputs:
        check_is_fitted(self)
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        return ScorerInputs(self.scaling_.transform(self._densify(features)), self.landmarks_)


def _clip_probabilities(scores: FloatArray) -> FloatArray:
    """Limit `scores` to 0 to 1. A regression's negative scores keep their order, which a ranking needs."""
    small = _MIN_PROBABILITY**2 / (2 * _MIN_PROBABILITY - np.minimum(scores, _MIN_PROBABILITY))
    return np.where(scores > _MIN_PROBABILITY, np.minimum(scores, 1), small)


def _validate_matrix(indicators: Matrix, name: str, sample_count: int) -> csr_array:
    checked = check_array(indicators, accept_sparse="csr", dtype=np.float64, ensure_2d=False, input_name=name)
    present = csr_array(checked, copy=True)
    present.sum_duplicates()
    present.eliminate_zeros()
    if present.ndim != 2 or present.shape[0] != sample_count or (present.data != 1).any():
        raise ValueError(f"{name} must be a matrix of {sample_count} samples x labels that holds 0 and 1.")
    return present


def _validate_training_matrix(indicators: Matrix, name: str, sample_count: int) -> csr_array:
    present = _validate_matrix(indicators, name, sample_count)
    if not present.nnz:
        raise ValueError(f"{name} must have at least one 1 among its samples x labels.")
    return present
