"""`tagloom train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tagloom.cli.terminal import print_result, print_warning, show_progress

_PATTERN_HELP = (
    'A label, a branch such as "People|Family", or a pattern such as "20??". Repeatable; "" clears the list.'
)

IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="PATTERN",
        help='Leave out these paths of the source, as in .gitignore. Stored with it. Repeatable; "" clears the list.',
    ),
]


def train(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="SOURCE",
            help="A directory of photos, a table, an annotation file, immich+https://HOST or s3://BUCKET/PREFIX. "
            "Without it: the library.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The model directory. Default: TAGLOOM_MODEL, else the one in your data directory."
        ),
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Blocks: color, edge, correlogram, texture, moments (together: classic), and at most one encoder: "
            "siglip2, siglip2-fast or siglip. With a siglip2 encoder, add tokens to find small and secondary objects. "
            "Default for a new model directory: color,edge,siglip2,tokens.",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Default: 0.")] = None,
    tags_from: Annotated[
        Literal["keywords", "folders", "text"] | None,
        typer.Option(
            help="Where a directory's tags are: keywords and sidecars (default), directory names, or photo.txt."
        ),
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help=f"Read only these. {_PATTERN_HELP}")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="Leave these out, as in --include.")
    ] = None,
    ignore: IgnoreOption = None,
    prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Put this before each id of the source.")] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of a table, caption files or undeclared IPTC text."),
    ] = None,
    starter: Annotated[
        bool | None,
        typer.Option(
            "--starter/--no-starter",
            help="Keep all the starter's labels, or none. Default: they yield as your own labels grow.",
        ),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Allow losing a tenth of the source's images, or most of its labels.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Publish a version even if nothing changed, or if it is worse.")
    ] = False,
    retune: Annotated[bool, typer.Option("--retune", help="Choose the hyperparameters again.")] = False,
    activate: Annotated[
        bool,
        typer.Option(
            "--activate/--no-activate",
            help="Make the new version current, or only retain it for `tagloom versions compare`.",
        ),
    ] = True,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Encode and tune on this Dask scheduler's workers.")
    ] = None,
) -> None:
    """Learn from a source and publish a new version.

    Run again, it keeps the directory's settings, reads only new and changed images, and fits only if something changed.
    """
    from tagloom_training import pipeline

    with show_progress() as progress:
        trained = pipeline.train(
            source,
            out,
            features=features,
            seed=seed,
            starter=starter,
            tags_from=tags_from,
            include=parse_patterns(include),
            exclude=parse_patterns(exclude),
            ignore=parse_patterns(ignore),
            prefix=prefix,
            encoding=encoding,
            prune=prune,
            force=force,
            retune=retune,
            activate=activate,
            scheduler=scheduler,
            progress=progress,
            report=print_warning,
            notify=print_warning,
        )
    if trained.tally:
        print_result(f"Images: {trained.tally.format_summary()}")
    if trained.backfilled_count:
        print_result(f"Encoded {trained.backfilled_count:,} images of the library for the new features.")
    if trained.is_published:
        from tagloom_training.evaluation import format_held_out_summary

        version = trained.model.version
        if activate:
            print_result(f"Version {version} is now current in {trained.directory}.")
        else:
            print_result(
                f"Version {version} is retained in {trained.directory}, and is not current. See what it changes with: "
                f"tagloom versions compare --to {version}"
            )
        print_result(format_held_out_summary(trained.model))
    else:
        print_result(f"Nothing has changed: version {trained.model.version} stays current in {trained.directory}.")
    for line in trained.skipped.format_summary():
        print_warning(line)


def parse_patterns(patterns: list[str] | None) -> list[str] | None:
    """Return None if the option is absent. A blank pattern is dropped, so that `""` gives an empty list."""
    return [pattern for pattern in patterns if pattern.strip()] if patterns else None
