"""Decides whether two thumbnails show the same picture.

It compares pixels, because a model's features are trained to make different photos of one subject similar.
"""

import io
import math

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import uniform_filter

from tagloom.arrays import FloatArray

SIGNATURE_SIZE = 16
MAX_SIGNATURE_DISTANCE = 0.15
"""The signatures of copies lie within this Euclidean distance. `benchmarks.duplicates` measures these thresholds."""

_COMPRESSION_NOISE = 8.0
"""In grey levels: lower contrast can be an artifact of compression."""
_MAX_LOG_ASPECT_DIFFERENCE = 0.05
_MAX_DETAIL_DIFFERENCE = 0.45
_MAX_LOCAL_DIFFERENCE = 0.9
_MAX_CHROMA_DIFFERENCE = 14.0


def compute_signature(thumbnail: bytes) -> FloatArray:
    """Return the brightness and the 15 lowest DCT coefficients, relative to the contrast, of a JPEG."""
    image = Image.open(io.BytesIO(thumbnail))
    # At a reduced scale the last row and column can be partial pixels, which `box` excludes.
    _, box = image.draft("L", (32, 32)) or (None, None)
    grey = np.asarray(image.convert("L").resize((16, 16), Image.Resampling.BILINEAR, box), dtype=np.float32)
    coefficients: FloatArray = np.asarray(dctn(grey, norm="ortho"))[:4, :4].ravel() / 16
    coefficients[0] /= 128
    coefficients[1:] /= np.linalg.norm(coefficients[1:]) + _COMPRESSION_NOISE
    return coefficients


def is_same_picture(first: bytes, second: bytes) -> bool:
    """Return true for a resized or recompressed copy, and false for a crop, a recolouring or a burst's next frame."""
    if first == second:
        return True
    images = [Image.open(io.BytesIO(thumbnail)) for thumbnail in (first, second)]
    log_aspects = [math.log(image.width / image.height) for image in images]
    if abs(log_aspects[0] - log_aspects[1]) > _MAX_LOG_ASPECT_DIFFERENCE:
        return False
    # A third of the smaller resolution is coarse enough to suppress compression and resampling artifacts.
    width, height = min(image.size for image in images)
    size = math.ceil(width / 3), math.ceil(height / 3)
    pixels = [
        np.asarray(image.convert("YCbCr").resize(size, Image.Resampling.BILINEAR), dtype=np.float32) for image in images
    ]
    difference = pixels[0] - pixels[1]
    details = [planes[..., 0] - uniform_filter(planes[..., 0], 5) for planes in pixels]
    energy = (details[0] ** 2 + details[1] ** 2) / 2
    local_tolerance = _MAX_LOCAL_DIFFERENCE * (_compute_local_rms(energy) + _COMPRESSION_NOISE)
    return bool(
        np.mean((details[0] - details[1]) ** 2) <= _MAX_DETAIL_DIFFERENCE**2 * (energy.mean() + 1)
        and np.all(_compute_local_rms(difference[..., 0] ** 2) <= local_tolerance)
        and np.abs(uniform_filter(difference[..., 1:], (8, 8, 1))).max() <= _MAX_CHROMA_DIFFERENCE
    )


def _compute_local_rms(squares: FloatArray) -> FloatArray:
    rms: FloatArray = np.sqrt(np.abs(uniform_filter(squares, 4)))
    return rms
