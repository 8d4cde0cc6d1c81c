"""Generated image files in every format that tagloom reads, for benchmarks and tests."""

import io
import struct
from typing import Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image

from tagloom.arrays import FloatArray

_ADOBE_RGB_TO_XYZ = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
_SRGB_TO_XYZ = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
_ADOBE_GAMMA = 563 / 256


def make_image(width: int, height: int, seed: int = 0, grain: int = 0) -> Image.Image:
    """Return smooth patches of colour. With `grain`, it compresses about as badly as a photo."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(20, 236, (4, 6, 3), dtype=np.uint8))
    image = patches.resize((width, height), Image.Resampling.BILINEAR)
    if grain:
        noise = random.integers(0, grain, (height, width, 1), dtype=np.uint8)
        image = Image.fromarray(np.asarray(image) + noise)
    return image


def save_to_bytes(image: Image.Image, name: str, **options: object) -> bytes:
    """Return `image` as a file in one of Pillow's formats, or in `HEIF`."""
    pillow_heif.register_heif_opener()
    output = io.BytesIO()
    image.save(output, name, **options)
    return output.getvalue()


def to_linear_light(image: Image.Image) -> FloatArray:
    signal = np.asarray(image) / 255
    return np.asarray(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))


def to_adobe_rgb(image: Image.Image) -> tuple[Image.Image, bytes]:
    """Return `image` converted to Adobe RGB, and the ICC profile of that space."""
    light = to_linear_light(image) @ np.linalg.solve(_ADOBE_RGB_TO_XYZ, _SRGB_TO_XYZ).T
    converted = Image.fromarray((light.clip(0, 1) ** (1 / _ADOBE_GAMMA) * 255 + 0.5).astype(np.uint8))

    def pack_xyz(*values: float) -> bytes:
        return struct.pack(">3i", *(round(value * 65536) for value in values))

    white = pack_xyz(0.9642, 1, 0.8249)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white}
    for channel, column in zip((b"r", b"g", b"b"), _ADOBE_RGB_TO_XYZ.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_xyz(*column)
        tags[channel + b"TRC"] = struct.pack(">4s4xIH2x", b"curv", 1, round(_ADOBE_GAMMA * 256))
    table, content = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(content), len(data))
        content += data
    size = 128 + len(table) + len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48x", size, 0x02100000, b"mntrRGB XYZ ", b"acsp", white)
    return converted, header + table + content


def make_dng(sensor: Image.Image, preview: Image.Image | None, orientation: int = 1, *, jpeg_xl: bool = False) -> bytes:
    """Return a DNG with a JPEG or JPEG XL `preview` in IFD0, and a Bayer mosaic of `sensor` in a SubIFD."""
    light = (to_linear_light(sensor) * 65535).astype("<u2")
    mosaic = light[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = light[::2, ::2, 0], light[1::2, 1::2, 2]
    jpeg = b""
    if preview:
        jpeg = make_jpeg_xl(preview) if jpeg_xl else save_to_bytes(preview, "JPEG", quality=92)
    output = bytearray(b"II*\0\0\0\0\0" + jpeg + b"\0" * (len(jpeg) % 2))

    def write_directory(entries: dict[int, tuple[int, list[int]]]) -> int:
        packed = b""
        for tag, (kind, values) in sorted(entries.items()):
            data = struct.pack(f"<{len(values)}{ {1: 'B', 2: 'B', 3: 'H', 4: 'I', 5: 'I', 10: 'i'}[kind] }", *values)
            field = data if len(data) <= 4 else struct.pack("<I", len(output))
            output.extend(data + b"\0" * (len(data) % 2) if len(data) > 4 else b"")
            packed += struct.pack("<HHI4s", tag, kind, len(values) // (2 if kind in {5, 10} else 1), field)
        start = len(output)
        output.extend(struct.pack("<H", len(entries)) + packed + b"\0" * 4)
        return start

    def get_strip_tags(image: Image.Image, start: int, length: int) -> dict[int, tuple[int, list[int]]]:
        numbers = {256: image.width, 257: image.height, 273: start, 278: image.height, 279: length}
        return {tag: (4, [number]) for tag, number in numbers.items()}

    raw = get_strip_tags(sensor, len(output), mosaic.nbytes) | {
        254: (4, [0]),
        258: (3, [16]),
        259: (3, [1]),
        277: (3, [1]),
    }
    raw |= {262: (3, [32803]), 33421: (3, [2, 2]), 33422: (1, [0, 1, 1, 2])}
    output.extend(mosaic.tobytes())
    matrix = [32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570]
    camera = {271: (2, list(b"Maker\0")), 272: (2, list(b"Model\0")), 274: (3, [orientation]), 50706: (1, [1, 4, 0, 0])}
    camera |= {50721: (10, [part for value in matrix for part in (value, 10_000)]), 50728: (5, [1] * 6)}
    if preview:
        camera |= get_strip_tags(preview, 8, len(jpeg)) | {
            254: (4, [1]),
            258: (3, [8] * 3),
            259: (3, [7]),
            262: (3, [6]),
        }
        camera |= {259: (3, [52546]), 262: (3, [2])} if jpeg_xl else {}
        camera |= {277: (3, [3]), 330: (4, [write_directory(raw)])}
    output[4:8] = struct.pack("<I", write_directory(camera if preview else camera | raw))
    return bytes(output)


def make_xmp(properties: str = "", **lists: list[str]) -> bytes:
    """Return an XMP packet. A keyword argument such as `dc_subject` lists the items of a Bag, already escaped."""
    for name, items in lists.items():
        tag, content = name.replace("_", ":"), "".join(f"<rdf:li>{item}</rdf:li>" for item in items)
        properties += f"\n<{tag}><rdf:Bag>{content}</rdf:Bag></{tag}>"
    return f"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:lr="http://ns.adobe.com/lightroom/1.0/" xmlns:digiKam="http://www.digikam.org/ns/1.0/">{properties}
</rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>""".encode()


def add_iptc(jpeg: bytes, *keywords: bytes) -> bytes:
    block = b"".join(struct.pack(">BBBH", 0x1C, 2, 25, len(keyword)) + keyword for keyword in keywords)
    segment = b"Photoshop 3.0\0" + _make_resource(1028, block)
    return jpeg[:2] + b"\xff\xed" + struct.pack(">H", len(segment) + 2) + segment + jpeg[2:]


def make_psd(
    planes: NDArray[Any],
    *,
    color_mode: int = 3,
    version: int = 1,
    compression: int = 0,
    layer_count: int = 0,
    resources: dict[int, bytes] | None = None,
) -> bytes:
    """Return a PSD, or a PSB if `version` is 2, with the merged image `planes`, shape (channels, height, width)."""
    from psd_tools.compression import compress
    from psd_tools.constants import Compression

    channel_count, height, width = planes.shape
    depth, length_size = 8 * planes.itemsize, 4 * version
    header = struct.pack(">4sH6xHIIHH", b"8BPS", version, channel_count, height, width, depth, color_mode)
    resource_data = b"".join(_make_resource(number, content) for number, content in (resources or {}).items())
    layers = (2).to_bytes(length_size) + layer_count.to_bytes(2, signed=True) if layer_count else b""
    if layers and depth > 8:
        layers = bytes(length_size + 4) + b"8BIMLr%d" % depth + layers
    samples = planes.astype(planes.dtype.newbyteorder(">")).tobytes()
    image_data = compress(samples, Compression(compression), width, channel_count * height, depth, version)
    sections = [bytes(4), len(resource_data).to_bytes(4), resource_data, len(layers).to_bytes(length_size), layers]
    return b"".join([header, *sections, compression.to_bytes(2), image_data])


def _make_resource(number: int, content: bytes) -> bytes:
    return struct.pack(">4sH2xI", b"8BIM", number, len(content)) + content + bytes(len(content) % 2)


def make_tiff(samples: NDArray[Any], **options: Any) -> bytes:
    """Return `samples` as a TIFF, with the `options` of `tifffile.imwrite`."""
    import tifffile

    output = io.BytesIO()
    tifffile.imwrite(output, samples, metadata=None, **options)
    return output.getvalue()


def make_box(box_type: bytes, *contents: bytes) -> bytes:
    """Return a box of the ISO base media file format."""
    return (8 + sum(map(len, contents))).to_bytes(4) + box_type + b"".join(contents)


def make_jpeg_xl(samples: Image.Image | NDArray[Any], *boxes: bytes, **options: Any) -> bytes:
    """Return a bare JPEG XL codestream or, with `boxes`, a container that has them before the codestream."""
    import imagecodecs

    options.setdefault("effort", 1)
    data = bytes(imagecodecs.jpegxl_encode(np.asarray(samples), **options))
    header = make_box(b"JXL ", b"\r\n\x87\n") + make_box(b"ftyp", b"jxl \0\0\0\0jxl ")
    return b"".join([header, *boxes, make_box(b"jxlc", data)]) if boxes else data


def make_raw(format_name: str, image: Image.Image, packet: bytes) -> bytes:
    """Return the container of a CR3, RAF, ORF or RW2, with XMP `packet` and `image`'s bytes as its sensor data.

    It has the structure that metadata readers follow, but LibRaw cannot develop it.
    """
    sensor_data = image.convert("L").tobytes()
    if format_name == "CR3":
        track = make_box(b"stsd", bytes(8))
        for box_type in (b"stbl", b"minf", b"mdia", b"trak", b"moov"):
            track = make_box(box_type, track)
        xmp_box = make_box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac"), packet)
        return make_box(b"ftyp", b"crx \0\0\0\1crx isom") + track + xmp_box + make_box(b"mdat", sensor_data)
    if format_name == "RAF":
        preview = save_to_bytes(image, "JPEG", xmp=packet)
        offsets = struct.pack(">5I", 148, len(preview), 148 + len(preview), 0, 148 + len(preview))
        return b"FUJIFILMCCD-RAW 0201".ljust(84, b"\0") + offsets.ljust(64, b"\0") + preview + sensor_data
    data = make_tiff(np.asarray(image.convert("L")), byteorder="<", extratags=[(700, 1, len(packet), packet, True)])
    return {"ORF": b"IIRO", "RW2": b"IIU\0"}[format_name] + data[4:]
