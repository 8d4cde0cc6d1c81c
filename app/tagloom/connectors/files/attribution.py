"""Which keywords of one file are tagloom's, and which of its labels the user has removed from that file."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tagloom.connectors.files.marker import ProvenanceMarker, get_toolkit
from tagloom.connectors.files.provenance import FileRecord
from tagloom.errors import MetadataError, TagloomError
from tagloom.images import escape_path
from tagloom.images.files import open_file
from tagloom.limits import MAX_XML_BYTES
from tagloom.metadata.fields import Keyword, KeywordSet, fold_keyword, make_flat_keyword, split_levels
from tagloom.metadata.xmp import EMPTY_PACKET, HIERARCHY, MIRRORED, SUBJECT, TAGS_LIST, XmpDocument, XmpField

DARKTABLE = "{http://darktable.sf.net/}"
_DERIVED_FROM = "{http://ns.adobe.com/xap/1.0/mm/}DerivedFrom"

# One keyword that equals a recorded label can be the user's own choice of the same word. Two are no coincidence.
_MIN_MATCHING_LABELS = 2


@dataclass(frozen=True)
class MetadataFile:
    """A sidecar, or the metadata embedded in an image file.

    Attributes:
        path: The file.
        suffix: What follows the photo's stem in its name, such as `.jpg.xmp` or `.jpg`. A rename keeps it.
        xmp: The parsed XMP; an empty document if there is none.
        keywords: The keywords of all its fields.
        data: The bytes of a sidecar. None for an image, and for a sidecar that does not exist yet.
        marker: tagloom's marker in `xmp`.
        provenance: `marker` or, where an editor dropped it, the library's record. It lists only `labels`.
        written: The items of `keywords` that tagloom provably wrote, or that a tool derived from those.
        deleted: The items of `keywords` that the user deleted from the one field that their tool edits.
        removed: The labels that the user has removed from this file since tagloom last wrote it.
        lost: The labels that have disappeared from this file without evidence that the user removed them.
    """

    path: Path
    suffix: str
    xmp: XmpDocument
    keywords: KeywordSet
    data: bytes | None = None
    marker: ProvenanceMarker | None = None
    provenance: ProvenanceMarker | None = None
    written: KeywordSet = field(default_factory=KeywordSet)
    deleted: KeywordSet = field(default_factory=KeywordSet)
    removed: KeywordSet = field(default_factory=KeywordSet)
    lost: KeywordSet = field(default_factory=KeywordSet)

    @property
    def is_sidecar(self) -> bool:
        return self.suffix.endswith(".xmp")

    @property
    def is_darktable_duplicate(self) -> bool:
        return self.suffix.removeprefix("raw").startswith("_")

    @cached_property
    def is_saved_by_darktable(self) -> bool:
        """Whether darktable has saved this sidecar or exported this image, with the keywords of its database."""
        if any(self.xmp.get_values(f"{DARKTABLE}xmp_version")):
            return True
        return not self.is_sidecar and "Exiv2" in get_toolkit(self.xmp) and any(self.xmp.get_values(_DERIVED_FROM))

    @property
    def is_darktable_sidecar(self) -> bool:
        return self.is_sidecar and self.is_saved_by_darktable

    @property
    def is_saved_by_xmp_core(self) -> bool:
        """Whether Exiv2 (darktable, digiKam) or Adobe's toolkit last serialized the file. Both are named XMP Core."""
        return "XMP Core" in get_toolkit(self.xmp)

    @property
    def is_saved_from_catalog(self) -> bool:
        """Whether darktable, digiKam or Lightroom has rewritten the file since tagloom wrote its marker.

        tagloom gives the marker an `rdf:Description` of its own. Exiv2 and Adobe's toolkit merge all of them into one.
        """
        return bool(self.marker) and self.is_saved_by_xmp_core and len(self.xmp.get_descriptions()) == 1

    @cached_property
    def labels(self) -> KeywordSet:
        """The labels that tagloom provably wrote and that are still in this file."""
        return self.provenance.added if self.provenance else KeywordSet()

    @property
    def carried(self) -> KeywordSet | None:
        """The user's keywords as last copied into this sidecar; None if it has keywords of its own."""
        return self.provenance.carried if self.provenance and self.is_sidecar else None

    @cached_property
    def other_keywords(self) -> KeywordSet:
        """The keywords that tagloom must preserve: all but `written` and `deleted`."""
        if not self.written and not self.deleted:
            return self.keywords
        return subtract_keywords(self.keywords, self.written | self.deleted)

    @property
    def other_deleted(self) -> KeywordSet:
        """The keywords in `deleted` that tagloom did not write."""
        return self.deleted - self.written

    @property
    def has_own_keywords(self) -> bool:
        """Whether the user's keywords in this file are not copies. Those in `deleted` count too."""
        return self.carried is None and bool(self.other_keywords or self.other_deleted)

    @property
    def deleted_copies(self) -> KeywordSet:
        """The keywords that tagloom copied into this sidecar and that the user then deleted from it."""
        return (self.carried or KeywordSet()) - (self.keywords - self.deleted)

    @property
    def list_only_keywords(self) -> KeywordSet:
        """The keywords that are only in `digiKam:TagsList`, as Immich adds them."""
        listed = self.get_field_keywords(TAGS_LIST)
        return listed and listed - self.get_field_keywords(SUBJECT) - self.get_mirrored_keywords(TAGS_LIST)

    def get_change_time(self) -> int:
        """Return the time in nanoseconds after which the content has not changed.

        For an image this is the inode's change time, since metadata editors often preserve its modification time.
        """
        with suppress(OSError):
            status = self.path.stat()
            return status.st_mtime_ns if self.is_sidecar else max(status.st_mtime_ns, status.st_ctime_ns)
        return 0

    def get_field_keywords(self, keyword_field: XmpField) -> KeywordSet:
        """Return all the items of one field, mirrored ones included, spelled as in `keywords`."""
        return self._parse_items(keyword_field, self.xmp.get_values(keyword_field.tag))

    def get_mirrored_keywords(self, keyword_field: XmpField) -> KeywordSet:
        """Return the items that tagloom mirrored into one field, whether or not they are still there."""
        prefix = f"{keyword_field.name}:"
        items = (text for text in self.xmp.get_values(MIRRORED.tag) if text.startswith(prefix))
        return self._parse_items(keyword_field, (text.removeprefix(prefix) for text in items))

    def _parse_items(self, keyword_field: XmpField, texts: Iterable[str]) -> KeywordSet:
        if not (texts := list(texts)):
            return KeywordSet()
        # `AC/DC` in digiKam's list is one name if another field says so.
        known = {fold_keyword(make_flat_keyword(keyword_field.format_keyword(item))): item for item in self.keywords}
        return KeywordSet(
            known.get(fold_keyword(make_flat_keyword(text))) or keyword_field.parse(text) for text in texts
        )


def read_sidecar(path: Path, suffix: str) -> MetadataFile:
    """Read a sidecar, repairing it in memory if necessary. Raises `MetadataError` if it is unreadable."""
    try:
        with open_file(path) as stream:
            data = stream.read(min(path.stat().st_size, MAX_XML_BYTES) + 1)
        xmp = XmpDocument(data or EMPTY_PACKET, repair=True)
    except TagloomError as error:
        raise MetadataError(f"its sidecar {escape_path(path.name)}: {error}") from error
    return MetadataFile(path, suffix, xmp, xmp.get_keywords(), data, ProvenanceMarker.read(xmp))


def subtract_keywords(keywords: KeywordSet, other: KeywordSet) -> KeywordSet:
    """Return `keywords` without `other`. Unlike `-`, this keeps a path whose leaf is only a flat item of `other`."""
    if not keywords or not other:
        return keywords
    keys = set(map(fold_keyword, other))
    return KeywordSet(
        keyword
        for keyword in keywords
        if (keyword not in other if len(keyword) == 1 else fold_keyword(keyword) not in keys)
    )


def split_at_commas(label: Keyword) -> list[Keyword]:
    """Return the keywords that darktable makes of `label`; none if it has no comma. It may keep only the first."""
    text = "|".join(label)
    return [part for part in map(split_levels, text.split(",")) if part] if "," in text else []


def get_truncations(labels: KeywordSet) -> KeywordSet:
    """Return the part before the first comma of each of `labels` that has one, which darktable may keep alone."""
    return KeywordSet(part for label in labels for part in split_at_commas(label)[:1])


def get_parent_levels(keywords: Iterable[Keyword]) -> KeywordSet:
    """Return every level but the leaf of `keywords`, as the flat keywords that darktable and Lightroom add."""
    return KeywordSet((level,) for keyword in keywords for level in keyword[:-1])


def derive_keywords(labels: KeywordSet) -> KeywordSet:
    """Return all the keywords that a photo tool can derive from `labels`."""
    parts = [part for label in labels for part in split_at_commas(label)]
    return KeywordSet(parts, get_parent_levels([*labels, *parts]))


def find_present_labels(file: MetadataFile, labels: KeywordSet) -> KeywordSet:
    """Return those of `labels` that `file` has, whole or as darktable truncates them."""
    if not file.is_saved_by_darktable:
        return labels & file.keywords
    return KeywordSet(
        label
        for label in labels
        if label in file.keywords or any(part in file.keywords for part in split_at_commas(label)[:1])
    )


def find_written_keywords(file: MetadataFile, labels: KeywordSet, protected: KeywordSet | None = None) -> KeywordSet:
    """Return the items of `file.keywords` that are `labels` or derived from them. `protected` are never derived."""
    if not labels:
        return labels
    parts = KeywordSet(part for label in labels for part in split_at_commas(label) if file.is_saved_by_darktable)
    parts = subtract_keywords(parts, protected or KeywordSet())
    remaining = subtract_keywords(file.keywords, labels | parts)

    adds_parents = file.is_saved_by_darktable or file.is_saved_by_xmp_core
    parents: list[Keyword] = []
    for label in [*labels, *parts]:
        levels = get_parent_levels([label])
        if adds_parents or len(levels & remaining) == len(levels) >= _MIN_MATCHING_LABELS:
            parents += levels
    if parents:
        # A keyword that the user assigned in such a tool is also an item of a hierarchical field.
        assigned = [
            tree.parse(text) for tree in (HIERARCHY, TAGS_LIST) for text in file.xmp.get_unmirrored_values(tree)
        ]
        user_levels = KeywordSet((item for item in assigned if len(item) == 1), get_parent_levels(remaining))
        remaining = subtract_keywords(remaining, KeywordSet(parents) - user_levels - (protected or KeywordSet()))
    return subtract_keywords(file.keywords, remaining)


def has_matching_labels(file: MetadataFile, labels: KeywordSet, *, is_recorded: bool) -> bool:
    """Return whether a file without a marker shows that it descends from one to which tagloom wrote `labels`.

    Args:
        file: The file.
        labels: The labels in the library's record.
        is_recorded: Whether the record is of this very file, so that a single label suffices if it is the only one.
    """
    count = len(find_present_labels(file, labels))
    is_toolkit_tagloom = get_toolkit(file.xmp) == "tagloom" and file.is_sidecar
    return count >= _MIN_MATCHING_LABELS or (
        count > 0 and (is_toolkit_tagloom or (is_recorded and count == len(labels)))
    )


def attribute_keywords(
    file: MetadataFile, provenance: ProvenanceMarker | None, record: FileRecord, retyped: KeywordSet | None = None
) -> MetadataFile:
    """Return `file` with its `provenance`, `written`, `deleted`, `removed` and `lost` filled in.

    Args:
        file: The file as read.
        provenance: Its marker, or a record that provably describes it; None if there is neither.
        record: The library's last observation of the file.
        retyped: The labels that the user has removed and then typed again, perhaps into fewer fields.
    """
    unlisted = _find_unlisted_keywords(file, record, has_provenance=provenance is not None) - (retyped or KeywordSet())
    if provenance is None:
        return replace(file, deleted=unlisted)
    added = provenance.added
    deleted = unlisted | _find_unassigned_labels(file, added)
    deleted_labels = deleted and find_present_labels(replace(file, keywords=deleted), added)
    present = find_present_labels(file, added) - deleted_labels
    lost = _find_unread_labels(file, provenance, present, unlisted) - record.confirmed
    # A lost label that another field still has stays in the marker, so that it remains tagloom's there.
    remaining = present | (lost & deleted_labels)
    return replace(
        file,
        provenance=replace(
            provenance, batches=tuple(filter(None, (batch & remaining for batch in provenance.batches)))
        ),
        written=find_written_keywords(file, added, provenance.preexisting | (provenance.carried or KeywordSet())),
        deleted=deleted - lost - get_truncations(lost),
        removed=added - present - lost,
        lost=lost,
    )


def _find_unlisted_keywords(file: MetadataFile, record: FileRecord, *, has_provenance: bool) -> KeywordSet:
    """Return the keywords that are gone from a sidecar's `digiKam:TagsList` and remain in another field."""
    if not (file.is_sidecar and (has_provenance or record.tags_list)):
        return KeywordSet()
    # The record of another revision may list items that tagloom itself has since taken out of the field.
    is_current = not file.marker or file.marker.revision == record.revision
    expected = file.get_mirrored_keywords(TAGS_LIST) | (record.tags_list if is_current else KeywordSet())
    is_marker_dropped = not file.marker and (has_provenance or bool(record.revision))
    return _find_deleted(file, TAGS_LIST, expected, is_marker_dropped=is_marker_dropped)


def _find_unassigned_labels(file: MetadataFile, labels: KeywordSet) -> KeywordSet:
    """Return those of `labels` that are gone from `dc:subject`, even in truncated form, and remain in another field."""
    gone = _find_deleted(file, SUBJECT, find_present_labels(file, labels), is_marker_dropped=not file.marker)
    return gone and gone - find_present_labels(replace(file, keywords=file.get_field_keywords(SUBJECT)), gone)


def _find_unread_labels(
    file: MetadataFile, provenance: ProvenanceMarker, present: KeywordSet, unlisted: KeywordSet
) -> KeywordSet:
    """Return the missing labels that a tool may have dropped unread, by writing the keywords of its database.

    It has read a label if it kept one from the same or a later write.
    """
    last_read = max((index for index, batch in enumerate(provenance.batches) if batch & present), default=-1)
    unread = KeywordSet(*provenance.batches[last_read + 1 :])
    if not unread or file.is_saved_by_darktable or file.is_saved_from_catalog or not file.marker:
        return unread
    # Immich rewrites TagsList when the user edits any tag, so another change there explains the loss.
    return unread & unlisted if (unlisted | file.list_only_keywords) - provenance.added else KeywordSet()


def _find_deleted(
    file: MetadataFile, keyword_field: XmpField, expected: KeywordSet, *, is_marker_dropped: bool
) -> KeywordSet:
    """Return those of `expected` that are gone from `keyword_field` and remain in another field."""
    if not expected:
        return expected
    current = file.get_field_keywords(keyword_field)
    # Deleting the last item deletes the field. Otherwise an editor dropped a field that it does not know.
    if not current and (len(expected) > 1 or is_marker_dropped):
        return KeywordSet()
    return (file.keywords & expected) - current
