"""Nearest neighbours in one space of unit vectors: faiss for the base layer, and an exact scan for the delta."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tagloom.arrays import Features, FloatArray, IntArray, get_top_columns
from tagloom.indexes.synced import NO_ROWS, IndexLayers, IndexUpdate, iter_feature_blocks
from tagloom.library import Library
from tagloom.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from tagloom.indexes.approximate import ApproximateIndex

type VectorLayers = IndexLayers[ApproximateIndex, ExactIndex]


@dataclass(frozen=True)
class ExactIndex:
    """`vectors` has shape (len(rows), dimensions)."""

    rows: IntArray
    vectors: FloatArray


@dataclass(frozen=True)
class VectorIndexBuilder:
    """Indexes `embed(features)` of each image. faiss is imported only for a library that is large enough."""

    library: Library
    keys: Mapping[str, str]
    embed: Callable[[Features], FloatArray]
    depends_on_labels = False

    def read_vectors(self, rows: IntArray, progress: ProgressCallback = ignore_progress) -> ExactIndex | None:
        """Return the vectors of those of the ascending `rows` that have features, or `None` if none has."""
        return _concatenate_blocks(list(self._iter_blocks(rows, progress)))

    def build_base(self, rows: IntArray, progress: ProgressCallback) -> ApproximateIndex | None:
        from tagloom.indexes.approximate import ApproximateIndex, choose_list_count, choose_sample_size

        list_count = choose_list_count(len(rows))
        sample_rows = np.sort(np.random.default_rng(0).permutation(rows)[: choose_sample_size(list_count)])
        if (sample := self.read_vectors(sample_rows, progress)) is None:
            return None
        return ApproximateIndex.build_index(sample.vectors, self._iter_blocks(rows, progress), list_count)

    def update_delta(self, layers: VectorLayers, update: IndexUpdate, progress: ProgressCallback) -> ExactIndex | None:
        blocks = list(self._iter_blocks(update.encoded, progress))
        if (delta := layers.delta) is not None:
            is_current = ~np.isin(delta.rows, update.stale)
            selection = slice(None) if is_current.all() else is_current
            blocks.insert(0, (delta.rows[selection], delta.vectors[selection]))
        return _concatenate_blocks(blocks)

    def merge_layers(self, layers: VectorLayers) -> None:
        """The centroids and `nprobe` depend on all vectors, so the base is always rebuilt."""

    def write_base(self, base: ApproximateIndex, path: Path) -> None:
        base.write_file(path)

    def read_base(self, path: Path) -> ApproximateIndex:
        from tagloom.indexes.approximate import ApproximateIndex

        return ApproximateIndex.read_file(path)

    def _iter_blocks(self, rows: IntArray, progress: ProgressCallback) -> Iterator[tuple[IntArray, FloatArray]]:
        for block_rows, features in iter_feature_blocks(self.library, self.keys, rows, "Indexing", progress):
            yield block_rows, self.embed(features).astype(np.float32, copy=False)


def find_nearest(
    layers: VectorLayers,
    query: FloatArray,
    count: int,
    excluded_rows: IntArray = NO_ROWS,
    allowed_rows: IntArray | None = None,
    *,
    exhaustive: bool = False,
) -> tuple[IntArray, FloatArray]:
    """Search both `layers`. The other parameters and the result are those of `ApproximateIndex.find_nearest`."""
    rows = NO_ROWS
    scores: FloatArray = np.zeros(0, dtype=np.float32)
    if (delta := layers.delta) is not None:
        is_eligible = ~np.isin(delta.rows, excluded_rows)
        if allowed_rows is not None:
            is_eligible &= np.isin(delta.rows, allowed_rows)
        rows, scores = delta.rows[is_eligible], (delta.vectors @ query.astype(np.float32))[is_eligible]
    if layers.base is not None:
        excluded_rows = np.concatenate([excluded_rows, layers.stale_rows])
        base_rows, base_scores = layers.base.find_nearest(
            query, count, excluded_rows, allowed_rows, exhaustive=exhaustive
        )
        rows, scores = np.concatenate([rows, base_rows]), np.concatenate([scores, base_scores])
    nearest = get_top_columns(scores[None], count)[0]
    return rows[nearest], np.clip(scores[nearest], -1, 1)


def _concatenate_blocks(blocks: list[tuple[IntArray, FloatArray]]) -> ExactIndex | None:
    if not blocks:
        return None
    return ExactIndex(np.concatenate([rows for rows, _ in blocks]), np.vstack([vectors for _, vectors in blocks]))
