"""However a photo is saved, its nearest neighbour is the original, even among other shots of the same subject."""

import numpy as np
from PIL import ExifTags, Image

from tagloom.arrays import normalize_rows
from tagloom.encoders import DEFAULT_ENCODER
from tagloom.features import FeatureExtractor
from tagloom.images import decode_image
from tests.support.sample_files import save_to_bytes, to_adobe_rgb


def make_copies(photo):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    wide, profile = to_adobe_rgb(photo)
    masked = photo.convert("RGBA")
    masked.paste((255, 0, 255, 0), (0, 0, photo.width // 12, photo.height))
    return {
        "rotated": save_to_bytes(photo.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=92),
        "CMYK": save_to_bytes(photo.convert("CMYK"), "JPEG", quality=92),
        "16-bit": save_to_bytes(Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257), "PNG"),
        "transparent": save_to_bytes(masked, "PNG"),
        "wide gamut": save_to_bytes(wide, "JPEG", icc_profile=profile, quality=92),
    }


def test_each_copy_finds_its_original(shared_data):
    extractor = FeatureExtractor([DEFAULT_ENCODER.name])
    photos = [decode_image(path) for path in sorted((shared_data / "corel5k/images").glob("10[01]?.jpg"))[:12]]
    library = normalize_rows(np.concatenate([extractor.extract(photo)[DEFAULT_ENCODER.name] for photo in photos]))
    for index in range(3):
        for name, data in make_copies(photos[index]).items():
            assert np.argmax(library @ extractor.extract(decode_image(data))[DEFAULT_ENCODER.name][0]) == index, name
