"""The peers' encoders, in fp32 on ONNX Runtime's fused operators, with no token merging."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, EncoderSpec
from tagloom.encoders.onnx_builder import OnnxGraphBuilder, Value
from tagloom.encoders.runtime import import_onnx_runtime
from tagloom.encoders.siglip.graphs import add_pooling_head, read_patch_kernel
from tagloom.encoders.siglip.towers import NATIVE_SIDE, PATCH_VALUE_COUNT, WEIGHTS_FILE, WIDTH, SiglipImageTower
from tagloom.encoders.siglip.transformer import LAYER_COUNT, TransformerBuilder
from tagloom.progress import ignore_progress

_VIT_B32_PATCH_SIDE = 32


class FloatTransformerBuilder(TransformerBuilder):
    def add_product(self, tokens: Value, weights: FloatArray, bias: FloatArray | None = None) -> Value:
        products = self.graph("MatMul", tokens, weights.T)
        return products if bias is None else self.graph("Add", products, bias)


def get_image_tower(encoder: EncoderSpec = DEFAULT_ENCODER) -> SiglipImageTower:
    """Return the full-size tower of the checkpoint that `encoder` uses, with the checkpoint's own preprocessing."""
    towers = [spec.image for spec in ENCODERS.values() if spec.text is encoder.text]
    return next(tower for tower in towers if isinstance(tower, SiglipImageTower) and tower.side == NATIVE_SIDE)


def write_peer_graph(output_directory: Path, encoder: EncoderSpec = DEFAULT_ENCODER) -> Path:
    """Write the checkpoint of `encoder` as a graph of about 370 MB, and return its path."""
    builder = _create_builder(path := output_directory / "peer.onnx", encoder)
    graph = builder.graph
    pixels = graph.add_input("pixels", np.float32, [1, get_image_tower(encoder).patch_count, PATCH_VALUE_COUNT])
    bias = builder.read_weight("embeddings.patch_embedding.bias")
    tokens = builder.add_product(pixels, read_patch_kernel(builder), bias)
    tokens = graph("Add", tokens, builder.read_weight("embeddings.position_embedding.weight"))
    graph.save(add_pooling_head(builder, _add_layers(builder, tokens)))
    return path


def write_vit_b32_graph(output_directory: Path) -> Path:
    """Write a graph with the shapes of CLIP's ViT-B/32, Immich's default model. Only its cost is meaningful."""
    builder = _create_builder(path := output_directory / "vit-b32.onnx", DEFAULT_ENCODER)
    graph, random = builder.graph, np.random.default_rng(0)
    patch_count, value_count = (NATIVE_SIDE // _VIT_B32_PATCH_SIDE) ** 2, 3 * _VIT_B32_PATCH_SIDE**2
    pixels = graph.add_input("pixels", np.float32, [1, patch_count, value_count])
    patches = builder.add_product(pixels, random.normal(0, 0.02, (WIDTH, value_count)))
    tokens = _add_layers(builder, graph("Concat", random.normal(0, 1, (1, 1, WIDTH)), patches, axis=1))
    class_token = builder.add_layer_norm(graph("Gather", tokens, 0, axis=1), "post_layernorm")
    graph.save(builder.add_product(class_token, random.normal(0, 0.02, (WIDTH, WIDTH))))
    return path


def _create_builder(path: Path, encoder: EncoderSpec) -> TransformerBuilder:
    checkpoint_path = get_image_tower(encoder).checkpoint.fetch_file(WEIGHTS_FILE, ignore_progress)
    return FloatTransformerBuilder(OnnxGraphBuilder(path), checkpoint_path, "vision_model")


def _add_layers(builder: TransformerBuilder, tokens: Value) -> Value:
    for index in range(LAYER_COUNT):
        layer = f"encoder.layers.{index}"
        [tokens] = builder.add_attention(tokens, layer, builder.add_projections(tokens, layer))
        tokens = builder.add_mlp(tokens, f"{layer}.layer_norm2", f"{layer}.mlp")
    return tokens


class PeerEncoder:
    """A file's bytes -> a unit vector, through a full Pillow decode."""

    def __init__(self, graph_path: Path, thread_count: int, encoder: EncoderSpec = DEFAULT_ENCODER) -> None:
        self._tower = get_image_tower(encoder)
        options = import_onnx_runtime().SessionOptions()
        options.intra_op_num_threads = thread_count
        self._session = import_onnx_runtime().InferenceSession(graph_path, options, ["CPUExecutionProvider"])
        self._input_shape = self._session.get_inputs()[0].shape

    def __call__(self, content: bytes) -> FloatArray:
        patches = self._tower.extract_patches(Image.open(io.BytesIO(content)).convert("RGB"))
        pixels = patches.reshape(self._input_shape).astype(np.float32) / 127.5 - 1
        return normalize_rows(self._session.run(None, {"pixels": pixels})[0][0])
