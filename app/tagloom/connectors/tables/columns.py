"""What each column of a table of images means, judged by its name and its cells."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from tagloom.connectors.label_lists import infer_separator, is_indicator_vector, parse_labels
from tagloom.connectors.splits import parse_split
from tagloom.connectors.tables.rows import Table, normalize_header
from tagloom.errors import SourceError
from tagloom.labels import Label, LabelKind

type CellParser = Callable[[str], tuple[Label, ...]]

# Header names, as `normalize_header` returns them. The first of the path's that a table has is used.
_PATH_NAMES = ["path", "sourcefile", "filepath", "imagepath", "imgpath", "relativepath", "fullpath", "filename"]
_PATH_NAMES += ["imagefile", "imagename", "imagefilename", "imgname", "fname", "file", "image", "img", "photo"]
_PATH_NAMES += ["imageid", "imgid", "imageindex"]
_LABEL_COLUMNS: dict[str, LabelKind] = {"concepts": "concept", "concept": "concept", "tags": "tag"}
_REJECTION_COLUMNS: dict[str, LabelKind] = {"rejectedconcepts": "concept", "rejectedtags": "tag"}
_TAG_ALIASES = {"tag", "tagstring", "keyword", "keywords", "subject", "hierarchicalsubject", "xpkeywords"}
_LABEL_ALIASES = {"label", "labels", "findinglabels"}
_CLASS_ALIASES = {"class", "classes", "classname", "classnames", "classid", "labelname", "choice", "choices"}
_CLASS_ALIASES |= {"category", "categories", "categoryname", "categoryid", "objects", "annotations"}
_SPLIT_ALIASES = {"splits", "subset", "set", "partition"}
_BOX_NAMES = {"xmin", "x1", "xcenter", "bbox", "bboxx", "confidence"}
_LABEL_STUDIO_NAMES = {"annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
_FLAG_NAMES = {"", "index", "unnamed:0", "isvalid", "istrain", "istest", "train", "test", "fold", "kfold"}
_FLAG_NAMES |= {"difficult", "truncated", "occluded", "iscrowd"}
_OTHER_NAMES = {"id", "split", *_LABEL_COLUMNS, *_REJECTION_COLUMNS, *_TAG_ALIASES, *_LABEL_ALIASES, *_CLASS_ALIASES}

_INDICATOR_WORDS = dict.fromkeys(("true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero", "\N{CHECK MARK}"), 1)
_INDICATOR_WORDS |= dict.fromkeys(("", "false", "f", "no", "n", "falsch", "faux", "falso", "-"), 0)
_FORMULA_ERROR = re.compile(r"#(NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!)|Err:5\d\d")
_JSON_OBJECTS = re.compile(r'(?:\[\s*)?\{\s*"[^"]*"\s*:')
_ANNOTATION_KEY = re.compile(r"\w*labels|label|choices|taxonomy|categor(?:y|ies)|class(?:es)?|name")


@dataclass(frozen=True, slots=True)
class ColumnRoles:
    """The indexes of a table's columns, by what they hold."""

    path: int
    id: int | None
    split: int | None
    confidence: int | None
    """As in Open Images, where 0 marks the row's label as wrong."""
    labels: dict[int, CellParser]
    rejections: dict[int, CellParser]
    repeats_images: bool
    """Whether the layout has one row for each box or annotation."""


def score_header(cells: Sequence[str]) -> int:
    """Return a score that rises with the known column names in a row, or 0 if none of them can name an image."""
    names = set(map(normalize_header, cells))
    if path_names := names.intersection(_PATH_NAMES):
        return 1 + len(path_names) + len(names & _OTHER_NAMES) + ("path" in names)
    return int("id" in names)


def has_path_column(table: Table) -> bool:
    """Return whether a column other than `id` names the images."""
    return score_header(table.header.cells) > 1


def assign_roles(table: Table, problems: list[str]) -> ColumnRoles:
    """Return the roles of the columns of `table`, whose header `score_header` accepts. Doubts go to `problems`."""
    names = list(map(normalize_header, table.header.cells))
    path_name = next(name for name in [*_PATH_NAMES, "id"] if name in names)
    for name in (path_name, "id", "split", *_LABEL_COLUMNS, *_REJECTION_COLUMNS):
        if names.count(name) > 1:
            raise SourceError(f"{table.header.location} has two columns named {name}. Merge or rename them")
    indexes = {name: index for index, name in enumerate(names)}
    split_aliases = (index for index, name in enumerate(names) if name in _SPLIT_ALIASES)
    split = indexes.get("split", next((i for i in split_aliases if _holds_splits(_get_cells(table, i))), None))
    rejections = {indexes[name]: _make_parser(_REJECTION_COLUMNS[name]) for name in names if name in _REJECTION_COLUMNS}
    reserved = {indexes[path_name], indexes.get("id"), split, *rejections}
    candidates = {index: name for index, name in enumerate(names) if index not in reserved}

    is_annotation_export = not _BOX_NAMES.isdisjoint(names) or "annotator" in names
    kinds = _select_label_columns(table, candidates, problems, is_annotation_export=is_annotation_export)
    has_classes = any(names[index] in _CLASS_ALIASES for index in kinds)
    if kinds:
        labels = {index: _make_list_parser(table, index, kind, problems) for index, kind in kinds.items()}
    else:
        labels = _make_indicator_parsers(table, candidates, problems)
    if not labels:
        problems.append("no column is named tags or concepts, or holds only 0 and 1, so the images have no labels")
    confidence = indexes.get("confidence") if "labelname" in names else None
    repeats_images = is_annotation_export or has_classes
    return ColumnRoles(indexes[path_name], indexes.get("id"), split, confidence, labels, rejections, repeats_images)


def _get_cells(table: Table, index: int) -> list[str]:
    return [row.cells[index] for row in table.rows]


def _holds_splits(cells: Sequence[str]) -> bool:
    return all(parse_split(cell) for cell in set(cells) if cell)


def _holds_indicators(cells: Sequence[str]) -> bool:
    return any(cells) and None not in map(_parse_indicator_value, set(cells))


@lru_cache(maxsize=256)
def _parse_indicator_value(cell: str) -> int | None:
    """Return 1, 0 or -1 for any spelling of that number or of a boolean, or else None."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return _INDICATOR_WORDS.get(cell.lower())
    return int(number) if number in {-1, 0, 1} else None


def _select_label_columns(
    table: Table, names: dict[int, str], problems: list[str], *, is_annotation_export: bool
) -> dict[int, LabelKind]:
    """Return the kind of each column that lists labels. The first group of names that the table has is used."""
    groups: list[dict[str, LabelKind]] = [_LABEL_COLUMNS, dict.fromkeys(_TAG_ALIASES, "tag")]
    # In ExifTool's output, Label is the colour label and Category is an IPTC code.
    if "sourcefile" not in map(normalize_header, table.header.cells):
        groups.append(dict.fromkeys(_LABEL_ALIASES, "concept" if is_annotation_export else "tag"))
        groups.append(dict.fromkeys(_CLASS_ALIASES, "concept"))
    if "annotator" in names.values():  # Label Studio names a column after its control, which the user names.
        controls = [name for name in names.values() if name not in _LABEL_STUDIO_NAMES]
        groups.append(dict.fromkeys(controls, "concept") if len(controls) == 1 else {})
    known = [index for index, name in names.items() if any(name in group for group in groups)]
    # Class numbers yield to class names, and one indicator column among others may be called `label`.
    numeric = {i for i in known if names[i] not in _LABEL_COLUMNS and "".join(_get_cells(table, i)).isdigit()}
    if numeric and all(_holds_indicators(_get_cells(table, index)) for index in known):
        others = (index for index, name in names.items() if index not in known and name not in _FLAG_NAMES)
        if not is_annotation_export and sum(_holds_indicators(_get_cells(table, index)) for index in others) > 1:
            return {}
    usable = [index for index in known if index not in numeric] or known
    selections = ({index: group[names[index]] for index in usable if names[index] in group} for group in groups)
    kinds = next(filter(None, selections), {})
    problems += [
        f"the column {names[index]} is ignored, because another column has the labels"
        for index in usable
        if index not in kinds
    ]
    return dict(sorted(kinds.items(), key=lambda item: item[1]))


def _make_list_parser(table: Table, index: int, kind: LabelKind, problems: list[str]) -> CellParser:
    cells, name = _get_cells(table, index), table.header.cells[index]
    if is_indicator_vector(cells):
        location, row_cells = next(row for row in table.rows if row.cells[index])
        raise SourceError(
            f"{location}: {row_cells[index][:80]} in the column {name} is a vector of indicators, which does not name "
            "its labels. List the names, or give each label a column of its own"
        )
    if normalize_header(name) in _CLASS_ALIASES - {"classes", "classnames", "categories"}:
        return _make_parser(kind)
    separator, doubt = infer_separator(cells)
    if doubt:
        problems.append(f"{table.rows[doubt.text_index].location}: {doubt.message}")
    return _make_parser(kind, separator)


def _make_parser(kind: LabelKind, separator: str = "") -> CellParser:
    return partial(_parse_cell, kind=kind, separator=separator)


def _parse_cell(cell: str, kind: LabelKind, separator: str) -> tuple[Label, ...]:
    if _FORMULA_ERROR.fullmatch(cell):
        raise SourceError(f"a cell holds the formula error {cell}")
    if _JSON_OBJECTS.match(cell):
        try:
            cell = json.dumps(list(_iter_annotation_labels(json.loads(cell))))
        except (ValueError, RecursionError) as error:
            raise SourceError(f"a cell is not valid JSON: {error}") from error
    return parse_labels(cell, kind, separator)


def _iter_annotation_labels(value: Any, *, is_label: bool = False) -> Iterator[Any]:
    """Yield the labels in nested annotations, such as Label Studio's `[{"rectanglelabels": ["cat"], "x": 5}]`."""
    if isinstance(value, dict):
        for key, item in () if value.get("was_cancelled") else value.items():
            if key == "taxonomy" and isinstance(item, list):
                yield from item  # Each is the list of a label's levels.
            elif key != "prediction":  # A model's suggestion, which the annotation started from.
                yield from _iter_annotation_labels(item, is_label=bool(_ANNOTATION_KEY.fullmatch(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_annotation_labels(item, is_label=is_label)
    elif is_label and value is not None:
        yield value


def _make_indicator_parsers(table: Table, names: dict[int, str], problems: list[str]) -> dict[int, CellParser]:
    """Return a parser for each column of 0 and 1 or of booleans, whose header is a concept."""
    parsers: dict[int, CellParser] = {}
    ignored = []
    # `train` and `test` are flags beside each other, and a train otherwise.
    flag_names = _FLAG_NAMES if {"train", "test"} <= set(names.values()) else _FLAG_NAMES - {"train", "test"}
    for index, name in names.items():
        cells, header = _get_cells(table, index), table.header.cells[index]
        values = {_parse_indicator_value(cell) for cell in set(cells) if cell}
        if name in flag_names or values <= {None}:
            continue
        if None in values:
            row = next(row for row in table.rows if _parse_indicator_value(row.cells[index]) is None)
            ignored.append(f"the column {header} is not a label, because {row.location} has {row.cells[index][:80]!r}")
            continue
        parsers[index] = partial(_parse_indicator, labels=parse_labels(json.dumps([header]), "concept"))
        if {-1, 0} <= values:
            problems.append(f"the column {header} has both 0 and -1, and both are read as absent")
    problems += ignored if parsers else []
    return parsers


def _parse_indicator(cell: str, labels: tuple[Label, ...]) -> tuple[Label, ...]:
    return labels if _parse_indicator_value(cell) == 1 else ()
