"""The items of HEIF and AVIF (ISO/IEC 23008-12), and the tracks of image sequences and of Canon's CR3."""

import struct
from dataclasses import dataclass, field

from tagloom.images.color import CodePoints
from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.boxes import XMP_UUID, find_boxes, iter_boxes, parse_exif_box
from tagloom.images.containers.exif import Exif
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_METADATA_ITEM_TYPES = {b"Exif", b"mime", b"uri "}
# Rotation, mirroring, colour, a description, alternative text, and the creation and modification times.
_METADATA_PROPERTY_TYPES = {b"irot", b"imir", b"colr", b"udes", b"altt", b"crtt", b"mdft"}
_CANON_UUID = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
# The EXIF orientation for each count of anticlockwise quarter turns, by the mirror axis applied after them.
_ORIENTATIONS = {None: (1, 8, 3, 6), 0: (4, 5, 2, 7), 1: (2, 7, 4, 5)}


@dataclass(slots=True)
class _Item:
    item_type: bytes
    type_offset: int
    is_xmp: bool
    extents: list[ByteRange] = field(default_factory=list)
    properties: list[tuple[bytes, ByteRange]] = field(default_factory=list)
    references: list[tuple[bytes, int]] = field(default_factory=list)


class _FieldReader:
    """Reads the big-endian fields of one box in order."""

    def __init__(self, view: FileView, box: ByteRange) -> None:
        self._view, (self.position, self._end) = view, box

    def read(self, size: int) -> int:
        self.position += size
        if self.position > self._end:
            raise StructureError(f"the box that ends at offset {self._end:,} is too short for its fields")
        return int.from_bytes(self._view.read(self.position - size, size))


def _read_items(view: FileView) -> tuple[dict[int, _Item], int]:
    """Return the items by id, and the id of the primary item. A file without a `meta` box has none."""
    meta = next(find_boxes(view, None, b"meta"), None)
    boxes = dict(iter_boxes(view, ByteRange(meta.start + 4, meta.end))) if meta else {}
    if not boxes.keys() >= {b"iinf", b"iloc", b"pitm"}:
        return {}, 0
    items = {}
    entries = boxes[b"iinf"].start + (8 if view.read(boxes[b"iinf"].start, 1)[0] else 6)
    for entry in find_boxes(view, ByteRange(entries, boxes[b"iinf"].end), b"infe"):
        fields = _FieldReader(view, entry)
        item_id = fields.read(4 if fields.read(4) >> 24 > 2 else 2)
        description = view.peek(fields.position + 2, min(256, entry.end - fields.position - 2))
        is_xmp = description.startswith(b"mime") and b"rdf+xml" in description
        items[item_id] = _Item(description[:4], fields.position + 2, is_xmp)
    _read_locations(view, boxes[b"iloc"], boxes.get(b"idat"), items)
    if b"iprp" in boxes:
        _read_properties(view, boxes[b"iprp"], items)
    if references := boxes.get(b"iref"):
        id_size = 4 if view.read(references.start, 1)[0] else 2
        for reference_type, box in iter_boxes(view, ByteRange(references.start + 4, references.end)):
            fields = _FieldReader(view, box)
            if item := items.get(fields.read(id_size)):
                item.references += [(reference_type, fields.read(id_size)) for _ in range(fields.read(2))]
    fields = _FieldReader(view, boxes[b"pitm"])
    return items, fields.read(4 if fields.read(4) >> 24 else 2)


def _read_locations(view: FileView, box: ByteRange, inline_data: ByteRange | None, items: dict[int, _Item]) -> None:
    fields = _FieldReader(view, box)
    version = fields.read(4) >> 24
    offset_size, length_size = divmod(fields.read(1), 16)
    base_size, index_size = divmod(fields.read(1), 16)
    id_size = 4 if version > 1 else 2
    for _ in range(fields.read(id_size)):
        item = items.get(fields.read(id_size))
        method = fields.read(2) & 15 if version else 0
        origin = {0: ByteRange(0, view.size), 1: inline_data}.get(method)
        if fields.read(2) or origin is None:
            raise StructureError("a HEIF item is stored in another file or item")
        base = origin.start + fields.read(base_size)
        for _ in range(fields.read(2)):
            fields.read(index_size if version else 0)
            start, size = base + fields.read(offset_size), fields.read(length_size)
            # A length of 0 means all the data, but ExifTool also writes it for metadata that it has deleted.
            if item and (size or item.item_type not in _METADATA_ITEM_TYPES):
                item.extents.append(ByteRange(start, start + size if size else origin.end))


def _read_properties(view: FileView, box: ByteRange, items: dict[int, _Item]) -> None:
    properties = [entry for container in find_boxes(view, box, b"ipco") for entry in iter_boxes(view, container)]
    for associations in find_boxes(view, box, b"ipma"):
        fields = _FieldReader(view, associations)
        version, flags = divmod(fields.read(4), 2**24)
        for _ in range(fields.read(4)):
            item = items.get(fields.read(4 if version else 2))
            for _ in range(fields.read(1)):
                number = fields.read(2) & 0x7FFF if flags & 1 else fields.read(1) & 0x7F
                if item and 0 < number <= len(properties):
                    item.properties.append(properties[number - 1])


def iter_picture_data(view: FileView) -> PictureData:
    """Yield each image item with its properties and references and, if there are tracks, their samples."""
    items, primary_id = _read_items(view)
    images = {item_id: item for item_id, item in items.items() if item.item_type not in _METADATA_ITEM_TYPES}
    descriptions = list(find_boxes(view, None, b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"))
    # Indexes in place of ids, which an editor may renumber.
    indexes = {item_id: index for index, item_id in enumerate(images)}
    yield repr(indexes.get(primary_id)).encode()
    for item in images.values():
        references = [(reference_type, indexes.get(target)) for reference_type, target in item.references]
        yield repr((item.item_type, references, sum(extent.size for extent in item.extents))).encode()
        for property_type, content in item.properties:
            if property_type not in _METADATA_PROPERTY_TYPES:
                yield from (property_type + content.size.to_bytes(8), content)
        yield from item.extents
    samples = []
    if descriptions:
        metadata = sorted(extent for item_id in items.keys() - images.keys() for extent in items[item_id].extents)
        samples = _subtract_ranges(list(find_boxes(view, None, b"mdat")), metadata)
        yield from (*descriptions, *samples)
    if not any(extent.size for extent in samples) and not any(item.extents for item in images.values()):
        raise StructureError("the file has no image data")


def _subtract_ranges(extents: list[ByteRange], excluded: list[ByteRange]) -> list[ByteRange]:
    """Return the parts of `extents` outside `excluded`. Both lists are sorted."""
    remainder, pending = [], excluded[::-1]
    for start, end in extents:
        while pending and pending[-1].start < end:
            if (gap := pending.pop()).start >= start:
                remainder.append(ByteRange(start, gap.start))
                start = min(gap.end, end)
        remainder.append(ByteRange(start, end))
    return remainder


def read_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read the primary item's properties and metadata into `blocks`. A gain map has its own, which are skipped."""
    items, primary_id = _read_items(view)
    quarter_turns, mirror_axis = 0, None
    for property_type, content in items[primary_id].properties if primary_id in items else ():
        data = blocks.read_block(view, content)
        if property_type == b"ispe" and len(data) >= 12:
            blocks.stored_size = struct.unpack_from(">4xII", data)
        elif property_type == b"clap" and len(data) >= 16:
            width, width_divisor, height, height_divisor = struct.unpack_from(">4I", data)
            blocks.stored_size = width // max(1, width_divisor), height // max(1, height_divisor)
        elif property_type == b"irot" and data:
            quarter_turns = data[0] & 3
        elif property_type == b"imir" and data:
            mirror_axis = data[0] & 1
        elif property_type == b"colr" and data.startswith(b"nclx") and len(data) >= 8:
            blocks.container_code_points = CodePoints(*struct.unpack_from(">4xHH", data))
            blocks.rendering_data += data
        elif property_type == b"colr" and data.startswith((b"prof", b"rICC")):
            blocks.icc_profile = data[4:]
    blocks.container_orientation = _ORIENTATIONS[mirror_axis][quarter_turns]
    for item in items.values():
        described_ids = [target for reference_type, target in item.references if reference_type == b"cdsc"]
        if (item.is_xmp or item.item_type == b"Exif") and (not described_ids or primary_id in described_ids):
            data = b"".join(blocks.read_block(view, extent) for extent in item.extents)
            if item.is_xmp:
                blocks.add_xmp_packet(data)
            elif not blocks.exif.image:
                blocks.exif = parse_exif_box(data)


def read_without_metadata(view: FileView) -> bytes:
    """Return the file with its EXIF and XMP items given an unknown type, which a decoder skips."""
    data = bytearray(view.read(0, view.size))
    for item in _read_items(view)[0].values():
        if item.item_type in _METADATA_ITEM_TYPES:
            data[item.type_offset : item.type_offset + 4] = b"skip"
    return bytes(data)


def read_cr3_metadata(view: FileView, blocks: MetadataBlocks) -> None:
    """Read a CR3's metadata into `blocks`. Each EXIF directory is a TIFF structure in a box of its own."""
    for canon_box in find_boxes(view, None, b"moov", _CANON_UUID):
        boxes = dict(iter_boxes(view, canon_box))
        image, photo, gps = (Exif.from_bytes(blocks.read_block(view, boxes.get(b"CMT%d" % n))) for n in (1, 2, 4))
        blocks.exif = Exif(image.image, photo.image, gps.image, byte_order=image.byte_order)
    for packet in find_boxes(view, None, XMP_UUID):
        blocks.add_xmp_packet(blocks.read_block(view, packet))
    blocks.stored_size = blocks.exif.get_image_size()
