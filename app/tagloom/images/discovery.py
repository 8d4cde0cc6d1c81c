"""Finding the photos in a directory tree, and accounting for every entry that is skipped."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tagloom.errors import ImageError
from tagloom.images.exclusions import IGNORED_REASON, NO_MEDIA_REASON, IgnorePatterns, get_name_exclusion_reason
from tagloom.images.files import escape_path, open_file
from tagloom.images.formats import SIGNATURE_BYTES, match_image_format, match_other_file_type, match_unsupported_format
from tagloom.images.grouping import verify_photo
from tagloom.images.photo import IMAGE_SUFFIXES, RAW_SUFFIXES, SIDECAR_SUFFIXES, Photo, SiblingIndex, split_name

_MAX_EXAMPLE_COUNT = 3
# Backups and video previews hold an image, but are not photos of their own.
_BACKUP_ENDINGS = (".thm", ".lrv", ".bak", ".tmp", "_original", "~")
# Image formats with no signature that `tagloom.images.formats` could match.
_UNSUPPORTED_SUFFIXES = frozenset({".raw", ".pcd", ".pict", ".pct", ".svg", ".svgz", ".wmf", ".emf", ".eip", ".lfp"})
# Directories that an application manages: its previews are not photos, and foreign files can corrupt it.
_LIBRARY_ENDINGS = (
    *(".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary", ".migratedaplibrary", ".apvault"),
    *(".imovielibrary", ".fcpbundle", ".lrdata", ".lrlibrary", ".lrcat-data", ".cocatalog"),
)
_VOC_MASK_DIRECTORIES = frozenset({"SegmentationClass", "SegmentationObject"})
_LIBRARY_NAMES = frozenset({"iphoto library", "ipod photo cache"})
_LIBRARY_REASON = "photo application's library or cache"


@dataclass(slots=True)
class DiscoveryReport:
    """What a run left out, by reason. A skipped directory counts once, whatever it holds."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """The first few paths for each reason."""
    errors: list[tuple[Path, str]] = field(default_factory=list)
    """Each directory that could not be listed, with the cause. The run is incomplete if there is any."""
    excluded: list[Path] = field(default_factory=list)
    """Each file and directory that a rule or a pattern left out, as opposed to one that holds no photo."""

    def add(self, reason: str, path: Path) -> None:
        """Count `path` as left out. `reason` is a singular noun phrase, such as `video`."""
        self.counts[reason] += 1
        if len(self.examples[reason]) < _MAX_EXAMPLE_COUNT:
            self.examples[reason].append(path)

    def exclude(self, reason: str, path: Path) -> None:
        """Count `path` as left out by a rule or a pattern."""
        self.add(reason, path)
        self.excluded.append(path)

    def format_summary(self) -> list[str]:
        """Return one line for each reason, the commonest first; none if nothing was left out."""
        lines = []
        for reason, count in self.counts.most_common():
            names = [escape_path(path) for path in self.examples[reason]] + ["..."] * (count > _MAX_EXAMPLE_COUNT)
            lines.append(f"Left out {count:,} ({reason}): {', '.join(names)}")
        return lines


def find_images(*paths: Path, skipped: DiscoveryReport | None = None) -> Iterator[Path]:
    """Yield the image file of each photo in and under each directory of `paths`, and any other path as it is.

    `skipped` receives what is left out, including the directories that cannot be listed.
    """
    for path in paths:
        if path.is_dir():
            yield from (photo.path for photo in find_photos(path, skipped=skipped))
        else:
            yield path


def find_photos(
    *paths: Path,
    skipped: DiscoveryReport | None = None,
    ignore: IgnorePatterns | None = None,
    enter_libraries: bool = False,
) -> Iterator[Photo]:
    """Yield the photos in and under each directory of `paths`, in a stable order.

    Any other path is taken as a photo whatever it holds, so that the code that opens it reports the fault.

    Args:
        paths: Directories and image files.
        skipped: Receives what is left out, including the directories that cannot be listed.
        ignore: The paths to leave out, relative to each directory of `paths`.
        enter_libraries: Whether to enter directories with a `.nomedia` file, and the library of a photo application,
            which is otherwise left out even if `paths` names it or a part of it.
    """
    skipped = skipped or DiscoveryReport()
    indexes: dict[Path, SiblingIndex] = {}
    for path in paths:
        if path.is_dir():
            yield from _verify_photos(find_candidates(path, skipped, ignore, enter_libraries=enter_libraries))
        elif not enter_libraries and find_enclosing_bundle(path.parent):
            skipped.exclude(_LIBRARY_REASON, path)
        else:
            if path.parent not in indexes:
                names = [entry.name for entry in _list_directory(path.parent, DiscoveryReport())]
                indexes[path.parent] = SiblingIndex(path.parent, names)
            yield _find_photo_of_file(path, indexes[path.parent])


def _verify_photos(candidates: Iterable[Photo]) -> Iterator[Photo]:
    return (photo for candidate in candidates for photo in verify_photo(candidate))


def _find_photo_of_file(path: Path, index: SiblingIndex) -> Photo:
    """Return the photo that has `path` as its raw file or else as its image."""
    if split_name(path.name)[1] in RAW_SUFFIXES:
        for photo in _verify_photos(map(index.make_photo, index.get_siblings(path.name))):
            if photo.raw == path:
                return photo
    return verify_photo(index.make_photo(path.name))[0]


def _is_library(directory: Path) -> bool:
    name = directory.name.lower()
    # Capture One keeps previews and settings in CaptureOne/ beside a session's photos, and in a catalog's Cache/.
    return (
        name.endswith(_LIBRARY_ENDINGS)
        or name in _LIBRARY_NAMES
        or (directory.parent.name.lower() == "captureone" and name.rstrip("0123456789") in {"cache", "settings"})
        or (name == "cache" and any(directory.parent.glob("*.cocatalogdb")))
    )


def find_enclosing_bundle(path: Path) -> Path | None:
    """Return the photo application's library or cache that `path` is, or lies in, following links."""
    real_path = path.resolve()
    return next(filter(_is_library, (real_path, *real_path.parents)), None)


def find_candidates(
    root: Path, skipped: DiscoveryReport, ignore: IgnorePatterns | None = None, *, enter_libraries: bool = False
) -> Iterator[Photo]:
    """Yield the photos under the directory `root` as their names group them, for `verify_photo`. See `find_photos`."""
    if not enter_libraries and find_enclosing_bundle(root):
        skipped.exclude(_LIBRARY_REASON, root)
        return
    real_root = root.resolve()
    pending, visited = deque([(root, real_root)]), set(real_root.parents)
    while pending:
        directory, real_directory = pending.popleft()
        if real_directory in visited:
            skipped.add("link to a parent or to a directory already scanned", directory)
            continue
        visited.add(real_directory)
        entries = _list_directory(directory, skipped)
        # A directory that the user names is scanned whatever its marker says.
        if directory != root and not enter_libraries and any(entry.name == ".nomedia" for entry in entries):
            skipped.exclude(NO_MEDIA_REASON, directory)
            continue
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts) if ignore else ""
        names, ignored_names, subdirectories = [], set(), []
        for entry in entries:
            is_directory = _is_directory(entry)
            if reason := get_name_exclusion_reason(entry.name, is_directory=is_directory):
                skipped.exclude(reason, directory / entry.name)
            elif ignore and ignore.matches(prefix + entry.name):
                skipped.exclude(IGNORED_REASON, directory / entry.name)
                ignored_names.add(entry.name)
            elif not is_directory:
                names.append(entry.name)
            elif entry.name in _VOC_MASK_DIRECTORIES and (directory / "JPEGImages").is_dir():
                skipped.exclude("directory of segmentation masks", directory / entry.name)
            elif not enter_libraries and (find_enclosing_bundle if entry.is_symlink() else _is_library)(Path(entry)):
                skipped.exclude(_LIBRARY_REASON, directory / entry.name)
            elif entry.is_symlink():
                # Links come last, so that a directory that is also linked keeps its real name.
                pending.append((directory / entry.name, Path(entry).resolve()))
            else:
                subdirectories.append((directory / entry.name, real_directory / entry.name))
        pending.extendleft(reversed(subdirectories))
        yield from _select_photos(SiblingIndex(directory, names, ignored_names), directory, names, skipped)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that loops, or that leads through a directory without permission.
        return False


def _list_directory(directory: Path, skipped: DiscoveryReport) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        skipped.errors.append((directory, f"the directory cannot be read: {error.strerror}"))
        skipped.add("unreadable directory", directory)
        return []


def _select_photos(index: SiblingIndex, directory: Path, names: list[str], skipped: DiscoveryReport) -> list[Photo]:
    """Return the photos among the files `names`. Only a file whose name does not tell its type is opened."""
    photos, sidecar_names = [], []
    for name in names:
        suffix = split_name(name)[1]
        if suffix in SIDECAR_SUFFIXES:
            sidecar_names.append(name)
        elif suffix not in IMAGE_SUFFIXES and (reason := _get_skip_reason(directory / name)):
            skipped.add(reason, directory / name)
        else:
            photos.append(index.make_photo(name))
    attached_names = {name for photo in photos for name in photo.sibling_names} if sidecar_names else set()
    for name in sidecar_names:
        if name not in attached_names:
            is_xmp = split_name(name)[1] == ".xmp"
            if reason := "sidecar without a photo" if is_xmp else _get_skip_reason(directory / name):
                skipped.add(reason, directory / name)
            else:
                photos.append(index.make_photo(name))
    raw_names = {photo.raw.name for photo in photos if photo.raw}
    return [photo for photo in photos if photo.path.name not in raw_names] if raw_names else photos


def _get_skip_reason(path: Path) -> str | None:
    """Return why a file without an image suffix is not a photo, or None if its content is an image."""
    if path.name.lower().endswith(_BACKUP_ENDINGS):
        return "backup or video preview"
    try:
        with open_file(path) as stream:
            header = stream.read(SIGNATURE_BYTES)
    except ImageError:
        return "unreadable or special file"
    if match_image_format(header):
        return None
    suffix = split_name(path.name)[1]
    if format_name := match_unsupported_format(header) or (suffix in _UNSUPPORTED_SUFFIXES and suffix[1:].upper()):
        return f"unsupported image format, {format_name}"
    return "video" if match_other_file_type(header) == "a video" else "not an image"
