"""The model card and the label cards: the descriptive part of `manifest.json`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, computed_field

from tagloom.labels import LEVEL_SEPARATOR, Label, LabelKey, LabelKind, fold_text

FORMAT_VERSION = 3

type LabelOrigin = Literal["library", "starter"]
type StarterMode = Literal["auto", "all", "none", "concepts"]
"""Which starter labels a version keeps. `concepts` is the rule of format 1; docs/methods.md defines all four."""

_INTERVAL_Z = 1.2816
"""The normal quantile of a two-sided 80% interval, so the true precision is above the lower bound 9 times in 10."""


class LabelCard(BaseModel):
    """One label. Its measured quality is the blend's on held-out images, and null where none could measure it."""

    model_config = ConfigDict(frozen=True)

    kind: LabelKind
    name: str
    path: tuple[str, ...] = Field(default=(), description="Its hierarchy, from the root; empty for a flat keyword.")
    count: int = Field(default=0, description="The training images that have it.")
    threshold: float = Field(description="The score from which it is accepted.")
    precision: float | None = Field(default=None, description="At the threshold, against users' labels.")
    recall: float | None = None
    average_precision: float | None = None
    related: list[str] = Field(default=[], description="Its nearest labels of this kind in the latent space.")
    excludes: list[str] = Field(default=[], description="The concepts that are never accepted together with it.")
    learned: bool = Field(default=True, description="False for the starter's labels, which are scored by name.")
    expected_precision: float | None = Field(
        default=None, description="The estimated precision of accepted predictions on new photos, at any count."
    )
    precision_interval: tuple[float, float] | None = Field(
        default=None, description="An 80% interval for `expected_precision`; null for starter labels."
    )
    event_bound: bool = Field(
        default=False, description="Whether it names an occasion or a place, and applies only there."
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def origin(self) -> LabelOrigin:
        """Whether the label comes from the library or from the starter vocabulary."""
        return "library" if self.learned else "starter"

    @property
    def label(self) -> Label:
        """The label itself."""
        return Label(self.kind, self.name, self.path)


def index_cards(cards: Sequence[LabelCard]) -> dict[LabelKey, int]:
    """Map the kind and the folded name, and full path, of each of `cards` to its index."""
    return {
        (card.kind, fold_text(name)): index
        for index, card in enumerate(cards)
        for name in (LEVEL_SEPARATOR.join(card.path), card.name)
        if name
    }


def compute_precision_interval(precision: float, prediction_count: float) -> tuple[float, float]:
    """Return Wilson's 80% interval for a `precision` measured on `prediction_count` predictions, which may be 0."""
    square = _INTERVAL_Z**2
    center = precision * prediction_count + square / 2
    radius = _INTERVAL_Z * (precision * (1 - precision) * prediction_count + square / 4) ** 0.5
    low, high = (round(float((center + offset) / (prediction_count + square)), 4) for offset in (-radius, radius))
    return max(low, 0.0), min(high, 1.0)


class ValidationMetrics(BaseModel):
    """One method's held-out quality on one kind of label."""

    images: int
    f1: float
    mean_average_precision: float


class Manifest(BaseModel):
    """What a version is, how it was made, and how well it did."""

    format_version: int = Field(default=FORMAT_VERSION, description="The format that the version was written in.")
    version: str
    created: datetime | None = None
    blocks: tuple[str, ...]
    extractors: dict[str, str] = Field(description="The exact extractor of each block.")
    reference: list[float] | None = Field(default=None, description="The encoder's output for a fixed input.")
    images: int = 0
    hyperparameters: dict[str, JsonValue] = {}
    held_out: dict[LabelKind, dict[str, ValidationMetrics]] = Field(
        default={}, description="By kind of label, then by method."
    )
    starter_fallback_kinds: tuple[LabelKind, ...] = Field(
        default=(), description="The kinds whose starter labels appear only where no library label is accepted."
    )
