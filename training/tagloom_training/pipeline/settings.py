"""The options that a model directory stores, so that a later run needs none of them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from tagloom.connectors.files.directory import TagsFrom
from tagloom.errors import ModelError
from tagloom.library import Library
from tagloom.model import StarterMode

_TRAINING_SETTING, _LAST_FIT_SETTING = "training", "last_fit"
_FORMAT_1_STARTER_MODES = {True: "concepts", False: "none"}


class _StoredOptions(BaseModel, frozen=True):
    STORED_KEYS: ClassVar[Mapping[str, str]]
    """Stored key -> field name. The keys are part of the library's format; the field names are not."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Raises `ModelError` if a key is missing or unknown, or a value is invalid."""
        if mismatched := sorted(stored.keys() ^ cls.STORED_KEYS.keys()):
            problem = "unknown" if mismatched[0] in stored else "missing"
            raise ModelError(f"The library's stored options are invalid: the key {mismatched[0]!r} is {problem}.")
        try:
            return cls.model_validate({cls.STORED_KEYS[key]: value for key, value in stored.items()})
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"The library's stored option {first['loc'][0]!r} is invalid: {first['msg']}.") from error

    def to_stored(self) -> dict[str, Any]:
        values = self.model_dump(mode="json")
        return {key: values[name] for key, name in self.STORED_KEYS.items()}

    def apply_overrides(self, overrides: Mapping[str, object]) -> Self:
        """Return a copy with those of `overrides`, by field name, that are not None."""
        values = self.model_dump() | {name: value for name, value in overrides.items() if value is not None}
        return self.model_validate(values)


class ModelSettings(_StoredOptions, frozen=True):
    STORED_KEYS = {"blocks": "blocks", "seed": "seed", "starter": "starter", "references": "reference_vectors"}

    blocks: tuple[str, ...]
    seed: int = 0
    starter: StarterMode = "auto"
    reference_vectors: dict[str, list[float]] = {}
    """Extractor key -> the reference vector of the encoder that filled the library."""

    @classmethod
    def read(cls, library: Library) -> Self | None:
        """Return the stored settings, or None before the first training."""
        if not (stored := library.read_setting(_TRAINING_SETTING)):
            return None
        if isinstance(starter := stored.get("starter"), bool):
            stored = stored | {"starter": _FORMAT_1_STARTER_MODES[starter]}
        return cls.from_stored(stored)

    def save(self, library: Library) -> None:
        library.write_setting(_TRAINING_SETTING, self.to_stored())


class SourceOptions(_StoredOptions, frozen=True):
    STORED_KEYS = {
        "tags_from": "tags_from",
        "include": "include",
        "exclude": "exclude",
        "prefix": "prefix",
        "encoding": "encoding",
    }

    tags_from: TagsFrom = "keywords"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    prefix: str = ""
    encoding: str = ""
    """Empty unless `--encoding` was given."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return super().from_stored({"encoding": "", **stored})  # Format 1 had no encoding.


class FitRecord(_StoredOptions, frozen=True):
    """The last fit that finished, whether its version was published, refused or later rolled back."""

    STORED_KEYS = {"version": "version", "finished_at": "finished_at"}

    version: str
    finished_at: float

    @classmethod
    def read(cls, library: Library) -> Self | None:
        stored = library.read_setting(_LAST_FIT_SETTING)
        return cls.from_stored(stored) if stored else None

    def save(self, library: Library) -> None:
        library.write_setting(_LAST_FIT_SETTING, self.to_stored())

    @staticmethod
    def clear(library: Library) -> None:
        library.write_setting(_LAST_FIT_SETTING, {})
