"""Carrying out an import plan. Each batch is stored at once, so an interrupted import resumes."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tagloom.connectors.registry import create_source
from tagloom.connectors.source import (
    LOCATION_STATE_KEY,
    WAITING_STATE_KEY,
    ImageNotReadyError,
    SourceImage,
    get_file_age,
    get_source_location,
)
from tagloom.errors import ImageError, NotAnImageError, TooLargeError
from tagloom.features import FeatureExtractor
from tagloom.images import Fingerprint
from tagloom.images.files import get_file_stamp
from tagloom.ingestion.encoding import EncodingPool, EncodingResult
from tagloom.ingestion.planning import ImportPlan
from tagloom.ingestion.scanning import SETTINGS_STATE_KEY
from tagloom.library import EncodedImage, ImageRecord
from tagloom.progress import MessageCallback

type _Encodings = Mapping[Fingerprint, EncodedImage]

ENCODING_STAGE = "Encoding images"

_RELABELLED_PER_BATCH = 2_000
_STALLED_COPY_SECONDS = 600
"""In `sync`, a truncated file that was written this recently counts as still being copied."""
_EXCLUDED_STATE_KEY, _VERSION_STATE_KEY = "excluded", "tagloom_version"
_SKIP_REASONS = {TooLargeError: "image past a size limit", NotAnImageError: "not a supported image"}
_DAMAGED = "damaged or unreadable image"


@dataclass
class ImportCounts:
    """What became of a source's images."""

    encoded: int = 0
    reused: int = 0
    """Moved, copied or relabelled: the library had their features."""
    unchanged: int = 0
    skipped: int = 0
    deleted: int = 0
    """Left out, because someone deleted them from the library."""
    removed: int = 0
    """Ids that the source no longer has."""
    waiting: int = 0
    """Still being copied, or not yet processed by a server."""

    def format_summary(self) -> str:
        counts = {
            "unchanged": self.unchanged,
            "moved, copied or relabelled": self.reused,
            "skipped": self.skipped,
            "left out as deleted": self.deleted,
            "no longer under their old id": self.removed,
            "waiting for the next run": self.waiting,
        }
        parts = [f"{count:,} {outcome}" for outcome, count in counts.items() if count]
        return "; ".join([f"{self.encoded:,} encoded", *parts]) + "."


class _ExcludedImage(NamedTuple):
    """A file that is not in the library, remembered so that it is neither hashed nor decoded while it is unchanged."""

    stamp: str | None
    identity: str
    rendering: str
    reason: str
    message: str
    """Why it cannot be decoded. Empty for a photo that was deleted from the library."""


class SourceImporter:
    """Call `store_images`, then `finish_import`. Until then, photos that left the source keep their features."""

    def __init__(
        self, plan: ImportPlan, extractor: FeatureExtractor, pool: EncodingPool, report: MessageCallback
    ) -> None:
        self.scan, self._superseded_ids = plan
        self._library, self._extractor, self._pool, self._report = self.scan.context.library, extractor, pool, report
        self._counts = ImportCounts(unchanged=len(self.scan.unchanged_ids), removed=len(self.scan.gone_ids))
        self._stored_identities: set[str] = set()
        self._encoded: set[Fingerprint] = set()
        self._excluded: dict[str, _ExcludedImage] = {}

    def store_images(self) -> None:
        """Store the source and its new and changed images, encoding those whose photos the library lacks."""
        scan, sources = self.scan, self._library.sources
        scan.number = sources.save_source(
            scan.source.name, scan.options.to_stored(), scan.stored and scan.stored.number
        )
        scan.changes.save_records()
        images = self._exclude_deleted(self._recall_exclusions())
        known = self._find_known_fingerprints(images)
        relabelled = [image for image in images if image.fingerprint in known]
        unknown = [image for image in images if image.fingerprint not in known]
        self._report_problems()
        stages = [
            ("Updating labels", len(relabelled), batched(relabelled, _RELABELLED_PER_BATCH, strict=False)),
            (ENCODING_STAGE, len(unknown), self._pool.split_batches(unknown)),
        ]
        with ThreadPoolExecutor(1) as writer:  # One batch is stored while the next is encoded.
            storing = writer.submit(lambda: None)
            for stage, total, batches in stages:
                done = 0
                for batch in batches:
                    scan.context.progress(stage, done, total)
                    loaded, encodings = self._load_batch(batch, known)
                    records = [item for item in map(scan.create_record, loaded) if self._count_record(item, encodings)]
                    self._report_problems()
                    storing.result()
                    storing = writer.submit(self._store_batch, records, encodings)
                    done += len(batch)
                if total:
                    scan.context.progress(stage, total, total)
            storing.result()

    def finish_import(self) -> ImportCounts:
        """Remove the images that are gone or superseded, store the source's state, and return the counts."""
        scan, sources = self.scan, self._library.sources
        take_over = scan.context.take_over and scan.other_images
        sources.prune_images(scan.gone_ids + self._superseded_ids + (self._find_moved_ids() if take_over else []))
        if take_over:
            self._remove_emptied_sources()
        state = {
            _EXCLUDED_STATE_KEY: {id: list(image) for id, image in self._excluded.items()},
            _VERSION_STATE_KEY: metadata.version("tagloom"),
            WAITING_STATE_KEY: sorted(scan.waiting_ids),
            SETTINGS_STATE_KEY: scan.settings_stamp,
            LOCATION_STATE_KEY: os.fsencode(scan.source.location).hex(),
        }
        sources.update_state(scan.number, scan.changes.cursor | state)
        for id in sorted(scan.waiting_ids):
            scan.skip_image(id, scan.source.waiting_reason, "")
        return replace(self._counts, skipped=scan.skipped_count, waiting=len(scan.waiting_ids))

    def _report_problems(self) -> None:
        for problem in self.scan.listing.problems:
            self._report(problem)
        self.scan.listing.problems.clear()

    def _get_id(self, image: SourceImage) -> str:
        return self.scan.options.prefix + image.name

    def _recall_exclusions(self) -> list[SourceImage]:
        """Apply what an earlier run learned about the same files, and return the images that may be decodable."""
        state = self.scan.previous_state
        # Another release may decode what this one cannot.
        is_current = state.get(_VERSION_STATE_KEY) == metadata.version("tagloom")
        stored = (
            {id: _ExcludedImage(*values) for id, values in state[_EXCLUDED_STATE_KEY].items()} if is_current else {}
        )
        excluded_by_stamp = {excluded.stamp: excluded for excluded in stored.values() if excluded.stamp}
        images = []
        for image in self.scan.changed.values():
            if excluded := excluded_by_stamp.get(image.stamp or ""):
                image.fingerprint = Fingerprint(excluded.identity, excluded.rendering)
            if excluded and excluded.message:
                self._exclude_image(image, excluded.reason, excluded.message)
            else:
                images.append(image)
        return images

    def _exclude_deleted(self, images: Sequence[SourceImage]) -> list[SourceImage]:
        """Count the identified images that were deleted from the library, and return the others."""
        records = [self.scan.create_record(image) for image in images if image.fingerprint]
        deleted_ids = self._library.sources.find_deleted_ids(records) if records else set()
        for id in sorted(deleted_ids):
            self._counts.deleted += 1
            self._exclude_image(self.scan.changed[id], "deleted from the library", "")
        return [image for image in images if self._get_id(image) not in deleted_ids]

    def _find_known_fingerprints(self, images: Sequence[SourceImage]) -> set[Fingerprint]:
        fingerprints = {image.fingerprint for image in images if image.fingerprint}
        stored = self._library.get_stored_fingerprints(fingerprints, self._extractor.keys) if fingerprints else set()
        return stored | (self._encoded & fingerprints)

    def _load_batch(
        self, batch: Sequence[SourceImage], known: set[Fingerprint]
    ) -> tuple[list[SourceImage], _Encodings]:
        """Return the images of `batch` to store, and the encodings of those photos that the library lacks."""
        ready = {image.name: image for image in batch if image.is_complete and image.fingerprint in known}
        unread = [image for image in batch if image.name not in ready]
        with TemporaryDirectory() as directory:
            files = {}
            for image, file in zip(unread, self.scan.load_images(unread, Path(directory)), strict=True):
                if isinstance(file, Exception):
                    self._skip_image(image, file)
                else:
                    files[image.name] = file
            loaded = self._exclude_deleted([image for image in unread if image.name in files])
            known = self._find_known_fingerprints(loaded)
            originals = {image.fingerprint: image for image in reversed(loaded) if image.fingerprint not in known}
            encoded = self._pool.encode(self._extractor, [files[image.name] for image in originals.values()])
        results: dict[Fingerprint | None, EncodingResult] = {}
        for image, result in zip(originals.values(), encoded, strict=True):
            # If the stamp changed, the decoded pixels may not be those that were identified.
            is_modified = image.path and get_file_stamp(image.path) != image.stamp
            results[image.fingerprint] = ImageNotReadyError() if is_modified else result
        decoded, encodings = self._collect_encodings(loaded, results)
        return [*ready.values(), *decoded], encodings

    def _collect_encodings(
        self, images: Sequence[SourceImage], results: Mapping[Fingerprint | None, EncodingResult]
    ) -> tuple[list[SourceImage], _Encodings]:
        """Return those of `images` that neither failed nor are a deleted picture saved again, and their encodings."""
        decoded, encodings, keys = [], {}, self._extractor.keys
        for image in images:
            if isinstance(result := results.get(image.fingerprint), Exception):
                self._skip_image(image, result, remember=True)
                continue
            decoded.append(image)
            if result and image.fingerprint:
                encodings[image.fingerprint] = EncodedImage.from_features(image.fingerprint, result[0], keys, result[1])
        if encodings and self._library.sources.extend_deletions(list(map(self.scan.create_record, decoded)), encodings):
            decoded = self._exclude_deleted(decoded)
        return decoded, {
            image.fingerprint: encodings[image.fingerprint] for image in decoded if image.fingerprint in encodings
        }

    def _count_record(self, record: ImageRecord, encodings: _Encodings) -> bool:
        """Count `record` as encoded, reused or unchanged, and return whether it must be stored."""
        stored = self.scan.own_images.get(record.id)
        if record.fingerprint in encodings and record.fingerprint not in self._encoded:
            self._encoded.add(record.fingerprint)
            self._counts.encoded += 1
        elif stored and (stored.fingerprint, stored.digest) == (record.fingerprint, record.digest):
            self._counts.unchanged += 1
            return (stored.stamp, stored.source_stamp) != (record.stamp, record.source_stamp)
        else:
            self._counts.reused += 1
        self._stored_identities.add(record.fingerprint.identity)
        return True

    def _store_batch(self, records: Sequence[ImageRecord], encodings: _Encodings) -> None:
        for record in self._library.sources.store_images(records, list(encodings.values())):
            old_identity = self.scan.context.stored_images[record.id].fingerprint.identity
            self.scan.source.transfer_records(self._library, old_identity, record)

    def _skip_image(self, image: SourceImage, error: ImageError | TooLargeError, *, remember: bool = False) -> None:
        reason = next((reason for error_type, reason in _SKIP_REASONS.items() if isinstance(error, error_type)), None)
        is_recent = self.scan.context.settle and image.path and get_file_age(image.path) < _STALLED_COPY_SECONDS
        if isinstance(error, ImageNotReadyError) or (is_recent and not reason):
            self.scan.waiting_ids.add(self._get_id(image))
        elif remember:
            self._exclude_image(image, reason or _DAMAGED, str(error))
        else:
            self.scan.skip_image(image.location, reason or _DAMAGED, str(error))

    def _exclude_image(self, image: SourceImage, reason: str, message: str) -> None:
        assert image.fingerprint
        self.scan.skip_image(image.location, reason, message)
        identity, rendering = image.fingerprint.identity, image.fingerprint.rendering
        self._excluded[self._get_id(image)] = _ExcludedImage(image.stamp, identity, rendering, reason, message)

    def _find_moved_ids(self) -> list[str]:
        """Return the images of other sources whose files are gone, and whose photos this import stored."""
        return [
            id
            for id, image in self.scan.other_images.items()
            if image.fingerprint.identity in self._stored_identities
            and id not in self.scan.changed
            and image.path
            and not Path(os.fsdecode(image.path)).exists()
        ]

    def _remove_emptied_sources(self) -> None:
        """Remove the sources that gave all their images to this one, if they are inside it or no longer exist."""
        numbers = {image.source for image in self.scan.other_images.values()}
        for stored in self._library.sources.get_sources().values():
            if stored.number in numbers and not stored.image_count:
                source = create_source(get_source_location(stored))
                if self.scan.source.contains(source.location) or source.is_missing():
                    self._library.sources.remove_source(stored.number)
