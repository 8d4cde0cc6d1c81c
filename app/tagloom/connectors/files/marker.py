"""The marker that tagloom puts in the XMP of each file that it writes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Self
from urllib.parse import unquote

from tagloom.metadata.fields import KeywordSet, split_levels
from tagloom.metadata.xmp import NAMESPACE, RDF, XmpDocument, XmpField, get_item_text

_ADDED, _REMOVED, _CARRIED, _PREEXISTING, _COPIED, _SOURCES = (
    XmpField("tagloom", NAMESPACE, name) for name in ("Added", "Removed", "Carried", "Preexisting", "Copied", "Sources")
)
_BATCH_SIZES, _FOLLOWS, _CREATED, _PHOTO, _REVISION, _LIBRARY = (
    XmpField("tagloom", NAMESPACE, name, container=None)
    for name in ("BatchSizes", "Follows", "Created", "Photo", "Revision", "Library")
)


@dataclass(frozen=True, slots=True)
class ProvenanceMarker:
    """What tagloom changed in one file. It is stored in that file's XMP, so it follows copies and renames.

    Attributes:
        batches: The labels that tagloom added, one set for each `write`, oldest first.
        removed: The labels that the user removed from this photo.
        preexisting: The user's keywords that equal a parent level or a comma-separated part of an added label.
        carried: The user's keywords as last copied into this file; None if the file had keywords of its own.
        copied: Property name -> digest of the value last copied into this file; None unless tagloom created it.
        sources: The suffixes of the other sidecars that `carried` and `copied` came from.
        identity: The identity of the photo; None in format 1.
        revision: When the marker was written, in nanoseconds since 1970; 0 in format 1.
        library: The path of the model directory that holds the photo's record.
    """

    batches: tuple[KeywordSet, ...] = ()
    removed: KeywordSet = field(default_factory=KeywordSet)
    preexisting: KeywordSet = field(default_factory=KeywordSet)
    carried: KeywordSet | None = None
    copied: Mapping[str, str] | None = None
    sources: tuple[str, ...] = ()
    identity: str | None = None
    revision: int = 0
    library: str | None = None

    @property
    def added(self) -> KeywordSet:
        """The labels of all batches."""
        return self.batches[0] if len(self.batches) == 1 else KeywordSet(*self.batches)

    @classmethod
    def read(cls, xmp: XmpDocument) -> Self | None:
        """Return the marker in `xmp`, or None if it has none."""
        if not (values := _read_marker_values(xmp)):
            return None

        def get_text(marker_field: XmpField) -> str | None:
            return next(iter(values[marker_field.tag]), None)

        def get_integers(marker_field: XmpField) -> list[int]:
            return [int(text) for text in (get_text(marker_field) or "").split() if text.isdecimal() and len(text) < 20]

        def get_keywords(marker_field: XmpField) -> list[tuple[str, ...]]:
            return [tuple(map(unquote, split_levels(text))) for text in values[marker_field.tag]]

        added = iter(get_keywords(_ADDED))
        batches = [KeywordSet(islice(added, min(size, 2**31))) for size in get_integers(_BATCH_SIZES)]
        follows, revision = get_text(_FOLLOWS) == "True", next(iter(get_integers(_REVISION)), 0)
        # Format 1 has no `Created`. The toolkit name shows that tagloom created the file and nobody rewrote it.
        is_created = get_text(_CREATED) == "True" or (not revision and follows and get_toolkit(xmp) == "tagloom")
        copied = {name: digest for digest, _, name in (text.partition(" ") for text in values[_COPIED.tag])}
        marker = cls(
            tuple(filter(None, [*batches, KeywordSet(added)])),
            KeywordSet(get_keywords(_REMOVED)),
            KeywordSet(get_keywords(_PREEXISTING)),
            KeywordSet(get_keywords(_CARRIED)) if follows else None,
            copied if is_created else None,
            tuple(values[_SOURCES.tag]),
            get_text(_PHOTO),
            revision,
            get_text(_LIBRARY),
        )
        return marker if marker.batches or marker.removed or follows or revision or marker.library else None

    def to_properties(self) -> dict[XmpField, list[str]]:
        """Return the items of each XMP property. An empty list means that the property is absent."""
        sizes = " ".join(str(len(batch)) for batch in self.batches[:-1])
        simple_values = {
            _BATCH_SIZES: sizes,
            _FOLLOWS: self.carried is not None and "True",
            _CREATED: self.copied is not None and "True",
            _PHOTO: self.identity,
            _REVISION: self.revision and str(self.revision),
            _LIBRARY: self.library,
        }
        return {
            _ADDED: [text for batch in self.batches for text in _format_keywords(batch)],
            _REMOVED: _format_keywords(self.removed),
            _PREEXISTING: _format_keywords(self.preexisting),
            _CARRIED: _format_keywords(self.carried or KeywordSet()),
            _COPIED: [f"{digest} {name}" for name, digest in sorted((self.copied or {}).items())],
            _SOURCES: list(self.sources),
        } | {marker_field: [value] if value else [] for marker_field, value in simple_values.items()}


def _read_marker_values(xmp: XmpDocument) -> defaultdict[str, list[str]]:
    """Return the items of each property in tagloom's namespace, in one pass over `xmp`."""
    prefix = f"{{{NAMESPACE}}}"
    values: defaultdict[str, list[str]] = defaultdict(list)
    for description in xmp.get_descriptions():
        for name, value in description.items():
            if name.startswith(prefix):
                values[name].append(value)
        for element in description.iterchildren(f"{prefix}*"):
            values[str(element.tag)] += map(get_item_text, list(element.iter(f"{RDF}li")) or [element])
    return values


def get_toolkit(xmp: XmpDocument) -> str:
    """Return `x:xmptk`, the name of the library that last serialized the document."""
    return xmp.tree.getroot().get("{adobe:ns:meta/}xmptk", "")


def _format_keywords(keywords: KeywordSet) -> list[str]:
    return ["|".join(level.replace("%", "%25").replace("|", "%7C") for level in keyword) for keyword in keywords]
