"""Keywords as photo tools really store them."""

import io
import os
import shutil
import struct
import subprocess

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.errors import MetadataError
from tagloom.images import find_photos
from tagloom.labels import Label
from tagloom.limits import MAX_XML_BYTES
from tagloom.metadata.capture import CaptureMetadata
from tagloom.metadata.embedded import read_capture_metadata, read_embedded_metadata
from tagloom.metadata.selection import select_labels
from tagloom.metadata.xmp import XmpDocument
from tests.support.sample_files import (
    add_iptc,
    make_box,
    make_dng,
    make_image,
    make_jpeg_xl,
    make_psd,
    make_raw,
    make_xmp,
    save_to_bytes,
)

PICTURE = make_image(32, 32)


def read_keywords(path):
    (photo,) = find_photos(path)
    return PhotoKeywords.read(photo, ProvenanceIndex({}))


def read_tags(path):
    return {"|".join(keyword) for keyword in read_keywords(path).get_user_keywords()}


@pytest.mark.parametrize(
    ("packet", "expected"),
    [
        (make_xmp("<dc:subject><rdf:Seq><rdf:li>2006</rdf:li><rdf:li/></rdf:Seq></dc:subject>"), {"2006"}),
        (make_xmp("<dc:subject>alone</dc:subject>"), {"alone"}),
        (make_xmp(dc_subject=["Beach", "beach ", "Cafe\u0301", "café"]), {"Beach", "Café"}),
        (
            make_xmp(dc_subject=["Shoes", "red"], lr_hierarchicalSubject=["M|Shoes", "W|Shoes"]),
            {"M|Shoes", "W|Shoes", "red"},
        ),
        (make_xmp(dc_subject=["Ann"], digiKam_TagsList=["People/Ann"]), {"People|Ann"}),
        (make_xmp(digiKam_TagsList=["Music/AC/DC"], lr_hierarchicalSubject=["Music|AC/DC"]), {"Music|AC/DC"}),
        (make_xmp(dc_subject=["People|Ann"], lr_hierarchicalSubject=["People|Ann"]), {"People|Ann"}),
        (
            make_xmp(dc_subject=["darktable", "format", "cr2", "sea"], lr_hierarchicalSubject=["darktable|format|cr2"]),
            {"sea"},
        ),
        (make_xmp(dc_subject=["changed", "format"]), {"changed", "format"}),
        (make_xmp(dc_subject=["a &lt; b, <![CDATA[c & d]]><!-- note -->!"]), {"a < b, c & d!"}),
        (make_xmp(dc_subject=["sea"]).replace(b"dc:", b"x1:").replace(b":dc", b":x1"), {"sea"}),
        (make_xmp(dc_subject=["été"]).decode().encode("utf-16"), {"été"}),
        (make_xmp("<xmp:Part><rdf:Description><dc:subject>inner</dc:subject></rdf:Description></xmp:Part>"), set()),
    ],
)
def test_xmp_in_its_many_serializations(packet, expected):
    assert {"|".join(keyword) for keyword in XmpDocument(packet).get_keywords()} == expected


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_embedded_keywords_and_the_date_are_read_without_decoding(tmp_path, monkeypatch, name):
    packet = make_xmp(
        '<d:DateTimeOriginal xmlns:d="http://ns.adobe.com/exif/1.0/">1970-01-02T00:00:01</d:DateTimeOriginal>'
    )
    packet = packet.replace(b"<d:", b"<dc:subject>sea</dc:subject><d:")
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", packet.decode(), zip=True)
    (tmp_path / "a").write_bytes(save_to_bytes(PICTURE, name, xmp=packet, pnginfo=chunks, tiffinfo={700: packet}))
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("pixels were decoded"))
    assert (read_tags(tmp_path), read_keywords(tmp_path).capture.taken_at) == ({"sea"}, 86_401)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.dng"])
def test_iptc_as_exiftool_writes_it_outside_jpeg(tmp_path, require, name):
    require(shutil.which("exiftool"), "ExifTool is not installed")
    path = tmp_path / name
    path.write_bytes(make_dng(PICTURE, PICTURE)) if name == "a.dng" else PICTURE.save(path)
    subprocess.run(["exiftool", "-q", "-IPTC:Keywords=Café", "-IPTC:Keywords=2006", path], check=True)
    assert read_tags(path) == {"Café", "2006"}


@pytest.mark.parametrize(
    ("iptc", "subject", "expected"),
    [
        ([b"Caf\xe9"], [], {"Café"}),
        (["Výlet".encode(), b"2006"], [], {"Výlet", "2006"}),
        ([b"extra", b"SEA"], ["sea"], {"sea", "extra"}),
        ([b"?\xf3d?"], ["Łódź"], {"Łódź"}),
        (["Москва".encode("cp1251")], ["Москва"], {"Москва"}),
        (["東京".encode()], ["Москва"], {"東京", "Москва"}),
        ([b"x" * 64], ["x" * 70], {"x" * 70}),
        ([b"Flower,Garden"], ["Flower", "Garden"], {"Flower", "Garden"}),
        ([b"Paris, France; Caf\xe9"], ["Café", "Paris, France"], {"Café", "Paris, France"}),
        ([b"sea, " + b"x" * 59], ["sea", "x" * 70], {"sea", "x" * 70}),
        ([b"Paris, Texas"], ["Paris"], {"Paris", "Paris, Texas"}),
    ],
)
def test_xmp_is_the_better_copy_of_iptc(tmp_path, iptc, subject, expected):
    (tmp_path / "a.jpg").write_bytes(add_iptc(save_to_bytes(PICTURE, "JPEG", xmp=make_xmp(dc_subject=subject)), *iptc))
    assert read_tags(tmp_path) == expected


@pytest.mark.parametrize(("subject", "expected"), [([], {"sø", "a, b"}), (["sea"], {"sea"})])
def test_windows_keywords_count_only_when_there_is_nothing_else(tmp_path, subject, expected):
    exif = Image.Exif()
    exif[ExifTags.Base.XPKeywords] = "sø;a, b\0".encode("utf-16-le")
    PICTURE.save(tmp_path / "a.jpg", exif=exif, xmp=make_xmp(dc_subject=subject))
    assert read_tags(tmp_path) == expected


@pytest.mark.parametrize("name", ["a.jpg.xmp", "a.xmp", "a.XMP", "a.cr2.xmp"])
@pytest.mark.parametrize(
    ("sidecar", "expected"),
    [
        (make_xmp(dc_subject=["new"]), "new"),
        (make_xmp(lr_hierarchicalSubject=["darktable|changed"]), "old"),
        (b"", "old"),
    ],
    ids=["keywords", "darktable tags", "empty"],
)
def test_a_sidecar_wins_if_the_user_put_keywords_in_it(tmp_path, name, sidecar, expected):
    PICTURE.save(tmp_path / "a.jpg", xmp=make_xmp(dc_subject=["old"]))
    (tmp_path / "a.cr2").write_bytes(make_dng(PICTURE, None))
    (tmp_path / name).write_bytes(sidecar)
    assert read_tags(tmp_path) == {expected}


def test_damaged_embedded_xmp_matters_only_while_no_sidecar_wins(tmp_path):
    PICTURE.save(tmp_path / "a.jpg", xmp=make_xmp(dc_subject=["sea"]) + b"\0tail</rdf:li>")
    assert (read_tags(tmp_path), read_keywords(tmp_path).problems) == ({"sea"}, ())
    (tmp_path / "a.jpg").write_bytes(add_iptc(save_to_bytes(PICTURE, "JPEG", xmp=b"<cut"), b"sky"))
    assert (read_tags(tmp_path), len(read_keywords(tmp_path).problems)) == ({"sky"}, 1)
    (tmp_path / "a.xmp").write_bytes(make_xmp(dc_subject=["sun"]))
    assert (read_tags(tmp_path), read_keywords(tmp_path).problems) == ({"sun"}, ())


def test_no_entity_is_expanded_and_no_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")  # Opening it would block.
    laughs = "".join(f'<!ENTITY e{level} "{f"&e{level - 1};" * 10}">' for level in range(1, 12))
    for entities in (f'<!ENTITY e11 SYSTEM "{tmp_path}/pipe">', f'<!ENTITY e0 "ha">{laughs}'):
        with pytest.raises(MetadataError):
            XmpDocument(f"<!DOCTYPE x [{entities}]>".encode() + make_xmp(dc_subject=["&e11;"]))


def test_an_oversized_sidecar_is_reported(tmp_path):
    PICTURE.save(tmp_path / "a.jpg")
    with (tmp_path / "a.xmp").open("wb") as file:
        file.truncate(MAX_XML_BYTES + 1)
    assert "a.xmp: the XMP is larger than the limit" in read_keywords(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["people"], [], {"Ann", "Bob", "Family"}),
        ([], ["People|Family"], {"Bob", "2006", "[draft]"}),
        (["People", "20??"], ["bob"], {"Ann", "Family", "2006"}),
        (["[draft]"], [], {"[draft]"}),
    ],
)
def test_labels_are_chosen_by_name_branch_or_wildcard(include, exclude, expected):
    paths = ["People|Family|Ann", "People|Bob", "Family", "2006", "[draft]"]
    labels = [Label.from_levels("tag", path.split("|")) for path in paths]
    assert {label.name for label in select_labels(labels, include, exclude)} == expected


def test_the_public_samples_give_what_exiftool_reads(shared_data, tmp_path):
    directory = shared_data / "formats/keywords"
    rows = [line.split("\t") for line in (directory / "expected.tsv").read_text(encoding="utf-8").splitlines()]
    assert len(rows) > 20
    for name, _, flat, _ in rows:
        shutil.copy(directory / name, tmp_path)
        path = tmp_path / name
        keywords = (
            XmpDocument(path.read_bytes()).get_keywords() if path.suffix == ".xmp" else read_keywords(path).embedded
        )
        darktable_tags = (
            {"darktable", "changed", "exported", "format", "cr2"} if name.startswith("darktable") else set()
        )
        assert {keyword[-1] for keyword in keywords} == set(flat.split("|")) - darktable_tags, name


ACDSEE = 'xmlns:acdsee="http://ns.acdsee.com/iptc/1.0/"'
CATEGORIES = (
    f'<acdsee:categories {ACDSEE}><![CDATA[<Categories><Category Assigned="0">Plants<Category Assigned="1">Flower'
    '</Category></Category><Category Assigned="1">Black &amp; white</Category></Categories>]]></acdsee:categories>'
)


def make_windows_field(*paths):
    items = "".join(f"<rdf:li>{path}</rdf:li>" for path in paths)
    namespace = 'xmlns:m="http://ns.microsoft.com/photo/1.0/"'
    return f"<m:LastKeywordXMP {namespace}><rdf:Bag>{items}</rdf:Bag></m:LastKeywordXMP>"


@pytest.mark.parametrize(
    ("packet", "expected"),
    [
        (make_xmp(CATEGORIES, dc_subject=["sea"]), {"Plants|Flower", "Black & white", "sea"}),
        (
            make_xmp(f"<acdsee:keywords {ACDSEE}>Plants|Flower</acdsee:keywords>", dc_subject=["Flower"]),
            {"Plants|Flower"},
        ),
        (make_xmp(CATEGORIES, digiKam_TagsList=["sea"]), {"sea"}),
        (make_xmp(make_windows_field("A/B/C"), dc_subject=["A/B/C", "AC/DC"]), {"A|B|C", "AC/DC"}),
        (make_xmp(make_windows_field("A/B", "removed"), dc_subject=["B"]), {"A|B"}),
        (make_xmp(make_windows_field("AC/DC"), dc_subject=["AC/DC"], lr_hierarchicalSubject=["AC/DC"]), {"AC/DC"}),
    ],
    ids=["categories", "keywords", "stale copy by digiKam", "Windows", "stale copy by Windows", "slash in a name"],
)
def test_the_hierarchies_of_acdsee_and_windows(packet, expected):
    assert {"|".join(keyword) for keyword in XmpDocument(packet).get_keywords()} == expected


SEA = make_xmp(dc_subject=["sea"])


@pytest.mark.parametrize(
    "packet",
    [
        make_xmp() + SEA,
        SEA + make_xmp(),
        SEA + b"\n\0",
        SEA.replace(b"sea", b"sea\0"),
        SEA.replace(b'rdf:about=""', b'photoshop:Credit="x" new:Field="y"'),
        SEA.replace(b'xmlns:dc="http://purl.org/dc/elements/1.1/"', b""),
    ],
    ids=["second packet", "first packet", "NUL after", "NUL inside", "other prefixes", "undeclared dc"],
)
def test_malformed_xmp_is_read_in_an_image_and_in_a_sidecar(tmp_path, packet):
    PICTURE.save(tmp_path / "a.jpg", xmp=packet)
    PICTURE.save(tmp_path / "b.jpg")
    (tmp_path / "b.jpg.xmp").write_bytes(packet)
    for path in (tmp_path / "a.jpg", tmp_path / "b.jpg"):
        assert (read_tags(path), read_keywords(path).problems) == ({"sea"}, ())
    assert XmpDocument(packet, repair=True).repaired


def test_a_truncated_packet_is_an_error_and_not_a_shorter_list():
    packet = make_xmp(dc_subject=["sea", "skyline"])
    with pytest.raises(MetadataError, match="not well-formed"):
        XmpDocument(packet[: packet.index(b"line")], repair=True)


def test_the_packets_of_several_jpeg_segments_are_merged(tmp_path):
    data = save_to_bytes(PICTURE, "JPEG", xmp=SEA)
    payload = b"http://ns.adobe.com/xap/1.0/\0" + make_xmp(dc_subject=["sky"])
    (tmp_path / "a.jpg").write_bytes(data[:2] + b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload + data[2:])
    assert read_tags(tmp_path) == {"sea", "sky"}


@pytest.mark.parametrize(
    "data",
    [
        *(make_raw(name, PICTURE, SEA) for name in ("CR3", "RAF", "ORF", "RW2")),
        make_jpeg_xl(PICTURE, make_box(b"xml ", SEA)),
        make_jpeg_xl(PICTURE, make_box(b"brob", b"xml ", bytes(imagecodecs.brotli_encode(SEA)))),
        make_psd(np.zeros((3, 2, 2), np.uint16), version=2, resources={1060: SEA}),
    ],
    ids=["CR3", "RAF", "ORF", "RW2", "JPEG XL", "compressed JPEG XL", "PSB"],
)
def test_keywords_inside_raw_and_newer_formats(data):
    assert list(read_embedded_metadata(data).keywords) == [("sea",)]


def test_what_exiftool_writes_is_read_in_every_container(tmp_path, require):
    require(shutil.which("exiftool"), "ExifTool is not installed")
    image = make_image(96, 64)
    names = {"a.jpg": "JPEG", "a.png": "PNG", "a.gif": "GIF", "a.jp2": "JPEG2000", "a.webp": "WEBP", "a.tif": "TIFF"}
    files = {name: save_to_bytes(image, kind) for name, kind in (names | {"a.avif": "AVIF", "a.heic": "HEIF"}).items()}
    files |= {"a.jxl": make_jpeg_xl(image), "a.dng": make_dng(image, PICTURE, jpeg_xl=True)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    tags = ["-XMP:Subject=sea", "-DateTimeOriginal=1970:01:02 00:00:01", "-GPSLatitude*=-33.5", "-GPSLongitude*=-70.25"]
    subprocess.run(["exiftool", "-q", "-m", *tags, *(tmp_path / name for name in files)], check=True)
    for name in files:
        metadata = read_embedded_metadata((tmp_path / name).read_bytes())
        assert (list(metadata.keywords), metadata.size) == ([("sea",)], (96, 64)), name
        assert metadata.capture == CaptureMetadata(86_401, -33.5, -70.25), name


def test_20_000_keywords_are_read_from_extended_xmp_beside_their_iptc_copies(tmp_path):
    names = [f"{'long ' * 13}keyword {index}" for index in range(20_000)]
    packet, digest = make_xmp(dc_subject=names), b"0" * 32
    data = save_to_bytes(PICTURE, "JPEG", xmp=make_xmp(f"<xmp:HasExtendedXMP>{digest.decode()}</xmp:HasExtendedXMP>"))
    for offset in range(0, len(packet), 60_000):
        payload = b"http://ns.adobe.com/xmp/extension/\0" + digest + struct.pack(">II", len(packet), offset)
        payload += packet[offset : offset + 60_000]
        data = data[:2] + b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload + data[2:]
    keywords = read_embedded_metadata(add_iptc(data, *(name.encode()[:64] for name in names[:500]))).keywords
    assert [name for (name,) in keywords] == names


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Москва", "cp1251"), ("東京", "shift_jis"), ("北京", "gbk"), ("Αθήνα", "cp1253"), ("Łódź", "cp1250")],
)
def test_iptc_in_a_legacy_code_page_is_never_learned_as_latin_1(text, encoding):
    data = add_iptc(save_to_bytes(PICTURE, "JPEG"), text.encode(encoding), "été".encode())
    metadata = read_embedded_metadata(data)
    assert list(metadata.keywords) == [("été",)]
    assert "--encoding" in metadata.xmp_error
    assert list(read_embedded_metadata(data, encoding=encoding).keywords) == [(text,), ("été",)]


@pytest.mark.parametrize(
    ("date", "position", "expected"),
    [
        ("0000:00:00 00:00:00", {2: (0, 0, 0), 4: (0, 0, 0)}, CaptureMetadata()),
        ("    :  :     :  :  ", {2: (95, 0, 0), 4: (1, 0, 0)}, CaptureMetadata()),
        ("1970:01:01 00:00:00", {2: (1, 30, 0)}, CaptureMetadata(0)),
    ],
    ids=["unset", "invalid", "incomplete"],
)
def test_an_unset_or_invalid_date_or_position_is_unknown(date, position, expected):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif], exif[ExifTags.IFD.GPSInfo] = {ExifTags.Base.DateTimeOriginal: date}, position
    exif[ExifTags.Base.Orientation] = 6
    data = save_to_bytes(make_image(8, 6), "JPEG", exif=exif)
    assert read_capture_metadata(data) == read_capture_metadata(Image.open(io.BytesIO(data))) == expected
    assert read_embedded_metadata(io.BytesIO(data)).size == (6, 8)
