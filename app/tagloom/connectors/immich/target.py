"""An Immich server as a target.

After each change of an asset's tags, a job in Immich writes the asset's sidecar, reads it again and replaces the tags
with what it read. A second change before that job ends is lost, and so is every change in a read-only library. So each
asset gets one request at a time, and its tags are read back after the job.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from tagloom.connectors.immich.client import (
    UNDO_PERMISSIONS,
    WRITE_PERMISSIONS,
    ImmichAsset,
    ImmichClient,
    ImmichError,
    ImmichTag,
    connect_immich,
    format_tag_value,
    normalize_immich_url,
    parse_tag_values,
)
from tagloom.connectors.immich.external import find_refusal
from tagloom.connectors.immich.identities import AssetIdentities, find_immich_source
from tagloom.connectors.immich.records import AssetState, ImmichRecords, TagRecord
from tagloom.connectors.immich.tags import COMPANION_PREFIX
from tagloom.connectors.source import select_source_images
from tagloom.connectors.target import Outcome, TagChange, TagEdit, TargetItem, TargetOptions
from tagloom.errors import UsageError
from tagloom.images import Fingerprint
from tagloom.images.exclusions import IgnorePatterns
from tagloom.library import Library
from tagloom.metadata.fields import KeywordSet
from tagloom.repository import ModelRepository

_POLL_INTERVAL_SECONDS = 1.0
_JOB_TIMEOUT_SECONDS = 30.0
"""How long to wait for Immich's jobs while none of them finishes."""
_MAX_ATTEMPTS = 2
_MAX_FETCHED_COUNT = 500
"""More assets than this are quicker to find in a listing than one by one."""
_OFFLINE = "it is offline in Immich. Run again when its file is back."
_INACCESSIBLE = "it is locked or permanently deleted in Immich. If it is locked, unlock it and run again."
_NOT_KEPT = "Immich did not keep the change. It must be able to write a sidecar: is the library read-only?"
_NOT_SAVED = "Immich has not yet saved the change. Run again when its job queues are empty."


@dataclass(slots=True, kw_only=True)
class AssetPlan(Outcome):
    """The asset as first and last read, and the work that remains, companions included."""

    initial: AssetState
    state: AssetState
    values_to_add: list[str] = field(default_factory=list)
    tags_to_remove: list[ImmichTag] = field(default_factory=list)
    failed_attempts: int = 0


class ImmichTarget:
    """Records each change in `library` before requesting it. `asset_ids` restricts it to those assets."""

    name = "immich"

    def __init__(
        self,
        client: ImmichClient,
        library: Library,
        options: TargetOptions,
        *,
        asset_ids: Collection[str] | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        self.options, self._client, self._library = options, client, library
        self._asset_ids, self._ignore = asset_ids, IgnorePatterns(ignore)
        self._records = ImmichRecords(library, client)
        self._catalog = self._records.catalog
        self._outdated_values = self._catalog.get_outdated_values()
        self._withheld = KeywordSet()
        self._is_partial = asset_ids is not None and len(asset_ids) <= _MAX_FETCHED_COUNT

    def list_items(self) -> list[TargetItem]:
        assets = [asset for asset in self._assets.values() if not self._ignore.matches(asset.original_path)]
        if self.options.is_undo:
            return self._list_tagged_items(assets)
        assets = [asset for asset in assets if self._asset_ids is None or asset.id in self._asset_ids]
        return [TargetItem(asset.id, asset.display_name) for asset in assets if asset.is_available]

    def has_item(self, key: str) -> bool:
        return self._is_partial or (key in self._assets and self._assets[key].is_available)

    def get_change_token(self, item: TargetItem, identity: str) -> str:
        record = self._records.by_asset.get(item.key, TagRecord())
        return repr((self._assets[item.key].updated_at, record.own_ids, record.removed, self._outdated_values))

    def identify(self, item: TargetItem) -> Fingerprint:
        return self._identities.get_fingerprint(self._assets[item.key])

    def open_image(self, item: TargetItem) -> bytes:
        return self._client.download_preview(item.key)

    def read_tags(self, items: Sequence[TargetItem]) -> Iterator[AssetState | ImmichError]:
        assets = {asset.id: asset for asset in self._client.get_assets(item.key for item in items)}
        for item in items:
            if (asset := assets.get(item.key)) is None or asset.is_offline:
                yield ImmichError(_OFFLINE if asset else _INACCESSIBLE)
            else:
                yield self._records.read_state(asset, is_writer=True)

    def plan_change(self, item: TargetItem, state: AssetState, change: TagChange) -> AssetPlan:
        """Labels are compared as tags, because a renamed tag has several names."""
        asset, catalog = state.asset, self._catalog
        if change.is_reset:
            state = replace(state, record=state.record.model_copy(update={"removed": ()}))
        else:
            self._withheld |= change.added & self._records.deleted_keywords
            change = replace(change, added=change.added - self._records.deleted_keywords)
        values = [format_tag_value(keyword) for keyword in (*change.added, *change.kept)]
        expected_tags = {value: catalog.find_tag(value) for value in values}
        kept = [tag for tag in state.own_tags if tag in expected_tags.values() or tag.keyword not in change.removed]
        removed = [tag for tag in state.own_tags if tag not in kept]
        added = {
            tag.value if tag else value: None
            for value in values[: len(change.added)]
            if (tag := expected_tags[value]) not in asset.tags
        }
        companions = {tag: catalog.get_marked_tag(tag) for tag in asset.tags if catalog.get_marked_value(tag)}
        unmarked = [*added, *(tag.value for tag in kept if tag not in companions.values())]
        # A companion is removed before its label: left behind, it would claim a tag that the user adds later.
        obsolete = [
            tag for tag, marked in companions.items() if marked not in kept and not (marked and marked.value in added)
        ]
        plan = AssetPlan(item, initial=state, state=state, tags_to_remove=obsolete + removed)
        plan.values_to_add = [*added, *(COMPANION_PREFIX + value for value in unmarked)]
        if _has_work(plan) and (
            refusal := find_refusal(asset, is_adding=bool(plan.values_to_add), removed_tags=plan.tags_to_remove)
        ):
            return AssetPlan(item, error=refusal if added or removed else None, initial=state, state=state)
        plan.edits = _create_edits(item, added, [tag.value for tag in removed])
        return plan

    def apply_plans(self, plans: Sequence[AssetPlan]) -> Sequence[AssetPlan]:
        self._save_records(plans)
        while unfinished := list(filter(_has_work, plans)):
            self._run_round(unfinished)
        for plan in plans:
            before, after = ({tag.value for tag in state.own_tags} for state in (plan.initial, plan.state))
            plan.edits = _create_edits(plan.item, sorted(after - before), sorted(before - after))
        return plans

    def format_notes(self) -> list[str]:
        names = ", ".join(map(format_tag_value, self._withheld))
        return (
            [f"Withheld, because you deleted these tags (--reset-removed creates them again): {names}"] if names else []
        )

    @cached_property
    def _assets(self) -> dict[str, ImmichAsset]:
        assets = self._client.get_assets(self._asset_ids or ()) if self._is_partial else self._client.iter_assets()
        return {asset.id: asset for asset in assets}

    @cached_property
    def _identities(self) -> AssetIdentities:
        source = find_immich_source(self._library.sources.get_sources())
        images = select_source_images(source, self._library.sources.get_images()) if source else {}
        return AssetIdentities(images, [asset for asset in self._assets.values() if asset.is_offline])

    def _list_tagged_items(self, assets: Sequence[ImmichAsset]) -> list[TargetItem]:
        """Return the assets that have a companion tag or a record of a label, unless their file has moved."""
        records = self._records
        related_ids = [asset.id for asset in assets if asset.is_available and records.find_related_ids(asset)]
        for asset in self._client.get_assets(related_ids):
            records.stage_record(asset.id, records.read_state(asset, is_writer=True).record)
        tagged_ids = {id for id, record in records.by_asset.items() if record.own_ids}
        if companion_ids := [tag.id for tag in self._catalog.tags.values() if self._catalog.get_marked_value(tag)]:
            marked_assets = self._client.iter_assets({"tagIds": {"any": companion_ids}})
            tagged_ids |= {asset.id for asset in marked_assets if not asset.is_offline}
        unlisted = {id: records.by_asset.get(id, TagRecord()) for id in sorted(tagged_ids - self._assets.keys())}
        # An unlisted asset that was last seen in the trash is permanently deleted. Any other may be locked.
        return [TargetItem(asset.id, asset.display_name) for asset in assets if asset.id in tagged_ids] + [
            TargetItem(id, f"{'/'.join(record.file_names[:1])} ({id})")
            for id, record in unlisted.items()
            if not record.is_trashed
        ]

    def _run_round(self, plans: Sequence[AssetPlan]) -> None:
        """Send one request for each asset, to add its missing tags or else to remove some, and read it back."""
        values = {value for plan in plans for value in plan.values_to_add}
        if missing := sorted(value for value in values if not self._catalog.find_tag(value)):
            self._catalog.add_tags(self._client.create_tags(missing))
        requests: dict[tuple[bool, tuple[ImmichTag, ...]], list[AssetPlan]] = defaultdict(list)
        for plan in plans:
            if refused := [value for value in plan.values_to_add if not self._catalog.find_tag(value)]:
                plan.error = f"Immich did not create the tags {', '.join(refused)}"
                continue
            tags = tuple(filter(None, map(self._catalog.find_tag, sorted(plan.values_to_add))))
            tags = tags or tuple(plan.tags_to_remove[: None if self._client.can_remove_in_bulk else 1])
            requests[bool(plan.values_to_add), tags].append(plan)
        for (is_adding, tags), group in requests.items():
            for plan in group:
                plan.state = replace(plan.state, record=self._mark_pending(plan.state, tags))
            self._save_records(group)
            send_request = self._client.add_tags if is_adding else self._client.remove_tags
            send_request([tag.id for tag in tags], [plan.item.key for plan in group])

        requested = [plan for plan in plans if not plan.error]
        assets = self._wait_for_jobs([plan.state.asset for plan in requested])
        for plan in requested:
            self._check_result(plan, assets.get(plan.item.key))
        self._save_records(requested)

    def _mark_pending(self, state: AssetState, tags: Sequence[ImmichTag]) -> TagRecord:
        pending = {tag.value: tag.id for tag in tags if not self._catalog.get_marked_value(tag)}
        written = {value: id for value, id in state.record.written.items() if id not in pending.values()}
        update = {
            "written": written,
            "pending": state.record.pending | pending,
            "pending_since": state.asset.updated_at,
        }
        return state.record.model_copy(update=update)

    def _save_records(self, plans: Sequence[AssetPlan]) -> None:
        for plan in plans:
            self._records.stage_record(plan.item.key, plan.state.record)
        self._records.save_records()

    def _wait_for_jobs(self, assets: Sequence[ImmichAsset]) -> dict[str, ImmichAsset]:
        """Poll until Immich has processed `assets`, or until the timeout, and return their last states by id.

        The job raises `updatedAt` shortly before it replaces the tags, so two consecutive polls must agree on it.
        """
        initial_times = {asset.id: asset.updated_at for asset in assets}
        latest = {asset.id: asset for asset in assets}
        waiting_ids, deadline = list(latest), time.monotonic() + _JOB_TIMEOUT_SECONDS
        while waiting_ids and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            previous_times = {asset_id: latest.pop(asset_id).updated_at for asset_id in waiting_ids}
            waiting_ids = []
            for asset in self._client.get_assets(previous_times):
                latest[asset.id] = asset
                if asset.updated_at != previous_times[asset.id]:
                    deadline = time.monotonic() + _JOB_TIMEOUT_SECONDS
                if asset.updated_at != previous_times[asset.id] or asset.updated_at == initial_times[asset.id]:
                    waiting_ids.append(asset.id)
        return latest

    def _check_result(self, plan: AssetPlan, asset: ImmichAsset | None) -> None:
        """Update the state and the remaining work of `plan` from `asset` as read back."""
        if asset is None:
            plan.error = _INACCESSIBLE
            return
        before, work_count = plan.state, len(plan.values_to_add) + len(plan.tags_to_remove)
        plan.state = self._records.read_state(asset, is_writer=True)
        plan.values_to_add = [value for value in plan.values_to_add if self._catalog.find_tag(value) not in asset.tags]
        plan.tags_to_remove = [tag for tag in plan.tags_to_remove if tag in asset.tags]
        has_progressed = len(plan.values_to_add) + len(plan.tags_to_remove) < work_count
        plan.failed_attempts = 0 if has_progressed else plan.failed_attempts + 1
        if lost := before.user - asset.keywords:
            plan.error = f"these tags, which are not tagloom's, disappeared: {', '.join(map(format_tag_value, lost))}"
        elif plan.failed_attempts >= _MAX_ATTEMPTS:
            plan.error = _NOT_KEPT
        elif asset.updated_at == before.asset.updated_at and _has_work(plan):
            plan.error = _NOT_SAVED
        elif asset.updated_at == before.asset.updated_at:
            plan.notes.append(_NOT_SAVED)


@contextmanager
def open_immich_target(
    locations: Sequence[str], repository: ModelRepository, options: TargetOptions, *, ignore: Sequence[str] = ()
) -> Iterator[ImmichTarget]:
    if len(urls := set(map(normalize_immich_url, locations))) > 1:
        raise UsageError(
            f"One run has one API key, and so one Immich server, but these were named: {', '.join(sorted(urls))}"
        )
    with connect_immich(urls.pop(), UNDO_PERMISSIONS if options.is_undo else WRITE_PERMISSIONS) as client:
        if options.is_undo and not repository.has_library:
            raise UsageError(f"{repository.path} has no record of tags in Immich. Is it the right --model?")
        yield ImmichTarget(client, repository.library, options, ignore=ignore)


def _has_work(plan: AssetPlan) -> bool:
    return bool(plan.values_to_add or plan.tags_to_remove) and not plan.error


def _create_edits(item: TargetItem, added: Collection[str], removed: Collection[str]) -> list[TagEdit]:
    return (
        [TagEdit(item.name, "Photos in Immich", parse_tag_values(added), parse_tag_values(removed))]
        if added or removed
        else []
    )
