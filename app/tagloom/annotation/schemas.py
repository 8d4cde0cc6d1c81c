"""The response schemas of an annotation, shared by the command line, HTTP and Python."""

from typing import Literal

from pydantic import BaseModel, Field

from tagloom.model import LabelOrigin, Method


class Region(BaseModel):
    """A box, in fractions of the upright image from its top left corner."""

    x: float = Field(ge=0, le=1)
    y: float = Field(ge=0, le=1)
    width: float = Field(ge=0, le=1)
    height: float = Field(ge=0, le=1)


class ScoredLabel(BaseModel):
    """One label of an annotation."""

    label: str
    score: float = Field(ge=0, le=1, description="The probability that the label applies.")
    accepted: bool = Field(
        description="Whether the score reaches this label's own threshold, or feedback or a descendant implies it."
    )
    origin: LabelOrigin = Field(
        description="`library` for the collection's own labels; `starter` if scored by name alone."
    )
    path: tuple[str, ...] = Field(default=(), description="Its levels from the root, the label last.")
    id: str | None = Field(default=None, description="The id of its term in the vocabulary, if it has one.")
    region: Region | None = Field(
        default=None, description="With `explain`: where it is; null if it describes the whole picture."
    )
    examples: list[str] | None = Field(
        default=None, description="With `explain`: the ids of up to three similar library images that have it."
    )


class Annotation(BaseModel):
    """The labels of one image, each list in descending order of score."""

    model: str = Field(description="The model version that produced the scores.")
    method: Method | Literal["zero-shot"]
    concepts: list[ScoredLabel]
    tags: list[ScoredLabel]
    novelty: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="With `explain`: the fraction of the library's images that have a closer match than this one.",
    )
