"""Replacing the XMP packet of an image file with ExifTool, and verifying that nothing else has changed."""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from tagloom.connectors.files.copied_properties import compute_digest, get_properties
from tagloom.connectors.files.marker import ProvenanceMarker
from tagloom.errors import MetadataError, UsageError
from tagloom.images import compute_fingerprint, read_image_bytes
from tagloom.images.containers import read_metadata_blocks
from tagloom.images.containers.boxes import iter_boxes
from tagloom.images.containers.view import FileView, StructureError
from tagloom.images.discovery import find_enclosing_bundle
from tagloom.metadata.xmp import EMPTY_PACKET, MIRRORED, NAMESPACE, XmpDocument

EMBEDDABLE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".tif", ".tiff", ".dng", ".png", ".webp", ".psd", ".psb", ".heic", ".heif", ".hif", ".avif"}
    | {".jxl", ".jp2", ".gif"}
)
"""The formats in which ExifTool writes XMP, except proprietary raw files, which editors never change."""

# The JUMBF type of a C2PA manifest store, in any container, or the XMP property that points to a remote one.
_CREDENTIAL_SIGNATURES = (b"c2pa" + bytes.fromhex("00110010800000aa00389b71"), b"dcterms:provenance")
_JPEG_XL_CODESTREAM = b"\xff\x0a"
_COPY_NUMBER = re.compile(r"Copy\d+:")
_READY = b"{ready}"
_READ_ARGUMENTS = ("-json", "-G0:1:4", "-duplicates", "-unknown", "-binary", "-n", "--XMP:all", "--Composite:all")
_EDITED_TAGS = ("-XMP-dc:Subject", "-XMP-lr:HierarchicalSubject", "-XMP-digiKam:TagsList", "-XMP-tagloom:all")
# The file system's fields, the type (a WebP with metadata is `Extended WEBP`), and the positions that move.
_VOLATILE_FIELD = re.compile(
    r"^SourceFile$|^ExifTool:|^File:(System:|FileType$)|:WebP_Flags$|(Offsets?|Start|MediaData|MediaDataSize)$"
)


def find_embedding_obstacle(path: Path) -> str | None:
    """Return the harm that replacing the XMP packet of the image file `path` would do, if any."""
    if path.is_symlink() and find_enclosing_bundle(path):
        return "it is a link into a photo application's library"
    if path.stat().st_nlink > 1:
        return "replacing it would separate it from its other hard links"
    content = read_image_bytes(path)
    if any(signature in content for signature in _CREDENTIAL_SIGNATURES):
        return "any edit would invalidate its C2PA content credentials"
    with suppress(StructureError):
        # The video is in an `mpvd` box, which Samsung's trailer locates by its offset in the file.
        boxes = iter_boxes(FileView.from_bytes(content))
        if content[4:8] == b"ftyp" and (b"MotionPhoto_Data" in content or any(name == b"mpvd" for name, _ in boxes)):
            return "any edit would make the video of this motion photo unreachable"
    return None


class ExifTool:
    """One ExifTool process, which edits copies of images in a private temporary directory.

    Raises:
        UsageError: ExifTool is not installed.
    """

    def __init__(self) -> None:
        if (executable := shutil.which("exiftool")) is None:
            raise UsageError(
                "Changing the labels inside images needs ExifTool, and `exiftool` is not on the PATH. Install it with "
                "`apt install libimage-exiftool-perl` or `brew install exiftool`, or from https://exiftool.org."
            )
        self._resources = ExitStack()
        self._directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="tagloom-")))
        (self._directory / "config.pl").write_text(_make_config(), encoding="ascii")
        command = [executable, "-config", "config.pl", "-stay_open", "True", "-@", "-"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=self._directory
        )
        self._resources.enter_context(self._process)

    def close(self) -> None:
        """Stop the process, and delete the temporary directory."""
        with self._resources:
            if self._process.poll() is None:
                self._process.communicate(b"-stay_open\nFalse\n")

    def replace_packet(self, content: bytes, packet: bytes | None) -> bytes:
        """Return the image file `content` with its main XMP packet replaced by `packet`, or removed if that is None.

        Raises:
            MetadataError: ExifTool failed, or its result differs in the picture data or in any other field.
        """
        # Without a suffix, ExifTool judges the format by the content, as tagloom does.
        original, edited = self._directory / "original", self._directory / "edited"
        try:
            original.write_bytes(content)
            (self._directory / "packet.xmp").write_bytes(packet or b"")
            edited.write_bytes(content)
            arguments = ["-xmp<=packet.xmp" if packet else "-xmp="]
            if content.startswith(_JPEG_XL_CODESTREAM):
                arguments.append("-ignoreMinorErrors")  # Metadata needs a container, which ExifTool adds only then.
            if len(read_metadata_blocks(content).xmp_packets) > 1:
                # Replacing the packet would delete a JPEG's extended XMP, so only the changed fields are copied.
                arguments = [*(f"{tag}=" for tag in _EDITED_TAGS), "-tagsFromFile", "packet.xmp", *_EDITED_TAGS]
            output = self._run(*arguments, "-overwrite_original", edited.name)
            if (result := edited.read_bytes()) == content:
                messages = re.findall(r"^(?:Error|Warning): (.*?)(?: - edited)?\r?$", output, re.MULTILINE)
                raise MetadataError(f"ExifTool cannot write it: {'; '.join(messages) or output.strip()}")
            if difference := self._find_difference(original, edited, packet):
                raise MetadataError(f"embedding would change its {difference}, so the image was left unchanged")
            return result
        finally:
            original.unlink(missing_ok=True)
            edited.unlink(missing_ok=True)

    def _find_difference(self, original: Path, edited: Path, packet: bytes | None) -> str | None:
        """Return the name of something that differs between the two files although it should not."""
        if compute_fingerprint(original) != compute_fingerprint(edited):
            return "picture data"
        expected_packets = [packet or EMPTY_PACKET, *read_metadata_blocks(original).xmp_packets[1:]]
        if _compute_digests(expected_packets) != _compute_digests(read_metadata_blocks(edited).xmp_packets):
            return "XMP"
        before, after = (
            {
                (_COPY_NUMBER.sub("", name), repr(value))
                for name, value in fields.items()
                if not _VOLATILE_FIELD.search(name)
            }
            for fields in json.loads(self._run("-q", "-q", *_READ_ARGUMENTS, original.name, edited.name))
        )
        return min((f"field {name}" for name, _ in before - after), default=None)

    def _run(self, *arguments: str) -> str:
        stdin: IO[bytes] | None = self._process.stdin
        assert stdin is not None and self._process.stdout is not None  # noqa: PT018
        # `-echo3` prints after all other output, also where `-q` suppresses ExifTool's own end marker.
        stdin.write("\n".join([*arguments, "-q", "-echo3", _READY.decode(), "-execute\n"]).encode())
        stdin.flush()
        lines: list[bytes] = []
        for line in self._process.stdout:
            if line.strip() == _READY:
                return b"".join(lines).decode(errors="replace")
            lines.append(line)
        raise MetadataError("ExifTool exited unexpectedly")


def _make_config() -> str:
    """Return an ExifTool configuration that declares the properties of tagloom's marker."""
    fields = [*ProvenanceMarker().to_properties(), MIRRORED]
    tags = "".join(f"{field.name} => {{ {'List => q(Bag)' if field.container else ''} }}, " for field in fields)
    return (
        "%Image::ExifTool::UserDefined = ('Image::ExifTool::XMP::Main' => "
        "{ tagloom => { SubDirectory => { TagTable => 'Image::ExifTool::UserDefined::tagloom' } } });\n"
        "%Image::ExifTool::UserDefined::tagloom = (GROUPS => { 0 => 'XMP', 1 => 'XMP-tagloom' }, "
        f"NAMESPACE => {{ tagloom => '{NAMESPACE}' }}, WRITABLE => 'string', {tags});\n1;\n"
    )


def _compute_digests(packets: list[bytes]) -> set[tuple[str, str | None]]:
    """Return the name and the value's digest of every property in `packets`."""
    documents = [XmpDocument(packet, repair=True) for packet in packets]
    return {
        (name, compute_digest(element))
        for document in documents
        for name, element in get_properties(document, include_managed=True).items()
        if not name.endswith("}HasExtendedXMP")
    }
