"""Image files that arrive as text."""

import base64
import re

from tagloom.errors import UsageError

_DATA_URL_HEADER = re.compile(rb"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SCHEME = re.compile(rb"\s*[a-z][a-z0-9+.-]{0,32}:", re.IGNORECASE)
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def decode_base64_image(text: str) -> bytes:
    """Decode base64 or a base64 data URL. Line breaks, the URL-safe alphabet and missing padding are accepted."""
    content = text.encode(errors="replace")
    if header := _DATA_URL_HEADER.match(content):
        content = content[header.end() :]
    elif _URL_SCHEME.match(content):
        raise UsageError("An image must be base64 or a base64 data URL: tagloom fetches no URL.")
    content = content.translate(_URL_SAFE_TO_STANDARD, delete=b"\r\n\t ")
    try:
        return base64.b64decode(content + b"=" * (-len(content) % 4), validate=True)
    except ValueError as error:
        raise UsageError(f"An image is not valid base64: {error}.") from error
