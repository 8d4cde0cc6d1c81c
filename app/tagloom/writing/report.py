"""What `write` and `undo` tell the user."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tagloom.connectors.files.attribution import DARKTABLE
from tagloom.connectors.files.photo_tools import DARKTABLE_IMPORT_STEP, NEXT_STEPS, Tool
from tagloom.connectors.files.planner import format_keywords
from tagloom.connectors.files.target import PhotoResult
from tagloom.images import DiscoveryReport, Photo, escape_path, find_photos

_MAX_EXAMPLE_COUNT = 3


@dataclass(slots=True)
class RunReport:
    """Prints a line for each changed file, note and failure, and counts them for the summary.

    Attributes:
        print_result: Prints to standard output.
        print_warning: Prints to standard error.
        dry_run: Whether the changes are only planned.
        tool: The photo tool that the run writes for.
    """

    print_result: Callable[[str], None]
    print_warning: Callable[[str], None]
    dry_run: bool = False
    tool: Tool | None = None
    changed_count: int = 0
    added_count: int = 0
    removed_count: int = 0
    failure_count: int = 0
    _embedded_count: int = 0
    _without_history_count: int = 0
    _skipped: DiscoveryReport = field(default_factory=DiscoveryReport)
    _ignored_formats: Counter[str] = field(default_factory=Counter)
    _withheld: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def find_photos(self, paths: Iterable[Path], *, enter_libraries: bool = False) -> list[Photo]:
        """Return each photo under `paths` once, and report the directories that cannot be read."""
        paths = list(paths)
        photos = list(find_photos(*paths, skipped=self._skipped, enter_libraries=enter_libraries))
        directories = {directory: directory.resolve() for directory in {photo.path.parent for photo in photos}}
        photos = list({(directories[photo.path.parent], photo.path.name): photo for photo in photos}.values())
        for path, message in self._skipped.errors:
            self._add_failure(path, message)
        if paths and not photos and not self.failure_count:
            self._add_failure(paths[0], "no photo to process was found there")
        return photos

    def add(self, result: PhotoResult) -> None:
        """Print and count the outcome for one photo."""
        photo = result.photo
        is_ignored = self.tool == "lightroom" and not photo.has_proprietary_raw
        is_ignored = is_ignored and not any(change.is_embedded for change in result.changes)
        is_ignored = is_ignored and any(change.added for change in result.changes)
        if is_ignored:
            self._ignored_formats[escape_path(photo.path.suffix[1:]).upper() or "other"] += 1
        for change in result.changes:
            self.changed_count += 1
            self.added_count += len(change.added)
            self.removed_count += len(change.removed)
            self._embedded_count += change.is_embedded
            self._without_history_count += DARKTABLE.strip("{}").encode() not in (change.before or b"")
            labels = ", ".join(filter(None, [format_keywords(change.added, "+"), format_keywords(change.removed, "-")]))
            suffix = f"  (Lightroom ignores the sidecar of {escape_path(photo.path.name)})" if is_ignored else ""
            self.print_result(f"{escape_path(change.path)}: {labels or 'no label added or removed'}{suffix}")
        for label in result.withheld:
            self._withheld["|".join(label)].append(photo.path)
        for note in result.notes:
            self.print_warning(f"{escape_path(photo.path)}: {note}")
        if result.error:
            self._add_failure(photo.path, result.error)

    def format_summary(self) -> list[str]:
        """Return the lines that end a run: the counts, the withheld labels, and what was left out."""
        counts = f"Sidecars changed: {self.changed_count - self._embedded_count:,}. "
        counts += f"Images changed: {self._embedded_count:,}. " * bool(self._embedded_count)
        counts += f"Labels added: {self.added_count:,}, removed: {self.removed_count:,}."
        counts += f" Failed: {self.failure_count:,}." * bool(self.failure_count)
        lines = [counts + " This was a dry run: no file was changed." * self.dry_run]
        if self._withheld:
            lines.append("Withheld, because you removed them from these photos (--reset-removed writes them again):")
        for label, paths in sorted(self._withheld.items()):
            names = ", ".join(map(escape_path, paths[:_MAX_EXAMPLE_COUNT]))
            surplus = len(paths) - _MAX_EXAMPLE_COUNT
            lines.append(f"  {label}: {names}" + f" and {surplus:,} more" * (surplus > 0))
        return lines + self._skipped.format_summary()

    def format_next_steps(self) -> list[str]:
        """Return what the user must do in the photo tool after `write`."""
        lines = []
        if self._ignored_formats:
            formats = ", ".join(f"{count:,} {name}" for name, count in self._ignored_formats.most_common())
            lines.append(
                f"Lightroom reads sidecars only for proprietary raw files, and will ignore those marked above "
                f"({formats}). Add --embed to write the labels into the images themselves."
            )
        if self.added_count + self.removed_count and not self.dry_run:
            is_history_missing = self.tool == "darktable" and self._without_history_count
            next_step = DARKTABLE_IMPORT_STEP.format(count=self._without_history_count)
            lines.append(next_step if is_history_missing else NEXT_STEPS[self.tool])
        return lines

    def _add_failure(self, path: Path, message: str) -> None:
        self.failure_count += 1
        self.print_warning(f"{escape_path(path)}: {message}")
