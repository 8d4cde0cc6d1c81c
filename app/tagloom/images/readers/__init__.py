"""One reader for each family of formats. A reader imports its codec library when it is first called.

Each has the signature `read(stream, blocks, short_side) -> ReducedImage`, where `blocks` is the file's metadata.
"""

from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from tagloom.errors import ImageError, TooLargeError
from tagloom.images.color import CodePoints, apply_code_points, apply_icc_profile
from tagloom.images.containers import MetadataBlocks
from tagloom.limits import MAX_PIXELS

_UPRIGHT_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSES = {6: 8, 8: 6}
"""Every other orientation is its own inverse."""


@dataclass(frozen=True, slots=True)
class ReducedImage:
    """Downscaled pixels in the file's colour space and orientation, which are cheap to correct at this size."""

    pixels: Image.Image
    orientation: int = 1
    icc_profile: bytes = b""
    code_points: CodePoints | None = None

    @classmethod
    def from_metadata(cls, pixels: Image.Image, blocks: MetadataBlocks) -> Self:
        return cls(pixels, blocks.orientation, blocks.icc_profile, blocks.code_points)

    def reorient(self, orientation: int, file_orientation: int) -> Self:
        """Return the image with `orientation` in place of `file_orientation`, which some codecs have applied."""
        pixels = self.pixels
        if self.orientation == 1 and file_orientation != 1:
            pixels = pixels.transpose(_UPRIGHT_TRANSPOSITIONS[_INVERSES.get(file_orientation, file_orientation)])
        return replace(self, pixels=pixels, orientation=orientation)

    def to_upright_srgb(self) -> Image.Image:
        """Return an RGB image with no metadata."""
        image = self.pixels
        if self.icc_profile:
            image = apply_icc_profile(image, self.icc_profile)
        else:
            image = image if image.mode == "RGB" else image.convert("RGB")
            image = apply_code_points(image, self.code_points) if self.code_points else image
        if self.orientation in _UPRIGHT_TRANSPOSITIONS:
            image = image.transpose(_UPRIGHT_TRANSPOSITIONS[self.orientation])
        image.info = {}
        return image


def check_pixel_count(size: tuple[int, int]) -> None:
    """Refuse an image that has no pixels, or more than `MAX_PIXELS`."""
    width, height = size
    if width * height > MAX_PIXELS:
        raise TooLargeError(f"the image has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all")
    if width <= 0 or height <= 0:
        raise ImageError("the image has no pixels")
