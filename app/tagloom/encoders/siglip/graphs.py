"""The ONNX graphs of both towers. Imported only to build the cache."""

import math
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import numpy as np
from onnx import TensorProto
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.interpolate import CubicSpline

from tagloom.arrays import FloatArray, make_row_slices
from tagloom.encoders.onnx_builder import OnnxGraphBuilder, Value
from tagloom.encoders.siglip.towers import (
    NATIVE_SIDE,
    PATCH_SIDE,
    PATCH_VALUE_COUNT,
    TEXT_TOKEN_COUNT,
    WIDTH,
    SiglipImageTower,
    SiglipTokenTower,
)
from tagloom.encoders.siglip.transformer import (
    HEAD_COUNT,
    HEAD_WIDTH,
    LAYER_COUNT,
    TransformerBuilder,
    quantize_weights,
)
from tagloom.progress import ProgressCallback

_INFINITE_COST = 1e9
_EPSILON = 1e-9


def write_text_graph(path: Path, checkpoint_path: Path, progress: ProgressCallback) -> None:
    """Write the graph from 1 x 64 token ids to one vector, and its weights beside it."""
    graph = OnnxGraphBuilder(path)
    builder = TransformerBuilder(graph, checkpoint_path, "text_model")
    ids = graph.add_input("ids", np.int64, [1, TEXT_TOKEN_COUNT])
    embeddings = graph("Gather", graph.add_external_constant(_read_token_table(checkpoint_path)), ids)
    positions = builder.read_weight("embeddings.position_embedding.weight")
    tokens = graph("Add", graph("Cast", embeddings, to=TensorProto.FLOAT), positions)
    for index in range(LAYER_COUNT):
        layer = f"encoder.layers.{index}"
        queries, keys, values = builder.add_projections(tokens, layer)
        if index == LAYER_COUNT - 1:  # Only the last token is pooled.
            tokens, queries = (graph("Gather", tensor, [-1], axis=1) for tensor in (tokens, queries))
        [tokens] = builder.add_attention(tokens, layer, [queries, keys, values])
        tokens = builder.add_mlp(tokens, f"{layer}.layer_norm2", f"{layer}.mlp", scale_each_token=True)
        progress("Building the text encoder", index + 1, LAYER_COUNT)
    projected = graph(
        "MatMul", builder.add_layer_norm(tokens, "final_layer_norm"), builder.read_weight("head.weight").T
    )
    graph.save(graph("Add", projected, builder.read_weight("head.bias")))


def write_image_graph(path: Path, checkpoint_path: Path, tower: SiglipImageTower, progress: ProgressCallback) -> None:
    """Write the graph from `tower.extract_patches` to the results of `add_image_tower`, and its weights beside it."""
    builder = TransformerBuilder(OnnxGraphBuilder(path), checkpoint_path, "vision_model", load_file(tower.ranges_path))
    builder.graph.save(*add_image_tower(builder, tower, progress))


def add_image_tower(builder: TransformerBuilder, tower: SiglipImageTower, progress: ProgressCallback) -> list[Value]:
    """Add the input and every layer, and return the pooled vector.

    For a `SiglipTokenTower`, the token vectors follow, and then their tokens x patches membership matrix.
    """
    graph, token_count, merges = builder.graph, tower.patch_count, dict(tower.merges)
    patches = graph.add_input("patches", np.uint8, [1, token_count, PATCH_VALUE_COUNT])
    tokens = _add_patch_embedding(builder, patches, tower)
    sizes: Value | FloatArray = np.ones((token_count, 1))
    log_sizes: Value | float = 0.0
    score_bias: list[Value] = []
    memberships: list[Value] = []
    # A softmax over fewer patches has less entropy than in training. Lower scores restore it.
    score_gain = math.log(token_count, (NATIVE_SIDE // PATCH_SIDE) ** 2)
    for index in range(LAYER_COUNT):
        layer = f"encoder.layers.{index}"
        queries, keys, values = builder.add_projections(tokens, layer)
        inputs = [queries, keys, values, *score_bias]
        tokens, *attention = builder.add_attention(
            tokens, layer, inputs, score_gain=score_gain, return_weights=index in merges
        )
        if index in merges:
            tokens, membership = _add_token_merging(graph, tokens, keys, attention[0], token_count, merges[index])
            memberships.append(membership)
            token_count, sizes = merges[index], graph("MatMul", membership, sizes)
            # With this bias in a softmax, a token of n patches counts n times. A token may have no patches.
            log_sizes = graph("Log", graph("Max", graph("Transpose", sizes), _EPSILON))
            score_bias = [graph("Expand", log_sizes, [1, 1, token_count, token_count])]
        tokens = builder.add_mlp(
            tokens, f"{layer}.layer_norm2", f"{layer}.mlp", scale_each_token=index in tower.outlier_layers
        )
        progress("Building the image encoder", index + 1, LAYER_COUNT)
    pooled = add_pooling_head(builder, tokens, log_sizes)
    if not isinstance(tower, SiglipTokenTower):
        return [pooled]
    patches = reduce(lambda later, earlier: graph("MatMul", later, earlier), reversed(memberships))
    return [pooled, _add_token_head(builder, tokens, tower.token_format.projection), patches]


def read_patch_kernel(builder: TransformerBuilder) -> FloatArray:
    """Return the first convolution as a dense layer: width x the RGB values of a patch, row by row."""
    return builder.read_weight("embeddings.patch_embedding.weight").transpose(0, 2, 3, 1).reshape(WIDTH, -1)


def add_pooling_head(builder: TransformerBuilder, tokens: Value, log_sizes: Value | float = 0.0) -> Value:
    """Add attention pooling with one learned query, without computing keys or values for the tokens.

    The query is constant, so it folds into the key weights. The value weights apply after the tokens are averaged.
    """
    graph, read_weight = builder.graph, builder.read_weight
    tokens = builder.add_layer_norm(tokens, "post_layernorm")
    to_query, to_key, to_value = read_weight("head.attention.in_proj_weight").reshape(3, HEAD_COUNT, HEAD_WIDTH, WIDTH)
    query_bias, _, value_bias = read_weight("head.attention.in_proj_bias").reshape(3, HEAD_COUNT, HEAD_WIDTH)
    query = (to_query @ read_weight("head.probe").ravel().astype(np.float64) + query_bias) / HEAD_WIDTH**0.5
    # With the constant on the left, the order of the sums would depend on the thread count.
    scores = graph("Transpose", graph("MatMul", tokens, np.einsum("hd,hdw->wh", query, to_key)), perm=[0, 2, 1])
    averages = graph("MatMul", graph("Softmax", graph("Add", scores, log_sizes)), tokens)
    values = graph("MatMul", graph("Reshape", averages, [HEAD_COUNT, 1, WIDTH]), to_value.swapaxes(1, 2))
    pooled = graph("Add", graph("Reshape", values, [1, WIDTH]), value_bias.ravel())
    return builder.add_mlp(builder.add_dense(pooled, "head.attention.out_proj"), "head.layernorm", "head.mlp")


def _add_token_head(builder: TransformerBuilder, tokens: Value, projection: FloatArray) -> Value:
    """Put each token through the pooling head by itself, and apply `projection`.

    Attention over one token is its value, so two dense layers fold into one, and `projection` folds into the last.
    """
    graph, read_weight = builder.graph, builder.read_weight
    to_output = read_weight("head.attention.out_proj.weight")
    weights = to_output @ read_weight("head.attention.in_proj_weight")[-WIDTH:]
    bias = to_output @ read_weight("head.attention.in_proj_bias")[-WIDTH:] + read_weight("head.attention.out_proj.bias")
    values = builder.add_product(builder.add_layer_norm(tokens, "post_layernorm"), weights, bias)
    hidden = graph("FastGelu", *builder.add_normalized_dense(values, "head.layernorm", ["head.mlp.fc1"]))
    output_layer = (projection.T @ read_weight(f"head.mlp.fc2.{part}") for part in ("weight", "bias"))
    return graph("Add", builder.add_product(values, projection.T), builder.add_product(hidden, *output_layer))


def _read_token_table(checkpoint_path: Path) -> Iterator[FloatArray]:
    """Yield the table in float16 chunks: SigLIP 2's has 790 MB in float32."""
    name = "text_model.embeddings.token_embedding.weight"
    with safe_open(checkpoint_path, "numpy") as file:
        shape = file.get_slice(name).get_shape()
    for rows in make_row_slices(*shape):
        with safe_open(checkpoint_path, "numpy") as file:
            yield file.get_slice(name)[rows].astype(np.float16)


def _add_patch_embedding(builder: TransformerBuilder, patches: Value, tower: SiglipImageTower) -> Value:
    """Pixels are uint8 already. Their scaling to [-1, 1] is `(x - 128) / 127.5 + 1 / 255`."""
    graph, kernel, grid_side = builder.graph, read_patch_kernel(builder), tower.side // PATCH_SIDE
    if tower.quantize_patches:
        levels, scales = quantize_weights(kernel)
        products = graph("MatMulIntegerToFloat", patches, levels, 1 / 127.5, scales, np.uint8(128))
    else:
        products = graph("MatMul", graph("DequantizeLinear", patches, 1 / 127.5, np.uint8(128)), kernel.T)
    bias = builder.read_weight("embeddings.patch_embedding.bias") + kernel.sum(axis=1, dtype=np.float64) / 255
    native_side = NATIVE_SIDE // PATCH_SIDE
    positions = builder.read_weight("embeddings.position_embedding.weight").reshape(native_side, native_side, WIDTH)
    resampling = _compute_resampling(native_side, grid_side)
    positions = np.einsum("ay,bx,yxw->abw", resampling, resampling, positions, optimize=True)
    return graph("Add", products, positions.reshape(-1, WIDTH) + bias)


def _compute_resampling(native_side: int, grid_side: int) -> FloatArray:
    """Return grid_side x native_side weights that resample one axis of the position table.

    The border's embeddings are distinct, so they are copied, and the interior is interpolated without them. On a
    coarser grid the interior starts further in, which keeps the output closest to that of the native input.
    """
    identity, inset = np.eye(native_side), 2 * native_side / grid_side - 1
    interpolate = CubicSpline(np.arange(1, native_side - 1), identity[1:-1])
    return np.vstack(
        [identity[0], interpolate(np.linspace(inset, native_side - 1 - inset, grid_side - 2)), identity[-1]]
    )


def _add_token_merging(
    graph: OnnxGraphBuilder, tokens: Value, keys: Value, attention: Value, token_count: int, kept_count: int
) -> tuple[Value, Value]:
    """Return `kept_count` weighted means of the tokens, and their kept x tokens membership matrix.

    Token Merging (Bolya et al.) pairs tokens by similarity alone. Here a merge has Ward's cost `d a b / (a + b)`, where
    `d` is the distance between two keys, and `a` and `b` are the attention that the tokens receive. The tokens that
    would cost most to merge into a more important one are kept.
    """
    query_count = HEAD_COUNT * token_count
    received = graph("MatMul", np.ones((1, query_count)), graph("Reshape", attention, [query_count, token_count]))
    importance = graph("Max", received, _EPSILON)
    directions = graph("LpNormalization", graph("Reshape", keys, [token_count, WIDTH]))
    distances = graph("Sub", 1.0, graph("FusedMatMul", directions, directions, transB=1))
    inverse = graph("Reciprocal", importance)
    costs = graph("Div", distances, graph("Add", inverse, graph("Transpose", inverse)))
    is_more_important = graph("Greater", importance, graph("Transpose", importance))
    min_costs = graph("ReduceMin", graph("Where", is_more_important, costs, _INFINITE_COST), [1], keepdims=0)
    _, kept = graph.add_node("TopK", min_costs, [kept_count], outputs=(0, 1))
    nearest = graph("ArgMin", graph("Gather", distances, kept), axis=0)
    membership = graph("Cast", graph("Equal", np.arange(kept_count)[:, None], nearest), to=TensorProto.FLOAT)
    return graph("MatMul", graph("LpNormalization", graph("Mul", membership, importance), p=1), tokens), membership
