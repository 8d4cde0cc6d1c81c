"""`tagloom undo`: remove what `tagloom write` added."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tagloom.cli.terminal import show_progress
from tagloom.cli.write import DryRunOption, EncodingOption, IgnoreOption, TargetsArgument, report_runs


def undo(
    locations: TargetsArgument,
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The model directory that wrote. Needed for Immich, or if an editor dropped the marker."
        ),
    ] = None,
    embed: Annotated[
        bool, typer.Option("--embed", help="Also change the images into which an editor exported the labels.")
    ] = False,
    ignore: IgnoreOption = None,
    encoding: EncodingOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Remove exactly the labels that `write` added."""
    from tagloom.connectors.registry import open_targets
    from tagloom.connectors.target import TargetOptions
    from tagloom.metadata.text import validate_encoding
    from tagloom.repository import ModelRepository
    from tagloom.writing.runner import undo_labels

    options = TargetOptions(embed=embed, encoding=validate_encoding(encoding), dry_run=dry_run, is_undo=True)
    with (
        ModelRepository.open(model) as repository,
        open_targets(locations, repository, options, ignore=ignore or ()) as targets,
        show_progress() as progress,
    ):
        report_runs(targets, partial(undo_labels, repository=repository, progress=progress))
