"""Approximate nearest neighbours among unit vectors: a faiss inverted file with one byte per coordinate."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from tagloom.arrays import FloatArray, IntArray, get_top_columns

_MIN_CLUSTERED_VECTORS = 40_000
"""Below this, a scan of all quantized vectors takes under 10 ms and loses no neighbour."""
_SAMPLES_PER_LIST = 40
"""faiss's k-means asks for at least 39 points per centroid."""
_CALIBRATION_QUERY_COUNT = 400
_CALIBRATION_NEIGHBOR_COUNT = 10
_MIN_PROBE_COUNT = 16
_TARGET_RECALL = 0.99
"""The fraction of true neighbours that must lie in the probed lists. Quantization loses about 1% more."""


def choose_list_count(vector_count: int) -> int:
    """Return the number of inverted lists for `vector_count` vectors. A single list is a full scan."""
    return 1 if vector_count < _MIN_CLUSTERED_VECTORS else round(2 * math.sqrt(vector_count))


def choose_sample_size(list_count: int) -> int:
    """Return the number of vectors needed to train the centroids and the quantizer's ranges."""
    return max(_SAMPLES_PER_LIST * list_count, 10_000)


class ApproximateIndex:
    """Immutable and thread-safe."""

    def __init__(self, index: Any, buffer: object = None) -> None:
        self._index = index
        self._buffer = buffer  # The index points into it.

    @classmethod
    def build_index(cls, sample: FloatArray, blocks: Iterable[tuple[IntArray, FloatArray]], list_count: int) -> Self:
        """Train on `sample` (vectors, dimensions), add the `(rows, vectors)` of `blocks`, and calibrate `nprobe`."""
        sample = _pad_vectors(sample)
        width = sample.shape[1]
        list_count = max(1, min(list_count, len(sample) // _SAMPLES_PER_LIST))
        clustering = faiss.Kmeans(width, list_count, niter=6, spherical=True, seed=0, min_points_per_centroid=1)
        clustering.train(sample)
        index: Any = faiss.IndexIVFScalarQuantizer(
            clustering.index, width, list_count, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        )
        index.train(sample[:: math.ceil(len(sample) / 20_000)])
        query_indexes = np.random.default_rng(0).permutation(len(sample))[:_CALIBRATION_QUERY_COUNT]
        calibrator = _ProbeCalibrator(sample[query_indexes])
        del sample
        for rows, vectors in blocks:
            vectors = _pad_vectors(vectors)
            list_ids = index.quantizer.search(vectors, 1)[1].ravel()
            ids = rows.astype(np.int64)  # faiss keeps only a pointer, so the array must outlive the call.
            index.add_core(len(ids), faiss.swig_ptr(vectors), faiss.swig_ptr(ids), faiss.swig_ptr(list_ids))
            if list_count > 1:
                calibrator.add_vectors(vectors, list_ids)
        index.nprobe = calibrator.compute_probe_count(np.asarray(clustering.centroids)) if list_count > 1 else 1
        return cls(index)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Memory-map `path`. faiss never sees the path, since it cannot open a non-ASCII one on Windows."""
        buffer = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(buffer), buffer.size)  # type: ignore[attr-defined]
        return cls(faiss.read_index(reader), buffer)

    def write_file(self, path: Path) -> None:
        """Write through a Python file object, so that a full disk raises OSError."""
        with path.open("wb") as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]

    def find_nearest(
        self,
        query: FloatArray,
        count: int,
        excluded_rows: IntArray,
        allowed_rows: IntArray | None = None,
        *,
        exhaustive: bool = False,
    ) -> tuple[IntArray, FloatArray]:
        """Return the rows and similarities of the `count` vectors nearest to `query`, in descending order.

        Args:
            query: Shape (dimensions,).
            count: Fewer are returned only if fewer are eligible.
            excluded_rows: Rows that are never returned.
            allowed_rows: If given, the only eligible rows, in ascending order.
            exhaustive: Probe every list. An out-of-distribution query, such as a text, needs this.
        """
        index = self._index
        count = max(1, min(count, index.ntotal))
        parameters: Any = faiss.SearchParametersIVF()
        probe_count = index.nprobe * math.sqrt(max(1, count / (2 * _CALIBRATION_NEIGHBOR_COUNT)))
        # faiss does not keep a selector or its bitmap alive, so each needs a local variable.
        if allowed_rows is not None:
            mask = np.zeros(int(allowed_rows.max(initial=0)) + 1, dtype=bool)
            mask[allowed_rows] = True
            mask[excluded_rows[excluded_rows < len(mask)]] = False
            bitmap = np.packbits(mask, bitorder="little")
            parameters.sel = selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            # A filter can remove the query's whole neighbourhood. Filtered vectors cost only a bit test.
            exhaustive |= len(allowed_rows) <= _MIN_CLUSTERED_VECTORS
            probe_count *= (index.ntotal / max(len(allowed_rows), 1)) ** 2
        elif len(excluded_rows):
            exclusions = faiss.IDSelectorBatch(excluded_rows.astype(np.int64))
            parameters.sel = selector = faiss.IDSelectorNot(exclusions)  # type: ignore[assignment]  # noqa: F841
        while True:
            parameters.nprobe = index.nlist if exhaustive else min(math.ceil(probe_count), index.nlist)
            scores, rows = index.search(_pad_vectors(query[None]), count, params=parameters)
            is_valid = rows[0] >= 0
            if is_valid.all() or parameters.nprobe == index.nlist:
                return rows[0, is_valid], scores[0, is_valid]
            probe_count *= 4


class _ProbeCalibrator:
    """Tracks the exact neighbours of sample queries while vectors are added."""

    def __init__(self, queries: FloatArray) -> None:
        self._queries = queries
        self._scores: FloatArray = np.zeros((len(queries), 0), dtype=np.float32)
        self._list_ids: IntArray = np.zeros((len(queries), 0), dtype=np.int64)

    def add_vectors(self, vectors: FloatArray, list_ids: IntArray) -> None:
        scores = np.hstack([self._scores, self._queries @ vectors.T])
        candidates = np.hstack([self._list_ids, np.broadcast_to(list_ids, (len(scores), len(list_ids)))])
        top_columns = get_top_columns(scores, _CALIBRATION_NEIGHBOR_COUNT + 1)
        self._scores = np.take_along_axis(scores, top_columns, axis=1)
        self._list_ids = np.take_along_axis(candidates, top_columns, axis=1)

    def compute_probe_count(self, centroids: FloatArray) -> int:
        """Return how many of a query's nearest lists hold `_TARGET_RECALL` of its neighbours, excluding itself."""
        ranks = np.argsort(np.argsort(-self._queries @ centroids.T, axis=1), axis=1)
        probe_count = np.quantile(np.take_along_axis(ranks, self._list_ids[:, 1:], axis=1), _TARGET_RECALL) + 1
        return max(_MIN_PROBE_COUNT, math.ceil(probe_count))


def _pad_vectors(vectors: FloatArray) -> Any:
    """Pad with zeros to a multiple of 16 columns. faiss scans other widths without SIMD, over ten times slower."""
    padded = np.zeros((len(vectors), -(-vectors.shape[1] // 16) * 16), dtype=np.float32)
    padded[:, : vectors.shape[1]] = vectors
    return padded
