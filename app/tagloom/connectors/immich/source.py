"""An Immich server as a source. An image's name is its asset's id."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from pydantic import AwareDatetime, BaseModel

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.immich.client import (
    API_KEY_VARIABLE,
    READ_PERMISSIONS,
    WRITE_PERMISSIONS,
    ImmichAsset,
    connect_immich,
    normalize_immich_url,
)
from tagloom.connectors.immich.identities import AssetIdentities, find_immich_source
from tagloom.connectors.immich.records import AssetState, ImmichRecords, read_record_texts
from tagloom.connectors.immich.target import ImmichTarget
from tagloom.connectors.source import WAITING_STATE_KEY, ScanRequest, Source, SourceChanges, SourceImage, SourceMatch
from tagloom.connectors.target import AnyTarget, TargetOptions
from tagloom.errors import SourceError, UsageError
from tagloom.images.exclusions import IGNORED_REASON, IgnorePatterns
from tagloom.labels import validate_label
from tagloom.library import Library, StoredImage, StoredSource
from tagloom.repository import ModelRepository

_CURSOR_KEY = "immich"
_CHANGE_OVERLAP = timedelta(minutes=10)
"""`updatedAt` is the start of a transaction, which may commit after a later one has been listed."""
_FULL_LISTING_INTERVAL_SECONDS = 24 * 60 * 60
"""Permanently deleted and locked assets are not listed as changes."""


class _Cursor(BaseModel):
    """What the last finished import saw. The field names are the stored format."""

    user_id: str
    updated_at: AwareDatetime | None = None
    """The latest `updatedAt`, by the server's clock."""
    listed_at: float = 0
    """When all assets were last listed."""
    tags: dict[str, str] = {}
    """Tag id -> value."""
    tag_revision: int = 0
    """Rises when a tag is renamed or deleted, which need not raise the `updatedAt` of its assets."""


class ImmichSource(Source):
    waiting_reason = "not yet processed by Immich"

    def __init__(self, location: str) -> None:
        self.location = normalize_immich_url(location)

    @contextmanager
    def connect(self, *, for_writing: bool = False) -> Iterator[None]:
        with connect_immich(self.location, WRITE_PERMISSIONS if for_writing else READ_PERMISSIONS) as self._client:
            yield

    def scan(self, request: ScanRequest) -> SourceChanges:
        cursor, changes = self._read_cursor(request), SourceChanges(SourceListing(self.name))
        is_full = request.is_full or time.time() - cursor.listed_at > _FULL_LISTING_INTERVAL_SECONDS
        conditions = {}
        if cursor.updated_at and not is_full:
            since = (cursor.updated_at - _CHANGE_OVERLAP).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            conditions = {"or": [{"updatedAt": {"gte": since}}, {"isOffline": {"eq": True}}]}
        else:
            cursor.listed_at = time.time()

        ignore, unlisted_ids = IgnorePatterns(request.options.ignore), set(request.stored_images)
        changed_ids, offline_assets = [], []
        for count, asset in enumerate(self._client.iter_assets(conditions), start=1):
            request.progress("Listing Immich's photos", count, 0)
            unlisted_ids.discard(asset.id)
            cursor.updated_at = max(cursor.updated_at or asset.updated_at, asset.updated_at)
            if ignore.matches(asset.original_path):
                changes.listing.skipped.add(IGNORED_REASON, Path(asset.original_path))
                changes.listing.excluded.add(asset.id)
            elif asset.is_offline:
                offline_assets.append(asset)
                changed_ids += [] if conditions else [asset.id]
            elif asset.id in request.stored_images if asset.is_trashed else _is_changed(asset, cursor, request):
                changed_ids.append(asset.id)
        if conditions:
            changes.retained_names = unlisted_ids
            changed_ids += [id.removeprefix(request.options.prefix) for id in request.cursor.get(WAITING_STATE_KEY, ())]
        else:
            changed_ids += unlisted_ids  # A deletion during the listing can shift the pages, so these may still exist.
        changes.retained_names -= set(changed_ids)

        identities = AssetIdentities(request.stored_images, offline_assets)
        for state in self._read_states(list(dict.fromkeys(changed_ids)), request, changes):
            if _is_changed(state.asset, cursor, request):
                changes.images.append(_create_image(state, identities, changes.listing))
        for asset in identities.find_unmoved_assets(changes.images):  # Their disk is missing.
            changes.retained_names.add(asset.id)
            changes.listing.skipped.add("offline in Immich", Path(asset.original_file_name))
        changes.cursor = {_CURSOR_KEY: cursor.model_dump(mode="json")}
        return changes

    def load_image(self, image: SourceImage, request: ScanRequest, scratch_directory: Path) -> bytes:
        return self._client.download_preview(image.name)

    def open_target(
        self, repository: ModelRepository, options: TargetOptions, images: Mapping[str, StoredImage]
    ) -> AbstractContextManager[AnyTarget]:
        return nullcontext(ImmichTarget(self._client, repository.library, options, asset_ids=images.keys()))

    def adapt_overrides(self, overrides: Mapping[str, object]) -> Mapping[str, object]:
        if overrides.get("tags_from") not in {None, "keywords"} or overrides.get("encoding"):
            raise UsageError("--tags-from and --encoding are for files, not for an Immich server.")
        return {**overrides, "tags_from": "keywords"}

    def find_matches(self, library: Library, sources: Mapping[str, StoredSource]) -> Iterator[SourceMatch]:
        if stored := find_immich_source(sources):
            yield SourceMatch(stored, self)

    def _read_cursor(self, request: ScanRequest) -> _Cursor:
        cursor = _Cursor.model_validate(request.cursor.get(_CURSOR_KEY, {"user_id": self._client.user_id}))
        if cursor.user_id != self._client.user_id:
            raise SourceError(
                f"The key in {API_KEY_VARIABLE} belongs to another server or user than the stored source, and a model "
                "directory has one Immich source. Use another model directory, or remove that source with: "
                "tagloom sources --remove URL"
            )
        tags = {tag.id: tag.value for tag in self._client.get_tags()}
        if not cursor.tags.items() <= tags.items():
            cursor.tag_revision, cursor.listed_at = cursor.tag_revision + 1, 0
        cursor.tags = tags
        return cursor

    def _read_states(self, asset_ids: list[str], request: ScanRequest, changes: SourceChanges) -> list[AssetState]:
        """Return the states of those assets that are ready to import, and bring the records of all up to date."""
        if not asset_ids:
            return []
        earlier_texts, assets = read_record_texts(request.library), []
        for asset in self._client.get_assets(asset_ids):
            assets.append(asset)
            request.progress("Reading Immich's tags", len(assets), len(asset_ids))
        records, texts, states = ImmichRecords(request.library, self._client), read_record_texts(request.library), []
        for asset in assets:
            # If a concurrent `write` or `undo` changed the record, the tags that were read may predate or follow it.
            is_being_written = texts.get(asset.id) != earlier_texts.get(asset.id)
            if is_being_written or (asset.thumbhash is None and asset.is_available):
                changes.waiting_names.add(asset.id)
            else:
                states.append(records.read_state(asset))
                records.stage_record(asset.id, states[-1].record)
        records.save_records()
        return [state for state in states if state.asset.is_available]


def _is_changed(asset: ImmichAsset, cursor: _Cursor, request: ScanRequest) -> bool:
    return request.is_changed(asset.id, (asset.updated_at.timestamp(), cursor.tag_revision), None)


def _create_image(state: AssetState, identities: AssetIdentities, listing: SourceListing) -> SourceImage:
    asset, labels = state.asset, []
    for label in state.user.to_labels():
        try:
            labels.append(validate_label(label))
        except UsageError as error:
            listing.problems.append(f"{asset.display_name}: a tag is left out: {error}")
    return SourceImage(
        asset.id,
        asset.display_name,
        asset.stamp,
        fingerprint=identities.get_fingerprint(asset),
        labels=tuple(labels),
        rejected=state.removed.to_labels(),
        capture=asset.capture,
        size=(asset.width, asset.height),
        byte_count=asset.byte_count,
    )
