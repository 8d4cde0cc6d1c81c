"""The model directory of each released format, as that release wrote it, still opens whole."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tagloom.images import decode_image
from tagloom.labels import Label
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_collection, draw_picture
from tagloom_training.pipeline import train
from tests.formats.freeze import DELETED_ID, UPLOAD_SEED
from tests.support.sample_files import save_to_bytes
from tests.support.server import run_tagloom

SAMPLE_NAMES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/answers.json"))


@pytest.fixture
def copy_sample(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).with_name(name), tmp_path / "sample")


def assert_compatible(actual, expected):
    """Later releases may add fields, and other CPUs round differently. `confident` is a rule, and not stored."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key != "confident":
                assert_compatible(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_compatible(*pair)
    else:
        assert actual == (pytest.approx(expected, abs=2e-3) if isinstance(expected, float) else expected)


def assert_edits_are_kept(model_directory, image_count):
    with ModelRepository.open(model_directory) as repository:
        ids = [entry.id for entry in repository.library.get_page().entries]
        assert ids == [
            *(id for index in range(image_count) if (id := f"images/{index:04}.jpg") != DELETED_ID),
            "upload",
        ]
        feedback = repository.library.get_entry("images/0000.jpg").feedback
        assert feedback == {Label("tag", "taught"): True, Label("tag", "sea"): False}
        assert {"taught", "été"} <= {card.name for card in repository.load_model().labels}


def test_the_current_format_has_a_sample(drawn_model):
    assert str(json.loads((drawn_model / "current.json").read_bytes())["format"]) in SAMPLE_NAMES


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_sample_gives_its_recorded_answers(copy_sample, name):
    sample = copy_sample(name)
    answers = json.loads((sample / "answers.json").read_bytes())
    with run_tagloom(sample / "model") as server:
        for route, expected in answers.items():
            assert_compatible(server.client.get(route).json(), expected)
        if any(image["id"] == "upload" for image in answers["/images"]["results"]):
            assert decode_image(server.client.get("/thumbnails/upload").content).size == (256, 192)
            # Another format, so that the image is encoded and not recognised.
            content = save_to_bytes(decode_image(save_to_bytes(draw_picture(UPLOAD_SEED)[0], "JPEG")), "PNG")
            nearest = server.client.post("/similar", content=content).json()["results"][0]
            assert nearest["id"] == "upload"
            assert nearest["score"] > 0.99, "the encoder differs from the one that made the sample"


def test_format_1_trains_and_keeps_its_edits(copy_sample, tmp_path):
    model_directory = copy_sample("1") / "model"
    train(draw_collection(tmp_path / "drawn", 13), model_directory, force=True)
    assert_edits_are_kept(model_directory, 13)


@pytest.mark.parametrize("name", ["2", "3"])
def test_a_sample_trains_without_its_written_labels_and_undoes_them(copy_sample, name):
    sample = copy_sample(name)
    train(sample / "photos", sample / "model", force=True)
    assert_edits_are_kept(sample / "model", 24)
    with ModelRepository.open(sample / "model") as repository:
        assert repository.library.get_entry("images/0023.jpg").tags == []
        names = {card.name for card in repository.load_model().labels if card.origin == "library"}
    assert "lawn" in names
    assert "grass" not in names
    assert list(sample.rglob("0023*.xmp"))
    subprocess.run(
        [sys.executable, "-m", "tagloom", "undo", sample / "photos", "--model", sample / "model"], check=True
    )
    assert not list(sample.rglob("*.xmp"))
