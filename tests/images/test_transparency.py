"""The background that replaces transparency."""

import numpy as np
import pytest
from PIL import Image

from tagloom.images import decode_image
from tests.support.sample_files import make_jpeg_xl, make_psd, make_tiff, save_to_bytes

ENCODERS = {
    **{
        name: lambda samples, name=name: save_to_bytes(Image.fromarray(samples), name)
        for name in ("PNG", "WEBP", "GIF", "AVIF", "HEIF")
    },
    "gray PNG": lambda samples: save_to_bytes(Image.fromarray(samples).convert("LA"), "PNG"),
    "16-bit TIFF": lambda samples: make_tiff(samples.astype(np.uint16) * 257, photometric="rgb", extrasamples=[2]),
    "JPEG XL": make_jpeg_xl,
    "PSD": lambda samples: make_psd(samples.transpose(2, 0, 1), layer_count=-1),
}


def make_logo(value, margin=16, side=64):
    samples = np.full((side, side, 4), value, np.uint8)
    samples[..., 3] = 0
    samples[margin:-margin, margin:-margin, 3] = 255
    return samples


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("value", "background"), [(255, 80), (150, 255)])
def test_only_white_content_gets_a_dark_background(name, value, background):
    pixels = np.asarray(decode_image(ENCODERS[name](make_logo(value))), dtype=int)
    assert [*pixels[2, 2], *pixels[32, 32]] == pytest.approx([background] * 3 + [value] * 3, abs=4)


def test_the_whole_image_decides_although_it_is_read_in_bands():
    samples = make_logo(255, margin=200, side=1000)
    assert decode_image(Image.fromarray(samples)).getpixel((0, 0)) == (80, 80, 80)
    samples[400:, :, :3] = 0
    assert decode_image(Image.fromarray(samples)).getpixel((0, 0)) == (255, 255, 255)


def test_a_white_page_with_a_transparent_margin_stays_white():
    assert decode_image(Image.fromarray(make_logo(255, margin=1))).getcolors() == [(64 * 64, (255, 255, 255))]
