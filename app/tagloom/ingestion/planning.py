"""Deciding which stored source a location is, and what importing it removes. A refusal leaves the library unchanged."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tagloom.connectors.registry import create_source
from tagloom.connectors.source import Source, SourceMatch, SourceOptions, get_source_location
from tagloom.errors import SourceError, UsageError
from tagloom.ingestion.scanning import ImportContext, SourceScan
from tagloom.library import StoredSource

_MAX_LOST_IMAGE_SHARE = 0.1
_MAX_LOST_LABEL_SHARE = 0.5
_MIN_LOST_LABEL_COUNT = 5
"""Losing fewer labels than this is ordinary editing, however few the source has."""


class ImportPlan(NamedTuple):
    scan: SourceScan
    superseded_ids: list[str]
    """Images of other sources whose files this source lists under another id."""


def plan_import(context: ImportContext, source: Source, overrides: Mapping[str, object]) -> ImportPlan:
    """Scan `source` with its stored options and `overrides`. Raises `SourceError` if it is unreadable or unsafe."""
    sources = context.library.sources.get_sources()
    scan = _scan_source(context, source, sources, source.adapt_overrides(overrides))
    same_file_ids = []
    if context.take_over and scan.other_images:
        paths = {scan.own_images[id].path for id in scan.unchanged_ids}
        paths |= {os.fsencode(image.path) for image in scan.changed.values() if image.path}
        same_file_ids = [id for id, image in scan.other_images.items() if image.path and image.path in paths]
        _check_collisions(scan, set(same_file_ids), {stored.number: name for name, stored in sources.items()})
    plan = ImportPlan(scan, [id for id in same_file_ids if id not in scan.changed and id not in scan.waiting_ids])
    # An image that has not been read counts as lost, so the files are read only if they could change the verdict.
    if not context.prune and _find_loss(plan):
        scan.identify_images(list(scan.changed.values()))
        if message := _find_loss(plan):
            raise SourceError(message)
    return plan


def _scan_source(
    context: ImportContext, source: Source, sources: Mapping[str, StoredSource], overrides: Mapping[str, object]
) -> SourceScan:
    """The stored options decide how a source is read, so a source that has moved must be recognized first."""
    stored = sources.get(source.name)
    for match in [SourceMatch(stored, source)] if stored else source.find_matches(context.library, sources):
        if scan := _scan_match(context, source, match, overrides):
            return scan
    # A new source is read like a source that it contains, or else like the one added last.
    inner = [other for name, other in sources.items() if source.contains(name)]
    template = max(inner or sources.values(), key=lambda other: other.number, default=None)
    options = SourceOptions.from_stored(template.options if template else {})
    options = options.apply_overrides({"prefix": ""} | ({} if inner else {"encoding": "", "ignore": ()}))
    return SourceScan(context, source, None, options.apply_overrides(overrides))


def _scan_match(
    context: ImportContext, source: Source, match: SourceMatch, overrides: Mapping[str, object]
) -> SourceScan | None:
    """Return None if `source` turns out not to be the stored source of `match`."""
    stored, stored_options = match.stored, SourceOptions.from_stored(match.stored.options)
    options, is_part = stored_options.apply_overrides(overrides), match.source is not source
    if is_part and options != stored_options:
        raise UsageError(
            f"{source.name} is part of the source {stored.name}, and options apply to a whole source. Train that "
            f"source with them, or remove it first with: tagloom sources --remove {stored.name}"
        )
    if match.min_share is None:
        scan = SourceScan(context, match.source, stored, options)
        if is_part:
            scan.listing.problems.append(f"{source.name} is part of the source {stored.name}, which was read whole.")
        return scan
    if options.prefix != stored_options.prefix and not create_source(get_source_location(stored)).is_missing():
        return None  # A copy with its own prefix is a second source.
    try:
        scan = SourceScan(context, source, stored, options)
    except SourceError:
        return None
    scan.identify_images(list(scan.changed.values()))
    identities = scan.get_changed_identities()
    stored_identities = scan.get_stored_identities(list(scan.own_images.keys() - scan.unchanged_ids))
    shared_count = len(scan.unchanged_ids) + sum(identity in identities for identity in stored_identities)
    scan.listing.problems.append(f"This source replaces {stored.name}, whose photos it holds.")
    return scan if shared_count > match.min_share * stored.image_count else None


def _check_collisions(scan: SourceScan, same_file_ids: set[str], source_names: Mapping[int | None, str]) -> None:
    """An id that another source holds may be reused for the same photo, or if that photo gets a new id here."""
    shared = {id: image for id, image in scan.changed.items() if id in scan.other_images and id not in same_file_ids}
    scan.identify_images(list(shared.values()))
    colliding_ids = [
        id
        for (id, image), identity in zip(shared.items(), scan.get_stored_identities(list(shared)), strict=True)
        if image.fingerprint and image.fingerprint.identity != identity
    ]
    if colliding_ids:
        first_id, *other_ids = colliding_ids
        others = f", as do {len(other_ids):,} more ids" if other_ids else ""
        raise SourceError(
            f"The id {first_id} would collide with another image, from "
            f"{source_names[scan.other_images[first_id].source]}{others}. Nothing was changed. To keep both, give this "
            "source's ids a prefix with --prefix NAME/."
        )
    for number, count in Counter(scan.other_images[id].source for id in same_file_ids | shared.keys()).items():
        scan.listing.problems.append(
            f"{count:,} images that came from {source_names[number]} take their labels from this source."
        )


def _find_loss(plan: ImportPlan) -> str | None:
    """Return why the import needs `--prune`, if it does."""
    scan = plan.scan
    if not (scan.changed or scan.gone_ids):
        return None
    # What is left out on purpose, or is in another source, is no loss unless nothing is left: that is a missing disk.
    exempt_ids = set()
    if scan.gone_ids and (scan.changed or scan.unchanged_ids):
        elsewhere = {image.fingerprint.identity for image in scan.other_images.values()}
        exempt_ids = {id for id in scan.gone_ids if scan.own_images[id].fingerprint.identity in elsewhere}
        exempt_ids |= {id for id in scan.gone_ids if scan.listing.is_excluded(id.removeprefix(scan.options.prefix))}
    return _find_lost_images(scan, exempt_ids) or _find_lost_labels(plan, exempt_ids)


def _find_lost_images(scan: SourceScan, exempt_ids: set[str]) -> str | None:
    """An image is not lost if the source has the same photo under a new id."""
    ids, kept = [id for id in scan.gone_ids if id not in exempt_ids], scan.get_changed_identities()
    lost_ids = [id for id, identity in zip(ids, scan.get_stored_identities(ids), strict=True) if identity not in kept]
    if len(lost_ids) <= _MAX_LOST_IMAGE_SHARE * len(scan.own_images):
        return None
    return (
        f"{len(lost_ids):,} of the {len(scan.own_images):,} images from {scan.source.name} are no longer there, such "
        f"as {lost_ids[0]}. Is a disk unmounted? To drop them from the library, train with --prune."
    )


def _find_lost_labels(plan: ImportPlan, exempt_ids: set[str]) -> str | None:
    """Compare the numbers of labelled images and, unless the user chose other labels, the numbers of labels."""
    scan = plan.scan
    before = {id: image.label_count for id, image in scan.own_images.items() if id not in exempt_ids}
    taken_ids = scan.other_images.keys() & {*plan.superseded_ids, *scan.changed}
    taken = {id: scan.other_images[id].label_count for id in taken_ids}
    after = before | dict.fromkeys(scan.gone_ids, 0)
    after |= {id: len(scan.select_labels(image.labels)) for id, image in scan.changed.items()}

    totals = {"labelled images": (sum(map(bool, (before | taken).values())), sum(map(bool, after.values())))}
    stored = SourceOptions.from_stored(scan.stored.options) if scan.stored else scan.options
    if (stored.include, stored.exclude) == (scan.options.include, scan.options.exclude):
        totals["labels"] = sum(before.values()), sum(after.values())
    for unit, (old_count, new_count) in totals.items():
        if old_count - new_count >= _MIN_LOST_LABEL_COUNT and new_count < (1 - _MAX_LOST_LABEL_SHARE) * old_count:
            return (
                f"The {old_count:,} {unit} from {scan.source.name} would become {new_count:,}. Nothing was changed. "
                "Check its sidecars and --tags-from, --include and --exclude, or accept the loss: train with --prune."
            )
    return None
