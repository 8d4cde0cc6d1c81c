"""The callbacks through which long-running work reports to a terminal or to the service."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, int, int], None]
"""Called with a stage's name, the number of finished steps, and the total number of steps (0 if unknown)."""

type MessageCallback = Callable[[str], None]
"""Called with one line of text for the user."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """A `ProgressCallback` that does nothing."""


def ignore_message(message: str) -> None:
    """A `MessageCallback` that does nothing."""
