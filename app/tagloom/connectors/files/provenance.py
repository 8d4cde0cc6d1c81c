"""The library's record of what tagloom wrote to each photo's files. It outlives an editor that drops the marker."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.format_1 import compute_sample_checksum, upgrade_record
from tagloom.images import FileSource, compute_photo_identity
from tagloom.metadata.fields import KeywordSet

type _Keywords = Annotated[
    KeywordSet, PlainValidator(lambda lists: KeywordSet(map(tuple, lists))), PlainSerializer(sorted)
]

_IDENTITY_LENGTH = 64


@dataclass(frozen=True, slots=True)
class FileRecord:
    """The state of one file, as last observed. The field names are the stored format.

    Attributes:
        batches: The marker's labels that are still in the file. `preexisting`, `carried` and `revision` are its too.
        tags_list: The items seen in `digiKam:TagsList`, the only field that Immich edits.
        confirmed: The labels whose disappearance would be a removal: a photo tool has kept them in a rewrite, or they
            have disappeared and been written again once already.
        lost: The labels that have disappeared without evidence since `revision`.
        retracted: The removed labels that a tool may write back by itself: those that remain in another field, and
            those that another program took out of a darktable sidecar.
        checksum: The checksum of the file when `revision` was first observed.
        removed_at: The modification time, in nanoseconds, of the file in which a removal was observed.
    """

    batches: tuple[_Keywords, ...] = ()
    preexisting: _Keywords = field(default_factory=KeywordSet)
    carried: _Keywords | None = None
    revision: int = 0
    tags_list: _Keywords = field(default_factory=KeywordSet)
    confirmed: _Keywords = field(default_factory=KeywordSet)
    lost: _Keywords = field(default_factory=KeywordSet)
    retracted: _Keywords = field(default_factory=KeywordSet)
    checksum: str = ""
    removed_at: int = 0

    @property
    def added(self) -> KeywordSet:
        return KeywordSet(*self.batches)

    def __bool__(self) -> bool:
        return bool(self.batches or self.revision or self.carried is not None or self.tags_list or self.retracted)


@dataclass(frozen=True, slots=True)
class PhotoRecord:
    """The record of one copy of a photo. The field names are the stored format.

    Attributes:
        path: The absolute path of the image file.
        stamp: Its inode and modification time, which a rename keeps.
        written_at: The modification time, in nanoseconds, of the first file that received a label; 0 if unknown.
        files: The state of the image files and the sidecars, by suffix.
        removed: The labels that the user removed.
        uncertain: Keywords that are probably tagloom's labels, without proof. They are neither learned nor removed.
        withdrawn: The labels that the files had earlier, which a photo server's database may still hold.
        former_identities: The identities that the photo had before it was saved again in place.
    """

    path: str
    stamp: str = ""
    written_at: int = 0
    files: Mapping[str, FileRecord] = field(default_factory=dict)
    removed: _Keywords = field(default_factory=KeywordSet)
    uncertain: _Keywords = field(default_factory=KeywordSet)
    withdrawn: _Keywords = field(default_factory=KeywordSet)
    former_identities: tuple[str, ...] = ()

    @property
    def labels(self) -> KeywordSet:
        """All labels that tagloom wrote, or probably wrote, and that were in a file when last observed."""
        return KeywordSet(*(file.added for file in self.files.values()), self.uncertain)


# pydantic's own JSON functions refuse the surrogates in a path that is not UTF-8.
_RECORD_ADAPTER = TypeAdapter(PhotoRecord)


def _parse_record(text: str) -> PhotoRecord:
    return _RECORD_ADAPTER.validate_python(json.loads(text))


class RecordStore(Protocol):
    """The library's key-value store of records."""

    def read_records(self, *, prefix: str = "") -> dict[str, str]: ...

    def save_records(self, records: Mapping[str, str | None], *, identities: Iterable[str] = ()) -> None: ...


class ProvenanceIndex:
    """The records of one library in memory, with the changes that are not saved yet.

    Args:
        records: `IDENTITY:PATH_CHECKSUM` -> stored record.
        identify: Returns the identity of an image file.

    Attributes:
        unmarked_labels: (Image path, suffix) -> the labels that this run has seen in that file without a marker. The
            run may change the file before it reads a copy of it.
    """

    def __init__(
        self, records: Mapping[str, str] | None = None, identify: Callable[[Path], str] = compute_photo_identity
    ) -> None:
        self.identify = identify
        self.unmarked_labels: dict[tuple[str, str], KeywordSet] = {}
        self._stored = dict(records or {})
        self._changes: dict[str, str | None] = {}
        self._changed_identities: set[str] = set()
        # A deleted record stays here: another copy of the photo, read later in the same run, may need it.
        self._by_checksum: dict[str, dict[str, str]] = defaultdict(dict)
        self._has_format_1 = False
        for key, text in self._stored.items():
            checksum = key.partition(":")[0]
            if len(checksum) != _IDENTITY_LENGTH:
                (checksum, text), self._has_format_1 = upgrade_record(key, text), True
            self._by_checksum[checksum][key] = text

    def __bool__(self) -> bool:
        return bool(self._by_checksum)

    @property
    def change_count(self) -> int:
        """The number of records that `save` would write or delete."""
        return len(self._changes)

    def find_records(self, source: FileSource, identity: str) -> dict[str, PhotoRecord]:
        """Return key -> record for every copy of the picture in `source`, at any path."""
        checksums = [identity]
        if self._has_format_1:
            checksums += [compute_sample_checksum(source), str(source.resolve()) if isinstance(source, Path) else ""]
        texts = (item for checksum in checksums for item in self._by_checksum.get(checksum, {}).items())
        return {key: _parse_record(text) for key, text in texts}

    def get_all_records(self) -> list[PhotoRecord]:
        """Return the records of all photos."""
        texts = (item for texts in self._by_checksum.values() for item in texts.items())
        return [_parse_record(text) for key, text in texts if self.contains(key)]

    def get_texts(self, identity: str) -> list[str]:
        """Return the stored form of the records of every copy of the photo `identity`, staged changes included."""
        return [text for key, text in sorted(self._by_checksum.get(identity, {}).items()) if self.contains(key)]

    def contains(self, key: str) -> bool:
        """Return whether the record `key` exists once the changes are saved."""
        return self._changes.get(key, self._stored.get(key)) is not None

    def update(self, identity: str, record: PhotoRecord, *, is_kept: bool, replaced_key: str | None = None) -> None:
        """Stage `record`, or its deletion unless `is_kept`, and the deletion of the record `replaced_key`."""
        key = _make_key(identity, record.path)
        text = json.dumps(_RECORD_ADAPTER.dump_python(record), sort_keys=True, separators=(",", ":"))
        if is_kept:
            self._by_checksum[identity][key] = text
        for changed_key, value in {replaced_key or key: None, key: text if is_kept else None}.items():
            if value == self._stored.get(changed_key):
                self._changes.pop(changed_key, None)
            else:
                self._changes[changed_key] = value
                self._changed_identities.add(identity)

    def save(self, store: RecordStore, *, is_writer: bool = False) -> None:
        """Save the staged changes.

        Args:
            store: The library's store.
            is_writer: Whether the caller changed the photos' files. Training must then read them again. A caller
                that only observed them does not overwrite a record that a concurrent `write` or `undo` has changed.
        """
        if not self._changes:
            return
        if is_writer:
            store.save_records(self._changes, identities=self._changed_identities)
        else:
            current = store.read_records()
            store.save_records(
                {key: text for key, text in self._changes.items() if current.get(key) == self._stored.get(key)}
            )
        for key, text in self._changes.items():
            if text is None:
                del self._stored[key]
            else:
                self._stored[key] = text
        self._changes, self._changed_identities = {}, set()


def transfer_records(store: RecordStore, old_identity: str, new_identity: str, path: Path) -> None:
    """Give the record of the photo at `path`, which was saved again in place, to its new identity."""
    texts = store.read_records(prefix=f"{old_identity}:") | store.read_records(prefix=f"{new_identity}:")
    location = get_record_path(path)
    if text := texts.get(old_key := _make_key(old_identity, location)):
        old, index = _parse_record(text), ProvenanceIndex(texts)
        # A `write` between the save and this call has started a record, which has the later state of the files.
        new = _parse_record(texts.get(_make_key(new_identity, location), text))
        record = replace(
            new if new.labels else old,
            removed=old.removed | new.removed,
            former_identities=(*old.former_identities, old_identity),
        )
        index.update(new_identity, record, is_kept=True, replaced_key=old_key)
        index.save(store, is_writer=True)


def get_record_path(image_path: Path) -> str:
    """Return the path under which an image file is recorded. A link to a file is a copy of its own."""
    return str(image_path.parent.resolve() / image_path.name)


def _make_key(identity: str, path: str) -> str:
    return f"{identity}:{compute_checksum(os.fsencode(path))[:32]}"
