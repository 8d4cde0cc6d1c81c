"""Directories of photos as sources."""

import os

import pytest

from tagloom.connectors.reading import read_source
from tests.support.sample_files import add_iptc, make_image, make_xmp, save_to_bytes

PHOTO_ID = "2023/beach/a.jpg"


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "2023/beach").mkdir(parents=True)
    make_image(8, 6).save(tmp_path / PHOTO_ID, xmp=make_xmp(lr_hierarchicalSubject=["People|Ann"]))
    make_image(8, 8).save(tmp_path / os.fsdecode(b"\xe9.jpg"))
    (tmp_path / "2023/beach/a.txt").write_bytes("\ufeffsea, Café\r\nblue sky,\r\n".encode())
    return tmp_path


def get_names(listing):
    return {example.id: [label.name for label in example.labels] for example in listing.training}


@pytest.mark.parametrize(
    ("tags_from", "expected"),
    [("keywords", ["Ann"]), ("folders", ["2023", "beach"]), ("text", ["sea", "Café", "blue sky"])],
)
def test_each_origin_of_tags(directory, tags_from, expected):
    listing = read_source(directory, tags_from=tags_from)
    assert (get_names(listing), listing.problems) == ({r"\xe9.jpg": [], PHOTO_ID: expected}, [])


@pytest.mark.parametrize(("tags_from", "name"), [("keywords", "a.xmp"), ("text", "a.txt")])
def test_a_bad_sidecar_is_named_and_marks_its_photo_as_unreadable(directory, tags_from, name):
    (directory / "2023/beach" / name).write_bytes(b"<\xff")
    listing = read_source(directory, tags_from=tags_from)
    assert (len(listing.examples), listing.unreadable) == (2, [PHOTO_ID])
    assert name in listing.problems[0]


@pytest.mark.parametrize(
    ("caption", "expected", "message"),
    [
        ("sea; blue sky", ["sea", "blue sky"], None),
        ("海\N{FULLWIDTH COMMA}空、山\n", ["海", "空", "山"], None),
        ("1girl solo :| ;d", ["1girl", "solo", ":|", ";d"], None),
        ("long_hair smile\n", ["long_hair", "smile"], None),
        ("long_hair, blue sky, :|", ["long_hair", "blue sky", ":|"], None),
        ("blue sky", ["blue sky"], None),
        ("solo smile outdoors", ["solo smile outdoors"], "no separator"),
        ("Paris, France; sea", [], "commas and semicolons"),
    ],
)
def test_captions_are_split_or_reported(directory, caption, expected, message):
    (directory / "2023/beach/a.txt").write_text(caption, encoding="utf-8")
    listing = read_source(directory, tags_from="text")
    assert get_names(listing)[PHOTO_ID] == expected
    assert [message in problem for problem in listing.problems] == [True] * bool(message)


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("tags_from", "name"), [("text", "a.txt"), ("keywords", "a.jpg")])
def test_a_legacy_encoding_must_be_named(tmp_path, tags_from, name, encoding):
    text = "Москва".encode(encoding)
    (tmp_path / "a.jpg").write_bytes(add_iptc(save_to_bytes(make_image(8, 8), "JPEG"), text))
    (tmp_path / "a.txt").write_bytes(text)
    listing = read_source(tmp_path, tags_from=tags_from)
    assert get_names(listing) == {"a.jpg": []}
    assert name in listing.problems[0]
    assert "--encoding" in listing.problems[0]
    listing = read_source(tmp_path, tags_from=tags_from, encoding=encoding)
    assert (get_names(listing), listing.problems) == ({"a.jpg": ["Москва"]}, [])


def test_a_warning_for_many_photos_is_one_message(tmp_path):
    for stem in "abc":
        (tmp_path / f"{stem}.jpg").write_bytes(add_iptc(save_to_bytes(make_image(8, 8), "JPEG"), b"Caf\xe9"))
    listing = read_source(tmp_path)
    assert (list(get_names(listing).values()), listing.unreadable) == ([["Café"]] * 3, [])
    (problem,) = listing.problems
    assert problem.startswith("a.jpg and 2 more: the IPTC text is not UTF-8")


def test_a_declined_photo_is_not_opened(directory, monkeypatch):
    (directory / "2023/beach/a.jpg.xmp").touch()
    offered = {}
    monkeypatch.setattr("pathlib.Path.open", lambda path, *_: pytest.fail(f"{path} was opened"))
    listing = read_source(directory, tags_from="text", should_read=offered.__setitem__)
    assert listing.examples == []
    assert [path.name for path in offered[PHOTO_ID]] == ["a.jpg", "a.jpg.xmp", "a.txt"]


def test_an_example_has_its_capture_metadata_and_size(directory):
    properties = "<exif:DateTimeOriginal>1970-01-02T00:00</exif:DateTimeOriginal>"
    properties += "<exif:GPSLatitude>48,30S</exif:GPSLatitude><exif:GPSLongitude>2,15,36E</exif:GPSLongitude>"
    (directory / "2023/beach/a.xmp").write_bytes(make_xmp(properties))
    example = read_source(directory).examples[-1]
    capture = example.capture
    assert (capture.taken_at, capture.latitude, capture.longitude) == pytest.approx((86_400, -48.5, 2.26))
    assert (capture.directory, example.size) == (str(directory / "2023/beach"), (8, 6))


def test_an_unreadable_subdirectory_is_reported(directory, monkeypatch):
    scan_directory = os.scandir

    def refuse_beach(path):
        if os.fspath(path).endswith("beach"):
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", refuse_beach)
    listing = read_source(directory)
    assert (listing.unreadable, listing.skipped.counts) == (["2023/beach/"], {"unreadable directory": 1})
    assert listing.problems == ["2023/beach/: the directory cannot be read: Permission denied"]
