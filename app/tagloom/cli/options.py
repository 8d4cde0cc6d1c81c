"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Literal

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
# Spelled out, because importing `tagloom.model.Method` would load NumPy for `--help`.
MethodOption = Annotated[
    Literal["blend", "s-c2mr", "u-c2mr", "mpmf", "kernel-ridge"], typer.Option("--method", help="The scoring method.")
]
TopKOption = Annotated[int, typer.Option("--top-k", metavar="K", min=1, help="The maximum number of results.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON lines on standard output.")]
