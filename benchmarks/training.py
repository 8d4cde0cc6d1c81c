"""`tagloom train` from pixels and from stored features, against a peer. Run it on an idle machine.

python -m benchmarks.training TABLE [--images N] [--keep DIR]

The peer encodes in fp32, then fits one class-balanced logistic regression for each label. The command's times include
start-up, tuning and storage. The peer's exclude those, and the last row excludes only start-up.
"""

import argparse
import csv
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks.peer_encoder import PeerEncoder, write_peer_graph
from benchmarks.serving import time_command
from tagloom.arrays import FloatArray, IntArray
from tagloom.connectors.examples import Example
from tagloom.connectors.reading import read_source
from tagloom.cpus import get_cpu_count
from tagloom.encoders import DEFAULT_ENCODER, EncoderSpec
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor
from tagloom.labels import LABEL_KINDS, LabelKind
from tagloom_training.pipeline import train


def sample_training_rows(table_path: Path, row_count: int | None) -> list[Example]:
    """Return a seeded sample of the table's training rows, or all of them if `row_count` is `None`."""
    examples = read_source(table_path).training
    return [examples[row] for row in sorted(np.random.default_rng(0).permutation(len(examples))[:row_count])]


def write_table(path: Path, examples: Sequence[Example]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *(f"{kind}s" for kind in LABEL_KINDS)])
        for example in examples:
            cells = ([label.name for label in example.labels if label.kind == kind] for kind in LABEL_KINDS)
            writer.writerow([example.path.resolve(), *(json.dumps(names) if names else "" for names in cells)])
    return path


def iter_targets(examples: Sequence[Example]) -> Iterator[tuple[LabelKind, IntArray, FloatArray, list[str]]]:
    """Yield each label kind in use, the rows that have it, their rows x labels indicators, and the label names."""
    for kind in LABEL_KINDS:
        row_names = [[label.name for label in example.labels if label.kind == kind] for example in examples]
        if len(rows := np.flatnonzero([len(names) for names in row_names])):
            binarizer = MultiLabelBinarizer()
            targets = binarizer.fit_transform([row_names[row] for row in rows]).astype(np.float32)
            yield kind, rows, targets, list(binarizer.classes_)


def encode_with_peer(
    graph_path: Path, examples: Sequence[Example], encoder: EncoderSpec = DEFAULT_ENCODER
) -> FloatArray:
    """Run one single-threaded session on each core, which is the peer's best configuration for many images."""
    encode = PeerEncoder(graph_path, thread_count=1, encoder=encoder)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return np.array(list(pool.map(lambda example: encode(example.path.read_bytes()), examples)))


def time_peer(graph_path: Path, examples: Sequence[Example]) -> tuple[float, float]:
    """Return the seconds to encode, and to fit on every core with scikit-learn's default penalty."""
    start_time = time.perf_counter()
    embeddings = encode_with_peer(graph_path, examples)
    fit_start_time = time.perf_counter()
    for _, rows, targets, _ in iter_targets(examples):
        probe = OneVsRestClassifier(LogisticRegression(class_weight="balanced"), n_jobs=get_cpu_count())
        probe.fit(embeddings[rows], targets)
    return fit_start_time - start_time, time.perf_counter() - fit_start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--images", type=int, help="use only this many of the training rows")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the trained model")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error("--keep must name a new directory, or its stored features would be reused")
    examples = sample_training_rows(options.table, options.images)
    FeatureExtractor(DEFAULT_BLOCKS)  # The download and the build are timed for neither side.
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model_directory = options.keep or directory / "model"
        table_path = write_table(directory / "table.csv", examples)
        first_seconds = time_command("train", table_path, f"--out={model_directory}")
        refit_seconds = time_command("train", f"--out={model_directory}", "--force")
        start_time = time.perf_counter()
        train(None, model_directory, force=True)
        python_seconds = time.perf_counter() - start_time
        encoding_seconds, probe_seconds = time_peer(write_peer_graph(directory), examples)
    print(f"| {len(examples):,} images | tagloom, s | peer, s | ratio |\n| --- | --- | --- | --- |")
    for name, seconds, peer_seconds in (
        ("from pixels", first_seconds, encoding_seconds + probe_seconds),
        ("refit from stored features", refit_seconds, probe_seconds),
        ("the same, as a Python call", python_seconds, probe_seconds),
    ):
        print(f"| {name} | {seconds:.1f} | {peer_seconds:.1f} | {peer_seconds / seconds:.2f}x |")


if __name__ == "__main__":
    main()
