"""Lightroom's keyword list: one keyword a line, indented under its parent, with `{synonyms}` and `[categories]`."""

import re
from collections import defaultdict

from tagloom.connectors.vocabularies.entries import Entry, VocabularyFile
from tagloom.errors import SourceError
from tagloom.labels import LEVEL_SEPARATOR
from tagloom.library import TermFields, TermSet
from tagloom.library.terms import Levels
from tagloom.limits import MAX_TERM_DEPTH

_TAB_WIDTH = 4
_COLUMN_SEPARATOR = re.compile(r"[,;\t]")


def read_keyword_list(text: str) -> VocabularyFile:
    """Return the entries of a keyword list. A plain list of names, or of paths with bars, is one too."""
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if 2 * sum(bool(_COLUMN_SEPARATOR.search(line.strip())) for _, line in lines) > len(lines):
        raise SourceError("it looks like a table, but no row names a column label")
    file = VocabularyFile()
    ancestors: list[tuple[int, Entry]] = []
    for number, line in lines:
        name = line.strip()
        indentation = len(line[: len(line) - len(line.lstrip())].expandtabs(_TAB_WIDTH))
        if name.startswith("{"):
            if not ancestors or not name.endswith("}"):
                raise SourceError(f"line {number}: a synonym must be in braces, below its keyword")
            owner = next((entry for width, entry in reversed(ancestors) if width < indentation), ancestors[-1][1])
            owner.fields["synonyms"] = [*owner.fields["synonyms"], name[1:-1]]
            continue
        while ancestors and ancestors[-1][0] >= indentation:
            ancestors.pop()
        if len(ancestors) >= MAX_TERM_DEPTH:
            raise SourceError(f"line {number}: {name[:80]!r} exceeds the limit of {MAX_TERM_DEPTH} levels")
        is_category = name.startswith("[") and name.endswith("]")
        parent_levels = ancestors[-1][1].levels if ancestors else ()
        levels = (*parent_levels, *(name[1:-1] if is_category else name).split(LEVEL_SEPARATOR))
        entry = Entry(f"line {number}", levels, TermFields(synonyms=[]), is_term=not is_category)
        file.entries.append(entry)
        ancestors.append((indentation, entry))
    return file


def format_keyword_list(terms: TermSet) -> str:
    """Return the list with names and synonyms, which is all that it can hold. A branch becomes a category."""
    children: dict[Levels, dict[Levels, None]] = defaultdict(dict)
    for term in terms:
        for depth in range(len(levels := term.label.levels)):
            children[levels[:depth]][levels[: depth + 1]] = None

    def format_branch(levels: Levels) -> str:
        term, indentation = terms.get_term("tag", levels), "\t" * (len(levels) - 1)
        lines = [levels[-1], *(f"\t{{{name}}}" for name in term.synonyms)] if term else [f"[{levels[-1]}]"]
        return "".join([*(f"{indentation}{line}\n" for line in lines), *map(format_branch, children[levels])])

    return "".join(map(format_branch, children[()]))
