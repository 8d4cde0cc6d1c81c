"""A local directory, table or annotation file as a source."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from itertools import islice, takewhile
from pathlib import Path

from tagloom.connectors.examples import Example
from tagloom.connectors.files.provenance import ProvenanceIndex, transfer_records
from tagloom.connectors.reading import READER_VERSION, read_source
from tagloom.connectors.source import (
    ScanRequest,
    Source,
    SourceChanges,
    SourceImage,
    SourceMatch,
    get_file_age,
    get_source_location,
    select_source_images,
)
from tagloom.connectors.target import AnyTarget, TargetOptions
from tagloom.errors import SourceError, TagloomError
from tagloom.images import refresh_fingerprint
from tagloom.images.exclusions import get_name_exclusion_reason
from tagloom.images.files import get_file_stamp
from tagloom.library import ImageRecord, Library, StoredImage, StoredSource
from tagloom.library.legacy import LEGACY_RENDERING
from tagloom.metadata.embedded import read_embedded_metadata
from tagloom.repository import ModelRepository

_SETTLE_SECONDS = 2.0
"""A file that stays unchanged for this long is taken to be completely copied."""
_MIN_MOVED_SHARE, _MIN_COPIED_SHARE = 0.5, 0.9
_COPY_SAMPLE_SIZE = 20


class FilesSource(Source):
    def __init__(self, location: str) -> None:
        self._given_path, self._path = Path(location), Path(location).resolve()
        self.location = str(self._path)

    def connect(self, *, for_writing: bool = False) -> AbstractContextManager[object]:
        if not self._given_path.exists():
            raise SourceError(f"{self.name} does not exist.")
        return nullcontext()

    def scan(self, request: ScanRequest) -> SourceChanges:
        library, options = request.library, request.options
        stamps_by_name: dict[str, dict[Path, str | None]] = {}

        def should_read(name: str, files: Sequence[Path], *labels: object) -> bool:
            # The stamps are taken before the files are read, so that the next scan detects an edit in between.
            stamps = list(map(get_file_stamp, files))
            if is_changed := request.is_changed(name, (READER_VERSION, stamps, labels), files[0]):
                stamps_by_name[name] = dict(zip(files, stamps, strict=True))
            return is_changed

        is_table, table_stamp = not self._path.is_dir(), get_file_stamp(self._path)
        provenance = ProvenanceIndex(library.provenance.read_records(), lambda file: library.identify(file).identity)
        listing = read_source(
            self._given_path,
            tags_from=options.tags_from,
            encoding=options.encoding or None,
            ignore=options.ignore,
            provenance=provenance,
            should_read=should_read,
            progress=request.progress,
        )
        examples, listing.examples = listing.training, []
        if is_table:
            examples = [replace(item, path=Path(os.path.abspath(item.path))) for item in examples]  # noqa: PTH100
            examples = [item for item in examples if should_read(item.id, [item.path], item.labels, item.rejected)]
        changes = SourceChanges(listing, save_records=lambda: provenance.save(library.provenance))
        if request.settle:
            files = [file for item in examples for file in stamps_by_name[item.id]]
            _wait_for_writes([self._path, *files] if is_table else files)
            if is_table and get_file_stamp(self._path) != table_stamp:
                raise SourceError(f"{self.name} is still being written.")
        for example in examples:
            stamps = stamps_by_name[example.id]
            if request.settle and any(get_file_stamp(file) != stamp for file, stamp in stamps.items()):
                changes.waiting_names.add(example.id)
            else:
                changes.images.append(_create_image(example, stamps[example.path], request))
        if changes.images and not is_table:
            from tagloom.connectors.immich.records import remove_immich_labels

            remove_immich_labels(changes.images, library)
        return changes

    def load_image(self, image: SourceImage, request: ScanRequest, scratch_directory: Path) -> Path:
        assert image.path
        image.fingerprint = image.fingerprint or request.library.identify(image.path)
        if not image.is_complete:
            with suppress(TagloomError):  # Decoding reports the cause.
                metadata = read_embedded_metadata(image.path)
                image.capture, image.size = metadata.capture, metadata.size
        return image.path

    def open_target(
        self, repository: ModelRepository, options: TargetOptions, images: Mapping[str, StoredImage]
    ) -> AbstractContextManager[AnyTarget | None]:
        if not self._path.is_dir():
            return nullcontext()  # A table is not a photo tool's collection.
        return open_files_target([os.fsdecode(item.path) for item in images.values() if item.path], repository, options)

    def transfer_records(self, library: Library, old_identity: str, record: ImageRecord) -> None:
        assert record.path
        transfer_records(library.provenance, old_identity, record.fingerprint.identity, record.path)

    def adapt_overrides(self, overrides: Mapping[str, object]) -> Mapping[str, object]:
        return (
            overrides if self._path.is_dir() or overrides.get("tags_from") else {**overrides, "tags_from": "keywords"}
        )

    def find_matches(self, library: Library, sources: Mapping[str, StoredSource]) -> Iterator[SourceMatch]:
        """Yield the source that contains this one, then those from which it may have been moved or copied."""
        local = [
            (stored, FilesSource(get_source_location(stored)))
            for name, stored in sources.items()
            if os.path.isabs(name)  # noqa: PTH117
        ]
        yield from (SourceMatch(stored, other) for stored, other in local if other.contains(self.location))
        get_images = cache(library.sources.get_images)
        for stored, other in local:
            if other.is_missing():
                yield SourceMatch(stored, self, _MIN_MOVED_SHARE)
            elif other._path.is_dir():
                names = islice(select_source_images(stored, get_images()), _COPY_SAMPLE_SIZE)
                found = [(self._path / name).is_file() for name in names]
                if sum(found) > _MIN_MOVED_SHARE * len(found):
                    yield SourceMatch(stored, self, _MIN_COPIED_SHARE)

    def contains(self, name: str) -> bool:
        path = Path(name)
        is_inside = path.is_relative_to(self._path) and path.is_dir()
        return is_inside and all(
            not get_name_exclusion_reason(directory.name, is_directory=True) and not (directory / ".nomedia").exists()
            for directory in takewhile(self._path.__ne__, (path, *path.parents))
        )

    def is_missing(self) -> bool:
        """An unused mount point is an empty directory."""
        try:
            return not self._path.exists() or (self._path.is_dir() and not any(self._path.iterdir()))
        except OSError:
            return False


def open_files_target(
    locations: Sequence[str], repository: ModelRepository, options: TargetOptions, *, ignore: Sequence[str] = ()
) -> AbstractContextManager[AnyTarget]:
    from tagloom.connectors.files.target import FilesTarget  # An idle `sync` writes nothing.

    return FilesTarget(list(map(Path, locations)), repository, options, ignore=ignore)


def _wait_for_writes(paths: Sequence[Path]) -> None:
    if paths:
        time.sleep(min(max(_SETTLE_SECONDS - min(map(get_file_age, paths)), 0), _SETTLE_SECONDS))


def _create_image(example: Example, stamp: str | None, request: ScanRequest) -> SourceImage:
    location = example.id if example.where in {"", example.id} else f"{example.where} ({example.id})"
    image = SourceImage(example.id, location, stamp, example.path, labels=example.labels, rejected=example.rejected)
    image.is_complete, image.capture, image.size = bool(example.capture), example.capture or image.capture, example.size
    with suppress(OSError):
        image.byte_count = example.path.stat().st_size
    if stamp and (stored := request.stored_images.get(example.id)) and stored.stamp == stamp:
        is_legacy = stored.fingerprint.rendering == LEGACY_RENDERING
        image.fingerprint = stored.fingerprint if is_legacy else refresh_fingerprint(stored.fingerprint, example.path)
    return image
