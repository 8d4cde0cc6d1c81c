"""The response schemas of an annotation, shared by the command line, HTTP and Python."""

from typing import Literal

from pydantic import BaseModel, Field

from tagloom.model import LabelOrigin, Method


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


class Annotation(BaseModel):
    """The labels of one image, each list in descending order of score."""

    model: str = Field(description="The model version that produced the scores.")
    method: Method | Literal["zero-shot"]
    concepts: list[ScoredLabel]
    tags: list[ScoredLabel]
