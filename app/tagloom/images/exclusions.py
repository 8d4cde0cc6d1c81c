"""The paths of a share that are not its owner's photos, judged by name: system directories and `--ignore` patterns."""

import glob
import re
from collections.abc import Iterable

from tagloom.images.photo import fold_name

IGNORED_REASON = "matches --ignore"
NO_MEDIA_REASON = "directory with a .nomedia file"

_SNAPSHOT_DIRECTORIES = frozenset(
    # Synology, QNAP, NetApp as Windows sees it, and Time Machine. Those of ZFS and Btrfs are hidden.
    {"#snapshot", "@sharesnap", "@recently-snapshot", "~snapshot", "~snapshots", "~snapshtable", "backups.backupdb"}
)
_SHADOW_COPY = re.compile(r"@gmt-\d{4}\.\d\d\.\d\d-\d\d\.\d\d\.\d\d")
_SYSTEM_DIRECTORIES = frozenset(
    {"@eadir", "@tmp", "@sharebin", "@synologydrive", "@synologydrivesharesync", "#recycle"}  # Synology, Asustor.
    | {"@__thumb", "@transcode", "@recycle"}  # QNAP.
    | {"network recycle bin", "network trash folder", "recycle bin", "temporary items", "__macosx", "lost+found"}
    | {"$recycle.bin", "recycler", "system volume information"}
)
_PARTIAL_ENDINGS = (
    *(".crdownload", ".download", ".opdownload", ".part", ".partial", ".filepart", ".incomplete", ".crswap"),
    *(".!sync", ".!qb", ".!ut", ".bc!", ".aria2", ".fdmdownload", ".lftp-pget-status", "_exiftool_tmp"),
)


def get_name_exclusion_reason(name: str, *, is_directory: bool) -> str | None:
    """Return why a directory entry called `name` is left out with all its content, or None."""
    if name.startswith("."):
        return "hidden file or directory"
    name = name.lower()
    if not is_directory:
        return "partial download" if name.endswith(_PARTIAL_ENDINGS) else None
    if name in _SNAPSHOT_DIRECTORIES or _SHADOW_COPY.fullmatch(name):
        return "snapshot directory"
    if name in _SYSTEM_DIRECTORIES:
        return "thumbnail or recycle directory"
    return "partial download" if name.endswith(".download") else None  # Safari downloads into a directory.


def get_exclusion_reason(relative_path: str) -> str | None:
    """Return why the file at `relative_path`, which has forward slashes, is left out, or None."""
    *directories, name = relative_path.split("/")
    reasons = (get_name_exclusion_reason(directory, is_directory=True) for directory in directories)
    return next(filter(None, reasons), None) or get_name_exclusion_reason(name, is_directory=False)


class IgnorePatterns:
    """Glob patterns for paths relative to a source, in any case and either Unicode form.

    As in `.gitignore`, a pattern with a slash at its start or in its middle is anchored at the source, any other
    matches a name at any depth, and a matching directory takes its content with it.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        expressions = [expression for pattern in patterns for expression in _translate_pattern(pattern)]
        self._expression = re.compile("|".join(expressions)) if expressions else None

    def __bool__(self) -> bool:
        return self._expression is not None

    def matches(self, relative_path: str) -> bool:
        """Return whether `relative_path`, which has forward slashes, or a directory above it matches a pattern."""
        return bool(self._expression and self._expression.match(fold_name(relative_path).lstrip("/") + "/"))


def _translate_pattern(pattern: str) -> list[str]:
    """Return the regular expressions for `pattern` as a glob and as a literal: `[raw] 2024` is a common name."""
    path = fold_name(pattern).replace("\\", "/").rstrip("/")
    if not path:
        return []
    path = path.removeprefix("./").lstrip("/") if "/" in path else f"**/{path}"
    spellings = {path, path.replace("[", "[[]")}
    return [glob.translate(f"{spelling}/**", recursive=True, include_hidden=True, seps="/") for spelling in spellings]
