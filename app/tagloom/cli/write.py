"""`tagloom write`: accepted labels into XMP sidecars, image files or Immich."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tagloom.cli.options import ModelOption
from tagloom.cli.terminal import print_result, print_warning, show_progress

if TYPE_CHECKING:
    from tagloom.connectors.target import AnyTarget, Outcome

# Not `Path`, which would collapse the slashes of a URL.
TargetsArgument = Annotated[
    list[str], typer.Argument(metavar="PATH", help="Image files, directories of them, or immich+https://HOST.")
]
ToolOption = Annotated[
    Literal["lightroom", "digikam", "darktable", "immich"] | None,
    typer.Option("--for", case_sensitive=False, help="Write the sidecars that this tool reads."),
]
MinPrecisionOption = Annotated[
    float,
    typer.Option(
        "--min-precision",
        metavar="P",
        min=0,
        max=1,
        help="Write each label from the score at which its held-out precision reaches this.",
    ),
]
MinScoreOption = Annotated[
    float | None,
    typer.Option("--min-score", metavar="P", min=0, max=1, help="The score that an accepted label also needs."),
]
TopKOption = Annotated[
    int | None, typer.Option("--top-k", metavar="K", min=1, help="The maximum number of tags, and of concepts.")
]
IncludeOption = Annotated[
    list[str] | None,
    typer.Option("--include", metavar="LABEL", help="Add or take back only this label or branch. Repeatable."),
]
ExcludeOption = Annotated[
    list[str] | None, typer.Option("--exclude", metavar="LABEL", help="Never write this label or branch. Repeatable.")
]
EmbedOption = Annotated[
    bool, typer.Option("--embed", help="Write into the image files, except proprietary raw files. Needs ExifTool.")
]
IgnoreOption = Annotated[
    list[str] | None, typer.Option("--ignore", metavar="PATTERN", help="Leave out the paths that match. Repeatable.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change no photo.")]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The encoding of IPTC and EXIF text that is not UTF-8.")
]


def write(
    locations: TargetsArgument,
    model: ModelOption = None,
    tool: ToolOption = None,
    embed: EmbedOption = False,
    min_precision: MinPrecisionOption = 0.8,
    min_score: MinScoreOption = None,
    top_k: TopKOption = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    reset: Annotated[
        bool, typer.Option("--reset-removed", help="Forget which labels you removed, and write them again.")
    ] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Allow taking back most of the written labels.")] = False,
    ignore: IgnoreOption = None,
    darktable_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="darktable's library.db, if it is not in its usual location.")
    ] = None,
    encoding: EncodingOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Add accepted labels to XMP sidecars, and take back outdated ones. Images are changed only with --embed."""
    from tagloom.annotation.tagger import Tagger
    from tagloom.connectors.registry import open_targets
    from tagloom.connectors.target import TargetOptions
    from tagloom.metadata.text import validate_encoding
    from tagloom.repository import ModelRepository
    from tagloom.writing.policy import WriteOptions, WritePolicy
    from tagloom.writing.runner import write_labels

    options = TargetOptions(tool, embed, validate_encoding(encoding), darktable_library, dry_run)
    with (
        ModelRepository.open(model) as repository,
        open_targets(locations, repository, options, ignore=ignore or ()) as targets,
        show_progress() as progress,
    ):
        tagger = Tagger(repository, progress=progress, lazy=True)
        policy = WritePolicy(tagger, WriteOptions(min_precision, min_score, top_k, include or (), exclude or ()))
        print_warning(policy.format_summary())
        report_runs(targets, partial(write_labels, policy=policy, reset=reset, prune=prune, progress=progress))


def report_runs(targets: Sequence[AnyTarget], run: Callable[[AnyTarget], Iterable[Outcome]]) -> None:
    """Print the outcomes of `run` on each of `targets`, and exit with 1 if any photo failed."""
    from tagloom.writing.report import RunReport

    report = RunReport(print_result, print_warning)
    for target in targets:
        for outcome in run(target):
            report.add(outcome)
    lines = report.format_summary(dry_run=any(target.options.dry_run for target in targets))
    for line in lines + [line for target in targets for line in target.format_notes()]:
        print_warning(line)
    if report.failed_names:
        raise typer.Exit(1)
