"""The one decoder: any supported file gives what the same picture gives as a plain upright sRGB JPEG."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from PIL import Image

from tagloom.errors import ImageError, TagloomError, TooLargeError
from tagloom.images.containers import MetadataBlocks, read_container_metadata, read_pillow_metadata
from tagloom.images.containers.tiff import is_raw_tiff
from tagloom.images.containers.view import FileView
from tagloom.images.files import FileSource, check_file_size, open_source
from tagloom.images.formats import RAW_FORMATS, detect_image_format, make_unsupported_error
from tagloom.images.readers import ReducedImage, check_pixel_count
from tagloom.images.readers.jpeg import read_jpeg
from tagloom.images.reduction import DEFAULT_SHORT_SIDE, reduce_image

type ImageSource = FileSource | Image.Image


def _read_reduced(format_name: str, stream: BinaryIO, blocks: MetadataBlocks, short_side: int) -> ReducedImage:
    """Call the reader of `format_name`. All but JPEG's are imported on first use, to keep start-up short."""
    if format_name == "JPEG":
        return read_jpeg(stream, blocks, short_side)
    from tagloom.images.readers import heif, jpeg_xl, pillow, psd, raw, tiff

    if format_name == "TIFF" and is_raw_tiff(FileView(stream)):
        with suppress(raw.UnknownRawError):  # A scanner's TIFF can have a raw file's tags.
            return raw.read_raw(stream, blocks, short_side)
    readers = {"HEIF": heif.read_heif, "JXL": jpeg_xl.read_jpeg_xl, "PSD": psd.read_psd, "TIFF": tiff.read_tiff}
    if reader := raw.read_raw if format_name in RAW_FORMATS else readers.get(format_name):
        return reader(stream, blocks, short_side)
    return pillow.read_with_pillow(format_name, stream, blocks, short_side)


def decode_image(
    source: ImageSource, *, short_side: int = DEFAULT_SHORT_SIDE, orientation: int | None = None
) -> Image.Image:
    """Return the first frame as an RGB image with no metadata: upright, in sRGB, and composited on white.

    Transparency around content that is itself white becomes dark gray instead.

    `source` is a path, bytes, a seekable stream or a Pillow image. The image is halved for as long as its short
    side keeps at least `short_side` pixels. Raises `NotAnImageError` for an unsupported format, `TooLargeError`
    past a limit, and `ImageError` for a file that is unreadable, truncated or damaged.

    `orientation`, an EXIF value, overrides a file's own. For a path it defaults to that in the file's sidecar.
    """
    if isinstance(source, Image.Image):
        check_pixel_count(source.size)
        with _translate_codec_errors(source.format or "image"):
            pixels = reduce_image(source, short_side)  # First, because Pillow turns a TIFF upright as it loads it.
            return ReducedImage.from_metadata(pixels, read_pillow_metadata(source)).to_upright_srgb()
    with open_source(source) as stream:
        check_file_size(stream)
        format_name = detect_image_format(stream)
        with _translate_codec_errors(format_name):
            blocks = read_container_metadata(stream, format_name, source)
            reduced = _read_reduced(format_name, stream, blocks, short_side)
            if orientation := orientation or blocks.sidecar_orientation:
                reduced = reduced.reorient(orientation, blocks.orientation)
            return reduced.to_upright_srgb()


@contextmanager
def _translate_codec_errors(format_name: str) -> Iterator[None]:
    """Turn whatever a codec raises into one of tagloom's errors. On damaged input, codecs raise nearly every type."""
    try:
        yield
    except TagloomError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"the image has too many pixels for its format: {error}") from error
    except MemoryError as error:
        raise TooLargeError("there is not enough memory to decode the image") from error
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if isinstance(error, NotImplementedError) or "unsupported" in cause.lower():
            raise make_unsupported_error(f"a variant of {format_name} ({cause})") from error
        raise ImageError(f"the {format_name} file is cut short or damaged: {cause}") from error
