"""Applying plans to files, and keeping the library's records in step with them."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from tagloom.atomic_io import STAGING_PREFIX, stage_file
from tagloom.connectors.files.exiftool_writer import ExifTool
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.photo_tools import DarktableLibrary, Tool, select_targets
from tagloom.connectors.files.planner import FileChange, KeywordRenamer, PhotoPlan, PlanOptions, plan_undo, plan_write
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.errors import ImageError, MetadataError, StorageError, TooLargeError, UsageError
from tagloom.images import Photo, escape_path, read_image_bytes
from tagloom.images.containers import read_metadata_blocks
from tagloom.images.files import get_file_stamp
from tagloom.metadata.fields import KeywordSet
from tagloom.repository import ModelRepository

# Each file's marker is enough to recover from a kill, so the library's records are saved in batches.
_RECORDS_PER_TRANSACTION = 256


@dataclass(slots=True)
class PhotoResult:
    """The outcome of `write` or `undo` for one photo.

    Attributes:
        photo: The photo.
        changes: The changes that were made, or that a dry run would make. There may be some despite an `error`.
        error: Why the photo could not be processed.
        withheld: The labels that are not written because the user removed them.
        notes: What else the user should know.
    """

    photo: Photo
    changes: list[FileChange] = field(default_factory=list)
    error: str | None = None
    withheld: KeywordSet = field(default_factory=KeywordSet)
    notes: list[str] = field(default_factory=list)


class SidecarWriter:
    """Writes and undoes labels for one model directory. Closing it saves the library's records.

    Args:
        repository: The model directory.
        tool: The photo tool whose sidecars to write; by default those that a photo has.
        embed: Whether to write into the image files that can hold XMP.
        dry_run: Whether to change nothing.
        reset: Whether to forget which labels the user removed.
        encoding: The encoding of EXIF and IPTC text that is not UTF-8.
        rename: Applies the library's renames, merges and deletions to labels written earlier.
        darktable_library: The path of darktable's database, if it is not in a usual location.

    Raises:
        UsageError: `embed` is set and ExifTool is not installed.
    """

    def __init__(
        self,
        repository: ModelRepository,
        *,
        tool: Tool | None = None,
        embed: bool = False,
        dry_run: bool = False,
        reset: bool = False,
        encoding: str | None = None,
        rename: KeywordRenamer | None = None,
        darktable_library: Path | None = None,
    ) -> None:
        self._repository, self._tool, self._embed, self._dry_run = repository, tool, embed, dry_run
        self._options = PlanOptions(tool == "digikam", reset, _format_model_path(repository.path), encoding, rename)
        self._darktable_library = DarktableLibrary(darktable_library)
        records = repository.library.provenance.read_records() if repository.has_library else {}
        self._index = ProvenanceIndex(records, self._identify)
        self._identities: dict[Path, str] = {}
        self._swept_directories: set[Path] = set()
        self._is_library_writable = True
        self._resources = ExitStack()
        self._exiftool: ExifTool | None = None
        if embed:
            self._start_exiftool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._resources:
            self._save_records()

    def check_library(self) -> None:
        """Raise `UsageError` if the library could not record a write. Call this before any file is changed."""
        try:
            if not self._dry_run:
                self._repository.library.provenance.save_records({"probe": None})
        except StorageError as error:
            raise UsageError(
                f"Nothing was written, because the model directory {escape_path(self._repository.path)} cannot record "
                f"which labels are tagloom's. Use a writable copy of it. {error}"
            ) from error

    def get_record_texts(self, identity: str) -> list[str]:
        """Return the stored form of the library's records of the photo `identity`."""
        return self._index.get_texts(identity)

    def read_keywords(self, photo: Photo, identity: str | None = None) -> PhotoKeywords:
        """Read the metadata of `photo`. Pass its `identity`, if it is known, to avoid computing it again."""
        self._identities = {photo.path: identity} if identity else {}
        return PhotoKeywords.read(photo, self._index, encoding=self._options.encoding)

    def write(self, keywords: PhotoKeywords, labels: KeywordSet, rejected: KeywordSet) -> PhotoResult:
        """Add `labels` to the photo of `keywords`, and take back those of tagloom's labels that are `rejected`."""
        photo, result = keywords.photo, PhotoResult(keywords.photo)
        with _catch_errors(result):
            if not keywords.identity and labels:
                keywords = replace(keywords, identity=self._identify(photo.path))
            targets = select_targets(photo, self._tool, embed=self._embed)
            plan = plan_write(keywords, labels, rejected, targets, self._options)
            self._check_darktable_library(keywords, plan)
            self._apply_plan(keywords, plan, result)
        return result

    def undo(self, keywords: PhotoKeywords) -> PhotoResult:
        """Take out everything that tagloom provably wrote to the files of the photo of `keywords`."""
        result = PhotoResult(keywords.photo)
        with _catch_errors(result):
            self._apply_plan(keywords, plan_undo(keywords, self._options), result)
        return result

    def _identify(self, path: Path) -> str:
        return self._identities.get(path) or self._repository.identify(path).identity

    def _start_exiftool(self) -> ExifTool:
        if self._exiftool is None:
            self._exiftool = ExifTool()
            self._resources.callback(self._exiftool.close)
        return self._exiftool

    def _check_darktable_library(self, keywords: PhotoKeywords, plan: PhotoPlan) -> None:
        """darktable offers to replace its edits with those of a changed sidecar, even if that has none."""
        safe_paths = {sidecar.path for sidecar in keywords.sidecars if sidecar.is_darktable_sidecar}
        for change in plan.changes:
            image = change.path.with_suffix("")
            is_unsafe = change.added and change.path not in safe_paths and image in keywords.photo.files
            if is_unsafe and self._darktable_library.contains(image):
                raise MetadataError(
                    "darktable keeps its edits only in its database, and a sidecar without them could replace them. "
                    "Select the photo in darktable, choose 'write sidecar files', and run this command again"
                )

    def _apply_plan(self, keywords: PhotoKeywords, plan: PhotoPlan, result: PhotoResult) -> None:
        result.withheld, result.notes = plan.withheld, [*keywords.warnings, *plan.notes]
        for change in plan.changes:
            _check_writable(change.path)
        if self._dry_run:
            result.changes = plan.changes
            return
        try:
            for change in plan.changes:
                self._sweep_directory(change.path.parent)
                if change.is_embedded:
                    self._save_packet(change, keep_time=keywords.capture.taken_at is None)
                else:
                    save_sidecar(change.path, change.before, change.after)
                result.changes.append(change)
        finally:
            self.update_record(keywords, result.changes)

    def update_record(self, keywords: PhotoKeywords, changes: list[FileChange]) -> None:
        """Derive the record of the photo of `keywords` from its files as they are after `changes`."""
        is_reset = self._options.reset and keywords.record.removed
        if is_reset and keywords.identity:
            self._index.update(keywords.identity, replace(keywords.record, removed=KeywordSet()), is_kept=True)
        if changes or is_reset:
            self.read_keywords(_update_siblings(keywords.photo, changes), keywords.identity)
        if self._index.change_count >= _RECORDS_PER_TRANSACTION:
            self._save_records()

    def _save_records(self) -> None:
        if not self._dry_run and self._is_library_writable and self._repository.has_library:
            try:
                self._index.save(self._repository.library.provenance, is_writer=True)
            except StorageError:
                # `write` has checked the library first. `undo` must work with a read-only one.
                if os.access(self._repository.path, os.W_OK):
                    raise
                self._is_library_writable = False

    def _save_packet(self, change: FileChange, *, keep_time: bool) -> None:
        """Replace an image's packet. `keep_time` is for a photo that tools date by its modification time."""
        path = change.path
        stamp, status, content = get_file_stamp(path), path.stat(), read_image_bytes(path)
        if next(iter(read_metadata_blocks(content).xmp_packets), None) != change.before:
            raise _make_conflict_error(path)
        content = self._start_exiftool().replace_packet(content, change.after)
        with stage_file(path) as staging_path:
            staging_path.write_bytes(content)
            if get_file_stamp(path) != stamp:
                raise _make_conflict_error(path)
        if keep_time:
            with suppress(PermissionError):
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _sweep_directory(self, directory: Path) -> None:
        """Delete the staging files of a killed run. A concurrent run only reports the one file that it loses."""
        if directory not in self._swept_directories:
            self._swept_directories.add(directory)
            for path in directory.glob(STAGING_PREFIX + "[0-9a-f]" * 16 + ".*"):
                with suppress(OSError):
                    path.unlink()


def _update_siblings(photo: Photo, changes: list[FileChange]) -> Photo:
    """Return `photo` with the sidecars that exist after `changes`."""
    names = dict.fromkeys(photo.sibling_names, True)
    names |= {change.path.name: change.after is not None for change in changes if not change.is_embedded}
    return replace(photo, sibling_names=tuple(name for name, exists in names.items() if exists))


def save_sidecar(path: Path, before: bytes | None, after: bytes | None) -> None:
    """Atomically replace the sidecar `path` with `after`, if it still equals `before`. None stands for no file.

    Raises:
        MetadataError: The sidecar has changed. It is then left as it is.
    """

    def check_unchanged() -> None:
        # Editors take no lock, so this runs as late as possible.
        if (path.read_bytes() if path.exists() else None) != before:
            raise _make_conflict_error(path)

    if after is None:
        check_unchanged()
        path.unlink()
        return
    with stage_file(path, mode=None) as staging_path:
        staging_path.write_bytes(after)
        check_unchanged()


@contextmanager
def _catch_errors(result: PhotoResult) -> Iterator[None]:
    try:
        yield
    except (MetadataError, ImageError, TooLargeError, UsageError) as error:
        result.error = str(error)
    except OSError as error:
        result.error = f"its files cannot be written: {error.strerror}"


def _check_writable(path: Path) -> None:
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise MetadataError(f"{escape_path(path.name)} is read-only")


def _make_conflict_error(path: Path) -> MetadataError:
    return MetadataError(f"{escape_path(path.name)} was changed by another program meanwhile, and is left as it is")


def _format_model_path(path: Path) -> str:
    """Return `path` for the marker. Photos get shared, so the home directory, with the user's name, becomes `~`."""
    with suppress(ValueError, RuntimeError):
        return escape_path("~" / path.resolve().relative_to(Path.home()))
    return escape_path(path.resolve())
