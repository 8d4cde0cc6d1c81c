"""A labeled table as training and test collections, with its features cached between runs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import Features, FloatArray, IntArray
from tagloom.connectors.examples import Example
from tagloom.connectors.reading import read_source
from tagloom.cpus import get_cpu_count
from tagloom.features import FeatureExtractor, parse_blocks
from tagloom.features.classic import CLASSIC_BLOCKS
from tagloom.images import decode_image
from tagloom.labels import Label, LabelKind
from tagloom.library import TrainingCollection
from tagloom.model import Model
from tagloom_training.metrics import compute_f1_and_map
from tests.support.collections import create_collection


class Trial:
    """One table's training and test rows. The labels are those of the training rows, concepts first.

    Args:
        blocks: A value of `--features`.
        cache_directory: Holds one file for each collection and block, which is computed if it is missing.
    """

    def __init__(self, table: Path, blocks: str, cache_directory: Path) -> None:
        source = read_source(table)
        training = source.training
        examples = [*training, *source.test]
        self.ids = [example.id for example in training]
        self.test_ids = [example.id for example in source.test]
        labels = sorted({label for example in training for label in example.labels})
        features = _load_features(examples, parse_blocks(blocks), cache_directory / table.parent.name)
        self.training = _create_collection(training, labels, features, slice(len(training)))
        self.test = _create_collection(source.test, labels, features, slice(len(training), None))

    def get_columns(self, kind: LabelKind) -> IntArray:
        """Return the columns of one kind of label."""
        return np.flatnonzero([label.kind == kind for label in self.training.labels])

    def predict_scores(self, model: Model, method: str = "blend") -> FloatArray:
        """Return test rows x labels: the model's scores for the collection's own labels, without capture metadata."""
        return model.predict_scores(self.test.features, method)[:, self.find_model_columns(model)]

    def find_model_columns(self, model: Model) -> list[int]:
        """Return each label's column in `model`."""
        return [model.get_column(label.kind, label.name) or 0 for label in self.training.labels]

    def format_metrics(self, kind: LabelKind, scores: FloatArray) -> str:
        """Return `F1 / mAP` for `scores`, which is test rows x this kind's labels."""
        rows = self.test.annotated_rows[kind]
        f1, mean = compute_f1_and_map(scores[rows], csr_array(self.test.present[rows][:, self.get_columns(kind)]))
        return f"{f1:.3f} / {mean:.3f}"


def _create_collection(
    examples: Sequence[Example], labels: Sequence[Label], features: Features, rows: slice
) -> TrainingCollection:
    columns = {label: column for column, label in enumerate(labels)}
    listed = np.zeros((len(examples), len(labels)), dtype=np.float32)
    for row, example in enumerate(examples):
        listed[row, [columns[label] for label in example.labels if label in columns]] = 1
    return create_collection({name: block[rows] for name, block in features.items()}, labels, listed)


def _load_features(examples: Sequence[Example], blocks: Sequence[str], directory: Path) -> Features:
    directory.mkdir(parents=True, exist_ok=True)
    if missing := [block for block in blocks if not (directory / f"{block}.npz").exists()]:
        extractor = FeatureExtractor(missing if CLASSIC_BLOCKS.keys() >= set(missing) else blocks)
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            results = list(pool.map(lambda example: extractor.extract(decode_image(example.path)), examples))
        for block in missing:
            vectors = np.vstack([features[block] for features in results])
            np.savez(directory / f"{block}.npz", ids=[example.id for example in examples], vectors=vectors)
    features = {}
    for block in blocks:
        with np.load(directory / f"{block}.npz") as stored:
            rows = {image_id: row for row, image_id in enumerate(stored["ids"].tolist())}
            features[block] = stored["vectors"][[rows[example.id] for example in examples]]
    return features
