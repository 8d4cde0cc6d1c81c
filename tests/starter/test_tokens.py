"""Token vectors on real photos: secondary objects, pictures of text and explanations."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import tagloom
from tagloom.annotation.explanation import find_region
from tagloom.annotation.tagger import Tagger
from tagloom.encoders import ENCODERS
from tagloom.errors import UsageError
from tagloom.features import FeatureExtractor, parse_blocks
from tagloom.model import load_starter_model
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import train


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    with ModelRepository.open(tmp_path_factory.mktemp("starter")) as repository:
        yield Tagger(repository, load_starter_model())


@pytest.fixture(scope="module")
def portraits(shared_data):
    """For `dog` and `cat`, COCO's training photos that have at most one other object, the plainest first."""
    with (shared_data / "coco" / "labels.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["split"] == "train"]
    concepts = {shared_data / "coco" / row["path"]: set(row["concepts"].split(",")) for row in rows}
    paths = sorted((path for path in concepts if len(concepts[path]) <= 2), key=lambda path: len(concepts[path]))
    return {name: [x for x in paths if concepts[x] & {"dog", "cat"} == {name}] for name in ("dog", "cat")}


def get_accepted(annotation):
    return {label.label: label for label in annotation.concepts + annotation.tags if label.accepted}


def join_images(left, right):
    image = Image.new("RGB", (512, 256))
    for index, path in enumerate((left, right)):
        with Image.open(path) as half:
            image.paste(half, (256 * index, 0))
    return image


@pytest.mark.parametrize("name", [name for name, encoder in ENCODERS.items() if encoder.tokens])
def test_tokens_fit_in_8_kb_and_leave_the_embedding_unchanged(name):
    image = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("RGB")
    plain, with_tokens = (FeatureExtractor(blocks).extract(image) for blocks in ([name], [name, "tokens"]))
    np.testing.assert_allclose(plain[name], with_tokens[name], atol=1e-6)
    assert 2_000 < with_tokens[f"{name}-tokens"].nbytes <= 8_000


@pytest.mark.parametrize("names", ["color,tokens", "siglip,tokens", "siglip2-fast,siglip2-tokens"])
def test_tokens_need_their_encoder(names):
    with pytest.raises(UsageError, match="siglip2,tokens or siglip2-fast,tokens"):
        parse_blocks(names)


def test_a_dog_and_a_cat_are_both_accepted_each_in_its_own_half(tagger, portraits):
    pairs = list(zip(portraits["dog"], portraits["cat"], strict=False))[:8]
    answers = [get_accepted(tagger.annotate(join_images(*pair), top_k=20, explain=True)) for pair in pairs]
    complete = [labels for labels in answers if {"dog", "cat"} <= labels.keys()]
    assert len(complete) >= 0.75 * len(pairs) > 0
    centres = np.array([[(x := labels[name].region).x + x.width / 2 for name in ("dog", "cat")] for labels in complete])
    assert ((centres > 0.5) == [False, True]).mean() >= 0.85


def test_a_newborn_is_not_an_animal(tagger, shared_data):
    accepted = get_accepted(tagger.annotate(shared_data / "nuswide/images/0005_2744401526.jpg"))
    assert "baby" in accepted
    assert "animal" not in accepted


@pytest.mark.parametrize(
    ("text", "size"), [("TIGER", 120), ("Please walk the dog\nbefore you leave,\nand lock up.", 44)]
)
def test_a_picture_of_text_is_text_and_not_what_it_names(tagger, text, size):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).multiline_text((320, 240), text, "black", ImageFont.load_default(size), "mm")
    accepted = get_accepted(tagger.annotate(image))
    assert "text" in accepted
    assert not accepted.keys() & {"tiger", "dog", "animal"}


def test_a_synonym_scores_as_its_label(tagger, portraits):
    scores = {x.label: x.score for x in tagger.annotate(portraits["cat"][0], labels=["sofa", "Couch", "couches"]).tags}
    assert scores["sofa"] == scores["Couch"] == scores["couches"]


def test_a_region_surrounds_the_highest_peak_and_is_null_for_the_whole_picture():
    scores = np.zeros((10, 10))
    assert find_region(scores) is None
    scores[1:4, 5:9], scores[7:, :2] = 1, 0.9
    assert find_region(scores).model_dump() == {"x": 0.5, "y": 0.1, "width": 0.4, "height": 0.3}


def test_an_existing_directory_gains_tokens_when_asked_and_then_explains_a_name(portraits, tmp_path):
    for name, tag in ("dog", "Rex"), ("cat", "Minka"):
        (tmp_path / "photos" / tag).mkdir(parents=True)
        for path in portraits[name][1:4]:
            shutil.copy(path, tmp_path / "photos" / tag)
    messages, directory = [], tmp_path / "model"
    train(tmp_path / "photos", directory, features="color,edge,siglip2", tags_from="folders")
    assert not train(None, directory, notify=messages.append).is_published
    assert messages[-1].endswith("--features color,edge,siglip2,tokens")
    assert train(None, directory, features="color,edge,siglip2,tokens").backfilled_count == 6

    tagger = tagloom.load(directory)
    answer = tagger.annotate(
        join_images(portraits["dog"][1], portraits["cat"][1]), labels=["Rex", "Minka"], explain=True
    )
    labels = {label.label: label for label in answer.tags}
    for tag, label in labels.items():
        assert len(label.examples) == 3
        assert all(image_id.startswith(f"{tag}/") for image_id in label.examples)
    assert labels["Rex"].region.x < labels["Minka"].region.x

    known = tagger.annotate(portraits["dog"][1], labels=["Rex"], explain=True)
    assert len(known.tags[0].examples) == 2
    assert known.novelty < tagger.annotate(Image.effect_noise((64, 64), 80), explain=True).novelty == 1
    tagger.repository.close()
