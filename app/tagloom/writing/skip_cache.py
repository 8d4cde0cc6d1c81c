"""What lets `write` skip work: stored features, the features of a dry run, and the photos that are up to date."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load, save

from tagloom.annotation.tagger import PhotoInputs, Tagger
from tagloom.annotation.vocabulary import Feedback
from tagloom.arrays import Features
from tagloom.atomic_io import compute_checksum, create_private_directory, create_private_file
from tagloom.connectors.files.target import PhotoResult, SidecarWriter
from tagloom.errors import ImageError, TagloomError, TooLargeError
from tagloom.images import Fingerprint, Photo
from tagloom.images.files import get_file_stamp
from tagloom.repository import ModelRepository

type Stamps = dict[str, str | None]
"""File name -> a value that differs after any write to that file."""

_COMPLETED_TARGET = "completed"


class PhotoLoader:
    """Loads the inputs of scoring. What a dry run had to encode is cached until the next real run ends."""

    def __init__(self, tagger: Tagger, executor: Executor, *, dry_run: bool) -> None:
        self._tagger, self._executor, self._dry_run = tagger, executor, dry_run
        self._cache_directory = tagger.repository.cache_directory / "dry-run"
        self._keys_checksum = compute_checksum(repr(sorted(tagger.extractor.keys.items())).encode())[:16]

    def load_photos(self, photos: Sequence[Photo]) -> list[PhotoInputs | TagloomError]:
        """Return the inputs of each photo, without capture metadata, or the error from reading it."""
        pending = [self._start_loading(photo.path) for photo in photos]
        results: list[PhotoInputs | TagloomError] = []
        for item in pending:
            try:
                results.append(item.result() if isinstance(item, Future) else item)
            except (ImageError, TooLargeError) as error:
                results.append(error)
        return results

    def finish(self) -> None:
        """Delete the cache after a real run."""
        if not self._dry_run:
            shutil.rmtree(self._cache_directory, ignore_errors=True)

    def _start_loading(self, path: Path) -> PhotoInputs | TagloomError | Future[PhotoInputs]:
        """Only encoding goes to another thread: lookups are shorter than the switch."""
        repository = self._tagger.repository
        try:
            fingerprint = repository.identify(path)
        except (ImageError, TooLargeError) as error:
            return error
        features = repository.find_features(fingerprint, self._tagger.extractor.keys)
        inputs = PhotoInputs(
            features or {}, fingerprint=fingerprint, feedback=repository.get_feedback(fingerprint.identity)
        )
        if features:
            return inputs
        return self._executor.submit(lambda: replace(inputs, features=self._encode(path, fingerprint)))

    def _encode(self, path: Path, fingerprint: Fingerprint) -> Features:
        cache_path = self._cache_directory / f"{fingerprint.identity}-{fingerprint.rendering}-{self._keys_checksum}"
        with suppress(OSError, SafetensorError):
            return load(cache_path.read_bytes())
        features = self._tagger.extract_features(self._tagger.decode_image(path))
        if self._dry_run:
            with suppress(OSError):
                create_private_directory(self._cache_directory)
                create_private_file(cache_path).write_bytes(save(dict(features)))
        return features


class CompletedPhotos:
    """The photos that an earlier run left up to date, each with a checksum of all that its result depended on.

    Args:
        repository: The model directory, whose library stores the checksums.
        writer: The writer of this run.
        options: The model and the options of this run.
        dry_run: Whether to store nothing.
    """

    def __init__(self, repository: ModelRepository, writer: SidecarWriter, options: object, *, dry_run: bool) -> None:
        self._repository, self._writer, self._dry_run = repository, writer, dry_run
        self._options = repr((version("tagloom"), options))
        self._stored = repository.library.provenance.read_records(_COMPLETED_TARGET) if repository.has_library else {}
        self._changes: dict[str, str | None] = {}

    def contains(self, photo: Photo) -> bool:
        """Return whether writing `photo` is known to change and report nothing. No file is opened."""
        if (entry := self._stored.get(_get_key(photo))) is None:
            return False
        identity = entry.partition(" ")[0]
        return entry == self._make_entry(identity, get_stamps(photo), self._repository.get_feedback(identity))

    def add(self, result: PhotoResult, inputs: PhotoInputs, stamps: Stamps) -> None:
        """Note a photo that has just been written. `stamps` are those from before its files were read."""
        if inputs.fingerprint and not (result.error or result.notes or result.withheld):
            stamps = stamps | {change.path.name: get_file_stamp(change.path) for change in result.changes}
            entry = self._make_entry(inputs.fingerprint.identity, stamps, inputs.feedback)
            self._changes[_get_key(result.photo)] = entry

    def save(self) -> None:
        """Store the photos that were added."""
        if not self._dry_run:
            self._repository.library.provenance.save_records(self._changes, _COMPLETED_TARGET)

    def _make_entry(self, identity: str, stamps: Stamps, feedback: Feedback) -> str:
        state = self._options, sorted(stamps.items()), sorted(feedback.items()), self._writer.get_record_texts(identity)
        return f"{identity} {compute_checksum(ascii(state).encode())[:32]}"


def get_stamps(photo: Photo) -> Stamps:
    """Return the stamps of the files that share the stem of `photo`, itself included."""
    return {name: get_file_stamp(photo.path.with_name(name)) for name in (photo.path.name, *photo.sibling_names)}


def _get_key(photo: Photo) -> str:
    return compute_checksum(os.fsencode(photo.path.absolute()))[:32]
