"""Measures curation on Corel5k: the review queue, teaching a new label, the audit, and merge suggestions.

    python -m benchmarks.review COREL5K [--model DIR] [--only queue teach audit merge]

COREL5K contains labels.tsv and sparse.tsv. `--model` names a model directory that was trained on those photos, whose
features are reused.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Self

import numpy as np
from sklearn.metrics import average_precision_score

from tagloom.arrays import Features, get_top_columns
from tagloom.atomic_io import compute_checksum
from tagloom.connectors.examples import Example
from tagloom.connectors.reading import read_source
from tagloom.cpus import get_cpu_count
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor
from tagloom.images import Fingerprint, decode_image
from tagloom.labels import Label
from tagloom.library import EncodedImage, ImageRecord
from tagloom.model import Model, load_model, load_starter_model
from tagloom.repository import ModelRepository
from tagloom.search import Finder
from tagloom_training.fitting import fit_model

type TagsById = Mapping[str, set[str]]
type Measurements = dict[str, str]

_ANSWER_COUNT = 500
_SUGGESTIONS_PER_PHOTO = 5
_SUBJECTS = "tiger", "polar", "horses", "cars", "train", "jet", "flowers", "coral", "birds", "zebra"
_EXAMPLE_COUNT = 5
_CORRUPTED_FRACTION = 0.1
_VARIANTS = {
    "plural": {"tiger": "tigers", "horses": "horse", "beach": "beaches", "clouds": "cloud", "bridge": "bridges"},
    "typo": {"mountain": "mountian", "flowers": "flowres", "people": "poeple", "sunset": "sunsett", "ruins": "ruens"},
    "synonym": {"cars": "automobiles", "plane": "aircraft", "snow": "Schnee", "boats": "ships", "street": "avenue"},
}
_VARIANT_FRACTION = 0.25


@dataclass(frozen=True)
class EncodedPhotos:
    """The features of real photos, from which libraries with any labels are built."""

    extractor: FeatureExtractor
    features_by_id: dict[str, Features]

    @classmethod
    def encode_examples(cls, examples: Sequence[Example], model_directory: Path | None) -> Self:
        """Encode the `examples` that the library in `model_directory` lacks."""
        extractor = FeatureExtractor(DEFAULT_BLOCKS)
        with (
            tempfile.TemporaryDirectory() as empty_directory,
            ModelRepository.open(model_directory or empty_directory, database_url="") as repository,
            ThreadPoolExecutor(get_cpu_count()) as pool,
        ):

            def load_features(example: Example) -> tuple[str, Features]:
                stored = repository.find_features(repository.identify(example.path), extractor.keys)
                return example.id, stored or extractor.extract(decode_image(example.path))

            return cls(extractor, dict(pool.map(load_features, examples)))

    def stack_features(self, ids: Sequence[str]) -> Features:
        return {block: np.vstack([self.features_by_id[id][block] for id in ids]) for block in self.extractor.blocks}

    @contextmanager
    def create_library(self, tags: TagsById) -> Iterator[ModelRepository]:
        """Yield a temporary repository with the photos and the labels of `tags`."""
        records = [
            ImageRecord(
                id, Fingerprint(compute_checksum(id.encode()), ""), tuple(Label("tag", n) for n in sorted(names))
            )
            for id, names in tags.items()
        ]
        encodings = [
            EncodedImage.from_features(record.fingerprint, self.features_by_id[record.id], self.extractor.keys, b"-")
            for record in records
        ]
        with (
            tempfile.TemporaryDirectory() as path,
            ModelRepository.open(path, database_url="", create=True) as repository,
        ):
            repository.library.add_images(records, encodings)
            yield repository

    def fit_library(self, repository: ModelRepository, previous: Model | None = None) -> Model:
        """Return the model that retraining `repository` gives, with only the library's labels."""
        directory = Path(tempfile.mkdtemp(dir=repository.path))
        collection = repository.library.read_collection(self.extractor.keys)
        fit_model(
            collection, directory, version=directory.name, extractor=self.extractor, previous=previous, starter="none"
        )
        return load_model(directory)

    def compute_precisions(self, model: Model, truth: TagsById, names: Sequence[str]) -> list[float]:
        """Return the average precision of each of the tags `names` on the photos of `truth`."""
        scores = model.predict_scores(self.stack_features(list(truth)))
        return [
            average_precision_score([name in tags for tags in truth.values()], scores[:, model.get_column("tag", name)])
            for name in names
        ]


def measure_queue(
    photos: EncodedPhotos, sparse: TagsById, full: TagsById, test: TagsById, seed_count: int
) -> Measurements:
    """Train on the `sparse` tags, answer from the `full` ones, and refit. The mAP is over the initial tags."""
    with photos.create_library(sparse) as repository:
        model = photos.fit_library(repository)
        questions = [(question.id, question.label) for question in Finder(repository, model).review(_ANSWER_COUNT)]
    names = sorted(set().union(*sparse.values()) & set().union(*test.values()))
    baseline = mean(photos.compute_precisions(model, test, names))

    def measure_gain(questions: Iterable[tuple[str, str]]) -> float:
        with photos.create_library(sparse) as repository:
            for id, name in questions:
                accept, reject = ([name], []) if name in full[id] else ([], [name])
                repository.library.add_feedback(id, accept, reject)
            return mean(photos.compute_precisions(photos.fit_library(repository, model), test, names)) - baseline

    top_columns = get_top_columns(model.predict_scores(photos.stack_features(list(sparse))), _SUGGESTIONS_PER_PHOTO)
    pairs = (
        (id, model.labels[column].name) for id, columns in zip(sparse, top_columns, strict=True) for column in columns
    )
    suggestions = [(id, name) for id, name in pairs if name not in sparse[id]]
    random_gains = [measure_gain(random.Random(seed).sample(suggestions, _ANSWER_COUNT)) for seed in range(seed_count)]
    return {
        "mAP before any answer": f"{baseline:.3f}",
        f"gain from {_ANSWER_COUNT} answers chosen by the queue": f"{measure_gain(questions):+.4f}",
        f"gain from {_ANSWER_COUNT} at random among each photo's first five suggestions, mean of {seed_count}": (
            f"{mean(random_gains):+.4f} ({min(random_gains):+.4f} to {max(random_gains):+.4f})"
        ),
    }


def measure_teaching(photos: EncodedPhotos, full: TagsById, test: TagsById) -> Measurements:
    """Remove ten subjects from the tags, and accept a meaningless code for each on five of its photos."""
    codes = {subject: f"zq{number}x7" for number, subject in enumerate(_SUBJECTS)}
    generator, example_ids = random.Random(0), set()
    with photos.create_library({id: tags - set(codes) for id, tags in full.items()}) as repository:
        for subject, code in codes.items():
            ids = generator.sample([id for id, tags in full.items() if subject in tags], _EXAMPLE_COUNT)
            repository.library.apply_feedback(ids, accept=[code])
            example_ids.update(ids)
        model = photos.fit_library(repository)

    def format_precision(truth: TagsById) -> str:
        coded = {id: {codes.get(tag, tag) for tag in tags} for id, tags in truth.items() if id not in example_ids}
        precisions = photos.compute_precisions(model, coded, list(codes.values()))
        return f"{mean(precisions):.3f} ({min(precisions):.2f} to {max(precisions):.2f})"

    return {
        "five examples of a new label: average precision on the test photos": format_precision(test),
        "the same, on the rest of the library": format_precision(full),
    }


def measure_audit(photos: EncodedPhotos, full: TagsById) -> Measurements:
    """Replace one tag in ten with a random one that the photo lacks, train, and rank all given tags."""
    generator, vocabulary = random.Random(0), sorted(set().union(*full.values()))
    corrupted = {id: set(tags) for id, tags in full.items()}
    for id, tags in full.items():
        for tag in sorted(tags):
            if generator.random() < _CORRUPTED_FRACTION:
                corrupted[id].add(generator.choice([name for name in vocabulary if name not in tags | corrupted[id]]))
                corrupted[id].remove(tag)
    tag_count = sum(map(len, corrupted.values()))
    with photos.create_library(corrupted) as repository:
        findings = Finder(repository, photos.fit_library(repository)).audit(tag_count, finding="wrong")
    if len(findings) != tag_count:
        raise RuntimeError(f"The audit ranked {len(findings)} of {tag_count} given tags.")
    is_wrong = [finding.label not in full[finding.id] for finding in findings]
    precision = average_precision_score(is_wrong, [finding.score for finding in findings])
    return {"audit: average precision for the replaced tags": f"{precision:.3f}"}


def measure_merges(photos: EncodedPhotos, full: TagsById) -> Measurements:
    """Respell a quarter of the uses of fifteen tags, and count the variants that the suggestions merge back."""
    generator = random.Random(0)
    variants = {name: variant for group in _VARIANTS.values() for name, variant in group.items()}
    respelled = {
        id: {variants.get(tag, tag) if generator.random() < _VARIANT_FRACTION else tag for tag in sorted(tags)}
        for id, tags in full.items()
    }
    with photos.create_library(respelled) as repository:
        suggestions = Finder(repository, load_starter_model()).suggest_merges()
    pairs = {(item.new_name, item.old_name) for item in suggestions}
    measurements = {
        f"{reason} variants suggested": f"{len(pairs & group.items())} of {len(group)}"
        for reason, group in _VARIANTS.items()
    }
    return measurements | {"other suggestions": ", ".join(sorted(map("/".join, pairs - variants.items())))}


def collect_tags(examples: Sequence[Example]) -> dict[str, set[str]]:
    return {example.id: {label.name for label in example.labels if label.kind == "tag"} for example in examples}


def main() -> None:
    trial_names = ["queue", "teach", "audit", "merge"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--only", nargs="+", choices=trial_names, default=trial_names)
    parser.add_argument("--seeds", type=int, default=3, help="The number of random baselines for the queue.")
    options = parser.parse_args()
    source = read_source(options.data / "labels.tsv")
    photos, full = EncodedPhotos.encode_examples(source.examples, options.model), collect_tags(source.training)
    test = {id: tags for id, tags in collect_tags(source.test).items() if tags}
    sparse = collect_tags(read_source(options.data / "sparse.tsv").training)
    trials: dict[str, Callable[[], Measurements]] = {
        "queue": lambda: measure_queue(photos, sparse, full, test, options.seeds),
        "teach": lambda: measure_teaching(photos, full, test),
        "audit": lambda: measure_audit(photos, full),
        "merge": lambda: measure_merges(photos, full),
    }
    print("| measure | result |\n| --- | --- |")
    for trial in options.only:
        for name, result in trials[trial]().items():
            print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
