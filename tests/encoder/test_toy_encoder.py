"""A new encoder needs only its own module, which is this one, and an entry in `ENCODERS`."""

import numpy as np
import pytest
from PIL import Image, ImageColor

import tagloom
from tagloom.arrays import normalize_rows
from tagloom.encoders import ENCODERS, EncoderSpec, TextEncoder
from tagloom.encoders.spec import ImageEncoding
from tagloom_training.pipeline import train

TRAINED_COLORS = ("red", "lime", "blue")


def embed_color(rgb):
    return normalize_rows(np.asarray(rgb, dtype=np.float32) - 127.5)


def encode_image(image):
    return ImageEncoding(embed_color(np.asarray(image).mean(axis=(0, 1))))


class ToyImageTower:
    key = "mean-color-1"

    def load(self, progress):
        return encode_image


class ToyTextTower:
    key = "color-name-1"

    def load(self):
        return lambda text: embed_color(ImageColor.getrgb(text))


TOY_ENCODER = EncoderSpec(
    name="toy",
    embedding_size=3,
    image=ToyImageTower(),
    text=TextEncoder("toy", ToyTextTower(), prompts=("{}",), slope=20.0, midpoints={"concept": 0.7, "tag": 0.7}),
)


def save_color_image(path, color, seed):
    tint = np.random.default_rng(seed).uniform(-40, 40, 3)
    Image.new("RGB", (32, 32), tuple(map(int, 50 + 0.6 * np.array(ImageColor.getrgb(color)) + tint))).save(path)
    return path


@pytest.fixture
def tagger(tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, TOY_ENCODER.name, TOY_ENCODER)
    rows = [
        f"{save_color_image(tmp_path / f'{seed}.png', color, seed).name}\t{color}"
        for seed, color in enumerate(TRAINED_COLORS * 15)
    ]
    (tmp_path / "labels.tsv").write_text("\n".join(["path\ttags", *rows]))
    train(tmp_path / "labels.tsv", tmp_path / "model", features="toy")
    return tagloom.load(tmp_path / "model")


def test_a_toy_encoder_trains_and_scores_known_and_new_labels(tagger, tmp_path):
    for color in TRAINED_COLORS:
        assert tagger.annotate(save_color_image(tmp_path / "query.png", color, 1000)).tags[0].label == color
    annotation = tagger.annotate(save_color_image(tmp_path / "query.png", "yellow", 1000), labels=["yellow", "cyan"])
    scores = {entry.label: entry.score for entry in annotation.tags}
    assert scores["yellow"] > 0.5 > scores["cyan"]
