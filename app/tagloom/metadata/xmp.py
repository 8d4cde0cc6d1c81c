"""XMP packets: safe parsing, and the keyword and capture properties in each tool's serialization."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import unescape

from lxml import etree

from tagloom.errors import MetadataError
from tagloom.limits import MAX_LABEL_LENGTH, MAX_XML_BYTES
from tagloom.metadata.capture import CaptureMetadata, compute_degrees, make_capture_metadata
from tagloom.metadata.fields import Keyword, KeywordSet, fold_keyword, make_flat_keyword, split_levels

type Element = etree._Element

RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"


@dataclass(frozen=True, slots=True)
class XmpField:
    """A property, most often one that lists keywords."""

    prefix: str
    namespace: str
    name: str
    container: str | None = "Bag"
    """The kind of array. None for a property with one value."""
    separator: str | None = None
    """The separator of a hierarchy's levels. None for a list of flat keywords."""

    @property
    def tag(self) -> str:
        return f"{{{self.namespace}}}{self.name}"

    def parse(self, text: str) -> Keyword:
        return split_levels(text, self.separator) if self.separator else make_flat_keyword(text)

    def format_keyword(self, keyword: Keyword) -> str:
        return self.separator.join(keyword) if self.separator else keyword[-1]


SUBJECT = XmpField("dc", "http://purl.org/dc/elements/1.1/", "subject")
HIERARCHY = XmpField("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject", separator="|")
TAGS_LIST = XmpField("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList", "Seq", separator="/")

NAMESPACE = "urn:tagloom:xmp:1/"
MIRRORED = XmpField("tagloom", NAMESPACE, "Mirrored")
"""Items that tagloom copied to a second field for the tools that read only that field, each as `field:item`."""

_ACDSEE_KEYWORDS = XmpField("acdsee", "http://ns.acdsee.com/iptc/1.0/", "keywords", separator="|")
ACDSEE_CATEGORIES = XmpField("acdsee", _ACDSEE_KEYWORDS.namespace, "categories", container=None)
# Windows writes its namespace with and without the final slash.
WINDOWS_FIELDS = [
    XmpField("MicrosoftPhoto", f"http://ns.microsoft.com/photo/1.0{slash}", "LastKeywordXMP", separator="/")
    for slash in ("", "/")
]
_LATITUDE, _LONGITUDE, _DATE_TAKEN = (
    XmpField("exif", "http://ns.adobe.com/exif/1.0/", name, container=None)
    for name in ("GPSLatitude", "GPSLongitude", "DateTimeOriginal")
)
_DATE_CREATED = XmpField("photoshop", "http://ns.adobe.com/photoshop/1.0/", "DateCreated", container=None)
CAPTURE_TAGS = {field.tag for field in (_LATITUDE, _LONGITUDE, _DATE_TAKEN, _DATE_CREATED)}

_CUSTOMARY_NAMESPACES = {"rdf": RDF.strip("{}"), "x": "adobe:ns:meta/", "xmp": "http://ns.adobe.com/xap/1.0/"} | {
    field.prefix: field.namespace
    for field in (SUBJECT, HIERARCHY, TAGS_LIST, MIRRORED, _ACDSEE_KEYWORDS, *WINDOWS_FIELDS, _LATITUDE, _DATE_CREATED)
}
_CONTROL_BYTES = bytes(set(range(0x20)) - set(b"\t\n\r"))
_PACKET_START = re.compile(rb"<((?:\w{1,32}:)?(?:x[am]pmeta|RDF))[\s>]")
_PREFIXED_NAME = re.compile(rb"(?:<|\s)([A-Za-z_][\w.-]{0,63}):[A-Za-z_]")
_MAX_PREFIX_COUNT = 1000
_ENTITY = re.compile(r"&#?\w{1,8};")
# `48,51.5N` or `48,51,30N`, as the specification has it, or signed decimal degrees.
_COORDINATE = re.compile(r"\s*([-+]?\d{1,3}(?:\.\d*)?(?:,\d{1,2}(?:\.\d*)?){0,2})\s*([NSEWnsew]?)\s*", re.ASCII)


class XmpDocument:
    """A parsed XMP packet or sidecar. `tree` is the whole document, and `rdf` its `rdf:RDF` element."""

    def __init__(self, data: bytes, *, repair: bool = False) -> None:
        """Parse `data`, or raise `MetadataError`.

        With `repair`, also accept control characters, undeclared prefixes, several packets and bytes around them.
        `repaired` is then True, and `tree` must not be written back in place of `data`.
        """
        if len(data) > MAX_XML_BYTES:
            raise MetadataError(f"the XMP is larger than the limit of {MAX_XML_BYTES:,} bytes")
        self.repaired = False
        try:
            self.tree = _parse_xml(data)
        except MetadataError as error:
            if not repair or not (repaired_data := _repair_packets(data)):
                raise
            try:
                self.tree, self.repaired = _parse_xml(repaired_data), True
            except MetadataError:
                raise error from None
        # A nested rdf:RDF would belong to a placed image.
        self._roots = [
            root for root in self.tree.iter(f"{RDF}RDF") if next(root.iterancestors(f"{RDF}RDF"), None) is None
        ]
        if not self._roots:
            raise MetadataError("the XML is not XMP: it has no rdf:RDF element")
        self.rdf = self._roots[0]

    def get_descriptions(self) -> list[Element]:
        """Return the top-level descriptions only: a face region or a placed image may have keywords of its own."""
        return [description for root in self._roots for description in root.iterchildren(f"{RDF}Description")]

    def find_properties(self, tag: str) -> list[Element]:
        """Return the top-level elements named `tag`, in Clark notation."""
        return [element for description in self.get_descriptions() for element in description.iterchildren(tag)]

    def get_values(self, tag: str) -> Iterator[str]:
        """Yield each item of the array `tag`, or its simple value, which may be an element or an attribute."""
        for description in self.get_descriptions():
            if (value := description.get(tag)) is not None:
                yield value
        for element in self.find_properties(tag):
            yield from map(get_item_text, list(element.iter(f"{RDF}li")) or [element])

    def get_unmirrored_values(self, field: XmpField) -> list[str]:
        """Return the items of `field` but for tagloom's mirrored copies, so that removing the original counts."""
        mirrored = set(self.get_values(MIRRORED.tag))
        return [
            text
            for text in self.get_values(field.tag)
            if make_flat_keyword(text) and f"{field.name}:{text}" not in mirrored
        ]

    def iter_keyword_texts(self) -> Iterator[str]:
        """Yield the flat keywords as they are stored, and the leaves of the hierarchical ones."""
        yield from self.get_values(SUBJECT.tag)
        yield from (keyword[-1] for keyword in self.get_keywords())

    def get_keywords(self, extra_names: tuple[Keyword, ...] = ()) -> KeywordSet:
        """Return the keywords of all the fields together, with the flat keywords `extra_names`."""
        paths = [HIERARCHY.parse(text) for text in self.get_unmirrored_values(HIERARCHY)]
        names = [*map(make_flat_keyword, self.get_unmirrored_values(SUBJECT)), *extra_names]
        windows_paths = self._get_windows_paths(paths, names)
        copied_names = _fold_joined(windows_paths, "/")
        names = [name for name in names if fold_keyword(name) not in copied_names] if copied_names else names
        paths += windows_paths
        if tags_list := self.get_unmirrored_values(TAGS_LIST):
            # digiKam's list cannot tell a level from a slash in a name, such as AC/DC. The other fields can.
            known = _fold_joined([*paths, *names], "/")
            paths += [TAGS_LIST.parse(text) for text in tags_list if fold_keyword(make_flat_keyword(text)) not in known]
        else:
            # Beside digiKam's list, ACDSee's fields are digiKam's own copy, which other tools leave stale.
            paths += map(_ACDSEE_KEYWORDS.parse, self.get_values(_ACDSEE_KEYWORDS.tag))
            paths += (path for text in self.get_values(ACDSEE_CATEGORIES.tag) for path in _parse_categories(text))
        # Some tools copy whole paths into the flat list.
        copied_names = _fold_joined(paths, "|")
        names = [name for name in names if fold_keyword(name) not in copied_names] if copied_names else names
        return _remove_darktable_tags(paths, names)

    def _get_windows_paths(self, paths: list[Keyword], names: list[Keyword]) -> list[Keyword]:
        """Return the hierarchies that Windows stores as `A/B/C`, both in the flat list and in `LastKeywordXMP`.

        That field records the last edit in Windows, so an item that another tool has since removed does not count.
        """
        candidates = [field.parse(text) for field in WINDOWS_FIELDS for text in self.get_values(field.tag)]
        if not candidates or not (paths or names):
            return candidates
        current, known = set(map(fold_keyword, names)), _fold_joined(paths, "/")
        return [
            path
            for path in candidates
            if not (joined := _fold_joined([path], "/")) & known and (joined | {fold_keyword(path[-1:])}) & current
        ]

    def get_capture_date(self) -> str | None:
        return next((value for field in (_DATE_TAKEN, _DATE_CREATED) for value in self.get_values(field.tag)), None)

    def get_capture_metadata(self) -> CaptureMetadata:
        """Return the time and position of capture."""
        latitude, longitude = (next(self.get_values(field.tag), "") for field in (_LATITUDE, _LONGITUDE))
        return make_capture_metadata(self.get_capture_date(), _parse_coordinate(latitude), _parse_coordinate(longitude))


def get_item_text(element: Element) -> str:
    """Return the text of an array item. One with qualifiers keeps it in `rdf:value`."""
    if len(element) == 0:
        return element.text or ""
    return "".join(next(element.iter(f"{RDF}value"), element).itertext())


def _parse_xml(data: bytes) -> etree._ElementTree:
    # `huge_tree` only admits the long masks that raw developers store: no entity is ever expanded.
    parser = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True, strip_cdata=False)
    try:
        tree = etree.fromstring(data, parser).getroottree()
    except etree.XMLSyntaxError as error:
        raise MetadataError(f"the XMP is not well-formed XML: {error.msg}") from error
    if tree.docinfo.doctype:
        raise MetadataError("the XMP has a document type declaration, which XMP forbids")
    return tree


def _repair_packets(data: bytes) -> bytes | None:
    """Return the complete packets in `data` inside one element that declares every prefix. None if one is truncated.

    The result is still parsed strictly. A recovering parser would return a part of a truncated keyword list.
    """
    data = data.translate(None, _CONTROL_BYTES)
    packets, position = [], 0
    while start := _PACKET_START.search(data, position):
        end_tag = b"</%b>" % start[1]
        if (end := data.find(end_tag, start.end())) < 0:
            return None
        position = end + len(end_tag)
        packets.append(data[start.start() : position])
    prefixes = {prefix.decode() for prefix in set(_PREFIXED_NAME.findall(data))} - {"xml", "xmlns"}
    if not packets or len(prefixes) > _MAX_PREFIX_COUNT or b"<!DOCTYPE" in data:
        return None
    declarations = "".join(
        f' xmlns:{prefix}="{_CUSTOMARY_NAMESPACES.get(prefix, f"urn:undeclared:{prefix}")}"'
        for prefix in sorted(prefixes)
    )
    return b"<packets%b>%b</packets>" % (declarations.encode(), b"".join(packets))


def _parse_coordinate(text: str) -> float | None:
    match = _COORDINATE.fullmatch(text)
    return compute_degrees([float(part) for part in match[1].split(",")], match[2]) if match else None


def _parse_categories(text: str) -> Iterator[Keyword]:
    """Yield the path of each assigned category in ACDSee's tree, which is XML inside the property's text.

    ACDSee does not always escape the names, so the tags are matched without an XML parser.
    """
    levels: list[Keyword] = []
    for is_closing, attributes, name in re.findall(r"<(/?)Category\b([^<>]*)>([^<]*)", text):
        if is_closing or attributes.endswith("/"):
            del levels[len(levels) - bool(is_closing) :]
        elif len(levels) < MAX_LABEL_LENGTH:
            levels.append(make_flat_keyword(_ENTITY.sub(lambda entity: unescape(entity[0]), name)))
            if "1" in attributes and levels[-1]:
                yield sum(levels, ())


def _fold_joined(paths: list[Keyword], separator: str) -> set[Keyword]:
    """Return each path as the folded flat keyword that joining its levels with `separator` gives."""
    return {fold_keyword(make_flat_keyword(separator.join(path))) for path in paths}


def _remove_darktable_tags(paths: list[Keyword], names: list[Keyword]) -> KeywordSet:
    """darktable stores its internal state as keywords under `darktable`, and copies each level into the flat list."""
    names = [name for name in names if not name[0].startswith("darktable|")]
    internal_levels = {level for path in paths if path[:1] == ("darktable",) for level in path}
    paths = [path for path in paths if path[:1] != ("darktable",)]
    internal_levels -= {level for path in paths for level in path}
    return KeywordSet(paths, (name for name in names if name[0] not in internal_levels))


EMPTY_PACKET = b"""<?xpacket begin="\xef\xbb\xbf" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="tagloom">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
"""
