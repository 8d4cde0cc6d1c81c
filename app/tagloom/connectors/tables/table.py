"""A table of images: its rows become examples."""

from collections.abc import Sequence
from pathlib import Path

from tagloom.connectors.examples import Example, SourceListing
from tagloom.connectors.splits import Split, parse_split
from tagloom.connectors.tables.cells import MISSING_VALUES, parse_text_cell
from tagloom.connectors.tables.columns import CellParser, ColumnRoles, assign_roles, has_path_column
from tagloom.connectors.tables.listing import locate_listed_images, merge_examples, normalize_separators
from tagloom.connectors.tables.rows import Row, Table
from tagloom.errors import SourceError
from tagloom.images import escape_path
from tagloom.labels import Label

_NO_HEADER_MESSAGE = "no row names a column path"


def read_image_tables(tables: Sequence[Table], path: Path) -> SourceListing:
    """Return the examples in the `tables` of the file at `path`: one table, or sheets that are named after splits."""
    # `id` names the images only where nothing else does.
    tables = [table for table in tables if has_path_column(table)] or tables
    if not tables:
        raise SourceError(_NO_HEADER_MESSAGE)
    if len(tables) > 1 and not all(parse_split(table.name) for table in tables):
        names = ", ".join(table.name for table in tables)
        raise SourceError(f"the sheets {names} all list images. Hide all but one, or name them train and test")
    listing = SourceListing(escape_path(path.resolve()))
    for table in tables:
        if len(tables) > 1:
            rows = [Row(f"sheet {table.name}, {location}", cells) for location, cells in table.rows]
            _add_examples(listing, table._replace(rows=rows), parse_split(table.name) or "train")
        else:
            _add_examples(listing, table, "train")
    if not listing.examples:
        raise SourceError("the table lists no images")
    locate_listed_images(listing, path)
    if not has_path_column(tables[0]) and not any(example.path.is_file() for example in listing.examples):
        raise SourceError(f"{_NO_HEADER_MESSAGE}, and the column id names no file")
    return listing


def _add_examples(listing: SourceListing, table: Table, default_split: Split) -> None:
    """Add one example for each row or, in a table of boxes, each image. Each `path` is still the text of its cell."""
    rows = [
        Row(location, ["" if cell in MISSING_VALUES else cell for cell in cells])
        for location, cells in table.rows
        if cells != table.header.cells  # Files that were concatenated repeat the header.
    ]
    roles = assign_roles(table._replace(rows=rows), listing.problems)
    examples: dict[object, Example] = {}
    for row in rows:
        if row.cells[roles.path]:
            example = _read_example(row, roles, default_split, listing)
            key = (example.path, example.split) if roles.repeats_images else row.location
            examples[key] = merge_examples(examples[key], example) if key in examples else example
        elif any(row.cells):
            listing.problems.append(f"{row.location}: skipped, because it has no path")
            listing.skipped.add("row without a path", Path(row.location))
    listing.examples += examples.values()


def _read_example(row: Row, roles: ColumnRoles, default_split: Split, listing: SourceListing) -> Example:
    """Return the example of `row`. If its labels are ambiguous it has none, and `listing` records the cause."""
    split_name = _get_cell(row, roles.split)
    if (split := parse_split(split_name) if split_name else default_split) is None:
        raise SourceError(f"{row.location}: the split {split_name!r} is unknown. Write train, val or test")
    name = parse_text_cell(row.cells[roles.path])
    id = parse_text_cell(_get_cell(row, roles.id)) or normalize_separators(name)
    try:
        labels, rejected = _parse_cells(row, roles.labels), _parse_cells(row, roles.rejections)
    except SourceError as error:
        listing.problems.append(f"{row.location}: its labels are left out: {error}")
        listing.unreadable.append(id)
        labels = rejected = ()
    if _get_cell(row, roles.confidence) in {"0", "0.0"}:
        labels, rejected = (), labels + rejected
    return Example(id, Path(name), labels, split, row.location, rejected=rejected)


def _get_cell(row: Row, index: int | None) -> str:
    return "" if index is None else row.cells[index]


def _parse_cells(row: Row, parsers: dict[int, CellParser]) -> tuple[Label, ...]:
    return tuple(
        dict.fromkeys(label for index, parse_cell in parsers.items() for label in parse_cell(row.cells[index]))
    )
