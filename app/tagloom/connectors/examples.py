"""What every kind of source gives."""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from tagloom.connectors.splits import Split
from tagloom.images import DiscoveryReport
from tagloom.labels import Label
from tagloom.metadata.capture import CaptureMetadata

__all__ = ["Example", "SourceListing", "Split", "get_directory_prefixes"]


@dataclass(frozen=True, slots=True)
class Example:
    """One image with its user's labels. An empty `labels` means unknown, not none."""

    id: str
    path: Path
    labels: tuple[Label, ...] = ()
    split: Split = "train"
    where: str = ""
    """How a message names the example: `row 7`, or its path in the directory."""
    capture: CaptureMetadata | None = None
    """From the image and its sidecars. None if the source did not open the image."""
    size: tuple[int, int] | None = None
    """The upright width and height, if the source opened the image."""
    rejected: tuple[Label, ...] = ()
    """The labels that the user has marked as wrong."""


@dataclass(slots=True)
class SourceListing:
    """The examples of one source, and an account of everything else in it."""

    name: str
    """The resolved path."""
    examples: list[Example] = field(default_factory=list)
    """Every split. No two have the same id."""
    problems: list[str] = field(default_factory=list)
    """One message for each thing that was skipped or doubtful."""
    unreadable: list[str] = field(default_factory=list)
    """The ids, or id prefixes, whose current labels are unknown because of an error."""
    skipped: DiscoveryReport = field(default_factory=DiscoveryReport)
    """The files and rows that gave no example, counted by reason."""
    excluded: set[str] = field(default_factory=set)
    """The ids, and id prefixes that end in a slash, that exist but that a rule, a pattern or a split left out."""

    def is_excluded(self, id: str) -> bool:
        """Return whether the image `id` was left out on purpose, as opposed to missing."""
        return id in self.excluded or not self.excluded.isdisjoint(get_directory_prefixes(id))

    @property
    def training(self) -> list[Example]:
        return [example for example in self.examples if example.split == "train"]

    @property
    def test(self) -> list[Example]:
        return [example for example in self.examples if example.split == "test"]


def get_directory_prefixes(id: str) -> list[str]:
    """Return `a/` and `a/b/` for `a/b/c.jpg`."""
    return list(accumulate(f"{name}/" for name in id.split("/")[:-1]))
