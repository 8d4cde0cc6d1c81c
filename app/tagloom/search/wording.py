"""The wording of a text query: what it excludes, and which labels it names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tagloom.labels import fold_text

type Spellings = tuple[str, ...]
"""The label names that one phrase of a query can mean."""

_MAX_LABEL_TOKENS = 12
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. No space ends a name in these scripts, so a character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af"
_SEPARATORS = r"""\s!"'(),./:;?\[\]_|\-¡¿«»\u2010-\u2027\u3000-\u3002\u3008-\u3011"""
_TOKEN = re.compile(f"[{_UNSPACED}]|[^{_SEPARATORS}{_UNSPACED}]+")
# The optional marks of Latin, Greek, Cyrillic, Hebrew and Arabic. In other scripts, a mark makes another word.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_MINUS_TERM = re.compile(r"""(?<![^\s,])-(?:["“]([^"”]+)["”]|([^\W\d_][^\s,]*))""")
_WITHOUT_CLAUSE = re.compile(r"\b(?:without|with\s+no)\s+([^,]+)", re.IGNORECASE)
_CONJUNCTION = re.compile(r"\s+(?:or|and|nor)\s+", re.IGNORECASE)
_ARTICLE = re.compile(r"^(?:a|an|the|any|without)\s+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TextQuery:
    """Images that match `description`, which may be empty, and none of `exclusions`."""

    description: str
    exclusions: tuple[str, ...] = ()


def parse_text_query(text: str) -> TextQuery:
    """Separate `-word`, `-"two words"` and `without words` from `text`. An encoder would match what they exclude."""
    exclusions = [quoted or word for quoted, word in _MINUS_TERM.findall(text)]
    text = _MINUS_TERM.sub(" ", text)
    for clause in _WITHOUT_CLAUSE.findall(text):
        exclusions += [_ARTICLE.sub("", phrase) for phrase in _CONJUNCTION.split(clause)]
    description = " ".join(_WITHOUT_CLAUSE.sub(" ", text).split()).strip(", ")
    return TextQuery(description, tuple(filter(None, map(str.strip, exclusions))))


class LabelMatcher:
    """Finds `names` in a text, whatever its case, accents and punctuation. Immutable."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(map(fold_text, names))
        self._names_by_tokens: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in sorted(self._names):
            self._names_by_tokens[_remove_accents(_split_tokens(name))].append(name)

    def has_name(self, text: str) -> bool:
        """Return whether `text` is one of the names, with its punctuation and accents."""
        return fold_text(text) in self._names

    def match_phrase(self, text: str) -> Spellings:
        """Return the names that the whole of `text` can mean."""
        return (fold_text(text),) if self.has_name(text) else self._match_tokens(_split_tokens(text))

    def find_names(self, text: str) -> tuple[list[Spellings], float]:
        """Return the names in `text`, by greedy longest match, and the fraction of its tokens that they cover."""
        if spellings := self.match_phrase(text):
            return [spellings], 1.0
        tokens, matches = _split_tokens(text), []
        start = covered_count = 0
        while start < len(tokens):
            stops = range(min(start + _MAX_LABEL_TOKENS, len(tokens)), start, -1)
            stop = next((stop for stop in stops if self._match_tokens(tokens[start:stop])), start)
            if stop > start:
                matches.append(self._match_tokens(tokens[start:stop]))
            covered_count += stop - start
            start = max(stop, start + 1)
        return list(dict.fromkeys(matches)), covered_count / max(len(tokens), 1)

    def _match_tokens(self, tokens: list[str]) -> Spellings:
        """A name with the same accents takes precedence: `rose` does not mean `rosé` if both are labels."""
        names = self._names_by_tokens.get(_remove_accents(tokens), ()) if tokens else ()
        return tuple([name for name in names if _split_tokens(name) == tokens] or names)


def _split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(fold_text(unicodedata.normalize("NFKC", text)))


def _remove_accents(tokens: list[str]) -> tuple[str, ...]:
    return tuple(_ACCENTS.sub("", unicodedata.normalize("NFD", token)).translate(_PLAIN_LETTERS) for token in tokens)
