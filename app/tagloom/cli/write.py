"""`tagloom write`: accepted labels into XMP sidecars, image files or Immich."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tagloom.cli.options import ModelOption
from tagloom.cli.terminal import print_result, print_warning, show_progress

# Not `Path`, which would collapse the slashes of a URL.
TargetsArgument = Annotated[
    list[str], typer.Argument(metavar="PATH", help="Image files, directories of them, or immich+https://HOST.")
]
ToolOption = Annotated[
    Literal["lightroom", "digikam", "darktable"] | None,
    typer.Option("--for", case_sensitive=False, help="Write the sidecars that this tool reads."),
]
MinPrecisionOption = Annotated[
    float,
    typer.Option(
        "--min-precision",
        metavar="P",
        min=0,
        max=1,
        help="The required lower bound of a label's estimated precision. 0 admits every label.",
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
    list[str] | None, typer.Option("--include", metavar="LABEL", help="Write only this label or branch. Repeatable.")
]
ExcludeOption = Annotated[
    list[str] | None, typer.Option("--exclude", metavar="LABEL", help="Never write this label or branch. Repeatable.")
]
EmbedOption = Annotated[
    bool, typer.Option("--embed", help="Write into the image files, except proprietary raw files. Needs ExifTool.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change no photo.")]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The encoding of IPTC and EXIF text that is not UTF-8.")
]


def write(
    targets: TargetsArgument,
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
    darktable_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="darktable's library.db, if it is not in its usual location.")
    ] = None,
    encoding: EncodingOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Add accepted labels to XMP sidecars. Images are changed only with --embed."""
    from tagloom.annotation.tagger import Tagger
    from tagloom.integrations.immich import is_immich_url
    from tagloom.metadata.text import validate_encoding
    from tagloom.repository import ModelRepository
    from tagloom.writing.policy import WriteOptions, WritePolicy
    from tagloom.writing.report import RunReport
    from tagloom.writing.runner import write_photos

    validate_encoding(encoding)
    paths = [Path(target) for target in targets if not is_immich_url(target)]
    report = RunReport(print_result, print_warning, dry_run, tool)
    photos = report.find_photos(paths)
    with ModelRepository.open(model) as repository, show_progress() as progress:
        tagger = Tagger(repository, progress=progress, lazy=True)
        policy = WritePolicy(tagger, WriteOptions(min_precision, min_score, top_k, include or (), exclude or ()))
        print_warning(policy.format_summary())
        results = write_photos(
            photos,
            tagger,
            policy,
            tool=tool,
            embed=embed,
            dry_run=dry_run,
            reset=reset,
            encoding=encoding,
            darktable_library=darktable_library,
        )
        for done_count, result in enumerate(results if photos else (), start=1):
            report.add(result)
            progress("Writing", done_count, len(photos))
        immich_failure_count = 0
        for url in filter(is_immich_url, targets):
            from tagloom.integrations.immich_tags import write_immich_tags

            immich_failure_count += write_immich_tags(
                url,
                tagger,
                policy,
                dry_run=dry_run,
                reset=reset,
                progress=progress,
                print_result=print_result,
                print_warning=print_warning,
            )
    for line in report.format_summary() + report.format_next_steps() if paths else ():
        print_warning(line)
    if report.failure_count or immich_failure_count:
        raise typer.Exit(1)
