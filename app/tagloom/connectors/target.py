"""`Target`: where accepted labels are written. `tagloom.writing` decides what changes, and a target decides how."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tagloom.errors import TagloomError
from tagloom.images import Fingerprint
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.fields import KeywordSet


@dataclass(frozen=True, slots=True)
class TargetOptions:
    """The options of a run that concern targets. Each target uses those that apply to it.

    Attributes:
        tool: The photo tool whose sidecars to write; by default those that a photo has.
        embed: Whether to write into the image files that can hold XMP.
        encoding: The encoding of EXIF and IPTC text that is not UTF-8.
        darktable_library: The path of darktable's database, if it is not in a usual location.
        dry_run: Whether the run only plans. The target then stores nothing, not even what it observes.
        is_undo: Whether the run is `undo`.
    """

    tool: str | None = None
    embed: bool = False
    encoding: str | None = None
    darktable_library: Path | None = None
    dry_run: bool = False
    is_undo: bool = False


@dataclass(frozen=True, slots=True)
class TargetItem:
    """One photo of a target.

    Attributes:
        key: Unique within the target and stable between runs, such as an absolute path or an asset id.
        name: The name in messages.
    """

    key: str
    name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TagState:
    """The keywords of one photo in their four states. A target may add fields for its own `plan_change`.

    Attributes:
        user: The user's keywords, which are never added or removed.
        written: The labels that tagloom provably wrote and that the photo still has.
        removed: The labels that tagloom wrote and the user removed.
        uncertain: Keywords that are probably tagloom's, without proof. They are never added, removed or learned.
        capture: The capture metadata, which scoring uses.
    """

    user: KeywordSet = field(default_factory=KeywordSet)
    written: KeywordSet = field(default_factory=KeywordSet)
    removed: KeywordSet = field(default_factory=KeywordSet)
    uncertain: KeywordSet = field(default_factory=KeywordSet)
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)


@dataclass(frozen=True, slots=True)
class TagChange:
    """What to do to one photo.

    Attributes:
        added: The labels to add.
        removed: The items of `TagState.written` to take back.
        kept: The other items of `TagState.written`.
        is_reset: Whether to forget `TagState.removed`.
    """

    added: KeywordSet = field(default_factory=KeywordSet)
    removed: KeywordSet = field(default_factory=KeywordSet)
    kept: KeywordSet = field(default_factory=KeywordSet)
    is_reset: bool = False

    @property
    def labels(self) -> KeywordSet:
        """tagloom's labels after the change."""
        return self.kept | self.added


@dataclass(frozen=True, slots=True)
class TagEdit:
    """The change to one file or asset.

    Attributes:
        name: Its name in messages.
        kind: The plural noun under which the summary counts it, such as `Sidecars`.
        added: The labels that it gains.
        removed: The labels that it loses.
    """

    name: str
    kind: str
    added: KeywordSet
    removed: KeywordSet


@dataclass(slots=True)
class Outcome:
    """The result for one photo. A plan is the expected outcome, with the fields that its target needs to apply it.

    Attributes:
        item: The photo.
        edits: What has changed. There may be some despite an `error`.
        notes: What else the user should know. A photo with notes is examined again by the next run.
        error: Why the photo could not be processed. The next run retries it.
        withheld: The labels that are not written because the user removed them. The runner sets it.
    """

    item: TargetItem
    edits: list[TagEdit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    withheld: KeywordSet = field(default_factory=KeywordSet)

    @property
    def added(self) -> KeywordSet:
        return KeywordSet(*(edit.added for edit in self.edits))

    @property
    def removed(self) -> KeywordSet:
        return KeywordSet(*(edit.removed for edit in self.edits))


class Target[Item: TargetItem, State: TagState, Plan: Outcome](Protocol):
    """A collection of photos that can receive labels. Only `apply_plans` changes it.

    An error that concerns one photo is returned or put in its outcome. One that is raised ends the run.
    """

    @property
    def name(self) -> str:
        """The namespace of `TargetItem.key`, such as `files`."""

    @property
    def options(self) -> TargetOptions:
        """The options with which the target was opened."""

    def list_items(self) -> Sequence[Item]:
        """Return the photos to process."""

    def has_item(self, key: str) -> bool:
        """Return False if the photo `key`, which an earlier run listed, is known to exist no more."""

    def get_change_token(self, item: Item, identity: str) -> str:
        """Return, cheaply, a value that differs after any change to the photo `identity`, its tags or its record.

        It is also called after `apply_plans`. A token that is outdated by then only costs one more `read_tags`.
        """

    def identify(self, item: Item) -> Fingerprint:
        """Return the fingerprint under which the library stores the photo. May raise `ImageError`."""

    def open_image(self, item: Item) -> Path | bytes:
        """Return the image file of a photo without stored features. Thread-safe. May raise `ImageError`."""

    def read_tags(self, items: Sequence[Item]) -> Iterable[State | TagloomError]:
        """Return the current state of each of `items`, in order, or the reason why it cannot be read."""

    def plan_change(self, item: Item, state: State, change: TagChange) -> Plan:
        """Return how to make `change`, which may be empty. A refusal is a plan with an `error` and no edits."""

    def apply_plans(self, plans: Sequence[Plan]) -> Iterable[Outcome]:
        """Apply a batch of plans without errors, and record it. Return an outcome for each, in order."""

    def format_notes(self) -> list[str]:
        """Return the lines that end the run's summary, such as what was left out and the user's next step."""


type AnyTarget = Target[Any, Any, Any]
