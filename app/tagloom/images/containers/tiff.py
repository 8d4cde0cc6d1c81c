"""TIFF, and the raw formats that share its structure: DNG, NEF, CR2, ARW, PEF, ORF, RW2 and others."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from tagloom.images.containers import jpeg
from tagloom.images.containers.blocks import MetadataBlocks
from tagloom.images.containers.exif import Exif, TiffDirectory
from tagloom.images.containers.view import ByteRange, FileView, PictureData, StructureError

_MAX_DIRECTORY_COUNT = 2**14
# The tags that say how the strips or tiles become samples. The list is part of the stored photo identity.
_LAYOUT_TAGS = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample, Tag.Compression, Tag.PhotometricInterpretation),
    *(Tag.FillOrder, Tag.SamplesPerPixel, Tag.RowsPerStrip, Tag.PlanarConfiguration, Tag.T4Options, Tag.T6Options),
    *(Tag.Predictor, Tag.ColorMap, Tag.TileWidth, Tag.TileLength, Tag.ExtraSamples, Tag.SampleFormat, Tag.JPEGTables),
    *(Tag.YCbCrSubSampling, Tag.CFARepeatPatternDim, Tag.LinearizationTable, 33422),  # 33422: TIFF/EP's CFAPattern.
)
_DATA_TAGS = ((Tag.StripOffsets, Tag.StripByteCounts), (Tag.TileOffsets, Tag.TileByteCounts))
_OLD_JPEG_TABLE_TAGS = (Tag.JpegQTables, Tag.JpegDCTables, Tag.JpegACTables)
_SENSOR_PHOTOMETRICS = {32803, 34892}  # Colour filter array and linear raw.

_RENDERED_PHOTOMETRICS = {1, 2, 6}  # Gray, RGB and YCbCr.
_JPEG_XL_COMPRESSIONS = {50002, 52546}  # GDAL's and DNG 1.7's.

# Panasonic's RW2 has its own tags in IFD0.
_RW2_SIGNATURE = b"IIU\0"
_RW2_SENSOR_SIZE_TAGS, _RW2_PREVIEW_TAG, _RW2_DATA_OFFSET_TAG = (2, 3), 0x2E, 0x118
_RW2_BORDER_TAGS = (4, 5, 6, 7)  # Top, left, bottom and right.
# Phase One's IIQ keeps the sensor data in its maker note.
_IIQ_BYTE_ORDERS = {b"IIII": "<", b"MMMM": ">"}
_IIQ_DATA_TAG = 0x10F


class Preview(NamedTuple):
    """A preview image whose strips or tiles, in row-major order, are each a complete codestream."""

    size: tuple[int, int]
    tile_size: tuple[int, int]
    extents: list[ByteRange]


def _iter_directories(first: TiffDirectory) -> Iterator[TiffDirectory]:
    """Yield the chain of IFDs and their SubIFDs, each once."""
    pending, visited = deque([first]), {0}
    while pending:
        yield (directory := pending.popleft())
        for offset in [*directory.read_integers(Tag.SubIFDs), directory.next_offset]:
            if offset not in visited:
                if len(visited) > _MAX_DIRECTORY_COUNT:
                    raise StructureError(f"the TIFF has more than {_MAX_DIRECTORY_COUNT:,} directories")
                visited.add(offset)
                pending.append(directory.read_directory(offset))


def _is_preview(directory: TiffDirectory) -> bool:
    return bool(directory.read_integer(Tag.NewSubfileType) & 1)


def _get_data_ranges(directory: TiffDirectory) -> list[ByteRange]:
    """Return the strips or tiles. Old-style JPEG counts only with a width: without one it is an EXIF thumbnail."""
    old_jpeg_tags = [(Tag.JpegIFOffset, Tag.JpegIFByteCount)] if Tag.ImageWidth in directory else []
    extents = []
    for offsets_tag, sizes_tag in (*_DATA_TAGS, *old_jpeg_tags):
        offsets, sizes = directory.read_integers(offsets_tag), directory.read_integers(sizes_tag)
        if len(offsets) != len(sizes) or (offsets and not any(sizes)):
            raise StructureError(f"TIFF tag {sizes_tag} does not give a size for each offset")
        extents += [ByteRange(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    return extents


def iter_picture_data(view: FileView) -> PictureData:
    """Yield the layout and data of each full-resolution image. Raw developers replace the previews."""
    first = TiffDirectory(view)
    yield first.byte_order.encode()
    if view.peek(0, 4) == _RW2_SIGNATURE:
        yield repr([first.read_integer(tag) for tag in _RW2_SENSOR_SIZE_TAGS]).encode()
        start = first.read_integer(_RW2_DATA_OFFSET_TAG) or first.read_integer(Tag.StripOffsets)
        if not 0 < start < view.size:
            raise StructureError("the RW2 has no sensor data")
        yield ByteRange(start, view.size)
        return
    if sensor_data := _find_iiq_sensor_data(view, first):
        yield sensor_data
        return
    has_image = False
    for directory in _iter_directories(first):
        if _is_preview(directory) or not (extents := _get_data_ranges(directory)):
            continue
        if any(tag in directory for tag in _OLD_JPEG_TABLE_TAGS):
            raise StructureError("the TIFF has old-style JPEG tables outside its strips")
        has_image = True
        # As numbers, because an editor may store a SHORT as a LONG.
        layout = [(int(tag), *directory.read_value(tag)) for tag in _LAYOUT_TAGS if tag in directory]
        yield repr((layout, [extent.size for extent in extents])).encode()
        yield from extents
    if not has_image:
        raise StructureError("the TIFF has no full-resolution image")


def _find_iiq_sensor_data(view: FileView, first: TiffDirectory) -> ByteRange | None:
    with suppress(StructureError):
        note = (
            first.read_directory(first.read_integer(IFD.Exif)).get_extent(IFD.MakerNote) if IFD.Exif in first else None
        )
        if note and (byte_order := _IIQ_BYTE_ORDERS.get(view.read(note.start, 4))):
            table = note.start + view.unpack(f"{byte_order}I", note.start + 8)[0]
            for index in range(view.unpack(f"{byte_order}I", table)[0]):
                tag, size, offset = view.unpack(f"{byte_order}I4xII", table + 8 + 16 * index)
                if tag == _IIQ_DATA_TAG and size > 4:
                    return ByteRange(note.start + offset, note.start + offset + size)
    return None


def is_raw_tiff(view: FileView) -> bool:
    """Return whether a TIFF holds sensor data. Opened as a TIFF, such a file gives a tiny thumbnail or nothing."""
    first = TiffDirectory(view)
    return (
        Tag.DNGVersion in first
        or first.read_integer(Tag.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS
        or (Tag.Make in first and (Tag.SubIFDs in first or first.read_integer(Tag.NewSubfileType) == 1))
    )


def find_jpeg_xl_previews(first: TiffDirectory) -> list[Preview]:
    """Return the rendered images that are compressed with JPEG XL, from the smallest to the largest."""
    previews = []
    for directory in _iter_directories(first):
        is_rendered = directory.read_integer(Tag.PhotometricInterpretation) in _RENDERED_PHOTOMETRICS
        if is_rendered and directory.read_integer(Tag.Compression) in _JPEG_XL_COMPRESSIONS:
            width, height = _read_size(directory)
            row_count = directory.read_integer(Tag.TileLength) or directory.read_integer(Tag.RowsPerStrip) or height
            tile_size = directory.read_integer(Tag.TileWidth) or width, min(row_count, height)
            previews.append(Preview((width, height), tile_size, _get_data_ranges(directory)))
    return sorted(previews)


def read_metadata(view: FileView, blocks: MetadataBlocks, base: int = 0) -> None:
    """Read the metadata of the TIFF structure at `base` into `blocks`."""
    first = TiffDirectory(view, base)
    is_rw2 = view.peek(base, 4) == _RW2_SIGNATURE
    blocks.add_xmp_packet(blocks.read_block(view, first.get_extent(Tag.XMLPacket)))
    if is_rw2 and (preview := first.get_extent(_RW2_PREVIEW_TAG)):
        jpeg.read_metadata(view, blocks, preview.start)  # The complete EXIF is the preview's.
    exif = Exif.from_directory(first)
    for name in ("image", "photo", "gps"):
        setattr(exif, name, getattr(blocks.exif, name) | getattr(exif, name))
    blocks.exif = exif
    blocks.iptc = blocks.read_block(view, first.get_extent(Tag.IPTCNAA)) or blocks.iptc
    blocks.add_photoshop_resources(blocks.read_block(view, first.get_extent(Tag.ImageResources)))
    blocks.icc_profile = blocks.read_block(view, first.get_extent(Tag.InterColorProfile))
    if is_rw2:
        top, left, bottom, right = map(first.read_integer, _RW2_BORDER_TAGS)
        blocks.stored_size = right - left, bottom - top
        return
    # The IFD0 of a CR2 describes its preview, which in older cameras is smaller than the image.
    blocks.stored_size = (view.peek(base + 8, 2) == b"CR" and exif.get_image_size()) or _read_size(first)
    if _is_preview(first) or Tag.SubIFDs in first:
        directories = list(_iter_directories(first))
        blocks.stored_size = max(map(_read_size, directories))
        # A raw file is decoded through its preview, whose size changes when a raw developer replaces it.
        preview_sizes = [
            extent.size for preview in filter(_is_preview, directories) for extent in _get_data_ranges(preview)
        ]
        blocks.rendering_data = repr(preview_sizes).encode()


def _read_size(directory: TiffDirectory) -> tuple[int, int]:
    return directory.read_integer(Tag.ImageWidth), directory.read_integer(Tag.ImageLength)
