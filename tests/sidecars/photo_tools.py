"""What photo tools read from a JPEG and its sidecars, and how they edit them. This uses no code of tagloom's."""

import io
import struct

import numpy as np
from lxml import etree
from PIL import Image

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "darktable": "http://darktable.sf.net/",
    "tagloom": "urn:tagloom:xmp:1/",
}
SUBJECT, HIERARCHY, TAGS_LIST = "dc:subject", "lr:hierarchicalSubject", "digiKam:TagsList"
KEYWORD_FIELDS = (TAGS_LIST, HIERARCHY, SUBJECT)
FIELDS = ("xmp:Rating", "xmp:Label", "dc:title")
TOOLS = ("darktable", "digikam", "immich")

_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}"/></x:xmpmeta>'.encode()


def _expand_name(name):
    prefix, _, local_name = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


def _split_jpeg(content):
    """Return the bytes before the XMP segment, its packet, and the bytes after it."""
    position = 2
    while content[position + 1] != 0xDA:
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if content.startswith(_XMP_HEADER, position + 4):
            return content[:position], content[position + 4 + len(_XMP_HEADER) : end], content[end:]
        position = end
    return content[:20], None, content[20:]


class Metadata:
    """The XMP of a sidecar or of a JPEG. A file that does not exist has none."""

    def __init__(self, path):
        self.path = path
        data = path.read_bytes() if path.exists() else None
        self.root = etree.fromstring((_split_jpeg(data)[1] if path.suffix == ".jpg" else data) or _EMPTY)

    def get_values(self, name):
        elements = self.root.findall(f"rdf:RDF/rdf:Description/{name}", NAMESPACES)
        return [item.text for element in elements for item in element.findall("*/rdf:li", NAMESPACES) or [element]]

    def set_values(self, name, values):
        for element in self.root.findall(f"rdf:RDF/rdf:Description/{name}", NAMESPACES):
            element.getparent().remove(element)
        if values:
            prefix = name.partition(":")[0]
            description = etree.SubElement(
                self.root[0], _expand_name("rdf:Description"), nsmap={prefix: NAMESPACES[prefix]}
            )
            element = etree.SubElement(description, _expand_name(name))
            if name in KEYWORD_FIELDS:
                array = etree.SubElement(element, _expand_name("rdf:Bag"))
                for value in dict.fromkeys(values):
                    etree.SubElement(array, _expand_name("rdf:li")).text = value
            else:
                element.text = values[0]

    def get_keywords(self, name):
        """Return the items of one keyword field, with their levels separated by bars."""
        values = self.get_values(name)
        if name != TAGS_LIST:
            return values
        return [value.replace("AC/DC", "\0").replace("/", "|").replace("\0", "AC/DC") for value in values]

    def set_keywords(self, name, keywords):
        if name == SUBJECT:
            keywords = map(get_leaf, keywords)
        self.set_values(name, [keyword.replace("|", "/") if name == TAGS_LIST else keyword for keyword in keywords])

    def get_all_leaves(self):
        return {get_leaf(keyword) for name in KEYWORD_FIELDS for keyword in self.get_keywords(name)}

    def has_marker(self):
        return bool(self.root.findall("rdf:RDF/rdf:Description/tagloom:*", NAMESPACES))

    def drop_marker(self):
        for element in self.root.findall("rdf:RDF/rdf:Description/tagloom:*", NAMESPACES):
            element.getparent().remove(element)

    def save(self, toolkit="Image::ExifTool"):
        self.root.set("{adobe:ns:meta/}xmptk", toolkit)
        data = etree.tostring(self.root, encoding="UTF-8")
        if self.path.suffix == ".jpg":
            head, _, tail = _split_jpeg(self.path.read_bytes())
            data = head + struct.pack(">HH", 0xFFE1, 2 + len(_XMP_HEADER + data)) + _XMP_HEADER + data + tail
        self.path.write_bytes(data)


def make_jpeg(color, seed, spread=0):
    """Return noise around `color`, shifted by up to `spread` in each channel."""
    generator = np.random.default_rng(seed)
    mean = np.add(color, generator.uniform(-spread, spread, 3))
    Image.fromarray(generator.normal(mean, 25, (32, 48, 3)).clip(0, 255).astype(np.uint8)).save(
        output := io.BytesIO(), "JPEG"
    )
    return output.getvalue()


def get_leaf(keyword):
    return keyword.rpartition("|")[2]


def get_sidecar_paths(image):
    """Return `photo.jpg.xmp` and `photo.xmp`."""
    return image.with_name(f"{image.name}.xmp"), image.with_suffix(".xmp")


def find_sidecar(image, tool):
    """digiKam prefers `photo.xmp`; darktable and Immich prefer `photo.jpg.xmp`."""
    paths = get_sidecar_paths(image)
    return next((path for path in (paths[::-1] if tool == "digikam" else paths) if path.exists()), None)


def read_view(image, tool):
    """Return the keywords and the fields that `tool` shows after reading the photo's files.

    For darktable and digiKam a sidecar is the whole truth. Immich merges it with the image, field by field. All take
    the first keyword field that has items, and darktable does not know digiKam's.
    """
    sidecar = find_sidecar(image, tool)
    sources = [Metadata(sidecar)] if sidecar else []
    sources += [Metadata(image)] if tool == "immich" or not sidecar else []
    names = KEYWORD_FIELDS[1:] if tool == "darktable" else KEYWORD_FIELDS
    keywords = next(filter(None, (source.get_keywords(name) for name in names for source in sources)), [])
    fields = {name: values[0] for source in sources[::-1] for name in FIELDS if (values := source.get_values(name))}
    return keywords, fields


def save_from_darktable(image, keywords, fields):
    """Overwrite the sidecar from darktable's database. Unknown fields stay, and keywords are cut at a comma."""
    sidecar = Metadata(get_sidecar_paths(image)[0])
    keywords = [keyword.partition(",")[0] for keyword in keywords]
    sidecar.set_values(HIERARCHY, keywords)
    sidecar.set_values(SUBJECT, sorted(level for keyword in keywords for level in keyword.split("|")))
    for name in FIELDS:
        sidecar.set_values(name, [fields[name]] if name in fields else [])
    sidecar.set_values("darktable:xmp_version", ["5"])
    sidecar.save("XMP Core 4.4.0-Exiv2")


def save_from_immich(image, keywords):
    """Write Immich's tags, which go only into `digiKam:TagsList`."""
    sidecar = Metadata(find_sidecar(image, "immich") or get_sidecar_paths(image)[0])
    sidecar.set_keywords(TAGS_LIST, keywords)
    sidecar.save()
