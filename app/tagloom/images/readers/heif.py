"""HEIC, through libheif, which applies the container's rotation itself."""

from dataclasses import replace
from typing import BinaryIO

from PIL import Image

from tagloom.errors import ImageError
from tagloom.images.color import CodePoints
from tagloom.images.containers import MetadataBlocks
from tagloom.images.containers.boxes import find_boxes
from tagloom.images.containers.view import FileView
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.reduction import composite_on_white, reduce_bands, reduce_image

_MAX_THUMBNAIL_SIDE = 2048
_SAMPLES_PER_PIXEL = {420: 1.5, 422: 2}


def read_heif(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the primary image, or its thumbnail if that has `short_side` pixels."""
    from pillow_heif import HeifImageFile

    view = FileView(stream)
    # Decoding a thumbnail would not reveal that the rest is missing.
    if (media_data := next(find_boxes(view, None, b"mdat"), None)) and media_data.end > view.size:
        raise ImageError("the HEIF file is cut short")
    stream.seek(0)
    image = HeifImageFile(stream)  # type: ignore[no-untyped-call]
    check_pixel_count(image.size)
    # pillow-heif offers a thumbnail only if its shape, crop, rotation and profile are the image's.
    if max(image.info["thumbnails"], default=0) <= _MAX_THUMBNAIL_SIDE and image.draft(None, (short_side, short_side)):
        pixels = reduce_image(image, short_side)
    else:
        pixels = _decode_full_size(stream, image, short_side)
    reduced = replace(ReducedImage.from_metadata(pixels, blocks), orientation=1)
    # libheif also finds a colour space that only the tiles or the bitstream declare.
    if nclx := image.info.get("nclx_profile"):
        reduced = replace(reduced, code_points=CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"]))
    return replace(reduced, icc_profile=image.info.get("icc_profile") or b"")


def _decode_full_size(stream: BinaryIO, header: Image.Image, short_side: int) -> Image.Image:
    """Reduce libheif's buffer directly: Pillow's full-size copy would nearly double the memory."""
    from pillow_heif import open_heif

    sample_count = _SAMPLES_PER_PIXEL.get(header.info.get("chroma", 0), 3) + header.has_transparency_data
    # Measured: deeper samples take three times the memory, and an image without tiles is held twice.
    plane_bytes = sample_count * (3 if header.info["bit_depth"] > 8 else 1) * (1 if "tiling" in header.info else 2)
    with reserve_memory(header.width * header.height * (plane_bytes + len(header.mode))):
        frames = open_heif(stream, hdr_to_16bit=False, remove_stride=False)
        frame = frames[frames.primary_index]
        frame.load()

        def read_band(top: int, bottom: int) -> Image.Image:
            rows = memoryview(frame.data)[top * frame.stride : bottom * frame.stride]
            size = frame.size[0], bottom - top
            return composite_on_white(Image.frombytes(frame.mode, size, rows, "raw", frame.mode, frame.stride))

        return reduce_bands(frame.size, read_band, short_side)
