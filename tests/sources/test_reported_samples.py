"""The files of the kinds in public bug reports, through the `train` command and through HTTP."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tagloom.images import decode_image, make_thumbnail
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import train
from tests.support.server import run_tagloom

FEATURES = "color,edge"
# These files have their keywords in a sidecar or a raw file, which an upload does not include.
KEYWORDS_ELSEWHERE = {"trailing_nul.jpg", "duplicate.jpg", "photo.jxl", "canon.jpg", "fuji.jpg"}


@pytest.fixture(scope="module")
def samples(shared_data):
    return shared_data / "formats/reported"


@pytest.fixture(scope="module")
def expected(samples):
    return json.loads((samples / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def training(samples, tmp_path_factory):
    """The model directory that `tagloom train` makes of the keyword samples, and the command's output."""
    model = tmp_path_factory.mktemp("reported") / "model"
    command = [sys.executable, "-m", "tagloom", "train", samples / "keywords", "--out", model, "--features", FEATURES]
    return model, subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout


@pytest.fixture(scope="module")
def client(training):
    with run_tagloom(training[0]) as server:
        yield server.client


def read_tags(model):
    with ModelRepository.open(model) as repository:
        return {entry.id: sorted(entry.tags) for entry in repository.library.get_page(limit=100).entries}


def test_train_learns_the_keywords_and_accounts_for_the_photo_library(training, expected):
    model, output = training
    assert {id: tags for id, tags in read_tags(model).items() if not id.startswith("upload/")} == expected["keywords"]
    assert "Photos Library.photoslibrary" in " ".join(output.split())


def test_train_reads_every_table(samples, expected, tmp_path):
    for name, tags in expected["tables"].items():
        train(samples / "tables" / name, tmp_path / name, features=FEATURES)
        assert read_tags(tmp_path / name) == tags, name


def test_train_decodes_every_format(samples, expected, tmp_path):
    table = tmp_path / "labels.csv"
    rows = [f"{name},{samples / 'pixels' / name},tag {index % 2}" for index, name in enumerate(expected["pixels"])]
    table.write_text("\n".join(["id,path,tags", *rows]), encoding="utf-8")
    train(table, tmp_path / "model", features=FEATURES)
    assert read_tags(tmp_path / "model").keys() == expected["pixels"].keys()


def test_the_service_lists_the_keywords_and_reads_them_from_uploads(client, samples, expected):
    for name, tags in expected["keywords"].items():
        assert sorted(client.get(f"/images/{name}").raise_for_status().json()["tags"]) == tags, name
        response = client.post(
            "/images", data={"id": f"upload/{name}"}, files={"file": (samples / "keywords" / name).read_bytes()}
        )
        assert response.status_code == 201, response.text
        if name not in KEYWORDS_ELSEWHERE:
            assert sorted(client.get(f"/images/upload/{name}").json()["tags"]) == tags, name


def test_the_service_decodes_every_format(client, samples, expected):
    for name, reference_name in expected["pixels"].items():
        files = {"file": (samples / "pixels" / name).read_bytes()}
        assert client.post("/annotate", files=files).status_code == 200, name
        assert client.post("/images", data={"id": f"upload/{name}"}, files=files).status_code == 201, name
        if reference_name:
            thumbnail = Image.open(io.BytesIO(client.get(f"/thumbnails/upload/{name}").content))
            reference_thumbnail = make_thumbnail(decode_image(samples / "pixels/references" / reference_name))
            reference = Image.open(io.BytesIO(reference_thumbnail))
            assert np.abs(np.asarray(thumbnail, dtype=int) - np.asarray(reference)).mean() < 4, name
