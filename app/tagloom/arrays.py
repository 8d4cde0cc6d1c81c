"""Array types and small numerical functions. Rows are always images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type PixelArray = NDArray[np.uint8]
type ByteArray = NDArray[np.uint8]
type Features = Mapping[str, NDArray[Any]]
"""Block name -> images x the block's size, as extracted: float32 that is not yet normalised, or packed tokens."""

PACKED_KEY_SUFFIX = "-packed"
"""Ends the extractor key of a block that holds bytes."""


def get_vector_dtype(extractor_key: str) -> np.dtype[Any]:
    """Return the type in which the block with `extractor_key` is extracted and stored."""
    return np.dtype("u1" if extractor_key.endswith(PACKED_KEY_SUFFIX) else "<f4")


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale each row to length one. A row of zeros stays zero."""
    scaled: FloatArray = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


def sigmoid(logits: FloatArray) -> FloatArray:
    """`1 / (1 + exp(-x))`, through `tanh`: it cannot overflow, and NumPy vectorises it."""
    values: FloatArray = np.tanh(0.5 * logits)
    values += 1
    values *= 0.5
    return values


def make_row_slices(rows: int, columns: int, cells: int = 2_000_000) -> list[slice]:
    """Split `rows` into slices, so that each slice of a rows x columns matrix has at most about `cells` elements."""
    step = max(1, cells // max(columns, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def get_top_columns(values: FloatArray, count: int) -> IntArray:
    """Return rows x `count`: the column indices of the largest values of each row, in descending order."""
    count = min(count, values.shape[1])
    if count == 0:
        return np.zeros((len(values), 0), dtype=np.intp)
    columns = np.sort(np.argpartition(values, -count, axis=1)[:, -count:], axis=1)
    order = np.argsort(-np.take_along_axis(values, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def logit(probabilities: FloatArray) -> FloatArray:
    """The inverse of the sigmoid, clipped to stay finite in float32."""
    clipped = np.clip(probabilities, 1e-6, 1 - 1e-5)
    logits: FloatArray = np.log(clipped / (1 - clipped))
    return logits


def softplus(values: FloatArray) -> FloatArray:
    """`log(1 + exp(x))`, several times faster than `np.logaddexp`."""
    result: FloatArray = np.log1p(np.exp(-np.abs(values)))
    result += np.maximum(values, 0)
    return result
