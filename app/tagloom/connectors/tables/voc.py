"""Pascal VOC: an XML file for each image. Its object names are a complete list, so they are concepts."""

from pathlib import Path

from tagloom.connectors.label_lists import decode_text, read_small_file
from tagloom.errors import SourceError
from tagloom.labels import Label
from tagloom.limits import MAX_XML_BYTES
from tagloom.metadata.fields import KeywordSet, make_flat_keyword


def read_voc_labels(path: Path, encoding: str | None) -> tuple[Label, ...]:
    """Return the classes of the objects in the file at `path`. Another program's XML file has none."""
    from lxml import etree

    data = read_small_file(path, MAX_XML_BYTES)
    if b"<annotation" not in data.replace(b"\0", b""):
        return ()
    # A file declares its encoding, unless labelImg wrote it in the code page of Windows.
    if is_undeclared := not data.lstrip(b"\xef\xbb\xbf").startswith((b"<?xml", b"\xff\xfe", b"\xfe\xff")):
        data = decode_text(data, encoding).encode()
    parser = etree.XMLParser(resolve_entities=False, no_network=True, encoding="utf-8" if is_undeclared else None)
    try:
        root = etree.fromstring(data.strip() if is_undeclared else data, parser)
    except etree.XMLSyntaxError as error:
        raise SourceError(f"it is not well-formed XML: {error.msg}") from error
    # Only an object's own name: its parts, such as a hand, are not annotated on every image.
    names = [element.text or "" for element in root.iterfind("object/name")] if root.tag == "annotation" else []
    return KeywordSet(map(make_flat_keyword, names)).to_labels("concept")
