"""Measuring the sheets of a zipped workbook as streams, before any cell is loaded.

calamine allocates the whole rectangle that a sheet's values span, so one stray cell can cost gigabytes. The dimension
that a sheet declares is no substitute: some writers omit it, and others count cells that only have a style.
"""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO
from xml.parsers import expat

from tagloom.errors import SourceError

_MAX_WORKBOOK_BYTES = 2**30
_MAX_CELL_COUNT = 20_000_000
_MAX_SPARSE_CELL_COUNT = 2_000_000
_MAX_CELLS_PER_VALUE = 200
"""A sheet that spans more than `_MAX_SPARSE_CELL_COUNT` cells must have a value in one of this many."""

_CELL_REFERENCE = re.compile(r"([A-Za-z]{1,7})(\d+)")
# Record types of [MS-XLSB]: BrtRowHdr, and the cells with a value, from BrtCellRk to BrtFmlaError.
_XLSB_ROW, _XLSB_CELLS = 0, range(2, 12)


@dataclass(slots=True)
class _Extent:
    """The rectangle from A1 that holds the values seen so far."""

    name: str
    row_count: int = 0
    column_count: int = 0
    value_count: int = 0

    def add_values(self, row: int, column: int, value_count: int = 1) -> None:
        """Count `value_count` values, of which the last is in `row` and `column`, numbered from 1."""
        self.row_count, self.column_count = max(self.row_count, row), max(self.column_count, column)
        self.value_count += value_count
        self.check_limit(_MAX_CELL_COUNT)

    def check_limit(self, limit: int) -> None:
        if self.row_count * self.column_count > limit:
            raise SourceError(
                f"the sheet {self.name} spans {self.row_count:,} rows and {self.column_count:,} columns; the limit "
                f"is {limit:,} cells. Delete its stray cells, or save it as CSV"
            )


def check_sheet_extents(archive: zipfile.ZipFile) -> None:
    """Raise `SourceError` if the xlsx, xlsb or ods `archive`, or any sheet in it, is too large to load."""
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_WORKBOOK_BYTES:
        raise SourceError(f"the workbook expands to more than {_MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV")
    for entry in archive.infolist():
        path = PurePosixPath(entry.filename.replace("\\", "/").lower())
        with archive.open(entry) as stream:
            if path.as_posix() == "content.xml":
                extents = _measure_ods_sheets(stream)
            elif path.suffix == ".xml" and (path.parent.name == "worksheets" or path.stem.startswith("sheet")):
                extents = [_measure_xlsx_sheet(stream, path.stem)]
            elif path.suffix == ".bin" and path.parent.name == "worksheets" and not path.stem.startswith("binaryindex"):
                extents = [_measure_xlsb_sheet(stream, path.stem)]
            else:
                continue
        for extent in extents:
            extent.check_limit(max(_MAX_SPARSE_CELL_COUNT, _MAX_CELLS_PER_VALUE * extent.value_count))


def _parse_start_tags(stream: IO[bytes], handle_tag: Callable[[str, dict[str, str]], None]) -> None:
    """Call `handle_tag` with the local name and the attributes of each element."""
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda name, attributes: handle_tag(name.rpartition(":")[2], attributes)
    parser.ParseFile(stream)


def _measure_xlsx_sheet(stream: IO[bytes], name: str) -> _Extent:
    extent, row, column = _Extent(name), 0, 0

    def handle_tag(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column
        if tag == "row":
            row, column = int(attributes.get("r", row + 1)), 0
        elif tag == "c" and (reference := _CELL_REFERENCE.fullmatch(attributes.get("r", ""))):
            row, column = int(reference[2]), 0
            for letter in reference[1].upper():
                column = 26 * column + ord(letter) - ord("A") + 1
        elif tag == "c":
            column += 1
        elif tag in {"v", "is"}:
            extent.add_values(row, column)

    _parse_start_tags(stream, handle_tag)
    return extent


def _measure_ods_sheets(stream: IO[bytes]) -> list[_Extent]:
    extents, row, column, row_repeats = [_Extent("")], 0, 0, 1

    def handle_tag(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, row_repeats
        if tag == "table":
            extents.append(_Extent(attributes.get("table:name", "")))
            row = 0
        elif tag == "table-row":
            row_repeats = int(attributes.get("table:number-rows-repeated", 1))
            row, column = row + row_repeats, 0
        elif tag in {"table-cell", "covered-table-cell"}:
            column_repeats = int(attributes.get("table:number-columns-repeated", 1))
            column += column_repeats
            if "office:value-type" in attributes:
                extents[-1].add_values(row, column, row_repeats * column_repeats)

    _parse_start_tags(stream, handle_tag)
    return extents


def _measure_xlsb_sheet(stream: IO[bytes], name: str) -> _Extent:
    extent, row = _Extent(name), 0
    for record_type, index in _iter_xlsb_records(stream):
        if record_type == _XLSB_ROW:
            row = index + 1
        elif record_type in _XLSB_CELLS:
            extent.add_values(row, index + 1)
    return extent


def _iter_xlsb_records(stream: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield each record's type and first 32-bit field, which is the index of a row or of a cell's column."""
    while (record_type := _read_variable_integer(stream)) is not None:
        yield record_type, int.from_bytes(stream.read(_read_variable_integer(stream) or 0)[:4], "little")


def _read_variable_integer(stream: IO[bytes]) -> int | None:
    """Read up to four groups of seven bits, lowest first. Return None at the end of `stream`."""
    value = 0
    for shift in range(0, 28, 7):
        if not (byte := stream.read(1)):
            return None
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return value
