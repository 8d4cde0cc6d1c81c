"""JPEG XL, through the libjxl of imagecodecs. The codestream holds the orientation and the colour space."""

from typing import BinaryIO, Literal

from PIL import Image

from tagloom.images.color import HLG, LINEAR, PQ, SRGB, CodePoints
from tagloom.images.containers import MetadataBlocks
from tagloom.images.formats import make_unsupported_error
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.reduction import SampleLayout, reduce_bands

# libjxl numbers primaries as H.273 does, but for P3, whose white point it states separately.
_H273_PRIMARIES = {1: 1, 9: 9, 11: 12}
# libjxl holds a frame that it cannot stream as 32-bit samples. Ordinary files were measured to need 1 byte.
_CODEC_BYTES_PER_SAMPLE = 4


def read_jpeg_xl(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the first frame, upright."""
    from imagecodecs import JPEGXL, jpegxl_decode, jpegxl_info

    stream.seek(0)
    data = stream.read()
    header = jpegxl_info(data, planar=False)
    extra_types = header["extrachannels"]
    if JPEGXL.CHANNEL.BLACK in extra_types:
        raise make_unsupported_error("JPEG XL in CMYK")
    mode: Literal["L", "RGB"] = "L" if header["colorspace"] == JPEGXL.COLOR_SPACE.GRAY else "RGB"
    channel_count = Image.getmodebands(mode) + len(extra_types)
    height, width = header["shape"][-3:-1] if channel_count > 1 else header["shape"][-2:]
    check_pixel_count((width, height))
    transfer, primaries = header["transfer"], _H273_PRIMARIES.get(header["primaries"])
    # libjxl converts a lossy image to sRGB itself, but would clip HDR.
    is_converted = header["xyb"] and transfer not in {PQ, HLG}
    sample_bytes = header["dtype"].itemsize + _CODEC_BYTES_PER_SAMPLE
    with reserve_memory(len(data) + (width + 256) * (height + 256) * channel_count * sample_bytes):
        if is_converted:
            samples = jpegxl_decode(data, 0, planar=False, primaries=1, transfer=SRGB, whitepoint=1)
        else:
            samples = jpegxl_decode(data, 0, planar=False)
        samples = samples.reshape(height, width, channel_count)
        is_enumerated = not is_converted and primaries is not None and transfer in {LINEAR, SRGB, PQ, HLG}
        has_alpha = JPEGXL.CHANNEL.ALPHA in extra_types
        layout = SampleLayout(
            mode,
            (0, 1 if samples.dtype.kind == "f" else 2 ** header["bitspersample"] - 1),
            Image.getmodebands(mode) + extra_types.index(JPEGXL.CHANNEL.ALPHA) if has_alpha else None,
            is_linear=is_enumerated and transfer == LINEAR,
        )
        pixels = reduce_bands((width, height), lambda top, bottom: layout.to_image(samples[top:bottom]), short_side)
    if is_enumerated and primaries:
        return ReducedImage(pixels, code_points=CodePoints(primaries, SRGB if layout.is_linear else int(transfer)))
    return ReducedImage(pixels, icc_profile=b"" if is_converted else header["iccprofile"] or b"")
