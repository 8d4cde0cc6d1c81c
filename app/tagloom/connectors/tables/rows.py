"""Any table as a header and rows of text: CSV and TSV as people save them, workbooks, JSON lines and Parquet."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tagloom.connectors.label_lists import decode_text, read_file_bytes
from tagloom.connectors.tables.records import PARQUET_SIGNATURE, is_json_records, parse_json_records, read_parquet
from tagloom.connectors.tables.workbooks import WORKBOOK_SIGNATURES, iter_sheets
from tagloom.errors import SourceError
from tagloom.labels import fold_text

type HeaderScorer = Callable[[Sequence[str]], int]
"""Given the cells of a row, returns how much it looks like the header. 0 means that it is not."""

_SEPARATORS = "\t,;|"
_MAX_TITLE_ROW_COUNT = 50
_MAX_HEADER_CHARACTERS = 100_000


class Row(NamedTuple):
    location: str
    """How a message names the row, numbered as a spreadsheet or an editor shows it."""
    cells: list[str]


class Table(NamedTuple):
    name: str
    """The name of the sheet, or empty."""
    header: Row
    rows: list[Row]
    """The rows below the header that are not empty. Their cells are stripped, and as many as the header's."""


def normalize_header(cell: str) -> str:
    """Return a column name without case, spaces, punctuation or ExifTool's group, as in `XMP-dc:Subject`."""
    return re.sub(r"^(xmp[\w-]*|iptc|exif|ifd0|file|system|mwg):|[\s_.\-\ufeff]", "", fold_text(cell))


def read_tables(source: Path | bytes, score_header: HeaderScorer, encoding: str | None = None) -> list[Table]:
    """Return the table in a file, or one for each visible sheet, without those that have no header.

    Raises:
        SourceError: The file is unreadable, malformed or past a limit.
    """
    data = read_file_bytes(source) if isinstance(source, Path) else source
    if is_binary_table(data):
        return _read_binary_tables(io.BytesIO(data), data[:4], score_header)
    return parse_text_table(decode_text(data, encoding), score_header)


def is_binary_table(data: bytes) -> bool:
    return data.startswith((PARQUET_SIGNATURE, *WORKBOOK_SIGNATURES))


def parse_text_table(text: str, score_header: HeaderScorer) -> list[Table]:
    """Like `read_tables`, for the decoded text of a CSV, TSV or JSON file."""
    if not text.strip():
        raise SourceError("the file is empty")
    if is_json_records(text):
        return _make_record_table(*parse_json_records(text), score_header)
    return _parse_delimited_table(text, score_header)


def _read_binary_tables(stream: BinaryIO, signature: bytes, score_header: HeaderScorer) -> list[Table]:
    if signature == PARQUET_SIGNATURE:
        return _make_record_table(*read_parquet(stream), score_header)
    tables = []
    for name, numbered_cells in iter_sheets(stream):
        rows = [Row(f"row {number}", cells) for number, cells in numbered_cells]
        ranks = [_rank_header(row.cells, score_header) for row in rows[:_MAX_TITLE_ROW_COUNT]]
        if ranks and max(ranks)[0]:
            header, *body = rows[ranks.index(max(ranks)) :]
            tables.append(_make_table(name, header, body))
    return tables


def _make_record_table(
    names: list[str], rows: Iterable[tuple[str, list[str]]], score_header: HeaderScorer
) -> list[Table]:
    return [_make_table("", Row("the file", names), map(Row._make, rows))] if score_header(names) else []


def _rank_header(cells: Sequence[str], score_header: HeaderScorer) -> tuple[int, bool]:
    """Between equal scores, a row of several cells is the header and a single cell is a title."""
    return score_header(cells), sum(map(bool, cells)) > 1


def _parse_delimited_table(text: str, score_header: HeaderScorer) -> list[Table]:
    candidates = [
        (_rank_header(cells, score_header), separator, index, cells)
        for index, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_ROW_COUNT))
        for separator in _SEPARATORS
        for cells in csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True)
    ]
    (score, _), separator, index, cells = max(candidates, key=lambda candidate: candidate[0])
    if not score:
        return []
    header = Row(f"row {index + 1}", [cell.strip() for cell in cells])
    # The limit on a cell's size is global, and a cell with thousands of labels exceeds the default.
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        return [_make_table("", header, _iter_delimited_rows(text, separator, index + 1))]
    finally:
        csv.field_size_limit(previous_limit)


def _iter_delimited_rows(text: str, separator: str, skipped_count: int) -> Iterator[Row]:
    lines, number = islice(io.StringIO(text), skipped_count, None), skipped_count
    try:
        # Strict, because a quote that is never closed would otherwise absorb the rows after it.
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            yield Row(f"row {number}", [cell.strip() for cell in cells])
    except csv.Error as error:
        raise SourceError(
            f"row {number + 1}: {error}. A cell that starts with a quote must end with one, and double those inside"
        ) from error


def _make_table(name: str, header: Row, rows: Iterable[Row]) -> Table:
    width = max(index for index, cell in enumerate(header.cells) if cell) + 1
    table = Table(name, Row(header.location, header.cells[:width]), [])
    for location, cells in rows:
        if extra := next(filter(None, cells[width:]), None):
            raise SourceError(f"{location}: {extra!r} is past the last column. Put a cell with separators in quotes")
        if any(cells):
            table.rows.append(Row(location, cells[:width] + [""] * (width - len(cells))))
    return table
