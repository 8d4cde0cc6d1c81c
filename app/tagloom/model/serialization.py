"""One version on disk: a JSON manifest and safetensors files, verified as they are read. Never a pickle.

Arrays go into the safetensors files. All other values of the weights, such as the stacker's input names and the
scoring constants, go into the manifest's `parameters`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tagloom.atomic_io import compute_checksum
from tagloom.errors import ModelError, StorageError
from tagloom.model import migration
from tagloom.model.codec import StoredValues, check_keys, decode, encode
from tagloom.model.ensemble.ensemble import Ensemble
from tagloom.model.events import EventContext
from tagloom.model.few_shot import FewShotClassifier
from tagloom.model.held_out import HeldOutPredictions
from tagloom.model.manifest import FORMAT_VERSION, LabelCard, Manifest
from tagloom.model.names import NameClassifier, ZeroShotClassifier
from tagloom.model.pooling import WordPooling
from tagloom.model.space import FeatureSpace

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
HELD_OUT_FILE = "heldout.safetensors"

_DOCUMENT_KEYS = ("format_version", "card", "labels", "parameters", "checksums")


@dataclass(frozen=True)
class ModelWeights:
    """Every array of a version. Its labels are the ensemble's, then the other library labels, then the starter's."""

    space: FeatureSpace | None = None
    names: NameClassifier | None = None
    few_shot: FewShotClassifier | None = None
    ensemble: Ensemble | None = None
    events: EventContext | None = None
    zero_shot: ZeroShotClassifier | None = None
    """In place of `names`, in a version from format 1."""
    pooling: WordPooling | None = None


def write_version(
    directory: Path,
    manifest: Manifest,
    cards: Sequence[LabelCard],
    weights: ModelWeights,
    held_out: HeldOutPredictions | None,
) -> None:
    """Write a version's files into `directory`. The version store makes them durable and current."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    parameters, checksums = {}, {}
    for name, content in ({WEIGHTS_FILE: weights} | ({HELD_OUT_FILE: held_out} if held_out else {})).items():
        values = encode(content)
        parameters[name] = {key: value for key, value in values.items() if not isinstance(value, np.ndarray)}
        try:
            save_file({key: value for key, value in values.items() if key not in parameters[name]}, directory / name)
        except SafetensorError as error:
            raise StorageError(f"Cannot write {directory / name}: {error}") from error
        checksums[name] = compute_checksum(directory / name)
    document = {
        "format_version": FORMAT_VERSION,
        "card": manifest,
        "labels": [card.model_dump(exclude_computed_fields=True) for card in cards],
        "parameters": parameters,
        "checksums": checksums,
    }
    (directory / MANIFEST_FILE).write_bytes(to_json(document, indent=1))


def read_version(directory: Path) -> tuple[Manifest, list[LabelCard], ModelWeights]:
    """Read a version of any format. Raises ModelError, with the cause, if it is corrupt or from a newer format."""
    document = _read_document(directory)
    with report_corruption(directory / MANIFEST_FILE):
        manifest = _load_record(Manifest, document["card"])
        cards = [_load_record(LabelCard, card) for card in document["labels"]]
    with report_corruption(directory / WEIGHTS_FILE):
        values = _read_values(directory / WEIGHTS_FILE, document)
        if document["format_version"] == 1:
            values = migration.upgrade_weights(values, document["labels"])
        if document["format_version"] < 3:
            values["pooling"] = None
        return manifest, cards, decode(ModelWeights, values)


def read_held_out(directory: Path) -> HeldOutPredictions | None:
    """Read a version's held-out predictions. Return `None` if it has none, as in an export."""
    if not (path := directory / HELD_OUT_FILE).exists():
        return None
    document = _read_document(directory)
    with report_corruption(path):
        values = _read_values(path, document)
        is_format_1 = document["format_version"] == 1
        return decode(
            HeldOutPredictions, migration.upgrade_held_out(values, document["labels"]) if is_format_1 else values
        )


@contextmanager
def report_corruption(path: Path, summary: str = "") -> Iterator[None]:
    """Translate the errors of reading or using the file at `path` into a ModelError that starts with `summary`."""
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, ValidationError):
            cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        else:
            cause = f"missing key {error}" if isinstance(error, KeyError) else getattr(error, "strerror", str(error))
        raise ModelError(
            f"The model is damaged: {path}: {summary}{cause}. Run `tagloom rollback`, or train it again."
        ) from error


def _read_document(directory: Path) -> dict[str, Any]:
    with report_corruption(directory / MANIFEST_FILE):
        document: dict[str, Any] = json.loads((directory / MANIFEST_FILE).read_bytes())
        if (format_version := document["format_version"]) > FORMAT_VERSION:
            raise ModelError(
                f"The model in {directory} is from a newer format, version {format_version}. "
                f"This tagloom reads up to version {FORMAT_VERSION}: upgrade it."
            )
        document = migration.upgrade_document(document) if format_version == 1 else document
        check_keys(document, _DOCUMENT_KEYS, "the manifest")
        return document


def _read_values(path: Path, document: dict[str, Any]) -> StoredValues:
    if compute_checksum(path) != document["checksums"].get(path.name):
        raise ValueError("its checksum differs from the manifest's")
    return {**load_file(path), **document["parameters"].get(path.name, {})}


def _load_record[T: BaseModel](record_type: type[T], record: dict[str, Any]) -> T:
    """A stored record has every field, also those with a default."""
    check_keys(record, record_type.model_fields, record_type.__name__)
    return record_type.model_validate(record)
