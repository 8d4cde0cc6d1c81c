"""The keywords of a photo across its image files and sidecars, divided into the user's and tagloom's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.attribution import (
    MetadataFile,
    attribute_keywords,
    derive_keywords,
    find_present_labels,
    find_written_keywords,
    get_truncations,
    has_matching_labels,
    subtract_keywords,
)
from tagloom.connectors.files.provenance import (
    LEGACY_ROLE,
    FileRecord,
    PhotoRecord,
    ProvenanceIndex,
    ProvenanceMarker,
    RecordStore,
    compute_legacy_checksum,
    get_toolkit,
    iter_records,
)
from tagloom.errors import MetadataError, TagloomError
from tagloom.images import FileSource, Photo, escape_path
from tagloom.images.files import open_file
from tagloom.limits import MAX_XML_BYTES
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.embedded import EmbeddedMetadata, read_embedded_metadata
from tagloom.metadata.fields import Keyword, KeywordSet
from tagloom.metadata.xmp import EMPTY_PACKET, TAGS_LIST, XmpDocument


@dataclass(frozen=True, slots=True)
class PhotoKeywords:
    """The metadata of one photo, with each keyword attributed.

    Attributes:
        photo: The photo.
        images: The metadata embedded in its readable image files.
        sidecars: Its readable sidecars.
        capture: The capture metadata of the image files, completed from the sidecars.
        size: The upright width and height.
        sidecar_errors: Why a sidecar is missing from `sidecars`.
        image_errors: Why the metadata of an image file is incomplete.
        warnings: Doubts about keywords that are usable all the same.
        identity: The photo's identity; None if nothing required computing it.
        record: The library's record, brought up to date with the files.
    """

    photo: Photo
    images: tuple[MetadataFile, ...]
    sidecars: tuple[MetadataFile, ...]
    capture: CaptureMetadata
    size: tuple[int, int] | None
    sidecar_errors: tuple[str, ...]
    image_errors: tuple[str, ...]
    warnings: tuple[str, ...]
    identity: str | None = None
    record: PhotoRecord = field(default_factory=lambda: PhotoRecord(""))

    @classmethod
    def read(cls, photo: Photo, index: ProvenanceIndex, *, encoding: str | None = None) -> Self:
        """Read the files of `photo`, and stage in `index` what has changed since its record was saved.

        Args:
            photo: The photo.
            index: The library's records.
            encoding: The encoding of IPTC text that is not UTF-8.
        """
        embedded: dict[Path, EmbeddedMetadata] = {}
        for path in photo.files:
            with suppress(TagloomError):  # The code that decodes the file reports it.
                embedded[path] = read_embedded_metadata(path, encoding=encoding)
        sidecars, sidecar_errors = [], []
        for path in photo.find_sidecars(".xmp"):
            try:
                sidecars.append(read_sidecar(path, get_file_role(photo, path)))
            except MetadataError as error:
                sidecar_errors.append(str(error))
        capture = CaptureMetadata()
        for other in [item.capture for item in embedded.values()] + [
            item.xmp.get_capture_metadata() for item in sidecars
        ]:
            capture = capture.fill_missing(other)
        keywords = cls(
            photo,
            tuple(_make_image_file(path, get_file_role(photo, path), item) for path, item in embedded.items()),
            tuple(sidecars),
            capture,
            next((item.size for item in embedded.values()), None),
            tuple(sidecar_errors),
            tuple(f"its embedded metadata: {item.xmp_error}" for item in embedded.values() if item.xmp_error),
            tuple(item.warning for item in embedded.values() if item.warning),
        )
        has_marker = any(file.marker for file in keywords.files)
        if not (has_marker or any(map(_get_tags_list, sidecars)) or (index and (sidecars or embedded))):
            return keywords
        try:
            identity = index.identify(photo.path)
        except TagloomError:
            files = [attribute_keywords(file, file.marker, FileRecord()) for file in keywords.files]
            return replace(keywords, images=tuple(files[: len(embedded)]), sidecars=tuple(files[len(embedded) :]))
        files, record = _Reconciler(keywords, index, identity).reconcile()
        images, attributed_sidecars = tuple(files[: len(embedded)]), tuple(files[len(embedded) :])
        return replace(keywords, images=images, sidecars=attributed_sidecars, identity=identity, record=record)

    @property
    def files(self) -> tuple[MetadataFile, ...]:
        """The image files, then the sidecars."""
        return self.images + self.sidecars

    @property
    def embedded(self) -> KeywordSet:
        """All keywords in the image files, tagloom's included."""
        return KeywordSet(*(image.keywords for image in self.images))

    @property
    def problems(self) -> tuple[str, ...]:
        """Why `get_user_keywords` may be incomplete. The image does not matter if a sidecar has its own keywords."""
        is_overridden = any(sidecar.has_own_keywords for sidecar in self.sidecars)
        return self.sidecar_errors + (() if is_overridden else self.image_errors)

    def get_user_keywords(self) -> KeywordSet:
        """Return the keywords that training learns from. None that tagloom wrote or may have written is among them."""
        return self.merge_keywords(self.sidecars, exclude_uncertain=True)

    def get_removed_keywords(self) -> KeywordSet:
        """Return the written labels that the user removed and has not added again."""
        return self.record.removed - self.get_user_keywords() if self.record.removed else self.record.removed

    def merge_keywords(self, edited_sidecars: Sequence[MetadataFile], *, exclude_uncertain: bool = False) -> KeywordSet:
        """Return the original keywords with the user's edits to the copies of them in `edited_sidecars`.

        The original keywords are those of the sidecars that have their own or, if there are none, of the image.
        """

        def get_keywords(file: MetadataFile) -> KeywordSet:
            if exclude_uncertain and self.record.uncertain:
                return subtract_keywords(file.other_keywords, find_written_keywords(file, self.record.uncertain))
            return file.other_keywords

        originals = [sidecar for sidecar in self.sidecars if sidecar.has_own_keywords]
        keywords = KeywordSet(*map(get_keywords, originals))
        if not keywords and not any(sidecar.other_deleted for sidecar in originals):
            keywords = KeywordSet(*map(get_keywords, self.images))
        additions: list[Keyword] = []
        for sidecar in edited_sidecars:
            if sidecar.carried is not None:
                keywords -= get_deleted_copies(sidecar)
                additions += subtract_keywords(get_keywords(sidecar), sidecar.carried)
        return KeywordSet(keywords, additions) if additions else keywords


def get_deleted_copies(sidecar: MetadataFile) -> KeywordSet:
    """Return the keywords that tagloom copied into `sidecar` and that the user then deleted from it."""
    return (sidecar.carried or KeywordSet()) - (sidecar.keywords - sidecar.deleted)


def get_file_role(photo: Photo, path: Path) -> str:
    """Return the part of the name of `path` that a rename of `photo` keeps, in lower case."""
    if photo.raw is None or path.name.lower().startswith(photo.path.stem.lower()):
        return path.name[len(photo.path.stem) :].lower()
    return "raw" + path.name[len(photo.raw.stem) :].lower()


def read_sidecar(path: Path, role: str) -> MetadataFile:
    """Read a sidecar, repairing it in memory if necessary. Raises `MetadataError` if it is unreadable."""
    try:
        with open_file(path) as stream:
            data = stream.read(min(path.stat().st_size, MAX_XML_BYTES) + 1)
        xmp = XmpDocument(data or EMPTY_PACKET, repair=True)
    except TagloomError as error:
        raise MetadataError(f"its sidecar {escape_path(path.name)}: {error}") from error
    return MetadataFile(path, role, xmp, xmp.get_keywords(), data, ProvenanceMarker.read(xmp))


def read_upload_keywords(
    source: FileSource, identity: str, store: RecordStore, encoding: str | None = None
) -> KeywordSet:
    """Return the keywords embedded in an upload, without the labels that tagloom wrote to any copy of the photo."""
    try:
        file = _make_image_file(Path(), "", read_embedded_metadata(source, encoding=encoding))
    except TagloomError:
        return KeywordSet()
    if not file.keywords:
        return file.keywords
    marker = file.marker or ProvenanceMarker()
    labels = marker.added
    for checksum in (identity, compute_legacy_checksum(source)):
        records = store.read_records(prefix=f"{checksum}:").items()
        labels = KeywordSet(labels, *(PhotoRecord.parse(key, text).labels for key, text in records))
    return subtract_keywords(file.keywords, find_written_keywords(file, labels, marker.preexisting))


def iter_written_labels(store: RecordStore) -> Iterator[tuple[str, KeywordSet]]:
    """Yield the path of each photo that has labels of tagloom's in its files, with those labels. No file is read."""
    return ((record.path, labels) for record in iter_records(store) if (labels := record.labels))


def _make_image_file(path: Path, role: str, embedded: EmbeddedMetadata) -> MetadataFile:
    return MetadataFile(path, role, embedded.xmp, embedded.keywords, marker=ProvenanceMarker.read(embedded.xmp))


def _get_tags_list(sidecar: MetadataFile) -> KeywordSet:
    return sidecar.get_field_keywords(TAGS_LIST) if sidecar.is_sidecar else KeywordSet()


def _get_rename_stamp(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_ino:x}-{status.st_mtime_ns:x}"
    return ""


class _Reconciler:
    """Finds the record of one copy of a photo, attributes its files' keywords, and updates the record."""

    def __init__(self, keywords: PhotoKeywords, index: ProvenanceIndex, identity: str) -> None:
        self._keywords, self._index, self._identity = keywords, index, identity
        image_path = keywords.photo.path
        self._path = str(image_path.parent.resolve() / image_path.name)
        self._other_records = index.find_records(image_path, identity)
        self._stamp = _get_rename_stamp(image_path)
        self._key = self._find_own_key()
        self._record = self._other_records.pop(self._key) if self._key else self._create_record()

    def reconcile(self) -> tuple[list[MetadataFile], PhotoRecord]:
        """Return the attributed files and the updated record, which is also staged in the index."""
        files = [self._attribute_file(file) for file in self._keywords.files]
        own_files = [file for file in files if not self._is_for_other_photo(file.marker)]
        # A label that an editor moved from a sidecar into the image has not been removed.
        moved = KeywordSet(*(file.other_keywords for file in files if not file.is_sidecar))
        removed = KeywordSet(
            self._record.removed - self._find_rewritten_labels(own_files),
            *(file.marker.removed for file in own_files if file.marker),
            *(file.removed - moved for file in own_files),
        )
        # The file system's clock can lag behind the revision's, and copying a file gives it a later time.
        times = [
            min(file.get_change_time(), file.marker.revision)
            for file in own_files
            if file.marker and file.marker.revision
        ]
        written_at = self._record.written_at if self._record.labels else min(times, default=0)
        uncertain = self._find_uncertain_labels(files, own_files, written_at)
        if self._key is None:
            inherited_uncertain, inherited_removed = self._inherit_from_other_copies(files)
            uncertain, removed = uncertain | inherited_uncertain, removed | inherited_removed

        self._index.unmarked_labels |= {
            (self._path, file.role): file.labels for file in files if file.labels and not file.marker
        }
        states = {file.role: self._observe_file(file) for file in own_files}
        is_kept = bool(any(states.values()) or removed or uncertain or self._other_records)
        record = PhotoRecord(self._path, self._stamp, written_at, states, removed, uncertain)
        # The record of a file that cannot be read now is still needed when it can.
        if not self._keywords.sidecar_errors:
            self._index.update(self._identity, record, is_kept=is_kept, replaced_key=self._key)
        return files, record

    def _find_own_key(self) -> str | None:
        """Return the key of the record that provably belongs to this copy: at its path, or where it was moved from."""
        records = {key: record for key, record in self._other_records.items() if self._index.contains(key)}
        markers = [file.marker for file in self._keywords.files if file.marker]
        for key, record in records.items():
            if record.path == self._path:
                return key
        if legacy := self._index.find_legacy_record(self._path):
            # Format 1's checksum of a file other than a JPEG or PNG changes with any metadata edit.
            if any(not marker.revision for marker in markers):
                self._other_records[legacy[0]] = legacy[1]
                return legacy[0]
            if self._keywords.photo.path.suffix.lower() not in {".jpg", ".jpeg", ".png"}:
                self._other_records[legacy[0]] = replace(legacy[1], path="")
        for key, record in records.items():
            revisions = {file.marker.revision for file in record.files.values()}
            has_same_marker = any(
                marker.revision in revisions if marker.revision else LEGACY_ROLE in record.files for marker in markers
            )
            is_same_file = bool(self._stamp) and record.stamp == self._stamp
            is_created = any(
                not file.marker and get_toolkit(file.xmp) == "tagloom" and file.keywords & record.labels
                for file in self._keywords.sidecars
            )
            if (has_same_marker or is_same_file or is_created) and self._is_vacated(record):
                return key
        return None

    def _create_record(self) -> PhotoRecord:
        """Return a new record. darktable follows a move, so it may still write back what the predecessor retracted."""
        files = {
            role: FileRecord(retracted=state.retracted)
            for record in self._other_records.values()
            for role, state in record.files.items()
            if state.retracted and self._is_successor_of(record)
        }
        return PhotoRecord(self._path, files=files)

    def _is_successor_of(self, record: PhotoRecord) -> bool:
        """Return whether this copy may have been moved from the path of `record`."""
        # An image that has not changed since before the write was a separate copy already.
        is_separate = any(file.get_change_time() < record.written_at for file in self._keywords.images[:1])
        return not is_separate and self._is_vacated(record)

    def _is_vacated(self, record: PhotoRecord) -> bool:
        """Return whether the picture is no longer at the path of `record`."""
        try:
            return not record.path or self._index.identify(Path(record.path)) != self._identity
        except TagloomError:
            return True

    def _is_for_other_photo(self, marker: ProvenanceMarker | None) -> bool:
        """Return whether `marker` was written for another picture, whose file name or sidecar this one has taken."""
        if marker is None or marker.identity in {None, self._identity}:
            return False
        with suppress(TagloomError):
            return (raw := self._keywords.photo.raw) is None or marker.identity != self._index.identify(raw)
        return True

    def _get_state(self, file: MetadataFile) -> FileRecord:
        states = self._record.files
        return states.get(file.role, states.get(LEGACY_ROLE, FileRecord()) if file.is_sidecar else FileRecord())

    def _attribute_file(self, file: MetadataFile) -> MetadataFile:
        state, provenance = self._get_state(file), file.marker
        if provenance is None:
            provenance = self._find_recorded_provenance(file, state)
        elif state.removed_at and state.marker.revision == provenance.revision and not self._is_restored(file, state):
            # The marker still lists the labels whose removal was observed. One that is back was added by the user.
            readded = find_present_labels(file, (provenance.added & self._record.removed) - state.marker.added)
            readded -= state.retracted - _get_tags_list(file)
            provenance = replace(provenance, batches=tuple(batch - readded for batch in provenance.batches))
        if provenance and provenance.carried is not None:
            roles = {sidecar.role for sidecar in self._keywords.sidecars}
            if not roles.issuperset(provenance.sources):
                # The sidecar that keywords were copied from is gone, so the copies are now the originals.
                provenance = replace(provenance, carried=provenance.carried & self._keywords.embedded)
        return attribute_keywords(file, provenance, FileRecord() if self._is_for_other_photo(file.marker) else state)

    def _find_recorded_provenance(self, file: MetadataFile, state: FileRecord) -> ProvenanceMarker | None:
        """Return what tagloom wrote to a file without a marker, if the record proves it."""
        if not self._record.files or file.get_change_time() < self._record.written_at:
            return None
        if has_matching_labels(file, state.marker.added, is_recorded=True):
            # tagloom may have created a sidecar that has copies. The record has no digests, so every field is an edit.
            is_copy = file.is_sidecar and state.marker.carried is not None
            return replace(state.marker, copied={}) if is_copy else state.marker
        # darktable creates a sidecar from what it has read in the image or in the sidecar of another version.
        if file.role not in self._record.files and file.is_darktable_sidecar:
            for role, source in self._record.files.items():
                is_read = file.is_darktable_duplicate or not role.endswith(".xmp")
                if is_read and has_matching_labels(file, source.marker.added, is_recorded=True):
                    labels = find_present_labels(file, source.marker.added)
                    return ProvenanceMarker((labels,), preexisting=source.marker.preexisting)
        return None

    @staticmethod
    def _is_restored(file: MetadataFile, state: FileRecord) -> bool:
        """Return whether `file` is a copy from before the removal that `state` observed."""
        return file.get_change_time() < state.removed_at or _compute_file_checksum(file) == state.checksum

    def _find_rewritten_labels(self, files: list[MetadataFile]) -> KeywordSet:
        """Return the labels written after the record was saved, as when the library comes from a backup."""
        revision = max((state.marker.revision for state in self._record.files.values()), default=0)
        return KeywordSet(*(file.labels for file in files if file.marker and file.marker.revision > revision))

    def _find_uncertain_labels(
        self, files: list[MetadataFile], own_files: list[MetadataFile], written_at: int
    ) -> KeywordSet:
        """Return the labels that have appeared in a file to which tagloom cannot prove that it wrote them."""
        labels = KeywordSet(self._record.labels, *(file.labels | file.removed | file.lost for file in own_files))
        labels = KeywordSet(labels, *(file.written for file in own_files))
        markers = [state.marker for state in self._record.files.values()]
        markers += [file.marker for file in own_files if file.marker]
        preexisting = KeywordSet(*(marker.preexisting for marker in markers))
        uncertain: list[Keyword] = []
        for file in files if labels or self._record.files else ():
            unproven = replace(file, keywords=file.other_keywords)
            uncertain += find_present_labels(unproven, self._record.uncertain)
            suspects = self._get_state(file).retracted
            if unproven.keywords and file.get_change_time() >= written_at:
                # A removed label that is back beside a marker was added by the user.
                uncertain += find_present_labels(unproven, labels - self._record.removed)
                suspects |= KeywordSet() if file.marker else labels
            if suspects:
                uncertain += find_present_labels(unproven, suspects)
                uncertain += (derive_keywords(suspects) - preexisting) & unproven.keywords
        return KeywordSet(uncertain)

    def _inherit_from_other_copies(self, files: list[MetadataFile]) -> tuple[KeywordSet, KeywordSet]:
        """Return the uncertain and the removed labels of a photo that may be a move or a copy of a recorded one."""
        uncertain, removed = KeywordSet(), KeywordSet()
        unproven_files = [replace(file, keywords=file.other_keywords) for file in files]
        for record in self._other_records.values():
            is_successor = self._is_successor_of(record)
            labels = KeywordSet(record.labels, *(state.retracted for state in record.files.values()))
            removed |= record.removed if is_successor else KeywordSet()
            preexisting = KeywordSet(*(state.marker.preexisting for state in record.files.values()))
            derived = derive_keywords(labels) - preexisting
            for file in unproven_files:
                matches = find_present_labels(file, labels)
                # Derived keywords count only beside a label, or as what darktable leaves of one.
                matches |= (derived if matches else get_truncations(labels) & derived) & file.keywords
                if matches and file.get_change_time() >= record.written_at:
                    is_derived = is_successor or has_matching_labels(file, labels, is_recorded=False)
                    uncertain |= matches if is_derived else matches & self._read_copyable_keywords(record, file)
        return uncertain, removed

    def _read_copyable_keywords(self, record: PhotoRecord, file: MetadataFile) -> KeywordSet:
        """Return the keywords that copying the counterpart of `file` at `record.path` would leave without a marker."""
        if labels := self._index.unmarked_labels.get((record.path, file.role)):
            return labels
        with suppress(TagloomError, ValueError):
            path = Path(record.path)
            if not file.is_sidecar:
                return read_embedded_metadata(path).keywords
            sidecar = read_sidecar(path.with_name(path.stem + file.role), file.role)
            return sidecar.keywords - sidecar.marker.added if sidecar.marker else sidecar.keywords
        return KeywordSet()

    def _observe_file(self, file: MetadataFile) -> FileRecord:
        """Return the state of `file` to record."""
        state, provenance = self._get_state(file), file.provenance or ProvenanceMarker()
        marker = ProvenanceMarker(provenance.batches, KeywordSet(), provenance.preexisting, provenance.carried)
        marker = replace(marker, revision=provenance.revision)
        confirmed = state.confirmed & (file.labels | file.removed)
        confirmed |= file.labels if file.is_saved_from_catalog else KeywordSet()
        if provenance.revision != state.marker.revision:
            state = replace(state, checksum=_compute_file_checksum(file), removed_at=0)
            # darktable overwrites a sidecar at every edit, so that a second loss there proves nothing either.
            confirmed |= KeywordSet() if file.is_darktable_sidecar else state.lost & file.labels
        removed_at = state.removed_at
        if file.removed & state.marker.added or (file.removed and not removed_at):
            removed_at = file.get_change_time()
        retracted = find_present_labels(file, state.retracted | file.removed)
        if file.is_darktable_sidecar:
            # darktable's database still has a label that another program, tagloom included, took out of the file.
            missing = (state.marker.added - file.keywords) | file.removed
            retracted |= state.retracted | (missing - file.removed if file.is_saved_by_xmp_core else missing)
        tags_list = _get_tags_list(file)
        if not tags_list and file.marker and file.marker.revision == state.marker.revision:
            tags_list = state.tags_list  # Its size decides whether the missing field counts as a deletion.
        tags_list |= file.other_deleted
        return FileRecord(marker, tags_list, confirmed, file.lost, retracted - file.labels, state.checksum, removed_at)


def _compute_file_checksum(file: MetadataFile) -> str:
    return compute_checksum(file.data)[:32] if file.data else ""
