"""Which sidecar is written, what a new one copies, and what an existing one keeps."""

import shutil
import sqlite3
from contextlib import closing
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tagloom.connectors.files.marker import ProvenanceMarker
from tagloom.connectors.files.target import save_sidecar
from tagloom.connectors.files.xmp_editor import XmpEditor
from tagloom.errors import MetadataError
from tagloom.metadata.fields import KeywordSet, make_flat_keyword
from tagloom.metadata.xmp import XmpDocument
from tests.sidecars.album import read_tree
from tests.sidecars.photo_tools import TOOLS, Metadata, read_view
from tests.support.sample_files import add_iptc, make_dng, make_image, make_xmp, save_to_bytes


def set_field(path, name, value):
    metadata = Metadata(path)
    metadata.set_values(name, [value] if value else [])
    metadata.save()


def get_field(path, name):
    return Metadata(path).get_values(name)


@pytest.mark.parametrize(
    ("others", "tool", "expected"),
    [
        ([], "lightroom", ["a.xmp"]),
        ([], "digikam", ["a.jpg.xmp"]),
        (["a.xmp"], None, ["a.xmp"]),
        (["a.xmp"], "darktable", ["a.jpg.xmp"]),
        (["a.xmp"], "digikam", ["a.xmp"]),
        (["a.xmp", "a.png"], None, ["a.jpg.xmp"]),
        (["a.xmp"], "immich", ["a.xmp"]),
        (["a.cr2"], "lightroom", ["a.xmp"]),
        (["a.cr2"], "digikam", ["a.jpg.xmp", "a.cr2.xmp"]),
        (["a_01.jpg.xmp"], "darktable", ["a_01.jpg.xmp", "a.jpg.xmp"]),
    ],
)
def test_each_tool_gets_the_sidecar_that_it_reads(album, others, tool, expected):
    files = {"a.png": save_to_bytes(make_image(8, 8), "PNG"), "a.cr2": make_dng(make_image(24, 24), None)}
    for name in others:
        (album.directory / name).write_bytes(files.get(name, make_xmp(dc_subject=["mine"])))
    tree, learned = read_tree(album.directory), album.get_learned()
    assert [change.file.path.name for change in album.write_labels("sea", tool=tool).edits] == expected
    assert all(album.get_stored(name) == learned | {"sea"} for name in expected)
    assert album.get_learned() == learned
    album.undo_labels()
    assert read_tree(album.directory) == tree


def test_a_new_sidecar_copies_xmp_exif_and_iptc(album, exiftool):
    exiftool(
        *("-XMP:Rating=4", "-XMP:Label=Red", "-XMP:Title=Été", "-XMP:CreateDate=2021:01:01 00:00:00"),
        "-XMP-mwg-rs:RegionInfo={RegionList=[{Name=Ann,Type=Face,Area={X=0.5,Y=0.5}}]}",
        *(
            "-EXIF:Artist=Bea",
            "-EXIF:Copyright=© Bea",
            "-EXIF:UserComment=Süß",
            "-EXIF:DateTimeOriginal=2020:02:03 04:05:06",
        ),
        *("-IPTC:Caption-Abstract=Café", "-IPTC:City=Zürich", "-IPTC:Keywords=legacy", album.image),
    )
    tree = read_tree(album.directory)
    album.write_labels("sea")
    embedded, fields = exiftool(album.image, album.sidecar)
    assert fields["XMP-dc:Subject"] == ["old", "legacy", "sea"]
    assert embedded.keys() - {name for name in fields if fields[name] == embedded.get(name)} == {
        *("SourceFile", "XMP-x:XMPToolkit", "XMP-dc:Subject")
    }
    expected = {
        "XMP-dc:Creator": ["Bea"],
        "XMP-dc:Rights": "© Bea",
        "XMP-dc:Description": "Café",
        "XMP-exif:UserComment": "Süß",
        "XMP-photoshop:City": "Zürich",
        "XMP-exif:DateTimeOriginal": "2020:02:03 04:05:06",
    }
    assert {name: fields.get(name) for name in expected} == expected
    exiftool("-XMP-dc:Subject+=x", "-XMP-dc:Subject-=x", "-api", "Compact=All", "-XMP:Rating=4", album.sidecar)
    exiftool("-XMP-dc:Subject-=x", album.sidecar)
    album.undo_labels()
    assert read_tree(album.directory) == tree


def test_the_next_write_brings_copies_up_to_date_and_keeps_edits(album):
    album.embed_keywords(properties="<xmp:Rating>2</xmp:Rating><xmp:Label>Red</xmp:Label><dc:title>One</dc:title>")
    album.write_labels("sea")
    set_field(album.sidecar, "dc:title", "Sidecar")
    album.embed_keywords(properties="<xmp:Rating>5</xmp:Rating><dc:title>Image</dc:title>")
    (note,) = album.write_labels("sea").notes
    assert note.endswith(": title")
    assert read_view(album.image, "digikam")[1] == {"xmp:Rating": "5", "dc:title": "Sidecar"}
    album.undo_labels()
    assert read_view(album.image, "digikam") == ([], {"xmp:Rating": "5", "dc:title": "Sidecar"})


@pytest.mark.parametrize(("name", "tool"), [("a.xmp", "darktable"), ("a.jpg.xmp", "lightroom")])
def test_a_new_sidecar_follows_the_one_under_the_other_name(album, name, tool):
    original = album.directory / name
    original.write_bytes(make_xmp("<xmp:Rating>3</xmp:Rating>", dc_subject=["mine"]))
    (change,) = album.write_labels("sea", tool=tool).edits
    assert [read_view(album.image, reader)[1] for reader in TOOLS] == [{"xmp:Rating": "3"}] * 3
    set_field(original, "xmp:Rating", "5")
    album.write_labels("sea", tool=tool)
    assert get_field(change.file.path, "xmp:Rating") == ["5"]
    original.unlink()
    album.write_labels("sea", tool=tool)
    album.undo_labels()
    assert (get_field(change.file.path, "xmp:Rating"), album.get_learned()) == (["5"], {"mine", "old"})


def test_a_sidecar_of_format_1_stops_hiding_the_rating(album):
    album.embed_keywords(properties="<xmp:Rating>4</xmp:Rating>")
    marker = (
        '<t:Added xmlns:t="urn:tagloom:xmp:1/">sea</t:Added><t:Follows xmlns:t="urn:tagloom:xmp:1/">True</t:Follows>'
    )
    album.sidecar.write_bytes(
        make_xmp(marker, dc_subject=["sea"]).replace(b"<x:xmpmeta", b'<x:xmpmeta x:xmptk="tagloom"')
    )
    album.write_labels("sea")
    assert read_view(album.image, "darktable") == (["sea"], {"xmp:Rating": "4"})
    album.undo_labels()
    assert album.list_names() == ["a.jpg"]


def test_the_history_in_an_exported_image_is_not_copied(album):
    album.embed_keywords(properties='<d:history_end xmlns:d="http://darktable.sf.net/">8</d:history_end>')
    album.write_labels("sea")
    assert b"history_end" not in album.sidecar.read_bytes()


def test_a_new_hierarchical_field_lists_every_keyword(album):
    album.sidecar.write_bytes(original := make_xmp(dc_subject=["mine", "AC/DC"]))
    album.write_labels("Places|Rome", tool="digikam")
    assert album.get_fields()[1:] == [["Places|Rome", "mine", "AC/DC"], ["mine", "AC/DC", "Places/Rome"]]
    assert album.get_learned() == {"mine", "AC/DC"}
    album.undo_labels()
    assert album.sidecar.read_bytes() == original


@pytest.mark.parametrize("field", ["lr_hierarchicalSubject", "digiKam_TagsList"])
@pytest.mark.parametrize("sidecar", [None, make_xmp(dc_subject=["mine"])], ids=["new", "existing"])
def test_a_hierarchical_field_in_the_image_does_not_hide_labels_from_immich(album, field, sidecar):
    album.embed_keywords("old", **{field: ["old"]})
    if sidecar:
        album.sidecar.write_bytes(sidecar)
    learned = album.get_learned()
    album.write_labels("sea")
    assert set(read_view(album.image, "immich")[0]) == learned | {"old", "sea"}
    assert album.get_learned() == learned


def test_what_immich_showed_from_the_image_survives_its_own_edit(album):
    album.embed_keywords("old", lr_hierarchicalSubject=["old"])
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea")
    album.replace_item("sea", "sea", "typed", field="digiKam:TagsList")
    album.write_labels("sea", "sky")
    album.undo_labels()
    assert set(read_view(album.image, "immich")[0]) == {"old", "mine", "typed"}


@pytest.mark.parametrize(
    "content",
    [
        b"<x:xmpmeta",
        b"<html/>",
        b"<!DOCTYPE x>" + make_xmp(),
        make_xmp(dc_subject=["mine"]) + b"\0",
        make_xmp(dc_subject=["mine"]) + make_xmp("<xmp:Rating>3</xmp:Rating>"),
        make_xmp("<undeclared:Rating>3</undeclared:Rating>"),
    ],
)
def test_a_damaged_sidecar_is_never_rewritten(album, content):
    album.sidecar.write_bytes(content)
    album.write_labels("sea", error=r"a\.jpg\.xmp.*nothing was changed")
    assert album.sidecar.read_bytes() == content


def test_no_sidecar_is_created_over_unreadable_embedded_metadata(album):
    album.image.write_bytes(save_to_bytes(make_image(8, 8), "JPEG", xmp=b"<cut"))
    album.write_labels("sea", error="embedded metadata")
    album.image.write_bytes(add_iptc(save_to_bytes(make_image(8, 8), "JPEG"), "Москва".encode("cp1251")))
    album.write_labels("sea", error="--encoding")
    assert album.list_names() == ["a.jpg"]
    album.write_labels("sea", encoding="cp1251")
    assert album.get_stored() == {"Москва", "sea"}


def test_undo_keeps_the_copies_of_metadata_that_has_become_unreadable(album):
    album.embed_keywords("old", properties="<xmp:Rating>2</xmp:Rating>")
    album.write_labels("sea")
    set_field(album.sidecar, "dc:title", "Mine")
    make_image(32, 32).save(album.image, xmp=b"<cut")
    album.undo_labels()
    assert read_view(album.image, "digikam") == (["old"], {"xmp:Rating": "2", "dc:title": "Mine"})


def test_windows_keywords_and_titles_are_copied(album):
    exif = Image.Exif()
    exif[ExifTags.Base.XPKeywords], exif[ExifTags.Base.XPTitle] = (
        text.encode("utf-16-le") for text in ("a;b\0", "Tø\0")
    )
    make_image(8, 8).save(album.image, exif=exif)
    album.write_labels("sea")
    assert read_view(album.image, "digikam") == (["a", "b", "sea"], {"dc:title": "Tø"})


def test_no_sidecar_is_created_for_a_photo_that_only_darktables_database_describes(album, tmp_path):
    (library := tmp_path / "config/darktable/library.db").parent.mkdir(parents=True)
    with closing(sqlite3.connect(library)) as connection, connection:
        connection.executescript("CREATE TABLE film_rolls (id, folder); CREATE TABLE images (film_id, filename)")
        connection.execute("INSERT INTO film_rolls VALUES (1, ?)", [str(album.directory)])
        connection.execute("INSERT INTO images VALUES (1, 'a.jpg')")
    album.write_labels("sea", tool="darktable", error="write sidecar files")
    assert album.list_names() == ["a.jpg"]
    set_field(album.sidecar, "darktable:xmp_version", "5")
    assert album.write_labels("sea", tool="darktable").edits


def test_undo_removes_the_copies_that_digikam_made(album):
    album.write_labels("Pets|dog", tool="digikam")
    categories = (
        '<Categories><Category Assigned="0">Pets<Category Assigned="1">dog</Category></Category>{}</Categories>'
    )
    escaped = categories.format('<Category Assigned="1">old</Category>').replace("<", "&lt;")
    fields = (
        f'<a:categories xmlns:a="http://ns.acdsee.com/iptc/1.0/">{escaped}</a:categories>'
        '<m:LastKeywordXMP xmlns:m="http://ns.microsoft.com/photo/1.0/"><rdf:Bag><rdf:li>Pets/dog</rdf:li>'
        "<rdf:li>old</rdf:li></rdf:Bag></m:LastKeywordXMP><dc:subject>"
    )
    album.sidecar.write_bytes(album.sidecar.read_bytes().replace(b"<dc:subject>", fields.encode()))
    album.undo_labels()
    assert album.get_learned() == {"old"}
    assert b"dog" not in album.sidecar.read_bytes()


@pytest.mark.parametrize(("before", "after"), [(b"as read", b"ours"), (None, b"ours"), (b"as read", None)])
def test_a_sidecar_that_changed_meanwhile_is_left_alone(album, before, after):
    album.sidecar.write_bytes(b"theirs")
    with pytest.raises(MetadataError, match="changed by another program"):
        save_sidecar(album.sidecar, before, after)
    assert (album.sidecar.read_bytes(), album.list_names()) == (b"theirs", ["a.jpg", "a.jpg.xmp"])


def test_permissions_are_kept_and_respected(album):
    album.sidecar.write_bytes(make_xmp())
    album.sidecar.chmod(0o640)
    album.write_labels("sea")
    assert album.sidecar.stat().st_mode & 0o777 == 0o640
    album.sidecar.chmod(0o440)
    album.write_labels("sky", error="read-only")


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf<?xml version='1.0'?>\n" + data.replace(b'"', b"'"),
        lambda data: data.replace(b"mine", b"it&#39;s <![CDATA[<mine>]]><!-- note -->"),
    ],
    ids=["plain", "CRLF", "BOM and single quotes", "escapes"],
)
def test_undo_restores_the_bytes_of_a_sidecar(album, convert):
    album.sidecar.write_bytes(original := convert(make_xmp("<xmp:Label></xmp:Label>", dc_subject=["mine"])))
    album.write_labels("sea", "Places|Rome")
    assert {"sea", "Places|Rome"} < album.get_stored()
    album.undo_labels()
    assert album.sidecar.read_bytes() == original


def test_a_utf16_sidecar_keeps_its_keywords(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["été"]).decode().encode("utf-16"))
    album.write_labels("sea")
    assert album.get_stored() == {"été", "sea"}


@given(st.lists(st.text(min_size=1) | st.text("a|/%<&\"', 7C"), min_size=1, max_size=4))
def test_any_text_survives_the_sidecar_and_its_marker(names):
    keywords = KeywordSet(map(make_flat_keyword, names), [("x", "y")])
    editor = XmpEditor(None)
    editor.add_keywords(keywords)
    editor.set_marker(ProvenanceMarker((keywords,)))
    document = XmpDocument(editor.serialize())
    assert set(document.get_keywords()) == set(ProvenanceMarker.read(document).added) == set(keywords)


def test_real_sidecars_gain_the_labels_and_get_their_bytes_back(album, exiftool, shared_data):
    for source in (shared_data / "formats/keywords").glob("*.xmp"):
        shutil.copyfile(source, album.directory / f"{source.stem}.xmp")
        make_image(8, 8).save(album.directory / f"{source.stem}.jpg")
    sidecars = sorted(album.directory.glob("*.xmp"))
    tree, before = read_tree(album.directory), exiftool(*sidecars)
    for sidecar in sidecars:
        album.write_labels('a < b & "c", d', "Places|Zürich", image=sidecar.with_suffix(".jpg"))

    assert len(before) > 5
    for old, new in zip(before, exiftool(*sidecars), strict=True):
        assert {'a < b & "c", d', "Zürich"} <= set(new["XMP-dc:Subject"])
        assert "Places|Zürich" in new["XMP-lr:HierarchicalSubject"]
        assert new.get("ExifTool:Warning") == old.get("ExifTool:Warning")
        for name, value in old.items():
            is_keyword_field = name in {"XMP-dc:Subject", "XMP-lr:HierarchicalSubject", "XMP-digiKam:TagsList"}
            assert (new[name][: len(value)] if is_keyword_field else new[name]) == value
    album.undo_labels()
    assert read_tree(album.directory) == tree


@pytest.mark.parametrize("tool", [None, "darktable", "digikam", "lightroom"])
@pytest.mark.parametrize(("image_form", "sidecar_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_sidecar_in_the_other_unicode_form_gets_no_twin(album, tool, image_form, sidecar_form):
    album.image = album.image.rename(album.directory / normalize(image_form, "café.jpg"))
    name = normalize(sidecar_form, "café.xmp" if tool == "lightroom" else "café.jpg.xmp")
    (album.directory / name).write_bytes(make_xmp(dc_subject=["mine"]))
    tree = read_tree(album.directory)
    album.write_labels("sea", tool=tool)
    assert (album.list_names(), album.get_stored(name), album.get_learned()) == (
        sorted(tree),
        {"mine", "sea"},
        {"mine"},
    )
    album.undo_labels()
    assert read_tree(album.directory) == tree


@pytest.mark.parametrize("tool", [None, "digikam", "lightroom"])
def test_the_sidecar_of_a_video_is_neither_written_nor_copied(album, tool):
    (album.directory / "a.mov").write_bytes(b"\0\0\0\x14ftypqt  \0\0\0\0qt  ")
    namespace = b'xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" rdf:about'
    owner = "<photoshop:SidecarForExtension>MOV</photoshop:SidecarForExtension>"
    (album.directory / "a.xmp").write_bytes(
        content := make_xmp(owner, dc_subject=["of the video"]).replace(b"rdf:about", namespace)
    )
    album.write_labels("sea", tool=tool)
    assert (album.get_stored(), (album.directory / "a.xmp").read_bytes()) == ({"old", "sea"}, content)


def test_a_sidecar_that_a_second_photo_comes_to_share_is_undone_once(album):
    album.write_labels("sea", tool="lightroom")
    make_image(8, 8).save(other := album.directory / "a.png")
    album.write_labels("sky", rejected=["sea"], image=other, tool="lightroom")
    assert (album.get_stored("a.xmp"), album.get_stored("a.png.xmp") & {"sea", "sky"}) == ({"old", "sea"}, {"sky"})
    album.undo_labels()
    assert not any(Metadata(path).has_marker() for path in album.directory.glob("*.xmp"))


def test_a_date_in_a_sidecar_wins_unless_it_is_a_copy(album):
    def make_date(year):
        return f'<e:DateTimeOriginal xmlns:e="http://ns.adobe.com/exif/1.0/">{year}-01-01T12:00:00</e:DateTimeOriginal>'

    def get_year():
        return 1970 + round(album.read_keywords().capture.taken_at / (365.25 * 24 * 3600))

    album.embed_keywords(properties=make_date(2001))
    album.write_labels("sea")
    album.embed_keywords(properties=make_date(2002))
    assert get_year() == 2002
    album.sidecar.write_bytes(album.sidecar.read_bytes().replace(b"2001-", b"2003-"))
    assert get_year() == 2003
