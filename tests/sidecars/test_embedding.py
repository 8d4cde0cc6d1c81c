"""`write --embed`, with the real ExifTool."""

import shutil
import struct

import pytest
from PIL import Image

from tagloom.connectors.files import exiftool_writer
from tagloom.errors import UsageError
from tests.sidecars.album import join_levels, read_tree
from tests.sidecars.photo_tools import read_view
from tests.support.sample_files import add_iptc, make_box, make_dng, make_image, make_xmp, save_to_bytes

pytestmark = pytest.mark.usefixtures("exiftool")


def get_embedded(album):
    return join_levels(album.read_keywords().embedded)


def test_embedding_only_adds_and_undo_restores_the_bytes(album):
    album.embed_keywords("Anna", "Wedding", properties="<xmp:Rating>4</xmp:Rating>")
    (album.directory / "a.xmp").write_bytes(make_xmp(dc_subject=["stale"]))
    tree = read_tree(album.directory)
    album.write_labels("sea", "Places|Rome", tool="lightroom", embed=True)
    assert get_embedded(album) == {"Anna", "Wedding", "sea", "Places|Rome"}
    assert set(read_view(album.image, "immich")[0]) == {"stale", "sea", "Places|Rome"}
    assert album.get_learned() == {"stale"}
    assert album.write_labels("sea", "Places|Rome", tool="lightroom", embed=True).edits == []
    album.undo_labels()
    assert read_tree(album.directory) == tree


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "DNG"])
def test_each_format_keeps_its_pixels_and_gets_no_sidecar(album, name):
    album.image.unlink()
    picture, album.image = make_image(64, 48), album.directory / f"-b %d\n.{name.lower()}"
    album.image.write_bytes(make_dng(picture, picture) if name == "DNG" else save_to_bytes(picture, name))
    pixels, modified = Image.open(album.image).tobytes(), album.image.stat().st_mtime_ns
    album.write_labels("sea", embed=True)
    assert (get_embedded(album), album.get_learned(), album.list_names()) == ({"sea"}, set(), [album.image.name])
    album.undo_labels()
    assert (get_embedded(album), Image.open(album.image).tobytes()) == (set(), pixels)
    assert album.image.stat().st_mtime_ns == modified


def test_a_file_with_the_wrong_suffix_is_judged_by_its_content(album):
    album.image.write_bytes(save_to_bytes(make_image(8, 8), "PNG"))
    album.write_labels("sea", embed=True)
    assert get_embedded(album) == {"sea"}


def test_iptc_keywords_join_the_labels_in_xmp_until_undo(album, exiftool):
    album.image.write_bytes(add_iptc(save_to_bytes(make_image(8, 8), "JPEG"), b"legacy"))
    album.write_labels("sea", embed=True)
    assert exiftool(album.image)[0]["XMP-dc:Subject"] == ["legacy", "sea"]
    album.undo_labels()
    assert (exiftool(album.image)[0].keys(), album.get_learned()) == ({"SourceFile"}, {"legacy"})


def test_extended_xmp_is_kept(album, exiftool):
    exiftool(f"-XMP-dc:Description={'x' * 70_000}", album.image)
    before = exiftool(album.image)
    album.write_labels("sea", embed=True)
    assert exiftool(album.image)[0]["XMP-dc:Description"] == "x" * 70_000
    assert get_embedded(album) == {"old", "sea"}
    album.undo_labels()
    assert exiftool(album.image) == before


def test_a_proprietary_raw_file_gets_a_sidecar(album):
    (album.directory / "a.cr2").write_bytes(raw := make_dng(make_image(24, 24), None))
    changes = album.write_labels("sea", tool="lightroom", embed=True).edits
    assert [change.file.path.name for change in changes] == ["a.jpg", "a.xmp"]
    assert (album.directory / "a.cr2").read_bytes() == raw


def test_a_copy_and_a_removal_are_recognized(album, exiftool):
    album.write_labels("sea", "sky", embed=True)
    assert album.get_learned(shutil.copy(album.image, album.directory / "copy.jpg")) == {"old"}
    exiftool("-XMP-dc:Subject-=sea", album.image)
    assert album.get_removed() == {"sea"}
    assert album.write_labels("sea", rejected=["sky"]).notes == [
        "only --embed removes these labels from the image: sky"
    ]
    album.write_labels("sea", rejected=["sky"], embed=True)
    assert get_embedded(album) == {"old"}


def test_a_result_that_lost_a_field_is_discarded(album, exiftool, monkeypatch):
    exiftool("-EXIF:Artist=Bea", "-EXIF:Copyright=Bea", album.image)
    tree, run = read_tree(album.directory), exiftool_writer.ExifTool._run
    monkeypatch.setattr(
        exiftool_writer.ExifTool,
        "_run",
        lambda self, *arguments: run(self, *["-EXIF:Artist="] * ("-overwrite_original" in arguments), *arguments),
    )
    album.write_labels("sea", embed=True, error="Artist, so the image was left unchanged")
    assert read_tree(album.directory) == tree


def test_without_exiftool_the_error_says_how_to_install_it(album, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="apt install libimage-exiftool-perl"):
        album.write_labels("sea", embed=True)


@pytest.mark.parametrize("reason", ["application's library", "hard links", "C2PA", "motion photo"])
def test_an_image_that_an_edit_would_harm_is_left_alone_and_gets_a_sidecar(album, reason, tmp_path):
    original = album.image
    if reason == "application's library":
        (original := tmp_path / "Photos Library.photoslibrary/originals/a.jpeg").parent.mkdir(parents=True)
        album.image.rename(original)
        album.image.symlink_to(original)
    elif reason == "hard links":
        (tmp_path / "album.jpg").hardlink_to(album.image)
    elif reason == "C2PA":
        store = make_box(b"jumb", make_box(b"jumd", bytes.fromhex("6332706100110010800000aa00389b7103") + b"c2pa\0"))
        segment = struct.pack(">HH2sHI", 0xFFEB, 10 + len(store), b"JP", 1, 1) + store
        album.image.write_bytes(album.image.read_bytes().replace(b"\xff\xdb", segment + b"\xff\xdb", 1))
    else:
        album.image.unlink()
        album.image = original = album.directory / "a.heic"
        original.write_bytes(save_to_bytes(make_image(64, 48), "HEIF") + make_box(b"mpvd", make_box(b"ftyp", b"mp42")))
    before = original.read_bytes(), original.stat().st_ino
    (note,) = album.write_labels("sea", embed=True).notes
    assert reason in note
    assert "sea" in album.get_stored(f"{album.image.name}.xmp")
    album.undo_labels()
    assert ((original.read_bytes(), original.stat().st_ino), album.list_names()) == (before, [album.image.name])
