"""CPU time to decode one large photo in each format, against a full Pillow decode, and to compute its identity.

python -m benchmarks.decoding [--megapixels 12] [--repeats 5]
"""

import argparse
import io
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, UnidentifiedImageError

from tagloom.images import compute_fingerprint, decode_image
from tests.support.sample_files import make_image, make_jpeg_xl, make_psd, make_tiff, save_to_bytes, to_adobe_rgb

_ENCODER_SIZE = (224, 224)
_QUICK_HEIC = {"quality": 50, "enc_params": {"preset": "ultrafast"}, "tile_size": 512}


def iter_files(image: Image.Image) -> Iterator[tuple[str, bytes]]:
    yield "JPEG", save_to_bytes(image, "JPEG", quality=90)
    yield "JPEG, Adobe RGB", save_to_bytes(image, "JPEG", quality=90, icc_profile=to_adobe_rgb(make_image(1, 1))[1])
    yield "JPEG, progressive", save_to_bytes(image, "JPEG", quality=90, progressive=True)
    yield "HEIC with a thumbnail, as phones save it", save_to_bytes(image, "HEIF", thumbnails=[320], **_QUICK_HEIC)
    yield "HEIC without one", save_to_bytes(image, "HEIF", **_QUICK_HEIC)
    yield "PNG", save_to_bytes(image, "PNG", compress_level=1)
    yield "PNG with alpha", save_to_bytes(image.convert("RGBA"), "PNG", compress_level=1)
    yield "TIFF", save_to_bytes(image, "TIFF")
    yield "TIFF, LZW", save_to_bytes(image, "TIFF", compression="tiff_lzw", tiffinfo={317: 2})
    yield "TIFF, Deflate", save_to_bytes(image, "TIFF", compression="tiff_adobe_deflate", tiffinfo={317: 2})
    yield "WebP", save_to_bytes(image, "WEBP", method=0)
    yield "AVIF", save_to_bytes(image, "AVIF", speed=10)
    samples = np.asarray(image)
    yield "TIFF, floating point", make_tiff(samples / np.float32(255), photometric="rgb")
    yield "JPEG XL", make_jpeg_xl(image, distance=1, effort=3)
    yield "JPEG XL, lossless", make_jpeg_xl(image)
    yield "PSD, 8 bits, RLE", make_psd(samples.transpose(2, 0, 1), compression=1)
    yield "PSD, 16 bits", make_psd(samples.transpose(2, 0, 1).astype(np.uint16) * 257)


def decode_with_pillow(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB").resize(_ENCODER_SIZE, Image.Resampling.BICUBIC)


def decode_with_tagloom(data: bytes) -> Image.Image:
    return decode_image(data).resize(_ENCODER_SIZE, Image.Resampling.BICUBIC)


def measure_milliseconds(function: Callable[[bytes], object], data: bytes, repeat_count: int) -> float:
    """Return the median CPU time of `function(data)`, over all threads."""
    seconds = []
    for _ in range(repeat_count):
        start = time.process_time()
        function(data)
        seconds.append(time.process_time() - start)
    return 1000 * statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    unit = round((options.megapixels * 1e6 / 12) ** 0.5)
    print(f"| {4 * unit} x {3 * unit} | MB | Pillow, CPU ms | tagloom, CPU ms | identity, CPU ms |")
    print("| --- | --- | --- | --- | --- |")
    for name, data in iter_files(make_image(4 * unit, 3 * unit, grain=16)):
        try:
            baseline = f"{measure_milliseconds(decode_with_pillow, data, options.repeats):.0f}"
        except UnidentifiedImageError:
            baseline = "cannot open"
        decoding, identity = (
            measure_milliseconds(function, data, options.repeats)
            for function in (decode_with_tagloom, compute_fingerprint)
        )
        print(f"| {name} | {len(data) / 1e6:.1f} | {baseline} | {decoding:.0f} | {identity:.1f} |", flush=True)


if __name__ == "__main__":
    main()
