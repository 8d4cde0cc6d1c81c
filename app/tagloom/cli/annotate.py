"""`tagloom annotate`: annotate files and directories without a server."""

import io
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import tagloom
from tagloom.cli.options import JsonOption, MethodOption, ModelOption, PathsArgument, TopKOption
from tagloom.cli.terminal import print_json, print_result, print_warning, show_progress
from tagloom.errors import TagloomError, TooLargeError, UsageError

if TYPE_CHECKING:
    from tagloom.annotation.schemas import Annotation, ScoredLabel


def annotate(
    paths: PathsArgument,
    model: ModelOption = None,
    method: MethodOption = "blend",
    top_k: TopKOption = 10,
    min_score: Annotated[float, typer.Option(metavar="P", help="Omit labels with a lower score.")] = 0.0,
    min_precision: Annotated[
        float | None,
        typer.Option(metavar="P", help="Accept each label only from the score at which its held-out precision is P."),
    ] = None,
    origin: Annotated[
        Literal["library", "starter"] | None, typer.Option(help="List only the library's labels, or the starter's.")
    ] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A tag already known for the images, used as context. Repeatable."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Score only this label, which may be any text. Repeatable.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="With --json, add each label's region and examples, and the novelty.")
    ] = False,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a table that is safe to open in a spreadsheet.")] = False,
) -> None:
    """Annotate files or directories, without a server."""
    from tagloom.images import DiscoveryReport, escape_path, find_images

    if as_json and as_csv:
        raise UsageError("--json and --csv cannot be combined")
    if explain and not as_json:
        raise UsageError("--explain needs --json")
    skipped = DiscoveryReport()
    images_by_path = [list(find_images(path, skipped=skipped)) if path.is_dir() else [path] for path in paths]
    files = [file for images in images_by_path for file in images]
    directory_errors = dict(skipped.errors)
    for path, images in zip(paths, images_by_path, strict=True):
        if not images:
            directory_errors.setdefault(path, "the directory contains no images")
    for path, message in directory_errors.items():
        print_warning(f"{escape_path(path)}: {message}")

    failure_counts: Counter[str] = Counter()
    with show_progress() as progress:
        results = tagloom.load(model, progress=progress).annotate_all(
            files,
            top_k=top_k,
            min_score=min_score,
            method=method,
            tags=tag or (),
            labels=label or (),
            min_precision=min_precision,
            origin=origin,
            explain=explain,
        )
        print_annotation = _print_json if as_json else _print_csv if as_csv else _print_text
        if as_csv:
            _print_csv_header()
        for completed_count, (path, result) in enumerate(results, 1):
            print_annotation(escape_path(path), result)
            if isinstance(result, TagloomError):
                print_warning(f"{escape_path(path)}: {result}")
                failure_counts["over a size limit" if isinstance(result, TooLargeError) else "unreadable"] += 1
            if len(files) > 1:
                progress("Annotating", completed_count, len(files))

    if len(files) > 1 or any(path.is_dir() for path in paths):
        failures = "".join(f"; {count:,} {reason}" for reason, count in failure_counts.items())
        print_warning(f"Annotated {len(files) - failure_counts.total():,} of {len(files):,} images{failures}.")
    for line in skipped.format_summary():
        print_warning(line)
    if failure_counts or directory_errors:
        raise typer.Exit(1)


def _print_json(path: str, result: Annotation | TagloomError) -> None:
    print_json({"path": path, **({"error": str(result)} if isinstance(result, TagloomError) else result.model_dump())})


def _print_text(path: str, result: Annotation | TagloomError) -> None:
    if isinstance(result, TagloomError):
        return
    print_result(path)
    for heading, labels in ("concepts", result.concepts), ("tags", result.tags):
        if labels:
            print_result(f"  {heading + ':':<9} {', '.join(map(_format_label, labels))}")


def _format_label(label: ScoredLabel) -> str:
    text = f"{label.label} {label.score:.2f}"
    return text if label.accepted else f"({text})"


def _print_csv_header() -> None:
    from tagloom.annotation.table import format_csv_header

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print_result(format_csv_header("path").removesuffix("\n"))


def _print_csv(path: str, result: Annotation | TagloomError) -> None:
    from tagloom.annotation.table import format_csv_rows

    if lines := format_csv_rows(path, result):
        print_result(lines.removesuffix("\n"))
