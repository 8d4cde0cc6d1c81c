"""Token vectors: one vector in the text space for each region of an image, and their stored form."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save

from tagloom.arrays import ByteArray, FloatArray, IntArray, make_row_slices, normalize_rows
from tagloom.atomic_io import write_atomically

TOKEN_SIZE = 192
"""With 4 bits for each dimension, 76 tokens fit in 8 kB. Keeping every token is worth more than keeping every
dimension: this costs .002 of zero-shot mAP, and keeping the best 30 tokens whole costs .012."""

_LEVEL_COUNT = 16
_STEP = 0.35 / TOKEN_SIZE**0.5
"""The uniform quantizer with the least error for a normal variable, at the deviation of a unit vector's entries."""
_LEVELS = (np.arange(_LEVEL_COUNT, dtype=np.float32) - (_LEVEL_COUNT - 1) / 2) * np.float32(_STEP)
_VALUES_BY_BYTE = np.stack(np.meshgrid(_LEVELS, _LEVELS), axis=-1).reshape(-1, 2)
"""256 x 2: the values of a byte's low and high bits."""


@dataclass(frozen=True)
class TokenFormat:
    """The layout of an image's tokens as one row of bytes: the vectors, then the token of each patch.

    Attributes:
        token_count: The tokens that leave the encoder. Each covers one or more patches.
        grid_side: The patches along each side of the image.
        projection_path: The stored `projection`.
    """

    token_count: int
    grid_side: int
    projection_path: Path

    @property
    def vector_byte_count(self) -> int:
        return self.token_count * TOKEN_SIZE // 2

    @property
    def byte_count(self) -> int:
        return self.vector_byte_count + self.grid_side**2

    @cached_property
    def projection(self) -> FloatArray:
        """embedding size x `TOKEN_SIZE`: the directions of the text space in which words differ most."""
        return load_file(self.projection_path)["projection"].astype(np.float32)

    def write_projection(self, text_vectors: FloatArray) -> None:
        """Fit `projection` to words x embedding size. It changes every stored token, so it needs a new key."""
        directions = np.linalg.eigh(text_vectors.T @ text_vectors)[1][:, : -TOKEN_SIZE - 1 : -1]
        write_atomically(self.projection_path, save({"projection": directions.astype(np.float16, "C")}), mode=None)

    def pack_tokens(self, vectors: FloatArray, patch_tokens: IntArray) -> ByteArray:
        """Return one image's row, given tokens x `TOKEN_SIZE` `vectors` and the token index of each patch."""
        levels = np.floor(normalize_rows(vectors) / _STEP + _LEVEL_COUNT / 2).clip(0, _LEVEL_COUNT - 1)
        low, high = levels.reshape(-1, 2).T
        return np.concatenate([low + _LEVEL_COUNT * high, patch_tokens]).astype(np.uint8)


@dataclass(frozen=True)
class ImageTokens:
    """The tokens of some images. They are unpacked a few images at a time, which takes eight times the memory."""

    format: TokenFormat
    packed: ByteArray
    """images x `format.byte_count`."""

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: slice | IntArray) -> Self:
        return type(self)(self.format, self.packed[rows])

    def compute_cosines(self, directions: FloatArray) -> FloatArray:
        """Return images x tokens x labels, for `directions` (labels x `TOKEN_SIZE`) from `format.projection`."""
        vectors = _VALUES_BY_BYTE.take(self.packed[:, : self.format.vector_byte_count], axis=0)
        cosines: FloatArray = vectors.reshape(-1, TOKEN_SIZE) @ directions.T
        return cosines.reshape(len(self), self.format.token_count, len(directions))

    def compute_best_cosines(self, directions: FloatArray) -> FloatArray:
        """Return images x labels: the maximum of `compute_cosines` over each image's tokens."""
        best = np.empty((len(self), len(directions)), dtype=np.float32)
        for rows in make_row_slices(len(self), self.format.token_count * max(len(directions), TOKEN_SIZE), 250_000):
            best[rows] = self[rows].compute_cosines(directions).max(axis=1)
        return best

    def get_patch_tokens(self) -> ByteArray:
        """Return images x rows x columns: the index of the token that covers each patch."""
        return self.packed[:, self.format.vector_byte_count :].reshape(-1, self.format.grid_side, self.format.grid_side)
