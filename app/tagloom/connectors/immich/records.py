"""Which tags of an asset are tagloom's: the library's record of each asset, reconciled with what the server shows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import AwareDatetime, BaseModel

from tagloom.connectors.files.attribution import derive_keywords
from tagloom.connectors.files.keywords import iter_written_labels
from tagloom.connectors.files.provenance import ProvenanceIndex
from tagloom.connectors.immich.client import ImmichAsset, ImmichClient, ImmichTag, parse_tag_value, parse_tag_values
from tagloom.connectors.immich.tags import TagCatalog
from tagloom.connectors.source import SourceImage
from tagloom.connectors.target import TagState
from tagloom.errors import TagloomError
from tagloom.library import Library
from tagloom.metadata.fields import KeywordSet

_RECORDS_TARGET = "immich"
"""Asset ids are UUIDs, so the records stay valid when the server's address changes."""
_TAG_IDS_SETTING = "immich_tag_ids"


class TagRecord(BaseModel, frozen=True):
    """What is known about the tags of one asset. The field names are the stored format."""

    written: dict[str, str] = {}
    """Tag value -> tag id, for tagloom's tags as read back. A renamed tag is listed under each of its values."""
    pending: dict[str, str] = {}
    """Likewise, for tags that are being added or removed. The absence of such a tag is no evidence of a removal."""
    pending_since: AwareDatetime | None = None
    """The asset's `updatedAt` before the pending change. Immich raises it when it has processed the change."""
    removed: tuple[str, ...] = ()
    """The values of written tags that the user removed."""
    user_tag_ids: tuple[str, ...] = ()
    """The user's tags. They stay the user's if a duplicate brings their companions."""
    is_trashed: bool = False
    """Whether it was last seen in the trash or offline, from where Immich deletes it permanently."""
    file_names: tuple[str, ...] = ()
    byte_count: int | None = None
    """With `file_names`, identifies the original in a directory, and after a move."""
    links: tuple[str, ...] = ()
    """The asset's thumbhash and duplicate group, which it shares with the assets that it may replace."""

    @property
    def own_ids(self) -> dict[str, str]:
        return self.written | self.pending

    @property
    def keys(self) -> list[object]:
        return [*self.links, *((name, self.byte_count) for name in self.file_names)]


@dataclass(frozen=True, slots=True, kw_only=True)
class AssetState(TagState):
    """`own_tags` are the labels in `written`, without their companions. `record` is up to date with `asset`."""

    asset: ImmichAsset
    record: TagRecord
    own_tags: list[ImmichTag]


class ImmichRecords:
    """The records of `library`, as stored when this object was created, with the changes that are staged."""

    def __init__(self, library: Library, client: ImmichClient) -> None:
        self._library = library
        self._stored_texts = library.provenance.read_records(_RECORDS_TARGET)
        self.by_asset = {id: TagRecord.model_validate_json(text) for id, text in self._stored_texts.items()}
        self._get_asset = cache(lambda id: next(client.get_assets([id]), None))
        self._staged_ids: set[str] = set()
        self._ids_by_key: dict[object, set[str]] = defaultdict(set)
        former_ids: dict[str, str] = {}
        for id, record in self.by_asset.items():
            former_ids |= record.written
            self._index_record(id, record)
        self._used_values = {value for record in self.by_asset.values() for value in (*record.written, *record.removed)}
        self.catalog = TagCatalog(client.get_tags(), former_ids | (library.read_setting(_TAG_IDS_SETTING) or {}))

    def read_state(self, asset: ImmichAsset, *, is_writer: bool = False) -> AssetState:
        """Attribute the tags of `asset`. Only a writer knows that no change is in flight, and drops pending tags."""
        record, catalog = self._inherit_records(asset), self.catalog
        tags = [tag for tag in asset.tags if catalog.get_marked_value(tag) is None]
        own_tags = self._find_own_tags(asset, record, tags)
        sidecar_labels = self._find_sidecar_labels(asset)
        user_tags = [tag for tag in tags if tag not in own_tags and tag.keyword not in sidecar_labels]

        present_ids, present_values = {tag.id for tag in tags}, self._get_ids(tags)
        is_processed = asset.updated_at != record.pending_since
        written = self._get_ids(tag for tag in own_tags if is_processed or tag.id not in record.pending.values())
        pending = {value: id for value, id in record.pending.items() if value not in written}
        lost_values = [value for value, id in record.written.items() if id not in present_ids]
        removed = [*record.removed, *(value for value in lost_values if parse_tag_value(value) not in sidecar_labels)]
        update = {
            "written": written,
            "pending": {value: id for value, id in pending.items() if id in present_ids or not is_writer},
            "removed": tuple(value for value in dict.fromkeys(removed) if value not in present_values),
            "user_tag_ids": tuple(sorted(tag.id for tag in user_tags)),
        }
        record = record.model_copy(update=update | _describe_asset(asset))
        removed_tags = filter(None, map(catalog.find_tag, record.removed))
        return AssetState(
            user=KeywordSet(tag.keyword for tag in user_tags),
            written=parse_tag_values(self._get_ids(own_tags)),
            removed=parse_tag_values([*record.removed, *self._get_ids(removed_tags)]),
            uncertain=KeywordSet(tag.keyword for tag in tags if tag not in own_tags and tag not in user_tags),
            capture=asset.capture,
            asset=asset,
            record=record,
            own_tags=own_tags,
        )

    @cached_property
    def deleted_keywords(self) -> KeywordSet:
        """The labels that tagloom wrote and whose tags the user deleted from the server."""
        return parse_tag_values(
            value for value in self._used_values & self.catalog.ids.keys() if not self.catalog.find_tag(value)
        )

    def find_related_ids(self, asset: ImmichAsset) -> set[str]:
        """Return the other recorded assets that may be the same file or a duplicate of `asset`."""
        own = self.by_asset.get(asset.id, TagRecord())
        keys = own.keys + own.model_copy(update=_describe_asset(asset)).keys
        return {id for key in keys for id in self._ids_by_key.get(key, ())} - {asset.id}

    def stage_record(self, asset_id: str, record: TagRecord) -> None:
        self.by_asset[asset_id] = record
        self._staged_ids.add(asset_id)
        self._index_record(asset_id, record)

    def save_records(self) -> None:
        """Store the staged records in one transaction, and delete those that record nothing."""
        texts = {}
        for id in self._staged_ids:
            record = self.by_asset[id]
            is_empty = not (record.own_ids or record.removed or record.user_tag_ids)
            if (text := "" if is_empty else record.model_dump_json(exclude_defaults=True)) != self._stored_texts.get(
                id, ""
            ):
                texts[id] = self._stored_texts[id] = text
        self._library.provenance.save_records({id: text or None for id, text in texts.items()}, _RECORDS_TARGET)
        self._library.write_setting(_TAG_IDS_SETTING, self.catalog.ids)
        self._staged_ids.clear()

    def _index_record(self, asset_id: str, record: TagRecord) -> None:
        for key in record.keys:
            self._ids_by_key[key].add(asset_id)

    def _get_ids(self, tags: Iterable[ImmichTag]) -> dict[str, str]:
        return {value: tag.id for tag in tags for value in self.catalog.get_values(tag)}

    def _find_own_tags(self, asset: ImmichAsset, record: TagRecord, tags: list[ImmichTag]) -> list[ImmichTag]:
        """A tag is tagloom's by the record or by its companion, unless it was the user's or was added back."""
        marked_tags = list(map(self.catalog.get_marked_tag, asset.tags))
        return [
            tag
            for tag in tags
            if tag.id not in record.user_tag_ids
            and (
                tag.id in record.own_ids.values()
                or (tag in marked_tags and set(record.removed).isdisjoint(self.catalog.get_values(tag)))
            )
        ]

    def _inherit_records(self, asset: ImmichAsset) -> TagRecord:
        """Return the record of `asset`, with those of a file that moved to it and of duplicates merged into it."""
        record = self.by_asset.get(asset.id, TagRecord())
        for id in sorted(self.find_related_ids(asset)) if asset.is_available else ():
            other, other_record = self._get_asset(id), self.by_asset[id]
            if other and other.is_available:
                continue
            update: dict[str, object] = {"user_tag_ids": record.user_tag_ids + other_record.user_tag_ids}
            has_left = other.is_offline if other else asset.is_external and asset.id not in self.by_asset
            if has_left and other_record.byte_count == asset.byte_count:
                # A tag that did not travel with the file was not removed by the user, so it is pending.
                update |= {
                    "pending": other_record.own_ids | record.pending,
                    "removed": record.removed + other_record.removed,
                }
                self.stage_record(id, TagRecord())
            record = record.model_copy(update=update)
        return record

    @cached_property
    def _sidecar_labels(self) -> Mapping[str, list[tuple[Path, KeywordSet]]]:
        labels_by_name = defaultdict(list)
        for path, labels in iter_written_labels(self._library.provenance):
            labels_by_name[Path(path).name].append((Path(path), labels))
        return labels_by_name

    @cached_property
    def _file_records(self) -> ProvenanceIndex:
        return ProvenanceIndex(self._library.provenance.read_records())

    def _find_sidecar_labels(self, asset: ImmichAsset) -> KeywordSet:
        """Immich imports what `write` puts into the same file's sidecar, and keeps it when it is taken back there.

        A file that is visible here is recognized after a rename too. Any other is matched by its name and size.
        """
        groups = [
            labels
            for file, labels in self._sidecar_labels.get(asset.original_file_name, ())
            if not file.is_file() or asset.byte_count in {None, file.stat().st_size}
        ]
        if asset.tags and asset.is_external and self._file_records:
            with suppress(TagloomError):
                path = Path(asset.original_path)
                records = self._file_records.find_records(path, self._library.identify(path).identity)
                groups += [record.labels | record.withdrawn for record in records.values()]
        return KeywordSet(*groups, *map(derive_keywords, groups))


def read_record_texts(library: Library) -> dict[str, str]:
    return library.provenance.read_records(_RECORDS_TARGET)


def remove_immich_labels(images: Sequence[SourceImage], library: Library) -> None:
    """Remove tagloom's tags from the labels of local `images`. Immich copies them into sidecars without a marker."""
    keywords: dict[tuple[str, int | None], KeywordSet] = defaultdict(KeywordSet)
    for record in map(TagRecord.model_validate_json, read_record_texts(library).values()):
        for file_name in record.file_names:
            keywords[file_name, record.byte_count] |= parse_tag_values(record.own_ids)
    for image in images:
        if image.path and (own := keywords.get((image.path.name, image.byte_count))):
            image.labels = tuple(label for label in image.labels if label.levels not in own)


def _describe_asset(asset: ImmichAsset) -> dict[str, object]:
    return {
        "is_trashed": not asset.is_available,
        "file_names": asset.file_names,
        "byte_count": asset.byte_count,
        "links": tuple(filter(None, [asset.thumbhash, asset.duplicate_id])),
    }
