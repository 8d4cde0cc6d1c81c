"""The features and feedback of a target's photos. A photo that the library knows is not decoded."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace

from safetensors import SafetensorError
from safetensors.numpy import load, save

from tagloom.annotation.tagger import PhotoInputs, Tagger
from tagloom.arrays import Features
from tagloom.atomic_io import compute_checksum, create_private_directory, create_private_file
from tagloom.connectors.target import AnyTarget, TargetItem
from tagloom.errors import ImageError, TagloomError, TooLargeError
from tagloom.images import Fingerprint


class InputLoader:
    """Loads the inputs of scoring. What a dry run had to encode is cached until the next real run ends."""

    def __init__(self, target: AnyTarget, tagger: Tagger, executor: Executor) -> None:
        self._target, self._tagger, self._executor = target, tagger, executor
        self._cache_directory = tagger.repository.cache_directory / "dry-run"
        self._namespace = repr((target.name, sorted(tagger.extractor.keys.items())))

    def load_inputs(self, items: Sequence[TargetItem]) -> list[PhotoInputs | TagloomError]:
        """Return the inputs of each photo, without capture metadata, or the error from reading it."""
        pending = list(map(self._start_loading, items))
        return [result.result() if isinstance(result, Future) else result for result in pending]

    def clear_cache(self) -> None:
        """Delete the features that dry runs have cached."""
        shutil.rmtree(self._cache_directory, ignore_errors=True)

    def _start_loading(self, item: TargetItem) -> PhotoInputs | TagloomError | Future[PhotoInputs | TagloomError]:
        """Only encoding goes to another thread: lookups are shorter than the switch."""
        repository = self._tagger.repository
        try:
            fingerprint = self._target.identify(item)
        except (ImageError, TooLargeError) as error:
            return error
        features = repository.find_features(fingerprint, self._tagger.extractor.keys)
        feedback = repository.get_feedback(fingerprint.identity)
        inputs = PhotoInputs(features or {}, fingerprint=fingerprint, feedback=feedback)

        def add_features() -> PhotoInputs | TagloomError:
            try:
                return replace(inputs, features=self._encode_image(item, fingerprint))
            except (ImageError, TooLargeError) as error:
                return error

        return inputs if features else self._executor.submit(add_features)

    def _encode_image(self, item: TargetItem, fingerprint: Fingerprint) -> Features:
        key = compute_checksum(f"{fingerprint.identity}-{fingerprint.rendering}-{self._namespace}".encode())
        with suppress(OSError, SafetensorError):
            return load((self._cache_directory / key).read_bytes())
        features = self._tagger.extract_features(self._tagger.decode_image(self._target.open_image(item)))
        if self._target.options.dry_run:
            with suppress(OSError):
                create_private_directory(self._cache_directory)
                create_private_file(self._cache_directory / key).write_bytes(save(dict(features)))
        return features
