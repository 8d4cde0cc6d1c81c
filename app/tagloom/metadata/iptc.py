"""IPTC-IIM keywords: the older copy of XMP's, in an encoding that the file seldom declares."""

import re
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tagloom.labels import fold_text
from tagloom.metadata.fields import Keyword, make_flat_keyword
from tagloom.metadata.text import ENCODING_ADVICE

_TAG_MARKER = b"\x1c"
_KEYWORDS_DATASET = (2, 25)
_EXTENDED_SIZE_FLAG = 0x8000
# IIM 4.2 limits a keyword to 64 bytes. A writer that cuts it between UTF-8 characters leaves at least 61.
_MIN_TRUNCATED_BYTES = 61
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1f\ufffd]")
# What no Western European word has: three accented letters in a row, or a symbol from the upper half beside a letter.
_NOT_LATIN_1 = re.compile(
    r"[^\0-\x7f]{3}|^[^\0-\x7f]{2}$|[^\0-\x7f¡¿·°®©\u2013\u2014\u2018-\u201e\u2122\xa0\xb4«»\w](?=[^\W\d])"
)


class IptcKeywords(NamedTuple):
    keywords: tuple[Keyword, ...] = ()
    message: str | None = None
    """Set if the text is not UTF-8 and `encoding` does not decode it."""
    is_complete: bool = True
    """False if keywords were left out for that reason."""


def iter_datasets(block: bytes) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Yield the record number, the dataset number and the value of each dataset in an IPTC block."""
    position = 0
    while block.startswith(_TAG_MARKER, position) and position + 5 <= len(block):
        record, dataset, size = struct.unpack_from(">xBBH", block, position)
        position += 5
        if size & _EXTENDED_SIZE_FLAG:
            start, position = position, position + size - _EXTENDED_SIZE_FLAG
            size = int.from_bytes(block[start:position])
        yield (record, dataset), block[position : position + size]
        position += size


def decode_iptc_text(value: bytes, encoding: str | None = None) -> str:
    """Decode a value that is UTF-8, declared or not, or else in `encoding`, which defaults to Latin-1."""
    return value.decode("utf-8" if _is_utf8(value) else encoding or "cp1252", errors="replace").rstrip("\0")


def _is_utf8(value: bytes) -> bool:
    return not _CONTROL_CHARACTER.search(value.rstrip(b"\0").decode(errors="replace"))


def read_iptc_keywords(block: bytes, xmp_keywords: Iterable[str], encoding: str | None = None) -> IptcKeywords:
    """Return the keywords in an IPTC block, but for lossy copies of `xmp_keywords`. See `decode_iptc_text`."""
    values = [value for dataset, value in iter_datasets(block) if dataset == _KEYWORDS_DATASET]
    if not values:
        return IptcKeywords()
    index = _XmpKeywordIndex(xmp_keywords)
    texts = {
        value: text for value in values if not index.has_lossy_copy(value, text := decode_iptc_text(value, encoding))
    }
    legacy_texts = {value: text for value, text in texts.items() if not _is_utf8(value)}
    message = None
    is_garbled = any(
        _CONTROL_CHARACTER.search(text) or (encoding is None and _NOT_LATIN_1.search(text))
        for text in legacy_texts.values()
    )
    if is_garbled:
        texts = {value: text for value, text in texts.items() if value not in legacy_texts}
        message = f"the IPTC text is not {encoding or 'UTF-8 or Latin-1'}, so keywords are left out. {ENCODING_ADVICE}"
    elif legacy_texts and encoding is None:
        message = (
            "the IPTC text is not UTF-8 and is read as Latin-1. If that is wrong, name its encoding with --encoding"
        )
    return IptcKeywords(tuple(filter(None, map(make_flat_keyword, texts.values()))), message, not is_garbled)


def _get_ascii_outline(text: str) -> str:
    """Return what survives any legacy encoding: the ASCII, with a question mark for each run of anything else."""
    return re.sub(r"[^ ->@-~]+", "?", fold_text(text))


class _XmpKeywordIndex:
    """Recognizes the IPTC copies of XMP keywords: garbled by a code page, truncated, or joined into one value."""

    def __init__(self, keywords: Iterable[str]) -> None:
        keywords = list(keywords)
        self._outlines = sorted(set(map(_get_ascii_outline, keywords)))
        self._part_outlines = sorted({part for text in keywords for part in self._split_outline(text)})

    def has_lossy_copy(self, value: bytes, text: str) -> bool:
        """Return whether the IPTC `value`, which decodes to `text`, is a lossy copy of XMP keywords."""
        is_truncated = len(value) >= _MIN_TRUNCATED_BYTES
        outline = _get_ascii_outline(text)
        if is_truncated and self._contains(self._outlines, outline, is_prefix=True):
            return True
        *parts, last_part = self._split_outline(text) or [""]
        if parts and all(self._contains(self._part_outlines, part) for part in parts):
            return self._contains(self._part_outlines, last_part, is_prefix=is_truncated)
        is_intact = _is_utf8(value) and "?" not in text and (text.isascii() or not outline.strip("? "))
        return not is_intact and self._contains(self._outlines, outline)

    @staticmethod
    def _split_outline(text: str) -> list[str]:
        return [outline for part in re.split("[,;]", text) if (outline := _get_ascii_outline(part))]

    @staticmethod
    def _contains(outlines: list[str], outline: str, *, is_prefix: bool = False) -> bool:
        index = bisect_left(outlines, outline)
        return index < len(outlines) and (
            outlines[index].startswith(outline) if is_prefix else outlines[index] == outline
        )
