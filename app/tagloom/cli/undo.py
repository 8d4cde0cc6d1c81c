"""`tagloom undo`: remove what `tagloom write` added."""

from pathlib import Path
from typing import Annotated

import typer

from tagloom.cli.terminal import print_result, print_warning, show_progress
from tagloom.cli.write import DryRunOption, EncodingOption, TargetsArgument


def undo(
    targets: TargetsArgument,
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The model directory that wrote. Needed for Immich, or if an editor dropped the marker."
        ),
    ] = None,
    encoding: EncodingOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Remove exactly the labels that `write` added."""
    from tagloom.integrations.immich import is_immich_url
    from tagloom.metadata.text import validate_encoding
    from tagloom.repository import ModelRepository
    from tagloom.writing.report import RunReport
    from tagloom.writing.runner import undo_photos

    validate_encoding(encoding)
    paths = [Path(target) for target in targets if not is_immich_url(target)]
    report = RunReport(print_result, print_warning, dry_run)
    # Earlier releases wrote sidecars inside the libraries of photo applications.
    photos = report.find_photos(paths, enter_libraries=True)
    with show_progress() as progress:
        for done_count, result in enumerate(undo_photos(photos, model, dry_run=dry_run, encoding=encoding), start=1):
            report.add(result)
            progress("Undoing", done_count, len(photos))
        immich_failure_count = 0
        for url in filter(is_immich_url, targets):
            from tagloom.integrations.immich_tags import undo_immich_tags

            with ModelRepository.open(model) as repository:
                immich_failure_count += undo_immich_tags(
                    url,
                    repository,
                    dry_run=dry_run,
                    progress=progress,
                    print_result=print_result,
                    print_warning=print_warning,
                )
    for line in report.format_summary() if paths else ():
        print_warning(line)
    if report.failure_count or immich_failure_count:
        raise typer.Exit(1)
