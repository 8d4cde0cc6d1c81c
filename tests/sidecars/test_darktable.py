"""The real `darktable-cli` imports the same photos with and without tagloom's sidecars."""

import shutil
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing

import pytest

from tagloom.metadata.xmp import XmpDocument
from tests.sidecars.album import join_levels
from tests.support.sample_files import make_image, make_xmp

LABELS = ("sea", "Animals|Pets|dog", "Paris, France")
POSITION = ("-GPSLatitude=48.5", "-GPSLatitudeRef=N", "-GPSLongitude=2.25", "-GPSLongitudeRef=E")
EMBEDDED_FIELDS = {
    "xmp.jpg": (
        "-XMP:Rating=4",
        "-XMP:Label=Red",
        "-XMP:Title=Title",
        "-XMP:Description=Caption",
        "-XMP:Creator=Ann",
        "-XMP:Rights=Rights",
        "-XMP:Subject=mine",
        *POSITION,
    ),
    "rejected.jpg": ("-XMP:Rating=-1", "-XMP:HierarchicalSubject=People|Bob", "-XMP:Subject=Bob"),
    "exif.jpg": ("-EXIF:UserComment=Caption", "-EXIF:Artist=Ann", "-EXIF:Copyright=Rights", "-EXIF:Rating=3"),
    "iptc.jpg": ("-IPTC:Caption-Abstract=Caption", "-IPTC:CopyrightNotice=Rights", "-IPTC:Keywords=legacy"),
    "lightroom.jpg": ("-EXIF:Make=None",),
    "edited.jpg": ("-XMP:Rating=2",),
}
# What darktable 4.2 writes for one change of exposure.
EDITED_SIDECAR = make_xmp(
    """<xmp:Rating>5</xmp:Rating>
<darktable:xmp_version>5</darktable:xmp_version><darktable:auto_presets_applied>1</darktable:auto_presets_applied>
<darktable:history_end>1</darktable:history_end><darktable:iop_order_version>2</darktable:iop_order_version>
<darktable:colorlabels><rdf:Seq><rdf:li>2</rdf:li></rdf:Seq></darktable:colorlabels>
<darktable:history><rdf:Seq><rdf:li darktable:num="0" darktable:operation="exposure" darktable:enabled="1"
 darktable:modversion="6" darktable:params="00000000000000000000803f00004842000080c000000000"
 darktable:multi_name="" darktable:multi_priority="0"/></rdf:Seq></darktable:history>"""
).replace(b'rdf:about=""', b'rdf:about="" xmlns:darktable="http://darktable.sf.net/"')
QUERIES = {
    "rating": "SELECT id, flags & 15 FROM images",
    "position": "SELECT id, latitude || ' ' || longitude FROM images",
    "color labels": "SELECT imgid, color FROM color_labels",
    "metadata": "SELECT id, key || ' ' || value FROM meta_data",
    "history": "SELECT imgid, operation || ' ' || hex(op_params) FROM history WHERE operation = 'exposure'",
    "tags": "SELECT imgid, name FROM tagged_images JOIN data.tags ON tagid = tags.id WHERE name NOT LIKE 'darktable%'",
}


@pytest.fixture
def run_darktable(require, tmp_path):
    require(shutil.which("darktable-cli"), "darktable is not installed")

    def import_directory(directory):
        """Import `directory` into a library of its own, write its sidecars, and return each photo's fields."""
        config = tmp_path / f"darktable-{directory.name}"
        (config / "output").mkdir(parents=True, exist_ok=True)
        command = ["darktable-cli", directory, config / "output", "--out-ext", "jpg", "--core", "--configdir", config]
        command += ["--cachedir", config, "--library", config / "library.db", "--conf", "write_sidecar_files=on import"]
        subprocess.run(command, check=True, capture_output=True)
        fields = defaultdict(lambda: {name: set() for name in QUERIES})
        with closing(sqlite3.connect(config / "library.db")) as connection:
            connection.execute("ATTACH ? AS data", [str(config / "data.db")])
            names = dict(connection.execute("SELECT id, filename FROM images"))
            for name, query in QUERIES.items():
                for id, value in connection.execute(query):
                    fields[names[id]][name].add(value)
        return dict(fields)

    return import_directory


def test_darktable_imports_everything_and_undo_removes_every_label(album, exiftool, run_darktable, tmp_path):
    album.image.unlink()
    images = [album.directory / name for name in EMBEDDED_FIELDS]
    for seed, image in enumerate(images):
        make_image(32, 32, seed).save(image)
        exiftool(*EMBEDDED_FIELDS[image.name], image)
    (album.directory / "edited.jpg.xmp").write_bytes(EDITED_SIDECAR)
    (album.directory / "lightroom.xmp").write_bytes(make_xmp())
    exiftool("-XMP:Rating=3", "-XMP:GPSLatitude=10.5 N", "-XMP:GPSLongitude=20.25 E", album.directory / "lightroom.xmp")
    control = shutil.copytree(album.directory, tmp_path / "control")
    expected = run_darktable(control)
    assert [expected[name]["rating"] for name in ("xmp.jpg", "rejected.jpg", "lightroom.jpg")] == [{4}, {8}, {3}]
    assert (len(expected["xmp.jpg"]["metadata"]), len(expected["edited.jpg"]["history"])) == (4, 1)

    for image in images:
        album.write_labels(*LABELS, image=image, tool="darktable")
    imported = run_darktable(album.directory)
    for image in images:
        tags = expected[image.name]["tags"] | {"sea", "Animals|Pets|dog", "Paris"}
        assert imported[image.name] == expected[image.name] | {"tags": tags}
        assert b"Exiv2" in image.with_suffix(".jpg.xmp").read_bytes()
        assert album.get_learned(image) == album.get_learned(control / image.name)
        assert not album.write_labels(*LABELS, image=image, tool="darktable").edits

    album.undo_labels()
    for image in images:
        sidecar, control_sidecar = (path / f"{image.name}.xmp" for path in (album.directory, control))
        assert b"tagloom:" not in sidecar.read_bytes().replace(b"urn:tagloom:", b"")
        assert join_levels(XmpDocument(sidecar.read_bytes()).get_keywords()) == join_levels(
            XmpDocument(control_sidecar.read_bytes()).get_keywords()
        )


def test_a_photo_without_its_sidecar_is_refused_and_overwritten_labels_return(album, run_darktable, tmp_path):
    run_darktable(album.directory)
    from_database = album.sidecar.read_bytes()
    album.sidecar.unlink()
    library = tmp_path / "darktable-photos/library.db"
    album.write_labels("sea", tool="darktable", darktable_library=library, error="write sidecar files")

    album.sidecar.write_bytes(from_database)
    album.write_labels("sea", tool="darktable", darktable_library=library)
    album.replace_item("sea")
    assert album.get_removed() == set()
    album.write_labels("sea", "sky", tool="darktable", darktable_library=library)
    assert album.get_stored() == {"old", "sea", "sky"}
    album.replace_item("sea")
    assert album.get_removed() == {"sea"}


@pytest.mark.usefixtures("exiftool", "run_darktable")
def test_an_export_teaches_no_label_and_changes_only_with_embed(album, tmp_path):
    album.write_labels(*LABELS)
    export = album.directory / "export.jpg"
    command = ["darktable-cli", album.image, export, "--core", "--configdir", tmp_path, "--cachedir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    content = export.read_bytes()
    assert "Paris" in join_levels(album.read_keywords(export).embedded)
    assert album.get_learned(export) == {"old"}
    assert "only --embed removes" in album.undo_labels()[1].notes[0]
    assert (export.read_bytes(), album.get_learned(export)) == (content, {"old"})
    album.undo_labels(embed=True)
    assert join_levels(album.read_keywords(export).embedded) == {"old"}
