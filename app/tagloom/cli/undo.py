"""`tagloom undo`: remove what `tagloom write` added."""

from pathlib import Path
from typing import Annotated

import typer

from tagloom.cli.terminal import print_result, print_warning, show_progress
from tagloom.cli.write import DryRunOption, EncodingOption, IgnoreOption, TargetsArgument, report_runs


def undo(
    targets: TargetsArgument,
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
    from tagloom.connectors.files.target import FilesTarget
    from tagloom.connectors.target import TargetOptions
    from tagloom.integrations.immich import is_immich_url
    from tagloom.metadata.text import validate_encoding
    from tagloom.repository import ModelRepository
    from tagloom.writing.runner import undo_labels

    options = TargetOptions(embed=embed, encoding=validate_encoding(encoding), dry_run=dry_run, is_undo=True)
    paths = [Path(target) for target in targets if not is_immich_url(target)]
    with (
        ModelRepository.open(model) as repository,
        FilesTarget(paths, repository, options, ignore=ignore or ()) as files,
        show_progress() as progress,
    ):
        for url in filter(is_immich_url, targets):
            from tagloom.integrations.immich_tags import undo_immich_tags

            if undo_immich_tags(
                url,
                repository,
                dry_run=dry_run,
                progress=progress,
                print_result=print_result,
                print_warning=print_warning,
            ):
                raise typer.Exit(1)
        report_runs([files] if paths else [], lambda target: undo_labels(target, repository, progress=progress))
