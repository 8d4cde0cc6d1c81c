"""A vocabulary as a table, with one row for each term."""

import csv
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tagloom.connectors.label_lists import parse_labels
from tagloom.connectors.tables.cells import MISSING_VALUES, format_text_cell, parse_text_cell
from tagloom.connectors.tables.rows import Table, normalize_header
from tagloom.connectors.vocabularies.entries import Entry, VocabularyFile, parse_kind, parse_threshold
from tagloom.errors import SourceError
from tagloom.labels import LEVEL_SEPARATOR, fold_text
from tagloom.library import TermFields, TermSet

# Each column's header names, without case, spaces or punctuation. The first that a table has is used.
_HEADER_NAMES = {
    "label": ["label", "labels", "preflabel", "term", "keyword", "name", "path"],
    "id": ["id", "identifier", "uri", "code", "notation"],
    "synonyms": ["synonyms", "synonym", "altlabel", "altlabels", "aliases"],
    "description": ["description", "definition", "scopenote"],
    "group": ["group"],
    "kind": ["kind"],
    "threshold": ["threshold"],
    "broader": ["broader", "parent", "parents", "parentid"],
}
_TAXONOMY_SEPARATOR = " > "
"""Product taxonomies separate levels with this."""


def score_header(cells: Sequence[str]) -> int:
    """Return the number of known columns in a row, or 0 if none is the label's. One cell must be `label` itself."""
    columns = _find_columns(cells)
    names = [normalize_header(cell) for cell in cells if cell.strip()]
    return len(columns) if "label" in columns and (len(names) > 1 or names == ["label"]) else 0


def read_table(table: Table) -> VocabularyFile:
    """Return the entries of a table whose header `score_header` accepts."""
    header, file = table.header, VocabularyFile()
    columns, names = _find_columns(header.cells), list(map(normalize_header, header.cells))
    for index, name in enumerate(names):
        if index not in columns.values() and names.index(name) in columns.values():
            raise SourceError(f"{header.location} has two columns named {name}. Merge or rename them")
        if index not in columns.values() and any(row.cells[index] for row in table.rows):
            file.warnings.append(f"The column {header.cells[index][:80]!r} is ignored.")
    rows = [
        (location, {name: cells[index] for name, index in columns.items()})
        for location, cells in table.rows
        if cells != header.cells
    ]
    # `NA` is a missing value, unless it is the one id of that spelling, as Namibia's is.
    id_counts = Counter(cells.get("id") for _, cells in rows)
    separator = LEVEL_SEPARATOR if any(LEVEL_SEPARATOR in cells["label"] for _, cells in rows) else _TAXONOMY_SEPARATOR
    for location, cells in rows:
        for name, cell in cells.items():
            if cell in MISSING_VALUES and name != "label" and (name != "id" or id_counts[cell] > 1):
                cells[name] = ""
        try:
            file.entries.append(_parse_row(location, cells, separator))
        except SourceError as error:
            raise SourceError(f"{location}: {error}") from error
    _check_path_cycles(file)
    return file


def format_table(terms: TermSet) -> str:
    """Return CSV that `read_table` reads back and that is safe to open in a spreadsheet."""
    has_other_parents = any(term.other_parents for term in terms)
    columns = [name for name in _HEADER_NAMES if name != "broader" or has_other_parents]
    output = io.StringIO()
    output.write("\N{BYTE ORDER MARK}" + ",".join(columns) + "\n")
    # Quoting stops a spreadsheet that splits at semicolons from finding a formula inside a cell.
    writer = csv.writer(output, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    for term in terms:
        texts = term.label.full_name, term.id, term.description, term.group
        label, id, description, group = (text and format_text_cell(text) for text in texts)
        parents = _format_list([LEVEL_SEPARATOR.join(path) for path in term.other_parents])
        row = [label, id, _format_list(term.synonyms), description, group, term.label.kind, term.threshold, parents]
        writer.writerow(row[: len(columns)])
    return output.getvalue()


def _find_columns(cells: Sequence[str]) -> dict[str, int]:
    names = list(map(normalize_header, cells))
    return {
        column: indexes[0]
        for column, aliases in _HEADER_NAMES.items()
        if (indexes := [names.index(alias) for alias in aliases if alias in names])
    }


def _parse_row(location: str, cells: Mapping[str, str], separator: str) -> Entry:
    if not (levels := tuple(level for level in parse_text_cell(cells["label"]).split(separator) if level.strip())):
        raise SourceError("the label is empty")
    fields = TermFields()
    for name in ("id", "description", "group"):
        if name in cells:
            fields[name] = parse_text_cell(cells[name]) or None
    if "synonyms" in cells:  # A synonym has no levels, so a bar is one more separator.
        fields["synonyms"] = [name for label in parse_labels(cells["synonyms"], "tag") for name in label.levels]
    if "threshold" in cells:
        fields["threshold"] = parse_threshold(cells["threshold"]) if cells["threshold"] else None
    if cells.get("kind"):
        fields["kind"] = parse_kind(cells["kind"])
    return Entry(location, levels, fields, [label.full_name for label in parse_labels(cells.get("broader", ""), "tag")])


def _check_path_cycles(file: VocabularyFile) -> None:
    """Refuse `a|b` beside `b|a`, and `a|b|a`: roots that lie below each other. `New York|New York` is no cycle."""
    paths = {entry: list(map(fold_text, entry.levels)) for entry in file.entries}
    roots = {path[0] for path in paths.values()}
    edges: dict[str, dict[str, Entry]] = {root: {} for root in sorted(roots)}
    for entry, path in paths.items():
        for parent, level in pairwise(path):
            if level in roots and level != parent:
                edges[level].setdefault(path[0], entry)
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        cycle = error.args[1]
        entries = (edges[below][above] for above, below in pairwise(cycle))
        raise SourceError(f"the hierarchy has a cycle: {' and '.join(map(file.describe, entries))}") from None


def _format_list(names: Sequence[str]) -> str | None:
    """Return the names with semicolons between them if that reads back unchanged, and else a JSON array."""
    text = "; ".join(names)
    is_plain = (
        all(name.replace(" ", "").replace("-", "").isalnum() for name in names) and format_text_cell(text) == text
    )
    return (text if is_plain else json.dumps(list(names), ensure_ascii=False)) or None
