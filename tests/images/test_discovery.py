import os

import pytest

from tagloom.images import DiscoveryReport, escape_path, find_images, find_photos
from tagloom.images.exclusions import IgnorePatterns, get_exclusion_reason
from tests.support.sample_files import make_image, save_to_bytes


@pytest.fixture
def write_files(tmp_path):
    def write(*names, content=None):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content or save_to_bytes(make_image(8, 8), "JPEG"))

    return write


def list_images(directory):
    return [escape_path(path.relative_to(directory)) for path in find_images(directory)]


def test_hidden_files_thumbnails_and_backups_are_not_photos(tmp_path, write_files):
    write_files(
        "a.jpg", "._a.jpg", ".cache/b.jpg", "x/@eaDir/a.jpg/t.jpg", "$RECYCLE.BIN/c.jpg", "My Previews.lrdata/d"
    )
    write_files("a.jpg_original", "clip.THM")
    assert list_images(tmp_path) == ["a.jpg"]


def test_content_decides_where_the_extension_does_not(tmp_path, write_files):
    write_files("LOUD.JPG", "bare", "wrong.dat")
    write_files("notes.txt", "damaged.jpg", content=b"text")
    os.mkfifo(tmp_path / "pipe")
    assert list_images(tmp_path) == ["LOUD.JPG", "bare", "damaged.jpg", "wrong.dat"]


def test_names_that_are_not_utf_8_stay_apart(tmp_path, write_files):
    write_files(os.fsdecode(b"caf\xe9.jpg"), os.fsdecode(b"caf\xe8.jpg"), "été 1/é.jpg")
    assert list_images(tmp_path) == [r"caf\xe8.jpg", r"caf\xe9.jpg", "été 1/é.jpg"]


def test_links_are_followed_once_and_never_upward(tmp_path, write_files):
    write_files("photos/real/a.jpg", "elsewhere/b.jpg", "outside.jpg")
    root = tmp_path / "photos"
    for name, target in {"alias": "real", "real/loop": "..", "self": "self", "up": "..", "x": "../elsewhere"}.items():
        (root / name).symlink_to(target)
    assert list_images(root) == ["real/a.jpg", "x/b.jpg"]


def test_a_raw_file_and_its_jpeg_are_one_photo(tmp_path, write_files):
    write_files("a.CR2", "a.JPG", "a.xmp", "a.CR2.XMP", "a.tif", "b.nef")
    pair, export, lone = find_photos(tmp_path)
    assert [path.name for path in pair.files] == ["a.JPG", "a.CR2"]
    assert [path.name for path in pair.find_sidecars(".xmp")] == ["a.CR2.XMP", "a.xmp"]
    assert (export.path.name, export.find_sidecars(".xmp"), lone.path.name) == ("a.tif", [], "b.nef")
    assert list(find_photos(tmp_path / "a.CR2")) == [pair]


def test_a_directory_that_cannot_be_listed_is_reported_and_the_rest_are_scanned(tmp_path, write_files):
    write_files("a.jpg", "gone/b.jpg", "z/c.jpg")
    skipped = DiscoveryReport()
    images = find_images(tmp_path, skipped=skipped)
    next(images)
    (tmp_path / "gone").rename(tmp_path / ".moved")
    assert [path.name for path in images] == ["c.jpg"]
    assert skipped.errors == [(tmp_path / "gone", "the directory cannot be read: No such file or directory")]


def test_every_entry_that_is_left_out_is_counted_by_reason(tmp_path, write_files):
    write_files("a.jpg", "a.jpg_original", ".hidden/b.jpg", "@eaDir/c.jpg", "Photos Library.photoslibrary/d.jpg")
    write_files("a.jpg.xmp", "a.txt", "orphan.xmp", "notes.txt", "a.aae", content=b"text")
    write_files("1.mp4", "2.mp4", "3.mp4", "4.mov", content=b"\0\0\0\x18ftypmp42" + bytes(99))
    write_files("render.exr", content=b"v/1\x01" + bytes(99))
    (tmp_path / "broken").symlink_to("missing")
    skipped = DiscoveryReport()
    assert [path.name for path in find_images(tmp_path, skipped=skipped)] == ["a.jpg"]
    assert skipped.counts == {
        "backup or video preview": 1,
        "hidden file or directory": 1,
        "thumbnail or recycle directory": 1,
        "photo application's library or cache": 1,
        "sidecar without a photo": 1,
        "not an image": 2,
        "video": 4,
        "unsupported image format, OpenEXR": 1,
        "unreadable or special file": 1,
    }
    names = ", ".join(str(tmp_path / f"{number}.mp4") for number in (1, 2, 3))
    assert skipped.format_summary()[0] == f"Left out 4 (video): {names}, ..."


@pytest.mark.parametrize(
    "directory",
    [
        "My.photoslibrary/originals",
        "Shoot/CaptureOne/Cache/Proxies",
        "My.cocatalog/Cache",
        "Catalog/Cache",
        "Old.aplibrary",
    ],
)
def test_an_applications_library_is_not_entered_by_any_route(tmp_path, write_files, directory):
    write_files(f"{directory}/a.jpg", "CaptureOne/exported.jpg", "Cache/mine.jpg")
    write_files("Catalog/My.cocatalogdb", content=b"SQLite")
    (tmp_path / "link").symlink_to(directory)
    assert list_images(tmp_path) == ["Cache/mine.jpg", "CaptureOne/exported.jpg"]
    for path in (directory, f"{directory}/a.jpg", "link"):
        skipped = DiscoveryReport()
        assert (list(find_photos(tmp_path / path, skipped=skipped)), skipped.counts.total()) == ([], 1)
        assert len(list(find_photos(tmp_path / path, enter_libraries=True))) == 1


@pytest.mark.parametrize("role", ["RAW-01.COVER", "RAW-01.MP.COVER"])
def test_the_two_files_of_a_pixel_shot_are_one_photo(tmp_path, write_files, role):
    write_files(
        f"PXL_1.{role}.jpg", "PXL_1.RAW-02.ORIGINAL.dng", "PXL_1.RAW-02.ORIGINAL.dng.xmp", "PXL_2.RAW-02.ORIGINAL.dng"
    )
    pair, single = find_photos(tmp_path)
    assert [path.name for path in pair.files] == [f"PXL_1.{role}.jpg", "PXL_1.RAW-02.ORIGINAL.dng"]
    assert [path.name for path in pair.find_sidecars(".xmp")] == ["PXL_1.RAW-02.ORIGINAL.dng.xmp"]
    assert single.files == (tmp_path / "PXL_2.RAW-02.ORIGINAL.dng",)


def test_a_darktable_duplicate_is_a_sidecar_unless_a_photo_has_its_name(tmp_path, write_files):
    write_files("a.jpg", "a.jpg.xmp", "a_01.jpg.xmp", "a_02.jpg", "a_02.jpg.xmp", "a_03.png.xmp")
    sidecars = {photo.path.name: [path.name for path in photo.find_sidecars(".xmp")] for photo in find_photos(tmp_path)}
    assert sidecars == {"a.jpg": ["a.jpg.xmp", "a_01.jpg.xmp"], "a_02.jpg": ["a_02.jpg.xmp"]}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("@Recently-Snapshot/GMT+01_2026-01-01_0000/a.jpg", "snapshot directory"),
        ("2024/~snapshot/hourly.0/a.jpg", "snapshot directory"),
        ("@GMT-2026.01.01-00.00.00/a.jpg", "snapshot directory"),
        ("Network Recycle Bin/a.jpg", "thumbnail or recycle directory"),
        ("a.jpg.download/a.jpg", "partial download"),
        *(
            (f"a.jpg{ending}", "partial download")
            for ending in (".crdownload", ".1a.partial", ".!sync", "_exiftool_tmp")
        ),
    ],
)
def test_snapshots_and_partial_downloads_are_left_out(tmp_path, write_files, name, reason):
    write_files(name, "snapshot/download.jpg")
    skipped = DiscoveryReport()
    assert [path.name for path in find_images(tmp_path, skipped=skipped)] == ["download.jpg"]
    assert (skipped.counts, get_exclusion_reason(name)) == ({reason: 1}, reason)


def test_a_nomedia_directory_is_scanned_only_if_it_is_named(tmp_path, write_files):
    write_files("private/.nomedia", "private/2024/a.jpg")
    assert (list_images(tmp_path), list_images(tmp_path / "private")) == ([], ["2024/a.jpg"])
    assert len(list(find_photos(tmp_path, enter_libraries=True))) == 1


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("exports", ["a", "b"]),
        ("/Exports/", ["b"]),
        ("./2024\\exports", ["a"]),
        ("**/exports/**", ["a", "b"]),
        ("2024/*", ["a", "c"]),
        ("*.PNG", ["c"]),
        ("[old] cafe\N{COMBINING ACUTE ACCENT}", ["d"]),
        ("port", []),
    ],
)
def test_ignore_patterns(tmp_path, write_files, pattern, expected):
    write_files("2024/exports/a.jpg", "Exports/b.jpg", "2024/c.png", "[old] café/d.jpg")
    stems = {photo.path.stem for photo in find_photos(tmp_path, ignore=IgnorePatterns([pattern]))}
    assert sorted(set("abcd") - stems) == expected


def test_an_ignored_raw_file_keeps_its_sidecar(tmp_path, write_files):
    write_files("a.cr2", "a.jpg", "a.xmp")
    (photo,) = find_photos(tmp_path, ignore=IgnorePatterns(["*.cr2"]))
    assert (photo.raw, photo.find_sidecars(".xmp"), photo.owns_short_sidecar) == (None, [], False)
