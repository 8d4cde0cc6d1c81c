"""Files of records as rows of text: JSON lines, a JSON array of objects, and Parquet. A list becomes a JSON cell."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tagloom.connectors.tables.cells import format_text_cell
from tagloom.errors import SourceError

PARQUET_SIGNATURE = b"PAR1"

type _Record = dict[str, Any]
type _Rows = tuple[list[str], Iterator[tuple[str, list[str]]]]
"""The column names, and each row's location and cells."""

_MAX_VALUE_COUNT = 100_000_000
_MAX_PARQUET_BYTES = 2**30
_SHAPE_KEYS = frozenset({"segmentation", "keypoints", "points", "rle", "bbox", "embedding", "embeddings"})
"""These hold no label, and most of the bytes of a large file."""


def is_json_records(text: str) -> bool:
    return bool(re.match(r'\s*(?:\[\s*)?\{\s*["}]', text))


def parse_json_records(text: str) -> _Rows:
    """Parse JSON objects that follow each other, as in JSON lines, or that are the items of one array."""
    decoder = json.JSONDecoder(object_hook=remove_shapes)
    records: list[tuple[str, _Record]] = []
    next_value, position, line_number = re.compile(r"\S"), 0, 1
    while match := next_value.search(text, position):
        line_number += text.count("\n", position, match.start())
        try:
            value, position = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            raise SourceError(f"it is not valid JSON: {error}") from error
        if isinstance(value, list):
            records += [(f"item {number}", item) for number, item in enumerate(value, start=1)]
        else:
            records.append((f"line {line_number}", value))
        line_number += text.count("\n", match.start(), position)
    if location := next((location for location, record in records if not isinstance(record, dict)), None):
        raise SourceError(f"{location} is not a JSON object")
    return _make_rows(records)


def remove_shapes(entry: _Record) -> _Record:
    """Return a JSON object without its outlines and vectors, which would take gigabytes as Python lists."""
    return entry if _SHAPE_KEYS.isdisjoint(entry) else {key: entry[key] for key in entry if key not in _SHAPE_KEYS}


def read_parquet(stream: BinaryIO) -> _Rows:
    """Read a Parquet file, with the names of Hugging Face's `ClassLabel` features in place of their numbers."""
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        leaves = [file.schema.column(index) for index in range(len(file.schema))]
        paths = [leaf.path for leaf in leaves if _is_useful_leaf(leaf)]
        _check_parquet_size(file.metadata, set(paths))
        records = file.read(paths, use_threads=False).to_pylist()
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        records = [_name_classes(record, features) for record in records]
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SourceError(f"it cannot be read as Parquet: {error}") from error
    image_paths = {leaf.path for leaf in leaves if leaf.path.endswith(".bytes") and leaf.path not in paths}
    if _has_values(file.metadata, image_paths) and "file_name" not in file.schema_arrow.names:
        raise SourceError("it holds the images themselves. Save them as files, and list those in a column file_name")
    names, rows = _make_rows((f"row {number}", record) for number, record in enumerate(records, start=1))
    # The classes of a feature are a complete list, whatever its column is called.
    return ["class" if name != "split" and _has_classes(features.get(name)) else name for name in names], rows


def _is_useful_leaf(leaf: Any) -> bool:
    is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
    return not is_binary and _SHAPE_KEYS.isdisjoint(leaf.path.split("."))


def _iter_chunks(metadata: Any, paths: set[str]) -> Iterator[Any]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return (chunk for chunk in chunks if chunk.path_in_schema in paths)


def _has_values(metadata: Any, paths: set[str]) -> bool:
    chunks = _iter_chunks(metadata, paths)
    return any(chunk.statistics is None or chunk.statistics.null_count < chunk.num_values for chunk in chunks)


def _check_parquet_size(metadata: Any, paths: set[str]) -> None:
    chunks = list(_iter_chunks(metadata, paths))
    value_count = sum(chunk.num_values for chunk in chunks)
    byte_count = sum(chunk.total_uncompressed_size for chunk in chunks)
    if value_count > _MAX_VALUE_COUNT or byte_count > _MAX_PARQUET_BYTES:
        raise SourceError(
            f"it has {value_count:,} values in {byte_count:,} bytes; the limits are {_MAX_VALUE_COUNT:,} and "
            f"{_MAX_PARQUET_BYTES:,}. Keep only the columns of the paths and the labels"
        )


def _get_item_feature(feature: Any) -> Any:
    """Return the feature of a list's items, or any other `feature` as it is."""
    while isinstance(feature, list) or (isinstance(feature, dict) and "_type" in feature and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature


def _has_classes(feature: Any) -> bool:
    return bool((_get_item_feature(feature) or {}).get("_type") == "ClassLabel")


def _name_classes(value: Any, feature: Any) -> Any:
    if not feature or not isinstance(feature := _get_item_feature(feature), dict):
        return value
    if isinstance(value, list):
        return [_name_classes(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _name_classes(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and _has_classes(feature):
        return feature["names"][value] if value >= 0 else None  # An unlabelled row has -1.
    return value


def _make_rows(records: Iterable[tuple[str, _Record]]) -> _Rows:
    flattened = [(location, _flatten_record(record)) for location, record in records]
    names = list(dict.fromkeys(name for _, record in flattened for name in record))
    if len(names) * len(flattened) > _MAX_VALUE_COUNT:
        raise SourceError(
            f"{len(flattened):,} records have {len(names):,} keys; the limit is {_MAX_VALUE_COUNT:,} cells"
        )
    rows = ((location, [_format_value(name, record.get(name)) for name in names]) for location, record in flattened)
    return names, rows


def _flatten_record(record: _Record) -> _Record:
    """Label Studio keeps a task's columns in `data`, and Hugging Face keeps an image's name in its `path`."""
    record = record["data"] | record if isinstance(record.get("data"), dict) else record
    return {key: value.get("path", value) if isinstance(value, dict) else value for key, value in record.items()}


def _format_value(name: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return format_text_cell(value) if name == "id" and value else value.strip()
    if isinstance(value, list | dict):
        items = [item for item in value if item is not None] if isinstance(value, list) else value
        return json.dumps(items, ensure_ascii=False, default=str)
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
