"""The layers that both towers share, in int8. A tensor is 1 x tokens x width."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

from tagloom.arrays import FloatArray, IntArray
from tagloom.encoders.onnx_builder import OnnxGraphBuilder, Value
from tagloom.encoders.siglip.towers import WIDTH

LAYER_COUNT = 12
HEAD_COUNT = 12
HEAD_WIDTH = WIDTH // HEAD_COUNT

_LAYER_NORM_EPSILON = 1e-6
_GELU_MARGIN = 0.2
"""Slightly more than the magnitude of GELU's minimum, 0.17."""


def quantize_weights(weights: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return outputs x inputs `weights` as int8 levels (inputs x outputs), and the scale of each output.

    An x86 CPU without VNNI adds the products of two neighbouring inputs in 16 bits, with saturation. So each pair of
    levels sums to at most 128, rounding included, which no uint8 inputs can carry past 32,767.
    """
    pairs = weights[:, ::2] + weights[:, 1::2]
    scales = np.maximum(np.abs(weights).max(axis=1), np.abs(pairs).max(axis=1)) / 127
    return np.rint(weights / scales[:, None]).astype(np.int8).T, scales


class TransformerBuilder:
    """Adds the layers of one tower to `graph`.

    Args:
        tower: `vision_model` or `text_model`.
        ranges: Layer normalization's name -> 2 x width: the minimum and maximum of each output channel.
    """

    def __init__(
        self, graph: OnnxGraphBuilder, checkpoint_path: Path, tower: str, ranges: Mapping[str, FloatArray] | None = None
    ) -> None:
        self.graph = graph
        self._checkpoint_path, self._tower, self._ranges = checkpoint_path, tower, ranges or {}
        self.unbalanced_outputs: dict[str, Value] = {}
        """The outputs of the normalizations that feed dense layers and have no range."""

    def read_weight(self, name: str) -> FloatArray:
        with safe_open(self._checkpoint_path, "numpy") as file:  # Reopened, so that its pages do not stay resident.
            tensor: FloatArray = file.get_tensor(f"{self._tower}.{name}")
        return tensor

    def add_layer_norm(self, tokens: Value, name: str) -> Value:
        return self.graph("LayerNormalization", tokens, *self._read_parameters(name), epsilon=_LAYER_NORM_EPSILON)

    def add_dense(self, tokens: Value, name: str) -> Value:
        return self.add_product(tokens, *self._read_parameters(name))

    def add_product(self, tokens: Value, weights: FloatArray, bias: FloatArray | None = None) -> Value:
        """Add `tokens @ weights.T + bias` in int8. The input is quantized over the range that it has in each run."""
        levels, scales = quantize_weights(weights)
        return self.graph("DynamicQuantizeMatMul", tokens, levels, scales, "", "" if bias is None else bias)

    def add_projections(self, tokens: Value, layer: str) -> list[Value]:
        """Return the queries, keys and values of `layer`."""
        names = [f"{layer}.self_attn.{part}_proj" for part in "qkv"]
        return self.add_normalized_dense(tokens, f"{layer}.layer_norm1", names)

    def add_attention(
        self, tokens: Value, layer: str, inputs: list[Value], *, score_gain: float = 1, return_weights: bool = False
    ) -> list[Value]:
        """Return `tokens` plus the attention over `inputs`: queries, keys, values and an optional score bias.

        `score_gain` multiplies the scores. With `return_weights`, the attention weights follow: 1 x heads x queries x
        keys.
        """
        attended, *weights = self.graph.add_node(
            "Attention",
            *inputs,
            outputs=(0, 3) if return_weights else (0,),
            scale=score_gain / HEAD_WIDTH**0.5,
            q_num_heads=HEAD_COUNT,
            kv_num_heads=HEAD_COUNT,
            qk_matmul_output_mode=3 if return_weights else 0,
        )
        return [self.graph("Add", tokens, self.add_dense(attended, f"{layer}.self_attn.out_proj")), *weights]

    def add_mlp(self, tokens: Value, norm: str, name: str, *, scale_each_token: bool = False) -> Value:
        """Return `tokens` plus two dense layers around a GELU.

        In some layers a few tokens reach a hundred times the others' values, and one int8 range for all would round
        the others to zero. `scale_each_token` gives each token its own range.
        """
        graph = self.graph
        hidden = graph("FastGelu", *self.add_normalized_dense(tokens, norm, [f"{name}.fc1"]))
        if not scale_each_token:
            return graph("Add", tokens, self.add_dense(hidden, f"{name}.fc2"))
        weights, bias = self._read_parameters(f"{name}.fc2")
        peaks = graph("Add", graph("ReduceMax", hidden, [-1]), _GELU_MARGIN)
        output = graph("Mul", self.add_product(graph("Div", hidden, peaks), weights), peaks)
        return graph("Add", tokens, graph("Add", output, bias))

    def add_normalized_dense(self, tokens: Value, norm: str, names: list[str]) -> list[Value]:
        """Add dense layers on one normalized input.

        A few channels have ten times the range of the rest, and would take most of int8's levels. Given the ranges,
        the normalization centres and scales each channel, and the dense layers invert that (as in SmoothQuant).
        """
        if norm not in self._ranges:
            self.unbalanced_outputs[norm] = self.add_layer_norm(tokens, norm)
            return [self.add_dense(self.unbalanced_outputs[norm], name) for name in names]
        layers = [self._read_parameters(name) for name in names]
        low, high = self._ranges[norm].astype(np.float64)
        centre, width = (low + high) / 2, np.maximum(high - low, np.median(high - low) / 10)
        weight_norms = np.sqrt(sum(np.square(weights).sum(axis=0, dtype=np.float64) for weights, _ in layers))
        scale = np.sqrt(width / weight_norms)
        gain, shift = self._read_parameters(norm)
        parameters = gain / scale, (shift - centre) / scale
        balanced = self.graph("LayerNormalization", tokens, *parameters, epsilon=_LAYER_NORM_EPSILON)
        return [self.add_product(balanced, weights * scale, bias + weights @ centre) for weights, bias in layers]

    def _read_parameters(self, name: str) -> tuple[FloatArray, FloatArray]:
        return self.read_weight(f"{name}.weight"), self.read_weight(f"{name}.bias")
