"""Comparing a source with the library. A scan reads the labels of changed images only, and decodes nothing."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tagloom.connectors.examples import Example
from tagloom.connectors.reading import read_source
from tagloom.cpus import get_cpu_count
from tagloom.errors import ImageError, SourceError, TagloomError, TooLargeError, UsageError
from tagloom.images import DiscoveryReport, Fingerprint
from tagloom.images.files import get_file_stamp
from tagloom.integrations.immich_provenance import ImmichProvenance
from tagloom.labels import Label
from tagloom.library import ImageRecord, Library, StoredImage, StoredSource, validate_id
from tagloom.metadata.embedded import EmbeddedMetadata, read_embedded_metadata
from tagloom.metadata.fields import KeywordSet
from tagloom.metadata.provenance import ProvenanceIndex
from tagloom.metadata.selection import select_labels
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom_training.pipeline.settings import SourceOptions

UNIDENTIFIED = Fingerprint("", "")
WAITING_STATE_KEY = "waiting"

_SETTLE_SECONDS = 2.0
"""A file that stays unchanged for this long is taken to be completely copied."""


@dataclass(slots=True)
class ScannedImage:
    """An image that is new or may have changed. Its fingerprint is `UNIDENTIFIED` until its file has been read."""

    record: ImageRecord
    location: str
    """How a message names it: its path within the source, or its row."""
    needs_metadata: bool = False
    """Whether its capture metadata and size are still to be read from its file."""
    error: ImageError | TooLargeError | None = None


@dataclass
class SourceScan:
    """The differences between one source and the library. A stored image that it does not list is gone."""

    name: str
    options: SourceOptions
    source: StoredSource | None
    """The stored source that this one is, possibly under another name."""
    stored_images: Mapping[str, StoredImage]
    """Every image of the library, by id."""
    take_over: bool
    """Whether images that another source holds move to this one."""
    settle: bool
    """Whether to wait for files that are being written, and to leave those that still change for a later scan."""
    changed: list[ScannedImage] = field(default_factory=list)
    unchanged_ids: set[str] = field(default_factory=set)
    waiting_ids: set[str] = field(default_factory=set)
    """Files that are still being written, and assets without a preview."""
    unreadable_prefixes: tuple[str, ...] = ()
    """The ids, or their beginnings, for which an error hides the source's present state."""
    problems: list[str] = field(default_factory=list)
    skipped: DiscoveryReport = field(default_factory=DiscoveryReport)
    skipped_count: int = 0
    """The listed images that are left out, as opposed to the other files in `skipped`."""
    state: dict[str, Any] = field(default_factory=dict)
    """What to add to the source's stored state when the import has finished."""
    provenance: ProvenanceIndex | None = None
    """The records of `write`, with the moves and removals that reading the keywords revealed."""
    download_image: Callable[[str], bytes] | None = None
    """Given an id, the image's file. None if the images are local files."""

    @property
    def number(self) -> int:
        """The number of the stored source, or -1."""
        return self.source.number if self.source else -1

    @property
    def previous_state(self) -> Mapping[str, Any]:
        return self.source.state if self.source else {}

    @property
    def previous_waiting_ids(self) -> list[str]:
        return list(self.previous_state.get(WAITING_STATE_KEY, ()))

    @cached_property
    def other_images(self) -> dict[str, StoredImage]:
        """The images that other sources hold, by id."""
        excluded = {None, self.number}
        return {id: image for id, image in self.stored_images.items() if image.source not in excluded}

    @cached_property
    def _other_paths(self) -> set[bytes | None]:
        return {image.path for image in self.other_images.values()}

    @cached_property
    def _options_text(self) -> str:
        return repr(self.options.to_stored())

    def get_own_image(self, id: str) -> StoredImage | None:
        image = self.stored_images.get(id)
        return image if image and image.source == self.number else None

    def compute_source_stamp(self, *inputs: object) -> str:
        """Return a hash of the options and of `inputs`, which together determine an image's labels."""
        return hashlib.blake2b(f"{self._options_text}{inputs!a}".encode(), digest_size=12).hexdigest()

    def needs_import(self, id: str, source_stamp: str, path: Path | None = None) -> bool:
        """Return whether the listed image `id` must be read. If not, account for it as unchanged or skipped."""
        stored = self.stored_images.get(id)
        if stored and stored.source == self.number:
            if stored.source_stamp == source_stamp:
                self.unchanged_ids.add(id)
            return stored.source_stamp != source_stamp
        if stored and stored.source is None:
            self.skip_image(id, "id of an upload", "an upload has this id, and stays")
        elif not self.take_over and path and os.fsencode(path) in self._other_paths:
            self.skipped.add("image of another source", Path(id))
        elif not self.take_over and stored:
            self.skip_image(id, "id of another source's image", "another source has an image with this id")
        else:
            try:
                return bool(validate_id(id))
            except UsageError as error:
                self.skip_image(id, "invalid id", str(error))
        return False

    def skip_image(self, location: str, reason: str, message: str) -> None:
        """Count an image as left out for `reason`, a noun phrase, and report `message`."""
        self.problems.append(f"{location}: {message}")
        self.skipped.add(reason, Path(location))
        self.skipped_count += 1

    def select_labels(self, labels: Sequence[Label]) -> tuple[Label, ...]:
        return select_labels(labels, self.options.include, self.options.exclude)


def scan_files(scan: SourceScan, path: Path, library: Library, progress: ProgressCallback) -> None:
    """Fill `scan` from the directory, table or COCO file at `path`."""
    prefix = scan.options.prefix
    pending: dict[str, tuple[str, dict[Path, str | None]]] = {}

    def should_read(
        name: str, files: Sequence[Path], labels: Sequence[Label] = (), rejected: Sequence[Label] = ()
    ) -> bool:
        # The stamps are taken before the files are read, so that the next scan detects an edit in between.
        stamps = list(map(get_file_stamp, files))
        source_stamp = scan.compute_source_stamp(stamps, labels, rejected)
        if needs_import := scan.needs_import(prefix + name, source_stamp, files[0]):
            pending[name] = source_stamp, dict(zip(files, stamps, strict=True))
        return needs_import

    is_directory, table_stamp = path.is_dir(), get_file_stamp(path)
    scan.provenance = ProvenanceIndex(library.provenance.read_records(), lambda file: library.identify(file).identity)
    listing = read_source(
        path,
        tags_from=scan.options.tags_from,
        encoding=scan.options.encoding or None,
        provenance=scan.provenance,
        should_read=should_read,
        progress=progress,
    )
    listing.skipped.counts.update(scan.skipped.counts)
    listing.skipped.examples.update(scan.skipped.examples)
    scan.skipped, scan.problems = listing.skipped, listing.problems + scan.problems
    scan.unreadable_prefixes = tuple(prefix + name for name in listing.unreadable)

    examples = listing.training
    if not is_directory:
        examples = [replace(example, path=Path(os.path.abspath(example.path))) for example in examples]  # noqa: PTH100
        examples = [
            example for example in examples if should_read(example.id, [example.path], example.labels, example.rejected)
        ]
    if scan.settle:
        files = [file for _, stamps in pending.values() for file in stamps]
        _wait_for_writes(files if is_directory else [path, *files])
        if not is_directory and get_file_stamp(path) != table_stamp:
            raise SourceError(f"{scan.name} is still being written.")

    immich_keywords = ImmichProvenance(library).index_by_file() if is_directory and examples else {}
    unreadable_names = set(listing.unreadable)
    for example in examples:
        id, (source_stamp, stamps) = prefix + example.id, pending[example.id]
        if scan.settle and any(get_file_stamp(file) != stamp for file, stamp in stamps.items()):
            scan.waiting_ids.add(id)
        elif example.id in unreadable_names and scan.get_own_image(id):
            scan.unchanged_ids.add(id)
        else:
            # Without a source stamp, the next scan reads the keywords again and repeats the warning.
            stored_stamp = None if example.id in unreadable_names else source_stamp
            scan.changed.append(_create_image(scan, example, stamps[example.path], stored_stamp, immich_keywords))


def _wait_for_writes(paths: Sequence[Path]) -> None:
    if paths:
        time.sleep(min(max(_SETTLE_SECONDS - min(map(get_file_age, paths)), 0), _SETTLE_SECONDS))


def get_file_age(path: Path) -> float:
    """Return the seconds since the last write. Copying can preserve the modification time, but not the change time."""
    try:
        return time.time() - path.stat().st_ctime
    except OSError:
        return 0


def _create_image(
    scan: SourceScan,
    example: Example,
    stamp: str | None,
    source_stamp: str | None,
    immich_keywords: Mapping[tuple[str, int | None], KeywordSet],
) -> ScannedImage:
    id = scan.options.prefix + example.id
    try:
        byte_count = example.path.stat().st_size
    except OSError:
        byte_count = None
    own_keywords = immich_keywords.get((example.path.name, byte_count), ())
    stored = scan.stored_images.get(id)
    width, height = example.size or (None, None)
    record = ImageRecord(
        id,
        stored.fingerprint if stored and stamp and stored.stamp == stamp else UNIDENTIFIED,
        scan.select_labels([label for label in example.labels if label.levels not in own_keywords]),
        scan.select_labels(example.rejected),
        width=width,
        height=height,
        byte_count=byte_count,
        path=example.path,
        stamp=stamp,
        source_stamp=source_stamp,
    )
    location = example.id if example.where in {"", example.id} else f"{example.where} ({example.id})"
    if example.capture:
        return ScannedImage(replace(record, capture=example.capture), location)
    return ScannedImage(record, location, needs_metadata=True)


def identify_images(
    library: Library, images: Sequence[ScannedImage], progress: ProgressCallback = ignore_progress
) -> None:
    """Read the fingerprint and the capture metadata of each image that lacks them, or set its error."""

    def identify_image(image: ScannedImage) -> None:
        path = image.record.path
        assert path, "an image without a file is identified by its source"
        try:
            if image.record.fingerprint == UNIDENTIFIED:
                image.record = replace(image.record, fingerprint=library.identify(path))
        except (ImageError, TooLargeError) as error:
            image.error = error
        if image.needs_metadata:
            try:
                metadata = read_embedded_metadata(path)
            except TagloomError:
                metadata = EmbeddedMetadata()  # Decoding reports the cause.
            width, height = metadata.size or (None, None)
            image.record = replace(image.record, capture=metadata.capture, width=width, height=height)
            image.needs_metadata = False

    unread = [
        image
        for image in images
        if not image.error and (image.needs_metadata or image.record.fingerprint == UNIDENTIFIED)
    ]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        for done, _ in enumerate(pool.map(identify_image, unread, buffersize=256), start=1):
            progress("Comparing files", done, len(unread))
