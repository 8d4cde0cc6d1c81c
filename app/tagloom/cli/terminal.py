"""Terminal output. Results go to standard output; progress and warnings go to standard error."""

import json
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tagloom.progress import ProgressCallback

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10


def print_result(text: str) -> None:
    """Print a result. A label or a file name in it is never interpreted as markup or as an escape sequence."""
    print(_escape_controls(text), flush=True)


def print_warning(text: str) -> None:
    """Like `print_result`, but to standard error."""
    print(_escape_controls(text), file=sys.stderr, flush=True)


def print_json(record: Mapping[str, object]) -> None:
    """Print one JSON line."""
    print(json.dumps(record), flush=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that shows a bar per stage on a terminal, else a periodic line. A total of 0 is unknown."""
    if not sys.stderr.isatty():
        yield _create_line_reporter()
        return

    from rich import progress as bars
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
    tasks: dict[str, bars.TaskID] = {}
    lock = threading.Lock()

    def report_progress(stage: str, done: int, total: int) -> None:
        with lock:
            if stage not in tasks:
                tasks[stage] = display.add_task(_escape_controls(stage), total=total or None)
        display.update(tasks[stage], completed=done, total=total or None)

    with display:
        yield report_progress


def _create_line_reporter() -> ProgressCallback:
    last_printed_at: dict[str, float] = {}

    def report_progress(stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage not in last_printed_at or now - last_printed_at[stage] >= _SECONDS_BETWEEN_LINES:
            last_printed_at[stage] = now
            print_warning(f"{stage}: {done} of {total}" if total else f"{stage}: {done}")

    return report_progress


def _escape_controls(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
