"""Text that users wrote: reading a file, and parsing the list of labels in a table cell or a caption file."""

import ast
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tagloom.errors import SourceError
from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKind
from tagloom.metadata.fields import Keyword, KeywordSet, make_flat_keyword, split_levels
from tagloom.metadata.text import ENCODING_ADVICE

_MAX_QUOTED_CHARACTERS = 80
_MIN_AMBIGUOUS_WORD_COUNT = 3
_MIN_COMPOUND_SHARE = 0.8
_INDICATOR_VECTOR = re.compile(
    r"(?:c?\(|[\[{])?\s*(?:(?:[01](?:\.0*)?|true|false)(?![\w.])[\s,;]*){2,}+[\])}]?", re.IGNORECASE
)
_COMMA = re.compile(r"[,\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}\N{HALFWIDTH IDEOGRAPHIC COMMA}\N{ARABIC COMMA}]")
_SEMICOLON = re.compile(r"[;\N{FULLWIDTH SEMICOLON}]")
_ANY_SEPARATOR = re.compile(rf"{_COMMA.pattern}|{_SEMICOLON.pattern}|[\t\n]")
_WINKING_EMOTICON = re.compile(r">?;\S|;_;")
# Booru sites join the words of a tag with underscores, and count people as `1girl` or `2boys`.
_BOORU_TAG = re.compile(r"[^\W_]_\(?[^\W_]|\b\d\+?(?:girl|boy)s?\b")
# A list, tuple or set as Python and NumPy print it, an array as PostgreSQL does, or a vector as R does.
_LIST = re.compile(r"(?:c?\(|[\[{])(.*)[\])}]", re.DOTALL)
_QUOTED_TEXT = "|".join(rf"""{quote}(?:[^{quote}\\\n]|\\[\\'"nrtxuU])*+{quote}""" for quote in "'\"")
_QUOTED_ITEM = re.compile(rf"\s*+(?:np\.str_\(|u)?({_QUOTED_TEXT})\)?\s*+,?")


class Doubt(NamedTuple):
    """A text whose labels may have been meant otherwise."""

    text_index: int
    message: str


def read_file_bytes(path: Path) -> bytes:
    """Return the content of `path`, which may be a pipe, or raise `SourceError`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"it cannot be read: {error.strerror}") from error


def read_small_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of a regular file of at most `max_bytes`, or raise `SourceError`."""
    if not path.is_file() or path.stat().st_size > max_bytes:
        raise SourceError(f"it is not a file of at most {max_bytes:,} bytes")
    return read_file_bytes(path)


def decode_text(data: bytes, encoding: str | None) -> str:
    """Return `data` as text in `encoding`, which defaults to UTF-8, with `\\n` as line end. Raises `SourceError`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()
    except UnicodeError as error:
        line_number = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise SourceError(f"line {line_number} is not {encoding or 'UTF-8'} text. {ENCODING_ADVICE}") from error
    # UTF-16 without a byte-order mark is often valid in another encoding, with control characters throughout.
    if 4 * len(re.findall(r"[\0-\x08]", text[:4096].rstrip("\0"))) > min(len(text), 4096):
        raise SourceError(f"it is not {encoding or 'UTF-8'} text. {ENCODING_ADVICE}")
    return text.removeprefix("\ufeff")


def has_separator(text: str) -> bool:
    """Return whether `text` is a list, or has a character that separates labels."""
    words = [word for word in text.split(" ") if not _WINKING_EMOTICON.fullmatch(word)]
    return bool(_LIST.fullmatch(text) or any(map(_ANY_SEPARATOR.search, words)))


def is_indicator_vector(texts: Sequence[str]) -> bool:
    """Return whether `texts` are vectors of 0 and 1, such as `[1, 0, 1]`, and not lists of class numbers."""
    vectors = set(texts) - {""}
    return (
        bool(vectors)
        and all(map(_INDICATOR_VECTOR.fullmatch, vectors))
        and len({len(re.findall(r"[\w.]+", vector.removeprefix("c"))) for vector in vectors}) == 1
    )


def infer_separator(texts: Sequence[str]) -> tuple[str, Doubt | None]:
    """Return what separates the labels in `texts`, if it is a space or a bar, and anything that the user should check.

    The evidence for a space is the booru convention, which has underscores within tags, or that the words also occur
    alone or in another order. For a bar, it is an order that no hierarchy could have.
    """
    distinct = list(dict.fromkeys(texts))
    if any(map(has_separator, distinct)):
        return "", None
    if any(" " in text and _BOORU_TAG.search(text) for text in distinct):
        return " ", None
    separator, text, message = _infer_bar(distinct) or _infer_space(distinct) or ("", "", "")
    return separator, Doubt(texts.index(text), f"{text[:_MAX_QUOTED_CHARACTERS]!r} {message}") if message else None


def _infer_bar(texts: Sequence[str]) -> tuple[str, str, str] | None:
    paths = {text: _parse_name(text.casefold()) for text in texts if text}
    pairs = {pair for path in paths.values() for pair in pairwise(path)}
    roots = {path[0] for path in paths.values() if path}
    leaves = {path[0] for path in paths.values() if len(path) == 1}
    for text, path in paths.items():
        if any(child != parent and (child, parent) in pairs for parent, child in pairwise(path)):
            return LEVEL_SEPARATOR, text, "also occurs in reverse order, so bars are read as separating labels"
    for text, path in paths.items():
        if len(path) > 1 and path[0] in leaves and roots.issuperset(path):
            return "", text, "is read as a hierarchy, although its levels occur alone. Separate labels with commas"
    return None


def _infer_space(texts: Sequence[str]) -> tuple[str, str, str] | None:
    words_by_text = {text: text.casefold().split() for text in texts if text}
    alone = {words[0] for words in words_by_text.values() if len(words) == 1}
    phrases = {text: words for text, words in words_by_text.items() if len(words) > 1}
    order_counts = Counter(frozenset(words) for words in set(map(tuple, phrases.values())))
    compounds = [
        text
        for text, words in phrases.items()
        if alone.issuperset(words) or order_counts[frozenset(words)] > 1 or "".join(words).isdigit()
    ]
    if compounds and len(compounds) >= _MIN_COMPOUND_SHARE * len(phrases):
        return " ", compounds[0], 'is split at spaces, because its words are labels elsewhere. Write ["a b"] for one'
    doubtful = compounds or [text for text, words in phrases.items() if len(words) >= _MIN_AMBIGUOUS_WORD_COUNT]
    return ("", doubtful[0], "is read as one label. Separate labels with commas") if doubtful else None


@lru_cache(maxsize=4096)
def parse_labels(text: str, kind: LabelKind, separator: str = "") -> tuple[Label, ...]:
    """Return the labels in `text`, or raise `SourceError` if it is ambiguous.

    The text is a JSON array or a printed list, or else labels split by commas, semicolons, tabs or line breaks.
    A bar separates the levels of a hierarchy. In JSON, an item can also be the array of a label's literal levels.
    `separator`, from `infer_separator`, also separates labels.
    """
    text = text.strip()
    keywords = _parse_list(text)
    if keywords is None:
        lines = re.split(r"\s" if separator == " " else rf"[\t\n{separator}]", text)
        keywords = [_parse_name(name) for line in lines for name in _split_line(line)]
    return KeywordSet(keywords).to_labels(kind)


def _parse_name(name: str) -> Keyword:
    """In an emoticon such as `:|`, a bar is not a separator."""
    is_hierarchy = LEVEL_SEPARATOR in name and (any(map(str.isalnum, name)) or name.strip() == LEVEL_SEPARATOR)
    return split_levels(name) if is_hierarchy else make_flat_keyword(name)


def _split_line(line: str) -> list[str]:
    names = [name.strip() for name in _COMMA.split(line) if name.strip()]
    names = [name if _WINKING_EMOTICON.fullmatch(name) else name.rstrip(";") for name in names]
    if not any(_SEMICOLON.search(name) and not _WINKING_EMOTICON.fullmatch(name) for name in names):
        return names
    if len(names) == 1:
        return _SEMICOLON.split(names[0])
    raise SourceError(
        f"{line[:_MAX_QUOTED_CHARACTERS]!r} has both commas and semicolons, so its labels are ambiguous. "
        'Use one separator, or a JSON array such as ["Paris, France", "sea"]'
    )


def _parse_list(text: str) -> list[Keyword] | None:
    """Return None for plain labels, which may be in brackets: `[draft]`, or `(old), (new)`."""
    if not (match := _LIST.fullmatch(text)):
        return None
    content = match[1].strip()
    try:
        items = json.loads(text, parse_int=str, parse_float=str) if text.startswith("[") else None
    except ValueError, RecursionError:
        items = None
    if items is not None:
        return [_parse_json_item(item, text) for item in items]
    names, position = [], 0
    # Item by item, because Python would join the strings of NumPy's `['a' 'b']`.
    while item := _QUOTED_ITEM.match(content, position):
        try:
            names.append(ast.literal_eval(item[1]))
        except SyntaxError:
            break
        position = item.end()
    if position == len(content):
        return list(map(_parse_name, names))
    if re.search(r"""(?:^|,\s*)['"\u2018\u201c]""", content):
        raise _make_list_error(text)
    is_unquoted_list = not re.search(r"[\[\]{}]", content) and (text[0] == "{" or (text[0] == "[" and "," in content))
    return list(map(_parse_name, content.split(","))) if is_unquoted_list else None


def _parse_json_item(item: object, text: str) -> Keyword:
    if isinstance(item, str):
        return _parse_name(item)
    if isinstance(item, list) and all(isinstance(level, str) for level in item):
        return tuple(level for name in item for level in make_flat_keyword(name))
    raise _make_list_error(text)


def _make_list_error(text: str) -> SourceError:
    return SourceError(
        f'{text[:_MAX_QUOTED_CHARACTERS]} is not a JSON array of labels. Write ["sea", "sky"] or sea, sky'
    )
