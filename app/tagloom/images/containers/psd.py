"""The sections of PSD and PSB (Adobe's Photoshop File Formats Specification)."""

from typing import NamedTuple

from tagloom.images.containers.blocks import MAX_METADATA_BYTES, MetadataBlocks, iter_resources
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_HEADER_BYTES = 26
_VERSION_INFO_RESOURCE = 1057
_PHOTO_MECHANIC_SIGNATURE = b"cbipcbbl"


class Sections(NamedTuple):
    """The sections after the header, each with its length field. `image_data` is the merged image."""

    color_data: ByteRange
    resources: ByteRange
    layers: ByteRange
    image_data: ByteRange


def read_sections(view: FileView) -> Sections:
    """Locate the sections. The length of the layer section has 8 bytes in a PSB, whose version is 2."""
    extents, position = [], _HEADER_BYTES
    for length_size in (4, 4, 8 if view.unpack(">H", 4) == (2,) else 4):
        end = position + length_size + int.from_bytes(view.read(position, length_size))
        extents.append(ByteRange(position, end))
        position = end
    if position >= view.size:
        raise StructureError("the PSD has no image data")
    color_data, resources, layers = extents
    return Sections(color_data, resources, layers, ByteRange(position, view.size))


def has_merged_image(view: FileView, sections: Sections) -> bool:
    """Without "Maximize Compatibility", Photoshop stores a blank merged image and says so in a resource."""
    data = view.peek(sections.resources.start + 4, min(sections.resources.size - 4, MAX_METADATA_BYTES))
    return all(content[4:5] != b"\0" for number, content in iter_resources(data) if number == _VERSION_INFO_RESOURCE)


def iter_picture_data(view: FileView) -> PictureData:
    """Yield everything but the image resources and Photo Mechanic's trailer, which hold the metadata."""
    resources = read_sections(view).resources
    trailer_size, signature = view.unpack(">I8s", view.size - 12)
    yield ByteRange(0, resources.start)
    yield ByteRange(resources.end, view.size - (trailer_size + 12 if signature == _PHOTO_MECHANIC_SIGNATURE else 0))


def read_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the size and the image resources into `blocks`."""
    height, width = view.unpack(">II", 14)
    blocks.stored_size = width, height
    blocks.container_orientation = 1  # Photoshop stores upright pixels, whatever the copied EXIF says.
    resources = read_sections(view).resources
    data = blocks.read_block(view, ByteRange(resources.start + 4, resources.end))
    blocks.add_photoshop_resources(data, is_document=True)
