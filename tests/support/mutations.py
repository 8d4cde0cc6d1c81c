"""Seeded mutations of generated images and sidecars. Each must give an answer or one of tagloom's errors, quickly."""

import random
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from tagloom.connectors.files.keywords import PhotoKeywords
from tagloom.connectors.files.target import FilesState, FilesTarget
from tagloom.connectors.target import Outcome, TargetOptions
from tagloom.errors import MetadataError, TagloomError
from tagloom.images import Photo, compute_fingerprint, decode_image, make_thumbnail
from tagloom.metadata.embedded import read_embedded_metadata
from tagloom.metadata.fields import KeywordSet
from tagloom.repository import ModelRepository
from tagloom.writing.diff import compute_change
from tests.support.sample_files import (
    add_iptc,
    make_box,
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

_MAX_CPU_SECONDS = 10
_HEADER_BYTES = 200
_LABELS = KeywordSet([("Written", "a < b & c"), ("by tagloom",)])
_EXTREME_VALUES = (b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\0\x01", b"\x80\0", b"\xff\xd9")
_MARKUP = (b"<", b"&e;", b"&#0;", b"|", b"/", b" ", b"%7C", b"<!--c-->", b"<?p?>", b"<![CDATA[<]]>", b"<rdf:li/>")


@dataclass
class MutationReport:
    outcomes: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """For each original file, the counts of `answered`, `refused` and `failed`."""
    failures: list[str] = field(default_factory=list)


def make_original_files() -> dict[str, bytes]:
    """Return a small valid file of each kind, by name."""
    image = make_image(48, 32)
    samples = np.asarray(image.resize((12, 8)))
    planes = np.asarray(image.resize((12, 8)).convert("RGBA")).transpose(2, 0, 1)
    wide, profile = to_adobe_rgb(image)
    packet = make_xmp("<xmp:Rating>3</xmp:Rating>", dc_subject=["sea", "Ann"], lr_hierarchicalSubject=["People|Ann"])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.XPKeywords] = 6, "sea;sky".encode("utf-16-le")
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48, 30, 0), 3: "E", 4: (2, 15, 0)}
    metadata = {"exif": exif.tobytes(), "xmp": packet, "icc_profile": profile}
    return {
        "plain.jpg": save_to_bytes(image, "JPEG"),
        "metadata.jpg": add_iptc(save_to_bytes(wide, "JPEG", **metadata), b"Caf\xe9"),
        "progressive.jpg": save_to_bytes(image.convert("CMYK"), "JPEG", progressive=True, restart_marker_blocks=4),
        "alpha.png": save_to_bytes(image.convert("RGBA"), "PNG", exif=exif, icc_profile=profile),
        "16-bit.png": save_to_bytes(image.convert("L").convert("I;16"), "PNG", transparency=7),
        "palette.gif": save_to_bytes(image, "GIF", save_all=True, append_images=[wide], transparency=0),
        "lossy.webp": save_to_bytes(wide, "WEBP", **metadata),
        "lzw.tif": save_to_bytes(image.resize((12, 8)), "TIFF", compression="tiff_lzw", tiffinfo={274: 6, 700: packet}),
        "float.tif": make_tiff(samples / np.float32(255), photometric="rgb", compression="zlib", predictor=True),
        "lab.tif": make_tiff(samples.astype(np.uint16) * 257, photometric="cielab"),
        "plain.bmp": save_to_bytes(image.resize((6, 4)), "BMP"),
        "plain.jp2": save_to_bytes(image, "JPEG2000"),
        "metadata.avif": save_to_bytes(wide, "AVIF", speed=10, **metadata),
        "metadata.heic": save_to_bytes(wide, "HEIF", **metadata),
        "lossy.jxl": make_jpeg_xl(image, distance=2),
        "metadata.jxl": make_jpeg_xl(samples, make_box(b"xml ", packet)),
        "alpha.psd": make_psd(planes, compression=1, layer_count=-1, resources={1060: packet}),
        "16-bit.psb": make_psd(planes.astype(np.uint16) * 257, version=2, compression=3),
        "camera.dng": make_dng(make_image(24, 24), make_image(24, 24)),
        "jxl-preview.dng": make_dng(make_image(24, 24), make_image(24, 24), jpeg_xl=True),
        "container.cr3": make_raw("CR3", image, packet),
        "container.raf": make_raw("RAF", image, packet),
        "people.xmp": packet,
        "digikam.xmp": make_xmp("<dc:subject>Ann</dc:subject>", digiKam_TagsList=["People/Ann", "sea"]),
        "bare.xmp": make_xmp("<xmp:Rating>3</xmp:Rating>", lr_hierarchicalSubject=["darktable|changed"]),
    }


def mutate_bytes(data: bytes, generator: random.Random, *, is_markup: bool) -> bytes:
    """Return `data` with one to four random edits."""
    for _ in range(generator.choice((1, 1, 2, 4))):
        # Half are in the headers, where a byte decides the most.
        offset = generator.randrange(max(1, generator.choice((len(data), min(len(data), _HEADER_BYTES)))))
        size = generator.choice((1, 2, 4, 64))
        pattern = rb"<([\w:]+)>.*?</\1>|<rdf:li>.*?</rdf:li>"
        elements = [match.span() for match in re.finditer(pattern, data)] if is_markup else []
        match generator.randrange(10 if elements else 6):
            case 0:
                data = data[:offset]
            case 1:
                data = data[:offset] + data[offset + size :]
            case 2:
                data = data[:offset] + data[offset : offset + size] + data[offset:]
            case 3 | 4:
                data = data[:offset] + generator.randbytes(size) + data[offset + size :]
            case 5:
                value = generator.choice(_EXTREME_VALUES)
                data = data[:offset] + value + data[offset + len(value) :]
            case 6 | 7:  # These leave the XML well-formed, so that they reach the code after the parser.
                start, end = generator.choice(elements)
                data = data[:start] + data[start:end] * generator.choice((0, 2)) + data[end:]
            case _:
                offset = generator.choice([match.end() for match in re.finditer(rb">", data)])
                data = data[:offset] + generator.choice(_MARKUP) + data[offset:]
    return data


def check_image(data: bytes) -> None:
    """Identify, read and decode an image, as an upload does."""
    compute_fingerprint(data)
    read_embedded_metadata(data)
    image = decode_image(data)
    if image.mode != "RGB" or not make_thumbnail(image):
        raise AssertionError("the decoder gave no RGB image")


def check_sidecar(data: bytes, photo: Photo, repository: ModelRepository) -> None:
    """Write labels to the sidecar `data` and undo that. Neither may change what training would learn."""

    def change_labels(labels: KeywordSet) -> tuple[PhotoKeywords, Outcome]:
        with FilesTarget([photo.path], repository, TargetOptions(is_undo=not labels)) as target:
            (item,) = target.list_items()
            (state,) = target.read_tags([item])
            assert isinstance(state, FilesState)
            plan = target.plan_change(item, state, compute_change(state, labels, reset=True))
            return state.keywords, plan if plan.error else target.apply_plans([plan])[0]

    sidecar = photo.path.with_suffix(".xmp")
    sidecar.write_bytes(data)
    original, outcome = change_labels(_LABELS)
    if outcome.error:
        if sidecar.read_bytes() != data:
            raise AssertionError("a refused sidecar was changed")
        raise MetadataError(outcome.error)
    written, outcome = change_labels(_LABELS)
    if outcome.edits or _LABELS - written.sidecars[0].keywords:
        raise AssertionError("one write did not add every label")
    if error := change_labels(KeywordSet())[1].error:
        raise AssertionError(f"undo failed: {error}")
    undone, _ = change_labels(KeywordSet())
    if not set(original.get_user_keywords()) == set(written.get_user_keywords()) == set(undone.get_user_keywords()):
        raise AssertionError("the user's keywords changed")


def run_mutations(count: int, seed: int, directory: Path) -> MutationReport:
    """Run `count` mutations, taking the original files in turn. `directory` is for scratch files."""
    originals, report = make_original_files(), MutationReport()
    photo = Photo(directory / "photo.jpg", None, ("photo.jpg", "photo.xmp"))
    photo.path.write_bytes(add_iptc(originals["plain.jpg"], b"embedded"))
    with ModelRepository.open(directory / "model", database_url="", create=True) as repository:
        for index, name in zip(range(count), cycle(originals), strict=False):
            is_sidecar = name.endswith(".xmp")
            data = mutate_bytes(originals[name], random.Random(f"{seed}:{index}"), is_markup=is_sidecar)
            start, outcome = time.process_time(), "answered"
            try:
                check_sidecar(data, photo, repository) if is_sidecar else check_image(data)
            except TagloomError:
                outcome = "refused"
            except Exception as error:
                outcome = "failed"
                report.failures.append(f"mutation {index} of {name}: {error!r}")
            if (seconds := time.process_time() - start) > _MAX_CPU_SECONDS:
                outcome = "failed"
                report.failures.append(f"mutation {index} of {name} took {seconds:.0f} s")
            report.outcomes[name][outcome] += 1
    return report
