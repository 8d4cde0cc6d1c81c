"""The combined cost in accuracy of an encoder's reduced decode, int8 and token merging, against its fp32 checkpoint.

python -m benchmarks.encoder_accuracy TABLE... [--images N] [--encoder NAME]

It reads training rows only. "Learned" is leave-one-out kernel ridge regression, so every row is held out.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from benchmarks.peer_encoder import write_peer_graph
from benchmarks.training import encode_with_peer, iter_targets, sample_training_rows
from tagloom.arrays import FloatArray, normalize_rows
from tagloom.connectors.examples import Example
from tagloom.cpus import get_cpu_count
from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, EncoderSpec
from tagloom.images import decode_image
from tagloom.progress import ignore_progress
from tagloom_training.metrics import compute_f1_and_map

_RIDGE_PENALTY = 0.3
_MIN_POSITIVE_COUNT = 5
"""Rarer labels add more noise than signal to a comparison this fine."""


def encode_with_tagloom(encoder: EncoderSpec, examples: Sequence[Example]) -> FloatArray:
    encode = encoder.image.load(ignore_progress)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return np.array(list(pool.map(lambda example: encode(decode_image(example.path)).embedding, examples)))


def predict_leave_one_out(embeddings: FloatArray, targets: FloatArray) -> FloatArray:
    """Return rows x labels: each row's scores from a fit on all the other rows."""
    centred = normalize_rows(embeddings - embeddings.mean(axis=0))
    inverse = np.linalg.inv(np.exp(centred @ centred.T - 1) + _RIDGE_PENALTY * np.eye(len(embeddings)))
    scores: FloatArray = targets - inverse @ (targets - targets.mean(axis=0)) / inverse.diagonal()[:, None]
    return scores


def format_comparisons(
    encoder: EncoderSpec, examples: Sequence[Example], baseline: FloatArray, candidate: FloatArray
) -> Iterator[str]:
    """Yield table cells: the F1 and mAP of the `baseline` embeddings, and their change with `candidate`."""
    for kind, rows, all_targets, names in iter_targets(examples):
        columns = np.flatnonzero(all_targets.sum(axis=0) >= _MIN_POSITIVE_COUNT)
        targets, texts = all_targets[:, columns], encoder.text.encode_texts(names[column] for column in columns)
        for scorer_name, both_scores in (
            ("learned", [predict_leave_one_out(embeddings[rows], targets) for embeddings in (baseline, candidate)]),
            ("zero-shot", [embeddings[rows] @ texts.T for embeddings in (baseline, candidate)]),
        ):
            pairs = zip(*(compute_f1_and_map(scores, csr_array(targets)) for scores in both_scores), strict=True)
            yield f"{kind}s, {scorer_name} | " + " | ".join(f"{old:.3f} | {new - old:+.4f}" for old, new in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=1500, help="training rows from each table")
    parser.add_argument("--encoder", choices=ENCODERS, default=DEFAULT_ENCODER.name)
    options = parser.parse_args()
    encoder = ENCODERS[options.encoder]
    print("| data | cosine | scores | fp32 F1 | change | fp32 mAP | change |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        graph_path = write_peer_graph(Path(directory), encoder)
        for table_path in options.tables:
            examples = sample_training_rows(table_path, options.images)
            baseline, candidate = (
                encode_with_peer(graph_path, examples, encoder),
                encode_with_tagloom(encoder, examples),
            )
            mean_cosine = np.vecdot(baseline, candidate).mean()
            for cells in format_comparisons(encoder, examples, baseline, candidate):
                print(f"| {table_path.resolve().parent.name} | {mean_cosine:.3f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
