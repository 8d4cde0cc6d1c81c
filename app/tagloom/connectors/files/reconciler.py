"""Matching a photo's files with the library's record of them, through renames, copies and dropped markers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.attribution import (
    MetadataFile,
    attribute_keywords,
    derive_keywords,
    find_present_labels,
    get_truncations,
    has_matching_labels,
    read_sidecar,
)
from tagloom.connectors.files.marker import ProvenanceMarker, get_toolkit
from tagloom.connectors.files.provenance import FileRecord, PhotoRecord, ProvenanceIndex, get_record_path
from tagloom.errors import TagloomError
from tagloom.images import Photo
from tagloom.metadata.embedded import read_embedded_metadata
from tagloom.metadata.fields import Keyword, KeywordSet
from tagloom.metadata.xmp import TAGS_LIST


class RecordReconciler:
    """Finds the record of one copy of a photo, attributes its files' keywords, and updates the record."""

    def __init__(self, photo: Photo, files: Sequence[MetadataFile], index: ProvenanceIndex, identity: str) -> None:
        self._photo, self._files, self._index, self._identity = photo, files, index, identity
        self._images = [file for file in files if not file.is_sidecar]
        self._path, self._stamp = get_record_path(photo.path), _get_rename_stamp(photo.path)
        self._other_records = index.find_records(photo.path, identity)
        self._key = self._find_own_key()
        self._record = self._other_records.pop(self._key) if self._key else self._create_record()

    def reconcile(self, *, is_complete: bool) -> tuple[list[MetadataFile], PhotoRecord]:
        """Return the attributed files and the updated record, which is staged if `is_complete`: no file is unread."""
        files = list(map(self._attribute_file, self._files))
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
            (self._path, file.suffix): file.labels for file in files if file.labels and not file.marker
        }
        states = {file.suffix: self._observe_file(file) for file in own_files}
        record = replace(self._record, path=self._path, stamp=self._stamp, written_at=written_at, files=states)
        record = replace(record, removed=removed, uncertain=uncertain)
        if withdrawn := self._record.withdrawn | self._record.labels:
            record = replace(record, withdrawn=withdrawn - record.labels)
        if is_complete:
            is_kept = any((*states.values(), removed, uncertain, withdrawn, self._other_records))
            self._index.update(self._identity, record, is_kept=is_kept, replaced_key=self._key)
        return files, record

    def _find_own_key(self) -> str | None:
        """Return the key of the record of this copy: the one at its path, or else at the path it was moved from."""
        records = [(key, record) for key, record in self._other_records.items() if self._index.contains(key)]
        return next((key for key, record in records if record.path == self._path), None) or next(
            (key for key, record in records if self._has_files_of(record) and self._is_path_missing(record)), None
        )

    def _has_files_of(self, record: PhotoRecord) -> bool:
        """Return whether the image, a marker, or a sidecar that tagloom created is one that `record` describes."""
        revisions = {state.revision for state in record.files.values() if state.revision or state.batches}
        return bool(self._stamp and record.stamp == self._stamp) or any(
            file.marker.revision in revisions
            if file.marker
            else file.is_sidecar and get_toolkit(file.xmp) == "tagloom" and file.keywords & record.labels
            for file in self._files
        )

    def _create_record(self) -> PhotoRecord:
        """Return a new record. darktable follows a move, so it may still write back what the predecessor retracted."""
        files = {
            suffix: FileRecord(retracted=state.retracted)
            for record in self._other_records.values()
            for suffix, state in record.files.items()
            if state.retracted and self._is_successor_of(record)
        }
        return PhotoRecord(self._path, files=files)

    def _is_successor_of(self, record: PhotoRecord) -> bool:
        """Return whether this copy may have been moved from the path of `record`."""
        # An image that has not changed since before the write was a separate copy already.
        is_separate = any(file.get_change_time() < record.written_at for file in self._images[:1])
        return not is_separate and self._is_path_missing(record)

    def _is_path_missing(self, record: PhotoRecord) -> bool:
        """Return whether the picture is no longer at the path of `record`."""
        try:
            return self._index.identify(Path(record.path)) != self._identity
        except TagloomError:
            return True

    def _is_for_other_photo(self, marker: ProvenanceMarker | None) -> bool:
        """Return whether `marker` was written for another picture, whose file name or sidecar this one has taken."""
        if marker is None or marker.identity in {None, self._identity, *self._record.former_identities}:
            return False
        with suppress(TagloomError):
            return (raw := self._photo.raw) is None or marker.identity != self._index.identify(raw)
        return True

    def _get_state(self, file: MetadataFile) -> FileRecord:
        return self._record.files.get(file.suffix, FileRecord())

    def _attribute_file(self, file: MetadataFile) -> MetadataFile:
        state, provenance, readded = self._get_state(file), file.marker, KeywordSet()
        if provenance is None:
            provenance = self._find_recorded_provenance(file, state)
        elif state.removed_at and state.revision == provenance.revision and not self._is_restored(file, state):
            # The marker still lists the labels whose removal was observed. One that is back was added by the user.
            readded = find_present_labels(file, (provenance.added & self._record.removed) - state.added)
            readded -= state.retracted - _get_tags_list(file)
            provenance = replace(provenance, batches=tuple(batch - readded for batch in provenance.batches))
        if (
            provenance
            and provenance.carried
            and not {other.suffix for other in self._files}.issuperset(provenance.sources)
        ):
            # The sidecar that keywords were copied from is gone, so the copies are now the originals.
            embedded = KeywordSet(*(image.keywords for image in self._images))
            provenance = replace(provenance, carried=provenance.carried & embedded)
        return attribute_keywords(
            file, provenance, FileRecord() if self._is_for_other_photo(file.marker) else state, readded
        )

    def _find_recorded_provenance(self, file: MetadataFile, state: FileRecord) -> ProvenanceMarker | None:
        """Return what tagloom wrote to a file without a marker, if the record proves it."""
        if not self._record.files or file.get_change_time() < self._record.written_at:
            return None
        if has_matching_labels(file, state.added, is_recorded=True):
            # tagloom may have created a sidecar that has copies. The record has no digests, so every field is an edit.
            copied: dict[str, str] | None = {} if file.is_sidecar and state.carried is not None else None
            return ProvenanceMarker(
                state.batches,
                preexisting=state.preexisting,
                carried=state.carried,
                copied=copied,
                revision=state.revision,
            )
        # darktable creates a sidecar from what it has read in the image or in the sidecar of another version.
        if file.suffix not in self._record.files and file.is_darktable_sidecar:
            for suffix, source in self._record.files.items():
                is_read = file.is_darktable_duplicate or not suffix.endswith(".xmp")
                if is_read and has_matching_labels(file, source.added, is_recorded=True):
                    labels = find_present_labels(file, source.added)
                    return ProvenanceMarker((labels,), preexisting=source.preexisting)
        return None

    @staticmethod
    def _is_restored(file: MetadataFile, state: FileRecord) -> bool:
        """Return whether `file` is a copy from before the removal that `state` observed."""
        return file.get_change_time() < state.removed_at or _compute_file_checksum(file) == state.checksum

    def _find_rewritten_labels(self, files: list[MetadataFile]) -> KeywordSet:
        """Return the labels written after the record was saved, as when the library comes from a backup."""
        revision = max((state.revision for state in self._record.files.values()), default=0)
        return KeywordSet(*(file.labels for file in files if file.marker and file.marker.revision > revision))

    def _find_uncertain_labels(
        self, files: list[MetadataFile], own_files: list[MetadataFile], written_at: int
    ) -> KeywordSet:
        """Return the labels that have appeared in a file to which tagloom cannot prove that it wrote them."""
        labels = KeywordSet(self._record.labels, *(file.labels | file.removed | file.lost for file in own_files))
        labels = KeywordSet(labels, *(file.written for file in own_files))
        preexisting = KeywordSet(
            *(state.preexisting for state in self._record.files.values()),
            *(file.marker.preexisting for file in own_files if file.marker),
        )
        # Immich writes the tags of its database, which may predate an `undo`.
        stale = self._record.withdrawn - self._record.removed
        uncertain: list[Keyword] = []
        for file in files if labels or self._record.files else ():
            unproven = replace(file, keywords=file.other_keywords)
            uncertain += find_present_labels(unproven, self._record.uncertain)
            suspects = self._get_state(file).retracted | (stale and stale & file.list_only_keywords)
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
            preexisting = KeywordSet(*(state.preexisting for state in record.files.values()))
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
        if labels := self._index.unmarked_labels.get((record.path, file.suffix)):
            return labels
        with suppress(TagloomError, ValueError):
            path = Path(record.path)
            if not file.is_sidecar:
                return read_embedded_metadata(path).keywords
            sidecar = read_sidecar(path.with_name(path.stem + file.suffix), file.suffix)
            return sidecar.keywords - sidecar.marker.added if sidecar.marker else sidecar.keywords
        return KeywordSet()

    def _observe_file(self, file: MetadataFile) -> FileRecord:
        """Return the state of `file` to record."""
        state, provenance = self._get_state(file), file.provenance or ProvenanceMarker()
        confirmed = state.confirmed & (file.labels | file.removed)
        confirmed |= file.labels if file.is_saved_from_catalog else KeywordSet()
        if provenance.revision != state.revision:
            state = replace(state, checksum=_compute_file_checksum(file), removed_at=0)
            # darktable overwrites a sidecar at every edit, so that a second loss there proves nothing either.
            confirmed |= KeywordSet() if file.is_darktable_sidecar else state.lost & file.labels
        removed_at = state.removed_at
        if file.removed & state.added or (file.removed and not removed_at):
            removed_at = file.get_change_time()
        retracted = find_present_labels(file, state.retracted | file.removed)
        if file.is_darktable_sidecar:
            # darktable's database still has a label that another program, tagloom included, took out of the file.
            missing = (state.added - file.keywords) | file.removed
            retracted |= state.retracted | (missing - file.removed if file.is_saved_by_xmp_core else missing)
        tags_list = _get_tags_list(file)
        if not tags_list and file.marker and file.marker.revision == state.revision:
            tags_list = state.tags_list  # Its size decides whether the missing field counts as a deletion.
        tags_list |= file.other_deleted
        observed = FileRecord(provenance.batches, provenance.preexisting, provenance.carried, provenance.revision)
        observed = replace(observed, checksum=state.checksum, removed_at=removed_at, tags_list=tags_list)
        return replace(observed, confirmed=confirmed, lost=file.lost, retracted=retracted - file.labels)


def _compute_file_checksum(file: MetadataFile) -> str:
    return compute_checksum(file.data)[:32] if file.data else ""


def _get_tags_list(file: MetadataFile) -> KeywordSet:
    return file.get_field_keywords(TAGS_LIST) if file.is_sidecar else KeywordSet()


def _get_rename_stamp(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_ino:x}-{status.st_mtime_ns:x}"
    return ""
