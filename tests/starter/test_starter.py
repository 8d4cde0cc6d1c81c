"""The untrained starter on real photos: a small version of `benchmarks/starter.py`."""

import csv
from pathlib import Path

import pytest
from PIL import Image

from tagloom.annotation.options import AnnotationOptions, validate_options
from tagloom.annotation.tagger import Tagger
from tagloom.connectors.reading import read_source
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository

JUDGMENTS_PATH = Path(__file__).parents[2] / "benchmarks" / "starter_judgments.tsv"
CONCEPTS = {"dog": "dog", "people": "person", "bird": "birds", "horse": "horses", "car": "cars", "flower": "flowers"}
PHOTOS_PER_CONCEPT = 4


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    with ModelRepository.open(tmp_path_factory.mktemp("starter")) as repository:
        yield Tagger(repository, load_starter_model())


@pytest.fixture(scope="module")
def photos(tagger, shared_data):
    """For each of `CONCEPTS`, NUS-WIDE test photos that have it and none of the others."""
    examples = read_source(shared_data / "nuswide" / "labels.tsv").test
    concepts = [{label.name for label in example.labels} & {*CONCEPTS.values()} for example in examples]
    paths = {
        word: [example.path for example, names in zip(examples, concepts, strict=True) if names == {concept}]
        for word, concept in CONCEPTS.items()
    }
    return {word: [tagger.load_photo(path) for path in paths[word][:PHOTOS_PER_CONCEPT]] for word in CONCEPTS}


def get_accepted(annotation):
    return {label.label for label in annotation.concepts + annotation.tags if label.accepted}


def test_broad_words_are_accepted_on_their_photos_and_rarely_on_others(tagger, photos):
    accepted = {
        word: [get_accepted(tagger.annotate_photo(photo, AnnotationOptions())) for photo in photos[word]]
        for word in photos
    }
    for word in CONCEPTS:
        positives = [word in labels for labels in accepted[word]]
        negatives = [word in labels for other in CONCEPTS.keys() - {word} for labels in accepted[other]]
        assert sum(positives) / len(positives) - sum(negatives) / len(negatives) >= 0.5, word


def test_few_accepted_labels_were_judged_wrong(tagger, shared_data):
    rows = list(csv.DictReader(JUDGMENTS_PATH.read_text(encoding="utf-8").splitlines(), delimiter="\t"))[::5]
    right_labels = {shared_data / row["path"]: set(row["right"].split(",")) for row in rows}
    outcomes = [
        name in right_labels[path]
        for path, annotation in tagger.annotate_all(right_labels)
        for name in get_accepted(annotation)
    ]
    assert sum(outcomes) >= 3 * len(rows)
    assert sum(outcomes) / len(outcomes) >= 0.85


@pytest.mark.parametrize("names", [("Hund", "Blume"), ("собака", "цветок"), ("犬", "花")])
def test_requested_labels_work_in_other_languages(tagger, photos, names):
    tagger.model.encoder.text._cache.clear()  # Other tests of this process encode the same words.
    options = validate_options(labels=[*names, "dogs"])
    assert tagger.find_uncached_texts(options) == list(names)
    tagger.encode_texts(names)
    assert tagger.find_uncached_texts(options) == []

    options = validate_options(labels=names)
    for word, expected in zip(("dog", "flower"), names, strict=True):
        best_labels = [tagger.annotate_photo(photo, options).tags[0] for photo in photos[word]]
        assert {(label.label, label.origin) for label in best_labels} == {(expected, "starter")}
        assert any(label.accepted for label in best_labels)


def test_a_blank_image_gets_almost_no_label(tagger):
    for color in "black", "grey", "white":
        assert len(get_accepted(tagger.annotate(Image.new("RGB", (64, 64), color)))) <= 1
