"""The properties that a sidecar created by tagloom copies, so that it hides nothing from the tools that read it.

darktable and digiKam take a sidecar for the whole truth, and read only one of `photo.xmp` and `photo.jpg.xmp`. So a
new sidecar copies the image's XMP, its EXIF and IPTC captions and rights, and the sidecar under the other name. The
marker keeps a digest of each copied value, which makes every later `write` a three-way merge.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lxml import etree
from PIL.ExifTags import Base as ExifTag

from tagloom.atomic_io import compute_checksum
from tagloom.connectors.files.attribution import DARKTABLE, MetadataFile
from tagloom.connectors.files.xmp_editor import ARRAY_TAGS, XmpEditor
from tagloom.images.containers import Exif, read_metadata_blocks
from tagloom.images.containers.exif import get_text_bytes
from tagloom.metadata.iptc import decode_iptc_text, iter_datasets
from tagloom.metadata.xmp import HIERARCHY, NAMESPACE, RDF, SUBJECT, TAGS_LIST, Element, XmpDocument, XmpField

type Properties = dict[str, Element]
"""Top-level XMP properties by their names in Clark notation."""

_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NAMESPACES = {
    "dc": SUBJECT.namespace,
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
}


def _make_field(name: str, container: str | None = None) -> XmpField:
    prefix, _, local_name = name.partition(":")
    return XmpField(prefix, _NAMESPACES[prefix], local_name, container)


# Each XMP property with its older equivalents, best first: a dataset of IPTC record 2 (below 256) or an EXIF tag.
# The pairs are those of the Metadata Working Group's guidelines, followed by the others that darktable reads.
_LEGACY_EQUIVALENTS: dict[XmpField, tuple[int, ...]] = {
    _make_field("dc:title", "Alt"): (5, ExifTag.XPTitle),
    _make_field("dc:description", "Alt"): (120, ExifTag.UserComment, ExifTag.ImageDescription, ExifTag.XPComment),
    _make_field("dc:creator", "Seq"): (80, ExifTag.Artist, 122, 118, ExifTag.XPAuthor),
    _make_field("dc:rights", "Alt"): (116, ExifTag.Copyright),
    _make_field("exif:UserComment", "Alt"): (ExifTag.UserComment,),
    _make_field("tiff:ImageDescription", "Alt"): (ExifTag.ImageDescription,),
    _make_field("xmp:Rating"): (ExifTag.Rating,),
    _make_field("photoshop:Urgency"): (10,),
    _make_field("photoshop:Category"): (15,),
    _make_field("photoshop:SupplementalCategories", "Bag"): (20,),
    _make_field("photoshop:Instructions"): (40,),
    _make_field("photoshop:AuthorsPosition"): (85,),
    _make_field("photoshop:City"): (90,),
    _make_field("Iptc4xmpCore:Location"): (92,),
    _make_field("photoshop:State"): (95,),
    _make_field("Iptc4xmpCore:CountryCode"): (100,),
    _make_field("photoshop:Country"): (101,),
    _make_field("photoshop:TransmissionReference"): (103,),
    _make_field("photoshop:Headline"): (105,),
    _make_field("photoshop:Credit"): (110,),
    _make_field("photoshop:Source"): (115,),
    _make_field("photoshop:CaptionWriter"): (122,),
}
_IPTC_APPLICATION_RECORD = 2
_WINDOWS_TAGS = (ExifTag.XPTitle, ExifTag.XPComment, ExifTag.XPAuthor)
_DATE_TAKEN = _make_field("exif:DateTimeOriginal")
_OTHER_DATE_TAGS = {
    _make_field(name).tag for name in ("xmp:CreateDate", "photoshop:DateCreated", "exif:DateTimeDigitized")
}
_NOT_XML_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_MANAGED_PREFIXES = (SUBJECT.tag, HIERARCHY.tag, TAGS_LIST.tag, f"{{{NAMESPACE}}}")
# These describe the bytes of the image file. A copy would be large, or wrong as soon as that file is rewritten.
_FILE_STRUCTURE_PREFIXES = (
    "{http://ns.adobe.com/xmp/note/}",
    "{http://ns.google.com/photos/1.0/image/}",
    "{http://ns.google.com/photos/1.0/audio/}",
    "{http://ns.google.com/photos/1.0/depthmap/}",
    "{http://ns.google.com/photos/1.0/container/}",
    "{http://ns.google.com/photos/1.0/camera/}",
    "{http://ns.google.com/photos/dd/1.0/",
    _make_field("xmp:Thumbnails").tag,
    _make_field("tiff:Orientation").tag,
)


@dataclass(slots=True)
class InheritedProperties:
    """The result of `merge_properties`.

    Attributes:
        copied: Property name -> digest, for the marker.
        sources: The suffixes of the sidecars that supplied a value.
        conflicts: The names of the properties that the user changed both in the source and in the copy.
    """

    copied: dict[str, str]
    sources: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


def merge_properties(
    editor: XmpEditor,
    copied: Mapping[str, str],
    images: list[MetadataFile],
    sidecars: list[MetadataFile],
    *,
    is_source_missing: bool = False,
    encoding: str | None = None,
) -> InheritedProperties:
    """Bring the copied properties in `editor` up to date, but keep every one that the user has edited there.

    Args:
        editor: The sidecar that tagloom created.
        copied: The digests in its marker.
        images: The image files that it describes. The last one takes precedence.
        sidecars: The sidecars that it hides. They take precedence over `images`.
        is_source_missing: Whether a sidecar that it copied from is gone. The copies then become its own.
        encoding: The encoding of EXIF and IPTC text that is not UTF-8.
    """
    result = InheritedProperties(dict(copied))
    source: Properties = {}
    for image in images:
        source |= _read_image_properties(image, encoding)
    for sidecar in sidecars:
        edits = {name: element for name, element in find_edits(sidecar).items() if _is_transferable(name)}
        source = {name: element for name, element in (source | edits).items() if element is not None}
        result.sources += [sidecar.suffix] if edits else []

    current = get_properties(editor.xmp)
    for name in sorted(source.keys() | copied.keys()):
        source_digest, current_digest = compute_digest(source.get(name)), compute_digest(current.get(name))
        if source_digest == copied.get(name):
            continue
        if is_source_missing and name in copied:
            del result.copied[name]
        elif current_digest != copied.get(name):
            result.conflicts += [etree.QName(name).localname] if current_digest != source_digest else []
        elif source_digest is None:
            editor.remove_property(name)
            del result.copied[name]
        else:
            editor.set_property(source[name])
            result.copied[name] = source_digest
    return result


def find_edits(sidecar: MetadataFile) -> dict[str, Element | None]:
    """Return the properties of `sidecar` that are not tagloom's copies. None stands for a copy that was deleted."""
    copied = (sidecar.marker and sidecar.marker.copied) or {}
    properties = get_properties(sidecar.xmp)
    return {
        name: properties.get(name)
        for name in [*properties, *copied]
        if name not in copied or compute_digest(properties.get(name)) != copied[name]
    }


def get_properties(xmp: XmpDocument, *, include_managed: bool = False) -> Properties:
    """Return the top-level properties as elements. The keyword fields and the marker need `include_managed`."""
    properties: Properties = {}
    for description in xmp.get_descriptions():
        for name, value in description.attrib.items():
            if namespace := etree.QName(name).namespace:
                prefix = next(
                    (prefix for prefix, uri in description.nsmap.items() if uri == namespace and prefix), None
                )
                if prefix:
                    properties.setdefault(name, etree.Element(name, nsmap={prefix: namespace})).text = value
        for element in description.iterchildren("*"):
            properties.setdefault(str(element.tag), element)
    excluded = (RDF,) if include_managed else (RDF, *_MANAGED_PREFIXES)
    return {name: value for name, value in properties.items() if name[0] == "{" and not name.startswith(excluded)}


def compute_digest(element: Element | None) -> str | None:
    """Return a digest of a property's value that is the same in every RDF serialization. None for no property."""
    return None if element is None else compute_checksum(repr(_normalize_value(element)).encode())[:12]


def _normalize_value(element: Element) -> object:
    nodes = [element, *element.iterchildren(f"{RDF}Description")]
    children = [child for node in nodes for child in node.iterchildren("*") if child.tag != f"{RDF}Description"]
    if children and children[0].tag in ARRAY_TAGS:
        return [(item.get(_XML_LANGUAGE, "").lower(), _normalize_value(item)) for item in children[0].iterchildren("*")]
    fields: dict[str, object] = {
        name: value.strip()
        for node in nodes
        for name, value in node.attrib.items()
        if not name.startswith(RDF) and name != _XML_LANGUAGE
    }
    fields |= {str(child.tag): _normalize_value(child) for child in children}
    return sorted(fields.items()) or (element.get(f"{RDF}resource") or element.text or "").strip()


def _is_transferable(name: str) -> bool:
    """darktable would apply the history in an exported image, or in another file's sidecar, a second time."""
    return not name.startswith(DARKTABLE) or name == f"{DARKTABLE}colorlabels"


def _read_image_properties(image: MetadataFile, encoding: str | None) -> Properties:
    embedded = {
        name: element
        for name, element in get_properties(image.xmp).items()
        if _is_transferable(name) and not name.startswith(_FILE_STRUCTURE_PREFIXES)
    }
    # Immich ignores all dates in the image if the sidecar has any, so EXIF's time of capture must accompany them.
    legacy = _iter_legacy_properties(image.path, encoding, include_date=bool(_OTHER_DATE_TAGS & embedded.keys()))
    return dict(legacy) | embedded


def _iter_legacy_properties(path: Path, encoding: str | None, *, include_date: bool) -> Iterator[tuple[str, Element]]:
    """Yield the XMP equivalents of the EXIF and IPTC text in the image file `path`."""
    blocks = read_metadata_blocks(path)
    datasets: dict[int, list[str]] = {}
    for (record, dataset), value in iter_datasets(blocks.iptc):
        if record == _IPTC_APPLICATION_RECORD:
            datasets.setdefault(dataset, []).append(decode_iptc_text(value, encoding))
    for xmp_field, numbers in _LEGACY_EQUIVALENTS.items():
        for number in numbers:
            values = datasets.get(number, []) if number < 256 else [_get_exif_text(blocks.exif, number, encoding)]
            if texts := [text for value in values if (text := _NOT_XML_TEXT.sub("", value).strip())]:
                yield xmp_field.tag, _make_property(xmp_field, texts)
                break
    date = _get_exif_text(blocks.exif, ExifTag.DateTimeOriginal, None)
    if include_date and (match := re.fullmatch(r"([12]\d{3}):(\d\d):(\d\d) (\d\d:\d\d:\d\d)", date)):
        offset = re.match(r"(?:[-+]\d\d:\d\d)?", _get_exif_text(blocks.exif, ExifTag.OffsetTimeOriginal, None))
        yield (
            _DATE_TAKEN.tag,
            _make_property(_DATE_TAKEN, [match.expand(r"\1-\2-\3T\4") + (offset[0] if offset else "")]),
        )


def _get_exif_text(exif: Exif, tag: int, encoding: str | None) -> str:
    tags = exif.image if tag in exif.image else exif.photo
    value = tags.get(tag, b"")
    if not isinstance(value, bytes):
        return f"{value[0]:g}" if value and tag == ExifTag.Rating else ""
    if tag in _WINDOWS_TAGS:
        return value.decode("utf-16-le", errors="replace").partition("\0")[0]
    if tag != ExifTag.UserComment:
        return decode_iptc_text(get_text_bytes(tags, tag), encoding)
    # The first eight bytes name the character code. Some cameras store binary data under the undefined one.
    if value.startswith(b"UNICODE"):
        return (
            value[8:].decode("utf-16-le" if exif.byte_order == "<" else "utf-16-be", errors="replace").strip("\ufeff")
        )
    text = decode_iptc_text(value[8:].partition(b"\0")[0], encoding)
    return "" if _NOT_XML_TEXT.search(text) else text


def _make_property(xmp_field: XmpField, texts: list[str]) -> Element:
    element = etree.Element(xmp_field.tag, nsmap={xmp_field.prefix: xmp_field.namespace, "rdf": RDF.strip("{}")})
    if xmp_field.container is None:
        element.text = texts[0]
        return element
    array, is_alternative = etree.SubElement(element, RDF + xmp_field.container), xmp_field.container == "Alt"
    for text in texts[:1] if is_alternative else texts:
        etree.SubElement(array, f"{RDF}li", {_XML_LANGUAGE: "x-default"} if is_alternative else {}).text = text
    return element
