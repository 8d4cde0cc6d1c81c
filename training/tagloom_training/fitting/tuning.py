"""Chooses every hyperparameter on held-out training rows, by coordinate search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Annotated, Any, Self

import numpy as np
from scipy.linalg import get_lapack_funcs

from tagloom.arrays import Features, FloatArray
from tagloom.encoders import EncoderSpec
from tagloom.model.scorers import ScorerInputs
from tagloom.model.space import BlockScaling
from tagloom_training.fitting.splits import Split
from tagloom_training.fitting.tasks import run_tasks
from tagloom_training.methods import METHOD_SPECS, SETTINGS_TYPES, MethodSpec, TrainingSet
from tagloom_training.methods.graph import GraphSettings
from tagloom_training.methods.kernel_ridge import KernelRidgeSettings
from tagloom_training.methods.targets import Targets, sample_rows
from tagloom_training.metrics import compute_average_precisions

MIN_TUNING_ROWS = 60
_MAX_LABEL_COUNT_RATIO = 1.5
_INITIAL_EMBEDDING_WEIGHT, _INITIAL_TOKEN_WEIGHT = 16.0, 5.0
_INITIAL_BLOCK_WEIGHTS = {"edge": 0.5}
"""With 1 for any other block. These are near the tuned weights of the collections in docs/accuracy.md."""
_INITIAL_NOISE = 0.4
_MAX_TEMPERATURE = 0.29
_MAX_KERNEL_ROWS = 1_500
_MAX_TRAINING_ROWS = 4_000
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 400, 1_500
_MAX_FOLDS = 3

type Values = Mapping[str, float]


@dataclass(frozen=True)
class Hyperparameters:
    """Every hyperparameter of a fit, as the model card stores them."""

    block_weights: dict[str, float]
    graph: GraphSettings
    methods: Annotated[dict[str, Any], SETTINGS_TYPES]
    tuned_on: tuple[int, ...]
    """The number of labels given, for each kind, when these values were chosen."""
    validated_on: dict[str, int] = field(default_factory=dict)
    """The collection's sizes when it was last cross-validated."""
    across_events: bool = False
    """Whether that validation held out whole events."""

    @classmethod
    def create_default(cls, blocks: Sequence[str], encoder: EncoderSpec | None, kinds: Sequence[Targets]) -> Self:
        """Return the values that tuning starts from, and that a collection too small to tune on gets."""
        weights = {name: _INITIAL_BLOCK_WEIGHTS.get(name, 1.0) for name in blocks}
        if encoder is not None:
            weights[encoder.name] = _INITIAL_EMBEDDING_WEIGHT
            weights |= {encoder.token_block: _INITIAL_TOKEN_WEIGHT} if encoder.token_block in blocks else {}
        methods = {name: spec.default_settings for name, spec in METHOD_SPECS.items()}
        return cls(weights, GraphSettings(), methods, tuple(kind.present[kind.annotated].nnz for kind in kinds))

    def is_reusable_for(self, default: Hyperparameters) -> bool:
        """Return whether these were tuned for the same methods, on a similar number of labels."""
        ratios = (max(pair) / max(min(pair), 1e-9) for pair in zip(self.tuned_on, default.tuned_on, strict=True))
        return self.methods.keys() == default.methods.keys() and max(ratios) <= _MAX_LABEL_COUNT_RATIO


def search_coordinates(
    compute_error: Callable[[Values], float], start: Values, factors: Values, *, margin: float, max_steps: int = 3
) -> dict[str, float]:
    """Multiply or divide each value in turn by its factor, while the error falls by more than `margin`."""
    best, min_error = dict(start), compute_error(start)
    for name, factor in factors.items():
        for step in (factor, 1 / factor):
            step_count = 0
            while (
                step_count < max_steps
                and (error := compute_error(trial := best | {name: best[name] * step})) < min_error - margin
            ):
                best, min_error, step_count = trial, error, step_count + 1
            if step_count:
                break
    return best


def tune_kernel(
    features: Features,
    scalings: Mapping[str, BlockScaling],
    data: TrainingSet,
    split: Split,
    start: Hyperparameters,
) -> Hyperparameters:
    """Choose the block weights and the kernel's settings by leave-one-out error, which has a closed form."""
    # One row of each group, because a near-duplicate would leak the labels of the row that is left out.
    rows = split.rows[np.unique(split.duplicate_groups, return_index=True)[1]]
    rows = np.random.default_rng(data.seed).permutation(rows)[:_MAX_KERNEL_ROWS]
    kinds = {f"noise {index}": kind.select_rows(rows) for index, kind in enumerate(data.kinds) if kind.label_count}
    grams = {name: (block := scalings[name].transform(features[name][rows])) @ block.T for name in scalings}

    @cache
    def compute_kind_error(kind: str, noise: float, exponents: tuple[float, ...]) -> float:
        targets = kinds[kind]
        if targets.annotated.sum() < 2:
            return 0.0
        kernel: Any = np.exp(sum(e * gram for e, gram in zip(exponents, grams.values(), strict=True)) - sum(exponents))
        if not targets.annotated.all():
            kernel = kernel[np.ix_(targets.annotated, targets.annotated)]
        # The weights are halfway between counting every cell equally and counting every label equally.
        centered = (targets.present[targets.annotated].toarray() - targets.priors) * targets.priors**-0.25
        return _compute_leave_one_out_error(kernel, centered, noise)

    def compute_error(values: Values) -> float:
        total = sum(values[name] for name in grams)
        exponents = tuple(values["sharpness"] * values[name] / total for name in grams)
        return sum(compute_kind_error(kind, values[kind], exponents) for kind in kinds)

    values = start.block_weights | {"sharpness": KernelRidgeSettings.sharpness} | dict.fromkeys(kinds, _INITIAL_NOISE)
    fixed = [name for name in grams if len(grams) == 1 or values[name] == _INITIAL_EMBEDDING_WEIGHT]
    factors = {name: 1.6 if name == "sharpness" else 2.5 for name in values if name not in fixed}
    # With few labels the error is noisy, so a step must gain more.
    margin = 0.3 / max(sum(kind.present.nnz for kind in kinds.values()), 1)
    best = search_coordinates(compute_error, values, factors, margin=margin)
    noise = tuple(best.get(f"noise {index}", _INITIAL_NOISE) for index in range(len(data.kinds)))
    methods = start.methods | {"kernel-ridge": KernelRidgeSettings(best["sharpness"], noise)}
    return replace(start, block_weights={name: best[name] for name in grams}, methods=methods)


def _compute_leave_one_out_error(kernel: FloatArray, centered: FloatArray, noise: float) -> float:
    """Return the log of the summed squared residuals `(K^-1 y)_i / (K^-1)_ii`."""
    kernel[np.diag_indices_from(kernel)] += noise
    cholesky, invert = get_lapack_funcs(("potrf", "trtri"), (kernel,))
    root = invert(cholesky(kernel.T, lower=True, overwrite_a=True)[0], lower=True, overwrite_c=True)[0]
    residuals = root.T @ (root @ centered) / np.square(root).sum(axis=0)[:, None]
    return float(np.log(np.square(residuals).sum(dtype=float) + 1e-9))


def tune_methods(data: TrainingSet, split: Split, start: Hyperparameters) -> Hyperparameters:
    """Search each method's settings. The neighbor graph is tuned through U-C2MR, and then shared."""
    folds = _TuningFolds(data, split)
    names = [name for name, spec in METHOD_SPECS.items() if spec.search_factors]
    graph_specs = {name: METHOD_SPECS[name] for name in names if METHOD_SPECS[name].uses_graph}
    (graph, methods), (_, other_methods) = run_tasks(
        [
            partial(_tune_specs, folds, specs)
            for specs in (graph_specs, {name: METHOD_SPECS[name] for name in names if name not in graph_specs})
        ]
    )
    return replace(start, graph=graph, methods=start.methods | methods | other_methods)


class _TuningFolds:
    """A few folds, reduced to a size at which many fits are affordable."""

    def __init__(self, data: TrainingSet, split: Split) -> None:
        self._pairs: list[tuple[TrainingSet, TrainingSet]] = []
        self._prepared: dict[GraphSettings | None, list[tuple[TrainingSet, ScorerInputs]]] = {}
        self._errors: dict[tuple[object, ...], float] = {}
        max_rows = min(_MAX_TRAINING_ROWS, 3 * int(data.annotated.sum()))
        for fold in split.folds[: min(_MAX_FOLDS, -(-_MIN_VALIDATION_ROWS // len(split.folds[0].test_rows)))]:
            rows = np.flatnonzero(fold.training_mask)
            kinds = [kind.select_rows(rows) for kind in data.kinds]
            rows = rows[sample_rows(kinds, max_rows, np.random.default_rng(data.seed), include_unlabeled=True)]
            self._pairs.append((data.select_rows(rows), data.select_rows(fold.test_rows[:_MAX_VALIDATION_ROWS])))
        # Average precision is noisy on few rows, so a step must gain more.
        self.margin = 0.05 / sum(test.present.nnz for _, test in self._pairs) ** 0.5

    def compute_error(self, spec: MethodSpec, settings: Any, graph: GraphSettings) -> float:
        """Return minus the mean average precision, over the folds and the kinds of label. Each trial is fitted once."""
        if (trial := (spec.fit, settings, graph)) not in self._errors:
            self._errors[trial] = self._measure_error(spec, settings, graph)
        return self._errors[trial]

    def _measure_error(self, spec: MethodSpec, settings: Any, graph: GraphSettings) -> float:
        if (key := graph if spec.uses_graph else None) not in self._prepared:
            self._prepared[key] = [
                (fitted := replace(training, graph_settings=graph), fitted.create_inputs(test, spec.uses_graph))
                for training, test in self._pairs
            ]
        means = []
        for (training, inputs), (_, test) in zip(self._prepared[key], self._pairs, strict=True):
            scores = spec.fit(training, settings).predict(inputs)
            for _, targets, columns in test.list_kinds():
                rows = targets.annotated
                if np.isfinite(
                    values := compute_average_precisions(scores[rows, columns], targets.present[rows])
                ).any():
                    means.append(np.nanmean(values))
        return -float(np.mean(means))


def _tune_specs(folds: _TuningFolds, specs: Mapping[str, MethodSpec]) -> tuple[GraphSettings, dict[str, Any]]:
    graph = _tune_graph(folds, specs["u-c2mr"]) if "u-c2mr" in specs else GraphSettings()
    return graph, {name: _tune_spec(folds, spec, graph) for name, spec in specs.items()}


def _tune_graph(folds: _TuningFolds, spec: MethodSpec) -> GraphSettings:
    def create_settings(values: Values) -> GraphSettings:
        return GraphSettings(values["learned_odds"] / (1 + values["learned_odds"]), values["temperature"])

    def compute_error(values: Values) -> float:
        return folds.compute_error(spec, spec.default_settings, create_settings(values))

    start = {"learned_odds": 1, "temperature": GraphSettings.temperature}
    best = search_coordinates(compute_error, start, {"learned_odds": 4, "temperature": 1.6}, margin=folds.margin)
    # While one neighbor has nearly all the weight, the error is flat, and small steps never leave that plateau.
    warm = best | {"temperature": _MAX_TEMPERATURE}
    return create_settings(warm if compute_error(warm) < compute_error(best) - folds.margin else best)


def _tune_spec(folds: _TuningFolds, spec: MethodSpec, graph: GraphSettings) -> Any:
    def compute_error(values: Values) -> float:
        return folds.compute_error(spec, replace(spec.default_settings, **values), graph)

    start = {name: getattr(spec.default_settings, name) for name in spec.search_factors}
    best = search_coordinates(
        compute_error, start, spec.search_factors, margin=folds.margin, max_steps=spec.max_search_steps
    )
    for name, (value, factor) in spec.optional_terms.items():
        if compute_error(trial := best | {name: value}) < compute_error(best) - folds.margin:
            best = search_coordinates(compute_error, trial, {name: factor}, margin=folds.margin, max_steps=2)
    return replace(spec.default_settings, **best)
