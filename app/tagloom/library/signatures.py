"""Recognizing a picture that was saved again, when its identity has changed. A signature reveals no pixels."""

import io

import numpy as np
from PIL import Image

_GRID_SIZE, _FREQUENCY_COUNT = 32, 8
_COSINES = np.cos(np.pi / _GRID_SIZE * np.outer(np.arange(1, _FREQUENCY_COUNT + 1), np.arange(_GRID_SIZE) + 0.5))
_MAX_DIFFERING_BITS = 10


def compute_signature(thumbnail: bytes | None, taken_at: float | None) -> str:
    """Return the perceptual hash of the JPEG `thumbnail` and the capture time. Either is empty if it is unknown."""
    return f"{next(iter(_compute_hashes(thumbnail)), '')} {taken_at or ''}"


def matches_signature(signature: str, thumbnail: bytes | None, taken_at: float | None) -> bool:
    """Return whether a picture has the capture time of `signature`, or its perceptual hash in any rotation."""
    stored_hash, _, stored_time = signature.partition(" ")
    hashes = _compute_hashes(thumbnail) if stored_hash else []
    is_similar = any((int(stored_hash) ^ value).bit_count() <= _MAX_DIFFERING_BITS for value in hashes)
    return is_similar or stored_time == str(taken_at)


def _compute_hashes(thumbnail: bytes | None) -> list[int]:
    """Return the signs of the 64 lowest cosine frequencies of the brightness, for each of the four rotations."""
    try:
        image = Image.open(io.BytesIO(thumbnail or b"")).convert("F")
    except OSError:
        return []
    grid = np.asarray(image.resize((_GRID_SIZE, _GRID_SIZE), Image.Resampling.BOX))
    signs = (_COSINES @ np.rot90(grid, turns) @ _COSINES.T > 0 for turns in range(4))
    return [int.from_bytes(np.packbits(bits).tobytes()) for bits in signs]
