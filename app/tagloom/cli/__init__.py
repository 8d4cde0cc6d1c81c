"""The `tagloom` command: the table of subcommands, and the mapping of errors to exit statuses.

A subcommand is one function, whose module defers slow imports, because `--help` imports every such module.
"""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from tagloom.cli.terminal import print_warning
from tagloom.errors import TagloomError, UsageError

_ENTRY_POINT_GROUP = "tagloom.commands"
_BUILT_IN_COMMANDS = {
    "serve": "serve:run_service",
    "annotate": "annotate:annotate",
    "write": "write:write",
    "undo": "undo:undo",
    "audit": "curation:audit_library",
    "duplicates": "curation:list_duplicates",
    "labels": "labels:commands",
    "export-labels": "labels:export_labels",
    "versions": "versions:commands",
    "rollback": "versions:rollback",
    "export": "repository:export",
    "backup": "repository:backup",
    "move-library": "repository:move_library",
}
"""Command name -> `module:attribute` within this package: a function, or a `Typer` with subcommands."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one subcommand, then exit with 0 (done), 1 (some input failed) or 2 (wrong usage)."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may contain undecodable bytes.
    atexit.register(gc.freeze)  # The final garbage collection would take 0.3 s after a training's imports.
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _create_application(arguments[0] if arguments else None)(arguments, prog_name="tagloom")
    except (TagloomError, OSError) as error:
        print_warning(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _create_application(requested: str | None) -> typer.Typer:
    # Plain help, because importing rich takes longer than everything else.
    application = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    commands = _find_commands()
    for name in [requested] if requested in commands else commands:
        if isinstance(command := commands[name].load(), typer.Typer):
            application.add_typer(command, name=name)
        else:
            application.command(name)(command)
    return application


def _find_commands() -> dict[str, metadata.EntryPoint]:
    built_in = [
        metadata.EntryPoint(name, f"{__name__}.{target}", _ENTRY_POINT_GROUP)
        for name, target in _BUILT_IN_COMMANDS.items()
    ]
    commands = [*built_in, *metadata.entry_points(group=_ENTRY_POINT_GROUP)]
    return {command.name: command for command in sorted(commands, key=lambda command: command.name)}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("tagloom", metadata.version("tagloom"))
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Learn a photo collection's own vocabulary, then tag new pictures."""
