"""The merged image of a PSD or PSB, decompressed by psd-tools. The layers are never read."""

import re
import zlib
from typing import BinaryIO, Literal

import numpy as np
from PIL import Image

from tagloom.errors import ImageError, NotAnImageError
from tagloom.images.containers import MetadataBlocks
from tagloom.images.containers.psd import Sections, has_merged_image, read_sections
from tagloom.images.containers.view import ByteRange, FileView
from tagloom.images.formats import make_unsupported_error
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.reduction import SampleLayout, reduce_bands

_BITMAP, _INDEXED, _CMYK = 0, 2, 4
# By colour mode. The first channel of a multichannel (7) or duotone (8) image is shown as gray.
_MODES: dict[int, Literal["L", "RGB", "CMYK", "LAB"]] = {
    0: "L",
    1: "L",
    2: "L",
    3: "RGB",
    4: "CMYK",
    7: "L",
    8: "L",
    9: "LAB",
}
_SAMPLE_TYPES = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_RAW, _RLE, _ZIP, _ZIP_WITH_PREDICTION = range(4)
# A 16- or 32-bit document keeps its layers, and so their count, in one of the first tagged blocks.
_DEEP_LAYER_BLOCK = re.compile(rb"8B(?:IM|64)Lr(?:16|32)")
_LAYER_HEADER_BYTES = 256


def read_psd(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the merged image. An extra channel is a saved selection, unless the layer count is negative."""
    view = FileView(stream)
    version, stored_count, height, width, depth, color_mode = view.unpack(">H6xHIIHH", 4)
    check_pixel_count((width, height))
    if color_mode not in _MODES or depth not in _SAMPLE_TYPES:
        raise make_unsupported_error(f"PSD in colour mode {color_mode} with {depth}-bit samples")
    sections = read_sections(view)
    mode = _MODES[color_mode]
    color_count = Image.getmodebands(mode)
    if stored_count < color_count:
        raise ImageError(f"the PSD file is damaged: it has {stored_count} channels for {color_count} colours")
    has_alpha = stored_count > color_count and _has_negative_layer_count(view, sections, version)
    white = 1 if depth == 32 else 2**depth - 1
    value_range = (white, 0) if color_mode in {_BITMAP, _CMYK} else (0, white)
    layout = SampleLayout(mode, value_range, color_count if has_alpha else None, "white")
    row_bytes, channel_count = -(-width * depth // 8), color_count + has_alpha
    # Decompression holds the rows and their concatenation; a band needs a few rows of floats.
    with reserve_memory(sections.image_data.size + channel_count * (height * (2 * row_bytes + 128) + 32 * width)):
        data = _decompress_planes(
            view, sections.image_data, (stored_count, channel_count), (width, height), depth, version
        )
        if len(data) < channel_count * height * row_bytes:
            raise ImageError("the PSD file is cut short")
        planes = np.frombuffer(data, _SAMPLE_TYPES[depth]).reshape(channel_count, height, -1)

        def read_band(top: int, bottom: int) -> Image.Image:
            rows = planes[:, top:bottom]
            rows = np.unpackbits(rows, axis=-1, count=width) if depth == 1 else rows
            band = layout.to_image(np.moveaxis(rows, 0, -1))
            if color_mode != _INDEXED:
                return band
            band.putpalette(view.read(sections.color_data.start + 4, 768), "RGB;L")
            return band.convert("RGB")

        pixels = reduce_bands((width, height), read_band, short_side)
    # Some programs clear the flag although they store the image.
    if pixels.getcolors(maxcolors=1) and not has_merged_image(view, sections):
        raise NotAnImageError(
            'the image format is unsupported: a PSD without a merged image. Save it with "Maximize Compatibility"'
        )
    return ReducedImage.from_metadata(pixels, blocks)


def _has_negative_layer_count(view: FileView, sections: Sections, version: int) -> bool:
    length_size = 4 * version
    header = view.peek(sections.layers.start, min(sections.layers.size, _LAYER_HEADER_BYTES))
    has_layer_info = any(header[length_size : 2 * length_size])
    block = None if has_layer_info else _DEEP_LAYER_BLOCK.search(header)
    start = (block.end() if block else length_size) + length_size
    return bool(has_layer_info or block) and int.from_bytes(header[start : start + 2], signed=True) < 0


def _decompress_planes(
    view: FileView, extent: ByteRange, channel_counts: tuple[int, int], size: tuple[int, int], depth: int, version: int
) -> bytes:
    """Return the first channels; `channel_counts` is the number stored and the number needed.

    psd-tools' own `decompress` would return black for damaged data.
    """
    from psd_tools.compression import decode_prediction, decode_rle

    (compression,), start = view.unpack(">H", extent.start), extent.start + 2
    width = size[0]
    stored_row_count, row_count = (count * size[1] for count in channel_counts)
    byte_count = row_count * -(-width * depth // 8)
    if compression == _RAW:
        return view.read(start, byte_count)
    if compression == _RLE:
        # A table gives the compressed size of each row of each channel.
        entry_size = 2 * version
        table = view.read(start, row_count * entry_size)
        rows = view.read(start + stored_row_count * entry_size, int(np.frombuffer(table, f">u{entry_size}").sum()))
        return decode_rle(table + rows, width, row_count, depth, version, max_height=row_count)
    if compression not in {_ZIP, _ZIP_WITH_PREDICTION}:
        raise make_unsupported_error(f"PSD with compression {compression}")
    data = zlib.decompressobj().decompress(view.read(start, extent.end - start), byte_count)
    return decode_prediction(data, width, row_count, depth) if compression == _ZIP_WITH_PREDICTION else data
