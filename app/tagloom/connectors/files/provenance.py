"""The stored record of what tagloom wrote: a marker in each file's XMP, and a record per photo in the library."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import unquote

from tagloom.atomic_io import compute_checksum
from tagloom.errors import TagloomError
from tagloom.images import FileSource, compute_photo_identity
from tagloom.images.containers import jpeg, png
from tagloom.images.containers.view import FileView, StructureError
from tagloom.images.files import open_source
from tagloom.images.formats import detect_image_format
from tagloom.metadata.fields import KeywordSet, split_levels
from tagloom.metadata.xmp import NAMESPACE, RDF, XmpDocument, XmpField, get_item_text

LEGACY_ROLE = "*"
"""The key in `PhotoRecord.files` of a format-1 record, which did not say which sidecar received a label."""

_IDENTITY_LENGTH = 64
_LEGACY_SAMPLE_BYTES = 2**16

_ADDED, _REMOVED, _CARRIED, _PREEXISTING, _COPIED, _SOURCES = (
    XmpField("tagloom", NAMESPACE, name) for name in ("Added", "Removed", "Carried", "Preexisting", "Copied", "Sources")
)
_BATCH_SIZES, _FOLLOWS, _CREATED, _PHOTO, _REVISION, _LIBRARY = (
    XmpField("tagloom", NAMESPACE, name, container=None)
    for name in ("BatchSizes", "Follows", "Created", "Photo", "Revision", "Library")
)


@dataclass(frozen=True, slots=True)
class ProvenanceMarker:
    """What tagloom changed in one file. It is stored in that file's XMP, so it follows copies and renames.

    Attributes:
        batches: The labels that tagloom added, one set for each `write`, oldest first.
        removed: The labels that the user removed from this photo.
        preexisting: The user's keywords that equal a parent level or a comma-separated part of an added label.
        carried: The user's keywords as last copied into this file; None if the file had keywords of its own.
        copied: Property name -> digest of the value last copied into this file; None unless tagloom created it.
        sources: The roles of the other sidecars that `carried` and `copied` came from.
        identity: The identity of the photo; None in format 1.
        revision: When the marker was written, in nanoseconds since 1970; 0 in format 1.
        library: The path of the model directory that holds the photo's record.
    """

    batches: tuple[KeywordSet, ...] = ()
    removed: KeywordSet = field(default_factory=KeywordSet)
    preexisting: KeywordSet = field(default_factory=KeywordSet)
    carried: KeywordSet | None = None
    copied: Mapping[str, str] | None = None
    sources: tuple[str, ...] = ()
    identity: str | None = None
    revision: int = 0
    library: str | None = None

    @property
    def added(self) -> KeywordSet:
        """The labels of all batches."""
        return self.batches[0] if len(self.batches) == 1 else KeywordSet(*self.batches)

    @classmethod
    def read(cls, xmp: XmpDocument) -> Self | None:
        """Return the marker in `xmp`, or None if it has none."""
        if not (values := _read_marker_values(xmp)):
            return None

        def get_text(marker_field: XmpField) -> str | None:
            return next(iter(values[marker_field.tag]), None)

        def get_integers(marker_field: XmpField) -> list[int]:
            return [int(text) for text in (get_text(marker_field) or "").split() if text.isdecimal() and len(text) < 20]

        def get_keywords(marker_field: XmpField) -> list[tuple[str, ...]]:
            return [tuple(map(unquote, split_levels(text))) for text in values[marker_field.tag]]

        added = iter(get_keywords(_ADDED))
        batches = [KeywordSet(islice(added, min(size, 2**31))) for size in get_integers(_BATCH_SIZES)]
        follows, revision = get_text(_FOLLOWS) == "True", next(iter(get_integers(_REVISION)), 0)
        # Format 1 has no `Created`. The toolkit name shows that tagloom created the file and nobody rewrote it.
        is_created = get_text(_CREATED) == "True" or (not revision and follows and get_toolkit(xmp) == "tagloom")
        copied = {name: digest for digest, _, name in (text.partition(" ") for text in values[_COPIED.tag])}
        marker = cls(
            tuple(filter(None, [*batches, KeywordSet(added)])),
            KeywordSet(get_keywords(_REMOVED)),
            KeywordSet(get_keywords(_PREEXISTING)),
            KeywordSet(get_keywords(_CARRIED)) if follows else None,
            copied if is_created else None,
            tuple(values[_SOURCES.tag]),
            get_text(_PHOTO),
            revision,
            get_text(_LIBRARY),
        )
        return marker if marker.batches or marker.removed or follows or revision or marker.library else None

    def to_properties(self) -> dict[XmpField, list[str]]:
        """Return the items of each XMP property. An empty list means that the property is absent."""
        sizes = " ".join(str(len(batch)) for batch in self.batches[:-1])
        simple_values = {
            _BATCH_SIZES: sizes,
            _FOLLOWS: self.carried is not None and "True",
            _CREATED: self.copied is not None and "True",
            _PHOTO: self.identity,
            _REVISION: self.revision and str(self.revision),
            _LIBRARY: self.library,
        }
        return {
            _ADDED: [text for batch in self.batches for text in _format_keywords(batch)],
            _REMOVED: _format_keywords(self.removed),
            _PREEXISTING: _format_keywords(self.preexisting),
            _CARRIED: _format_keywords(self.carried or KeywordSet()),
            _COPIED: [f"{digest} {name}" for name, digest in sorted((self.copied or {}).items())],
            _SOURCES: list(self.sources),
        } | {marker_field: [value] if value else [] for marker_field, value in simple_values.items()}


def _read_marker_values(xmp: XmpDocument) -> defaultdict[str, list[str]]:
    """Return the items of each property in tagloom's namespace, in one pass over `xmp`."""
    prefix = f"{{{NAMESPACE}}}"
    values: defaultdict[str, list[str]] = defaultdict(list)
    for description in xmp.get_descriptions():
        for name, value in description.items():
            if name.startswith(prefix):
                values[name].append(value)
        for element in description.iterchildren(f"{prefix}*"):
            values[str(element.tag)] += map(get_item_text, list(element.iter(f"{RDF}li")) or [element])
    return values


def get_toolkit(xmp: XmpDocument) -> str:
    """Return `x:xmptk`, the name of the library that last serialized the document."""
    return xmp.tree.getroot().get("{adobe:ns:meta/}xmptk", "")


def _format_keywords(keywords: KeywordSet) -> list[str]:
    return ["|".join(level.replace("%", "%25").replace("|", "%7C") for level in keyword) for keyword in keywords]


@dataclass(frozen=True, slots=True)
class FileRecord:
    """The library's state of one file, as last observed.

    Attributes:
        marker: The marker's `batches` (those labels still in the file), `preexisting`, `carried` and `revision`.
        tags_list: The items seen in `digiKam:TagsList`, the only field that Immich edits.
        confirmed: The labels whose disappearance would be a removal: a photo tool has kept them in a rewrite, or they
            have disappeared and been written again once already.
        lost: The labels that have disappeared without evidence since `marker.revision`.
        retracted: The removed labels that a tool may write back by itself: those that remain in another field, and
            those that another program took out of a darktable sidecar.
        checksum: The checksum of the file when `marker.revision` was first observed.
        removed_at: The modification time, in nanoseconds, of the file in which a removal was observed.
    """

    marker: ProvenanceMarker = field(default_factory=ProvenanceMarker)
    tags_list: KeywordSet = field(default_factory=KeywordSet)
    confirmed: KeywordSet = field(default_factory=KeywordSet)
    lost: KeywordSet = field(default_factory=KeywordSet)
    retracted: KeywordSet = field(default_factory=KeywordSet)
    checksum: str = ""
    removed_at: int = 0

    def __bool__(self) -> bool:
        marker = self.marker
        return bool(marker.batches or marker.revision or marker.carried is not None or self.tags_list or self.retracted)


@dataclass(frozen=True, slots=True)
class PhotoRecord:
    """The library's record of one copy of a photo. It outlives an editor that drops the marker.

    Attributes:
        path: The absolute path of the image file.
        stamp: Its inode and modification time, which a rename keeps.
        written_at: The modification time, in nanoseconds, of the first file that received a label; 0 if unknown.
        files: The state of the image files and the sidecars, by role.
        removed: The labels that the user removed.
        uncertain: Keywords that are probably tagloom's labels, without proof. They are neither learned nor removed.
    """

    path: str
    stamp: str = ""
    written_at: int = 0
    files: Mapping[str, FileRecord] = field(default_factory=dict)
    removed: KeywordSet = field(default_factory=KeywordSet)
    uncertain: KeywordSet = field(default_factory=KeywordSet)

    @property
    def labels(self) -> KeywordSet:
        """All labels that tagloom wrote, or probably wrote, and that were in a file when last observed."""
        return KeywordSet(*(file.marker.added for file in self.files.values()), self.uncertain)

    @classmethod
    def parse(cls, key: str, text: str) -> Self:
        """Parse a stored record of format 1 or 2."""
        stored = json.loads(text)
        if "fingerprint" in stored:
            batches = (_parse_keywords(stored["added"]),)
            carried = {role: _parse_keywords(keywords) for role, keywords in stored["carried"].items()}
            files = {role: FileRecord(ProvenanceMarker(batches, carried=carried[role])) for role in carried}
            files[LEGACY_ROLE] = FileRecord(ProvenanceMarker(batches))
            path = key.removeprefix(f"{stored['fingerprint']}:")
            return cls(path, files=files, removed=_parse_keywords(stored["removed"]))
        files = {
            role: FileRecord(
                ProvenanceMarker(
                    tuple(map(_parse_keywords, file["batches"])),
                    preexisting=_parse_keywords(file["preexisting"]),
                    carried=None if file["carried"] is None else _parse_keywords(file["carried"]),
                    revision=file["revision"],
                ),
                _parse_keywords(file["tags_list"]),
                _parse_keywords(file["confirmed"]),
                _parse_keywords(file["lost"]),
                _parse_keywords(file["retracted"]),
                file["checksum"],
                file["removed_at"],
            )
            for role, file in stored["files"].items()
        }
        removed, uncertain = _parse_keywords(stored["removed"]), _parse_keywords(stored["uncertain"])
        return cls(stored["path"], stored["stamp"], stored["written_at"], files, removed, uncertain)

    def serialize(self) -> str:
        """Return the record as format-2 JSON. Equal records give equal text."""
        files = {
            role: {
                "batches": [sorted(batch) for batch in file.marker.batches],
                "preexisting": sorted(file.marker.preexisting),
                "carried": None if file.marker.carried is None else sorted(file.marker.carried),
                "revision": file.marker.revision,
                "tags_list": sorted(file.tags_list),
                "confirmed": sorted(file.confirmed),
                "lost": sorted(file.lost),
                "retracted": sorted(file.retracted),
                "checksum": file.checksum,
                "removed_at": file.removed_at,
            }
            for role, file in self.files.items()
        }
        stored: dict[str, Any] = {"path": self.path, "stamp": self.stamp, "written_at": self.written_at, "files": files}
        stored |= {"removed": sorted(self.removed), "uncertain": sorted(self.uncertain)}
        return json.dumps(stored, sort_keys=True, separators=(",", ":"))


def _parse_keywords(lists: list[list[str]]) -> KeywordSet:
    return KeywordSet(map(tuple, lists))


class RecordStore(Protocol):
    """The library's key-value store of records."""

    def read_records(self, *, prefix: str = "") -> dict[str, str]: ...

    def save_records(self, records: Mapping[str, str | None], *, identities: Iterable[str] = ()) -> None: ...


class ProvenanceIndex:
    """The records of one library in memory, with the changes that are not saved yet.

    Args:
        records: Key -> stored record. A key is `IDENTITY:PATH_CHECKSUM`, or `SAMPLE_CHECKSUM:PATH` in format 1.
        identify: Returns the identity of an image file.

    Attributes:
        unmarked_labels: (Image path, role) -> the labels that this run has seen in that file without a marker. The run
            may change the file before it reads a copy of it.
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
        self._legacy_keys: dict[str, str] = {}
        for key, text in self._stored.items():
            checksum, _, location = key.partition(":")
            if len(checksum) != _IDENTITY_LENGTH:
                checksum = json.loads(text)["fingerprint"]
                self._legacy_keys[location if key.startswith(checksum) else key] = key
            self._by_checksum[checksum][key] = text

    def __bool__(self) -> bool:
        return bool(self._by_checksum)

    @property
    def change_count(self) -> int:
        """The number of records that `save` would write or delete."""
        return len(self._changes)

    def find_records(self, source: FileSource, identity: str) -> dict[str, PhotoRecord]:
        """Return key -> record for every copy of the picture in `source`, at any path."""
        texts = dict(self._by_checksum.get(identity, {}))
        if self._legacy_keys:
            texts |= self._by_checksum.get(compute_legacy_checksum(source), {})
        return {key: PhotoRecord.parse(key, text) for key, text in texts.items()}

    def get_texts(self, identity: str) -> list[str]:
        """Return the stored form of the records of every copy of the photo `identity`, staged changes included."""
        return [text for key, text in sorted(self._by_checksum.get(identity, {}).items()) if self.contains(key)]

    def find_legacy_record(self, path: str) -> tuple[str, PhotoRecord] | None:
        """Return the key and the format-1 record at `path`, whichever picture it was for."""
        key = self._legacy_keys.get(path)
        return (key, PhotoRecord.parse(key, self._stored[key])) if key and self.contains(key) else None

    def contains(self, key: str) -> bool:
        """Return whether the record `key` exists once the changes are saved."""
        return self._changes.get(key, self._stored.get(key)) is not None

    def update(self, identity: str, record: PhotoRecord, *, is_kept: bool, replaced_key: str | None = None) -> None:
        """Stage `record`, or its deletion unless `is_kept`, and the deletion of the record `replaced_key`."""
        key, text = f"{identity}:{compute_checksum(os.fsencode(record.path))[:32]}", record.serialize()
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


def iter_records(store: RecordStore) -> Iterator[PhotoRecord]:
    """Yield every record in `store`."""
    return (PhotoRecord.parse(key, text) for key, text in store.read_records().items())


def compute_legacy_checksum(source: FileSource) -> str:
    """Return the checksum by which format 1 recognized a picture: of at most 64 KiB of its data. Empty on failure."""
    with suppress(TagloomError, StructureError, ValueError, StopIteration), open_source(source) as stream:
        format_name, view = detect_image_format(stream), FileView(stream)
        start, size = max(0, view.size // 2 - _LEGACY_SAMPLE_BYTES), _LEGACY_SAMPLE_BYTES
        if format_name == "JPEG":
            *_, scan_header = jpeg.iter_segments(view, header_only=True)
            start = scan_header.extent.end
        elif format_name == "PNG":
            chunk = next(extent for chunk_type, extent in png.iter_chunks(view) if chunk_type == b"IDAT")
            # Format 1 sampled from the chunk's type, and so left out its last four bytes.
            start, size = chunk.start - 4, min(size, chunk.end - chunk.start)
        stream.seek(start)
        return compute_checksum(stream.read(size))[:32]
    return ""
