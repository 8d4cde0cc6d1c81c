"""One memory budget for all the decoding in a process: large images wait for it in order, and small ones never."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tagloom.errors import TooLargeError

DECODING_BYTES = 2**30
"""Enough for the pixel limit at Pillow's four bytes a pixel, and half of a 2 GB process."""

_MAX_UNCOUNTED_BYTES = 16 * 2**20
_queue_lock = threading.Lock()
_budget_changed = threading.Condition()
_reserved_bytes = 0


@contextmanager
def reserve_memory(byte_count: float) -> Iterator[None]:
    """Wait until `byte_count` bytes of the budget are free, and hold them. Nested use could deadlock.

    Raises `TooLargeError` if `byte_count` exceeds `DECODING_BYTES`.
    """
    global _reserved_bytes
    if byte_count > DECODING_BYTES:
        raise TooLargeError(
            f"the image has too many pixels for its format: decoding it would take {byte_count / 2**20:,.0f} MiB, "
            f"and the limit is {DECODING_BYTES // 2**20:,} MiB. Save it smaller, or as a baseline JPEG"
        )
    counted_bytes = int(byte_count) if byte_count > _MAX_UNCOUNTED_BYTES else 0
    # The first waiter holds the queue lock, or a stream of medium images would starve a large one.
    with _queue_lock if counted_bytes else nullcontext(), _budget_changed:
        _budget_changed.wait_for(lambda: _reserved_bytes + counted_bytes <= DECODING_BYTES)
        _reserved_bytes += counted_bytes
    try:
        yield
    finally:
        with _budget_changed:
            _reserved_bytes -= counted_bytes
            _budget_changed.notify_all()
