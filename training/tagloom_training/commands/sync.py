"""`tagloom sync`."""

import re
import signal
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tagloom.cli.terminal import print_result, print_warning, show_progress
from tagloom.cli.write import (
    EmbedOption,
    ExcludeOption,
    IncludeOption,
    MinPrecisionOption,
    MinScoreOption,
    ToolOption,
    TopKOption,
)
from tagloom.errors import TagloomError, UsageError
from tagloom_training.commands.train import IgnoreOption, parse_patterns

if TYPE_CHECKING:
    from tagloom.ingestion.sync_state import SyncState
    from tagloom_training.pipeline.sync import SyncOptions

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_MAX_INTERVAL = timedelta(days=365)
_FIRST_RETRY_DELAY = timedelta(seconds=5)
"""The pause after a failed pass, as when a server is still starting. It doubles up to the interval."""


def sync(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...", help="Only these sources, which are added if they are new. Default: all."
        ),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(
            "--model",
            "--out",
            metavar="DIR",
            help="The model directory. Default: TAGLOOM_MODEL, else the one in your data directory.",
        ),
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Repeat after this pause, such as 30s, 15m, 6h or 1d.")
    ] = None,
    min_changes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Refit when N images have changed. Default: 5%, and at most 200."),
    ] = None,
    ignore: IgnoreOption = None,
    write: Annotated[bool, typer.Option("--write", help="Write labels to sidecars and to Immich.")] = False,
    tool: ToolOption = None,
    embed: EmbedOption = False,
    min_precision: MinPrecisionOption = 0.8,
    min_score: MinScoreOption = None,
    top_k: TopKOption = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
) -> None:
    """Update the library from every source, refit if enough has changed, and optionally write labels back."""
    from tagloom.connectors.target import TargetOptions
    from tagloom.writing.policy import WriteOptions
    from tagloom_training.pipeline.sync import SyncOptions

    write_options = WriteOptions(min_precision, min_score, top_k, tuple(include or ()), tuple(exclude or ()))
    if not write and (tool or embed or write_options != WriteOptions()):
        raise UsageError("The options that choose and write labels need --write.")
    interval = None if every is None else parse_interval(every)
    options = SyncOptions(
        sources or (),
        parse_patterns(ignore),
        write_options if write else None,
        TargetOptions(tool, embed),
        min_changes,
        interval,
    )
    if interval is None:
        raise typer.Exit(0 if _run_pass(model, options).state == "ok" else 1)

    # As a container's first process, Python would ignore the signal that `docker stop` sends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    delay = None
    while True:
        retry_delay = min(2 * delay if delay else _FIRST_RETRY_DELAY, interval)
        try:
            delay = None if _run_pass(model, replace(options, retry_delay=retry_delay)).state == "ok" else retry_delay
        except UsageError:
            raise
        except (TagloomError, OSError) as error:
            print_warning(f"error: {error}")
            delay = retry_delay
        time.sleep((delay or interval).total_seconds())


def parse_interval(text: str) -> timedelta:
    """Parse a whole number followed by `s`, `m`, `h` or `d`."""
    match = re.fullmatch(r"([0-9]{1,8})([smhd])", text.strip().lower())
    interval = timedelta(seconds=int(match[1]) * _SECONDS_PER_UNIT[match[2]]) if match else timedelta()
    if not timedelta() < interval <= _MAX_INTERVAL:
        raise UsageError(f"--every {text!r} is not a duration from 1s to 365d. Write it like 30s, 15m, 6h or 1d.")
    return interval


def _run_pass(model: Path | None, options: SyncOptions) -> SyncState:
    from tagloom.repository import ModelRepository
    from tagloom_training.pipeline.sync import SyncPass

    with ModelRepository.open(model, create=bool(options.sources)) as repository, show_progress() as progress:
        state = SyncPass(repository, options, progress=progress, report=print_warning, notify=print_result).run()
    print_result(
        f"{time.strftime('%Y-%m-%d %H:%M:%S')} Pass {'finished' if state.state == 'ok' else 'failed'}: "
        f"{sum(source.ok for source in state.sources)} of {len(state.sources)} sources up to date; images: "
        f"{state.encoded_count:,} encoded, {state.written_count:,} written, {state.waiting_count:,} waiting, "
        f"{state.unfitted_count:,} changed since the last fit."
    )
    return state
