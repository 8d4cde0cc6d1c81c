"""When and where a photo was taken: the context that groups photos into events."""

from collections.abc import Sequence
from dataclasses import dataclass

from tagloom.images.timestamps import parse_timestamp

__all__ = ["CaptureMetadata", "compute_degrees", "make_capture_metadata", "parse_timestamp"]


@dataclass(frozen=True, slots=True)
class CaptureMetadata:
    """Each field is None if it is unknown. `latitude` and `longitude` are known together or not at all."""

    taken_at: float | None = None
    """Seconds since 1970 by the camera's clock, read as UTC."""
    latitude: float | None = None
    """Degrees north."""
    longitude: float | None = None
    """Degrees east."""
    directory: str | None = None
    """The absolute directory of the file, as `escape_path` spells it."""

    def fill_missing(self, other: CaptureMetadata) -> CaptureMetadata:
        """Return a copy whose unknown fields come from `other`."""
        located = other if self.latitude is None else self
        return CaptureMetadata(
            other.taken_at if self.taken_at is None else self.taken_at,
            located.latitude,
            located.longitude,
            other.directory if self.directory is None else self.directory,
        )


def make_capture_metadata(date: str | None, latitude: float | None, longitude: float | None) -> CaptureMetadata:
    """Parse `date` and validate the position. A receiver without a fix records 0, 0, which counts as unknown."""
    if latitude is None or longitude is None or not (abs(latitude) <= 90 and abs(longitude) <= 180):
        return CaptureMetadata(parse_timestamp(date))
    return CaptureMetadata(parse_timestamp(date), *((latitude, longitude) if latitude or longitude else (None, None)))


def compute_degrees(parts: Sequence[float], reference: str) -> float | None:
    """Return signed degrees for up to three `parts` (degrees, minutes, seconds) and a `reference` such as `S`."""
    if not parts:
        return None
    degrees = sum(part / 60**index for index, part in enumerate(parts[:3]))
    return -abs(degrees) if reference.upper().startswith(("S", "W")) else degrees
