"""Generated training collections with the structure of real ones, and functions that derive variants of any."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, Features, IntArray, make_row_slices, normalize_rows
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.features import FeatureExtractor, get_block_size
from tagloom.labels import LABEL_KINDS, Label
from tagloom.library import TrainingCollection
from tagloom.model import Model, load_model
from tagloom.starter import load_starter_vocabulary
from tagloom_training.fitting import fit_model

_HIDDEN_SIZE = 48


def create_collection(
    features: Features,
    labels: Sequence[Label],
    listed: NDArray[Any] | csr_array,
    accepted: NDArray[Any] | None = None,
    rejected: NDArray[Any] | None = None,
) -> TrainingCollection:
    """Create a collection without capture metadata. The three matrices are images x labels, 0 or 1."""
    listed_cells = _to_sparse(listed)
    accepted_cells, rejected_cells = (
        _to_sparse(listed_cells.shape if cells is None else cells) for cells in (accepted, rejected)
    )
    row_count = listed_cells.shape[0]
    return TrainingCollection(
        identities=[f"{row:064x}" for row in range(row_count)],
        features=dict(features),
        labels=list(labels),
        present=_to_sparse(listed_cells.maximum(accepted_cells) > rejected_cells),
        listed=listed_cells,
        accepted=accepted_cells,
        rejected=rejected_cells,
        annotated_rows={
            kind: listed_cells @ np.array([label.kind == kind for label in labels], float) > 0 for kind in LABEL_KINDS
        },
        taken_at=np.full(row_count, np.nan),
        latitude=np.full(row_count, np.nan),
        longitude=np.full(row_count, np.nan),
        directories=[None] * row_count,
    )


def select_features(features: Features, rows: IntArray | BoolArray | slice | list[int]) -> Features:
    """Return the features of some images."""
    return {name: block[rows] for name, block in features.items()}


def select_rows(collection: TrainingCollection, rows: IntArray | BoolArray | slice) -> TrainingCollection:
    """Return the collection of some images."""
    arrays = ("present", "listed", "accepted", "rejected", "taken_at", "latitude", "longitude")
    changes: dict[str, Any] = {name: getattr(collection, name)[rows] for name in arrays}
    return replace(
        collection,
        identities=np.array(collection.identities)[rows].tolist(),
        directories=np.array(collection.directories, dtype=object)[rows].tolist(),
        features=dict(select_features(collection.features, rows)),
        annotated_rows={kind: annotated[rows] for kind, annotated in collection.annotated_rows.items()},
        **changes,
    )


def fit_collection(collection: TrainingCollection, directory: Path | None = None, **options: Any) -> Model:
    """Fit without loading the image encoder, and return the model as it is read back from its files."""
    extractor = FeatureExtractor(collection.features, reference=[1.0], lazy=True)
    with tempfile.TemporaryDirectory() as scratch:
        directory = directory or Path(scratch)
        fit_model(collection, directory, version=directory.name, extractor=extractor, **options)
        return load_model(directory)


def generate_collection(
    images: int, tags: int, concepts: int = 0, blocks: Sequence[str] = ("color", "edge"), seed: int = 0
) -> TrainingCollection:
    """Mix two themes of unequal popularity in each image. A theme has a mean vector and a long-tailed list of labels.

    An image gets about seven tags, as in NUS-WIDE, of which one is random, and about two concepts.
    """
    random = np.random.default_rng(seed)
    theme_count = max(6, tags // 6)
    popularity = 1 / (np.arange(theme_count) + 10)
    themes = random.choice(theme_count, (images, 2), p=popularity / popularity.sum())
    means = random.standard_normal((theme_count, _HIDDEN_SIZE), dtype=np.float32)
    features = {}
    for block in blocks:
        mixing = random.standard_normal((_HIDDEN_SIZE, size := get_block_size(block)), dtype=np.float32)
        features[block] = np.empty((images, size), dtype=np.float32)
        for rows in make_row_slices(images, size):
            hidden = means[themes[rows, 0]] + 0.6 * means[themes[rows, 1]]
            clean = (hidden + random.standard_normal(hidden.shape, dtype=np.float32)) @ mixing
            features[block][rows] = normalize_rows(clean + 6 * random.standard_normal(clean.shape, dtype=np.float32))

    def draw_columns(label_count: int, first_count: int, second_count: int, random_count: int) -> IntArray:
        if not label_count:
            return np.zeros((images, 0), dtype=np.intp)
        lists = random.permutation(np.arange(theme_count * 12) % label_count).reshape(theme_count, 12)
        sources = themes[:, [0] * first_count + [1] * second_count]
        ranks = np.minimum(random.geometric(0.25, sources.shape) - 1, 11)
        return np.hstack([lists[sources, ranks], random.integers(label_count, size=(images, random_count))])

    columns = np.hstack([draw_columns(concepts, 2, 0, 0), concepts + draw_columns(tags, 6, 2, 1)])
    cells = np.ones(columns.size, dtype=np.float32), (np.arange(images).repeat(columns.shape[1]), columns.ravel())
    labels = [Label("concept", f"c{k:05}") for k in range(concepts)] + [Label("tag", f"t{k:05}") for k in range(tags)]
    return create_collection(features, labels, csr_array(cells, (images, concepts + tags)).sign())


def generate_named_collection(images: int, names: Sequence[str], seed: int = 0) -> TrainingCollection:
    """Give each image one of the starter's `names`, and an embedding that only partly agrees with that name."""
    random, vocabulary = np.random.default_rng(seed), load_starter_vocabulary(DEFAULT_ENCODER)
    subjects, texts = np.arange(images) % len(names), vocabulary.encode_names(names, DEFAULT_ENCODER)
    appearances, noise, common = (
        normalize_rows(random.standard_normal((count, texts.shape[1]))) for count in (len(names), images, 1)
    )
    strengths = random.normal(0.21, 0.06, (images, 1))
    embeddings = normalize_rows(
        strengths * texts[subjects] + 0.35 * appearances[subjects] + 0.55 * noise + 0.73 * common
    )
    labels = [Label("tag", name) for name in names]
    return create_collection(
        {DEFAULT_ENCODER.name: embeddings.astype(np.float32)}, labels, np.eye(len(names))[subjects]
    )


def _to_sparse(cells: Any) -> csr_array:
    matrix: csr_array = csr_array(cells, dtype=np.float32)
    return matrix
