"""Each kind of file gives what the same picture gives as a plain upright sRGB JPEG."""

import io
import itertools
import subprocess
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from tagloom.errors import NotAnImageError
from tagloom.images import decode_image, find_images, make_thumbnail
from tests.support.sample_files import (
    make_dng,
    make_image,
    make_jpeg_xl,
    make_psd,
    make_tiff,
    save_to_bytes,
    to_adobe_rgb,
    to_linear_light,
)

PICTURE = make_image(96, 64)
SAMPLES = np.asarray(PICTURE)
PLANES = SAMPLES.transpose(2, 0, 1)
SAMPLE_SCALES = {"uint8": 1, "uint16": 257, "float32": 1 / 255}
FROM_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
FROM_UPRIGHT |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def compute_difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first.convert("RGB"), dtype=int) - np.asarray(second.convert("RGB"))).mean()


def save_rotated(image, orientation, name, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return save_to_bytes(
        image.transpose(Image.Transpose[FROM_UPRIGHT[orientation]]), name, exif=exif.tobytes(), **options
    )


@pytest.mark.parametrize("orientation", FROM_UPRIGHT)
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("JPEG", "WEBP", "TIFF", "PNG", "AVIF", "HEIF")] + [("TIFF", {"compression": "tiff_lzw"})],
)
def test_orientation_is_applied_exactly_once(name, options, orientation):
    assert compute_difference(decode_image(save_rotated(PICTURE, orientation, name, **options)), PICTURE) < 4


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000"])
def test_every_format_is_reduced_alike(name):
    large = make_image(912, 456)
    assert compute_difference(decode_image(save_to_bytes(large, name)), large.reduce(2)) < 3


@pytest.mark.parametrize("name", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_not_clipped(name):
    grey = PICTURE.convert("L")
    assert (
        compute_difference(
            decode_image(save_to_bytes(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), name)), grey
        )
        == 0
    )


def test_floating_point_grey_is_scaled():
    grey = PICTURE.convert("L")
    assert (
        compute_difference(
            decode_image(save_to_bytes(Image.fromarray(np.asarray(grey, dtype=np.float32) / 255), "TIFF")), grey
        )
        == 0
    )


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGBA", name) for name in ("PNG", "TIFF", "WEBP", "AVIF", "HEIF", "GIF")] + [("LA", "PNG"), ("P", "PNG")],
)
def test_hidden_pixels_become_white(mode, name):
    image = PICTURE.convert("RGBA")
    image.paste((200, 0, 0, 0), (0, 0, 48, 64))
    pixels = np.asarray(decode_image(save_to_bytes(image.convert(mode), name)))
    assert pixels[:, :40].min() > 250
    assert pixels[:, 56:].mean() < 200


@pytest.mark.parametrize(("mode", "key"), [("RGB", (9, 9, 9)), ("L", 9), ("I;16", 9)])
def test_a_colour_key_becomes_white(mode, key):
    assert decode_image(save_to_bytes(Image.new(mode, (4, 4), key), "PNG", transparency=key)).getpixel((0, 0)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_wide_gamut_profile_is_converted(name):
    wide, profile = to_adobe_rgb(PICTURE)
    assert compute_difference(wide, PICTURE) > 5
    assert compute_difference(decode_image(save_to_bytes(wide, name, icc_profile=profile, quality=100)), PICTURE) < 2.5


def test_a_camera_set_to_adobe_rgb_says_so_only_in_exif():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    assert (
        compute_difference(
            decode_image(save_to_bytes(to_adobe_rgb(PICTURE)[0], "JPEG", exif=exif, quality=100)), PICTURE
        )
        < 2.5
    )


def test_a_long_editing_history_does_not_refuse_a_png():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    assert compute_difference(decode_image(save_to_bytes(PICTURE, "PNG", pnginfo=chunks)), PICTURE) == 0


@pytest.mark.parametrize("profile", [b"damaged", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()])
def test_a_useless_profile_changes_nothing(profile):
    assert compute_difference(decode_image(save_to_bytes(PICTURE, "PNG", icc_profile=profile)), PICTURE) == 0


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("P", "PNG")])
def test_other_colour_modes_keep_their_colours(mode, name):
    assert (
        compute_difference(
            decode_image(save_to_bytes(PICTURE.convert(mode, palette=Image.Palette.ADAPTIVE), name)), PICTURE
        )
        < 5
    )


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_looks_like_the_same_scene_in_sdr(transfer):
    nits = 203 * to_linear_light(PICTURE)
    power, scene = (nits / 10_000) ** 0.15930176, (nits / 1000) ** (1 / 1.2)
    pq = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    hlg = np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log(np.abs(12 * scene - 0.28467)) + 0.55991)
    signal = ((pq if transfer == 16 else hlg) * 65535).astype(np.uint16)
    output = io.BytesIO()
    colour = {"color_primaries": 1, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    pillow_heif.encode("RGB;16", PICTURE.size, signal.tobytes(), output, quality=95, full_range_flag=1, **colour)
    assert compute_difference(decode_image(output.getvalue()), PICTURE) < 4


@pytest.mark.parametrize("name", ["GIF", "WEBP", "TIFF", "MPO", "PNG"])
def test_only_the_first_frame_counts(name):
    data = save_to_bytes(PICTURE, name, save_all=True, append_images=[ImageOps.invert(PICTURE)])
    assert compute_difference(decode_image(data), PICTURE) < 6


@pytest.mark.parametrize(("size", "expected"), [((1, 1), (1, 1)), ((22, 3), (22, 3)), ((40, 36_861), (40, 4096))])
def test_extreme_shapes_get_an_answer_and_a_thumbnail(size, expected):
    image = decode_image(save_to_bytes(make_image(*size), "PNG"))
    assert image.size == expected
    assert decode_image(make_thumbnail(image)).width == size[0]


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:4:4"])
def test_skipping_the_detail_scans_of_a_progressive_jpeg_changes_no_pixel(subsampling):
    data = save_to_bytes(make_image(1800, 1800, grain=20), "JPEG", progressive=True, subsampling=subsampling)
    whole = Image.open(io.BytesIO(data))
    whole.draft(None, (224, 224))
    assert compute_difference(decode_image(data), whole) == 0


@pytest.mark.parametrize(("side", "expected"), [(360, (360, 240)), (120, (450, 300))])
def test_a_heic_thumbnail_stands_in_only_if_it_is_large_enough(side, expected):
    image = make_image(900, 600)
    decoded = decode_image(save_to_bytes(image, "HEIF", thumbnails=[side], enc_params={"preset": "ultrafast"}))
    assert compute_difference(decoded, image.resize(expected)) < 4


@pytest.mark.parametrize("jpeg_xl", [False, True])
def test_a_raw_file_gives_its_preview_upright(jpeg_xl):
    preview = make_image(360, 240, seed=1)
    assert (
        compute_difference(
            decode_image(make_dng(PICTURE, preview, 6, jpeg_xl=jpeg_xl)), preview.transpose(Image.Transpose.ROTATE_270)
        )
        < 2
    )


@pytest.mark.parametrize("preview", [None, make_image(30, 20, seed=1)], ids=["none", "tiny"])
def test_a_raw_file_with_no_useful_preview_is_developed(preview):
    developed, scene = np.asarray(decode_image(make_dng(PICTURE, preview))), np.asarray(PICTURE.reduce(2))
    assert np.corrcoef(developed.ravel(), scene.ravel())[0, 1] > 0.95


def test_a_pillow_image_takes_the_same_path_and_is_left_as_it_was():
    data = save_rotated(make_image(912, 456).convert("RGBA"), 6, "PNG")
    image = Image.open(io.BytesIO(data))
    assert compute_difference(decode_image(image), decode_image(data)) == 0
    assert (image.size, image.mode, image.getexif()[ExifTags.Base.Orientation]) == ((456, 912), "RGBA", 6)
    assert compute_difference(decode_image(decode_image(data)), decode_image(data)) == 0


def test_a_thumbnail_carries_no_metadata():
    data = save_rotated(
        make_image(600, 400), 6, "JPEG", comment="secret", xmp=b"secret", icc_profile=to_adobe_rgb(PICTURE)[1]
    )
    small = Image.open(io.BytesIO(make_thumbnail(decode_image(data))))
    assert small.size == (384, 256)
    assert [name for name, _ in small.applist] == ["APP0"]


def test_decoding_a_jpeg_loads_no_other_codec():
    code = "import sys, tagloom.images as i; i.decode_image(sys.stdin.buffer.read()); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], input=save_to_bytes(PICTURE, "JPEG"), capture_output=True, check=True
    )
    assert not {"rawpy", "pillow_heif", "lxml", "PIL.AvifImagePlugin", "imagecodecs", "tifffile", "psd_tools"} & set(
        run.stdout.decode().split()
    )


def test_every_public_sample_decodes(shared_data):
    directory = shared_data / "formats/pixels"
    images = {path.name: decode_image(path) for path in find_images(directory)}
    assert len(images) == sum(path.is_file() for path in directory.rglob("*")) - 1
    for name in [f"orientation_{number}.jpg" for number in range(2, 9)] + ["made_cmyk.jpg"]:
        assert compute_difference(images[name].resize((60, 40)), images["orientation_1.jpg"].resize((60, 40))) < 3
    assert compute_difference(images["ycck_no_icc.jpg"], images["ycck_no_icc_rgb_reference.jpg"]) < 10
    assert images["heic_arrow.heic"].size == (240, 320)
    # Read as sRGB, this HDR photo's sky is a dull grey.
    assert np.asarray(images["avif_photo_10bit_hdr.avif"])[:100, :, 2].mean() > 190
    assert {images[name].getpixel((0, 0)) for name in images if name.startswith("tb")} == {(255, 255, 255)}


def convert_samples(samples, sample_type):
    return (samples.astype(float) * SAMPLE_SCALES[sample_type]).astype(sample_type)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "HEIF"])
@pytest.mark.parametrize(("short_side", "expected"), [(112, (228, 114)), (115, (456, 228)), (500, (912, 456))])
def test_an_image_is_reduced_to_the_requested_size(name, short_side, expected):
    data = save_to_bytes(make_image(912, 456), name, enc_params={"preset": "ultrafast"})
    assert decode_image(data, short_side=short_side).size == expected


@pytest.mark.parametrize(
    ("sample_type", "version", "compression"), list(itertools.product(SAMPLE_SCALES, (1, 2), range(4)))
)
def test_psd_and_psb_at_every_depth(sample_type, version, compression):
    data = make_psd(convert_samples(PLANES, sample_type), version=version, compression=compression)
    assert compute_difference(decode_image(data), PICTURE) == 0


@pytest.mark.parametrize(("sample_type", "version"), [("uint8", 1), ("uint8", 2), ("uint16", 1)])
@pytest.mark.parametrize("layer_count", [0, 1, -1])
def test_a_fourth_psd_channel_is_transparency_only_with_a_negative_layer_count(sample_type, version, layer_count):
    planes = convert_samples(np.concatenate([PLANES, np.zeros_like(PLANES[:2])]), sample_type)
    expected = Image.new("RGB", PICTURE.size, "white") if layer_count < 0 else PICTURE
    data = make_psd(planes, version=version, compression=1, layer_count=layer_count)
    assert compute_difference(decode_image(data), expected) == 0


def test_a_psd_in_cmyk_and_in_lab():
    cmyk = 255 - np.asarray(PICTURE.convert("CMYK")).transpose(2, 0, 1)
    lab = np.stack([np.asarray(band) for band in PICTURE.convert("LAB").split()])
    assert compute_difference(decode_image(make_psd(cmyk, color_mode=4)), PICTURE) == 0
    assert compute_difference(decode_image(make_psd(lab, color_mode=9)), PICTURE) < 2


def test_a_psd_without_a_merged_image_is_not_read_as_white():
    with pytest.raises(NotAnImageError, match="Maximize Compatibility"):
        decode_image(make_psd(np.full_like(PLANES, 255), layer_count=1, resources={1057: b"\0\0\0\1\0"}))


@pytest.mark.parametrize("sample_type", SAMPLE_SCALES)
@pytest.mark.parametrize(
    "options",
    [{}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}, {"tile": (32, 32)}, {"bigtiff": True}],
)
def test_rgb_tiff_of_every_sample_type(sample_type, options):
    samples = convert_samples(SAMPLES, sample_type)
    planar = make_tiff(samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options)
    assert compute_difference(decode_image(make_tiff(samples, photometric="rgb", **options)), PICTURE) == 0
    assert compute_difference(decode_image(planar), PICTURE) == 0


def test_a_highlight_does_not_darken_a_floating_point_tiff():
    samples = convert_samples(SAMPLES, "float32")
    samples[0, 0] = 40, np.nan, -0.5
    assert compute_difference(decode_image(make_tiff(samples, photometric="rgb")), PICTURE) < 0.1


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_16_bit_lab_tiff(compression):
    lightness, a, b = (np.asarray(band).astype(int) for band in PICTURE.convert("LAB").split())
    samples = np.stack([lightness * 257, (a - 128) * 256, (b - 128) * 256], axis=-1).astype(np.uint16)
    data = make_tiff(samples, photometric="cielab", compression=compression)
    assert compute_difference(decode_image(data), PICTURE) < 2


@pytest.mark.parametrize(("extra_sample", "expected"), [("unassalpha", 177), ("assocalpha", 227), ("unspecified", 100)])
def test_16_bit_gray_tiff_with_an_extra_sample(extra_sample, expected):
    samples = np.full((4, 4, 2), (100 * 257, 128 * 257), dtype=np.uint16)
    data = make_tiff(samples, photometric="minisblack", extrasamples=[extra_sample])
    assert decode_image(data).getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize("options", [{}, {"distance": 0.5, "effort": 3}], ids=["lossless", "lossy"])
def test_jpeg_xl_in_every_sample_type_and_colour_space(options):
    wide, profile = to_adobe_rgb(PICTURE)
    hidden = PICTURE.convert("RGBA")
    hidden.putalpha(0)
    for data, expected in [
        (make_jpeg_xl(PICTURE, **options), PICTURE),
        (make_jpeg_xl(PICTURE.convert("L"), **options), PICTURE.convert("L")),
        (make_jpeg_xl(SAMPLES.astype(np.uint16) * 4, bitspersample=10, **options), PICTURE),
        (make_jpeg_xl(to_linear_light(PICTURE).astype(np.float32), **options), PICTURE),
        (make_jpeg_xl(wide, iccprofile=profile, **options), PICTURE),
        (make_jpeg_xl(np.stack([SAMPLES, 255 - SAMPLES]), **options), PICTURE),
        (make_jpeg_xl(hidden, **options), Image.new("RGB", PICTURE.size, "white")),
    ]:
        assert compute_difference(decode_image(data), expected) < 2


def test_a_jpeg_recompressed_as_jpeg_xl_is_upright():
    data = bytes(imagecodecs.jpegxl_encode_jpeg(save_rotated(PICTURE, 6, "JPEG")))
    assert compute_difference(decode_image(data), PICTURE) < 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_faulty_exif_never_costs_the_pixels(name):
    exif = Image.Exif()
    exif[ExifTags.Base.XResolution], exif[ExifTags.Base.ResolutionUnit] = 72, 2
    data = save_to_bytes(PICTURE, name, exif=exif.tobytes())
    resolution = b"\x01\x1a\0\5\0\0\0\1"
    # A resolution as one byte, as text, and with a count past the end; and a header that is not TIFF's.
    faults = [(resolution, resolution[:2] + field) for field in (b"\0\1\0\0\0\1", b"\0\2\0\0\0\1", b"\0\5\0\7\0\0")]
    for old, new in [*faults, (b"MM\0*", b"XXXX")]:
        assert old in data
        assert compute_difference(decode_image(data.replace(old, new)), PICTURE) < 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", "AVIF", "BMP"])
def test_the_host_programs_pixel_limit_does_not_apply(monkeypatch, name):
    data = save_to_bytes(PICTURE, name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert compute_difference(decode_image(data), PICTURE) < 4


def test_importing_and_decoding_leave_pillows_settings_unchanged():
    code = """if True:
        import sys, warnings
        import numpy
        from PIL import Image, PngImagePlugin
        get_settings = lambda: (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, list(warnings.filters))
        expected = get_settings()
        from tagloom.images import decode_image
        decode_image(sys.stdin.buffer.read())
        assert get_settings() == expected
    """
    subprocess.run([sys.executable, "-c", code], input=save_to_bytes(PICTURE, "PNG"), check=True)


def test_a_dng_in_jpeg_xl_throughout_gives_its_tiled_preview():
    preview, output = make_image(600, 460), io.BytesIO()
    options = {"compression": "jpegxl_dng", "compressionargs": {"effort": 1}, "metadata": None}
    with tifffile.TiffWriter(output) as writer:
        version = (ExifTags.Base.DNGVersion, 1, 4, b"\1\7\0\0", True)
        writer.write(np.asarray(preview), subfiletype=1, subifds=1, tile=(256, 256), extratags=[version], **options)
        writer.write(np.zeros((64, 64), np.uint16), photometric="cfa", **options)
    assert compute_difference(decode_image(output.getvalue()), preview.reduce(2)) < 1
    with pytest.raises(NotAnImageError, match="unsupported"):
        decode_image(make_tiff(np.zeros((64, 64), np.uint16), photometric="cfa", compression="jpegxl_dng"))
