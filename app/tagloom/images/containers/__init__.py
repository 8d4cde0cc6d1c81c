"""The structure of each image format: which bytes are picture data and which are metadata. Nothing is decoded."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image

from tagloom.images.color import CodePoints
from tagloom.images.containers import bitmaps, boxes, gif, heif, jpeg, png, psd, raw, tiff, webp
from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import FileView, PictureData, StructureError
from tagloom.images.files import FileSource, open_source
from tagloom.images.formats import detect_image_format
from tagloom.images.sidecar_fields import find_sidecar_orientation

__all__ = [
    "CONTAINERS",
    "Exif",
    "MetadataBlocks",
    "read_container_metadata",
    "read_metadata_blocks",
    "read_pillow_metadata",
]


class Container(NamedTuple):
    """The two readers of a format. Both raise `StructureError` for a file that they cannot follow."""

    iter_picture_data: Callable[[FileView], PictureData]
    read_metadata: Callable[[FileView, MetadataBlocks], None]


CONTAINERS = {
    "JPEG": Container(jpeg.iter_picture_data, jpeg.read_metadata),
    "PNG": Container(png.iter_picture_data, png.read_metadata),
    "WEBP": Container(webp.iter_picture_data, webp.read_metadata),
    "GIF": Container(gif.iter_picture_data, gif.read_metadata),
    "TIFF": Container(tiff.iter_picture_data, tiff.read_metadata),
    "HEIF": Container(heif.iter_picture_data, heif.read_metadata),
    "AVIF": Container(heif.iter_picture_data, heif.read_metadata),
    "JPEG2000": Container(boxes.iter_jpeg2000_picture_data, boxes.read_jpeg2000_metadata),
    "JXL": Container(boxes.iter_jpeg_xl_picture_data, boxes.read_jpeg_xl_metadata),
    "PSD": Container(psd.iter_picture_data, psd.read_metadata),
    "BMP": Container(bitmaps.iter_bmp_picture_data, bitmaps.read_bmp_metadata),
    "PPM": Container(bitmaps.iter_netpbm_picture_data, bitmaps.read_netpbm_metadata),
    "CR2": Container(tiff.iter_picture_data, tiff.read_metadata),
    "ORF": Container(tiff.iter_picture_data, tiff.read_metadata),
    "RW2": Container(tiff.iter_picture_data, tiff.read_metadata),
    "CR3": Container(heif.iter_picture_data, heif.read_cr3_metadata),
    "RAF": Container(raw.iter_raf_picture_data, raw.read_raf_metadata),
    "MRW": Container(raw.iter_mrw_picture_data, raw.read_mrw_metadata),
    "CRW": Container(raw.iter_crw_picture_data, raw.read_crw_metadata),
    "X3F": Container(raw.iter_x3f_picture_data, raw.read_x3f_metadata),
}
"""By the names that `detect_image_format` returns."""


def read_metadata_blocks(source: FileSource) -> MetadataBlocks:
    """Return the XMP, IPTC, EXIF, colour description and size of a path, bytes or a seekable stream.

    A damaged file gives the blocks before the damage. Raises `ImageError` for a file that is unreadable or no image.
    """
    with open_source(source) as stream:
        return read_container_metadata(stream, detect_image_format(stream), source)


def read_container_metadata(stream: BinaryIO, format_name: str, source: FileSource | None = None) -> MetadataBlocks:
    """Return the metadata blocks of `stream`, whose format is already known, and rewind it.

    If `source` is the path of `stream`, the orientation in its sidecar is read too.
    """
    blocks = MetadataBlocks()
    with suppress(StructureError):
        CONTAINERS[format_name].read_metadata(FileView(stream), blocks)
    stream.seek(0)
    if isinstance(source, Path):
        blocks.set_sidecar_orientation(find_sidecar_orientation(source))
    return blocks


def read_pillow_metadata(image: Image.Image) -> MetadataBlocks:
    """Return the metadata blocks of an image that the caller opened with Pillow."""
    exif, packet, profile = (image.info.get(key) for key in ("exif", "xmp", "icc_profile"))
    blocks = MetadataBlocks(
        xmp_packets=[packet] if isinstance(packet, bytes) else [],
        exif=Exif.from_bytes(exif if isinstance(exif, bytes) else b""),
        icc_profile=profile if isinstance(profile, bytes) else b"",
        stored_size=image.size,
    )
    with suppress(Exception):  # Damaged EXIF raises nearly every type.
        blocks.container_orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if nclx := image.info.get("nclx_profile"):
        blocks.container_code_points = CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    return blocks
