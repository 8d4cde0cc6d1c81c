"""Photo identity survives every metadata edit, and tells any two pictures apart."""

import io
import shutil
import struct
import subprocess
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tagloom.errors import ImageError
from tagloom.images import compute_content_hash, compute_fingerprint, compute_photo_identity
from tests.support.sample_files import (
    make_dng,
    make_image,
    make_jpeg_xl,
    make_psd,
    make_raw,
    make_tiff,
    make_xmp,
    save_to_bytes,
    to_adobe_rgb,
)

PICTURE = make_image(96, 64, grain=10)
RETOUCHED = PICTURE.copy()
RETOUCHED.paste("red", (88, 56, 96, 64))


def save_frames(image, name):
    """`image` is the second frame, so that the first frames of two files are equal."""
    return save_to_bytes(make_image(96, 64, seed=1), name, save_all=True, append_images=[image], speed=10)


WRITERS = {
    "baseline.jpg": lambda image: save_to_bytes(image, "JPEG"),
    "progressive.jpg": lambda image: save_to_bytes(image.convert("CMYK"), "JPEG", progressive=True),
    "motion.jpg": lambda image: save_to_bytes(image, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(99),
    "stereo.mpo": lambda image: save_frames(image, "MPO"),
    "plain.png": lambda image: save_to_bytes(image, "PNG"),
    "animated.png": lambda image: save_frames(image, "PNG"),
    "lossy.webp": lambda image: save_to_bytes(image, "WEBP"),
    "lossless.webp": lambda image: save_to_bytes(image, "WEBP", lossless=True),
    "animated.webp": lambda image: save_frames(image, "WEBP"),
    "plain.gif": lambda image: save_to_bytes(image, "GIF"),
    "animated.gif": lambda image: save_frames(image, "GIF"),
    "pages.tif": lambda image: save_frames(image, "TIFF"),
    "jpeg.tif": lambda image: save_to_bytes(image, "TIFF", compression="jpeg"),
    "tiled.tif": lambda image: make_tiff(np.asarray(image), tile=(32, 32), compression="zlib", byteorder=">"),
    "sensor.dng": lambda image: make_dng(image, PICTURE),
    "plain.heic": lambda image: save_to_bytes(image, "HEIF", enc_params={"preset": "ultrafast"}),
    "tiled.heic": lambda image: save_to_bytes(image, "HEIF", tile_size=64, enc_params={"preset": "ultrafast"}),
    "plain.avif": lambda image: save_to_bytes(image, "AVIF", speed=10),
    "animated.avif": lambda image: save_frames(image, "AVIF"),
    "plain.jp2": lambda image: save_to_bytes(image, "JPEG2000"),
    "bare.jxl": make_jpeg_xl,
    "plain.psd": lambda image: make_psd(np.asarray(image).transpose(2, 0, 1), resources={1005: bytes(16)}),
    "large.psb": lambda image: make_psd(np.asarray(image).transpose(2, 0, 1), version=2, resources={1005: bytes(16)}),
    "plain.ppm": lambda image: save_to_bytes(image, "PPM"),
    "sensor.orf": lambda image: make_raw("ORF", image, make_xmp()),
}
EDITS = [
    ["-XMP:Subject=sea", "-IPTC:Keywords=sea", "-EXIF:Artist=Ann", "-Comment=note", "-EXIF:GPSLatitude=48"],
    ["-EXIF:Orientation#=6", "-XMP:Rating=5", f"-XMP:Description={'x' * 70_000}", "-Comment=other"],
    ["-XMP:all=", "-IPTC:all=", "-Comment="],
]


def assert_identity_survives_exiftool(paths):
    expected = {path.name: compute_photo_identity(path) for path in paths}
    for edit in EDITS:
        previous_hashes = set(map(compute_content_hash, paths))
        subprocess.run(["exiftool", "-q", "-q", "-m", "-overwrite_original", *edit, *paths], check=True)
        assert [path.name for path in paths if compute_content_hash(path) in previous_hashes] == []
        assert {path.name: compute_photo_identity(path) for path in paths} == expected


def test_identity_survives_exiftool_in_every_format(tmp_path, require):
    require(shutil.which("exiftool"), "ExifTool is not installed")
    for name, write in WRITERS.items():
        (tmp_path / name).write_bytes(write(PICTURE))
    assert_identity_survives_exiftool([tmp_path / name for name in WRITERS])


def test_identity_survives_exiftool_in_the_files_of_real_cameras(tmp_path, require, shared_data):
    require(shutil.which("exiftool"), "ExifTool is not installed")
    names = ["reported/keywords/canon.cr3", "reported/keywords/fuji.raf", "pixels/heic_arrow.heic", "pixels/stereo.mpo"]
    sources = [shared_data / "formats" / name for name in names]
    assert_identity_survives_exiftool([shutil.copyfile(source, tmp_path / source.name) for source in sources])


@pytest.mark.parametrize("name", WRITERS)
def test_a_change_in_the_last_pixels_changes_the_identity(name):
    assert compute_photo_identity(WRITERS[name](PICTURE)) != compute_photo_identity(WRITERS[name](RETOUCHED))


@pytest.mark.parametrize("format_name", ["CR3", "RAF", "ORF", "RW2"])
def test_a_raw_container_is_identified_by_its_sensor_data(format_name):
    variants = [(PICTURE, make_xmp()), (PICTURE, make_xmp(dc_subject=["sea"])), (RETOUCHED, make_xmp())]
    original, edited, other = (compute_photo_identity(make_raw(format_name, *variant)) for variant in variants)
    assert original == edited != other


@pytest.mark.parametrize("name", ["PNG", "GIF", "TIFF", "BMP"])
def test_the_palette_is_picture_data(name):
    first, second = Image.new("P", (4, 4)), Image.new("P", (4, 4))
    first.putpalette([255, 0, 0])
    second.putpalette([0, 0, 255])
    assert compute_photo_identity(save_to_bytes(first, name)) != compute_photo_identity(save_to_bytes(second, name))


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "PPM"])
def test_the_dimensions_are_picture_data(name):
    wide, tall = (save_to_bytes(Image.new("L", size), name) for size in ((32, 16), (16, 32)))
    assert compute_photo_identity(wide) != compute_photo_identity(tall)


def test_a_quantization_table_is_picture_data():
    data = bytearray(original := save_to_bytes(PICTURE, "JPEG"))
    data[data.index(b"\xff\xdb") + 5] += 1
    assert compute_photo_identity(bytes(data)) != compute_photo_identity(original)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_only_the_orientation_and_the_profile_change_the_rendering(name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    variants = [{}, {"xmp": make_xmp(dc_subject=["sea"])}, {"exif": exif}, {"icc_profile": to_adobe_rgb(PICTURE)[1]}]
    plain, tagged, rotated, wide = (
        compute_fingerprint(save_to_bytes(PICTURE, name, **options)) for options in variants
    )
    assert plain == tagged
    assert plain.identity == rotated.identity
    assert len({plain.rendering, rotated.rendering, wide.rendering}) == 3


def test_a_path_bytes_and_a_stream_agree(tmp_path):
    (tmp_path / "a").write_bytes(data := save_to_bytes(PICTURE, "JPEG"))
    stream = io.BytesIO(data)
    assert (
        compute_photo_identity(tmp_path / "a") == compute_fingerprint(data).identity == compute_photo_identity(stream)
    )
    assert stream.tell() == 0
    with pytest.raises(ImageError, match="empty"):
        compute_photo_identity(b"")


def make_overlapping_strips():
    """Return a TIFF of 1 MB whose 100,000 strips each cover the whole file."""
    count = 100_000
    entries = struct.pack("<HHII", 273, 4, count, 38) + struct.pack("<HHII", 279, 4, count, 38 + 4 * count)
    return (b"II*\0\x08\0\0\0\2\0" + entries + bytes(4 + 4 * count) + struct.pack("<I", 10**6) * count).ljust(10**6)


@pytest.mark.parametrize(
    "data",
    [
        b"not an image",
        save_to_bytes(PICTURE, "PNG")[:-99],
        save_to_bytes(PICTURE, "JPEG")[:99],
        make_overlapping_strips(),
        b"\xff\xd8" + b"\xff\xfe\0\2" * 200_000,
    ],
    ids=["text", "truncated PNG", "JPEG without a scan", "overlapping strips", "endless segments"],
)
def test_a_file_that_is_not_understood_is_hashed_whole(data):
    assert compute_fingerprint(data).identity == compute_content_hash(data)


FIXED_FILES = {
    "JPEG": (Path(__file__).parents[1] / "formats/1-sidecars/photos/0000.jpg").read_bytes(),
    "PNG": b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
    ),
    "GIF": b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"),
    "WebP": b64decode("UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA=="),
    "DNG": make_dng(Image.new("RGB", (2, 2)), None),
    "CR3": make_raw("CR3", Image.new("RGB", (2, 2)), b""),
    "PSD": make_psd(np.zeros((3, 2, 2), np.uint8)),
}


def test_the_values_that_libraries_store_never_change():
    assert {name: compute_photo_identity(data)[:12] for name, data in FIXED_FILES.items()} == {
        "JPEG": "1b7f0195bab2",
        "PNG": "00ecbd626ec2",
        "GIF": "a86ecb92af09",
        "WebP": "10984818b696",
        "DNG": "8b0040760e51",
        "CR3": "b85e84599484",
        "PSD": "e588c36103da",
    }
    assert compute_fingerprint(FIXED_FILES["PNG"]).rendering == "1bef1deabb0192fb"
