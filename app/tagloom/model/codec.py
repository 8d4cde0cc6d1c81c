"""Converts nested dataclasses to and from one flat mapping of stored keys, such as `ensemble.scorers.mpmf.words`.

A field is stored under its own name, unless the class's `stored_names` maps another name to it. So renaming a field
needs an entry there, or the frozen samples fail. `None` is stored too: a missing key is always an error, and so is an
unknown one.
"""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import TypeAdapter
from scipy.sparse import csr_array

type StoredValues = dict[str, Any]
"""Stored key -> a NumPy array or a JSON value."""

_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


class StoredKeyError(ValueError):
    """A stored key is missing or unknown."""


def check_keys(keys: Collection[str], expected_keys: Collection[str], description: str) -> None:
    """Raise StoredKeyError unless both have the same keys."""
    for problem, difference in ("missing", {*expected_keys} - {*keys}), ("unknown", {*keys} - {*expected_keys}):
        if difference:
            raise StoredKeyError(f"{problem} key {min(difference)!r} in {description}")


def encode(value: Any, key: str = "") -> StoredValues:
    """Flatten `value` into arrays and JSON values. A dict is stored as the list of its keys, then its items."""
    own: StoredValues = {}
    if is_dataclass(value):
        children = {name: getattr(value, attribute) for name, attribute in _get_stored_names(type(value)).items()}
    elif isinstance(value, csr_array):
        children = {name: np.asarray(getattr(value, name)) for name in _SPARSE_PARTS}
    elif isinstance(value, dict):
        own, children = {key: list(value)}, value
    elif isinstance(value, np.ndarray):
        return {key: np.ascontiguousarray(value)}
    else:
        return {key: np.asarray(value).tolist()}
    for name, child in children.items():
        own |= encode(child, _join_key(key, name))
    return own


def decode[T](value_type: type[T], values: Mapping[str, Any]) -> T:
    """Reverse `encode`, following the type annotations. Raises StoredKeyError for a missing or unknown key.

    A dict annotated as `Annotated[dict[str, Base], registry]` takes the type of each item from `registry`.
    """
    remaining = dict(values)
    decoded = _decode(value_type, remaining, "")
    if remaining:
        raise StoredKeyError(f"unknown key {min(remaining)!r}")
    return cast(T, decoded)


def _decode(hint: Any, values: StoredValues, key: str) -> Any:
    hint, registry = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
    if NoneType in get_args(hint):
        return values.pop(key) if values.get(key, ...) is None else _decode(get_args(hint)[0], values, key)
    if isinstance(hint, type) and is_dataclass(hint):
        table, hints = _get_stored_names(hint), _get_hints(hint)
        return hint(**{field: _decode(hints[field], values, _join_key(key, name)) for name, field in table.items()})
    if hint is csr_array:
        *parts, shape = (_decode(np.ndarray, values, _join_key(key, name)) for name in _SPARSE_PARTS)
        return csr_array(tuple(parts), shape=tuple(shape.tolist()))
    if key not in values:
        raise StoredKeyError(f"missing key {key!r}")
    value = values.pop(key)
    if get_origin(hint) is dict:
        types = dict.fromkeys(value, get_args(hint)[1]) if registry is None else registry
        if unknown := set(value) - types.keys():
            raise StoredKeyError(f"unknown key {_join_key(key, min(unknown))!r}")
        return {name: _decode(types[name], values, _join_key(key, name)) for name in value}
    return value if isinstance(value, np.ndarray) else _get_adapter(hint).validate_python(value)


def _get_stored_names(stored_class: Any) -> dict[str, str]:
    """Return stored name -> field."""
    names = {field: name for name, field in getattr(stored_class, "stored_names", {}).items()}
    return {names.get(field.name, field.name): field.name for field in fields(stored_class)}


@cache
def _get_hints(stored_class: type) -> dict[str, Any]:
    return get_type_hints(stored_class, include_extras=True)


@cache
def _get_adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config={"arbitrary_types_allowed": True})


def _join_key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
