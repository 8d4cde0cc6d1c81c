"""Learns how known tags change the other labels' odds, and scores each given label against the image's others."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, get_top_columns, make_row_slices
from tagloom.labels import LabelKind
from tagloom.model.ensemble.refinement import REFINEMENT_INPUTS
from tagloom.model.ensemble.stacking import StackingNetwork
from tagloom_training.fitting.base_models import FoldScores
from tagloom_training.fitting.stacking import fit_network
from tagloom_training.fitting.tasks import run_local_tasks
from tagloom_training.methods import TrainingSet
from tagloom_training.methods.targets import get_cell_rows, replace_values

_SUGGESTIONS_PER_IMAGE = 20
_UNITS = 6
_MAX_TRAINING_IMAGES, _MAX_TRAINING_CELLS = 1_600, 800_000


class RefinementFitter:
    """Works on the held-out rows `test`, fold after fold, whose blend `probabilities` are rows x labels."""

    def __init__(self, test: TrainingSet, folds: Sequence[FoldScores], probabilities: FloatArray) -> None:
        self._test, self._folds, self._probabilities = test, folds, probabilities
        self._tags = test.present.copy()
        self._tags.data[self._tags.indices < test.kinds[0].label_count] = 0
        self._tags.eliminate_zeros()

    def fit_networks(self) -> dict[LabelKind, StackingNetwork]:
        """Reveal a random subset of each image's tags, and learn to predict the rest of its labels."""
        seed = self._test.seed
        random = np.random.default_rng(seed)
        images = np.flatnonzero(np.diff(self._tags.indptr))
        images = images[:: len(images) // min(_MAX_TRAINING_IMAGES, _MAX_TRAINING_CELLS // self._tags.shape[1]) + 1]
        if not len(images):
            return {}
        known = self._tags[images]
        sizes, rows = np.diff(known.indptr), get_cell_rows(known)
        ranks = np.argsort(np.lexsort((random.random(known.nnz), rows))) - known.indptr[rows]
        known = replace_values(known, (ranks < random.integers(1, np.maximum(sizes, 2))[rows]).astype(np.float32))
        known.eliminate_zeros()
        inputs = np.concatenate(self._map_inputs(lambda _, part: part, images, known), axis=1)
        truth, hidden = self._test.present[images].toarray() > 0, known.toarray() == 0
        return {
            kind: fit_network(
                inputs[:, :, columns],
                REFINEMENT_INPUTS,
                truth[:, columns],
                hidden[:, columns] & targets.annotated[images, None],
                units=_UNITS,
                seed=seed,
            )
            for kind, targets, columns in self._test.list_kinds()
        }

    def predict_plausibility(self, networks: Mapping[LabelKind, StackingNetwork]) -> FloatArray:
        """Return rows x labels: each label's probability given all the image's other tags."""
        plausibility = self._probabilities.copy()
        sizes = np.diff(self._tags.indptr)
        tagged_images = np.flatnonzero(sizes)

        def score_all_labels(cases: slice, inputs: FloatArray) -> None:
            for kind, _, columns in self._test.list_kinds():
                plausibility[tagged_images[cases], columns] = networks[kind].predict(inputs[:, :, columns])

        self._map_inputs(score_all_labels, tagged_images, self._tags[tagged_images])

        images, tags = get_cell_rows(self._tags), self._tags.indices
        plausibility[images, tags] = self._probabilities[images, tags]
        images, tags = images[sizes[images] > 1], tags[sizes[images] > 1]
        other_tags = self._tags[images]
        other_tags.data[other_tags.indices == tags[get_cell_rows(other_tags)]] = 0
        other_tags.eliminate_zeros()

        def score_omitted_tags(cases: slice, inputs: FloatArray) -> None:
            tag_inputs = inputs[:, np.arange(inputs.shape[1]), tags[cases]]
            plausibility[images[cases], tags[cases]] = networks["tag"].predict(tag_inputs)

        self._map_inputs(score_omitted_tags, images, other_tags)
        return plausibility

    def _map_inputs[T](self, function: Callable[[slice, FloatArray], T], images: IntArray, known: csr_array) -> list[T]:
        """Call `function` on each block of the cases, which are sorted by image, with its refinement inputs."""

        def process_block(fold: FoldScores, start: int, cases: slice) -> T:
            rows, indices = np.unique(images[cases], return_inverse=True)
            cosines = fold.cosines[rows - start]
            return function(
                cases, fold.context.compute_inputs(self._probabilities[rows], cosines, indices, known[cases])
            )

        start, tasks = 0, []
        for fold in self._folds:
            first, last = np.searchsorted(images, [start, start + len(fold.cosines)]).tolist()
            for block in make_row_slices(last - first, max(self._probabilities.shape[1], 500), cells=250_000):
                tasks.append(partial(process_block, fold, start, slice(first + block.start, first + block.stop)))
            start += len(fold.cosines)
        return run_local_tasks(tasks)


def select_audit_cells(plausibility: FloatArray, present: csr_array) -> csr_array:
    """Keep the cells that an audit reads: each image's given labels, and its most plausible labels."""
    kept = present.toarray() > 0
    np.put_along_axis(kept, get_top_columns(plausibility, _SUGGESTIONS_PER_IMAGE), True, axis=1)
    return csr_array((plausibility[kept].astype(np.float32), kept.nonzero()), shape=present.shape)
