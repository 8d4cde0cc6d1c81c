"""The quality of the untrained starter's accepted labels, with default options.

python -m benchmarks.starter DATA_DIRECTORY [--features BLOCKS]

DATA_DIRECTORY holds `nuswide/` and `corel5k/`. Only their test rows are used. `starter_judgments.tsv` is
model-labelled: for 100 photos, a language model looked at the photo and marked each proposed label right or wrong.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tagloom.annotation.tagger import Tagger
from tagloom.connectors.examples import Example
from tagloom.connectors.reading import read_source
from tagloom.errors import TagloomError
from tagloom.features import DEFAULT_BLOCKS, parse_blocks
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository

BROAD_WORDS = {
    "dog": "dog",
    "people": "person",
    "bird": "birds",
    "horse": "horses",
    "car": "cars",
    "boat": "boats",
    "flower": "flowers",
}
"""The starter's label -> the NUS-WIDE concept."""

type AcceptedLabels = Mapping[Path, set[str]]


@dataclass(frozen=True)
class Judgment:
    path: Path
    right: set[str]
    wrong: set[str]


@dataclass(frozen=True)
class JudgedCounts:
    """Accepted labels by judgment."""

    right: int
    wrong: int
    unjudged: int

    @property
    def error_rate(self) -> float:
        """Unjudged labels count as wrong."""
        return 1 - self.right / (self.right + self.wrong + self.unjudged)


def read_judgments(data_directory: Path) -> list[Judgment]:
    with Path(__file__).with_name("starter_judgments.tsv").open(encoding="utf-8", newline="") as file:
        return [
            Judgment(data_directory / row["path"], set(row["right"].split(",")), set(row["wrong"].split(",")))
            for row in csv.DictReader(file, delimiter="\t")
        ]


def collect_accepted_labels(paths: Iterable[Path], features: str) -> AcceptedLabels:
    """The concepts and tags that the starter accepts for each photo."""
    accepted = {}
    with tempfile.TemporaryDirectory() as directory, ModelRepository.open(directory, database_url="") as repository:
        for path, result in Tagger(repository, load_starter_model(parse_blocks(features))).annotate_all(set(paths)):
            if isinstance(result, TagloomError):
                raise result
            accepted[path] = {label.label for label in result.concepts + result.tags if label.accepted}
    return accepted


def compute_detection_rates(word: str, examples: Sequence[Example], accepted: AcceptedLabels) -> tuple[float, float]:
    """The recall and the false positive rate of one of `BROAD_WORDS`."""
    outcomes: dict[bool, list[bool]] = {True: [], False: []}
    for example in examples:
        is_positive = any(label.key == ("concept", BROAD_WORDS[word]) for label in example.labels)
        outcomes[is_positive].append(word in accepted[example.path])
    return sum(outcomes[True]) / len(outcomes[True]), sum(outcomes[False]) / len(outcomes[False])


def count_judged_labels(judgments: Sequence[Judgment], accepted: AcceptedLabels) -> JudgedCounts:
    right = sum(len(accepted[judgment.path] & judgment.right) for judgment in judgments)
    wrong = sum(len(accepted[judgment.path] & judgment.wrong) for judgment in judgments)
    return JudgedCounts(right, wrong, sum(len(accepted[judgment.path]) for judgment in judgments) - right - wrong)


def print_results(examples: Sequence[Example], judgments: Sequence[Judgment], accepted: AcceptedLabels) -> None:
    print(f"{len(examples)} NUS-WIDE test photos\nlabel    recall  false rate  difference")
    for word in BROAD_WORDS:
        recall, false_rate = compute_detection_rates(word, examples, accepted)
        print(f"{word:<8}{recall:7.2f}{false_rate:12.3f}{recall - false_rate:12.2f}")
    counts = count_judged_labels(judgments, accepted)
    print(f"\n{len(judgments)} judged photos: {counts}, error rate {counts.error_rate:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--features", default=",".join(DEFAULT_BLOCKS))
    arguments = parser.parse_args()
    data_directory = arguments.data_directory.resolve()
    examples, judgments = read_source(data_directory / "nuswide" / "labels.tsv").test, read_judgments(data_directory)
    paths = [example.path for example in examples] + [judgment.path for judgment in judgments]
    print_results(examples, judgments, collect_accepted_labels(paths, arguments.features))


if __name__ == "__main__":
    main()
