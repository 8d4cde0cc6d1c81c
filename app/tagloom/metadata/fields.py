"""Keywords as photo tools store them, and their equivalence."""

import re
from collections.abc import Iterable, Iterator

from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKind, fold_text, normalize_text

type Keyword = tuple[str, ...]
"""The levels from the root to the leaf. A flat keyword has one."""

# Control characters, which neither XML nor every database can hold, and a stray byte-order mark.
_INVALID_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff\ufeff\ufffe\uffff]")


def split_levels(text: str, separator: str = LEVEL_SEPARATOR) -> Keyword:
    """Return the hierarchy that `text` spells with `separator`. Blank levels are dropped."""
    return tuple(level for part in text.split(separator) for level in make_flat_keyword(part))


def make_flat_keyword(text: str) -> Keyword:
    """Return a keyword in which no character is a separator. It is empty if `text` is blank."""
    if text.isascii() and text.isprintable():  # The usual case needs no Unicode normalization.
        return (name,) if (name := " ".join(text.split())) else ()
    return (name,) if (name := normalize_text(_INVALID_CHARACTERS.sub("", text))) else ()


def fold_keyword(keyword: Keyword) -> Keyword:
    """Return the form in which all spellings of `keyword` compare equal."""
    return tuple([" ".join(level.lower().split()) if level.isascii() else fold_text(level) for level in keyword])


class KeywordSet:
    """An immutable ordered set that keeps each keyword's first spelling.

    Tools store a hierarchy's leaf a second time as a flat keyword, flatten hierarchies, and move flat keywords
    under a branch. So a flat keyword equals any path that ends in it, while two paths must match at every level.
    """

    __slots__ = ("_path_leaves", "_spellings")

    def __init__(self, *groups: Iterable[Keyword]) -> None:
        spellings: dict[Keyword, Keyword] = {}
        for group in groups:
            # A set's keywords are already folded, which is most of the cost.
            if isinstance(group, KeywordSet):
                entries: Iterable[tuple[Keyword, Keyword]] = group._spellings.items()
            else:
                entries = ((fold_keyword(keyword), keyword) for keyword in group if keyword)
            for key, keyword in entries:
                spellings.setdefault(key, keyword)
        self._assign(spellings)

    def _assign(self, spellings: dict[Keyword, Keyword]) -> None:
        self._path_leaves = leaves = {key[-1] for key in spellings if len(key) > 1}
        if leaves:
            spellings = {key: keyword for key, keyword in spellings.items() if len(key) > 1 or key[0] not in leaves}
        self._spellings = spellings

    def _contains_key(self, key: Keyword) -> bool:
        return key in self._spellings or key[-1:] in self._spellings or (len(key) == 1 and key[0] in self._path_leaves)

    def _select(self, other: KeywordSet, *, is_member: bool) -> KeywordSet:
        result = KeywordSet()
        result._assign({key: value for key, value in self._spellings.items() if other._contains_key(key) == is_member})
        return result

    def __iter__(self) -> Iterator[Keyword]:
        return iter(self._spellings.values())

    def __str__(self) -> str:
        return ", ".join(map(LEVEL_SEPARATOR.join, self))

    def __len__(self) -> int:
        return len(self._spellings)

    def __contains__(self, keyword: Keyword) -> bool:
        return self._contains_key(fold_keyword(keyword))

    def __or__(self, other: KeywordSet) -> KeywordSet:
        return KeywordSet(self, other) if self._spellings and other._spellings else self or other

    def __and__(self, other: KeywordSet) -> KeywordSet:
        return self and other and self._select(other, is_member=True)

    def __sub__(self, other: KeywordSet) -> KeywordSet:
        return self._select(other, is_member=False) if self._spellings and other._spellings else self

    def to_labels(self, kind: LabelKind = "tag") -> tuple[Label, ...]:
        """Return each keyword as a label of `kind`."""
        return tuple(Label.from_levels(kind, keyword) for keyword in self)
