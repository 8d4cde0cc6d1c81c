"""The text of one cell: missing values, and the spelling of a name that a spreadsheet would change."""

import json
import re
from contextlib import suppress

# How R, pandas, spreadsheets and databases write a missing value.
MISSING_VALUES = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "character(0)"}
)

# A spreadsheet would evaluate a cell that starts with one of these, so exports put an apostrophe first.
_FORMULA_START = re.compile(r" *[=+\-@\t\r\n']")


def format_text_cell(text: str) -> str:
    """Return a cell that no spreadsheet evaluates, and from which `parse_text_cell` returns `text` exactly."""
    if text != text.strip() or text in MISSING_VALUES or text.startswith('"') or not text.isprintable():
        return json.dumps(text, ensure_ascii=False)
    return f"'{text}" if _FORMULA_START.match(text) else text


def parse_text_cell(cell: str) -> str:
    """Return the id or path in `cell`, which may be a JSON string or have an apostrophe before a formula character."""
    if cell.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(cell))
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell, 1) else cell
