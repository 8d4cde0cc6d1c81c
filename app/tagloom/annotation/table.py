"""Annotations as CSV that is safe to open in a spreadsheet."""

import csv
import io

from tagloom.annotation.schemas import Annotation
from tagloom.errors import TagloomError

CSV_COLUMNS = ("kind", "label", "score", "accepted", "error", "origin")
"""The columns after the first, which names the image."""

_FORMULA_PREFIXES = ("'", "=", "+", "-", "@", "\t", "\r", "\n")


def format_csv_header(name_column: str) -> str:
    """The first line, whose first column is `name_column`. Excel needs the byte order mark to read UTF-8."""
    return "\N{BYTE ORDER MARK}" + ",".join([name_column, *CSV_COLUMNS]) + "\n"


def format_csv_rows(name: str, result: Annotation | TagloomError) -> str:
    """One line for each label of the image `name`, or one line for its error."""
    output = io.StringIO()
    # Every text cell is quoted, so that a spreadsheet that splits at semicolons cannot find a formula inside one.
    writer = csv.writer(output, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    name = escape_formula(name)
    if isinstance(result, TagloomError):
        writer.writerow([name, None, None, None, None, escape_formula(str(result)), None])
    else:
        writer.writerows(
            [name, kind, escape_formula(label.label), round(label.score, 4), label.accepted, None, label.origin]
            for kind, labels in (("concept", result.concepts), ("tag", result.tags))
            for label in labels
        )
    return output.getvalue()


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`, or if it starts with an apostrophe itself."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_PREFIXES) else text
