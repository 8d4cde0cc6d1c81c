"""Downscaling any mode or sample type to opaque 8-bit pixels, without a second full-size copy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from tagloom.arrays import PixelArray
from tagloom.images.color import encode_srgb

DEFAULT_SHORT_SIDE = 224
"""The input size of the default encoder. Stored features were computed from images decoded at this size."""

_MAX_LONG_SIDE = 4096
_BAND_PIXELS = 2**18
_RANGE_SAMPLE_SIDE = 256
_OPAQUE_MODES = {"L", "RGB", "CMYK", "LAB"}
_ALPHA_KEY = "tagloom_alpha"
"""In the `info` of a band that was composited on white: the alpha channel that it had."""
_MAX_WHITE_DISTANCE, _MIN_WHITE_SHARE = 32, 0.8
"""Content is white if this share of it, weighted by opacity, is within this distance of 255 in every channel."""
_MAX_MEAN_OPACITY = 0.9
"""Above this, transparency is only a margin, as around the screenshot of a white page."""
_DARK_BACKGROUND = 80
"""Not black, so that dark details of white content stay visible too."""

type SampleArray = NDArray[Any]
"""Samples of any numeric type, shape (row_count, width, channel_count)."""


def get_reduction_factor(size: tuple[int, int], short_side: int) -> int:
    """Return the largest power of two that keeps `short_side`, as a JPEG decoder scales, so that all formats agree."""
    return 1 << max(0, (min(size) // short_side).bit_length() - 1)


def _get_reduction_factors(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    """A very long image is reduced further along its length: the features ignore the aspect ratio."""
    factor = get_reduction_factor(size, short_side)
    x_factor, y_factor = (max(factor, -(-side // _MAX_LONG_SIDE)) for side in size)
    return x_factor, y_factor


def reduce_bands(size: tuple[int, int], read_band: Callable[[int, int], Image.Image], short_side: int) -> Image.Image:
    """Downscale an image of `size` by averaging. `read_band(top, bottom)` returns those rows, at full width."""
    width, height = size
    factors = _, y_factor = _get_reduction_factors(size, short_side)
    row_count = y_factor * max(1, _BAND_PIXELS // (width * y_factor))
    reduced = opacity = None
    for top in range(0, height, row_count):
        band = read_band(top, min(top + row_count, height))
        if reduced is None:
            reduced = Image.new(band.mode, (-(-width // factors[0]), -(-height // y_factor)))
        if (alpha := band.info.pop(_ALPHA_KEY, None)) is not None:
            opacity = opacity or Image.new("L", reduced.size, 255)
            opacity.paste(alpha.reduce(factors), (0, top // y_factor))
        reduced.paste(band.reduce(factors), (0, top // y_factor))
    assert reduced is not None
    return _reveal_white_content(reduced, opacity) if opacity and reduced.mode in {"L", "RGB"} else reduced


def _reveal_white_content(on_white: Image.Image, opacity: Image.Image) -> Image.Image:
    """Return `on_white` with a dark background if its content is white, as a logo made for dark pages is."""
    alpha = np.asarray(opacity, dtype=np.float32) / 255
    pixels = np.atleast_3d(np.asarray(on_white))
    is_white = 255 - pixels.min(axis=2) <= _MAX_WHITE_DISTANCE * alpha + 1
    if alpha.mean() > _MAX_MEAN_OPACITY or alpha[is_white].sum() <= _MIN_WHITE_SHARE * alpha.sum():
        return on_white
    # Compositing is linear, so the background can be replaced after averaging.
    on_dark = pixels - (255 - _DARK_BACKGROUND) * (1 - alpha[..., None])
    return Image.frombytes(on_white.mode, on_white.size, (on_dark + 0.5).clip(0, 255).astype(np.uint8).data)


def reduce_image(image: Image.Image, short_side: int) -> Image.Image:
    """Return a downscaled copy in mode L, RGB, CMYK or LAB, still in the file's colour space and orientation."""
    image.load()
    if image.mode in _OPAQUE_MODES and not image.has_transparency_data:
        return image.reduce(_get_reduction_factors(image.size, short_side))
    layout = _get_gray_layout(image) if image.mode.startswith(("I", "F")) else None

    def read_band(top: int, bottom: int) -> Image.Image:
        band = image.crop((0, top, image.width, bottom))
        return layout.to_image(np.asarray(band)[..., None]) if layout else composite_on_white(band)

    return reduce_bands(image.size, read_band, short_side)


def composite_on_white(image: Image.Image) -> Image.Image:
    """Composite any transparency on white, and convert the modes that cannot be averaged."""
    is_gray = image.mode in {"1", "L", "LA", "La"}
    if image.has_transparency_data:
        foreground = image.convert("LA" if is_gray else "RGBA")
        background = Image.new("L" if is_gray else "RGB", image.size, "white")
        background.paste(foreground, mask=foreground)
        background.info[_ALPHA_KEY] = foreground.getchannel("A")
        return background
    return image if image.mode in _OPAQUE_MODES else image.convert("L" if is_gray else "RGB")


@dataclass(frozen=True, slots=True)
class SampleLayout:
    """How the channels of a `SampleArray` become a Pillow image. The colour channels come first."""

    mode: Literal["L", "RGB", "CMYK", "LAB"]
    """In LAB, the a and b channels are unsigned, with neutral in the middle of the range."""
    value_range: tuple[float, float] = (0, 255)
    """The colour values that become 0 and 255. The first is the larger in an inverted image."""
    alpha_index: int | None = None
    matte: Literal["black", "white"] | None = None
    """The background that the colours were already blended with. Black is premultiplied alpha."""
    transparent_value: float | None = None
    is_linear: bool = False
    """Linear light is given sRGB's transfer function before it is quantized, or shadows would band."""

    def to_image(self, samples: SampleArray) -> Image.Image:
        """Return `samples` as an opaque 8-bit image in `mode`."""
        channel_count = Image.getmodebands(self.mode)
        colors = self._quantize(samples[..., :channel_count], self.value_range, is_linear=self.is_linear)
        white = np.array({"CMYK": (0, 0, 0, 0), "LAB": (255, 128, 128)}.get(self.mode, 255), dtype=np.uint8)
        opacity = None
        if self.transparent_value is not None:
            colors = np.where(samples == self.transparent_value, white, colors)
            opacity = np.where(samples[..., 0] == self.transparent_value, np.uint8(0), np.uint8(255))
        if self.alpha_index is not None:
            opacity = self._quantize(samples[..., self.alpha_index], (0, max(self.value_range)))
            alpha = opacity[..., None] / np.float32(255)
            blended: SampleArray
            if self.matte == "white":
                # No change for correctly matted colours; in other files, the hidden pixels still become white.
                blended = white + np.clip(colors - white.astype(np.float32), -255 * alpha, 255 * alpha)
            else:
                blended = (colors if self.matte else colors * alpha) + white * (1 - alpha)
            colors = (blended + 0.5).clip(0, 255).astype(np.uint8)
        if self.mode == "LAB":
            colors = colors ^ np.array((0, 128, 128), dtype=np.uint8)  # Pillow's raw LAB is signed.
        image = Image.frombytes(self.mode, (samples.shape[1], samples.shape[0]), np.ascontiguousarray(colors).data)
        if opacity is not None:
            image.info[_ALPHA_KEY] = Image.fromarray(opacity)
        return image

    def _quantize(
        self, values: SampleArray, value_range: tuple[float, float], *, is_linear: bool = False
    ) -> PixelArray:
        if not is_linear and values.dtype.kind == "u":
            if value_range == (0, 255):
                return values.astype(np.uint8, copy=False)
            if value_range == (0, 65535) and self.mode != "L":
                return (values >> 8).astype(np.uint8)  # As Pillow reads 16-bit colour from other formats.
        black, white = value_range
        # A damaged file can hold any bit pattern.
        with np.errstate(all="ignore"):
            scaled = (np.nan_to_num(values) - np.float32(black)) * np.float32(255 / (white - black))
            scaled = encode_srgb(scaled / 255) * 255 if is_linear else scaled
            return np.asarray(np.nan_to_num(scaled + np.float32(0.5)).clip(0, 255), dtype=np.uint8)


def estimate_value_range(samples: SampleArray) -> tuple[float, float]:
    """Return black and white for colour `samples` of a type that has no fixed range: floats, or wide integers."""
    rows, columns = ((np.arange(_RANGE_SAMPLE_SIDE) + 0.5) * side // _RANGE_SAMPLE_SIDE for side in samples.shape[:2])
    subsample = samples[np.ix_(rows.astype(int), columns.astype(int))]
    values = subsample[np.isfinite(subsample)]
    # In floating-point colour 1 is white, and HDR highlights or out-of-gamut values lie beyond the range.
    if samples.dtype.kind == "f" and samples.shape[2] > 1 and 2 * np.count_nonzero(values <= 1) >= values.size:
        return 0, 1
    lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
    # Otherwise take the narrowest usual range that holds the values.
    return lowest, next((top for top in (1.0, 255.0, 65535.0) if top >= highest > top / 16), highest or 1.0)


def _get_gray_layout(image: Image.Image) -> SampleLayout:
    """Return the layout of a gray Pillow image of more than 8 bits."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        value_range = 0.0, 2.0 ** min(16, tags.get(ExifTags.Base.BitsPerSample, (16,))[0]) - 1
    else:
        subsample = image.resize((_RANGE_SAMPLE_SIDE, _RANGE_SAMPLE_SIDE), Image.Resampling.NEAREST)
        value_range = estimate_value_range(np.asarray(subsample)[..., None])
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    transparent_value = image.info.get("transparency")
    return SampleLayout("L", value_range[::-1] if is_inverted else value_range, transparent_value=transparent_value)
