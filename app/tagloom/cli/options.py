"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

PathsArgument = Annotated[
    list[Path], typer.Argument(metavar="PATH", readable=False, help="Image files, or directories of them.")
]
ModelOption = Annotated[
    Path | None,
    typer.Option(
        "--model", metavar="DIR", help="A model directory. Default: TAGLOOM_MODEL, else one in your data directory."
    ),
]
# Any text, which `validate_options` checks: importing `tagloom.model.Method` would load NumPy for `--help`.
MethodOption = Annotated[
    str,
    typer.Option("--method", metavar="NAME", help="The scoring method: blend, or one of the methods in it."),
]
TopKOption = Annotated[int, typer.Option("--top-k", metavar="K", min=1, help="The maximum number of results.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON lines on standard output.")]
