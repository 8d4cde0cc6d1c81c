"""Which files of a directory belong to one photo, judged by their names alone."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

RAW_SUFFIXES = frozenset(
    f".{suffix}"
    for names in (
        "3fr arw cr2 cr3 crw dcr dng erf fff iiq k25 kdc mef mos",
        "mrw nef nrw orf pef raf rw2 rwl sr2 srf srw x3f",
    )
    for suffix in names.split()
)
CAMERA_SUFFIXES = frozenset({".jpg", ".jpeg", ".heic", ".heif", ".hif"})
"""The formats that a camera saves beside a raw file."""
IMAGE_SUFFIXES = (
    RAW_SUFFIXES
    | CAMERA_SUFFIXES
    | {".png", ".tif", ".tiff", ".webp", ".avif", ".gif", ".bmp", ".mpo", ".jxl", ".jp2", ".psd", ".psb"}
)
SIDECAR_SUFFIXES = frozenset({".xmp", ".txt", ".xml"})
PROPRIETARY_RAW_SUFFIXES = RAW_SUFFIXES - {".dng"}

# A Pixel phone names the two files of a shot NAME.RAW-01.COVER.jpg (or .MP.COVER) and NAME.RAW-02.ORIGINAL.dng.
_PIXEL_ROLE = re.compile(r"(?<=\.RAW-)\d\d(\.MP)?\.(COVER|ORIGINAL)$")
# darktable keeps each duplicate of NAME.EXT in NAME_01.EXT.xmp, NAME_02.EXT.xmp and so on.
_VERSION_SIDECAR = re.compile(r"(.+)_\d\d(\.[^.]+)\.xmp", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Photo:
    """One photo: an image file and, if the camera saved both, its raw file."""

    path: Path
    raw: Path | None
    sibling_names: tuple[str, ...]
    """The names of all the files in its directory that share its stem, such as sidecars, itself included."""
    short_sidecar_owner: str | None = None
    """The suffix of the sibling that `photo.xmp` declares as its subject. `verify_photo` sets it."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,) if self.raw is None else (self.path, self.raw)

    @property
    def has_proprietary_raw(self) -> bool:
        """Editors keep the metadata of such a file in `photo.xmp`, and embed it in any other kind of file."""
        return any(_is_proprietary_raw(path.name) for path in self.files)

    @property
    def conflicting_names(self) -> list[str]:
        """The names of the other photos that `photo.xmp` could describe."""
        own_names = {path.name for path in self.files}
        return [name for name in self.sibling_names if split_name(name)[1] in IMAGE_SUFFIXES and name not in own_names]

    @property
    def sibling_suffixes(self) -> set[str]:
        return {split_name(name)[1] for name in self.sibling_names}

    @property
    def has_namesakes(self) -> bool:
        """Whether a file other than `path` and the sidecars shares its stem, such as a raw file or a video."""
        names = self.sibling_names
        return len(names) > 1 and sum(split_name(name)[1] not in SIDECAR_SUFFIXES for name in names) > 1

    @property
    def owns_short_sidecar(self) -> bool:
        """Whether `photo.xmp` describes this photo and no other file, so that its labels may be written there."""
        if self.short_sidecar_owner:
            return any(split_name(path.name)[1] == self.short_sidecar_owner for path in self.files)
        return self.has_proprietary_raw or not self.conflicting_names

    def _reads_short_sidecar(self) -> bool:
        """Photos may share a `photo.xmp`, but that of a raw file does not describe the `photo.tif` exported from it."""
        is_claimed = self.short_sidecar_owner or any(map(_is_proprietary_raw, self.conflicting_names))
        return not is_claimed or self.owns_short_sidecar

    def find_sibling(self, name: str) -> Path | None:
        """Return the sibling called `name`, in any case and either Unicode form. An exact match comes first."""
        sibling_name = self._find_sibling_name(name)
        return self.path.with_name(sibling_name) if sibling_name else None

    def _find_sibling_name(self, name: str) -> str | None:
        if name in self.sibling_names:
            return name
        return next((sibling for sibling in self.sibling_names if fold_name(sibling) == fold_name(name)), None)

    def find_sidecars(self, suffix: str) -> list[Path]:
        """Return the existing sidecars with `suffix`.

        For `.xmp` these are, in order: `photo.jpg.xmp`, `photo.cr2.xmp`, `photo.xmp` and the version sidecars.
        """
        # The usual cases return early, because a scan of unchanged files does little else.
        candidates = [name for name in self.sibling_names if name.lower().endswith(suffix)]
        if not candidates:
            return []
        if candidates == [self.path.name + suffix]:
            return [self.path.with_name(candidates[0])]
        names = [path.name + suffix for path in self.files]
        if suffix != ".xmp" or self._reads_short_sidecar():
            names += [split_name(path.name)[0] + suffix for path in self.files]
        sidecars = [self.path.with_name(name) for name in dict.fromkeys(map(self._find_sibling_name, names)) if name]
        return (
            sidecars + self.find_version_sidecars()
            if suffix == ".xmp" and len(sidecars) < len(candidates)
            else sidecars
        )

    def find_version_sidecars(self) -> list[Path]:
        """Return the sidecars of darktable's duplicates of this photo, such as `photo_01.jpg.xmp`."""
        own_names = [_compose_name(path.name) for path in self.files]
        return [self.path.with_name(name) for name in self.sibling_names if _get_versioned_name(name) in own_names]


def fold_name(name: str) -> str:
    """Return the form in which file names compare equal whatever their case and Unicode form."""
    return _compose_name(name).lower()


def _compose_name(name: str) -> str:
    """macOS decomposes the accents in a file name, and other systems compose them."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def split_name(name: str) -> tuple[str, str]:
    """Return the stem and the lower-case suffix of a file name."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem else (name, "")


def _is_proprietary_raw(name: str) -> bool:
    return split_name(name)[1] in PROPRIETARY_RAW_SUFFIXES


def _get_versioned_name(name: str) -> str | None:
    """Return `photo.jpg` for `photo_01.jpg.xmp`."""
    match = _VERSION_SIDECAR.fullmatch(name)
    return _compose_name(match[1] + match[2]) if match else None


def _get_group_key(stem: str) -> str:
    return _compose_name(_PIXEL_ROLE.sub("", stem) if ".RAW-" in stem else stem)


class SiblingIndex:
    """The file names of one directory, grouped by stem.

    A file in `ignored_names` is no photo's raw file, but stays a sibling: a writer must see every existing sidecar, and
    every file that a `photo.xmp` may describe.
    """

    def __init__(self, directory: Path, names: list[str], ignored_names: Collection[str] = ()) -> None:
        # `with_name` reuses the parsed directory, and parsing each path anew would dominate an idle scan.
        self._create_path, self._ignored_names = (directory / "_").with_name, ignored_names
        names = sorted([*names, *ignored_names]) if ignored_names else names
        self._groups: dict[str, list[str]] = defaultdict(list)
        existing_names = set(map(_compose_name, names))
        for name in names:
            stem, suffix = split_name(name)
            self._groups[_get_group_key(stem)].append(name)
            # `a.jpg.xmp` is under both `a.jpg` and `a`: it may belong to `a.jpg.png` or to `a.jpg`.
            if suffix in SIDECAR_SUFFIXES and "." in stem[1:]:
                image_name = stem if _compose_name(stem) in existing_names else _get_versioned_name(name) or stem
                image_name = image_name if image_name in existing_names else stem
                self._groups[_get_group_key(split_name(image_name)[0])].append(name)

    def get_siblings(self, name: str) -> list[str]:
        return self._groups.get(_get_group_key(split_name(name)[0]), [])

    def make_photo(self, name: str) -> Photo:
        """Return the photo whose image file is `name`. Its `raw` is a candidate until `verify_photo` confirms it."""
        siblings, raw = self.get_siblings(name), None
        if len(siblings) > 1 and split_name(name)[1] in CAMERA_SUFFIXES:
            raw_names = (other for other in siblings if split_name(other)[1] in RAW_SUFFIXES)
            raw = next((self._create_path(other) for other in raw_names if other not in self._ignored_names), None)
        return Photo(self._create_path(name), raw, tuple(siblings))
