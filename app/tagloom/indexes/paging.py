"""Keyset pagination of ranked results, so that an edit between two requests neither repeats nor skips a result."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from tagloom.arrays import BoolArray, FloatArray, IntArray
from tagloom.errors import UsageError

_MAX_COUNT = 2**40
"""Larger than any library, and small enough for NumPy's integers."""


class Page[Item](BaseModel):
    """One page of a list."""

    results: list[Item]
    next: str | None = Field(description="Pass it as `after` to get the next page. Null on the last page.")
    total: int | None = Field(description="The number of results on all pages. Null if that needs a full scan.")


@dataclass(frozen=True, slots=True)
class PageRequest:
    """Up to `size` results, ordered by descending key and then by ascending id, that follow `last_key, last_id`."""

    size: int
    offset: int = 0
    last_key: float = np.inf
    last_id: int = -1

    @classmethod
    def parse_cursor(cls, size: int | None, after: str | None = None) -> Self:
        """Create a request for `size` results, or all for `None`. `after` is the previous page's `next`."""
        size = _MAX_COUNT if size is None else min(size, _MAX_COUNT)
        if not after:
            return cls(size)
        try:
            offset, last_key, last_id = after.split("_")
            request = cls(size, int(offset), float(last_key), int(last_id))
            if 0 <= request.offset < _MAX_COUNT and np.isfinite(request.last_key) and 0 <= request.last_id < 2**63:
                return request
        except ValueError:
            pass
        raise UsageError("Invalid after: expected the `next` of the previous page.")

    def mark_remaining(self, keys: FloatArray, ids: IntArray) -> BoolArray:
        """Mark the results that follow the cursor. Both arguments have shape (results,)."""
        keys = keys.astype(np.float64, copy=False)
        is_remaining: BoolArray = (keys < self.last_key) | ((keys == self.last_key) & (ids > self.last_id))
        return is_remaining

    def select_page(self, keys: FloatArray, ids: IntArray) -> tuple[IntArray, str | None]:
        """Return the indexes of this page's results among the unsorted `keys` and `ids`, and the next cursor."""
        indexes = np.flatnonzero(self.mark_remaining(keys, ids))
        has_next = len(indexes) > self.size > 0
        if has_next:
            indexes = indexes[keys[indexes] >= np.partition(keys[indexes], -self.size)[-self.size]]
        indexes = indexes[np.lexsort((ids[indexes], -keys[indexes]))[: self.size]]
        return indexes, self.format_cursor(float(keys[indexes[-1]]), int(ids[indexes[-1]])) if has_next else None

    def format_cursor(self, last_key: float, last_id: int) -> str:
        """Return the cursor that follows a full page."""
        return f"{self.offset + self.size}_{last_key!r}_{last_id}".replace("+", "")
