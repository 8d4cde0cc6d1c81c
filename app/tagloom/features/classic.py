"""The five hand-designed feature blocks, after NUS-WIDE's descriptions. They need no download."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from tagloom.arrays import FloatArray, IntArray, PixelArray, sigmoid

_SIDE = 128
"""Divisible by 16 for the wavelets, and no larger than the smallest photos, which upscaling would blur."""

_EDGE_DIRECTION_COUNT = 72
_CANNY_THRESHOLDS = 50, 150

_CORRELOGRAM_COLOR_COUNT = 36
_CORRELOGRAM_DISTANCES = 1, 3, 5, 7
_CORRELOGRAM_PRIOR_PAIRS = 40
"""Added to each denominator, so that a few stray pixels do not look like a solid region of their colour."""
_HUE_BINS = np.digitize(2 * np.arange(180), [20, 45, 70, 160, 200, 250, 330]) % 7
"""OpenCV's hue byte -> red, orange, yellow, green, cyan, blue or purple."""

_MOMENT_GRID_SIDE = 5


class WorkingImage:
    """The image at one fixed size, so that a photo and its thumbnail agree. Each colour space is computed once."""

    def __init__(self, image: Image.Image) -> None:
        self.rgb: PixelArray = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, reducing_gap=3))

    @cached_property
    def lab(self) -> PixelArray:
        """CIE LAB in bytes: L times 2.55, a + 128 and b + 128."""
        return np.asarray(cv2.cvtColor(self.rgb, cv2.COLOR_RGB2Lab), dtype=np.uint8)


def _compute_soft_bins(values: FloatArray, edges: list[float], softness: float) -> FloatArray:
    """Return values x 4 bin memberships. Soft edges make them tolerant of a slight colour cast."""
    return -np.diff(sigmoid((values[:, None] - edges) / softness), prepend=1, append=0).astype(np.float32)


# The bins are narrow around grey, where most pixels of most photos lie.
_LIGHTNESS_BINS = _compute_soft_bins(np.arange(256.0) / 2.55, [25, 50, 75], 2.5)
_GREEN_RED_BINS = _compute_soft_bins(np.arange(256.0) - 128, [-8, 2, 12], 1)
_BLUE_YELLOW_BINS = _compute_soft_bins(np.arange(256.0) - 128, [-10, 4, 20], 1)


def compute_color_histogram(image: WorkingImage) -> FloatArray:
    """Return the fourth root of a 4x4x4 LAB histogram, so that a small region counts beside a dominant one."""
    lightness, green_red, blue_yellow = image.lab[::2, ::2].reshape(-1, 3).T
    pairs = _LIGHTNESS_BINS.T.take(lightness, axis=1)[:, None] * _GREEN_RED_BINS.T.take(green_red, axis=1)
    histogram = pairs.reshape(16, -1) @ _BLUE_YELLOW_BINS.take(blue_yellow, axis=0) / len(lightness)
    roots: FloatArray = (histogram.ravel() + 1e-6) ** 0.25
    return roots


def compute_edge_histogram(image: WorkingImage) -> FloatArray:
    """Return the square roots of the Canny edge directions in bins of 5 degrees, and of the non-edge fraction."""
    dx, dy = cv2.spatialGradient(cv2.cvtColor(image.rgb, cv2.COLOR_RGB2GRAY))
    is_edge = cv2.Canny(dx, dy, *_CANNY_THRESHOLDS, L2gradient=True) > 0
    turns = np.arctan2(dy[is_edge], dx[is_edge], dtype=np.float64) / (2 * np.pi)
    # Bins are centred on the axes: horizons and walls would otherwise straddle two of them.
    bins = np.rint(turns * _EDGE_DIRECTION_COUNT).astype(np.intp) % _EDGE_DIRECTION_COUNT
    histogram = np.bincount(bins, minlength=_EDGE_DIRECTION_COUNT) / max(bins.size, 1)
    roots: FloatArray = np.sqrt(np.append(histogram, 1 - bins.size / is_edge.size))
    return roots


def compute_color_correlogram(image: WorkingImage) -> FloatArray:
    """Return the square root of the probability that each HSV colour recurs at each distance, along the axes."""
    colors = _quantize_colors(image)
    pair_counts = 2 * np.bincount(colors.ravel(), minlength=_CORRELOGRAM_COLOR_COUNT) + _CORRELOGRAM_PRIOR_PAIRS
    recurrence_counts = [
        sum(
            np.bincount(view[distance:][view[distance:] == view[:-distance]], minlength=_CORRELOGRAM_COLOR_COUNT)
            for view in (colors, colors.T)
        )
        for distance in _CORRELOGRAM_DISTANCES
    ]
    roots: FloatArray = np.sqrt(np.asarray(recurrence_counts) / pair_counts).ravel()
    return roots


def _quantize_colors(image: WorkingImage) -> IntArray:
    """Map each pixel to one of eight greys, or of seven hues at two saturations and two brightnesses."""
    hue, saturation, value = np.moveaxis(cv2.cvtColor(image.rgb, cv2.COLOR_RGB2HSV), 2, 0)
    chromatic = 8 + 4 * _HUE_BINS[hue] + 2 * (saturation > 115) + (value > 140)
    colors: IntArray = np.where((saturation < 30) | (value < 32), value >> 5, chromatic)
    return colors


def compute_wavelet_texture(image: WorkingImage) -> FloatArray:
    """Return the log mean and deviation of the magnitudes in 64 Haar sub-bands.

    They are a two-level packet tree of lightness (16), and a four-level pyramid of each LAB channel (48).
    """
    channels: FloatArray = np.moveaxis(image.lab, 2, 0).astype(np.float32)
    channels -= channels.mean(axis=(1, 2), keepdims=True)
    levels = [_apply_haar_step(_apply_haar_step(channels[:1]))]
    for _ in range(4):
        levels.append(_apply_haar_step(channels))
        channels = levels[-1][:3]
    magnitudes = (np.abs(bands).reshape(len(bands), -1) for bands in levels)
    statistics: FloatArray = np.concatenate([np.append(bands.mean(axis=1), bands.std(axis=1)) for bands in magnitudes])
    return np.log(statistics + 0.1)


def _apply_haar_step(planes: FloatArray) -> FloatArray:
    """Return the approximation band of every plane, then each detail band of every plane."""
    halves = planes[:, ::2] + planes[:, 1::2], planes[:, ::2] - planes[:, 1::2]
    return 0.25 * np.concatenate([half[..., ::2] + sign * half[..., 1::2] for half in halves for sign in (1, -1)])


def compute_color_moments(image: WorkingImage) -> FloatArray:
    """Return the mean, standard deviation and cube root of the third moment of each LAB channel, on a 5x5 grid."""
    cell_side, margin = divmod(_SIDE, _MOMENT_GRID_SIDE)
    crop = slice(margin // 2, margin // 2 + _MOMENT_GRID_SIDE * cell_side)
    grid = image.lab[crop, crop].reshape(_MOMENT_GRID_SIDE, cell_side, _MOMENT_GRID_SIDE, cell_side, 3)
    cells = grid.transpose(0, 2, 4, 1, 3).reshape(-1, cell_side**2).astype(np.float32)
    means = cells.mean(axis=1)
    cells -= means[:, None]
    squares = cells * cells
    return np.concatenate([means, np.sqrt(squares.mean(axis=1)), np.cbrt((squares * cells).mean(axis=1))])


class ClassicBlock(NamedTuple):
    size: int
    compute: Callable[[WorkingImage], FloatArray]


CLASSIC_BLOCKS = {
    "color": ClassicBlock(64, compute_color_histogram),
    "edge": ClassicBlock(73, compute_edge_histogram),
    "correlogram": ClassicBlock(144, compute_color_correlogram),
    "texture": ClassicBlock(128, compute_wavelet_texture),
    "moments": ClassicBlock(225, compute_color_moments),
}


def extract_classic_features(image: Image.Image, names: Iterable[str]) -> dict[str, FloatArray]:
    """Return a float32 vector for each of the blocks `names`, from an upright RGB image."""
    working_image = WorkingImage(image)
    return {name: CLASSIC_BLOCKS[name].compute(working_image).astype(np.float32) for name in names}
