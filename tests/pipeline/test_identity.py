"""What follows a photo when its file is saved again, moved, or left out."""

import io
import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image, ImageEnhance

from tagloom.errors import SourceError
from tagloom_training.pipeline import ImportCounts
from tests.support.importing import import_source
from tests.support.sample_files import make_xmp
from tests.support.uploads import get_ids, get_tags, make_photo, run_command, save_photo, upload_image

EDITS = {
    "recompressed": lambda image: image,
    "retouched": lambda image: ImageEnhance.Contrast(ImageEnhance.Brightness(image).enhance(0.8)).enhance(1.2),
    "rotated and reduced": lambda image: image.transpose(Image.Transpose.ROTATE_90).reduce(2),
}


def save_again(path, edit=EDITS["recompressed"], *, taken_at=None):
    image, exif = Image.open(io.BytesIO(path.read_bytes())), Image.Exif()
    if taken_at:
        exif.get_ifd(0x8769)[0x9003] = taken_at
    edit(image).save(path, quality=60, exif=exif)


@pytest.mark.parametrize("edit", EDITS)
def test_feedback_and_deletion_follow_a_picture_that_is_saved_again(library, photos, edit):
    import_source(library, photos)
    library.add_feedback("0.jpg", ["mine"], ["wrong"])
    library.delete_image("1.jpg")
    for name in ("0.jpg", "1.jpg"):
        save_again(photos / name, EDITS[edit])
    assert import_source(library, photos) == ImportCounts(encoded=1, unchanged=18, deleted=1)
    assert (library.get_entry("0.jpg").tags, library.get_entry("0.jpg").rejected) == (["mine"], ["wrong"])

    (photos / "1.jpg").rename(photos / "renamed.jpg")
    assert import_source(library, photos) == ImportCounts(unchanged=19, deleted=1)
    library.undo_edit(library.get_history().edits[-1].id)
    assert not library.get_entry("0.jpg").feedback


def test_cropped_photo_is_recognized_by_its_capture_time(library, photos):
    save_again(photos / "0.jpg", taken_at="2020:01:01 10:00:00")
    import_source(library, photos)
    library.add_feedback("0.jpg", ["mine"], [])
    save_again(photos / "0.jpg", lambda image: image.crop((0, 0, 90, 60)), taken_at="2020:01:01 10:00:00")
    import_source(library, photos)
    assert library.get_entry("0.jpg").tags == ["mine"]


def test_upload_under_the_same_id_keeps_the_feedback(library):
    upload_image(library, "product", 0, "first")
    library.add_feedback("product", ["mine"], ["wrong"])
    entry = upload_image(library, "product", 1, "second")
    assert (sorted(entry.tags), entry.rejected) == (["mine", "second"], ["wrong"])
    library.add_feedback("product", ["wrong"], [])
    assert "wrong" in upload_image(library, "product", 0).tags, "the first file gets the later feedback"


@pytest.mark.parametrize("spare_name", ["spare.jpg", "kept.jpg"])
def test_kept_duplicate_returns_after_an_absence(library, photos, tmp_path, spare_name):
    save_photo(photos / "usb" / "kept.jpg", 30)
    shutil.copy(photos / "usb" / "kept.jpg", photos / spare_name)
    import_source(library, photos)
    library.delete_image(spare_name)
    (photos / spare_name).unlink()
    (photos / "usb").rename(tmp_path / "usb")
    import_source(library, photos)
    (tmp_path / "usb").rename(photos / "usb")
    import_source(library, photos)
    assert "usb/kept.jpg" in get_ids(library)


def test_renaming_a_directory_keeps_the_change_log_bounded(repository, library, photos):
    inner = shutil.copytree(photos, photos.parent / "root" / "0")
    import_source(library, inner.parent)
    revision, first_rows = library.get_revision(), set(library.get_rows())
    for number in range(1, 6):
        inner = inner.rename(inner.with_name(str(number)))
        assert import_source(library, inner.parent) == ImportCounts(reused=20, removed=20)
    with closing(sqlite3.connect(repository.path / "library.sqlite")) as connection:
        assert connection.execute("SELECT count(*) FROM changes").fetchone()[0] == 40
    assert first_rows <= set(library.get_changes(revision).removed)


def test_ignore_is_stored_counted_and_needs_no_prune(repository, library, photos, capsys):
    for seed in range(30, 60):
        save_photo(photos / "exports" / f"{seed}.jpg", seed)
    import_source(library, photos, tags_from="text")
    library.add_feedback("exports/30.jpg", ["mine"], [])
    assert run_command("train", photos, "--out", repository.path, "--features", "moments", "--ignore", "exports") == 0
    assert "Left out 1 (matches --ignore)" in capsys.readouterr().err
    assert import_source(library, photos) == ImportCounts(unchanged=20)
    with pytest.raises(SourceError, match="20 of the 20 images"):
        import_source(library, photos, ignore=["*"])

    assert run_command("write", photos, "--model", repository.path, "--min-precision", 0) == 0
    assert list(photos.glob("*.xmp"))
    assert not list(photos.glob("exports/*.xmp"))
    assert run_command("sync", "--model", repository.path, "--ignore", "", "--min-changes", 999) == 0
    assert "mine" in library.get_entry("exports/30.jpg").tags


def test_imported_snapshot_and_wrong_pair_are_corrected_without_losing_feedback(library, photos, monkeypatch):
    for name, year in [("0.jpg", 2021), ("0.dng", 2018)]:
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9003] = f"{year}:01:01 10:00:00"
        Image.open(io.BytesIO(make_photo(year))).save(photos / name, "JPEG", exif=exif)
    (photos / "0.dng.xmp").write_bytes(make_xmp(dc_subject=["ski trip"]))
    for name in "ab":
        shutil.copytree(photos, photos / "@Recently-Snapshot" / name, ignore=shutil.ignore_patterns("@*"))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("tagloom.images.exclusions._SNAPSHOT_DIRECTORIES", ())
        earlier_release.setattr("tagloom.images.grouping._is_contradictory", lambda *exifs: False)
        earlier_release.setattr("tagloom.connectors.files.source.READER_VERSION", 0)
        import_source(library, photos)
    assert library.get_entry("0.jpg").tags == ["ski trip"]
    library.add_feedback("0.jpg", ["mine"], [])
    library.add_feedback("@Recently-Snapshot/a/1.jpg", ["other"], [])

    counts = import_source(library, photos)
    assert (counts.encoded, library.count_images()) == (1, 21)
    labelled = {id: tags for id, tags in get_tags(library).items() if tags}
    assert labelled == {"0.jpg": ["mine"], "0.dng": ["ski trip"], "1.jpg": ["other"]}
