"""Which files are one photo, and what a sidecar changes about its image."""

import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from tagloom.connectors.reading import read_source
from tagloom.images import compute_fingerprint, decode_image, find_photos, refresh_fingerprint
from tagloom.images.containers import read_metadata_blocks
from tagloom.images.timestamps import parse_timestamp
from tests.support.sample_files import make_image, make_xmp, save_to_bytes

TIME = "2021:08:24 20:00:00"
PICTURE = make_image(96, 64)


def write_image(path, model=None, time=None, orientation=None, format_name="JPEG"):
    exif = Image.Exif()
    exif.update({key: value for key, value in {0x110: model, 0x112: orientation}.items() if value})
    if time:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
    path.write_bytes(save_to_bytes(PICTURE, format_name, exif=exif.tobytes()))
    return path


def write_sidecar(path, orientation=None, extension=None, **lists):
    properties = f"<tiff:Orientation>{orientation}</tiff:Orientation>" if orientation else ""
    if extension:
        properties += f"<photoshop:SidecarForExtension>{extension}</photoshop:SidecarForExtension>"
    path.write_bytes(make_xmp(properties, **lists))


def list_files(*paths):
    return [[path.name for path in photo.files] for photo in find_photos(*paths)]


@pytest.mark.parametrize(
    ("model", "time", "is_pair"),
    [
        ("A", TIME, True),
        ("a ", "2021:08:24 20:00:03", True),
        (None, None, True),
        ("B", TIME, False),
        ("A", "2018:02:02 10:00:00", False),
    ],
)
def test_a_raw_file_and_a_jpeg_are_one_photo_unless_their_capture_data_differ(tmp_path, model, time, is_pair):
    raw, jpeg = write_image(tmp_path / "a.dng", "A", TIME), write_image(tmp_path / "a.jpg", model, time)
    expected = [["a.jpg", "a.dng"]] if is_pair else [["a.jpg"], ["a.dng"]]
    assert list_files(tmp_path) == expected
    assert list_files(jpeg, raw) == [expected[0], expected[-1]]


@pytest.mark.parametrize(
    ("model", "expected"), [("A", [["a.heic"], ["a.jpg", "a.dng"]]), ("C", [["a.heic"], ["a.dng"], ["a.jpg"]])]
)
def test_a_raw_file_between_two_images_is_listed_once(tmp_path, model, expected):
    for name, camera in {"a.dng": "A", "a.heic": "B", "a.jpg": model}.items():
        write_image(tmp_path / name, camera)
    assert list_files(tmp_path) == expected


def test_a_scan_verifies_only_the_pairs_that_changed(tmp_path, monkeypatch):
    write_image(tmp_path / "a.cr2", "A"), write_image(tmp_path / "a.jpg", "B")
    write_sidecar(tmp_path / "a.xmp", dc_subject=["ski trip"])
    offered = {}
    listing = read_source(tmp_path, should_read=lambda id, paths: offered.update({id: paths}) or True)
    assert {row.id: [label.name for label in row.labels] for row in listing.examples} == {
        "a.jpg": [],
        "a.cr2": ["ski trip"],
    }
    assert offered == {"a.jpg": [tmp_path / "a.jpg"], "a.cr2": [tmp_path / "a.cr2", tmp_path / "a.xmp"]}
    monkeypatch.setattr("pathlib.Path.open", lambda path, *_: pytest.fail(f"{path} was opened"))
    assert read_source(tmp_path, should_read=lambda *_: False).examples == []


@pytest.mark.parametrize(("image_form", "sidecar_form"), [("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("sidecar_name", ["café.jpg.xmp", "café.xmp", "café_01.jpg.xmp"])
def test_a_sidecar_matches_in_either_unicode_form(tmp_path, image_form, sidecar_form, sidecar_name):
    write_image(tmp_path / unicodedata.normalize(image_form, "café.jpg"))
    write_sidecar(sidecar := tmp_path / unicodedata.normalize(sidecar_form, sidecar_name))
    (photo,) = find_photos(tmp_path)
    assert (photo.find_sidecars(".xmp"), photo.find_sibling(sidecar_name)) == ([sidecar], sidecar)


@pytest.mark.parametrize(("extension", "is_own"), [("MOV", False), ("JPG", True), (None, True)])
def test_a_sidecar_that_names_a_video_is_not_the_photos(tmp_path, extension, is_own):
    write_image(tmp_path / "clip.jpg")
    (tmp_path / "clip.mov").write_bytes(b"\0\0\0\x14ftypqt  \0\0\0\0qt  ")
    write_sidecar(tmp_path / "clip.xmp", extension=extension)
    (photo,) = find_photos(tmp_path)
    assert (bool(photo.find_sidecars(".xmp")), photo.owns_short_sidecar) == (is_own, is_own)


@pytest.mark.parametrize("format_name", ["JPEG", "TIFF", "HEIF"])
@pytest.mark.parametrize(("embedded", "corrected"), [(1, 6), (6, 3), (8, 5), (6, 6)])
def test_a_sidecars_orientation_replaces_the_images(tmp_path, format_name, embedded, corrected):
    path = write_image(tmp_path / "a.img", orientation=embedded, format_name=format_name)
    before = compute_fingerprint(path)
    write_sidecar(tmp_path / "a.img.xmp", corrected)
    expected = decode_image(write_image(tmp_path / "b.png", orientation=corrected, format_name="PNG"))
    assert np.abs(np.asarray(decode_image(path), dtype=int) - expected).mean() < 8
    assert read_metadata_blocks(path).size == expected.size
    after = compute_fingerprint(path)
    assert (after.identity, after.rendering == before.rendering) == (before.identity, embedded == corrected)
    assert refresh_fingerprint(before, path) == after


def test_the_orientation_of_a_raw_file_does_not_turn_its_exported_jpeg(tmp_path):
    raw, jpeg = write_image(tmp_path / "a.CR2"), write_image(tmp_path / "a.jpg")
    write_sidecar(tmp_path / "a.xmp", 6)
    assert (decode_image(raw).size, decode_image(jpeg).size) == ((64, 96), (96, 64))
    raw.unlink()
    assert decode_image(jpeg).size == (64, 96)


def test_the_hour_24_is_the_first_hour_of_the_day():
    assert parse_timestamp("1970:01:02 24:04:20") == 86_400 + 260
