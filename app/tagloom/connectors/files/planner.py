"""What `write` and `undo` would change in the files of one photo. Nothing here modifies a file."""

import time
from collections.abc import Callable, Sequence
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
from tagloom.connectors.files.keywords import PhotoKeywords, get_deleted_copies, get_file_role
from tagloom.connectors.files.provenance import ProvenanceMarker
from tagloom.connectors.files.xmp_editor import HIERARCHICAL_FIELDS, XmpEditor
from tagloom.errors import MetadataError
from tagloom.images import escape_path
from tagloom.images.containers import read_metadata_blocks
from tagloom.metadata.embedded import parse_metadata_blocks
from tagloom.metadata.fields import Keyword, KeywordSet
from tagloom.metadata.xmp import EMPTY_PACKET, HIERARCHY, TAGS_LIST, XmpDocument, XmpField

type KeywordRenamer = Callable[[Keyword], Keyword | None]
"""Returns the current name of a label, or None if it was deleted from the vocabulary."""


@dataclass(frozen=True, slots=True)
class FileChange:
    """A change to a sidecar, or to the XMP packet of an image file.

    Attributes:
        path: The file.
        before: The sidecar or packet as it was read; None if there was none.
        after: Its replacement; None to delete it.
        added: The labels that are added.
        removed: The labels that are taken out.
        is_embedded: Whether `path` is an image file.
    """

    path: Path
    before: bytes | None
    after: bytes | None
    added: KeywordSet
    removed: KeywordSet
    is_embedded: bool = False


@dataclass(slots=True)
class PhotoPlan:
    """The changes to one photo's files.

    Attributes:
        changes: In the order in which to apply them.
        withheld: The labels that are not written because the user removed them.
        notes: What the user should know, such as keywords that are left in doubt.
    """

    changes: list[FileChange] = field(default_factory=list)
    withheld: KeywordSet = field(default_factory=KeywordSet)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class PlanOptions:
    """The options of a run.

    Attributes:
        use_tags_list: Whether to create `digiKam:TagsList`.
        reset: Whether to forget which labels the user removed.
        library: The path of the model directory, for the marker.
        encoding: The encoding of EXIF and IPTC text that is not UTF-8.
        rename: Applies the library's renames, merges and deletions of labels.
    """

    use_tags_list: bool = False
    reset: bool = False
    library: str | None = None
    encoding: str | None = None
    rename: KeywordRenamer | None = None


def plan_write(
    keywords: PhotoKeywords, labels: KeywordSet, rejected: KeywordSet, targets: Sequence[Path], options: PlanOptions
) -> PhotoPlan:
    """Plan to add `labels` to the files `targets`, and to bring every sidecar that tagloom has written up to date.

    Args:
        keywords: The photo's metadata.
        labels: The labels to write.
        rejected: The labels to take back if tagloom wrote them.
        targets: Sidecars, which need not exist, and image files to embed the labels in.
        options: The options of the run.

    Raises:
        MetadataError: A file cannot be changed without losing or hiding something.
    """
    _check_sidecars(keywords)
    selected = set(labels)

    def rename(keyword: Keyword) -> Keyword | None:
        return keyword if options.rename is None or keyword in selected else options.rename(keyword)

    removed = KeywordSet() if options.reset else keywords.record.removed
    blocked = KeywordSet(removed, filter(None, map(rename, removed)))
    # A new sidecar hides the others, so it also receives the labels of earlier runs.
    earlier = (label for file in keywords.files if _is_for_photo(file, keywords) for label in file.labels)
    labels = KeywordSet(filter(None, map(rename, earlier)), labels)
    # A keyword that one file has and the user's sidecar lacks was removed on purpose.
    for file in keywords.files:
        labels = labels - file.other_keywords - file.other_deleted
        labels -= get_deleted_copies(file) if file.is_sidecar else KeywordSet()
    plan = PhotoPlan(withheld=removed and keywords.get_removed_keywords())
    labels = labels - blocked - rejected

    files = [file for file in keywords.files if file.path in targets or (file.is_sidecar and file.provenance)]
    existing_paths = {file.path for file in keywords.files}
    for path in targets:
        if path not in existing_paths:
            role = get_file_role(keywords.photo, path)
            files.append(MetadataFile(path, role, XmpDocument(EMPTY_PACKET), KeywordSet()))
    for file in files:
        kept = KeywordSet(label for label in file.labels if rename(label) == label)
        kept = kept - blocked - rejected if _is_for_photo(file, keywords) else kept & labels
        _FilePlanner(keywords, file, options, plan).plan_write(labels, kept, removed)
    for image in keywords.images:
        if image.path not in targets and (obsolete := image.labels & (rejected | blocked)):
            plan.notes.append(f"only --embed removes these labels from the image: {format_keywords(obsolete)}")
    return plan


def plan_undo(keywords: PhotoKeywords, options: PlanOptions) -> PhotoPlan:
    """Plan to take out everything that tagloom provably wrote. Raises `MetadataError` like `plan_write`."""
    _check_sidecars(keywords)
    plan = PhotoPlan()
    for file in keywords.files:
        if file.provenance:
            _FilePlanner(keywords, file, options, plan).plan_undo()
    if uncertain := keywords.record.uncertain:
        plan.notes.append(
            f"left in place, because there is no proof that tagloom wrote them: {format_keywords(uncertain)}"
        )
    return plan


def format_keywords(keywords: KeywordSet, prefix: str = "") -> str:
    """Return `keywords` as a comma-separated list, each after `prefix`."""
    return ", ".join(prefix + "|".join(keyword) for keyword in keywords)


def _check_sidecars(keywords: PhotoKeywords) -> None:
    if keywords.sidecar_errors:
        raise MetadataError(f"{keywords.sidecar_errors[0]}. Repair or remove that file; nothing was changed")


def _is_for_photo(file: MetadataFile, keywords: PhotoKeywords) -> bool:
    """Return False if the labels in `file` were chosen for another picture, which had this one's name."""
    return file.role in keywords.record.files


class _FilePlanner:
    """Plans the change to one file, and appends it to `plan`."""

    def __init__(self, keywords: PhotoKeywords, file: MetadataFile, options: PlanOptions, plan: PhotoPlan) -> None:
        self._keywords, self._file, self._options, self._plan = keywords, file, options, plan
        self._marker = file.provenance or ProvenanceMarker()
        self._other_sidecars = [sidecar for sidecar in keywords.sidecars if sidecar.path != file.path]

    def plan_write(self, labels: KeywordSet, kept: KeywordSet, removed: KeywordSet) -> None:
        """Add `labels`, take back the file's labels other than `kept`, and list `removed` in the marker."""
        file, marker = self._file, self._marker
        new, taken_back = labels - kept, file.labels - kept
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
            identity, library = self._keywords.identity, self._options.library
            editor.set_marker(replace(marker, identity=identity, revision=revision, library=library))
            self._append_change(data, editor.serialize(), new, taken_back | (file.removed & file.keywords))

    def plan_undo(self) -> None:
        """Remove the labels and the marker, and the copies too unless the user has edited the file."""
        file, marker = self._file, self._marker
        data = self._read_data()
        editor = self._open_editor(data)
        editor.remove_keywords(KeywordSet(file.written, file.labels, file.removed))
        other_keywords, is_created = file.other_keywords, marker.copied is not None
        if marker.carried is not None:
            is_unedited = self._are_copies_redundant(marker.carried)
            if is_unedited and is_created and file.is_sidecar:
                self._append_change(data, None, KeywordSet(), file.labels)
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
        is_deleted = editor.is_empty() and (is_created or not marker.revision or not file.marker)
        self._append_change(data, None if is_deleted else editor.serialize(), KeywordSet(), file.labels)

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

    def _append_change(self, before: bytes | None, after: bytes | None, added: KeywordSet, removed: KeywordSet) -> None:
        change = FileChange(self._file.path, before, after, added, removed, not self._file.is_sidecar)
        self._plan.changes.append(change)

    def _is_marker_outdated(self, marker: ProvenanceMarker, stored: ProvenanceMarker) -> bool:
        def get_content(item: ProvenanceMarker) -> object:
            carried = None if item.carried is None else set(item.carried)
            return set(item.added), set(item.removed), carried, item.copied, item.sources

        return not _is_for_photo(self._file, self._keywords) or get_content(marker) != get_content(stored)

    def _are_copies_redundant(self, carried: KeywordSet) -> bool:
        """Return whether the file's keywords, and its properties if tagloom created it, are only unedited copies."""
        file = self._file
        if subtract_keywords(file.other_keywords, carried):
            return False
        if not file.is_sidecar:
            return not carried - _read_legacy_keywords(file.path, self._options.encoding)
        if get_deleted_copies(file) & self._keywords.merge_keywords(self._other_sidecars):
            return False
        return self._marker.copied is None or not (find_edits(file) or self._is_source_missing())

    def _is_source_missing(self) -> bool:
        return not {sidecar.role for sidecar in self._other_sidecars}.issuperset(self._marker.sources)

    def _update_copies(
        self, editor: XmpEditor, marker: ProvenanceMarker, labels: KeywordSet
    ) -> tuple[ProvenanceMarker, KeywordSet]:
        """Merge the originals into this sidecar, which keeps `labels`. Return its marker and other keywords."""
        file, keywords = self._file, self._keywords
        inherited = keywords.merge_keywords(self._other_sidecars)
        additions = subtract_keywords(file.other_keywords, marker.carried or KeywordSet())
        deletions = get_deleted_copies(file) & inherited
        expected = KeywordSet(additions, subtract_keywords(inherited - deletions, labels))
        editor.replace_keywords(file.other_keywords, expected)
        carried = subtract_keywords(subtract_keywords(inherited, additions), labels)
        carried |= get_deleted_copies(file) & keywords.embedded  # A deletion holds while the image has the keyword.
        sources = [
            sidecar.role
            for sidecar in self._other_sidecars
            if subtract_keywords(sidecar.other_keywords, sidecar.carried or KeywordSet())
        ]
        copied = marker.copied
        if copied is not None:
            # `photo.jpg.xmp` describes one file, and `photo.xmp` all of them.
            images = [image for image in keywords.images if file.path.name.lower() == f"{image.path.name.lower()}.xmp"]
            hidden = [
                sidecar
                for sidecar in reversed(self._other_sidecars)
                if not sidecar.is_darktable_duplicate and (not images or sidecar.role.removeprefix("raw") == ".xmp")
            ]
            merged = merge_properties(
                editor,
                copied,
                images or list(keywords.images),
                hidden,
                is_source_missing=self._is_source_missing(),
                encoding=self._options.encoding,
            )
            copied, sources = merged.copied, sources + merged.sources
            if merged.conflicts:
                self._plan.notes.append(
                    f"{escape_path(file.path.name)} keeps its own value of these fields, which were also changed in "
                    f"the image or in another sidecar: {', '.join(merged.conflicts)}"
                )
        return replace(marker, carried=carried, copied=copied, sources=tuple(sorted(set(sources)))), expected

    def _update_mirrors(self, editor: XmpEditor, other_keywords: KeywordSet, labels: KeywordSet) -> None:
        """Make each hierarchical field that exists only because of tagloom list every keyword."""
        file = self._file
        documents = [editor.xmp, *(other.xmp for other in self._keywords.files)]
        has_tree = any(xmp.find_properties(tree.tag) for xmp in documents for tree in HIERARCHICAL_FIELDS)
        if not (has_tree or self._other_sidecars or self._options.use_tags_list or file.deleted):
            return
        overriding_field, shown = self._find_overriding_field()
        required = [overriding_field, TAGS_LIST if self._options.use_tags_list else None] if labels else []
        is_following = file.is_sidecar and not file.has_own_keywords
        additions = subtract_keywords(file.other_keywords, file.carried or KeywordSet())
        copies = labels | subtract_keywords(other_keywords, additions) if is_following else labels
        keywords = other_keywords | labels
        if file.is_darktable_sidecar:  # It has parent levels, which are not tags, and labels cut at a comma.
            truncated = (labels & file.labels) - file.keywords
            labels = (labels - truncated) | get_truncations(truncated)
            assigned = KeywordSet(item for item in file.get_field_keywords(HIERARCHY) if len(item) == 1)
            keywords = subtract_keywords(other_keywords, get_parent_levels(other_keywords) - assigned) | labels
        for tree in HIERARCHICAL_FIELDS:
            expected = keywords | shown if tree is TAGS_LIST else keywords
            is_users_field = bool(subtract_keywords(editor.get_stored_keywords(tree), copies | file.written))
            # A user who has edited the list has adopted its extra items.
            if tree is TAGS_LIST and (file.xmp.get_unmirrored_values(tree) or file.other_deleted):
                embedded = KeywordSet(*(image.other_keywords for image in self._keywords.images))
                adopted = (file.get_field_keywords(tree) & embedded) - get_deleted_copies(file) - file.deleted
                adopted -= file.written
                expected |= adopted
                editor.mirror_keywords(tree, adopted)
            editor.prune_mirrors(tree, expected, file.other_deleted if tree is TAGS_LIST else KeywordSet())
            if not is_users_field and (editor.has_items(tree) or tree in required):
                editor.mirror_keywords(tree, expected - file.deleted)

    def _find_overriding_field(self) -> tuple[XmpField | None, KeywordSet]:
        """Return the hierarchical field that the sidecar needs for Immich to show its labels, and its extra items.

        Immich merges the image and the sidecar field by field, and reads the first keyword field that is not empty.
        The extra items are those that it showed from the image, although the user's sidecar lacks them. They go into
        `TagsList`, which darktable does not read.
        """
        file, images = self._file, self._keywords.images
        if not file.is_sidecar:
            return None, KeywordSet()
        originals = (
            [file] if file.has_own_keywords else [item for item in self._other_sidecars if item.has_own_keywords]
        )
        merged = (
            file.other_keywords if file.has_own_keywords else self._keywords.merge_keywords(self._keywords.sidecars)
        )
        hidden = KeywordSet(*(image.other_keywords for image in images)) - merged - get_deleted_copies(file)
        hidden -= self._keywords.record.uncertain
        if hidden and originals and file.data and self._marker.copied is None and not file.has_own_keywords:
            # The user's sidecar had no keywords, so Immich showed all of the image's.
            return TAGS_LIST, hidden
        required = None
        for tree in (TAGS_LIST, HIERARCHY):
            is_overridden = any(
                KeywordSet(map(tree.parse, sidecar.xmp.get_unmirrored_values(tree))) - sidecar.written
                for sidecar in originals
            )
            if is_overridden and file.has_own_keywords:
                break
            if is_overridden and tree is TAGS_LIST:  # The other sidecar's list may have extra items already.
                listed = KeywordSet(*(sidecar.get_field_keywords(tree) for sidecar in originals))
                if extra := hidden & listed:
                    return TAGS_LIST, extra
            for image in images:
                required = required or (tree if image.get_field_keywords(tree) else None)
                if items := image.other_keywords & (image.get_field_keywords(tree) - image.get_mirrored_keywords(tree)):
                    extra = items & hidden if originals and not is_overridden else KeywordSet()
                    return (TAGS_LIST if extra else required), extra
            originals = [] if is_overridden else originals
        return required, KeywordSet()


def _read_legacy_keywords(path: Path, encoding: str | None) -> KeywordSet:
    """Return the IPTC or Windows keywords of an image file, regardless of its XMP."""
    return parse_metadata_blocks(replace(read_metadata_blocks(path), xmp_packets=[]), encoding=encoding).keywords
