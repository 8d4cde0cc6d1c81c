"""Which starter labels a version keeps, and what the starter says about the library's label names."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from tagloom.arrays import BoolArray, FloatArray, make_row_slices
from tagloom.encoders import EncoderSpec
from tagloom.labels import LABEL_KINDS, LabelKind
from tagloom.library import TrainingCollection
from tagloom.model import Model, StarterMode
from tagloom.progress import ProgressCallback
from tagloom.starter import StarterVocabulary

_WELL_TAGGED_WEIGHT = 0.8
"""The ensemble's weight from which the library's labels lead: 100 annotated images, whose labels cover the rest."""
_MIN_SYNONYM_COSINE = 0.5
"""A translation of a starter word is about this close to it; most place names are further from every word."""
_MIN_WORD_PROBABILITY, _MIN_SYNONYM_PROBABILITY = 0.1, 0.4
_MAX_EXAMPLES = 200
_TEXT_BATCH_SIZE = 32


def select_starter_kinds(mode: StarterMode, collection: TrainingCollection) -> set[LabelKind]:
    """Return the kinds of starter label that a version keeps. A library without labels keeps both."""
    if mode in {"auto", "all"} or not collection.present.nnz:
        return set(LABEL_KINDS)
    annotated_kinds = {kind for kind, rows in collection.annotated_rows.items() if rows.any()}
    if mode == "none" or "concept" in annotated_kinds:
        return set()
    return {"concept"} if annotated_kinds else set(LABEL_KINDS)


def select_fallback_kinds(mode: StarterMode, ensemble_weights: Mapping[LabelKind, float]) -> tuple[LabelKind, ...]:
    """Return the kinds whose starter labels appear only on images that have no accepted library label."""
    leading_kinds = {kind for kind, weight in ensemble_weights.items() if weight >= _WELL_TAGGED_WEIGHT}
    if mode != "auto" or not leading_kinds:
        return ()
    return LABEL_KINDS if "concept" in leading_kinds else ("tag",)


def encode_names(
    names: Sequence[str],
    is_encoded: BoolArray,
    vocabulary: StarterVocabulary,
    encoder: EncoderSpec,
    previous: Model | None,
    progress: ProgressCallback,
) -> FloatArray:
    """Return names x embedding size, with zeros outside `is_encoded`.

    The text tower is slow, so the vectors that `previous` has for names outside `vocabulary` are reused. The caller
    passes only a version that has the same encoder.
    """
    vectors: dict[str, FloatArray] = {}
    if previous is not None and (stored := previous.weights.names) is not None:
        pairs = zip(stored.names, stored.texts, strict=True)
        vectors = {name: vector for name, vector in pairs if vector.any() and vocabulary.get_column(name) is None}
    missing = sorted(set(compress(names, is_encoded)) - vectors.keys())
    for part in make_row_slices(len(missing), 1, cells=_TEXT_BATCH_SIZE):
        vectors.update(zip(missing[part], vocabulary.encode_names(missing[part], encoder), strict=True))
        progress("Reading the labels' names", part.stop, len(missing))
    texts = np.zeros((len(names), encoder.embedding_size), dtype=np.float32)
    for column in np.flatnonzero(is_encoded).tolist():
        texts[column] = vectors[names[column]]
    return texts


def find_visible_labels(
    collection: TrainingCollection,
    candidates: BoolArray,
    embeddings: FloatArray,
    texts: FloatArray,
    vocabulary: StarterVocabulary,
) -> BoolArray:
    """Return the `candidates` whose name is a common word, or close to one, that the encoder sees in their examples.

    `giraffe` on every photo of one zoo visit is such a label. `Lisbon` is not, even on photos that look like it.
    """
    is_visible = np.zeros_like(candidates)
    examples_by_label = collection.present.T.tocsr()
    for column in np.flatnonzero(candidates).tolist():
        name, rows = collection.labels[column].leaf, examples_by_label[[column]].indices
        if (vocabulary.vectors @ texts[column]).max(initial=0) >= _MIN_SYNONYM_COSINE:
            examples = embeddings[rows[:: len(rows) // _MAX_EXAMPLES + 1]]
            probabilities = vocabulary.predict_names(examples, [name], texts[[column]])
            is_synonym = vocabulary.get_column(name) is None
            is_visible[column] = probabilities.mean() >= (
                _MIN_SYNONYM_PROBABILITY if is_synonym else _MIN_WORD_PROBABILITY
            )
    return is_visible
