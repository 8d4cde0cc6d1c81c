"""How to make a change of labels in the files of one photo. Nothing here modifies a file."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from tagloom.connectors.files.attribution import (
    MetadataFile,
    derive_keywords,
    find_written_keywords,
    get_parent_levels,
    get_truncations,
    subtract_keywords,
)
from tagloom.connectors.files.copied_properties import find_edits, merge_properties
from tagloom.connectors.files.exiftool_writer import EMBEDDABLE_SUFFIXES, find_embedding_obstacle
from tagloom.connectors.files.keywords import PhotoKeywords, get_file_suffix
from tagloom.connectors.files.marker import ProvenanceMarker
from tagloom.connectors.files.photo_tools import TOOLS, PhotoTool, select_sidecars
from tagloom.connectors.files.xmp_editor import HIERARCHICAL_FIELDS, XmpEditor
from tagloom.connectors.target import TagChange, TagEdit, TargetOptions
from tagloom.errors import MetadataError
from tagloom.images import escape_path
from tagloom.images.containers import read_metadata_blocks
from tagloom.metadata.embedded import parse_metadata_blocks
from tagloom.metadata.fields import KeywordSet
from tagloom.metadata.xmp import EMPTY_PACKET, HIERARCHY, SUBJECT, TAGS_LIST, XmpDocument, XmpField

_MERGING_TOOLS = [tool for tool in TOOLS.values() if tool.merges_image]


@dataclass(frozen=True, slots=True)
class FileEdit(TagEdit):
    """A change to a sidecar, or to the XMP packet of an image file.

    Attributes:
        file: The file as it was read.
        before: The sidecar or packet as it was read; None if there was none.
        after: Its replacement; None to delete it.
    """

    file: MetadataFile
    before: bytes | None
    after: bytes | None


@dataclass(slots=True)
class PhotoPlanner:
    """Plans the edits of one photo's files.

    Attributes:
        keywords: The photo's metadata.
        options: The options of the run.
        tool: The photo tool that `options` names.
        library: The path of the model directory, for the marker.
        edits: The result, in the order in which to apply it.
        notes: What the user should know about the result.
    """

    keywords: PhotoKeywords
    options: TargetOptions
    tool: PhotoTool
    library: str
    edits: list[FileEdit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def plan_change(self, change: TagChange) -> None:
        """Give the labels of `change` to the tool's files, and bring each file that tagloom has written up to date.

        Raises:
            MetadataError: A file cannot be changed without losing or hiding something.
        """
        keywords, labels = self.keywords, change.labels
        if keywords.sidecar_errors:
            raise MetadataError(f"{keywords.sidecar_errors[0]}. Repair or remove that file; nothing was changed")
        removed = KeywordSet() if change.is_reset else keywords.record.removed
        images = self._select_images(change)
        targets = [*images, *select_sidecars(keywords.photo, self.tool, images)] if labels else images
        files = [file for file in keywords.files if file.path in targets or self._is_maintained(file)]
        for path in targets:
            if all(path != file.path for file in files):
                suffix = get_file_suffix(keywords.photo, path)
                files.append(MetadataFile(path, suffix, XmpDocument(EMPTY_PACKET), KeywordSet()))
        for file in files:
            if labels or (removed and not self.options.is_undo):
                _FilePlanner(self, file).plan_write(labels, removed)
            elif file.provenance:
                _FilePlanner(self, file).plan_restore()

    def is_for_photo(self, file: MetadataFile) -> bool:
        """Return False if the marker in `file` was written for another picture."""
        return file.suffix in self.keywords.record.files

    def _is_maintained(self, file: MetadataFile) -> bool:
        """Return whether `file` is a sidecar that tagloom has written, and not for a photo that shares it."""
        is_shared = file.suffix == ".xmp" and not self.keywords.photo.owns_short_sidecar
        is_own = self.options.is_undo or self.is_for_photo(file) or not is_shared
        return file.is_sidecar and file.provenance is not None and is_own

    def _select_images(self, change: TagChange) -> list[Path]:
        """Return the image files to edit, and note why any other that should change is left alone."""
        paths = []
        for image in self.keywords.images:
            # An editor copies a sidecar's marker into the images that it exports.
            is_embedded = image.provenance and self.is_for_photo(image)
            is_allowed = self.options.embed or (self.options.is_undo and is_embedded)
            if not (is_allowed and image.path.suffix.lower() in EMBEDDABLE_SUFFIXES):
                if obsolete := image.labels & change.removed:
                    self.notes.append(f"only --embed removes these labels from the image: {obsolete}")
            elif not (change.labels or image.provenance):
                continue
            elif obstacle := find_embedding_obstacle(image.path):
                outcome = f"it keeps {image.labels}" if image.labels else "its labels go into a sidecar"
                self.notes.append(f"{escape_path(image.path.name)} is left alone, because {obstacle}; {outcome}")
            else:
                paths.append(image.path)
        return paths


class _FilePlanner:
    """Plans the edit of one file, and appends it to those of `planner`."""

    def __init__(self, planner: PhotoPlanner, file: MetadataFile) -> None:
        self._planner, self._keywords, self._file = planner, planner.keywords, file
        self._marker = file.provenance or ProvenanceMarker()
        if not file.is_sidecar and not planner.is_for_photo(file):
            self._marker = replace(self._marker, carried=None, copied=None, sources=())  # It is a sidecar's marker.
        self._other_sidecars = [sidecar for sidecar in self._keywords.sidecars if sidecar.path != file.path]

    def plan_write(self, labels: KeywordSet, removed: KeywordSet) -> None:
        """Make `labels` the file's labels, and list `removed` in the marker."""
        file, marker = self._file, self._marker
        spellings = set(labels)
        kept = KeywordSet(label for label in file.labels if label in spellings)
        new, taken_back = labels - kept - self._keywords.claimed, KeywordSet(sorted(set(file.labels) - spellings))
        if not new and not file.provenance:
            return
        depends_on_image = not (file.is_sidecar and file.has_own_keywords)
        if depends_on_image and (errors := self._keywords.image_errors):
            raise MetadataError(f"{errors[0]}. Writing could hide that metadata, so nothing was changed")
        data = self._read_data()
        editor = self._open_editor(data)
        if not data:  # Tools ignore an empty sidecar, so it needs the same copies as a new one.
            marker = replace(marker, copied={})
        still_written = find_written_keywords(file, kept, marker.preexisting)
        editor.remove_keywords(
            KeywordSet(subtract_keywords(file.written, still_written | new), taken_back, file.removed)
        )

        other_keywords = file.other_keywords
        if not file.is_sidecar:
            # XMP keywords take precedence over IPTC's and Windows', which must therefore be among them.
            if new and other_keywords and not file.xmp.get_keywords():
                marker = replace(marker, carried=other_keywords)
                editor.add_keywords(other_keywords)
        elif not file.has_own_keywords:
            marker, other_keywords = self._update_copies(editor, marker, kept)
        editor.add_keywords(new | (kept & file.lost))
        self._update_mirrors(editor, other_keywords, kept | new)

        marker = replace(
            marker,
            batches=tuple(filter(None, [*(batch & kept for batch in marker.batches), new])),
            removed=removed,
            preexisting=derive_keywords(kept | new) & (other_keywords | file.other_deleted),
        )
        if editor.is_modified or not file.marker or self._is_marker_outdated(marker, file.marker):
            revision = max(time.time_ns(), marker.revision + 1)
            identity, library = self._keywords.identity, self._planner.library
            editor.set_marker(replace(marker, identity=identity, revision=revision, library=library))
            self._append_edit(data, editor.serialize(), new, taken_back | (file.removed & file.keywords))

    def plan_restore(self) -> None:
        """Remove the labels and the marker, and the copies too unless the user has edited the file."""
        file, marker = self._file, self._marker
        data = self._read_data()
        editor = self._open_editor(data)
        editor.remove_keywords(KeywordSet(file.written, file.labels, file.removed))
        other_keywords, is_created = file.other_keywords, marker.copied is not None
        if marker.carried is not None:
            is_unedited = self._are_copies_redundant(marker.carried)
            if is_unedited and is_created and file.is_sidecar:
                self._append_edit(data, None, KeywordSet(), file.labels)
                return
            if is_unedited:
                editor.remove_keywords(marker.carried)
                other_keywords = KeywordSet()
            elif file.is_sidecar and self._keywords.images and not self._keywords.image_errors:
                _, other_keywords = self._update_copies(editor, marker, KeywordSet())

        # A field that the user's tool has edited, or that has a path of the user's, must go on listing every keyword.
        for tree in HIERARCHICAL_FIELDS:
            if not editor.get_stored_keywords(tree) and not (tree is TAGS_LIST and file.other_deleted):
                editor.prune_mirrors(tree, KeywordSet(), KeywordSet())
        if any(map(editor.has_items, HIERARCHICAL_FIELDS)):
            self._update_mirrors(editor, other_keywords, KeywordSet())
        editor.set_marker(None)
        is_deleted = editor.is_empty() and (is_created or not (marker.revision and file.marker))
        self._append_edit(data, None if is_deleted else editor.serialize(), KeywordSet(), file.labels)

    def _read_data(self) -> bytes | None:
        if self._file.is_sidecar:
            return self._file.data
        return next(iter(read_metadata_blocks(self._file.path).xmp_packets), None)

    def _open_editor(self, data: bytes | None) -> XmpEditor:
        try:
            return XmpEditor(data)
        except MetadataError as error:
            subject = f"its sidecar {escape_path(self._file.path.name)}" if self._file.is_sidecar else "its metadata"
            raise MetadataError(
                f"{subject} is damaged, and rewriting it could lose part of it ({error}). "
                "Save it again with a photo tool; nothing was changed"
            ) from error

    def _append_edit(self, before: bytes | None, after: bytes | None, added: KeywordSet, removed: KeywordSet) -> None:
        file, kind = self._file, "Sidecars" if self._file.is_sidecar else "Images"
        self._planner.edits.append(FileEdit(escape_path(file.path), kind, added, removed, file, before, after))

    def _is_marker_outdated(self, marker: ProvenanceMarker, stored: ProvenanceMarker) -> bool:
        def get_content(item: ProvenanceMarker) -> object:
            carried = None if item.carried is None else set(item.carried)
            return set(item.added), set(item.removed), carried, item.copied, item.sources

        return not self._planner.is_for_photo(self._file) or get_content(marker) != get_content(stored)

    def _are_copies_redundant(self, carried: KeywordSet) -> bool:
        """Return whether the file's keywords, and its properties if tagloom created it, are only unedited copies."""
        file = self._file
        if subtract_keywords(file.other_keywords, carried):
            return False
        if not file.is_sidecar:
            return not carried - _read_legacy_keywords(file.path, self._planner.options.encoding)
        if file.deleted_copies & self._keywords.merge_keywords(self._other_sidecars):
            return False
        return self._marker.copied is None or not (find_edits(file) or self._is_source_missing())

    def _is_source_missing(self) -> bool:
        return not {sidecar.suffix for sidecar in self._other_sidecars}.issuperset(self._marker.sources)

    def _update_copies(
        self, editor: XmpEditor, marker: ProvenanceMarker, labels: KeywordSet
    ) -> tuple[ProvenanceMarker, KeywordSet]:
        """Merge the originals into this sidecar, which keeps `labels`. Return its marker and other keywords."""
        file, keywords = self._file, self._keywords
        inherited = keywords.merge_keywords(self._other_sidecars)
        additions = subtract_keywords(file.other_keywords, marker.carried or KeywordSet())
        deletions = file.deleted_copies & inherited
        expected = KeywordSet(additions, subtract_keywords(inherited - deletions, labels))
        editor.replace_keywords(file.other_keywords, expected)
        carried = subtract_keywords(subtract_keywords(inherited, additions), labels)
        carried |= file.deleted_copies & keywords.embedded  # A deletion holds while the image has the keyword.
        sources = [
            sidecar.suffix
            for sidecar in self._other_sidecars
            if subtract_keywords(sidecar.other_keywords, sidecar.carried or KeywordSet())
        ]
        copied = marker.copied
        if copied is not None:
            # `photo.jpg.xmp` describes one file, and `photo.xmp` all of them.
            images = [image for image in keywords.images if file.suffix == f"{image.suffix}.xmp"]
            hidden = [
                sidecar
                for sidecar in reversed(self._other_sidecars)
                if not sidecar.is_darktable_duplicate and (not images or sidecar.suffix.removeprefix("raw") == ".xmp")
            ]
            merged = merge_properties(
                editor,
                copied,
                images or list(keywords.images),
                hidden,
                is_source_missing=self._is_source_missing(),
                encoding=self._planner.options.encoding,
            )
            copied, sources = merged.copied, sources + merged.sources
            if merged.conflicts:
                self._planner.notes.append(
                    f"{escape_path(file.path.name)} keeps its own value of these fields, which were also changed in "
                    f"the image or in another sidecar: {', '.join(merged.conflicts)}"
                )
        return replace(marker, carried=carried, copied=copied, sources=tuple(sorted(set(sources)))), expected

    def _update_mirrors(self, editor: XmpEditor, other_keywords: KeywordSet, labels: KeywordSet) -> None:
        """Make each hierarchical field that exists only because of tagloom list every keyword.

        A tool shows only the first field that has items, so such a field would otherwise hide the other keywords.
        """
        file = self._file
        required = self._find_required_fields(editor) if labels else set()
        if not (required or file.deleted or any(map(editor.has_items, HIERARCHICAL_FIELDS))):
            return
        # These go into `TagsList`, which darktable does not read, so that no tool shows more than it did.
        inherited = self._find_inherited_keywords() - other_keywords
        required |= {TAGS_LIST} if inherited and labels else set()
        additions = subtract_keywords(file.other_keywords, file.carried or KeywordSet())
        is_following = file.is_sidecar and not file.has_own_keywords
        not_typed = KeywordSet(
            labels, file.written, subtract_keywords(other_keywords, additions) if is_following else ()
        )
        if file.is_darktable_sidecar:  # It has parent levels, which are not tags, and labels cut at a comma.
            truncated = (labels & file.labels) - file.keywords
            assigned = KeywordSet(item for item in file.get_field_keywords(HIERARCHY) if len(item) == 1)
            keywords = subtract_keywords(other_keywords, get_parent_levels(other_keywords) - assigned)
            keywords = KeywordSet(keywords, labels - truncated, get_truncations(truncated))
        else:
            keywords = other_keywords | labels
        for tree in HIERARCHICAL_FIELDS:
            extra, deleted = (inherited, file.other_deleted) if tree is TAGS_LIST else (KeywordSet(), KeywordSet())
            is_users_field = bool(subtract_keywords(editor.get_stored_keywords(tree), not_typed))
            editor.prune_mirrors(tree, keywords | extra, deleted)
            if editor.has_items(tree) or tree in required:
                editor.mirror_keywords(tree, extra if is_users_field else (keywords | extra) - file.deleted)

    def _find_required_fields(self, editor: XmpEditor) -> set[XmpField]:
        """Return the hierarchical fields without which a tool would not show the file's keywords."""
        images = self._keywords.images if self._file.is_sidecar else ()
        documents = [editor.xmp, *(image.xmp for image in images)]
        required = {
            next(
                (name for name in tool.keyword_fields if any(any(xmp.get_values(name.tag)) for xmp in documents)),
                SUBJECT,
            )
            for tool in _MERGING_TOOLS
        }
        # A tool that edits `TagsList` leaves the other fields, so a removal shows only as an item missing from it.
        return (required | ({TAGS_LIST} & set(self._planner.tool.keyword_fields))) - {SUBJECT}

    def _find_inherited_keywords(self) -> KeywordSet:
        """Return the image's keywords that a tool would show through this sidecar if tagloom had never written."""
        file, images = self._file, self._keywords.images
        embedded = KeywordSet(*(image.other_keywords for image in images))
        if not (file.is_sidecar and embedded):
            return KeywordSet()
        is_created = not file.data or self._marker.copied is not None
        layers = [file, *(self._other_sidecars if is_created else ()), *images]
        views = (
            next(filter(None, (_read_view(layer, name) for name in tool.keyword_fields for layer in layers)), ())
            for tool in _MERGING_TOOLS
        )
        hidden = KeywordSet(file.deleted_copies, file.deleted, file.written, self._keywords.uncertain)
        return (KeywordSet(*views) & embedded) - hidden


def _read_view(file: MetadataFile, keyword_field: XmpField) -> KeywordSet:
    """Return the items of one field of `file`; none if the user has never put one there or deleted one."""
    items = file.get_field_keywords(keyword_field)
    own = items - file.get_mirrored_keywords(keyword_field) - file.written
    if not file.is_sidecar:
        return file.other_keywords if keyword_field is SUBJECT else own
    is_edited = own - (file.carried or KeywordSet()) or (keyword_field is TAGS_LIST and file.other_deleted)
    return items if is_edited else KeywordSet()


def _read_legacy_keywords(path: Path, encoding: str | None) -> KeywordSet:
    """Return the IPTC or Windows keywords of an image file, regardless of its XMP."""
    return parse_metadata_blocks(replace(read_metadata_blocks(path), xmp_packets=[]), encoding=encoding).keywords
