"""How Immich reads and writes the files of an external library. It shares no code with tagloom's own parsers."""

import re
from contextlib import suppress
from pathlib import Path

from lxml import etree
from PIL import Image, IptcImagePlugin

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_DIGIKAM = "http://www.digikam.org/ns/1.0/"
_TAGS_LIST = f"{{{_DIGIKAM}}}TagsList"
_HIERARCHICAL_SUBJECT = "{http://ns.adobe.com/lightroom/1.0/}hierarchicalSubject"
_PACKET = re.compile(rb"<x:xmpmeta.*?</x:xmpmeta>", re.DOTALL)
_EMPTY_PACKET = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF[1:-1]}"></rdf:RDF></x:xmpmeta>'
).encode()


def find_sidecar(image_path: Path) -> Path | None:
    return next(filter(Path.exists, (Path(f"{image_path}.xmp"), image_path.with_suffix(".xmp"))), None)


def read_tag_values(image_path: Path, sidecar: Path | None) -> list[str]:
    """Merge the image and the sidecar field by field, and return the first field that has keywords."""
    fields = _read_fields(image_path) | (_read_fields(sidecar) if sidecar and sidecar.exists() else {})
    if _TAGS_LIST in fields:
        return fields[_TAGS_LIST]
    if _HIERARCHICAL_SUBJECT in fields:
        return [text.translate(str.maketrans("/|", "|/")) for text in fields[_HIERARCHICAL_SUBJECT]]
    with suppress(OSError), Image.open(image_path) as image:
        keywords = (IptcImagePlugin.getiptcinfo(image) or {}).get((2, 25), [])
        return [text.decode(errors="replace") for text in ([keywords] if isinstance(keywords, bytes) else keywords)]
    return []


def write_tags_list(sidecar: Path, values: list[str]) -> None:
    """Replace `digiKam:TagsList` and keep every other field. A new sidecar has nothing else."""
    root = _parse_packet(sidecar)
    root.set("{adobe:ns:meta/}xmptk", "Image::ExifTool 13.72")
    etree.strip_elements(root, _TAGS_LIST, with_tail=False)
    if values:
        description = etree.SubElement(root[0], f"{_RDF}Description", {f"{_RDF}about": ""}, {"digiKam": _DIGIKAM})
        sequence = etree.SubElement(etree.SubElement(description, _TAGS_LIST), f"{_RDF}Seq")
        for value in values:
            etree.SubElement(sequence, f"{_RDF}li").text = value
    sidecar.write_bytes(etree.tostring(root, encoding="utf-8"))


def _parse_packet(path: Path) -> etree._Element:
    match = _PACKET.search(path.read_bytes()) if path.exists() else None
    return etree.fromstring(match[0] if match else _EMPTY_PACKET)


def _read_fields(path: Path) -> dict[str, list[str]]:
    return {
        str(element.tag): values
        for element in _parse_packet(path).iter(_TAGS_LIST, _HIERARCHICAL_SUBJECT)
        if (values := [item.text for item in element.iter(f"{_RDF}li") if item.text])
    }
