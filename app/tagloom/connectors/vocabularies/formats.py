"""Reads a vocabulary file in whichever format it has, and writes one in a chosen format."""

import re
from typing import Literal

from tagloom.connectors.label_lists import decode_text
from tagloom.connectors.tables.rows import Table, is_binary_table, parse_text_table, read_tables
from tagloom.connectors.vocabularies.entries import VocabularyFile, resolve_entries
from tagloom.connectors.vocabularies.lightroom import format_keyword_list, read_keyword_list
from tagloom.connectors.vocabularies.table import format_table, read_table, score_header
from tagloom.errors import SourceError, TooLargeError
from tagloom.library import TermSet
from tagloom.limits import MAX_TERMS, MAX_VOCABULARY_BYTES
from tagloom.metadata.text import validate_encoding

type VocabularyFormat = Literal["csv", "turtle", "rdf-xml", "lightroom"]

_XML_START = re.compile(r"\s*<(?:\?xml|!--|!DOCTYPE|[\w:.-]+(?:\s+[\w:.-]+\s*=|>\s*<))", re.IGNORECASE)
_TURTLE_LINE = re.compile(
    r"^[ \t]*(?:@(?:prefix|base)\s|(?i:prefix[ \t]+[\w.-]*:|base)[ \t]*<|<[^\s>]*>\s+(?:a\s+)?<\w+:)", re.MULTILINE
)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_INDENTED_LINE = re.compile(r"^(?:\t++| {2,}+)[^\t\n]+$", re.MULTILINE)


def parse_vocabulary(data: bytes, *, encoding: str | None = None, language: str | None = None) -> VocabularyFile:
    """Return the terms of a SKOS file, a Lightroom keyword list or a table, each with its full path.

    Args:
        data: The file's content.
        encoding: That of a text file that does not declare one. The default is UTF-8.
        language: For SKOS, the language that gives the names.

    Raises:
        SourceError: The file is malformed, or its hierarchy is. The message names the line.
        TooLargeError: The file exceeds a limit.
    """
    if len(data) > MAX_VOCABULARY_BYTES:
        raise TooLargeError(f"The vocabulary file exceeds the limit of {MAX_VOCABULARY_BYTES:,} bytes.")
    file = _read_entries(data, validate_encoding(encoding), language)
    if (term_count := sum(entry.is_term for entry in file.entries)) > MAX_TERMS:
        raise TooLargeError(f"The vocabulary has {term_count:,} terms; the limit is {MAX_TERMS:,}.")
    if not term_count:
        raise SourceError("it has no term")
    resolve_entries(file)
    file.entries = [entry for entry in file.entries if entry.is_term]
    return file


def format_vocabulary(terms: TermSet, file_format: VocabularyFormat) -> str:
    """Return `terms` as the text of a file that `parse_vocabulary` reads."""
    if file_format in {"csv", "lightroom"}:
        return format_table(terms) if file_format == "csv" else format_keyword_list(terms)
    from tagloom.connectors.vocabularies.skos import format_skos  # rdflib is slow to import.

    return format_skos(terms, "turtle" if file_format == "turtle" else "xml")


def _read_entries(data: bytes, encoding: str | None, language: str | None) -> VocabularyFile:
    from tagloom.connectors.vocabularies.skos import read_skos

    if is_binary_table(data):
        return _read_one_table(read_tables(data, score_header))
    if data.startswith(b"<?xml") and encoding is None:  # It declares its own encoding.
        return read_skos(data, "xml", language)
    text = decode_text(data, encoding)
    if _XML_START.match(text):
        return read_skos(text.lstrip(), "xml", language)
    if _TURTLE_LINE.search(text):
        return read_skos(text, "turtle", language)
    if _JSON_START.match(text):
        if '"@context"' in text or '"@id"' in text:
            raise SourceError("it is JSON-LD. Save it as Turtle or RDF/XML")
        return _read_one_table(parse_text_table(text, score_header))
    # An indented list can have a keyword called `Label`, which is then no header.
    min_column_count = 2 if _INDENTED_LINE.search(text) else 1
    tables = parse_text_table(text, lambda cells: score_header(cells) * (sum(map(bool, cells)) >= min_column_count))
    return _read_one_table(tables) if tables else read_keyword_list(text)


def _read_one_table(tables: list[Table]) -> VocabularyFile:
    if not tables:
        raise SourceError("no row names a column label")
    if len(tables) > 1:
        raise SourceError(f"the sheets {', '.join(table.name for table in tables)} all list labels. Hide all but one")
    return read_table(tables[0])
