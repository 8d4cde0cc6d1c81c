"""Builds the score table that tag search, predicted filters, audit and review read."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from operator import call
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from tagloom.annotation.tagger import limit_blas_threads
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.arrays import BoolArray, Features, FloatArray, IntArray, make_row_slices
from tagloom.cpus import get_cpu_count
from tagloom.indexes.score_table import (
    COLUMN_BITS,
    LabelState,
    ScoreLayers,
    ScoreTable,
    flatten_layers,
    keep_layer_rows,
)
from tagloom.indexes.synced import BLOCK_ROWS, IndexUpdate, iter_feature_blocks
from tagloom.labels import LABEL_KINDS
from tagloom.library import LabelTable, Library
from tagloom.progress import ProgressCallback

_LABEL_TABLE_ROWS = 32_768
_MAX_RESCORED_ROWS = 16
"""For so few relabeled rows, scoring is faster than a scan of the base."""
_MAX_THREADS = 4
_MAX_CELLS_PER_JOB = 4_000_000
_TOP_LABELS_PER_IMAGE = 16
_MIN_SCORE = 0.02
_IMAGES_PER_CANDIDATE = 128
"""Each label keeps its best image among this many, however low the score, so that rare labels remain searchable."""


class ScoreIndexBuilder:
    """Scores the library. A training image gets its held-out scores, which the model has not memorized.

    Args:
        library: The images.
        indexed: Scores them, and decides which labels are accepted.
        get_vocabulary: Returns the same `model_labels` under their current names.
    """

    depends_on_labels = True

    def __init__(
        self, library: Library, indexed: ServedVocabulary, get_vocabulary: Callable[[], ServedVocabulary]
    ) -> None:
        self._library, self._indexed, self._model = library, indexed, indexed.model
        self._get_vocabulary = get_vocabulary
        self._thresholds = indexed.get_model_thresholds()
        learned_count, model_count = sum(card.learned for card in self._model.labels), len(self._model.labels)
        self._column_groups = slice(learned_count), slice(learned_count, model_count), slice(model_count, None)
        """The learned labels, the starter's, and the terms without examples. No group may displace another."""

    def build_base(self, rows: IntArray, progress: ProgressCallback) -> ScoreTable:
        return ScoreTable.concatenate(self._score_rows(rows, progress)).sort_cells()

    def update_delta(self, layers: ScoreLayers, update: IndexUpdate, progress: ProgressCallback) -> ScoreTable:
        tables = [] if layers.delta is None else [layers.delta.drop_rows(update.stale)]
        unscored_rows = update.relabeled
        if len(update.relabeled) > _MAX_RESCORED_ROWS:
            relabeled_cells, unscored_rows = self._relabel_cells(layers, update.relabeled)
            tables.append(relabeled_cells)
        tables += self._score_rows(np.union1d(update.encoded, unscored_rows), progress)
        return ScoreTable.concatenate(tables).sort_cells()

    def merge_layers(self, layers: ScoreLayers) -> ScoreTable:
        return flatten_layers(layers).sort_cells()

    def write_base(self, base: ScoreTable, path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, base.data)

    def read_base(self, path: Path) -> ScoreTable:
        return ScoreTable(np.asarray(np.load(path, mmap_mode="r")))

    def _relabel_cells(self, layers: ScoreLayers, rows: IntArray) -> tuple[ScoreTable, IntArray]:
        """Give the stored cells of `rows` their new states. Also return the rows that lack a score they now need."""
        vocabulary = self._get_vocabulary()
        truth = _GroundTruth(self._library.read_label_table(rows), vocabulary)
        cells = keep_layer_rows(layers, truth.rows)

        def pack_keys(cell_rows: IntArray, columns: IntArray) -> IntArray:
            return np.asarray(cell_rows.astype(np.int64) << COLUMN_BITS | vocabulary.card_indexes[columns])

        indexes, columns = truth.decided.nonzero()
        labeled_cells = cells.take_cells(np.isin(cells.columns, columns))
        is_absent = ~np.isin(
            pack_keys(truth.rows[indexes], columns), pack_keys(labeled_cells.rows, labeled_cells.columns)
        )
        absent_rows, absent_columns = truth.rows[indexes[is_absent]], columns[is_absent]
        # The audit needs the score of a given label. A cell that feedback decided needs none.
        states, zeros = truth.get_states(absent_rows, absent_columns), np.zeros(len(absent_rows))
        unscored_rows = np.unique(absent_rows[states == LabelState.GIVEN])
        tables = [
            ScoreTable.from_cells(states, absent_rows, absent_columns, zeros, zeros),
            ScoreTable.from_cells(
                truth.get_states(cells.rows, cells.columns),
                cells.rows,
                cells.columns,
                cells.scores,
                cells.accepted_scores,
            ),
        ]
        return ScoreTable.concatenate(tables).drop_rows(unscored_rows), unscored_rows

    def _score_rows(self, rows: IntArray, progress: ProgressCallback) -> Iterator[ScoreTable]:
        jobs = self._iter_jobs(rows, progress)
        if len(rows) <= BLOCK_ROWS:
            yield from map(call, jobs)
            return
        # Scoring is many small matrix products, on which BLAS's own threads gain little and busy-wait.
        thread_count = min(get_cpu_count(), _MAX_THREADS)
        with limit_blas_threads(), ThreadPoolExecutor(thread_count, "tagloom-scores") as pool:
            yield from pool.map(call, jobs, buffersize=2 * thread_count)

    def _iter_jobs(self, rows: IntArray, progress: ProgressCallback) -> Iterator[Callable[[], ScoreTable]]:
        truth, keys = None, self._model.manifest.extractors
        for block_rows, features in iter_feature_blocks(self._library, keys, rows, "Scoring", progress):
            if truth is None or block_rows[-1] > truth.rows.max(initial=0):
                upcoming_rows = rows[np.searchsorted(rows, block_rows[0]) :][:_LABEL_TABLE_ROWS]
                truth = _GroundTruth(self._library.read_label_table(upcoming_rows), self._get_vocabulary())
            for part in make_row_slices(len(block_rows), len(self._thresholds), _MAX_CELLS_PER_JOB):
                part_features = {block: matrix[part] for block, matrix in features.items()}
                yield partial(self._score_block, block_rows[part], part_features, truth)

    def _score_block(self, rows: IntArray, features: Features, truth: _GroundTruth) -> ScoreTable:
        exists = np.isin(rows, truth.rows)  # An image can be deleted between the two reads.
        scores = self._indexed.predict_scores(features, captures=self._library.get_capture_metadata(rows))[exists]
        rows = rows[exists]
        indexes = np.searchsorted(truth.rows, rows)
        decisions = self._indexed.decide_labels(scores)
        # Acceptance is stored by model column, so that a rename does not invalidate it.
        cards = self._indexed.card_indexes
        is_accepted = decisions.accepted.take(cards, axis=1) & (cards >= 0)
        self._substitute_held_out(scores, [truth.identities[index] for index in indexes])

        is_stored = is_accepted | (scores >= self._thresholds)
        is_stored[truth.decided[indexes].nonzero()] = True
        for group in self._column_groups:
            is_stored[:, group] |= _select_top_scores(scores[:, group])
        images, columns = np.nonzero(is_stored)
        accepted_scores = np.where(is_accepted[images, columns], decisions.scores[images, cards[columns]], 0)
        states = truth.get_states(rows[images], columns)
        return ScoreTable.from_cells(states, rows[images], columns, scores[images, columns], accepted_scores)

    def _substitute_held_out(self, scores: FloatArray, identities: list[str]) -> None:
        index_by_identity, held_out_scores = self._held_out
        images = np.flatnonzero([identity in index_by_identity for identity in identities])
        if len(images):
            cells = held_out_scores[np.array([index_by_identity[identities[image]] for image in images])].tocoo()
            scores[images[cells.row], cells.col] = cells.data

    @cached_property
    def _held_out(self) -> tuple[dict[str, int], csr_array]:
        held_out = self._model.load_held_out()
        if held_out is None:
            return {}, csr_array((0, 0))
        identities = self._library.resolve_identities(held_out.hashes)
        return {identity: index for index, identity in enumerate(identities)}, held_out.plausibility


class _GroundTruth:
    """A `LabelTable` in the model's columns."""

    def __init__(self, table: LabelTable, vocabulary: ServedVocabulary) -> None:
        self.rows, self.identities = table.rows, table.identities
        model_labels = vocabulary.model_labels
        projection = np.array(
            [
                (index, column)
                for index, label in enumerate(table.labels)
                for column in vocabulary.get_model_columns(label.kind, label.name)
            ],
            dtype=np.intp,
        ).reshape(-1, 2)
        shape = len(table.labels), len(model_labels)
        to_model_columns = csr_array((np.ones(len(projection)), (projection[:, 0], projection[:, 1])), shape=shape)
        given, accepted, rejected = (
            csr_array(matrix @ to_model_columns).sign() for matrix in (table.present, table.accepted, table.rejected)
        )
        self.decided = csr_array(given.maximum(2 * accepted).maximum(3 * rejected))
        """Shape (rows, model labels): 1 + the state for `GIVEN`, `ACCEPTED` and `REJECTED`, else 0."""
        self._kind_indexes = np.array([LABEL_KINDS.index(card.kind) for card in model_labels], dtype=np.intp)
        self._is_annotated = np.column_stack([table.annotated_rows[kind] for kind in LABEL_KINDS])

    def get_states(self, rows: IntArray, columns: IntArray) -> IntArray:
        """Return the `LabelState` of each cell. Every one of `rows` must be in `self.rows`."""
        if not len(rows):
            return np.zeros(0, dtype=np.uint8)
        indexes = np.searchsorted(self.rows, rows)
        is_omitted = self._is_annotated[indexes, self._kind_indexes[columns]]
        decided = np.asarray(self.decided[indexes, columns]).astype(np.int8)
        return np.where(decided > 0, decided - 1, np.where(is_omitted, LabelState.OMITTED, LabelState.UNKNOWN))


def _select_top_scores(scores: FloatArray) -> BoolArray:
    """Mark each image's best labels and each label's best images in `scores` of shape (images, labels)."""
    image_count, label_count = scores.shape
    cutoffs = np.full((image_count, 1), _MIN_SCORE, dtype=scores.dtype)
    if label_count > (top := _TOP_LABELS_PER_IMAGE):
        cutoffs = np.maximum(cutoffs, np.partition(scores, -top - 1, axis=1)[:, [-top - 1]])
    is_selected: BoolArray = scores > cutoffs
    budget = -(-image_count * _TOP_LABELS_PER_IMAGE // max(label_count, 1))
    if candidate_count := min(image_count // _IMAGES_PER_CANDIDATE, budget):
        is_selected |= scores > np.partition(scores, -candidate_count - 1, axis=0)[-candidate_count - 1]
    return is_selected
