"""TIFF through tifffile, which reads every sample type. Pillow's libtiff keeps JPEG, fax and YCbCr data."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, BinaryIO, Literal

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from tagloom.errors import ImageError
from tagloom.images.containers import MetadataBlocks
from tagloom.images.containers.exif import TiffDirectory
from tagloom.images.containers.view import FileView
from tagloom.images.formats import make_unsupported_error
from tagloom.images.memory import reserve_memory
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.readers.pillow import read_with_pillow
from tagloom.images.reduction import SampleArray, SampleLayout, estimate_value_range, reduce_bands

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

# The codecs whose output is bounded by the strip size: none, LZW, Deflate (twice), PackBits, LZMA and Zstandard.
_BYTE_COMPRESSIONS = {1, 5, 8, 32946, 32773, 34925, 50000}
_LIBTIFF_COMPRESSIONS = {2, 3, 4, 6, 7, 32771, 32809}  # Fax, old and new JPEG, and ThunderScan.
_WHITE_IS_ZERO, _PALETTE, _YCBCR, _CIE_LAB = 0, 3, 6, 8
_MODES: dict[int, Literal["L", "RGB", "CMYK", "LAB"]] = {
    0: "L",
    1: "L",
    2: "RGB",
    3: "RGB",
    5: "CMYK",
    8: "LAB",
    9: "LAB",
}
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2
_READ_BUFFER_BYTES = 2**22
_MAX_ROW_BYTES = 2**22

_is_decoding = ContextVar("is_decoding", default=False)


def _is_host_record(_: logging.LogRecord) -> bool:
    """tifffile logs each irregular tag without naming the file. The host program's own use of it still logs."""
    return not _is_decoding.get()


@contextmanager
def _open_tiff(stream: BinaryIO) -> Iterator[TiffFile]:
    """Open `stream` as a plain TIFF, without tifffile's handling of microscopy formats."""
    from tifffile import TiffFile

    logging.getLogger("tifffile").addFilter(_is_host_record)
    stream.seek(0)
    with (
        _is_decoding.set(True),
        TiffFile(stream, name="image", is_lsm=False, is_ndpi=False, is_scanimage=False) as file,
    ):
        yield file


def read_tiff(stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Decode the first page."""
    directory = TiffDirectory(FileView(stream))
    compression = directory.read_integer(Tag.Compression, 1)
    photometric = directory.read_integer(Tag.PhotometricInterpretation)
    if compression in _LIBTIFF_COMPRESSIONS or photometric == _YCBCR:
        return read_with_pillow("TIFF", stream, blocks, short_side)
    if compression not in _BYTE_COMPRESSIONS or photometric not in _MODES:
        raise make_unsupported_error(
            f"TIFF with compression {compression} and photometric interpretation {photometric}"
        )
    with _open_tiff(stream) as file:
        return ReducedImage.from_metadata(_reduce_page(file.pages.first, short_side), blocks)


def _reduce_page(page: TiffPage, short_side: int) -> Image.Image:
    """Decode and downscale one page. Uncompressed integer rows are reduced as they are read."""
    width = page.imagewidth
    size = width, page.imagelength
    check_pixel_count(size)
    handle = page.parent.filehandle
    if page.dtype is None or page.dtype.kind not in "buif":
        raise make_unsupported_error(f"TIFF with {page.bitspersample}-bit samples of format {page.sampleformat}")
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    row_bytes = width * page.samplesperpixel * dtype.itemsize
    if page.is_final and page.shaped[0] == 1 and _has_fixed_range(page) and row_bytes <= _MAX_ROW_BYTES:
        layout = _get_layout(page, None)

        def read_band(top: int, bottom: int) -> Image.Image:
            handle.seek(page.dataoffsets[0] + top * row_bytes)
            rows = np.frombuffer(handle.read((bottom - top) * row_bytes), dtype)
            return _convert_rows(rows.reshape(bottom - top, width, page.samplesperpixel), page, layout)

        return reduce_bands(size, read_band, short_side)
    # tifffile would fill the missing strips with black.
    extents = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    if len(extents) < math.prod(page.chunked) or any(
        offset + byte_count > handle.size for offset, byte_count in extents
    ):
        raise ImageError("the TIFF file is cut short")
    # A strip or tile is held compressed, decompressed and once more for its predictor; a band needs a few rows.
    segment_bytes = max(page.databytecounts) + 2 * math.prod(page.chunks) * dtype.itemsize
    with reserve_memory(page.nbytes + segment_bytes + 16 * row_bytes):
        # The shape is (separate samples, depth, height, width, contiguous samples).
        planes = page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BUFFER_BYTES)[:, 0]
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        layout = _get_layout(page, samples)
        return reduce_bands(size, lambda top, bottom: _convert_rows(samples[top:bottom], page, layout), short_side)


def _has_fixed_range(page: TiffPage) -> bool:
    is_unsigned = page.dtype is not None and page.dtype.kind in "bu"
    return (
        isinstance(page.bitspersample, int)
        and page.bitspersample <= 16
        and (is_unsigned or page.photometric == _CIE_LAB)
    )


def _get_layout(page: TiffPage, samples: SampleArray | None) -> SampleLayout:
    """`samples` is needed only if the sample type has no fixed range."""
    mode = _MODES.get(page.photometric, "RGB")
    color_count = 1 if page.photometric == _PALETTE else Image.getmodebands(mode)
    if page.samplesperpixel < color_count:
        raise ImageError(f"the TIFF file is damaged: it has {page.samplesperpixel} samples for {color_count} colours")
    if page.photometric == _PALETTE:
        value_range: tuple[float, float] = (0, 255)
    elif samples is None or _has_fixed_range(page):
        value_range = (0, 2**page.bitspersample - 1)
    else:
        value_range = estimate_value_range(samples[..., :color_count])
    # Old writers declare no extra samples for RGBA.
    extra_samples = list(page.extrasamples or [_UNASSOCIATED_ALPHA] * (mode == "RGB"))
    extra_samples = extra_samples[: page.samplesperpixel - color_count]
    alpha_type = next((kind for kind in extra_samples if kind in {_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA}), None)
    return SampleLayout(
        mode,
        value_range[::-1] if page.tags.valueof(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else value_range,
        None if alpha_type is None else Image.getmodebands(mode) + extra_samples.index(alpha_type),
        "black" if alpha_type == _ASSOCIATED_ALPHA else None,
    )


def _convert_rows(rows: SampleArray, page: TiffPage, layout: SampleLayout) -> Image.Image:
    if page.photometric == _PALETTE:
        if page.colormap is None:
            raise ImageError("the TIFF file is damaged: it has no palette")
        colors = (page.colormap.T >> 8).astype(np.uint8)[rows[..., 0].astype(np.intp)]
        rows = np.concatenate([colors, rows[..., 1:]], axis=-1)
    elif page.photometric == _CIE_LAB and rows.dtype.kind in "ui":
        # a and b are signed, whatever the sample format says.
        rows = rows.astype(f"u{rows.itemsize}")
        rows[..., 1:3] ^= 1 << (page.bitspersample - 1)
    return layout.to_image(rows)
