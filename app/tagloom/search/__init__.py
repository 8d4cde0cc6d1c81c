"""Browsing and searching a library: by filter, image, tag and text. `Finder` also exposes curation."""

from tagloom.curation.schemas import DuplicateGroup, Finding, LibraryImage, ReviewQuestion
from tagloom.search.filters import SearchFilter
from tagloom.search.finder import Finder
from tagloom.search.schemas import Match, SearchQuery

__all__ = [
    "DuplicateGroup",
    "Finder",
    "Finding",
    "LibraryImage",
    "Match",
    "ReviewQuestion",
    "SearchFilter",
    "SearchQuery",
]
