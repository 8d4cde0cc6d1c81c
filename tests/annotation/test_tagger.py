from unittest.mock import Mock

import pytest
from PIL import ExifTags, Image

import tagloom
from tagloom.annotation.options import AnnotationOptions
from tagloom.errors import ImageError
from tagloom.metadata.capture import CaptureMetadata
from tests.support.http import make_jpeg


@pytest.fixture
def tagger(model_directory):
    tagger = tagloom.load(str(model_directory))
    with tagger.repository:
        yield tagger


def get_scores(annotation):
    return {label.label: label.score for label in annotation.concepts + annotation.tags}


def test_every_kind_of_image_source_gives_the_same_annotation(tagger, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(make_jpeg(61, "PNG"))
    with path.open("rb") as file, Image.open(path) as image:
        annotations = [tagger.annotate(source) for source in (path, str(path), path.read_bytes(), file, image)]
    assert annotations == [annotations[0]] * 5
    assert [tag.label for tag in tagger.annotate(path, labels="sea").tags] == ["sea"]

    (_, annotation), (_, error) = tagger.annotate_all([path, b""])
    assert annotation == annotations[0]
    assert isinstance(error, ImageError)


def test_library_rows_are_annotated_like_their_files_in_the_requested_order(tagger, drawn_table):
    library = tagger.repository.library
    library.add_feedback("images/0003.jpg", ["new"], ["sea"])
    ids = ["images/0007.jpg", "images/0003.jpg", "images/0005.jpg"]
    rows = [library.get_entry(id).row for id in ids]
    library.delete_image(ids[2])

    results = list(tagger.annotate_rows(rows, AnnotationOptions(top_k=100)))

    assert [entry.id for entry, _ in results] == ids[:2]
    for entry, annotation in results:
        expected = tagger.annotate(drawn_table.parent / entry.id, top_k=100)
        assert get_scores(annotation) == pytest.approx(get_scores(expected), abs=1e-3)
    assert (get_scores(results[1][1])["new"], get_scores(results[1][1])["sea"]) == (1, 0)


def test_a_known_photo_keeps_its_features_and_feedback_after_a_metadata_edit(tagger, drawn_table, monkeypatch):
    tagger.repository.library.add_feedback("images/0003.jpg", ["new"], [])
    original = (drawn_table.parent / "images/0003.jpg").read_bytes()
    expected = tagger.annotate(original)
    edited = original[:2] + b"\xff\xfe\x00\x09comment" + original[2:]
    monkeypatch.setattr(tagger, "decode_image", lambda _: pytest.fail("a known photo was decoded"))

    assert tagger.annotate(edited) == expected
    assert get_scores(expected)["new"] == 1


def test_renames_merges_and_deletions_apply_at_once_and_can_be_undone(tagger):
    library, photo = tagger.repository.library, make_jpeg(62)
    before = get_scores(tagger.annotate(photo, top_k=100))

    edits = [
        library.rename_label("sea", "Nature|ocean"),
        library.rename_label("grass", "snow"),
        library.delete_label("balloon"),
    ]

    expected = {name: score for name, score in before.items() if name not in {"sea", "grass", "balloon"}}
    expected |= {"ocean": before["sea"], "snow": max(before["snow"], before["grass"])}
    assert get_scores(tagger.annotate(photo, top_k=100)) == expected
    assert get_scores(tagger.annotate(photo, labels="nature|ocean")) == {"ocean": before["sea"]}
    assert "ocean" not in get_scores(tagger.annotate(photo, top_k=100, tags="ocean"))
    for edit in reversed(edits):
        library.undo_edit(edit.id)
    assert get_scores(tagger.annotate(photo, top_k=100)) == before


def test_the_capture_metadata_of_a_file_reaches_the_model(tagger, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "1970:01:02 00:00:00"
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg", exif=exif)
    monkeypatch.setattr(tagger.model, "predict_scores", spy := Mock(wraps=tagger.model.predict_scores))

    tagger.annotate(tmp_path / "a.jpg")
    tagger.annotate((tmp_path / "a.jpg").read_bytes())

    assert [call.args[3] for call in spy.call_args_list] == [
        [CaptureMetadata(taken_at=86_400, directory=str(tmp_path))],
        [CaptureMetadata(taken_at=86_400)],
    ]
