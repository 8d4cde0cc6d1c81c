"""Editing the keywords and properties of an XMP document, while the rest keeps its bytes."""

import re
from collections.abc import Callable, Iterable
from copy import deepcopy

from lxml import etree

from tagloom.connectors.files.attribution import subtract_keywords
from tagloom.connectors.files.marker import ProvenanceMarker
from tagloom.metadata.fields import Keyword, KeywordSet, fold_keyword, make_flat_keyword
from tagloom.metadata.xmp import (
    ACDSEE_CATEGORIES,
    EMPTY_PACKET,
    HIERARCHY,
    MIRRORED,
    NAMESPACE,
    RDF,
    SUBJECT,
    TAGS_LIST,
    WINDOWS_FIELDS,
    Element,
    XmpDocument,
    XmpField,
    get_item_text,
)

HIERARCHICAL_FIELDS = (HIERARCHY, TAGS_LIST)

# digiKam repeats every keyword, tagloom's labels included, in these fields, and falls back on them.
_SECONDARY_FIELDS = (
    *WINDOWS_FIELDS,
    XmpField("mediapro", "http://ns.iview-multimedia.com/mediapro/1.0/", "CatalogSets", separator="|"),
)
ARRAY_TAGS = tuple(RDF + name for name in ("Bag", "Seq", "Alt"))
# A comment, a CDATA section, a processing instruction, a tag (an empty pair counts as one), or text.
_TOKEN = re.compile(
    rb"""<!--.*?-->|<!\[CDATA\[.*?]]>|<\?.*?\?>|</[^>]*>|<(?:[^>"']|"[^"]*"|'[^']*')*+>(?:(?<!/>)</[^>]*>)?|[^<]+""",
    re.DOTALL,
)


class XmpEditor:
    """An XMP document being edited.

    A keyword is stored in `dc:subject` and, if it has levels, in `lr:hierarchicalSubject`. Tools read only the first
    hierarchical field that they find, so it is also mirrored into each one that exists. `tagloom:Mirrored` lists those
    copies, which do not count as keywords of their own.

    Args:
        data: The document, or None for a new one. It must parse without repair, or `MetadataError` is raised.
    """

    def __init__(self, data: bytes | None) -> None:
        self._data = data or EMPTY_PACKET
        self.xmp = XmpDocument(self._data)
        self._normalized = etree.tostring(self.xmp.tree.getroot(), encoding="UTF-8", xml_declaration=False)
        self._mirrored = list(self.xmp.get_values(MIRRORED.tag))
        self.is_modified = False

    def has_items(self, field: XmpField) -> bool:
        """Return whether `field` has an item that is not blank."""
        return any(map(make_flat_keyword, self.xmp.get_values(field.tag)))

    def get_stored_keywords(self, field: XmpField) -> KeywordSet:
        """Return the items of `field` that are not mirrored."""
        mirrored = set(self._mirrored)
        return KeywordSet(
            field.parse(text) for text in self.xmp.get_values(field.tag) if f"{field.name}:{text}" not in mirrored
        )

    def add_keywords(self, keywords: KeywordSet) -> None:
        """Add `keywords` to the flat field and to each hierarchical field that exists or that a path requires."""
        self._extend_field(SUBJECT, keywords)
        self._extend_field(HIERARCHY, (keyword for keyword in keywords if len(keyword) > 1))
        for field in filter(self.has_items, HIERARCHICAL_FIELDS):
            self.mirror_keywords(field, keywords)

    def mirror_keywords(self, field: XmpField, keywords: KeywordSet) -> None:
        """Copy those of `keywords` that the hierarchical `field` lacks into it, creating it if necessary."""
        items = (f"{field.name}:{text}" for text in self._extend_field(field, keywords))
        self._mirrored = list(dict.fromkeys([*self._mirrored, *items]))

    def remove_keywords(self, keywords: KeywordSet) -> None:
        """Remove exactly `keywords`. A leaf stays in the flat field if a remaining path ends in it."""
        if not keywords:
            return
        for field in (*HIERARCHICAL_FIELDS, *_SECONDARY_FIELDS):
            keys = {_fold_item(field, field.format_keyword(keyword)) for keyword in keywords}
            self._remove_items(field, lambda text, field=field, keys=keys: _fold_item(field, text) in keys)  # type: ignore[misc]
        remaining = {
            fold_keyword(item[-1:]) for field in HIERARCHICAL_FIELDS for item in self.get_stored_keywords(field)
        }
        leaves = {fold_keyword(keyword[-1:]) for keyword in keywords} - remaining
        self._remove_items(SUBJECT, lambda text: _fold_item(SUBJECT, text) in leaves)
        self._remove_categories(keywords)

    def prune_mirrors(self, field: XmpField, keywords: KeywordSet, deleted: KeywordSet) -> None:
        """Remove the mirrored items of `field` that are not among `keywords`.

        `deleted` are listed in `tagloom:Mirrored`, as the evidence that the user deleted them from `field`.
        """
        prefix = f"{field.name}:"
        keys = {_fold_item(field, field.format_keyword(keyword)) for keyword in keywords}
        stale = {item for item in self._mirrored if item.startswith(prefix)}
        stale = {item for item in stale if _fold_item(field, item.removeprefix(prefix)) not in keys}
        self._remove_items(field, lambda text: prefix + text in stale)
        current = {prefix + text for text in self.xmp.get_values(field.tag)}
        self._mirrored = [item for item in self._mirrored if not item.startswith(prefix) or item in current]
        self._mirrored += [prefix + field.format_keyword(keyword) for keyword in deleted]

    def replace_keywords(self, current: KeywordSet, expected: KeywordSet) -> None:
        """Turn the keywords `current` into `expected`, and leave all others."""
        obsolete = subtract_keywords(current, expected)
        self.remove_keywords(obsolete)
        self.add_keywords(subtract_keywords(expected, subtract_keywords(current, obsolete)))

    def set_marker(self, marker: ProvenanceMarker | None) -> None:
        """Replace tagloom's properties with `marker` and the list of mirrored items, or remove them all."""
        for description in self.xmp.get_descriptions():
            for tag in [*description.attrib, *(child.tag for child in description)]:
                if isinstance(tag, str) and tag.startswith(f"{{{NAMESPACE}}}"):
                    self.remove_property(tag)
        for field, texts in (marker.to_properties() | {MIRRORED: self._mirrored} if marker else {}).items():
            if field.container:
                self._append_items(field, texts)
            elif texts:
                self._create_property(field).text = texts[0]

    def set_property(self, element: Element) -> None:
        """Add a copy of the top-level property `element`, in place of the one of that name."""
        name = etree.QName(element)
        self.remove_property(name.text)
        field = XmpField(element.prefix or "ns", name.namespace or "", name.localname)
        placeholder, copy = self._create_property(field), deepcopy(element)
        copy.tail = placeholder.tail
        if (description := placeholder.getparent()) is not None:
            description.replace(placeholder, copy)

    def remove_property(self, tag: str) -> None:
        """Remove the top-level property `tag`, and a description that this leaves empty."""
        for description in self.xmp.get_descriptions():
            elements = description.findall(tag)
            for element in elements:
                _remove_element(element)
            if description.attrib.pop(tag, None) is not None or elements:
                self.is_modified = True
                if _is_empty(description):
                    _remove_element(description)

    def is_empty(self) -> bool:
        """Return whether the document has no property."""
        return all(map(_is_empty, self.xmp.get_descriptions()))

    def serialize(self) -> bytes:
        """Return the document. What was not edited keeps its original spelling: quotes, line breaks and escapes."""
        root = self.xmp.tree.getroot()
        body = etree.tostring(root, encoding="UTF-8", xml_declaration=False)
        if (restored := self._restore_spelling(body)) is not None:
            return restored
        nodes = [*reversed(list(root.itersiblings(preceding=True))), root, *root.itersiblings()]
        return b"".join(etree.tostring(node, encoding="UTF-8", xml_declaration=False) + b"\n" for node in nodes)

    def _restore_spelling(self, body: bytes) -> bytes | None:
        """Replace each token of lxml's `body` by its source text. None if the source is not UTF-8."""
        source, normalized = _TOKEN.findall(self._data), _TOKEN.findall(self._normalized)
        start = next((index for index, token in enumerate(source) if re.match(rb"<[^?!]", token)), 0)
        spellings = dict(zip(normalized, source[start:], strict=False))
        newline = b"\r\n" if b"\r\n" in self._data else b"\n"
        tokens = [spellings.get(token) or token.replace(b"\n", newline) for token in _TOKEN.findall(body)]
        restored = b"".join([*source[:start], *tokens, *source[start + len(normalized) :]])
        try:
            parser = etree.XMLParser(resolve_entities=False, huge_tree=True, strip_cdata=False)
            reparsed = etree.tostring(etree.fromstring(restored, parser), encoding="UTF-8", xml_declaration=False)
        except etree.XMLSyntaxError:
            return None
        return restored if reparsed == body else None

    def _extend_field(self, field: XmpField, keywords: Iterable[Keyword]) -> list[str]:
        """Append those of `keywords` that `field` lacks, and return them as they are spelled there."""
        keys = {_fold_item(field, text) for text in self.xmp.get_values(field.tag)}
        spellings = {_fold_item(field, text): text for text in map(field.format_keyword, keywords)}
        texts = [text for key, text in spellings.items() if key and key not in keys]
        self._append_items(field, texts)
        return texts

    def _append_items(self, field: XmpField, texts: list[str]) -> None:
        if not texts:
            return
        self.is_modified = True
        arrays = (array for old in self.xmp.find_properties(field.tag) for array in old.iterchildren(*ARRAY_TAGS))
        if (array := next(arrays, None)) is None:
            # A single keyword may be stored as a simple value. It becomes the array's first item.
            texts = [*filter(make_flat_keyword, self.xmp.get_values(field.tag)), *texts]
            self.remove_property(field.tag)
            array = _append_element(self._create_property(field), f"{RDF}{field.container}")
        for text in texts:
            _append_element(array, f"{RDF}li").text = text

    def _remove_items(self, field: XmpField, is_removed: Callable[[str], bool]) -> None:
        if not any(map(is_removed, texts := list(self.xmp.get_values(field.tag)))):
            return
        self.is_modified = True
        if all(map(is_removed, texts)):
            self.remove_property(field.tag)
        for element in self.xmp.find_properties(field.tag):
            for item in list(element.iter(f"{RDF}li")):
                if is_removed(get_item_text(item)):
                    _remove_element(item)

    def _remove_categories(self, keywords: KeywordSet) -> None:
        """Remove `keywords` from ACDSee's categories: an XML tree of its own, stored as text."""
        text = next(self.xmp.get_values(ACDSEE_CATEGORIES.tag), "")
        try:
            root = etree.fromstring(text.encode(), etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError:
            return
        keys, is_changed = set(map(fold_keyword, keywords)), False
        for category in list(root.iter("Category")):
            path = [node.text or "" for node in (category, *category.iterancestors("Category"))]
            if category.get("Assigned") == "1" and fold_keyword(tuple(reversed(path))) in keys:
                category.set("Assigned", "0")
                is_changed = True
        if is_changed:
            for category in reversed(list(root.iter("Category"))):
                if category.get("Assigned") == "0" and len(category) == 0:
                    _remove_element(category, keep_parent_text=True)
            self.remove_property(ACDSEE_CATEGORIES.tag)
            if len(root):
                self._create_property(ACDSEE_CATEGORIES).text = etree.tostring(root, encoding="unicode")

    def _create_property(self, field: XmpField) -> Element:
        """Append an empty property to the description that has others of its namespace, or to a new one."""
        self.is_modified = True
        descriptions = self.xmp.get_descriptions()
        parent = next((other for other in descriptions if other.find(f"{{{field.namespace}}}*") is not None), None)
        if parent is None:
            parent = _append_element(self.xmp.rdf, f"{RDF}Description", {field.prefix: field.namespace})
            parent.set(f"{RDF}about", descriptions[0].get(f"{RDF}about", "") if descriptions else "")
        return _append_element(parent, field.tag)


def _fold_item(field: XmpField, text: str) -> Keyword:
    return fold_keyword(field.parse(text))


def _is_empty(description: Element) -> bool:
    return len(description) == 0 and set(description.attrib) <= {f"{RDF}about"}


def _append_element(parent: Element, tag: str, namespaces: dict[str, str] | None = None) -> Element:
    """Append a child on a line of its own."""
    indentation = "\n" + " " * sum(1 for _ in parent.iterancestors())
    if len(parent):
        tail, parent[-1].tail = parent[-1].tail, parent.text
    else:
        # A parsed element that was empty gets no white space before its end tag, so that it can become empty again.
        tail = indentation if parent.sourceline is None else parent.text
        parent.text = indentation + " "
    element = etree.SubElement(parent, tag, nsmap=namespaces)
    element.tail = tail
    return element


def _remove_element(element: Element, *, keep_parent_text: bool = False) -> None:
    """Remove an element with its line, which reverses `_append_element`."""
    parent, previous = element.getparent(), element.getprevious()
    if parent is None:
        return
    if previous is not None:
        previous.tail = element.tail
    elif not keep_parent_text:
        parent.text = element.tail
    parent.remove(element)
