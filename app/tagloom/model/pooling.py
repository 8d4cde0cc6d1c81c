"""Pooled words: an image's tokens as one vector of fixed size, which every method can read."""

from dataclasses import dataclass

import numpy as np

from tagloom.arrays import Features, FloatArray
from tagloom.encoders import EncoderSpec


@dataclass(frozen=True)
class WordPooling:
    """The words are the names of the library's most frequent labels, and the starter's everyday things."""

    directions: FloatArray
    """words x token size."""
    means: FloatArray
    """For each word, its best token's mean cosine in the collection."""
    label_directions: FloatArray
    """The version's own labels x token size: what the tokens of each look like, also where its name says nothing."""


@dataclass(frozen=True)
class EnsembleFeatures:
    """Some images, as the feature space and the name priors read them."""

    blocks: Features
    """The extracted blocks, with the pooled words in place of the tokens."""
    embeddings: FloatArray | None
    """images x (embedding size + words): the embedding, then each word's centred cosine. `None` without an encoder."""


def pool_features(features: Features, encoder: EncoderSpec | None, pooling: WordPooling | None) -> EnsembleFeatures:
    """Replace the tokens among `features` by their pooled words."""
    if encoder is None:
        return EnsembleFeatures(features, None)
    if pooling is None or (tokens := encoder.get_tokens(features)) is None:
        return EnsembleFeatures(features, features[encoder.name])
    cosines = tokens.compute_best_cosines(pooling.directions)
    cosines -= pooling.means
    embeddings = np.hstack([features[encoder.name], cosines])
    # Most words are absent from an image. Rectifying and squaring leaves the few that stand out.
    np.square(np.maximum(cosines, 0, out=cosines), out=cosines)
    return EnsembleFeatures({**features, encoder.token_block: cosines}, embeddings)
