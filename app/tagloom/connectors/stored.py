"""The library's own view of photos whose target cannot be reached, such as uploads. It serves only dry runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tagloom.connectors.target import Outcome, TagChange, TagEdit, TagState, TargetItem, TargetOptions
from tagloom.images import Fingerprint
from tagloom.library import Library, LibraryEntry
from tagloom.metadata.fields import KeywordSet


@dataclass(frozen=True, slots=True)
class StoredItem(TargetItem):
    entry: LibraryEntry
    fingerprint: Fingerprint


@dataclass(frozen=True, slots=True)
class StoredTarget:
    """`items` with the keywords of their last import, and the labels `written` last, by identity."""

    library: Library
    items: Sequence[StoredItem]
    written: Mapping[str, KeywordSet]
    name = "library"
    options = TargetOptions(dry_run=True)

    def list_items(self) -> Sequence[StoredItem]:
        return self.items

    def has_item(self, key: str) -> bool:
        return True

    def get_change_token(self, item: StoredItem, identity: str) -> str:
        return ""

    def identify(self, item: StoredItem) -> Fingerprint:
        return item.fingerprint

    def open_image(self, item: StoredItem) -> bytes:
        return self.library.get_thumbnails([item.entry.row]).get(item.entry.row, b"")

    def read_tags(self, items: Sequence[StoredItem]) -> Iterator[TagState]:
        for entry in (item.entry for item in items):
            user = KeywordSet(label.levels for label in entry.labels if label not in entry.feedback)
            yield TagState(user=user, written=self.written.get(entry.identity, KeywordSet()), capture=entry.capture)

    def plan_change(self, item: StoredItem, state: TagState, change: TagChange) -> Outcome:
        edit = TagEdit(item.name, "Photos", change.added, change.removed)
        return Outcome(item, [edit] if edit.added or edit.removed else [])

    def apply_plans(self, plans: Sequence[Outcome]) -> Sequence[Outcome]:
        raise TypeError("A StoredTarget is read-only.")

    def format_notes(self) -> list[str]:
        return []
