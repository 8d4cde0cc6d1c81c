"""Context links from capture metadata: what an image's event and coordinates say about its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import FloatArray, IntArray, logit, make_row_slices, sigmoid
from tagloom.metadata.capture import CaptureMetadata

_EARTH_RADIUS_KILOMETERS = 6_371


def compute_positions(latitudes: FloatArray, longitudes: FloatArray) -> FloatArray:
    """Convert degrees to images x 3 Cartesian positions in kilometers. Unknown coordinates (NaN) give NaN."""
    latitudes, longitudes = np.radians(latitudes), np.radians(longitudes)
    directions = np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)
    positions: FloatArray = _EARTH_RADIUS_KILOMETERS * np.stack(directions, axis=1)
    return positions


def compute_distances(positions: FloatArray, others: FloatArray) -> FloatArray:
    """Return positions x others distances in kilometers, along the chord. Both must be float64."""
    distances: FloatArray = np.sqrt(np.maximum(2 * _EARTH_RADIUS_KILOMETERS**2 - 2 * positions @ others.T, 0))
    return distances


@dataclass(frozen=True)
class EventIndex:
    """The library's events: first those with capture times, in time order, then the directories of undated images."""

    stored_names: ClassVar = {"starts": "start_times", "ends": "end_times"}

    start_times: FloatArray
    """Seconds since 1970. The spans include a margin, and do not overlap."""
    end_times: FloatArray
    lower_corners: FloatArray
    """timed events x 3: the bounding box of their positions, with a margin; NaN if they have none."""
    upper_corners: FloatArray
    directories: tuple[str, ...]

    @cached_property
    def _directory_events(self) -> dict[str | None, int]:
        return {directory: event for event, directory in enumerate(self.directories, len(self.start_times))}

    def find_events(self, times: FloatArray, positions: FloatArray, directories: Sequence[str | None]) -> IntArray:
        """Return each image's event, or -1. `times` and `positions` (images x 3) are NaN where unknown."""
        events = np.array([self._directory_events.get(directory, -1) for directory in directories], dtype=np.intp)
        events[~np.isnan(times)] = -1
        if len(self.start_times):
            nearest = np.maximum(np.searchsorted(self.start_times, times, side="right") - 1, 0)
            is_during = (times >= self.start_times[nearest]) & (times <= self.end_times[nearest])
            is_elsewhere = (positions < self.lower_corners[nearest]) | (positions > self.upper_corners[nearest])
            events = np.where(is_during & ~is_elsewhere.any(axis=1), nearest, events)
        return events


@dataclass(frozen=True)
class EventContext:
    """Adjusts visual scores by event. Event-bound labels apply in their events, or near their coordinates, only."""

    stored_names: ClassVar = {"offsets": "logit_offsets"}

    index: EventIndex
    logit_offsets: csr_array
    """events x labels: how much more or less often a label occurs in an event than its pixels predict."""
    bound_columns: IntArray
    event_probabilities: csr_array
    """events x event-bound labels."""
    sites: FloatArray
    """sites x 3: the positions at which place labels were given."""
    site_radii: FloatArray
    site_probabilities: csr_array
    """sites x event-bound labels, with one label in each row."""
    outside_factor: float
    """Multiplies an event-bound label's visual score in an image that was taken at another time or place."""
    unknown_factor: float
    """Likewise in an image without capture metadata. It keeps the ranking, and is under every threshold."""

    def adjust_scores(self, scores: FloatArray, captures: Sequence[CaptureMetadata] | None) -> None:
        """Update `scores` (images x labels) in place, given each image's capture metadata, if any."""
        if captures is None:
            scores[:, self.bound_columns] *= self.unknown_factor
            return
        times, latitudes, longitudes = np.array([(c.taken_at, c.latitude, c.longitude) for c in captures], float).T
        positions = compute_positions(latitudes, longitudes)
        events = self.index.find_events(times, positions, [capture.directory for capture in captures])
        rows = np.flatnonzero(events >= 0)
        offsets = self.logit_offsets[events[rows]].tocoo()
        cells = rows[offsets.row], offsets.col
        scores[cells] = sigmoid(logit(scores[cells]) + offsets.data)

        context = np.zeros((len(scores), len(self.bound_columns)), dtype=np.float32)
        context[rows] = self.event_probabilities[events[rows]].toarray()
        for part in make_row_slices(len(scores) if len(self.sites) else 0, len(self.sites)):
            images, sites = np.nonzero(compute_distances(positions[part], self.sites) <= self.site_radii)
            labels = self.site_probabilities.indices[sites]
            np.maximum.at(context[part], (images, labels), self.site_probabilities.data[sites])
        is_unknown = np.isnan(times) & np.isnan(latitudes) & (events < 0)
        factors = np.where(is_unknown, self.unknown_factor, self.outside_factor)[:, None]
        scores[:, self.bound_columns] = np.maximum(context, factors * scores[:, self.bound_columns])
