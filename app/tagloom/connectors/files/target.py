"""A photo's files as a target: its sidecars and, on request, its image files."""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self, cast

from tagloom.atomic_io import STAGING_PREFIX, stage_file
from tagloom.connectors.files.exiftool_writer import ExifTool
from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.photo_tools import ANY_TOOL, TOOLS, DarktableLibrary
from tagloom.connectors.files.planner import FileEdit, PhotoPlanner
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.target import Outcome, TagChange, TagState, TargetItem, TargetOptions
from tagloom.errors import ImageError, MetadataError, StorageError, TagloomError, TooLargeError, UsageError
from tagloom.images import DiscoveryReport, Fingerprint, Photo, escape_path, find_photos, read_image_bytes
from tagloom.images.containers import read_metadata_blocks
from tagloom.images.exclusions import IgnorePatterns
from tagloom.images.files import get_file_stamp
from tagloom.images.photo import fold_name
from tagloom.metadata.fields import KeywordSet
from tagloom.repository import ModelRepository


@dataclass(frozen=True, slots=True)
class FilesItem(TargetItem):
    """A photo, or a path that yields none and the reason why."""

    photo: Photo
    error: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class FilesState(TagState):
    keywords: PhotoKeywords


@dataclass(slots=True, kw_only=True)
class FilesPlan(Outcome):
    keywords: PhotoKeywords
    is_reset: bool = False


class FilesTarget:
    """The photos in and under `paths`, without those that match a pattern in `ignore`. Close it after use.

    Raises:
        UsageError: `options.embed` is set and ExifTool is not installed.
    """

    name = "files"

    def __init__(
        self, paths: Sequence[Path], repository: ModelRepository, options: TargetOptions, *, ignore: Sequence[str] = ()
    ) -> None:
        self.options, self._paths, self._repository, self._ignore = options, paths, repository, IgnorePatterns(ignore)
        self._tool = TOOLS[options.tool] if options.tool else ANY_TOOL
        self._darktable_library = DarktableLibrary(options.darktable_library)
        self._library_path = _format_model_path(repository.path)
        self._resources = ExitStack()
        self._skipped = DiscoveryReport()
        self._identities: dict[Path, str] = {}
        self._stamps: dict[Path, str | None] = {}
        """The stamps of files from before they were read, or from just after they were written."""
        self._planned_paths: set[Path] = set()
        self._swept_directories: set[Path] = set()
        self._counts: Counter[str] = Counter()
        self._indexes = {repository: self._read_index(repository)}
        self._repositories: dict[str | None, ModelRepository] = {None: repository, self._library_path: repository}
        if options.embed:
            self._exiftool  # noqa: B018 - A missing ExifTool ends the run before it starts.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def list_items(self) -> list[FilesItem]:
        # Earlier releases wrote sidecars inside the libraries of photo applications.
        found = find_photos(
            *self._paths, skipped=self._skipped, ignore=self._ignore, enter_libraries=self.options.is_undo
        )
        resolve_directory = cache(Path.resolve)
        photos = {str(resolve_directory(photo.path.parent) / photo.path.name): photo for photo in found}
        items = [FilesItem(key, escape_path(photo.path), photo) for key, photo in photos.items()]
        errors = self._skipped.errors
        if not (items or errors):
            errors = [(path, "no photo to process was found there") for path in self._paths[:1]]
        failures = [FilesItem("", escape_path(path), Photo(path, None, ()), message) for path, message in errors]
        return [*failures, *items]

    def has_item(self, key: str) -> bool:
        return os.path.lexists(key)

    def get_change_token(self, item: FilesItem, identity: str) -> str:
        stamps = [(path.name, self._stamps.pop(path, None) or _get_stamp(path)) for path in _list_files(item.photo)]
        records = self._indexes[self._repository].get_texts(identity)
        return repr((sorted(stamp for stamp in stamps if stamp[1]), records))

    def identify(self, item: FilesItem) -> Fingerprint:
        if item.error:
            raise ImageError(item.error)
        fingerprint = self._repository.identify(item.photo.path)
        self._identities[item.photo.path] = fingerprint.identity
        return fingerprint

    def open_image(self, item: FilesItem) -> Path:
        return item.photo.path

    def read_tags(self, items: Sequence[FilesItem]) -> Iterator[FilesState | TagloomError]:
        self._planned_paths.clear()
        for item in items:
            if item.error or not item.photo.path.is_file():
                yield ImageError(item.error or "there is no such file")
                continue
            self._stamps |= {path: _get_stamp(path) for path in _list_files(item.photo)}
            keywords = self._read_keywords(item.photo, self._repository)
            if (repository := self._find_repository(keywords)) is not self._repository:
                keywords = self._read_keywords(item.photo, repository)
            yield FilesState(
                user=keywords.claimed,
                written=KeywordSet(*(file.labels for file in keywords.files)),
                removed=keywords.get_removed_keywords(),
                uncertain=keywords.uncertain,
                capture=keywords.capture,
                keywords=keywords,
            )

    def plan_change(self, item: FilesItem, state: FilesState, change: TagChange) -> FilesPlan:
        keywords = state.keywords
        plan = FilesPlan(item, keywords=keywords, is_reset=change.is_reset)
        with _catch_errors(plan):
            if change.added and not keywords.identity:
                keywords = plan.keywords = replace(keywords, identity=self._get_identity(item.photo.path))
            planner = PhotoPlanner(keywords, self.options, self._tool, self._library_path)
            planner.plan_change(change)
            # Two photos can share a file, by its name or through a link.
            paths = {edit.file.path.resolve(): edit for edit in planner.edits}
            edits = [edit for path, edit in paths.items() if path not in self._planned_paths]
            for edit in edits:
                self._check_edit(edit, item.photo)
            self._planned_paths |= paths.keys()
            self._count_edits(edits, item.photo)
            plan.edits, plan.notes = [*edits], [*keywords.warnings, *planner.notes]
        return plan

    def apply_plans(self, plans: Sequence[FilesPlan]) -> list[Outcome]:
        """Each file's marker is enough to recover from a kill, so the records are saved once for the batch."""
        try:
            return list(map(self._apply_plan, plans))
        finally:
            for repository, index in self._indexes.items():
                # `write` has checked the library first. `undo` must work with a read-only one.
                with suppress(*([] if os.access(repository.path, os.W_OK) else [StorageError])):
                    if repository.has_library:
                        index.save(repository.library.provenance, is_writer=True)

    def format_notes(self) -> list[str]:
        lines = self._skipped.format_summary()
        if self._counts["ignored"]:
            lines.append(
                f"{self._counts['ignored']:,} photos are not proprietary raw files, so their sidecars do nothing in "
                f"{self.options.tool}. Add --embed to write the labels into the images themselves."
            )
        if self._counts["relabelled"] and not (self.options.dry_run or self.options.is_undo):
            step = self._tool.history_step if self._counts["without history"] else None
            lines.append(step.format(count=self._counts["without history"]) if step else self._tool.next_step)
        return lines

    @cached_property
    def _exiftool(self) -> ExifTool:
        return self._resources.enter_context(closing(ExifTool()))

    def _read_index(self, repository: ModelRepository) -> ProvenanceIndex:
        records = repository.library.provenance.read_records() if repository.has_library else {}
        return ProvenanceIndex(records, self._get_identity)

    def _get_identity(self, path: Path) -> str:
        if path not in self._identities:
            self._identities[path] = self._repository.identify(path).identity
        return self._identities[path]

    def _read_keywords(self, photo: Photo, repository: ModelRepository) -> PhotoKeywords:
        return PhotoKeywords.read(photo, self._indexes[repository], encoding=self.options.encoding)

    def _find_repository(self, keywords: PhotoKeywords) -> ModelRepository:
        """Return the model directory whose records `undo` uses: the one that a marker names, if it still exists."""
        library = next((file.marker.library for file in keywords.files if file.marker and self.options.is_undo), None)
        if library not in self._repositories:
            self._repositories[library] = self._repository
            with suppress(TagloomError, OSError, RuntimeError, ValueError):
                if library and (path := Path(library).expanduser()).resolve() != self._repository.path.resolve():
                    repository = self._resources.enter_context(ModelRepository.open(path))
                    if repository.has_library:  # A marker never causes one to be created.
                        self._indexes[repository] = self._read_index(repository)
                        self._repositories[library] = repository
        return self._repositories[library]

    def _check_edit(self, edit: FileEdit, photo: Photo) -> None:
        path = edit.file.path
        if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise MetadataError(f"{escape_path(path.name)} is read-only")
        # darktable offers to replace its edits with those of a changed sidecar, even if that has none.
        images = (image for image in photo.files if fold_name(f"{image.name}.xmp") == fold_name(path.name))
        if edit.added and not edit.file.is_darktable_sidecar and any(map(self._darktable_library.contains, images)):
            raise MetadataError(
                "darktable keeps its edits only in its database, and a sidecar without them could replace them. "
                "Select the photo in darktable, choose 'write sidecar files', and run this command again"
            )

    def _count_edits(self, edits: list[FileEdit], photo: Photo) -> None:
        self._counts["relabelled"] += any(edit.added or edit.removed for edit in edits)
        self._counts["without history"] += sum(not edit.file.is_darktable_sidecar for edit in edits)
        is_ignored = self._tool.reads_only_raw_sidecars and not photo.has_proprietary_raw
        if is_ignored and any(edit.added for edit in edits) and all(edit.file.is_sidecar for edit in edits):
            self._counts["ignored"] += 1

    def _apply_plan(self, plan: FilesPlan) -> Outcome:
        keywords, outcome = plan.keywords, Outcome(plan.item, notes=plan.notes)
        names = dict.fromkeys(keywords.photo.sibling_names, True)
        with _catch_errors(outcome):
            for edit in cast("list[FileEdit]", plan.edits):
                path = edit.file.path
                self._sweep_directory(path.parent)
                if edit.file.is_sidecar:
                    save_sidecar(path, edit.before, edit.after)
                    names[path.name] = edit.after is not None
                else:
                    self._save_packet(edit, keep_time=keywords.capture.taken_at is None)
                self._stamps[path] = _get_stamp(path)
                outcome.edits.append(edit)
        is_reset = plan.is_reset and keywords.record.removed
        if is_reset and keywords.identity:
            record = replace(keywords.record, removed=KeywordSet())
            self._indexes[self._repository].update(keywords.identity, record, is_kept=True)
        if outcome.edits or is_reset:  # The record is always derived from the files.
            photo = replace(keywords.photo, sibling_names=tuple(name for name, exists in names.items() if exists))
            outcome.item = FilesItem(plan.item.key, plan.item.name, photo)
            for repository in {self._repository, self._find_repository(keywords)}:
                self._read_keywords(photo, repository)
        return outcome

    def _save_packet(self, edit: FileEdit, *, keep_time: bool) -> None:
        """Replace an image's packet. `keep_time` is for a photo that tools date by its modification time."""
        path = edit.file.path
        stamp, status, content = get_file_stamp(path), path.stat(), read_image_bytes(path)
        if next(iter(read_metadata_blocks(content).xmp_packets), None) != edit.before:
            raise _make_conflict_error(path)
        content = self._exiftool.replace_packet(content, edit.after)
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


def _get_stamp(path: Path) -> str | None:
    """A stamp covers the path, and `write` and `sync` must agree on it."""
    return get_file_stamp(path.absolute())


def _list_files(photo: Photo) -> list[Path]:
    return [photo.path.with_name(name) for name in photo.sibling_names]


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
def _catch_errors(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (MetadataError, ImageError, TooLargeError, UsageError) as error:
        outcome.error = str(error)
    except OSError as error:
        outcome.error = f"its files cannot be written: {error.strerror}"


def _make_conflict_error(path: Path) -> MetadataError:
    return MetadataError(f"{escape_path(path.name)} was changed by another program meanwhile, and is left as it is")


def _format_model_path(path: Path) -> str:
    """Return `path` for the marker. Photos get shared, so the home directory, with the user's name, becomes `~`."""
    with suppress(ValueError, RuntimeError):
        return escape_path("~" / path.resolve().relative_to(Path.home()))
    return escape_path(path.resolve())
