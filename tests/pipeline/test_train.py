"""`train`: its stored settings, feature blocks, output, and when it publishes."""

import numpy as np
import pytest

from tagloom.encoders import DEFAULT_ENCODER, ENCODERS, FAST_ENCODER
from tagloom.errors import ModelError, UsageError
from tagloom.features import FeatureExtractor
from tagloom.images import decode_image
from tagloom.library import EncodedImage, ImageRecord
from tagloom_training.pipeline import ImportCounts, train
from tagloom_training.pipeline.run import Trainer
from tagloom_training.pipeline.settings import ModelSettings
from tests.support.uploads import make_photo, run_command, save_photo, upload_image


def interrupt_stage(name, after):
    def report_progress(stage, done, total):
        if stage == name and done >= after:
            raise KeyboardInterrupt

    return report_progress


def test_idle_train_publishes_nothing(repository, photos, decoded_images):
    version = train(photos, repository.path, features="color", tags_from="text").model.version
    decoded_images.clear()
    (photos / "0.jpg").touch()
    for source in (photos, None):
        result = train(source, repository.path, features="color", seed=0)
        assert (result.is_published, result.model.version, decoded_images) == (False, version, [])
    assert repository.get_training_status().message.startswith("Nothing has changed")

    repository.library.add_feedback("0.jpg", ["new"], [])
    assert train(None, repository.path).is_published
    assert train(None, repository.path, starter=False).is_published
    assert not train(None, repository.path).is_published
    assert ModelSettings.read(repository.library).starter == "none"
    repository.rollback()
    assert train(None, repository.path).is_published


def test_interrupted_first_run_resumes_with_its_settings(repository, photos, monkeypatch):
    monkeypatch.setattr("tagloom.ingestion.encoding.EncodingPool.batch_size", 8)
    with pytest.raises(KeyboardInterrupt):
        train(
            photos, repository.path, features="color", tags_from="text", progress=interrupt_stage("Encoding images", 9)
        )
    assert "interrupted" in repository.get_training_status().message

    result = train(photos, repository.path)
    assert (result.tally, result.model.blocks) == (ImportCounts(encoded=11, unchanged=9), ("color",))
    status = repository.get_training_status()
    assert (status.state, status.version) == ("done", result.model.version)


def test_switching_features_resumes_and_keeps_uploads_and_feedback(repository, library, photos, monkeypatch):
    monkeypatch.setattr("tagloom.ingestion.encoding.EncodingPool.batch_size", 8)
    train(photos, repository.path, features="color,edge", tags_from="text")
    upload_image(library, "upload", 30, "x")
    library.add_feedback("0.jpg", ["mine"], [])
    library.provenance.save_records({"asset": "{}"}, "immich")
    (photos / "1.jpg").write_bytes(make_photo(31))

    with pytest.raises(KeyboardInterrupt):
        train(None, repository.path, features="moments", progress=interrupt_stage("Encoding the library", 9))
    assert repository.load_model().blocks == Trainer(repository, {}, print).settings.blocks == ("color", "edge")
    result = train(None, repository.path, features="moments", force=True)
    assert (result.backfilled_count, result.model.blocks) == (12, ("moments",))
    assert {"mine", "x"} <= {card.name for card in result.model.labels}
    assert library.provenance.read_records("immich")

    extractor = FeatureExtractor(["moments"])
    for id, image in [("0.jpg", make_photo(0)), *((id, library.get_thumbnail(id)) for id in ("1.jpg", "upload"))]:
        expected = extractor.extract(decode_image(image))["moments"]
        np.testing.assert_array_equal(library.get_features(id, extractor.keys)["moments"], expected)
    assert not train(None, repository.path).is_published


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=list(ENCODERS))
def test_untrained_directory_keeps_the_encoder_of_its_uploads(repository, library, encoder):
    assert DEFAULT_ENCODER.name in Trainer(repository, {}, print).settings.blocks
    fingerprint, vectors = library.identify(make_photo(0)), {encoder.image.key: np.ones(encoder.embedding_size, "f4")}
    library.add_images([ImageRecord("upload", fingerprint)], [EncodedImage(fingerprint, vectors, make_photo(0))])
    assert Trainer(repository, {}, print).settings.blocks == ("color", "edge", encoder.name)


def test_stored_settings_keep_their_keys(library):
    stored = {"blocks": ["color"], "seed": 3, "starter": "concepts", "references": {"a": [1.0]}}
    library.write_setting("training", stored)
    settings = ModelSettings.read(library)
    assert (settings.reference_vectors, settings.to_stored()) == ({"a": [1.0]}, stored)


@pytest.mark.parametrize(
    ("extra", "message"), [({}, "'blocks' is invalid"), ({"blocks": [], "a": 1}, "'a' is invalid")]
)
def test_missing_or_unknown_stored_key_is_an_error(library, extra, message):
    library.write_setting("training", {"starter": "auto", "references": {}} | extra)
    with pytest.raises(ModelError, match=message):
        ModelSettings.read(library)


@pytest.mark.parametrize(
    ("encoder", "total", "expected"),
    [
        (DEFAULT_ENCODER, 665, "600 images will take about 60 s to encode."),
        (
            DEFAULT_ENCODER,
            72_065,
            f"2.0 h to encode. A faster, slightly less accurate encoder: --features color,{FAST_ENCODER.name}",
        ),
        (FAST_ENCODER, 72_065, "2.0 h to encode."),
    ],
)
def test_time_estimate_ignores_loading_and_names_the_fast_encoder(repository, monkeypatch, encoder, total, expected):
    messages = []
    trainer = Trainer(repository, {"blocks": ("color", encoder.name)}, print)
    progress = trainer.estimate_time(lambda *arguments: None, messages.append)
    for now, done in [(0, 0), (500, 1), (506.4, 65), (600, 129)]:
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda now=now: now)
            progress("Encoding images", done, total)
    assert [message.endswith(expected) for message in messages] == [True]


def test_command_accounts_for_what_it_left_out(repository, photos, capsys):
    (photos / "truncated.jpg").write_bytes(make_photo(40)[:900])
    (photos / "text.jpg").write_text("not an image")
    (photos / "Photos.photoslibrary").mkdir()
    save_photo(photos / "Photos.photoslibrary" / "a.jpg", 41)
    assert run_command("train", photos, "--out", repository.path, "--features", "color", "--tags-from", "text") == 0
    output = capsys.readouterr()
    assert "Images: 20 encoded; 2 skipped." in output.out
    summary = output.err.splitlines()[-3:]
    assert all(line.startswith("Left out 1 (") for line in summary)
    assert {line.rpartition(" ")[2].rpartition("/")[2] for line in summary} == {
        "truncated.jpg",
        "text.jpg",
        "Photos.photoslibrary",
    }


def test_source_options_need_a_source_and_a_valid_encoding(repository, photos):
    with pytest.raises(UsageError, match="name one"):
        train(None, repository.path, exclude=["x"])
    assert run_command("train", photos, "--out", repository.path, "--encoding", "klingon") == 2


def test_version_can_be_trained_without_becoming_current(repository, photos, capsys):
    current = train(photos, repository.path, features="moments", tags_from="text").model.version
    repository.library.add_feedback("0.jpg", ["new"], [])
    assert run_command("train", "--out", repository.path, "--no-activate") == 0
    retained = repository.get_training_status().version
    assert f"Version {retained} is retained" in capsys.readouterr().out
    assert repository.get_current_version() == current != retained
