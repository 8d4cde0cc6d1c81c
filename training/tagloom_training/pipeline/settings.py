"""The options that a model directory stores, so that a later run needs none of them."""

from typing import Self

from pydantic import Field

from tagloom.library import Library
from tagloom.library.sources import StoredOptions
from tagloom.model import StarterMode

_TRAINING_SETTING, _LAST_FIT_SETTING = "training", "last_fit"


class ModelSettings(StoredOptions, frozen=True):
    blocks: tuple[str, ...]
    seed: int = 0
    starter: StarterMode = "auto"
    reference_vectors: dict[str, list[float]] = Field(default={}, alias="references")
    """Extractor key -> the reference vector of the encoder that filled the library."""

    @classmethod
    def read(cls, library: Library) -> Self | None:
        """Return the stored settings, or None before the first training."""
        stored = library.read_setting(_TRAINING_SETTING)
        return cls.from_stored(stored) if stored else None

    def save(self, library: Library) -> None:
        library.write_setting(_TRAINING_SETTING, self.to_stored())


class FitRecord(StoredOptions, frozen=True):
    """The last fit that finished, whether its version was published, refused or later rolled back."""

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
