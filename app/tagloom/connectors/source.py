"""`Source`: where images and people's labels come from. `tagloom.ingestion` compares one with the library."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tagloom.connectors.examples import SourceListing
from tagloom.connectors.files.directory import TagsFrom
from tagloom.connectors.target import AnyTarget, TargetOptions
from tagloom.errors import ImageError
from tagloom.images import Fingerprint, escape_path
from tagloom.labels import Label
from tagloom.library import ImageRecord, Library, StoredImage, StoredSource
from tagloom.library.sources import StoredOptions
from tagloom.metadata.capture import CaptureMetadata
from tagloom.progress import ProgressCallback
from tagloom.repository import ModelRepository

LOCATION_STATE_KEY, WAITING_STATE_KEY = "path", "waiting"


class ImageNotReadyError(ImageError):
    """The source cannot deliver the image yet. The next run asks again."""


class SourceOptions(StoredOptions, frozen=True):
    """The options of `train` that are stored with each source. `encoding` is empty unless it was given."""

    tags_from: TagsFrom = "keywords"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    prefix: str = ""
    encoding: str = ""


@dataclass(slots=True)
class SourceImage:
    """An image that is new or has changed.

    Attributes:
        name: Its id within the source, without the prefix.
        location: How a message names it, such as its row in a table.
        stamp: A value that changes when the image file does.
        path: Its file, if that is local.
        fingerprint: None until the file has been read.
        is_complete: Whether the attributes below are final. If not, `Source.load_image` sets them.
        labels: The user's labels. None that tagloom wrote is among them.
        rejected: The labels that tagloom wrote and the user removed.
        capture: When and where it was taken.
        size: The upright width and height.
        byte_count: The size of the file.
    """

    name: str
    location: str
    stamp: str | None
    path: Path | None = None
    fingerprint: Fingerprint | None = None
    is_complete: bool = True
    labels: tuple[Label, ...] = ()
    rejected: tuple[Label, ...] = ()
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    size: tuple[int | None, int | None] | None = None
    byte_count: int | None = None


@dataclass(frozen=True, slots=True)
class ScanRequest:
    """What a source needs in order to report its changes.

    Attributes:
        library: Holds the records of what tagloom wrote.
        options: The source's options.
        stored_images: The images that the library has from this source, by name.
        is_changed: Takes an image's name, a change token and its local file. The source calls it for each image that it
            lists, and reads those for which it returns True. The token's `repr` must differ after any change.
        cursor: `SourceChanges.cursor` of the last finished import, with the ids that wait under `WAITING_STATE_KEY`.
        is_full: Whether every image must be listed, whatever the cursor says.
        settle: Whether to wait for files that are being written, and to report those that still change as waiting.
        progress: Receives the stage and the counts.
    """

    library: Library
    options: SourceOptions
    stored_images: Mapping[str, StoredImage]
    is_changed: Callable[[str, object, Path | None], bool]
    cursor: Mapping[str, Any]
    is_full: bool
    settle: bool
    progress: ProgressCallback


@dataclass(slots=True)
class SourceChanges:
    """The result of a scan. A stored image that was not listed, and is not named here, is gone.

    Attributes:
        listing: The problems, and what is unreadable or left out. Its examples are not used.
        images: The new and changed images.
        retained_names: The stored images that stay as they are without being listed.
        waiting_names: The images to read in a later run.
        cursor: JSON values for the next scan.
        save_records: Stores what the scan revealed about written labels. It is not called if the import is refused.
    """

    listing: SourceListing
    images: list[SourceImage] = field(default_factory=list)
    retained_names: set[str] = field(default_factory=set)
    waiting_names: set[str] = field(default_factory=set)
    cursor: dict[str, Any] = field(default_factory=dict)
    save_records: Callable[[], None] = lambda: None


class SourceMatch(NamedTuple):
    """A stored source that `source` is, or that it replaces if it holds more than `min_share` of its photos."""

    stored: StoredSource
    source: Source
    min_share: float | None = None


class Source(Protocol):
    """A collection of labelled images. Creating one does no I/O beyond resolving a path.

    Attributes:
        location: The normalized argument that names it.
        waiting_reason: The reason under which a report counts its waiting images.
    """

    location: str
    waiting_reason: str = "still being copied"

    @property
    def name(self) -> str:
        """`location` as valid text, under which the source is stored."""
        return escape_path(self.location)

    def connect(self, *, for_writing: bool = False) -> AbstractContextManager[object]:
        """Check that the source is reachable, or raise `SourceError`. Scanning and loading need this context."""

    def scan(self, request: ScanRequest) -> SourceChanges:
        """List the source, and read the labels of what has changed. Nothing is decoded."""

    def load_image(self, image: SourceImage, request: ScanRequest, scratch_directory: Path) -> Path | bytes:
        """Complete and identify `image`, and return its file. Thread-safe. May raise `ImageError`."""

    def open_target(
        self,
        repository: ModelRepository,
        options: TargetOptions,
        images: Mapping[str, StoredImage],
    ) -> AbstractContextManager[AnyTarget | None]:
        """Open the target for the source's stored `images`, by name. It is None if the source is read-only."""
        return nullcontext()

    def transfer_records(self, library: Library, old_identity: str, record: ImageRecord) -> None:
        """Let the records of written labels follow a picture that was saved again, and is now stored as `record`."""
        return

    def adapt_overrides(self, overrides: Mapping[str, object]) -> Mapping[str, object]:
        """Return `overrides` of `SourceOptions` with those that this source fixes, or raise `UsageError`."""
        return overrides

    def find_matches(self, library: Library, sources: Mapping[str, StoredSource]) -> Iterator[SourceMatch]:
        """Yield the stored `sources` that this one may be, the likeliest first, given that none has its name."""
        return iter(())

    def contains(self, name: str) -> bool:
        """Return whether a scan of this source covers the source `name`."""
        return False

    def is_missing(self) -> bool:
        """Return whether the source is known to be absent, without connecting."""
        return False


def get_file_age(path: Path) -> float:
    """Return the seconds since the last write. Copying can preserve the modification time, but not the change time."""
    try:
        return time.time() - path.stat().st_ctime
    except OSError:
        return 0


def get_source_location(source: StoredSource) -> str:
    """Return the location of `source`. Its name has escapes in place of bytes that are not UTF-8."""
    location = os.fsdecode(bytes.fromhex(source.state.get(LOCATION_STATE_KEY, "")))
    return location if escape_path(location) == source.name else source.name


def select_source_images(source: StoredSource, images: Mapping[str, StoredImage]) -> dict[str, StoredImage]:
    """Return those of the library's `images` that came from `source`, by name."""
    prefix = source.options["prefix"]
    return {id.removeprefix(prefix): image for id, image in images.items() if image.source == source.number}
