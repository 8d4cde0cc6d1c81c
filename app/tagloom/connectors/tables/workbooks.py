"""The sheets of an xlsx, xlsb, xls or ods workbook as rows of text."""

import zipfile
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO
from xml.parsers.expat import ExpatError

from tagloom.connectors.tables.sheet_extents import check_sheet_extents
from tagloom.errors import SourceError

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""ZIP for xlsx, xlsb and ods, and the compound file of xls."""

type _NumberedRows = list[tuple[int, list[str]]]


def iter_sheets(stream: BinaryIO) -> Iterator[tuple[str, _NumberedRows]]:
    """Yield the name of each visible sheet, and its rows that are not empty, numbered from 1."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        # An xls sheet has at most 65,536 rows of 256 cells.
        if zipfile.is_zipfile(stream):
            with zipfile.ZipFile(stream) as archive:
                check_sheet_extents(archive)
        stream.seek(0)
        with CalamineWorkbook.from_filelike(stream) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                    yield sheet.name, _read_sheet(workbook, sheet.name)
    except (
        CalamineError,
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
        ExpatError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise SourceError(
            f"it cannot be read as a workbook: {str(error).rstrip('.')}. Save it as xlsx, without a password"
        ) from error


def _read_sheet(workbook: CalamineWorkbook, name: str) -> _NumberedRows:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # In ods.
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    values: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell merged down several rows has its value in the first only.
    for (top, left), (bottom, _) in merged_ranges:
        for row in values[top + 1 : bottom + 1]:
            row[left : left + 1] = values[top][left : left + 1]
    numbered = enumerate(values, start=1)
    return [(number, list(map(_format_cell, row))) for number, row in numbered if row.count("") < len(row)]


def _format_cell(value: object) -> str:
    """A number typed as 2006 is stored as 2006.0, and an error such as `#REF!` is an object with that `value`."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(getattr(value, "value", value)).strip()
