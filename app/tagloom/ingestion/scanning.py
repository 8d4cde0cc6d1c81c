"""Comparing a source with the library. A scan reads the labels of changed images only, and decodes nothing."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from tagloom.connectors.source import ScanRequest, Source, SourceImage, SourceOptions, select_source_images
from tagloom.cpus import get_cpu_count
from tagloom.errors import ImageError, TooLargeError, UsageError
from tagloom.images import Fingerprint
from tagloom.labels import Label
from tagloom.library import ImageRecord, Library, StoredImage, StoredSource, validate_id
from tagloom.metadata.selection import select_labels
from tagloom.progress import ProgressCallback, ignore_progress

type LoadResult = Path | bytes | ImageError | TooLargeError

SETTINGS_STATE_KEY = "settings"

_MIN_LOADING_THREADS = 4
"""A download leaves its core idle."""
_IMAGES_PER_SCRATCH_DIRECTORY = 64


@dataclass(frozen=True, slots=True)
class ImportContext:
    """The library, and how a run imports into it.

    Attributes:
        library: The library.
        stored_images: Every image of the library, by id.
        blocks: The feature blocks to store.
        take_over: Whether the source takes the images that it shares with other sources. Without it, every image stays
            with its source, so that repeated passes over all sources reach a fixed point.
        prune: Whether the source may lose any number of images and labels.
        settle: Whether files that are being written are left for later.
        progress: Receives the stage and the counts.
        fingerprints: By stamp, those that an earlier scan of the same files computed.
    """

    library: Library
    stored_images: Mapping[str, StoredImage]
    blocks: tuple[str, ...]
    take_over: bool = True
    prune: bool = False
    settle: bool = False
    progress: ProgressCallback = ignore_progress
    fingerprints: dict[str | None, Fingerprint | None] = field(default_factory=dict)


class SourceScan:
    """The differences between `source`, read with `options`, and the images that the library has from `stored`.

    Attributes:
        own_images: The library's images from this source, by id.
        other_images: Those from other sources, by id.
        changed: The new and changed images, by id.
        unchanged_ids: The images that stay as they are.
        waiting_ids: The images that a later run reads.
        gone_ids: The stored images that the source no longer has.
        skipped_count: The listed images that are left out, as opposed to the other files in `listing.skipped`.
    """

    def __init__(
        self, context: ImportContext, source: Source, stored: StoredSource | None, options: SourceOptions
    ) -> None:
        self.context, self.source, self.stored, self.options = context, source, stored, options
        self.number, self.previous_state = (stored.number, stored.state) if stored else (-1, {})
        images = context.stored_images
        self.own_images = {id: image for id, image in images.items() if image.source == self.number}
        self.other_images = {id: image for id, image in images.items() if image.source not in {None, self.number}}
        self.unchanged_ids: set[str] = set()
        self.skipped_count = 0
        self._source_stamps: dict[str, str | None] = {}
        self._refusals: dict[str, tuple[str, str]] = {}
        self._options_text = options.model_dump_json(exclude={"ignore"})
        self.settings_stamp = self._compute_stamp(options.ignore, None)

        is_full = context.prune or self.previous_state.get(SETTINGS_STATE_KEY) != self.settings_stamp
        images_by_name = select_source_images(stored, self.own_images) if stored else {}
        self._request = ScanRequest(
            context.library,
            options,
            images_by_name,
            self._is_changed,
            self.previous_state,
            is_full,
            context.settle,
            context.progress,
        )
        self.changes = changes = source.scan(self._request)
        self.listing, prefix = changes.listing, options.prefix
        for id, refusal in self._refusals.items():
            self.skip_image(id, *refusal)
        self.changed = {prefix + image.name: image for image in changes.images}
        for image in changes.images:
            image.fingerprint = image.fingerprint or context.fingerprints.get(image.stamp)
        self.waiting_ids = {prefix + name for name in changes.waiting_names}
        self.unchanged_ids |= self.own_images.keys() & {prefix + name for name in changes.retained_names}
        unreadable_ids = tuple(prefix + name for name in self.listing.unreadable)
        for id in self.changed.keys() & unreadable_ids:
            self._source_stamps[id] = None  # The next scan reads the labels again, and repeats the warning.
            if id in self.own_images:
                self.unchanged_ids.add(id)
                del self.changed[id]
        self.unchanged_ids -= self.changed.keys() | self.waiting_ids
        unlisted_ids = self.own_images.keys() - self.unchanged_ids - self.waiting_ids - self.changed.keys()
        self.gone_ids = sorted(id for id in unlisted_ids if not id.startswith(unreadable_ids))

    def skip_image(self, location: str, reason: str, message: str) -> None:
        """Count an image as left out for `reason`, a noun phrase, and report `message` unless it is empty."""
        self.listing.skipped.add(reason, Path(location))
        if message:
            self.listing.problems.append(f"{location}: {message}")
            self.skipped_count += 1

    def select_labels(self, labels: Sequence[Label]) -> tuple[Label, ...]:
        return select_labels(labels, self.options.include, self.options.exclude)

    def create_record(self, image: SourceImage) -> ImageRecord:
        """Return the record of an identified image."""
        assert image.fingerprint
        id, (width, height) = self.options.prefix + image.name, image.size or (None, None)
        labels, rejected = self.select_labels(image.labels), self.select_labels(image.rejected)
        record = ImageRecord(id, image.fingerprint, labels, rejected, image.capture, width, height, image.byte_count)
        source_stamp = self._source_stamps.get(id)
        return replace(record, source=self.number, path=image.path, stamp=image.stamp, source_stamp=source_stamp)

    def load_images(self, images: Sequence[SourceImage], scratch_directory: Path) -> list[LoadResult]:
        """Complete and identify `images`, and return the file or the error of each."""

        def load_image(image: SourceImage) -> LoadResult:
            try:
                file = self.source.load_image(image, self._request, scratch_directory)
            except (ImageError, TooLargeError) as error:
                return error
            image.is_complete = True
            return file

        with ThreadPoolExecutor(max(get_cpu_count(), _MIN_LOADING_THREADS)) as pool:
            return list(pool.map(load_image, images))

    def identify_images(self, images: Sequence[SourceImage]) -> None:
        """Complete and identify those of `images` that can be read."""
        unread = [image for image in images if not (image.is_complete and image.fingerprint)]
        for index, batch in enumerate(batched(unread, _IMAGES_PER_SCRATCH_DIRECTORY, strict=False)):
            self.context.progress("Comparing files", index * _IMAGES_PER_SCRATCH_DIRECTORY, len(unread))
            with TemporaryDirectory() as directory:
                self.load_images(batch, Path(directory))
            self.context.fingerprints.update((image.stamp, image.fingerprint) for image in batch if image.stamp)

    def get_changed_identities(self) -> set[str]:
        return {image.fingerprint.identity for image in self.changed.values() if image.fingerprint}

    def get_stored_identities(self, ids: Sequence[str]) -> list[str]:
        """The scan may have linked format-1 rows to their identities since they were read."""
        images = self.context.stored_images
        return self.context.library.resolve_identities([images[id].fingerprint.identity for id in ids])

    @cached_property
    def _other_paths(self) -> set[bytes | None]:
        return {image.path for image in self.other_images.values()}

    def _compute_stamp(self, token: object, path: Path | None) -> str:
        """Backfilling reads local files only, so any other image is loaded again for new feature blocks."""
        text = f"{self._options_text}{token!a}{'' if path else self.context.blocks}"
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

    def _is_changed(self, name: str, token: object, path: Path | None) -> bool:
        id, stamp = self.options.prefix + name, self._compute_stamp(token, path)
        if (stored := self.own_images.get(id)) and stored.source_stamp == stamp:
            self.unchanged_ids.add(id)
            return False
        if not stored and (refusal := self._find_refusal(id, path)):
            self._refusals[id] = refusal
            return False
        self._source_stamps[id] = stamp
        return True

    def _find_refusal(self, id: str, path: Path | None) -> tuple[str, str] | None:
        """Return the reason and the message, if this source may not add the image `id`."""
        if id in self.context.stored_images and id not in self.other_images:
            return "id of an upload", "an upload has this id, and stays"
        if not self.context.take_over and path and os.fsencode(path) in self._other_paths:
            return "image of another source", ""
        if not self.context.take_over and id in self.other_images:
            return "id of another source's image", "another source has an image with this id"
        try:
            validate_id(id)
        except UsageError as error:
            return "invalid id", str(error)
        return None
