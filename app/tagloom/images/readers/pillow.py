"""The formats that Pillow decodes at full size: PNG, WebP, GIF, AVIF, BMP, JPEG 2000, Netpbm and some TIFF."""

import importlib
import io
import math
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from tagloom.images.containers import MetadataBlocks, heif, png
from tagloom.images.containers.view import ByteRange, FileView, RangeStream, StructureError
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.reduction import SampleLayout, reduce_bands, reduce_image

# The classes are called directly: `Image.open` would apply the host program's pixel limit and plugins.
_PLUGIN_NAMES = {"PNG": "Png", "WEBP": "WebP", "GIF": "Gif", "AVIF": "Avif", "BMP": "Bmp", "TIFF": "Tiff"}
_PLUGIN_NAMES |= {"JPEG2000": "Jpeg2K", "PPM": "Ppm"}
# Measured: what these codecs hold at their peak, beside Pillow's own image.
_CODEC_BYTES_PER_PIXEL = {"WEBP": 9, "AVIF": 10, "JPEG2000": 16}
_PNG_DECODED_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}


def read_with_pillow(format_name: str, stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the first frame of a file in the format `format_name`."""
    if blocks.stored_size:
        check_pixel_count(blocks.stored_size)
    image = _open_image(format_name, stream)
    check_pixel_count(image.size)
    icc_profile = blocks.icc_profile or image.info.get("icc_profile")
    with reserve_memory(_estimate_peak_bytes(image)):
        # Pillow refuses an AVIF frame of more than half of the host program's pixel limit: 44 million by default.
        is_refused = format_name == "AVIF" and 2 * image.width * image.height > (Image.MAX_IMAGE_PIXELS or math.inf)
        pixels = _reduce_large_avif(stream, short_side) if is_refused else reduce_image(image, short_side)
        reduced = ReducedImage.from_metadata(pixels, blocks)
        del image  # Free it before the reservation ends.
    # Pillow turns a TIFF upright as it loads it.
    orientation = 1 if format_name == "TIFF" else reduced.orientation
    return replace(reduced, orientation=orientation, icc_profile=icc_profile if isinstance(icc_profile, bytes) else b"")


def _open_image(format_name: str, stream: BinaryIO) -> ImageFile.ImageFile:
    """Parse the header. Pillow refuses a PNG or an AVIF for faulty or large metadata, so it is shown none."""
    if format_name == "PNG":
        stream = RangeStream.open(stream, _find_png_picture_ranges(FileView(stream)))
    elif format_name == "AVIF":
        stream = io.BytesIO(heif.read_without_metadata(FileView(stream)))
    name = _PLUGIN_NAMES[format_name]
    module = importlib.import_module(f"PIL.{name}ImagePlugin")
    stream.seek(0)
    image: ImageFile.ImageFile = getattr(module, f"{name}ImageFile")(stream)
    return image


def _reduce_large_avif(stream: BinaryIO, short_side: int) -> Image.Image:
    from imagecodecs import avif_decode, avif_info

    data = heif.read_without_metadata(FileView(stream))
    header, samples = avif_info(data), np.atleast_3d(avif_decode(data, 0))
    height, width, channel_count = samples.shape
    alpha_index = channel_count - 1 if header["hasalpha"] else None
    layout = SampleLayout("RGB" if channel_count > 2 else "L", (0, 2 ** header["bitspersample"] - 1), alpha_index)
    return reduce_bands((width, height), lambda top, bottom: layout.to_image(samples[top:bottom]), short_side)


def _find_png_picture_ranges(view: FileView) -> list[ByteRange]:
    extents, start = [], 0
    with suppress(StructureError):  # Pillow reports the damage if it matters.
        for chunk_type, data in png.iter_chunks(view):
            if chunk_type not in _PNG_DECODED_CHUNKS:
                extents.append(ByteRange(start, data.start - 8))
                start = min(data.end + 4, view.size)
    return [*extents, ByteRange(start, view.size)]


def _estimate_peak_bytes(image: Image.Image) -> int:
    pixel_bytes = 1 if image.mode in {"1", "L", "P"} else 2 if image.mode.startswith("I;16") else 4
    byte_count = image.width * image.height * (pixel_bytes + _CODEC_BYTES_PER_PIXEL.get(image.format or "", 0))
    # Pillow keeps a pointer for each row, and a codec a few rows, which matters in an image one pixel wide or high.
    byte_count += 8 * image.height + 32 * image.width
    if tags := getattr(image, "tag_v2", None):
        # A TIFF also needs a rotated copy, and libtiff's largest strip or tile.
        row_count = tags.get(ExifTags.Base.TileLength) or min(
            tags.get(ExifTags.Base.RowsPerStrip, 2**32), max(image.size)
        )
        byte_count *= 1 if tags.get(ExifTags.Base.Orientation, 1) == 1 else 2
        byte_count += tags.get(ExifTags.Base.TileWidth, image.width) * row_count * pixel_bytes
    return byte_count
