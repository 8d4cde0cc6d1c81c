"""The photos that an earlier run left up to date, which the next run need not read."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import NamedTuple

from tagloom.annotation.tagger import PhotoInputs
from tagloom.annotation.vocabulary import Feedback
from tagloom.atomic_io import compute_checksum
from tagloom.connectors.target import AnyTarget, Outcome, TargetItem
from tagloom.library import Library
from tagloom.metadata.fields import KeywordSet
from tagloom.writing.policy import WritePolicy

_STORE_NAME = "completed"


class CacheEntry(NamedTuple):
    """The last write to one photo.

    Attributes:
        key: The photo's `TargetItem.key`.
        identity: Its identity.
        model_checksum: The `WritePolicy.model_checksum` of that write.
        labels: The levels of each label that the photo then had.
        checksum: Covers all that the outcome depended on. Empty if the outcome must be reported again.
    """

    key: str
    identity: str
    model_checksum: str
    labels: list[list[str]]
    checksum: str


class SkipCache:
    """The entries of one target, which the library of the model of `policy` stores."""

    def __init__(self, target: AnyTarget, policy: WritePolicy) -> None:
        self._target, self._policy, self._repository = target, policy, policy.tagger.repository
        options = target.options
        self._settings = repr((version("tagloom"), policy.checksum, options.tool, options.embed, options.encoding))
        entries = _read_entries(self._repository.library, f"{target.name}:") if self._repository.has_library else ()
        self.entries = {entry.key: entry for entry in entries}
        self._changes: dict[str, CacheEntry | None] = {}

    def is_up_to_date(self, item: TargetItem) -> bool:
        """Return whether writing `item` is known to change and report nothing."""
        if (entry := self.entries.get(item.key)) is None:
            return False
        feedback = self._repository.get_feedback(entry.identity)
        return entry.checksum == self._compute_checksum(item, entry.identity, feedback)

    def add_outcome(self, outcome: Outcome, inputs: PhotoInputs, labels: KeywordSet) -> None:
        """Note that a photo has just been given `labels`."""
        if inputs.fingerprint and not (outcome.error or self._target.options.dry_run):
            item, identity = outcome.item, inputs.fingerprint.identity
            is_silent = not (outcome.notes or outcome.withheld)
            checksum = self._compute_checksum(item, identity, inputs.feedback) if is_silent else ""
            entry = CacheEntry(item.key, identity, self._policy.model_checksum, sorted(map(list, labels)), checksum)
            if entry != self.entries.get(item.key):
                self._changes[item.key] = entry

    def save(self, items: Iterable[TargetItem]) -> None:
        """Store the new entries. If there are any, drop those of photos that are not among `items` and are gone."""
        if self._changes:
            unlisted_keys = self.entries.keys() - {item.key for item in items}
            self._changes |= {key: None for key in unlisted_keys if not self._target.has_item(key)}
            save_entries(self._repository.library, self._target, self._changes)

    def _compute_checksum(self, item: TargetItem, identity: str, feedback: Feedback) -> str:
        state = self._settings, self._target.get_change_token(item, identity), sorted(feedback.items())
        return compute_checksum(ascii(state).encode())[:32]


def save_entries(library: Library, target: AnyTarget, entries: Mapping[str, CacheEntry | None]) -> None:
    """Store the entry of each `TargetItem.key` of `target`, or delete it if that is None."""
    # A path can be longer than PostgreSQL's limit for a key.
    texts = {
        f"{target.name}:{compute_checksum(os.fsencode(key))[:32]}": json.dumps(entry) if entry else None
        for key, entry in entries.items()
    }
    library.provenance.save_records(texts, _STORE_NAME)


def read_written_labels(library: Library) -> dict[str, KeywordSet]:
    """Return, by identity, the labels that the last write left on each photo, in any target."""
    return {entry.identity: KeywordSet(map(tuple, entry.labels)) for entry in _read_entries(library)}


def _read_entries(library: Library, prefix: str = "") -> Iterator[CacheEntry]:
    texts = library.provenance.read_records(_STORE_NAME, prefix=prefix).values()
    return (CacheEntry(*json.loads(text)) for text in texts)
