"""Average precision, by which training chooses and serving compares versions."""

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, make_row_slices


def compute_average_precisions(scores: FloatArray, truth: csr_array) -> FloatArray:
    """Each label's average precision as scikit-learn defines it, ties included; NaN where it has no positive."""
    positives = csr_array(truth.T)
    precisions = np.full(scores.shape[1], np.nan)
    for columns in make_row_slices(scores.shape[1], len(scores)):
        block = np.ascontiguousarray(scores[:, columns].T, dtype=np.promote_types(scores.dtype, np.float32))
        for label, label_scores, ordered in zip(range(columns.start, columns.stop), block, np.sort(block), strict=True):
            hits = np.sort(label_scores[positives.indices[positives.indptr[label] : positives.indptr[label + 1]]])
            if len(hits):
                precisions[label] = np.mean(
                    (len(hits) - hits.searchsorted(hits)) / (len(label_scores) - ordered.searchsorted(hits))
                )
    return precisions
