"""Chooses the words over which tokens are pooled, and gives each label's name its best token."""

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.encoders.tokens import ImageTokens
from tagloom.model.names import NameClassifier
from tagloom.model.pooling import WordPooling
from tagloom_training.methods.targets import Targets

_MAX_LABEL_WORDS = 320
_MAX_SAMPLE_ROWS = 1_000
_EVERYDAY_TOKEN_WEIGHT, _OTHER_TOKEN_WEIGHT = 0.7, 0.15
"""Of a name's best token, beside the embedding's 1. Everyday things are often small, as in the starter."""


def fit_pooling(tokens: ImageTokens, names: NameClassifier, counts: FloatArray) -> tuple[WordPooling, FloatArray]:
    """Return the pooling, and the labels' texts for `EnsembleFeatures.embeddings`: labels x (embedding size + words).

    Args:
        tokens: Those of the collection.
        names: The labels' names.
        counts: Each label's number of examples.
    """
    vocabulary, projection = names.vocabulary, tokens.format.projection
    texts = vocabulary.get_matching_vectors(names.names, names.texts)
    everyday = vocabulary.get_everyday_columns()
    columns = np.array([-1 if (column := vocabulary.get_column(name)) is None else column for name in names.names])
    frequent = np.argsort(-counts, kind="stable")
    labels = np.sort(frequent[texts[frequent].any(axis=1)][:_MAX_LABEL_WORDS])
    others = np.setdiff1d(everyday, columns[labels])
    other_texts = vocabulary.get_matching_vectors(
        [vocabulary.labels[x].name for x in others], vocabulary.vectors[others]
    )
    directions = np.vstack([texts[labels], other_texts]) @ projection
    means = tokens[:: len(tokens) // _MAX_SAMPLE_ROWS + 1].compute_best_cosines(directions).mean(axis=0)

    weights = np.zeros((len(texts), len(directions)), dtype=np.float32)
    is_everyday = np.isin(columns[labels], everyday)
    weights[labels, np.arange(len(labels))] = np.where(is_everyday, _EVERYDAY_TOKEN_WEIGHT, _OTHER_TOKEN_WEIGHT)
    return WordPooling(directions, means, texts @ projection), np.hstack([texts, weights])


def add_example_directions(
    pooling: WordPooling, pooled_words: FloatArray, targets: Targets, name_weights: FloatArray
) -> WordPooling:
    """Move the direction of a label with a low name weight, such as `Rex`, to the words that its examples show."""
    weights = csr_array(targets.present.T.multiply(1 / np.maximum(targets.counts, 1)[:, None]))
    means = weights @ np.sqrt(pooled_words)
    # Less one deviation, a word that only one example shows counts for nothing.
    shared = np.maximum(means - np.sqrt(np.maximum(weights @ pooled_words - means**2, 0)), 0)
    examples = normalize_rows(normalize_rows(shared) ** 4 @ pooling.directions)
    directions = examples + name_weights[:, None] * (pooling.label_directions - examples)
    return WordPooling(pooling.directions, pooling.means, directions.astype(np.float32))
