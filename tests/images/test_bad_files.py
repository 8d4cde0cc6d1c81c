"""A bad file gets an error that names the cause, and a huge one stays within the memory limit."""

import io
import os
import struct
import subprocess
import sys
import tempfile
import threading
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tagloom.errors import ImageError, NotAnImageError, TooLargeError
from tagloom.images import compute_content_hash, decode_image, read_image_bytes
from tagloom.images.memory import DECODING_BYTES, reserve_memory
from tagloom.limits import MAX_IMAGE_BYTES
from tests.support.mutations import make_original_files, run_mutations
from tests.support.sample_files import make_image, make_jpeg_xl, make_psd, make_tiff, save_to_bytes

PHOTO = make_image(480, 480, grain=20)
JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


def make_png_header(width, height):
    data = save_to_bytes(make_image(4, 4), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "error_type", "cause"),
    [
        (b"", ImageError, "empty"),
        (b"BMW service notes\n", NotAnImageError, "is text"),
        (b"\0\0\0\x18ftypmp42" + bytes(100), NotAnImageError, "is a video"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", NotAnImageError, "unsupported: EPS"),
        (bytes(100), NotAnImageError, "not an image"),
        (make_png_header(20_000, 20_000), TooLargeError, "20,000 x 20,000 pixels"),
        (make_png_header(90_000, 90_000), TooLargeError, "90,000 x 90,000 pixels"),
        (make_png_header(1, 250_000_000), TooLargeError, "would take"),
    ],
)
def test_the_error_names_the_cause(data, error_type, cause):
    with pytest.raises(error_type, match=cause):
        decode_image(data)


@pytest.mark.parametrize("fraction", [0.3, 0.9])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("PNG", "TIFF", "GIF", "BMP", "WEBP")]
    + [("AVIF", {"speed": 10}), ("HEIF", {"thumbnails": [240]})],
)
def test_a_file_that_is_cut_short_is_refused(name, options, fraction):
    data = save_to_bytes(PHOTO.resize((300, 300)), name, **options)
    with pytest.raises(ImageError, match="cut short"):
        decode_image(data[: int(len(data) * fraction)])


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_that_is_cut_anywhere_is_refused(options):
    data = save_to_bytes(PHOTO, "JPEG", quality=90, **options)
    for end in [*range(100, len(data) - 50, 1999), len(data) - 50, data.rfind(b"\xff\xda"), data.rfind(b"\xff\xd3")]:
        if end > 0:
            with pytest.raises(ImageError, match="cut short"):
                decode_image(data[:end])


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize("ending", [b"", b"\xff", b"\xff\xd9\0\0\0\x18ftypmp42\xff\xda" + bytes(99)])
def test_a_jpeg_opens_without_its_end_marker_or_with_a_video_after_it(options, ending):
    data = save_to_bytes(PHOTO, "JPEG", **options)
    assert decode_image(data[:-2] + ending).tobytes() == decode_image(data).tobytes()


def test_a_path_that_is_no_readable_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    for read in decode_image, read_image_bytes:
        with pytest.raises(ImageError, match="not a regular file"):
            read(tmp_path / "pipe.jpg")
        with pytest.raises(ImageError, match="No such file"):
            read(tmp_path / "missing.jpg")
        with pytest.raises(TooLargeError, match="bytes"):
            read(tmp_path / "huge.jpg")


def test_one_stream_can_be_decoded_and_then_hashed():
    data = save_to_bytes(PHOTO, "PNG")
    stream = io.BytesIO(data)
    decode_image(stream)
    assert compute_content_hash(stream) == compute_content_hash(data)


def test_small_images_pass_while_large_ones_wait():
    entered = threading.Event()

    def reserve_second():
        with reserve_memory(DECODING_BYTES * 0.6):
            entered.set()

    with reserve_memory(DECODING_BYTES * 0.6):
        threading.Thread(target=reserve_second).start()
        assert not entered.wait(0.1)
        assert decode_image(save_to_bytes(PHOTO, "JPEG")).size == (240, 240)
    assert entered.wait(10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_200_megapixel_photos_in_several_threads_stay_within_the_budget(tmp_path):
    image = Image.new("RGB", (16_320, 12_240), "teal")
    image.save(tmp_path / "a.jpg")
    image.save(tmp_path / "b.png", compress_level=1)
    del image
    code = """if True:
        import concurrent.futures, pathlib, sys
        from tagloom.images import decode_image
        for image in concurrent.futures.ThreadPoolExecutor(3).map(decode_image, map(pathlib.Path, sys.argv[1:])):
            assert image.size == (510, 383)
        print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    """
    paths = [tmp_path / name for name in ("a.jpg", "b.png", "b.png")]
    peak_kib = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, check=True).stdout
    assert int(peak_kib) * 1024 < DECODING_BYTES


@pytest.mark.parametrize(
    ("data", "name"),
    [
        *((save_to_bytes(make_image(16, 16), name), name) for name in ("TGA", "PCX", "QOI", "ICO", "SGI", "DDS")),
        (b"v/1\x01" + bytes(99), "OpenEXR"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (bytes(imagecodecs.jpeg8_encode(np.zeros((8, 8), np.uint16), bitspersample=12)), "12 bits"),
        (bytes(imagecodecs.jpegls_encode(np.zeros((8, 8), np.uint8))), "JPEG-LS"),
        (make_tiff(np.zeros((8, 8), np.uint8), compression="png"), "TIFF with compression 34933"),
        (make_tiff(np.zeros((8, 8), np.complex64)), "TIFF with 64-bit samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_format_is_named_and_not_called_damaged(data, name):
    with pytest.raises(NotAnImageError, match=f"unsupported: .*{name}") as caught:
        decode_image(data)
    assert "damaged" not in str(caught.value)


SAMPLES = np.asarray(make_image(64, 64, grain=20))
LIBRARY_FORMATS = {
    "JPEG XL": make_jpeg_xl(SAMPLES),
    "PSD": make_psd(SAMPLES.transpose(2, 0, 1)),
    "RLE PSB": make_psd(SAMPLES.transpose(2, 0, 1), version=2, compression=1),
    "ZIP PSD": make_psd(SAMPLES.transpose(2, 0, 1), compression=2),
    "float TIFF": make_tiff(SAMPLES.astype(np.float32), photometric="rgb", compression="zlib", rowsperstrip=8),
}


@pytest.mark.parametrize("name", LIBRARY_FORMATS)
def test_psd_jpeg_xl_and_deep_tiff_are_refused_when_truncated_or_past_a_limit(monkeypatch, name):
    data = LIBRARY_FORMATS[name]
    with pytest.raises(ImageError, match="cut short"):
        decode_image(data[: len(data) * 9 // 10])
    monkeypatch.setattr("tagloom.images.memory.DECODING_BYTES", 10_000)
    with pytest.raises(TooLargeError, match="would take"):
        decode_image(data)
    monkeypatch.setattr("tagloom.images.readers.MAX_PIXELS", 1000)
    with pytest.raises(TooLargeError, match="64 x 64 pixels"):
        decode_image(data)


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_give_an_answer_or_a_clear_error(tmp_path):
    report = run_mutations(2500, 0, tmp_path)
    assert report.failures == []
    assert all(counts["answered"] + counts["refused"] > 50 for counts in report.outcomes.values())
    assert all(sum(counts[outcome] for counts in report.outcomes.values()) > 500 for outcome in ("answered", "refused"))


@pytest.mark.parametrize("max_size", [1, 2**20], ids=["on disk", "in memory"])
def test_every_format_decodes_from_a_temporary_file_as_from_bytes(max_size):
    for name, data in make_original_files().items():
        if not name.endswith(".xmp") and not name.startswith("container"):
            with tempfile.SpooledTemporaryFile(max_size) as stream:
                stream.write(data)
                assert decode_image(stream).tobytes() == decode_image(data).tobytes(), name
