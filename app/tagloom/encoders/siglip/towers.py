"""The two towers: their parameters, preprocessing and loading. Each run holds one input, so results are repeatable."""

import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from tagloom.arrays import PACKED_KEY_SUFFIX, FloatArray, PixelArray, normalize_rows
from tagloom.encoders.cache import Checkpoint
from tagloom.encoders.runtime import Session, open_adaptive_session, open_session
from tagloom.encoders.spec import ImageEncoder, ImageEncoding
from tagloom.encoders.tokens import TokenFormat
from tagloom.progress import ProgressCallback, ignore_progress

WIDTH = 768
NATIVE_SIDE = 224
PATCH_SIDE = 16
PATCH_VALUE_COUNT = PATCH_SIDE * PATCH_SIDE * 3
TEXT_TOKEN_COUNT = 64
WEIGHTS_FILE = "model.safetensors"

_END_TOKEN = 1

_image_lock, _text_lock = threading.Lock(), threading.Lock()
_image_encoders: dict[SiglipImageTower, ImageEncoder] = {}
_text_encoders: dict[SiglipTextTower, Callable[[str], FloatArray]] = {}


@dataclass(frozen=True)
class SiglipTextTower:
    """Reads the first 63 tokens of a text. The token table is memory-mapped, so it stays on disk."""

    checkpoint: Checkpoint
    tokenizer_file: str
    padding_token: int

    @property
    def key(self) -> str:
        return f"{self.checkpoint.repository}@{self.checkpoint.revision[:7]}-int8-1"

    def load(self) -> Callable[[str], FloatArray]:
        with _text_lock:
            if self not in _text_encoders:
                _text_encoders[self] = self._create_encoder(self.ensure_built(ignore_progress))
            return _text_encoders[self]

    def ensure_built(self, progress: ProgressCallback) -> Path:
        def build(output_directory: Path) -> None:
            from tagloom.encoders.siglip.graphs import write_text_graph

            write_text_graph(
                output_directory / "text.onnx", self.checkpoint.fetch_file(WEIGHTS_FILE, progress), progress
            )
            tokenizer_path = self.checkpoint.fetch_file(self.tokenizer_file, progress)
            shutil.copyfile(tokenizer_path, output_directory / self.tokenizer_file)

        return self.checkpoint.ensure_built(("text.onnx", "text.weights", self.tokenizer_file), build)

    def _create_encoder(self, directory: Path) -> Callable[[str], FloatArray]:
        tokenize, session = _load_tokenizer(directory / self.tokenizer_file), open_session(directory / "text.onnx", 1)

        def encode(text: str) -> FloatArray:
            valid_text = text.encode(errors="ignore").decode()  # A file name may hold surrogate escapes.
            ids = [*tokenize(valid_text)[: TEXT_TOKEN_COUNT - 1], _END_TOKEN]
            tokens = np.full((1, TEXT_TOKEN_COUNT), self.padding_token)
            tokens[0, : len(ids)] = ids
            return normalize_rows(session(tokens)[0].ravel())

        return encode


@dataclass(frozen=True)
class SiglipImageTower:
    """The image tower of the checkpoint that `text_tower` has.

    Attributes:
        ranges_path: The activation ranges that `ranges.py` measured. They are stored so that every machine builds the
            same weights.
        variant: The suffix of the key and of the graph's file names. A change to any other attribute needs a new one.
        resampling: The resize filter of the checkpoint's processor.
        merges: Pairs of a layer index and the number of tokens that remain after merging in that layer.
        outlier_layers: The layers in which a few tokens' hidden values are far above the rest.
        quantize_patches: Whether the patch embedding runs in int8 like the dense layers, instead of float32.
        side: The input's width and height in pixels. Images are resized without cropping.
    """

    text_tower: SiglipTextTower
    ranges_path: Path
    variant: str
    resampling: Literal["bicubic", "bilinear"]
    merges: tuple[tuple[int, int], ...]
    outlier_layers: tuple[int, ...]
    quantize_patches: bool
    side: int = NATIVE_SIDE

    @property
    def checkpoint(self) -> Checkpoint:
        return self.text_tower.checkpoint

    @property
    def key(self) -> str:
        return self.text_tower.key + self.variant

    @property
    def patch_count(self) -> int:
        return (self.side // PATCH_SIDE) ** 2

    def load(self, progress: ProgressCallback) -> ImageEncoder:
        with _image_lock:
            if self not in _image_encoders:
                session = open_adaptive_session(self.ensure_built(progress))
                _image_encoders[self] = partial(self._encode_image, session)
            return _image_encoders[self]

    def ensure_built(self, progress: ProgressCallback) -> Path:
        """Return the graph's path. The text tower is built too, so that a new phrase later needs no network."""
        graph_name, weights_name = f"{self._file_stem}.onnx", f"{self._file_stem}.weights"

        def build(output_directory: Path) -> None:
            from tagloom.encoders.siglip.graphs import write_image_graph

            checkpoint_path = self.checkpoint.fetch_file(WEIGHTS_FILE, progress)
            write_image_graph(output_directory / graph_name, checkpoint_path, self, progress)

        directory = self.checkpoint.ensure_built((graph_name, weights_name), build)
        if not (directory / "text.onnx").exists():
            self.text_tower.ensure_built(progress)
        return directory / graph_name

    def extract_patches(self, image: Image.Image) -> PixelArray:
        """Return the graph's input for an RGB image: 1 x patches x the RGB bytes of a patch, row by row."""
        grid_side = self.side // PATCH_SIDE
        pixels = np.asarray(image.resize((self.side, self.side), Image.Resampling[self.resampling.upper()]))
        return pixels.reshape(grid_side, PATCH_SIDE, grid_side, -1).swapaxes(1, 2).reshape(1, -1, PATCH_VALUE_COUNT)

    @property
    def _file_stem(self) -> str:
        return f"image{self.variant}"

    def _encode_image(self, session: Session, image: Image.Image) -> ImageEncoding:
        return ImageEncoding(normalize_rows(session(self.extract_patches(image))[0][0]))


@dataclass(frozen=True, kw_only=True)
class SiglipTokenTower(SiglipImageTower):
    """The same tower with token vectors. Its pooled vector differs only by rounding, so `key` is the same."""

    projection_path: Path

    @property
    def token_key(self) -> str:
        return f"{self.key}-tokens-1{PACKED_KEY_SUFFIX}"

    @cached_property
    def token_format(self) -> TokenFormat:
        return TokenFormat(self.merges[-1][1], self.side // PATCH_SIDE, self.projection_path)

    @property
    def _file_stem(self) -> str:
        return f"image{self.variant}-tokens-1"

    def _encode_image(self, session: Session, image: Image.Image) -> ImageEncoding:
        pooled, tokens, membership = session(self.extract_patches(image))
        packed = self.token_format.pack_tokens(tokens[0], membership.argmax(axis=0))
        return ImageEncoding(normalize_rows(pooled[0]), packed)


def _load_tokenizer(path: Path) -> Callable[[str], list[int]]:
    """SigLIP needs the normalization in its `tokenizer.json`. SigLIP 2's would take 330 MB, and SentencePiece 45 MB."""
    if path.suffix == ".json":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(path)).compile()
        return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=path.read_bytes())
    return lambda text: list(processor.encode(text))
