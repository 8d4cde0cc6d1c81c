"""Tables: CSV and TSV as spreadsheets and scripts save them, and workbooks."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tagloom.connectors.examples import Example, SourceListing, Split
from tagloom.connectors.label_lists import has_separator, is_space_separated, parse_labels
from tagloom.connectors.tables.listing import find_image_directory, locate_file, normalize_separators
from tagloom.errors import SourceError
from tagloom.images import escape_path
from tagloom.labels import Label, LabelKind, fold_text

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""ZIP for xlsx, xlsb and ods, and the compound file of xls."""

# Header names, without case, spaces or punctuation. The first of the path's that a table has is used.
_PATH_NAMES = ["path", "sourcefile", "filepath", "imagepath", "imgpath", "relativepath", "fullpath", "filename"]
_PATH_NAMES += ["imagefile", "imagename", "file", "image", "img", "photo"]
_TAG_ALIASES = {"tag", "tagstring", "keyword", "keywords", "subject", "hierarchicalsubject", "xpkeywords"}
_LABEL_ALIASES = {"label", "labels"}
_SPLIT_ALIASES = {"splits", "subset", "set", "partition"}
_LABEL_COLUMNS: dict[str, LabelKind] = {"concepts": "concept", "concept": "concept", "tags": "tag"}
_REJECTION_COLUMNS: dict[str, LabelKind] = {"rejectedconcepts": "concept", "rejectedtags": "tag"}
_KNOWN_NAMES = {*_PATH_NAMES, "id", "split", *_LABEL_COLUMNS, *_REJECTION_COLUMNS, *_TAG_ALIASES, *_LABEL_ALIASES}

# Training validates by its own folds, so validation rows are training rows.
_SPLITS: dict[str, Split] = dict.fromkeys(("", "train", "training", "val", "valid", "validation", "dev"), "train")
_SPLITS |= {"trainval": "train", "test": "test", "testing": "test"}
# How R, pandas, spreadsheets and databases write a missing value.
_MISSING_VALUES = {
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "#NA",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
    "\\N",
    "character(0)",
}
_FORMULA_ERROR = re.compile(r"#(NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!)|Err:5\d\d")
# A spreadsheet would run a cell that starts with one of these, so exports put an apostrophe first.
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@\t\r'])")

_SEPARATORS = "\t,;|"
_MAX_TITLE_ROW_COUNT = 50
_MAX_HEADER_CHARACTERS = 100_000
_MAX_WORKBOOK_BYTES = 2**30
_MAX_CELL_COUNT = 20_000_000
_MIN_AMBIGUOUS_WORD_COUNT = 3


class _Row(NamedTuple):
    location: str
    """How a message names the row, numbered as a spreadsheet shows it."""
    cells: list[str]


def read_delimited_table(text: str, path: Path) -> SourceListing:
    """Read the CSV or TSV `text` of the file at `path`."""
    candidates = [
        (_score_header(cells), separator, index, cells)
        for index, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_ROW_COUNT))
        for separator in _SEPARATORS
        for cells in csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=separator, skipinitialspace=True)
    ]
    score, separator, index, cells = max(candidates, key=lambda candidate: candidate[0], default=(0, "", 0, []))
    if not score:
        raise SourceError("no row names a column path" if text.strip() else "the file is empty")
    listing = SourceListing(escape_path(path.resolve()))
    # The limit on a cell's size is global, and a cell with thousands of labels exceeds the default.
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        rows = list(_iter_delimited_rows(text, separator, index + 1))
    finally:
        csv.field_size_limit(previous_limit)
    _add_examples(listing, _Row(f"row {index + 1}", cells), rows)
    return _locate_images(listing, path)


def _iter_delimited_rows(text: str, separator: str, skipped_count: int) -> Iterator[_Row]:
    lines, number = islice(io.StringIO(text), skipped_count, None), skipped_count
    try:
        # Strict, because a quote that is never closed would otherwise absorb the rows after it.
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            yield _Row(f"row {number}", [cell.strip() for cell in cells])
    except csv.Error as error:
        raise SourceError(
            f"row {number + 1}: {error}. A cell that starts with a quote must end with one, and double those inside"
        ) from error


def read_workbook(path: Path) -> SourceListing:
    """Read the one visible sheet that has a path column or, if several are named after splits, all of those."""
    sheets = {}
    for name, rows in _iter_sheets(path):
        header_index = max(
            range(min(len(rows), _MAX_TITLE_ROW_COUNT)), key=lambda i: _score_header(rows[i].cells), default=0
        )
        if rows and _score_header(rows[header_index].cells):
            sheets[name] = rows[header_index:]
    if not sheets:
        raise SourceError("no row of a visible sheet names a column path")
    if len(sheets) > 1 and not all(map(_parse_split, sheets)):
        raise SourceError(
            f"the sheets {', '.join(sheets)} all list images. Hide all but one, or name them train and test"
        )
    listing = SourceListing(escape_path(path.resolve()))
    for name, (header, *rows) in sheets.items():
        if len(sheets) > 1:
            rows = [_Row(f"sheet {name}, {location}", cells) for location, cells in rows]
        _add_examples(listing, header, rows, default_split=name if len(sheets) > 1 else "")
    return _locate_images(listing, path)


def _iter_sheets(path: Path) -> Iterator[tuple[str, list[_Row]]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_WORKBOOK_BYTES:
                    raise SourceError(
                        f"the workbook expands to more than {_MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV"
                    )
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                    yield sheet.name, _read_sheet(workbook, sheet.name)
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise SourceError(
            f"it cannot be read as a workbook: {str(error).rstrip('.')}. Save it as xlsx, without a password"
        ) from error


def _read_sheet(workbook: CalamineWorkbook, name: str) -> list[_Row]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # In ods.
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), None
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > _MAX_CELL_COUNT:
        raise SourceError(
            f"the sheet {sheet.name} spans {last_row + 1:,} rows and {last_column + 1:,} columns; "
            f"the limit is {_MAX_CELL_COUNT:,} cells. Delete its stray cells, or save it as CSV"
        )
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    # A cell merged down several rows has its value in the first only.
    for (top, left), (bottom, _) in merged_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return [_Row(f"row {number}", cells) for number, cells in enumerate(rows, start=1)]


def _format_cell(value: object) -> str:
    """A number typed as 2006 is stored as 2006.0, and an error such as `#REF!` is an object with that `value`."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(getattr(value, "value", value)).strip()


def _normalize_header(cell: str) -> str:
    """ExifTool puts a group before a name, as in `XMP-dc:Subject`."""
    return re.sub(r"^(xmp[\w-]*|iptc|exif|ifd0|file|system|mwg):|[\s_.\-\ufeff]", "", fold_text(cell))


def _score_header(cells: Sequence[str]) -> int:
    """Return the number of known column names in a row, or 0 if none of them is the path's."""
    names = set(map(_normalize_header, cells)) & _KNOWN_NAMES
    return 0 if names.isdisjoint(_PATH_NAMES) else len(names) + ("path" in names)


def _parse_split(cell: str) -> Split | None:
    return _SPLITS.get(fold_text(unicodedata.normalize("NFKC", cell)))


def _add_examples(listing: SourceListing, header: _Row, rows: list[_Row], default_split: str = "") -> None:
    """Add one example for each row. Each `path` is still the text of its cell."""
    names = list(map(_normalize_header, header.cells))
    width = max(index for index, name in enumerate(names) if name) + 1
    path_name = next(name for name in _PATH_NAMES if name in names)
    for name in (path_name, "id", "split", *_LABEL_COLUMNS, *_REJECTION_COLUMNS):
        if names.count(name) > 1:
            raise SourceError(f"{header.location} has two columns named {name}. Merge or rename them")
    path_index = names.index(path_name)
    data_rows = []
    for location, cells in rows:
        if extra := next(filter(None, cells[width:]), None):
            raise SourceError(f"{location}: {extra!r} is past the last column. Put a cell with separators in quotes")
        cells = ["" if cell in _MISSING_VALUES else cell for cell in cells] + [""] * (width - len(cells))
        if not cells[path_index] and any(cells):
            listing.problems.append(f"{location}: skipped, because it has no path")
            listing.skipped.add("row without a path", Path(location))
        elif cells[path_index] and cells[path_index] != header.cells[path_index].strip():  # Or a repeated header.
            data_rows.append(_Row(location, cells))

    def get_column(index: int | None) -> list[str]:
        return ["" if index is None else row.cells[index] for row in data_rows]

    split_indexes = [index for index, name in enumerate(names) if name == "split"]
    split_indexes += [
        i for i, name in enumerate(names) if name in _SPLIT_ALIASES and all(map(_parse_split, get_column(i)))
    ]
    splits, ids = get_column(next(iter(split_indexes), None)), get_column(names.index("id") if "id" in names else None)
    rejection_kinds = {
        index: _REJECTION_COLUMNS[name] for index, name in enumerate(names) if name in _REJECTION_COLUMNS
    }
    label_kinds = _select_label_columns(names, listing.problems)
    space_separated = {index for index in label_kinds if is_space_separated(get_column(index))}
    for index in label_kinds.keys() - space_separated:
        _warn_of_unseparated_words(data_rows, index, listing.problems)

    def parse_cells(row: _Row, kinds: dict[int, LabelKind]) -> tuple[Label, ...]:
        labels: list[Label] = []
        for index, kind in kinds.items():
            if _FORMULA_ERROR.fullmatch(row.cells[index]):
                raise SourceError(f"a cell holds the formula error {row.cells[index]}")
            labels += parse_labels(row.cells[index], kind, split_on_spaces=index in space_separated)
        return tuple(dict.fromkeys(labels))

    for row, listed_id, split_name in zip(data_rows, ids, splits, strict=True):
        if (split := _parse_split(split_name or default_split)) is None:
            raise SourceError(f"{row.location}: the split {split_name!r} is unknown. Write train, val or test")
        name = _FORMULA_ESCAPE.sub("", row.cells[path_index])
        example = Example(
            _FORMULA_ESCAPE.sub("", listed_id) or normalize_separators(name), Path(name), (), split, row.location
        )
        try:
            example = replace(example, labels=parse_cells(row, label_kinds), rejected=parse_cells(row, rejection_kinds))
        except SourceError as error:
            listing.problems.append(f"{row.location}: its labels are left out: {error}")
            listing.unreadable.append(example.id)
        listing.examples.append(example)


def _select_label_columns(names: list[str], problems: list[str]) -> dict[int, LabelKind]:
    """Return the kind of each label column. Other names stand in only if there is no `tags` or `concepts`."""
    kinds = {names.index(name): kind for name, kind in _LABEL_COLUMNS.items() if name in names}
    # In ExifTool's output, Label is the colour label.
    alias_groups = [_TAG_ALIASES] if "sourcefile" in names else [_TAG_ALIASES, _LABEL_ALIASES]
    for aliases in alias_groups:
        kinds = kinds or {index: "tag" for index, name in enumerate(names) if name in aliases}
    for aliases, (index, name) in product(alias_groups, enumerate(names)):
        if name in aliases and index not in kinds:
            problems.append(f"the column {name} is ignored, because another column has the labels")
    if not kinds:
        problems.append("no column is named tags or concepts, so the images have no labels")
    return kinds


def _warn_of_unseparated_words(rows: list[_Row], index: int, problems: list[str]) -> None:
    if not any(has_separator(row.cells[index]) for row in rows):
        for location, cells in rows:
            if len(cells[index].split()) >= _MIN_AMBIGUOUS_WORD_COUNT:
                problems.append(f"{location}: {cells[index][:80]!r} is read as one label. Separate labels with commas")
                return


def _locate_images(listing: SourceListing, path: Path) -> SourceListing:
    """Resolve each listed name against the table's directory or, if that has none of them, a nearby one."""
    if not listing.examples:
        raise SourceError("the table lists no images")
    names = [str(example.path) for example in listing.examples]
    is_beside_table = any(locate_file(path.parent, name).is_file() for name in names)
    directory = path.parent if is_beside_table else find_image_directory(path, names)
    listing.examples = [
        replace(example, path=locate_file(directory, str(example.path))) for example in listing.examples
    ]
    return listing
