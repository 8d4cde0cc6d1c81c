"""The comparison of two versions. The command line, HTTP and Python share it."""

from pydantic import BaseModel, Field

from tagloom.labels import LabelKind
from tagloom.model import LabelOrigin

EXAMPLE_COUNT = 12


class LabelQuality(BaseModel):
    """One version's quality on the images that both versions held out, except those whose label was edited between."""

    examples: int = Field(description="Those of the images that have the label.")
    precision: float | None = Field(description="Null if the version accepts the label on none of the images.")
    recall: float
    average_precision: float


class LabelChange(BaseModel):
    """One label, under its current name. The counts are the versions' own decisions, before feedback."""

    label: str
    kind: LabelKind
    origin: LabelOrigin
    from_count: int = Field(description="The images on which the version `from` accepts the label.")
    to_count: int
    gained_count: int = Field(description="The images on which only the version `to` accepts the label.")
    lost_count: int
    gained_ids: list[str] = Field(description=f"Up to {EXAMPLE_COUNT} of the gained images, by descending score.")
    lost_ids: list[str]
    from_quality: LabelQuality | None = Field(description="Null without a held-out example.")
    to_quality: LabelQuality | None


class HeldOutComparison(BaseModel):
    """The mean quality of the labels that have one in both versions."""

    images: int = Field(description="The images that both versions held out.")
    label_count: int
    from_mean_average_precision: float
    to_mean_average_precision: float
    comparable: bool = Field(description="False if only one version held out whole events, which lowers its figures.")


class VersionComparison(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """Two versions on the same images."""

    from_version: str = Field(alias="from")
    to_version: str = Field(alias="to")
    image_count: int = Field(description="The images that pass the filters and have the features of both versions.")
    skipped_count: int = Field(description="The images that pass the filters but lack the features of one version.")
    labels: list[LabelChange] = Field(description="In descending order of the difference between the two counts.")
    total: int = Field(description="The number of labels before `top_k`.")
    held_out: HeldOutComparison | None = Field(description="Null if no label has a quality in both versions.")
