"""The commands that manage a model directory: `export`, `backup` and `move-library`."""

from pathlib import Path
from typing import Annotated

import typer

from tagloom.cli.options import ModelOption
from tagloom.cli.terminal import print_result, print_warning, show_progress
from tagloom.errors import UsageError

DestinationArgument = Annotated[
    Path | None, typer.Argument(metavar="DESTINATION", help="A new or empty output directory.")
]
OutOption = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="The same as DESTINATION.")]


def export(destination: DestinationArgument = None, model: ModelOption = None, out: OutOption = None) -> None:
    """Write the current version to a new directory, with no images, ids or feedback."""
    from tagloom.repository import ModelRepository
    from tagloom.repository.transfer import export_model

    destination = _select_destination(destination, out)
    with ModelRepository.open(model) as repository:
        print_result(f"Exported version {export_model(repository, destination)} to {destination}.")
        if repository.has_library and repository.library.get_terms():
            print_warning(
                "The export does not hold the vocabulary's terms. To copy them, run tagloom labels export FILE, "
                f"then tagloom labels import FILE --model {destination}"
            )


def backup(destination: DestinationArgument = None, model: ModelOption = None, out: OutOption = None) -> None:
    """Copy the versions and the library to a new directory, even while serving or training."""
    from tagloom.repository import ModelRepository
    from tagloom.repository.transfer import create_backup

    destination = _select_destination(destination, out)
    with ModelRepository.open(model) as repository, show_progress() as progress:
        create_backup(repository, destination, progress)
    print_result(f"Backed up to {destination}. It is a model directory: to restore it, serve it or move it back.")


def move_library(
    to: Annotated[
        str,
        typer.Option(
            metavar="URL", envvar="TAGLOOM_DATABASE_URL", help="An empty database: postgresql://user@host/database."
        ),
    ],
    model: ModelOption = None,
) -> None:
    """Move a model directory's library and versions into PostgreSQL, for replicas to share."""
    from tagloom.repository import ModelRepository
    from tagloom.repository.model_repository import LIBRARY_FILE
    from tagloom.repository.transfer import move_to_database

    with ModelRepository.open(model, database_url="") as repository:
        with show_progress() as progress:
            move_to_database(repository, to, progress)
        print_result(f"The database now holds the model and {repository.library.count_images():,} images.")
    print_result("Set TAGLOOM_DATABASE_URL wherever tagloom runs; it takes precedence over the model directory.")
    print_result(f"{repository.path / LIBRARY_FILE} still holds thumbnails: delete it once the new setup works.")


def _select_destination(destination: Path | None, out: Path | None) -> Path:
    if (selected := destination or out) is None or (destination and out):
        raise UsageError("Give the output directory once: as DESTINATION or with --out.")
    return selected
