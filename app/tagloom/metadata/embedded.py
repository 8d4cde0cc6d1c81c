"""The keywords and capture metadata inside an image file, read without decoding it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image
from PIL.ExifTags import GPS
from PIL.ExifTags import Base as Tag

from tagloom.errors import MetadataError, TagloomError
from tagloom.images import FileSource, ImageSource, escape_path
from tagloom.images.containers import Exif, MetadataBlocks, read_metadata_blocks, read_pillow_metadata
from tagloom.images.containers.exif import get_text_bytes
from tagloom.metadata.capture import CaptureMetadata, compute_degrees, make_capture_metadata, parse_timestamp
from tagloom.metadata.fields import KeywordSet, make_flat_keyword
from tagloom.metadata.iptc import read_iptc_keywords
from tagloom.metadata.xmp import EMPTY_PACKET, XmpDocument


@dataclass(frozen=True, slots=True)
class EmbeddedMetadata:
    keywords: KeywordSet = field(default_factory=KeywordSet)
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    xmp_error: str | None = None
    """Why `keywords` may be incomplete: damaged or oversized metadata, or IPTC text in an unknown encoding."""
    size: tuple[int, int] | None = None
    """The upright width and height."""
    warning: str | None = None
    """A doubt that the user should see, although `keywords` is usable."""
    xmp: XmpDocument = field(default_factory=lambda: XmpDocument(EMPTY_PACKET))
    """All the readable packets together."""


def read_embedded_metadata(source: FileSource, *, encoding: str | None = None) -> EmbeddedMetadata:
    """Read a path, bytes or a seekable stream. `encoding` is that of IPTC text that is not UTF-8.

    Raises `ImageError` for a file that is unreadable or no image. Damaged metadata sets `xmp_error` instead.
    """
    metadata = parse_metadata_blocks(read_metadata_blocks(source), encoding=encoding)
    return replace(metadata, capture=_add_directory(metadata.capture, source))


def parse_metadata_blocks(blocks: MetadataBlocks, *, encoding: str | None = None) -> EmbeddedMetadata:
    """Interpret `blocks`. See `read_embedded_metadata`."""
    xmp, error = parse_embedded_xmp(blocks)
    iptc = read_iptc_keywords(blocks.iptc, xmp.iter_keyword_texts(), encoding)
    keywords = xmp.get_keywords(iptc.keywords) or _get_windows_keywords(blocks.exif)
    # Unreadable IPTC text is no loss beside XMP's keywords or Windows', of which it is a copy.
    is_iptc_lost = not iptc.is_complete and len(keywords) <= len(iptc.keywords)
    return EmbeddedMetadata(
        keywords,
        _get_capture_metadata(blocks.exif, xmp),
        error or (iptc.message if is_iptc_lost else None),
        blocks.size,
        None if is_iptc_lost else iptc.message,
        xmp,
    )


def read_capture_metadata(source: ImageSource) -> CaptureMetadata:
    """Return the capture metadata of any input of `decode_image`. A file that cannot be read has none."""
    if isinstance(source, Image.Image):
        blocks = read_pillow_metadata(source)
    else:
        try:
            blocks = read_metadata_blocks(source)
        except TagloomError:
            blocks = MetadataBlocks()
    return _add_directory(_get_capture_metadata(blocks.exif, parse_embedded_xmp(blocks)[0]), source)


def parse_embedded_xmp(blocks: MetadataBlocks) -> tuple[XmpDocument, str | None]:
    """Return all the readable packets of `blocks` as one document, and why any metadata is missing from it."""
    document, message = None, blocks.error
    for packet in blocks.xmp_packets:
        try:
            parsed = XmpDocument(packet, repair=True)
        except MetadataError as error:
            message = message or str(error)
            continue
        if document is None:
            document = parsed
        else:
            document.rdf.extend(parsed.get_descriptions())
    return document or XmpDocument(EMPTY_PACKET), message


def _get_capture_metadata(exif: Exif, xmp: XmpDocument) -> CaptureMetadata:
    """EXIF comes first, then XMP. The time of digitizing stands in for a missing time of capture."""

    def get_date(tag: int) -> str:
        return (get_text_bytes(exif.photo, tag) or get_text_bytes(exif.image, tag)).decode("latin-1")

    def get_degrees(tag: int, reference_tag: int) -> float | None:
        parts = exif.gps.get(tag)
        reference = get_text_bytes(exif.gps, reference_tag).decode("latin-1")
        return compute_degrees(parts, reference) if isinstance(parts, tuple) else None

    latitude = get_degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
    longitude = get_degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef)
    return (
        make_capture_metadata(get_date(Tag.DateTimeOriginal), latitude, longitude)
        .fill_missing(xmp.get_capture_metadata())
        .fill_missing(CaptureMetadata(parse_timestamp(get_date(Tag.DateTimeDigitized))))
    )


def _add_directory(capture: CaptureMetadata, source: ImageSource) -> CaptureMetadata:
    return replace(capture, directory=escape_path(source.parent.resolve())) if isinstance(source, Path) else capture


def _get_windows_keywords(exif: Exif) -> KeywordSet:
    value = exif.image.get(Tag.XPKeywords)
    text = value.decode("utf-16-le", errors="replace").partition("\0")[0] if isinstance(value, bytes) else ""
    return KeywordSet(map(make_flat_keyword, text.split(";")))
