"""Camera raw files: the preview that the camera embedded or, if there is none of a useful size, the sensor data."""

import io
import itertools
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from tagloom.errors import ImageError, NotAnImageError
from tagloom.images.containers import MetadataBlocks, read_container_metadata
from tagloom.images.containers.exif import TiffDirectory
from tagloom.images.containers.tiff import find_jpeg_xl_previews
from tagloom.images.containers.view import FileView, StructureError
from tagloom.images.formats import make_unsupported_error
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.readers.jpeg import read_jpeg
from tagloom.images.readers.jpeg_xl import read_jpeg_xl
from tagloom.images.reduction import get_reduction_factor, reduce_bands, reduce_image

_ORIENTATIONS_BY_LIBRAW_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_DEVELOPMENT_BYTES_PER_PIXEL = 16  # Measured, at half size.
_SRGB_GAMMA = (2.4, 12.92)


class UnknownRawError(NotAnImageError):
    """LibRaw does not recognize the file."""


def read_raw(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode a raw file. Raises `UnknownRawError` if LibRaw does not recognize it and it has no JPEG XL preview."""
    import rawpy

    stream.seek(0)
    with rawpy.RawPy() as raw:
        preview, failure = None, None
        try:
            raw.open_buffer(stream)
            check_pixel_count((raw.sizes.raw_width, raw.sizes.raw_height))
            preview = _read_libraw_preview(raw, short_side)
        except rawpy.LibRawError as error:
            failure = error
        if preview is None or min(preview.pixels.size) < short_side:
            preview = _read_jpeg_xl_preview(stream, blocks, short_side) or preview
        if preview and min(preview.pixels.size) >= short_side:
            return preview
        try:
            if failure:
                raise failure
            return _develop_sensor_data(raw, short_side)
        except rawpy.LibRawFileUnsupportedError, rawpy.NotSupportedError:
            if preview:
                return preview
    raise UnknownRawError(str(make_unsupported_error("a raw file from a camera or in a compression that LibRaw lacks")))


def _read_libraw_preview(raw: Any, short_side: int) -> ReducedImage | None:
    import rawpy

    with suppress(rawpy.LibRawNonFatalError, NotImplementedError, ImageError, StructureError, OSError):
        data = raw.extract_thumb().data
        orientation = _ORIENTATIONS_BY_LIBRAW_FLIP[raw.sizes.flip & 7]
        if isinstance(data, np.ndarray):
            return ReducedImage(reduce_image(Image.fromarray(data), short_side), orientation)
        stream = io.BytesIO(data)
        blocks = read_container_metadata(stream, "JPEG")
        preview = read_jpeg(stream, blocks, short_side)
        return preview if ExifTags.Base.Orientation in blocks.exif.image else replace(preview, orientation=orientation)
    return None


def _read_jpeg_xl_preview(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage | None:
    """DNG 1.7 allows JPEG XL previews, which LibRaw does not decode. Return the smallest that is large enough."""
    view = FileView(stream)
    try:
        previews = find_jpeg_xl_previews(TiffDirectory(view))
    except StructureError:
        return None
    if not previews:
        return None
    size, tile_size, extents = next((entry for entry in previews if min(entry.size) >= short_side), previews[-1])
    check_pixel_count(size)
    if -(-size[0] // tile_size[0]) * -(-size[1] // tile_size[1]) != len(extents):
        raise ImageError("the DNG file is damaged: its preview has the wrong number of tiles")
    positions = itertools.product(range(0, size[1], tile_size[1]), range(0, size[0], tile_size[0]))
    # Each tile is reduced before it is pasted, so the full-size image is never held.
    factor = get_reduction_factor(size, short_side)
    canvas = Image.new("RGB", (-(-size[0] // factor), -(-size[1] // factor)))
    for (top, left), extent in zip(positions, extents, strict=True):
        tile = io.BytesIO(view.read_range(extent))
        width, height = read_container_metadata(tile, "JXL").size or (math.inf, math.inf)
        if width > tile_size[0] or height > tile_size[1]:
            raise ImageError("the DNG file is damaged: a tile of its preview has the wrong size")
        pixels = read_jpeg_xl(tile, blocks, max(1, int(min(width, height)) // factor)).to_upright_srgb()
        canvas.paste(
            pixels.resize((math.ceil(width / factor), math.ceil(height / factor))), (left // factor, top // factor)
        )
    return ReducedImage(reduce_image(canvas, short_side), blocks.orientation)


def _develop_sensor_data(raw: Any, short_side: int) -> ReducedImage:
    with reserve_memory(raw.sizes.raw_width * raw.sizes.raw_height * _DEVELOPMENT_BYTES_PER_PIXEL):
        pixels = raw.postprocess(half_size=True, use_camera_wb=True, gamma=_SRGB_GAMMA)
        pixels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
        size = pixels.shape[1], pixels.shape[0]
        return ReducedImage(reduce_bands(size, lambda top, bottom: Image.fromarray(pixels[top:bottom]), short_side))
