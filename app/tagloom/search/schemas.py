"""Search queries and their results. HTTP and Python share them."""

import datetime
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from tagloom.arrays import Features
from tagloom.curation.schemas import LibraryImage
from tagloom.errors import UsageError
from tagloom.indexes.paging import Page
from tagloom.indexes.registry import Space
from tagloom.labels import LabelKind

type MatchSource = Literal["image", "text", "prediction", "id", "label"]


@dataclass(frozen=True, slots=True)
class SearchQuery:
    """Exactly one of `id`, `features`, `tag` and `text`, with the options of the search."""

    id: str | None = None
    features: Features | None = None
    """Block name -> shape (1, block size)."""
    tag: str | None = None
    text: str | None = None
    space: Space = "visual"
    min_score: float | None = None
    kind: LabelKind | None = None
    """With `tag`: only the label of this kind, where a tag and a concept have one name."""
    undecided: bool = False
    """With `tag`: omit the images that people gave the label."""

    def __post_init__(self) -> None:
        texts = [text for text in (self.id, self.tag, self.text) if text and text.strip()]
        if len(texts) + (self.features is not None) != 1:
            raise UsageError("Give exactly one of id, tag and text.")
        if (self.kind or self.undecided) and texts != [self.tag]:
            raise UsageError("The parameters kind and undecided apply only to a search by tag.")


class Match(LibraryImage):
    """One search result."""

    score: float = Field(description="1 for a label or an id, a probability for a prediction, else cosine similarity.")
    matched_by: MatchSource
    confident: bool = Field(
        description="False if the model does not accept the tag or the text, or the image is not clearly similar."
    )


class SearchPage(Page[Match]):
    """Search results, best first."""

    weak: bool = Field(description="True if no result is `confident`: nothing matches well.")


class IdList(BaseModel):
    """The ids of a list's results, in its order."""

    ids: list[str]
    total: int = Field(description="Exceeds the length of `ids` if that was truncated.")


class DirectoryCount(BaseModel):
    """The images whose ids start with `prefix`."""

    prefix: str
    count: int


class DateCount(BaseModel):
    """The images taken on `date`."""

    date: datetime.date
    count: int


class BranchCount(BaseModel):
    """The images with a label at or under one node of the label tree."""

    path: list[str]
    name: str = Field(description="The value for `with_tag`.")
    count: int


class Facets(BaseModel):
    """The matching images, counted by directory, date and label."""

    total: int
    directories: list[DirectoryCount]
    dates: list[DateCount]
    undated: int
    labels: list[BranchCount]
    truncated: bool = Field(description="Whether a list was reduced to its most frequent entries.")
