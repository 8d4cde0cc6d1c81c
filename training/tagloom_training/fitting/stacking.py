"""Fits the networks that map stacker inputs to probabilities, on held-out rows."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.optimize import minimize

from tagloom.arrays import BoolArray, FloatArray, IntArray, make_row_slices, sigmoid, softplus
from tagloom.model.ensemble.stacking import StackingNetwork
from tagloom.model.scorers import SCORERS
from tagloom_training.methods.targets import Targets

# The sizes and penalties were chosen on held-out training rows of the collections in docs/accuracy.md.
_BLEND_UNITS, _METHOD_UNITS = 12, 4
_POSITIVES_PER_UNIT, _NEGATIVES_PER_UNIT = 1_250, 2_500
"""The sample sizes grow with the network."""
_ITERATIONS_PER_UNIT = 10
_SKIP_PENALTY = 20.0
_PENALTY_PER_UNIT = 1.25
"""On the hidden layer. It grows with the number of units, so that more units are no less regularised."""
_RARE_LABEL_POWER = 0.35
"""A label's cells are weighted by its count to minus this power: 0 counts cells equally, and 1 labels."""
_FREQUENCY_INPUTS = ["log_prior", "rarity"]


def list_stacker_inputs(
    methods: Collection[str], *, has_names: bool, excluded: Collection[str] = ()
) -> dict[str, list[str]]:
    """Return the input names of the blend's network and of each method's. The first input is a logit by itself.

    An entry of `excluded` removes from the blend each input whose name starts with it.
    """
    blend = ["kernel-ridge:soft_logit", "kernel-ridge:clipped", "kernel-ridge:lift"]
    blend += [f"{m}:{'logit' if SCORERS[m].is_bounded else 'soft_logit'}" for m in methods if m != "kernel-ridge"]
    blend += ["kernel-ridge:image_max", "few_shot"]
    if has_names:
        blend += ["name_reliability", "name_z_score", "name_margin", "name_lift", "name_cosine", "name_cosine_rare"]
    blend = [name for name in blend + _FREQUENCY_INPUTS if not name.startswith(tuple(excluded))]
    shared = (["name_z_score", "name_cosine", "name_cosine_rare"] if has_names else []) + _FREQUENCY_INPUTS
    return {"blend": blend} | {method: [f"{method}:soft_logit", *shared] for method in methods}


def calibrate_method(
    folds: Sequence[Mapping[str, FloatArray]],
    input_names: Sequence[str],
    targets: Targets,
    groups: IntArray,
    *,
    is_blend: bool,
    seed: int,
) -> tuple[StackingNetwork, FloatArray]:
    """Fit one method's network for one kind of label. Return it, and its held-out rows x labels probabilities.

    The blend's network is large enough to overfit. So each half of the `groups` is scored by a network that was
    fitted on the other half, and the served network is the mean of the two.
    """
    truth = targets.present.toarray() > 0
    inputs, start = np.empty((len(input_names), *truth.shape), dtype=np.float16), 0
    for fold in folds:
        rows = slice(start, start := start + len(fold[input_names[0]]))
        for values, name in zip(inputs, input_names, strict=True):
            values[rows] = fold[name]
    observed: BoolArray = np.broadcast_to(targets.annotated[:, None], truth.shape)
    scored_rows = [groups % 2 == half for half in (0, 1)] if is_blend else [np.ones(len(groups), dtype=bool)]
    masks = [observed & ~rows[:, None] for rows in scored_rows] if is_blend else [observed]
    units = _BLEND_UNITS if is_blend else _METHOD_UNITS
    networks = [fit_network(inputs, input_names, truth, mask, units=units, seed=seed) for mask in masks]

    # A label is rarer in exactly those folds that hold out its examples, which would leak the answer.
    frequencies = np.isin(input_names, _FREQUENCY_INPUTS)
    inputs[frequencies] = inputs[frequencies].mean(axis=1, keepdims=True, dtype=np.float32)
    probabilities = np.zeros(truth.shape, dtype=np.float32)
    for is_scored, network in zip(scored_rows, networks, strict=True):
        scored = np.flatnonzero(is_scored)
        for part in make_row_slices(len(scored), truth.shape[1], cells=100_000):
            probabilities[scored[part]] = network.predict(inputs[:, scored[part]])
    return _average_networks(networks), probabilities


def fit_network(
    inputs: FloatArray, input_names: Sequence[str], truth: BoolArray, observed: BoolArray, *, units: int, seed: int
) -> StackingNetwork:
    """Minimise the log loss over the `observed` cells. `inputs` is inputs x images x labels.

    The penalty is centered on passing the first input through as the logit, which is the result when there are too
    few cells to learn from. Rare labels' cells count more, ones and zeros alike, which preserves calibration.
    """
    random = np.random.default_rng(seed)
    ones, zeros = truth & observed, ~truth & observed
    positive_count = max(int(ones.sum()), 1)
    # Most zeros are easy. Importance sampling favours the hard ones, and the weights undo the bias.
    rates = np.sqrt(sigmoid(inputs[0].astype(np.float32))) + 0.02
    rates *= units * _NEGATIVES_PER_UNIT / max(float(rates.sum(where=zeros, dtype=float)), 1)
    rates[truth] = units * _POSITIVES_PER_UNIT / positive_count
    rows, columns = np.nonzero(observed & (random.random(truth.shape, dtype=np.float32) < rates))
    samples, targets = inputs[:, rows, columns].astype(np.float32), truth[rows, columns]
    label_weights = (ones.sum(axis=0) + 3.0) ** -_RARE_LABEL_POWER
    label_weights *= positive_count / float(label_weights @ ones.sum(axis=0)) if ones.any() else 1
    weights = (label_weights[columns] / np.minimum(rates[rows, columns], 1)).astype(np.float32)

    size = len(samples)
    mean = samples.sum(axis=1) / max(len(rows), 1)
    scale = np.sqrt(np.square(samples - mean[:, None]).sum(axis=1) / max(len(rows), 1)) + 0.1
    standardized = np.vstack([(samples - mean[:, None]) / scale[:, None], np.ones(len(rows), dtype=np.float32)])
    penalties = np.repeat([_PENALTY_PER_UNIT * units, _SKIP_PENALTY], [(size + 2) * units, size + 1])

    def split_parameters(parameters: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        hidden, output, skip = np.split(parameters.astype(np.float32), [(size + 1) * units, (size + 2) * units])
        return hidden.reshape(units, size + 1), output, skip

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        hidden, output, skip = split_parameters(parameters)
        activations = np.tanh(hidden @ standardized)
        logits = samples[0] + output @ activations + skip @ standardized
        errors = weights * (sigmoid(logits) - targets)
        value = (weights * (softplus(logits) - targets * logits)).sum(dtype=float)
        by_output = activations @ errors
        activations *= activations
        by_hidden = output[:, None] * ((weighted := standardized * errors).sum(axis=1) - activations @ weighted.T)
        gradient = np.concatenate([by_hidden.ravel(), by_output, standardized @ errors])
        return value + penalties @ parameters**2 / 2, gradient + penalties * parameters

    start = np.concatenate([0.25 * random.standard_normal((size + 1) * units), np.zeros(units + size + 1)])
    solution = minimize(
        compute_loss,
        start,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": units * _ITERATIONS_PER_UNIT, "ftol": 1e-6},
    ).x
    hidden, output, skip = split_parameters(solution)
    hidden_weights, skip_weights = hidden[:, :-1] / scale, skip[:-1] / scale
    bias = float(skip[-1] - skip_weights @ mean)
    skip_weights[0] += 1
    hidden_biases = hidden[:, -1] - hidden_weights @ mean
    return StackingNetwork(tuple(input_names), hidden_weights.T, hidden_biases, output, skip_weights, bias)


def estimate_completeness(probabilities: FloatArray, targets: Targets) -> float:
    """Estimate the fraction of applicable tags that users gave (Elkan and Noto's constant), erring toward 1.

    The model's most confident held-out predictions, a thirtieth as many as the tags given, are nearly all true. So
    those among them that are absent are omissions.
    """
    scores, truth = probabilities[targets.annotated].ravel(), targets.present[targets.annotated].toarray().ravel()
    count = int(truth.sum()) // 30
    if count < 20:
        return 1.0
    fraction = float(truth[np.argpartition(scores, -count)[-count:]].mean())
    return min(1.0, max(0.5, fraction + 0.5 / count**0.5))


def _average_networks(networks: Sequence[StackingNetwork]) -> StackingNetwork:
    return StackingNetwork(
        networks[0].input_names,
        np.hstack([network.hidden_weights for network in networks]),
        np.hstack([network.hidden_biases for network in networks]),
        np.hstack([network.output_weights for network in networks]) / len(networks),
        np.mean([network.skip_weights for network in networks], axis=0),
        sum(network.bias for network in networks) / len(networks),
    )
