"""Telling apart the files that list images: a table of any format, COCO JSON, or YOLO's `data.yaml`."""

import re
from pathlib import Path

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.label_lists import decode_text, read_file_bytes
from tagloom.connectors.tables.coco import read_coco
from tagloom.connectors.tables.columns import score_header
from tagloom.connectors.tables.records import is_json_records
from tagloom.connectors.tables.rows import is_binary_table, parse_text_table, read_tables
from tagloom.connectors.tables.table import read_image_tables
from tagloom.connectors.tables.yolo import YAML_SUFFIXES, read_yolo_configuration
from tagloom.errors import SourceError

_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}


def read_list_file(path: Path, encoding: str | None) -> SourceListing:
    """Return an example for each image that the file at `path` lists, whether or not it exists."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return read_yolo_configuration(path, encoding)
    data = read_file_bytes(path)
    if is_binary_table(data):
        return read_image_tables(read_tables(data, score_header), path)
    text = decode_text(data, encoding)
    del data  # A COCO file can have hundreds of megabytes.
    suffix = path.suffix.lower()
    if suffix in _JSON_LINES_SUFFIXES and text.strip() and not is_json_records(text):
        raise SourceError("its first line is not a JSON object, as every line must be")
    if _is_coco(text, suffix):
        return read_coco(text, path)
    return read_image_tables(parse_text_table(text, score_header), path)


def _is_coco(text: str, suffix: str) -> bool:
    """COCO is one JSON object. Records are several, or an array of them."""
    if suffix in _JSON_LINES_SUFFIXES or re.match(r"\s*(?:\[\s*\{|\{.*\}\s*\n\s*\{)", text):
        return False
    return suffix == ".json" or bool(re.match(r"\s*\{", text))
