"""`tagloom versions` and `tagloom rollback`: list, compare and activate the versions of a model directory."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from tagloom.cli.options import JsonOption, ModelOption, TopKOption
from tagloom.cli.terminal import print_json, print_result, show_progress

if TYPE_CHECKING:
    from tagloom.curation.version_schemas import LabelQuality, VersionComparison

commands = typer.Typer(rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def select_model(context: typer.Context, model: ModelOption = None, as_json: JsonOption = False) -> None:
    """List, compare and activate versions. Without a subcommand, list them."""
    if context.invoked_subcommand is None:
        list_versions(model, as_json)
    else:
        context.default_map = {context.invoked_subcommand: {"model": model, "as_json": as_json}}


@commands.command("list")
def list_versions(model: ModelOption = None, as_json: JsonOption = False) -> None:
    """List the retained versions, newest first. A star marks the current one."""
    from tagloom.repository import ModelRepository
    from tagloom.repository.catalog import VersionCatalog

    with ModelRepository.open(model) as repository:
        summaries = VersionCatalog(repository).list_versions()
    for summary in summaries:
        if as_json:
            print_json(summary.model_dump(mode="json"))
            continue
        cells = [f"{'*' if summary.current else ' '} {summary.version}"]
        if summary.created:
            cells.append(f"{summary.created.astimezone():%Y-%m-%d %H:%M}")
            cells.append(f"{summary.images:,} images  {summary.label_count:,} labels")
        cells += [f"{kind} mAP {metrics.mean_average_precision:.3f}" for kind, metrics in summary.held_out.items()]
        print_result("  ".join([*cells, summary.error or ""]).rstrip())


@commands.command("compare")
def compare_versions(
    from_version: Annotated[
        str | None,
        typer.Option("--from", metavar="VERSION", help="Default: the current version, or the one before --to."),
    ] = None,
    to_version: Annotated[
        str | None,
        typer.Option("--to", metavar="VERSION", help="Default: the last version that is not active, else the current."),
    ] = None,
    model: ModelOption = None,
    top_k: TopKOption = 20,
    as_json: JsonOption = False,
) -> None:
    """List the labels whose accepted counts differ most between two versions."""
    from tagloom.repository import ModelRepository
    from tagloom.search import Finder

    with ModelRepository.open(model) as repository, show_progress() as progress:
        old_model, new_model = map(repository.load_model, repository.select_comparison(from_version, to_version))
        with (
            closing(Finder(repository, old_model, progress=progress)) as old,
            closing(Finder(repository, new_model, progress=progress)) as new,
        ):
            comparison = old.compare_with(new, top_k)
    if as_json:
        print_json(comparison.model_dump(mode="json"))
    else:
        _print_comparison(comparison)


@commands.command("activate")
def activate_version(version: Annotated[str, typer.Argument(metavar="VERSION")], model: ModelOption = None) -> None:
    """Make a retained version current. The library does not change."""
    rollback(model, version)


def rollback(
    model: ModelOption = None,
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Select this version: an earlier or a rolled-back one.")
    ] = None,
) -> None:
    """Return to the version before the current one. The library does not change."""
    from tagloom.ingestion.encoding import encode_missing_features
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        previous_version = repository.get_current_version()
        restored = repository.rollback(to)
        print_result(f"The current version is now {restored.version}.")
        if previous_version and previous_version != restored.version:
            print_result(f"To return to {previous_version}, run: tagloom versions activate {previous_version}")
        if repository.has_library:
            with show_progress() as progress:
                extractor = restored.create_extractor(progress=progress, lazy=True)
                encode_missing_features(repository.library, extractor, progress=progress)


def _print_comparison(comparison: VersionComparison) -> None:
    print_result(f"From {comparison.from_version} to {comparison.to_version}, on {comparison.image_count:,} images.")
    if comparison.skipped_count:
        print_result(f"{comparison.skipped_count:,} images are left out: they lack the features of one version.")
    if held_out := comparison.held_out:
        print_result(
            f"Held-out mAP of {held_out.label_count:,} labels, on {held_out.images:,} images: "
            f"{held_out.from_mean_average_precision:.3f} to {held_out.to_mean_average_precision:.3f}"
            f"{'' if held_out.comparable else ' (not comparable: only one version held out whole events)'}"
        )
    names = [change.label if change.kind == "tag" else f"{change.label} (concept)" for change in comparison.labels]
    width = max(map(len, ["label", *names]))
    print_result(f"{'label':<{width}}     from       to   gained     lost  from AP  to AP  example")
    for name, change in zip(names, comparison.labels, strict=True):
        counts = change.from_count, change.to_count, change.gained_count, change.lost_count
        example_ids = change.gained_ids if change.gained_count >= change.lost_count else change.lost_ids
        cells = [
            f"{name:<{width}}",
            *(f"{count:>7,}" for count in counts),
            f"{_format_quality(change.from_quality):>7}",
            f"{_format_quality(change.to_quality):>5}",
            *example_ids[:1],
        ]
        print_result("  ".join(cells))


def _format_quality(quality: LabelQuality | None) -> str:
    return "-" if quality is None else f"{quality.average_precision:.2f}"
