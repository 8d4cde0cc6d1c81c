"""A user's own vocabulary: accuracy without examples, what `min_precision` delivers, and the cost of 30,000 terms.

python -m benchmarks.vocabulary terms|precision|scale DATA [--work DIR] [--only NAME ...] [--split training]

DATA holds coco/, corel5k/, nuswide/ and ucmerced/. Features are cached in --work, so a second run encodes nothing.
`scale` stores random vectors for all but 200 of its texts, because the text tower would take two CPU hours for them.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.trial import Trial
from tagloom.annotation.tagger import Tagger, limit_blas_threads
from tagloom.annotation.texts import get_tower_key, read_term_texts
from tagloom.annotation.vocabulary import ServedVocabulary, VocabularyCache
from tagloom.arrays import IntArray, normalize_rows
from tagloom.connectors.reading import read_source
from tagloom.curation.vocabulary import import_vocabulary, plan_import
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.features import DEFAULT_BLOCKS
from tagloom.images import decode_image
from tagloom.labels import LABEL_KINDS
from tagloom.model import Model
from tagloom.repository import ModelRepository
from tests.support.collections import create_collection, fit_collection
from tests.support.server import run_tagloom

_MIN_PRECISIONS = (None, 0.8, 0.9, 0.95)
_TERM_COUNT, _ENCODED_PHRASE_COUNT, _PHOTO_COUNT = 30_000, 200, 40


def measure_terms(data: Path, trial: Trial, split: str, example_counts: Sequence[int]) -> None:
    """UC Merced's 21 classes, closed: with no example, then with some of all classes, or of every third class."""
    test_ids = [example.id for example in read_source(data / "ucmerced/labels.tsv").test]
    collection, ids = (trial.test, test_ids) if split == "test" else (trial.training, trial.ids)
    table = (data / "ucmerced/vocabulary.csv").read_text()
    names = [row.split(",")[0].split("|")[1] for row in table.splitlines()[1:]]
    truth, training_truth = _find_classes(names, ids), _find_classes(names, trial.ids)
    with tempfile.TemporaryDirectory() as directory, ModelRepository.open(directory, database_url="") as repository:
        library = repository.library

        def print_accuracy(title: str, model: Model) -> None:
            vocabulary = VocabularyCache(repository, model).get()
            decisions = vocabulary.decide_labels(vocabulary.predict_scores(collection.features))
            scores = decisions.scores[:, [vocabulary.find_column(name) or 0 for name in names]]
            is_right, counts = scores.argmax(axis=1) == truth, decisions.accepted.sum(axis=1)
            print(
                f"{title}: best class right {is_right.mean():.3f} (mean score {scores.max(axis=1).mean():.3f}); one "
                f"class {(counts == 1).mean():.3f}, of which right {is_right[counts == 1].mean():.3f}; "
                f"several {(counts > 1).sum()} of {len(ids)}"
            )

        for title, text in ("names only", "label,group\n" + ",g\n".join([*names, ""])), ("the whole file", table):
            import_vocabulary(repository, text.encode(), closed=True)
            print_accuracy(title, repository.load_model())
        labels = [term.label for term in library.get_terms()]
        is_class = np.eye(len(names), dtype=bool)[training_truth]
        for count, step in product(example_counts, (1, 3)):
            given = (is_class & (is_class.cumsum(axis=0) <= count))[:, ::step]
            examples = create_collection(trial.training.features, labels[::step], given)
            model = fit_collection(examples, term_texts=read_term_texts(library, DEFAULT_ENCODER, labels))
            print_accuracy(f"{count} examples of {given.shape[1]} classes", model)


def _find_classes(names: Sequence[str], ids: Sequence[str]) -> IntArray:
    """An image's class is its file name without the digits."""
    stems = [name.replace(" ", "") for name in names]
    return np.array([stems.index(re.sub(r"\d+", "", Path(id).stem)) for id in ids])


def measure_precision(name: str, trial: Trial) -> None:
    """Precision and recall of the accepted library labels, on the test rows that have a label of their kind."""
    with tempfile.TemporaryDirectory() as directory:
        model = fit_collection(trial.training, Path(directory))
        vocabulary = ServedVocabulary(model)
        scores, columns = vocabulary.predict_scores(trial.test.features), trial.find_model_columns(model)
        accepted = [vocabulary.decide_labels(scores, min_precision=p).accepted[:, columns] for p in _MIN_PRECISIONS]
    for kind in LABEL_KINDS:
        rows, labels = trial.test.annotated_rows[kind], trial.get_columns(kind)
        if (truth := trial.test.present.toarray()[rows][:, labels] > 0).any():
            for min_precision, decisions in zip(_MIN_PRECISIONS, accepted, strict=True):
                predicted = decisions[rows][:, labels]
                print(
                    f"{name} {kind}s, min_precision {min_precision}: precision "
                    f"{truth[predicted].mean():.3f} of {predicted.sum()}, "
                    f"recall {predicted[truth].mean():.3f}, coverage {predicted.any(axis=1).mean():.3f}"
                )


def measure_scale(data: Path) -> None:
    """Import a four-level vocabulary into a running service, then compare the CPU time of one annotation."""
    paths = [f"node {index}" for index in range(20)]
    for index in range(20, _TERM_COUNT):
        paths.append(f"{paths[(index - 20) // 12]}|node {index}")
    rows = (f"{path},{index},synonym {index},description {index}\n" for index, path in enumerate(paths))
    table = "".join(["label,id,synonyms,description\n", *rows]).encode()
    photos = sorted((data / "coco/images").iterdir())[:_PHOTO_COUNT]
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as large:
        with ModelRepository.open(large, database_url="") as repository:
            phrases = plan_import(repository.library, DEFAULT_ENCODER, table).phrases[_ENCODED_PHRASE_COUNT:]
            shape = len(phrases), DEFAULT_ENCODER.embedding_size
            vectors = normalize_rows(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))
            repository.library.store_text_vectors(
                get_tower_key(DEFAULT_ENCODER), dict(zip(phrases, vectors, strict=True))
            )
        _measure_background_import(Path(large), table, photos[0].read_bytes())
        taggers = [Tagger(ModelRepository.open(directory, database_url="")) for directory in (plain, large)]
        with limit_blas_threads():
            seconds = np.array([[_time_annotation(x, decode_image(path)) for x in taggers] for path in photos])
    before, after = np.median(seconds, axis=0)
    print(f"annotate: {1e3 * before:.0f} ms of CPU, then {1e3 * after:.0f} ms ({after / before - 1:+.0%})")


def _measure_background_import(model: Path, table: bytes, photo: bytes) -> None:
    with run_tagloom(model) as server:
        client, started_at, latencies, progress = server.client, time.perf_counter(), [], set()
        response = client.put("/vocabulary", content=table).raise_for_status()
        print(f"PUT /vocabulary: {response.status_code} after {time.perf_counter() - started_at:.1f} s")
        while (status := client.get("/vocabulary/import").json())["state"] == "running":
            progress.add(status["completed"])
            latencies.append(client.post("/annotate", content=photo).raise_for_status().elapsed.total_seconds())
        print(f"{status['state']} after {time.perf_counter() - started_at:.0f} s, in {len(progress)} steps of progress")
        print(f"/annotate meanwhile: median {statistics.median(latencies):.2f} s, longest {max(latencies):.1f} s")


def _time_annotation(tagger: Tagger, image: Image.Image) -> float:
    started_at = time.process_time()
    tagger.annotate(image)
    return time.process_time() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["terms", "precision", "scale"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tagloom-reproduce"))
    parser.add_argument("--features", default=",".join(DEFAULT_BLOCKS))
    parser.add_argument("--only", nargs="+", default=["coco", "corel5k", "nuswide"], help="for precision")
    parser.add_argument("--split", choices=["test", "training"], default="test", help="for terms")
    parser.add_argument("--examples", type=int, nargs="*", default=[1, 5], help="for terms: of each class")
    arguments = parser.parse_args()

    def load_trial(name: str) -> Trial:
        return Trial(arguments.data / name / "labels.tsv", arguments.features, arguments.work)

    if arguments.measurement == "terms":
        measure_terms(arguments.data, load_trial("ucmerced"), arguments.split, arguments.examples)
    elif arguments.measurement == "scale":
        measure_scale(arguments.data)
    else:
        for name in arguments.only:
            measure_precision(name, load_trial(name))


if __name__ == "__main__":
    main()
