"""The annotation files of a data set that is given as a directory: Pascal VOC, YOLO, and a table beside the images."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import starmap
from pathlib import Path

from tagloom.connectors.examples import Example, SourceListing
from tagloom.connectors.label_lists import decode_text, read_file_bytes
from tagloom.connectors.splits import parse_split
from tagloom.connectors.tables import yolo
from tagloom.connectors.tables.list_files import read_list_file
from tagloom.connectors.tables.listing import merge_examples
from tagloom.connectors.tables.voc import read_voc_labels
from tagloom.errors import SourceError
from tagloom.images import Photo, escape_path
from tagloom.images.photo import fold_name, split_name
from tagloom.labels import Label

ANNOTATION_SUFFIXES = frozenset({".xml", ".txt", ".names", ".yaml", ".yml", ".csv", ".json", ".jsonl", ".parquet"})

_HUGGING_FACE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_TABLE_NAMES = (*_HUGGING_FACE_NAMES, "_classes.csv", "_annotations.csv", "_annotations.coco.json")
"""The last three are Roboflow's."""
_CLASS_FILE_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names")
_ANNOTATION_DIRECTORY_NAMES = ("labels", "Annotations", "annotations", "xmls")

type _Files = dict[str, Path]
"""The files of one directory, by folded name."""


class DataSetError(SourceError):
    """A file that many photos depend on is missing or unreadable, so the whole source is refused."""


@dataclass(frozen=True, slots=True)
class AnnotationFiles:
    """The files that annotate one photo."""

    voc: Path | None = None
    boxes: Path | None = None
    """A text file that may hold YOLO boxes."""
    classes: Path | None = None
    """The class names of `boxes`."""
    table: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.voc, self.boxes, self.classes, self.table) if path]


@dataclass(frozen=True, slots=True)
class _Layout:
    """What the photos of one directory share."""

    table: Path | None = None
    classes: Path | None = None
    parallel_files: _Files = field(default_factory=dict)
    """The files in `labels/` or `Annotations/`, if the photos are in `images/` or `JPEGImages/`."""
    test_stems: frozenset[str] = frozenset()


class AnnotationReader:
    """Finds and reads the annotations of the photos under a directory.

    Args:
        root: The resolved directory.
        other_paths: The files under `root` with `ANNOTATION_SUFFIXES` that are not sidecars. With these at hand, a
            directory without annotations costs no system call.
        encoding: The encoding of text files.
        listing: Receives the problems of a table.
    """

    def __init__(self, root: Path, other_paths: Iterable[Path], encoding: str | None, listing: SourceListing) -> None:
        self._root, self._encoding, self._listing = root, encoding, listing
        self.used_paths: set[Path] = set()
        """The files that annotate a photo for which `find_files` was called."""
        self._files_by_directory: dict[Path, _Files] = defaultdict(dict)
        for path in other_paths:
            self._files_by_directory[path.parent][fold_name(path.name)] = path
        # The source may be a part of a data set, such as `images/train`, whose other files are above it.
        self._top = root
        while self._top.name.lower() in yolo.IMAGE_DIRECTORY_NAMES or parse_split(self._top.name):
            self._top = self._top.parent
        self._has_layouts = self._top != root or any(starmap(_may_define_layout, self._files_by_directory.items()))
        self._get_layout = cache(self._find_layout)
        self._get_class_names = cache(self._read_class_names)
        self._get_table = cache(self._read_table)

    def find_files(self, photo: Photo) -> AnnotationFiles | None:
        """Return the files that annotate `photo`, without opening them, or None if there are none."""
        has_xml = ".xml" in "".join(photo.sibling_names).lower()
        voc = next(iter(photo.find_sidecars(".xml")), None) if has_xml else None
        if not self._has_layouts or not (layout := self._get_layout(str(photo.path).rpartition(os.sep)[0])):
            return AnnotationFiles(voc) if voc else None
        stem = fold_name(split_name(photo.path.name)[0])
        boxes = layout.parallel_files.get(f"{stem}.txt")
        if layout.classes and not boxes:
            boxes = next(iter(photo.find_sidecars(".txt")), None)
        voc = voc or layout.parallel_files.get(f"{stem}.xml")
        files = AnnotationFiles(voc, boxes, layout.classes if boxes else None, layout.table)
        self.used_paths.update(files.paths)
        return files

    def is_test_photo(self, photo: Photo) -> bool:
        """Return whether VOC's `ImageSets/Main/test.txt` lists `photo`."""
        layout = self._get_layout(str(photo.path).rpartition(os.sep)[0])
        return layout is not None and photo.path.stem in layout.test_stems

    def add_annotations(self, example: Example, files: AnnotationFiles) -> tuple[Example, list[str]]:
        """Return `example` with the labels in `files`, and why any of them is unreadable. Raises `DataSetError`."""
        errors = []
        if files.table and (row := self._get_table(files.table).get(str(example.path))):
            example = merge_examples(replace(example, split="test") if row.split == "test" else example, row)
        for path in filter(None, (files.voc, files.boxes)):
            try:
                is_voc = path == files.voc
                labels = read_voc_labels(path, self._encoding) if is_voc else self._read_boxes(path, files, example)
                example = merge_examples(example, replace(example, labels=labels))
            except DataSetError:
                raise
            except SourceError as error:
                errors.append(f"its annotation file {escape_path(path.name)}: {error}")
        return example, errors

    def _read_boxes(self, path: Path, files: AnnotationFiles, example: Example) -> tuple[Label, ...]:
        text = yolo.read_yolo_text(path, self._encoding)
        may_be_caption = files.classes is None or path.parent == example.path.parent
        if not text.strip() or (may_be_caption and not yolo.has_boxes(text)):
            return ()
        if files.classes is None:
            raise make_missing_classes_error(path)
        return yolo.parse_boxes(text, self._get_class_names(files.classes))

    def _read_class_names(self, path: Path) -> dict[int, str]:
        try:
            return yolo.read_class_names(path, self._encoding)
        except SourceError as error:
            raise DataSetError(f"{escape_path(path)}: {error}") from error

    def _read_table(self, path: Path) -> dict[str, Example]:
        """Return the rows of the table at `path` by the path of their image."""
        name = escape_path(os.path.relpath(path, self._root))
        try:
            if path.name.lower() in _HUGGING_FACE_NAMES and b"file_name" not in read_file_bytes(path).replace(
                b"\0", b""
            ):
                self._listing.problems.append(f"{name} is not read, because it has no column file_name")
                return {}
            table = read_list_file(path, self._encoding)
        except SourceError as error:
            raise DataSetError(f"{escape_path(path)}: {error}") from error
        self._listing.problems += [f"{name}: {problem}" for problem in table.problems]
        rows: dict[str, Example] = {}
        unreadable_ids = set(table.unreadable)
        for row in table.examples:
            key = os.path.normpath(row.path)
            rows[key] = merge_examples(rows[key], row) if key in rows else row
            if not row.path.is_file():
                self._listing.problems.append(f"{name}: {row.where}: there is no file {escape_path(row.path)}")
            elif row.id in unreadable_ids:
                self._listing.unreadable.append(escape_path(Path(os.path.relpath(key, self._root)).as_posix()))
        return rows

    def _find_layout(self, directory_name: str) -> _Layout | None:
        directory = Path(directory_name + os.sep)
        ancestors = [directory, *directory.parents][: len(directory.parts) - len(self._top.parts) + 1]
        parallel_directories = [
            parallel
            for name in _ANNOTATION_DIRECTORY_NAMES
            if (parallel := yolo.get_parallel_directory(directory, name)) and self._get_files(parallel)
        ]
        # labelImg saves `classes.txt` with the boxes.
        classes = self._find_file([*ancestors, *parallel_directories], _CLASS_FILE_NAMES)
        if parallel_directories and not classes:
            names = [name for ancestor in ancestors for name in self._get_files(ancestor)]
            classes = self._find_file(ancestors, [name for name in names if name.endswith(yolo.YAML_SUFFIXES)])
        layout = _Layout(
            self._find_file(ancestors, _TABLE_NAMES),
            classes,
            {name: path for parallel in parallel_directories for name, path in self._get_files(parallel).items()},
            self._read_test_stems(directory.parent / "ImageSets/Main") if parallel_directories else frozenset(),
        )
        return None if layout == _Layout() else layout

    def _read_test_stems(self, directory: Path) -> frozenset[str]:
        files = self._get_files(directory)
        self.used_paths.update(files.values())
        try:
            text = decode_text(read_file_bytes(files["test.txt"]), self._encoding) if "test.txt" in files else ""
        except SourceError as error:
            raise DataSetError(f"{escape_path(files['test.txt'])}: {error}") from error
        return frozenset(map(str.strip, text.splitlines()))

    def _find_file(self, directories: Sequence[Path], names: Sequence[str]) -> Path | None:
        paths = (self._get_files(directory).get(name) for directory in directories for name in names)
        return next(filter(None, paths), None)

    def _get_files(self, directory: Path) -> _Files:
        if directory not in self._files_by_directory:
            files = self._files_by_directory[directory]
            if directory.is_relative_to(self._top) and not directory.is_relative_to(self._root):
                with suppress(OSError):
                    files |= {fold_name(path.name): path for path in directory.iterdir()}
        return self._files_by_directory[directory]


def _may_define_layout(directory: Path, files: _Files) -> bool:
    has_known_name = not files.keys().isdisjoint((*_TABLE_NAMES, *_CLASS_FILE_NAMES))
    return has_known_name or not set(directory.parts).isdisjoint(_ANNOTATION_DIRECTORY_NAMES)


def make_missing_classes_error(path: Path) -> DataSetError:
    """Return the error for the YOLO boxes at `path`, whose classes have no names."""
    return DataSetError(
        f"{escape_path(path)} holds YOLO boxes, and no classes.txt or data.yaml names their classes. Put one beside "
        "the images, or in a directory above them within the source"
    )
