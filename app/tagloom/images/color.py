"""Conversion to sRGB from an ICC profile, or from the code points of ITU-T H.273, which also describe HDR."""

import io
import itertools
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from tagloom.arrays import FloatArray

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

# Transfer characteristics, from H.273 table 3.
GAMMA_2_2, LINEAR, SRGB, PQ, HLG = 4, 8, 13, 16, 18
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408.
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2  # ITU-R BT.2100's reference display.
_TONE_MAPPING_KNEE = 0.75

# The chromaticities (x, y) of red, green and blue, from H.273 table 2. Each has the white point D65.
_BT709_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
    -1: ((0.640, 0.330), (0.210, 0.710), (0.150, 0.060)),  # Adobe RGB, which has no code point
}
_D65 = (0.3127, 0.3290)
_MAX_PROFILE_BYTES = 8 * 2**20
_MAX_IDENTITY_ERROR = 2


class CodePoints(NamedTuple):
    """A colour space as H.273 numbers it."""

    primaries: int
    transfer: int


ADOBE_RGB = CodePoints(-1, GAMMA_2_2)


def apply_icc_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert `image` to sRGB. A `profile` that is damaged, or is for another mode, is ignored, as viewers do."""
    transform = _build_transform(profile, image.mode) if len(profile) <= _MAX_PROFILE_BYTES else None
    return image.convert("RGB") if transform is None else transform.apply(image)


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Cached, because building a transform costs more than decoding a photo, and a collection has few profiles."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            flags=ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    except OSError, ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _is_identity(transform) else transform


def _is_identity(transform: ImageCmsTransform) -> bool:
    """Most profiles are sRGB under one of its many names."""
    colors = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], dtype=np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colors)), dtype=np.int16)
    return bool(np.abs(converted - colors).max() <= _MAX_IDENTITY_ERROR)


def apply_code_points(image: Image.Image, code_points: CodePoints) -> Image.Image:
    """Convert an RGB `image` to sRGB. HDR's reference white becomes white, and brighter values are compressed."""
    primaries, transfer = code_points
    if primaries not in _WIDE_PRIMARIES and transfer not in {PQ, HLG, LINEAR}:
        return image
    light = _decode_transfer(np.linspace(0, 1, 256), transfer).astype(np.float32)[np.asarray(image)]
    if primaries in _WIDE_PRIMARIES:
        matrix = np.linalg.solve(_compute_xyz_matrix(_BT709_PRIMARIES), _compute_xyz_matrix(_WIDE_PRIMARIES[primaries]))
        light = light @ matrix.T.astype(np.float32)
    if transfer in {PQ, HLG}:
        light = _compress_highlights(light)
    return Image.fromarray((encode_srgb(light) * 255 + 0.5).astype(np.uint8))


def encode_srgb(light: FloatArray) -> FloatArray:
    """Apply sRGB's transfer function (IEC 61966-2-1) to linear `light`, clipped to 0 to 1."""
    light = light.clip(0, 1)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _decode_transfer(signal: FloatArray, transfer: int) -> FloatArray:
    """Return linear light, where 1 is the reference white. The constants are those of ITU-R BT.2100."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return np.asarray(nits / _REFERENCE_WHITE_NITS)
    if transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return np.asarray(_HLG_PEAK_NITS * scene**_HLG_SYSTEM_GAMMA / _REFERENCE_WHITE_NITS)
    if transfer in {LINEAR, GAMMA_2_2}:
        return signal if transfer == LINEAR else signal**2.2
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compress_highlights(light: FloatArray) -> FloatArray:
    """Map the values above the knee into the range between the knee and 1, keeping each pixel's hue."""
    knee = _TONE_MAPPING_KNEE
    peak = np.maximum(light.max(axis=-1, keepdims=True), knee)
    excess = peak - knee
    return np.asarray(light * ((knee + (1 - knee) * excess / (excess + 1 - knee)) / peak))


def _compute_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> FloatArray:
    """Return the (3, 3) matrix from linear RGB in `primaries` to CIE XYZ."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]))
