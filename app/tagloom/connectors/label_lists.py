"""Text that users wrote: reading a file, and parsing the list of labels in a table cell or a caption file."""

import ast
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from tagloom.errors import SourceError
from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKind
from tagloom.metadata.fields import Keyword, KeywordSet, make_flat_keyword, split_levels
from tagloom.metadata.text import ENCODING_ADVICE

_MAX_QUOTED_CHARACTERS = 80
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


def read_text_file(path: Path, encoding: str | None) -> str:
    """Return the text of `path` in `encoding`, which defaults to UTF-8, or raise `SourceError`."""
    try:
        text = path.read_text(encoding=encoding or "utf-8")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SourceError(f"line {line_number} is not {encoding or 'UTF-8'} text. {ENCODING_ADVICE}") from error
    except OSError as error:
        raise SourceError(f"it cannot be read: {error.strerror}") from error
    # UTF-16 without a byte-order mark is often valid in another encoding, with control characters throughout.
    if 4 * len(re.findall(r"[\0-\x08]", text[:4096].rstrip("\0"))) > min(len(text), 4096):
        raise SourceError(f"it is not {encoding or 'UTF-8'} text. {ENCODING_ADVICE}")
    return text.removeprefix("\ufeff")


def has_separator(text: str) -> bool:
    """Return whether `text` is a list, or has a character that separates labels."""
    words = [word for word in text.split(" ") if not _WINKING_EMOTICON.fullmatch(word)]
    return bool(_LIST.fullmatch(text) or any(map(_ANY_SEPARATOR.search, words)))


def is_space_separated(texts: Sequence[str]) -> bool:
    """Return whether `texts` follow the booru convention: spaces between tags, underscores in them, nothing else."""
    return any(" " in text and _BOORU_TAG.search(text) for text in texts) and not any(map(has_separator, texts))


@lru_cache(maxsize=4096)
def parse_labels(text: str, kind: LabelKind, *, split_on_spaces: bool = False) -> tuple[Label, ...]:
    """Return the labels in `text`, or raise `SourceError` if it is ambiguous.

    The text is a JSON array or a printed list, or else labels split by commas, semicolons, tabs or line breaks.
    A bar separates the levels of a hierarchy. In JSON, an item can also be the array of a label's literal levels.
    """
    text = text.strip()
    keywords = _parse_list(text)
    if keywords is None:
        lines = text.split() if split_on_spaces else re.split(r"[\t\n]", text)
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
