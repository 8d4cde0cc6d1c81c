"""Publishing, rolling back and pruning."""

import json
import shutil

import numpy as np
import pytest

from tagloom.encoders import ENCODERS
from tagloom.errors import BusyError, ModelError, NotFoundError
from tagloom.library import EncodedImage
from tagloom.repository import ModelRepository
from tagloom.repository.state import generate_version_name
from tagloom_training.pipeline import WorseModelError, train
from tests.support.uploads import get_ids, make_record, run_command, train_into, upload_image


@pytest.fixture
def publish_copy(drawn_model):
    """A function that publishes a copy of a trained version under a new name, without fitting."""

    def publish_version(repository):
        version, store = generate_version_name(), repository.version_store
        store.update_history(lambda history: history)
        with store.create_staging_directory() as staging_directory:
            shutil.copytree(next(drawn_model.glob("versions/*")), staging_directory, dirs_exist_ok=True)
            store.publish(version, staging_directory)
        return version

    return publish_version


def test_pruning_retains_a_leased_version_and_its_predecessor(repository, publish_copy):
    versions = [publish_copy(repository) for _ in range(3)]
    with repository.lease_version(versions[2]):
        versions += [publish_copy(repository) for _ in range(4)]
        assert repository.version_store.read_history().versions == (*versions[1:3], *versions[4:])
        assert repository.load_model(versions[1]).labels
    versions.append(publish_copy(repository))
    assert repository.version_store.read_history().versions == tuple(versions[-3:])
    with pytest.raises(ModelError):
        repository.load_model(versions[2])


def test_rollback_keeps_the_library_and_encodes_it_for_the_old_blocks(repository, photos, monkeypatch, capsys):
    first = train_into(repository, photos, features="moments").model
    train_into(repository, features="color,edge")
    upload_image(repository.library, "later", 30, "new")
    repository.library.delete_image("0.jpg")
    monkeypatch.setenv("TAGLOOM_DATABASE_URL", repository.database_url or "")

    assert run_command("rollback", "--model", repository.path) == 0
    assert first.version in capsys.readouterr().out
    assert repository.load_model().version == first.version
    assert repository.library.get_features("later", first.manifest.extractors)
    assert run_command("rollback", "--model", repository.path) == 1
    assert train_into(repository, photos).model.blocks == ("moments",)
    assert "0.jpg" not in get_ids(repository.library)


def test_rollback_can_be_reversed_until_the_next_version_is_published(repository, publish_copy):
    first, second, third = (publish_copy(repository) for _ in range(3))
    for target, expected in [(None, second), (None, first), (third, third), (first, first), (second, second)]:
        repository.rollback(target)
        assert repository.get_current_version() == expected
    fourth = publish_copy(repository)
    assert repository.version_store.read_history().all_versions == (first, second, fourth)
    with pytest.raises(ModelError):
        repository.load_model(third)


def test_rollback_never_selects_a_damaged_version(local_repository, publish_copy):
    first, second, third = (publish_copy(local_repository) for _ in range(3))
    for version in (second, third):
        (local_repository.version_store.get_version_directory(version) / "weights.safetensors").write_bytes(b"damaged")
    with pytest.raises(ModelError):
        local_repository.rollback()
    with pytest.raises(NotFoundError, match=first):
        local_repository.rollback("20200101-000000")
    assert local_repository.get_current_version() == third
    local_repository.rollback(first)
    assert local_repository.get_current_version() == first


def test_training_repairs_a_damaged_current_version(local_repository, photos):
    shutil.rmtree(
        local_repository.version_store.get_version_directory(train_into(local_repository, photos).model.version)
    )
    problems = []
    assert train_into(local_repository, report=problems.append).model.blocks == ("color", "edge")
    assert "cannot be read" in problems[0]


def test_regression_is_published_only_with_force(drawn_model, tmp_path):
    with ModelRepository.open(shutil.copytree(drawn_model, tmp_path / "model")) as repository:
        good = repository.get_current_version()
        with pytest.raises(WorseModelError, match="--force"):
            train(None, repository.path, features="texture")
        assert (
            [path.name for path in (repository.path / "versions").iterdir()]
            == [repository.get_current_version()]
            == [good]
        )
        assert "clearly worse" in repository.get_training_status().message
        assert train(None, repository.path).model.blocks == ("color", "edge")
        assert (
            train(None, repository.path, features="texture", force=True).model.version
            == repository.get_current_version()
        )


def test_concurrent_training_is_refused_and_sees_the_status(repository, photos):
    statuses = []

    def start_second_training(stage, done, total):
        if stage == "Reading the library":
            with ModelRepository.open(repository.path, database_url=repository.database_url or "") as other:
                with pytest.raises(BusyError):
                    train_into(other)
                statuses.append(other.get_training_status())

    assert repository.get_training_status().state == "idle"
    version = train_into(repository, photos, progress=start_second_training).model.version
    assert [(status.state, status.stage) for status in statuses] == [("running", "Encoding images")]
    assert repository.get_current_version() == repository.get_training_status().version == version


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (json.dumps({"format": 4, "versions": {"other": "shape"}}), "newer format 4"),
        (json.dumps({"format": 1, "versions": ["../../elsewhere"]}), "damaged"),
        ("", "damaged"),
    ],
)
def test_newer_or_damaged_history_is_refused(local_repository, photos, text, reason):
    (local_repository.path / "current.json").write_text(text)
    for action in (local_repository.load_model, lambda: train(photos, local_repository.path)):
        with pytest.raises(ModelError, match=reason):
            action()


def test_default_and_empty_directories_serve_the_starter(tmp_path, monkeypatch):
    assert ModelRepository.open().load_model().is_starter
    assert ModelRepository.open().get_feedback("any") == {}
    assert not (tmp_path / "data-home").exists()
    with pytest.raises(ModelError, match="does not exist"):
        ModelRepository.open(tmp_path / "mistyped")
    assert ModelRepository.open(tmp_path).load_model().is_starter
    (tmp_path / "unrelated.jpg").touch()
    with pytest.raises(ModelError, match="no trained model"):
        ModelRepository.open(tmp_path).load_model()
    monkeypatch.setenv("TAGLOOM_MODEL", str(tmp_path))
    assert ModelRepository.open().load_model().is_starter


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
def test_untrained_directory_keeps_the_encoder_of_its_uploads(local_repository, encoder):
    record, vector = make_record("upload"), np.ones(encoder.embedding_size)
    local_repository.library.add_images([record], [EncodedImage(record.fingerprint, {encoder.image.key: vector}, b"-")])
    assert local_repository.get_default_blocks()[-1] == encoder.name
    assert local_repository.load_model().blocks == (encoder.name,)


def test_train_command_makes_the_default_directory_private(photos, tmp_path, monkeypatch, capsys):
    (volume := tmp_path / "volume").mkdir(0o755)
    monkeypatch.setenv("TAGLOOM_MODEL", str(volume))
    (photos / "text.jpg").write_text("not a picture")
    assert run_command("train", photos, "--features", "color", "--tags-from", "text") == 0

    printed = capsys.readouterr()
    assert "text.jpg: " in printed.err
    assert "20 encoded; 1 skipped" in printed.out
    assert ModelRepository.open().load_model().version in printed.out
    assert [path for path in [volume, *volume.rglob("*")] if path.stat().st_mode & 0o077] == []
    assert run_command("rollback") == 0
    assert ModelRepository.open().load_model().is_starter


def test_usage_error_creates_no_directory(photos, tmp_path):
    assert run_command("train", photos, "--out", tmp_path / "out", "--features", "colour") == 2
    assert run_command("train", tmp_path / "nothing", "--out", tmp_path / "out") == 1
    assert run_command("train", "--out", tmp_path / "out") == 1
    assert not (tmp_path / "out").exists()
