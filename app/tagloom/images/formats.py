"""Which format a file is in, judged by its first bytes."""

import re
from typing import BinaryIO

from tagloom.errors import NotAnImageError

SIGNATURE_BYTES = 132
"""Enough for every signature. DICOM's lies furthest in, at offset 128."""

RAW_FORMATS = frozenset({"CR2", "ORF", "RW2", "RAF", "CR3", "CRW", "MRW", "X3F"})
"""The raw formats with a signature of their own. The others, such as DNG and NEF, are detected as TIFF."""

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "CR2": rb"II\*\0....CR",
    "ORF": rb"IIR[OS]|MMOR",
    "RW2": rb"IIU\0",
    "RAF": rb"FUJIFILM",
    "CR3": rb"....ftypcrx ",
    "CRW": rb"II\x1a\0\0\0HEAPCCDR",
    "MRW": rb"\0MRM",
    "X3F": rb"FOVb",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,8}avi[fs])",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "JPEG2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "JXL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
    "PSD": rb"8BPS\0[\x01\x02]",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d+\s)",
}
_SUPPORTED_FORMAT = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), signature) for name, signature in _SIGNATURES.items()), re.DOTALL
)
# In order: the formats with a weak signature come last.
_UNSUPPORTED_SIGNATURES = {
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "GIMP XCF": rb"gimp xcf ",
    "Krita or OpenRaster": rb"PK\x03\x04.{26}mimetype(application/x-krita|image/openraster)",
    "Affinity": rb"\0\xffKA",
    "Paint Shop Pro": rb"Paint Shop Pro Image File",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "JPEG XS": rb"\xff\x10\xff\x50|\0\0\0\x0cJXS ",
    "HEIF with a codec other than HEVC or AV1": rb"....ftyp(avci|avcs|vvic|vvis|jpeg|j2ki|mif[23])",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<(svg|!DOCTYPE svg)",
    "EPS": rb"%!PS-Adobe-\S+ EPSF|\xc5\xd0\xd3\xc6",
    "QOI": rb"qoif",
    "BPG": rb"BPG\xfb",
    "FLIF": rb"FLIF",
    "PGF": rb"PGF[\0-\x7f]",
    "DDS": rb"DDS \x7c",
    "DjVu": rb"AT&TFORM",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "XISF": rb"XISF0100",
    "DPX or Cineon": rb"SDPX|XPDS|\x80\x2a\x5f\xd7",
    "MNG or JNG": rb"[\x8a\x8b][MJ]NG\r\n",
    "IFF": rb"FORM....(ILBM|PBM )",
    "PAM or PFM": rb"P7\s+[A-Z#]|P[Ff]\s+\d",
    "XBM or XPM": rb"#define \S*width \d|/\* XPM \*/",
    "Sun raster": rb"\x59\xa6\x6a\x95",
    "ICNS": rb"icns\0",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "ICO": rb"\0\0[\x01\x02]\0[^\0]\0",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "TGA": rb".(\0[\x02\x03\x0a\x0b]\0{4}.|\x01[\x01\x09].{5}).{8}[\x08\x0f\x10\x18\x20]",
}
_OTHER_SIGNATURES = {
    "a video": rb"....(ftyp|moov|mdat|wide)|\x1aE\xdf\xa3|RIFF....AVI |\0\0\x01\xba|0&\xb2u|(....)?G@\0",
    "a PDF": rb"%PDF",
    "text": rb"[^\0-\x08\x0e-\x1f]+\Z",
}


def match_image_format(header: bytes) -> str | None:
    """Return the supported format that `header`, the first `SIGNATURE_BYTES` of a file, announces."""
    match = _SUPPORTED_FORMAT.match(header)
    return match.lastgroup if match else None


def match_unsupported_format(header: bytes) -> str | None:
    """Return the name of the image format in `header`, if it is a known one that tagloom does not read."""
    return _match_signature(_UNSUPPORTED_SIGNATURES, header)


def match_other_file_type(header: bytes) -> str | None:
    """Return `a video`, `a PDF` or `text` if `header` is one of those."""
    return _match_signature(_OTHER_SIGNATURES, header)


def _match_signature(signatures: dict[str, bytes], header: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, header, re.DOTALL)), None)


def detect_image_format(stream: BinaryIO) -> str:
    """Return the format that the first bytes of `stream` announce, and rewind it, or raise `NotAnImageError`."""
    stream.seek(0)
    header = stream.read(SIGNATURE_BYTES)
    stream.seek(0)
    if format_name := match_image_format(header):
        return format_name
    if format_name := match_unsupported_format(header):
        raise make_unsupported_error(format_name)
    if file_type := match_other_file_type(header):
        raise NotAnImageError(f"the file is {file_type}, not an image that tagloom reads")
    raise NotAnImageError("the file is not an image that tagloom reads: its format is unsupported")


def make_unsupported_error(description: str) -> NotAnImageError:
    """Return the error for a sound image in the format, or variant of a format, that `description` names."""
    return NotAnImageError(f"the image format is unsupported: {description}. Convert the file to JPEG, PNG or TIFF")
