"""The indexes of one library under one model version, each created on first use."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np

from tagloom.annotation.vocabulary import ServedVocabulary, VocabularyCache
from tagloom.arrays import IntArray
from tagloom.errors import BusyError, UsageError
from tagloom.indexes.cache import CacheFile
from tagloom.indexes.score_table import ScoreLayers
from tagloom.indexes.scores import ScoreIndexBuilder
from tagloom.indexes.synced import IndexBuilder, LayeredIndex, SyncedIndex
from tagloom.indexes.vectors import VectorIndexBuilder, VectorLayers
from tagloom.labels import LABEL_KINDS, LabelKind
from tagloom.library import Library
from tagloom.model import Model
from tagloom.progress import ProgressCallback
from tagloom.repository import ModelRepository

type Space = Literal["visual", "latent"]


class IndexRegistry:
    """Thread-safe. A read waits up to `timeout` seconds for its index to be built, then raises BusyError."""

    def __init__(
        self, repository: ModelRepository, model: Model, timeout: float | None, progress: ProgressCallback
    ) -> None:
        self.model, self.timeout, self.progress = model, timeout, progress
        self._repository = repository
        self._vocabulary_cache = VocabularyCache(repository, model)
        self._lock = threading.Lock()
        self._indexes: dict[str, SyncedIndex[Any]] = {}

    @property
    def library(self) -> Library:
        return self._repository.library

    def get_vocabulary(self) -> ServedVocabulary:
        """Return the model's labels under their current names."""
        return self._vocabulary_cache.get()

    def find_columns(self, name: str, kinds: Sequence[LabelKind] = LABEL_KINDS) -> IntArray:
        """Return the model's columns for the tag or concept that is now called `name`, and for its descendants."""
        vocabulary = self.get_vocabulary()
        columns = [column for kind in kinds for column in vocabulary.get_model_columns(kind, name, True)]
        return np.array(sorted(columns), dtype=np.intp)

    def create_vector_builder(self, space: Space) -> VectorIndexBuilder:
        """Return the embedding of `space`. Raises UsageError if the model lacks that space."""
        if space == "latent" and not self.model.has_latent_space:
            raise UsageError("This model has no latent space. Tag some images, then run `tagloom train`.")
        embed = self.model.embed_latent if space == "latent" else self.model.embed_visual
        keys = self.model.manifest.extractors
        if space == "visual" and (encoder := self.model.encoder):  # Its other blocks need not be read.
            keys = {encoder.name: keys[encoder.name]}
        return VectorIndexBuilder(self.library, keys, embed)

    def get_vectors(self, space: Space) -> VectorLayers:
        """Return the current vector index of `space`."""
        return self._get_vector_index(space).get_snapshot()

    def get_scores(self) -> ScoreLayers:
        """Return the current score table. Its columns are those of `ServedVocabulary.model_labels`."""
        vocabulary = self.get_vocabulary()
        layers = self._get_score_index(vocabulary).get_snapshot()
        if _get_score_index_name(self.get_vocabulary()) != _get_score_index_name(vocabulary):
            raise BusyError("The vocabulary changed while the library was being scored. Retry shortly.")
        return layers

    def peek_scores(self, vocabulary: ServedVocabulary) -> ScoreLayers | None:
        """Return the score table as last updated, if it has been built and decides exactly as `vocabulary` does."""
        if not vocabulary.terms and vocabulary.cards != self.model.labels:
            return None
        index = self._indexes.get(_get_score_index_name(vocabulary))
        return None if index is None else cast("ScoreLayers | None", index.peek_snapshot())

    def list_model_indexes(self) -> list[SyncedIndex[Any]]:
        """Return the indexes that a new version needs."""
        spaces: list[Space] = ["visual", "latent"] if self.model.has_latent_space else ["visual"]
        return [self._get_score_index(self.get_vocabulary()), *map(self._get_vector_index, spaces)]

    def get_index[Index: SyncedIndex[Any]](self, name: str, create_index: Callable[[], Index]) -> Index:
        """Return the index registered as `name`, calling `create_index` the first time."""
        with self._lock:
            if name not in self._indexes:
                self._indexes[name] = create_index()
            return cast("Index", self._indexes[name])

    def create_cache(self, name: str, *dependencies: str) -> CacheFile:
        """Return the cache file for the index `name` of this library."""
        return CacheFile(self._repository.cache_directory / "search", name, self.library.uuid, *dependencies)

    def close(self) -> None:
        """Cancel the builds for which no reader is waiting."""
        with self._lock:
            for index in self._indexes.values():
                index.close()

    def _get_vector_index(self, space: Space) -> SyncedIndex[VectorLayers]:
        return self.get_index(space, lambda: self._create_layered_index(space, self.create_vector_builder(space)))

    def _get_score_index(self, vocabulary: ServedVocabulary) -> SyncedIndex[ScoreLayers]:
        name = _get_score_index_name(vocabulary)

        def get_matching_vocabulary() -> ServedVocabulary:
            current = self.get_vocabulary()
            return current if _get_score_index_name(current) == name else vocabulary

        def create_index() -> LayeredIndex[Any, Any]:
            for outdated_name in [key for key in self._indexes if key.startswith("scores")]:
                self._indexes.pop(outdated_name).close()
            indexed = vocabulary if vocabulary.terms else ServedVocabulary(self.model)
            builder = ScoreIndexBuilder(self.library, indexed, get_matching_vocabulary)
            return self._create_layered_index("scores", builder, name)

        return self.get_index(name, create_index)

    def _create_layered_index[Base, Delta](
        self, name: str, builder: IndexBuilder[Base, Delta], *dependencies: str
    ) -> LayeredIndex[Base, Delta]:
        manifest = self.model.manifest
        # With an encoder, the visual space is the encoder's own, so its index remains valid after retraining.
        encoder = self.model.encoder if name == "visual" else None
        dependency = manifest.extractors[encoder.name] if encoder else manifest.model_dump_json()
        return LayeredIndex(
            self.library, builder, self.create_cache(name, dependency, *dependencies), self.timeout, self.progress
        )


def _get_score_index_name(vocabulary: ServedVocabulary) -> str:
    """Terms add columns and change decisions. Without them, one table remains valid through renames."""
    return f"scores:{vocabulary.checksum if vocabulary.terms else ''}"
