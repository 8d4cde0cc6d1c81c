"""The kinds of source and target, by URL scheme. Any other location is a local path."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from tagloom.connectors.source import Source
from tagloom.connectors.target import AnyTarget, TargetOptions
from tagloom.errors import UsageError
from tagloom.repository import ModelRepository


class Connector(NamedTuple):
    """Names to import on first use, so that a run loads only the libraries of its own sources.

    Attributes:
        source: The `Source` class, which takes a location.
        target: The function that opens one target for several locations; None if the kind is read-only.
    """

    source: str
    target: str | None = None


_FILES = Connector("tagloom.connectors.files.source:FilesSource", "tagloom.connectors.files.source:open_files_target")
CONNECTORS = {
    "immich+http": Connector(
        "tagloom.connectors.immich.source:ImmichSource", "tagloom.connectors.immich.target:open_immich_target"
    ),
    "s3://": Connector("tagloom.connectors.object_store:BucketSource"),
}


def create_source(location: str | Path | os.PathLike[str]) -> Source:
    """Return the source that a command-line argument or a stored location names. It is not connected yet."""
    source: Source = resolve_name(_find_connector(os.fspath(location)).source)(os.fspath(location))
    return source


@contextmanager
def open_targets(
    locations: Sequence[str], repository: ModelRepository, options: TargetOptions, *, ignore: Sequence[str] = ()
) -> Iterator[list[AnyTarget]]:
    """Open one target for each kind among `locations`, without the paths that match `ignore`.

    Except in `undo`, the patterns that are stored with a source apply too.
    """
    groups: dict[str, list[str]] = {}
    for location in locations:
        if (target_name := _find_connector(location).target) is None:
            raise UsageError(f"{location} is a read-only source. Write to a local copy, and upload its sidecars.")
        groups.setdefault(target_name, []).append(location)
    with ExitStack() as resources:
        targets = []
        for target_name, group in groups.items():
            open_target: Callable[..., AbstractContextManager[AnyTarget]] = resolve_name(target_name)
            patterns = [*ignore, *([] if options.is_undo else _get_stored_patterns(repository, group))]
            targets.append(resources.enter_context(open_target(group, repository, options, ignore=patterns)))
        yield targets


def _find_connector(location: str) -> Connector:
    return next((connector for scheme, connector in CONNECTORS.items() if location.lower().startswith(scheme)), _FILES)


def _get_stored_patterns(repository: ModelRepository, locations: Sequence[str]) -> Iterator[str]:
    for stored in repository.library.sources.get_sources().values() if repository.has_library else ():
        if patterns := stored.options.get("ignore"):
            names = (create_source(location).name for location in locations)
            if any(name == stored.name or create_source(stored.name).contains(name) for name in names):
                yield from patterns
