"""`tagloom labels` and `tagloom export-labels`: the vocabulary, its history, and people's labels as a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tagloom.cli.options import JsonOption, ModelOption, TopKOption
from tagloom.cli.terminal import print_json, print_result, print_warning, show_progress
from tagloom.errors import ModelError, UsageError

if TYPE_CHECKING:
    from tagloom.annotation.vocabulary import ServedVocabulary
    from tagloom.library import Edit
    from tagloom.repository import ModelRepository

KindOption = Annotated[Literal["tag", "concept"], typer.Option(help="The kind of the label.")]

commands = typer.Typer(rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def select_model(context: typer.Context, model: ModelOption = None, as_json: JsonOption = False) -> None:
    """List, rename, merge and delete labels. Without a subcommand, list them."""
    if context.invoked_subcommand is None:
        list_labels(model, as_json=as_json)
    else:  # These options are accepted before the subcommand too.
        context.default_map = {context.invoked_subcommand: {"model": model, "as_json": as_json}}


@commands.command("list")
def list_labels(
    model: ModelOption = None,
    include_unused: Annotated[bool, typer.Option("--all", help="Include starter labels that no image has.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the labels, with the number of images that have each."""
    from tagloom.curation import labels

    with _open_vocabulary(model) as (repository, vocabulary):
        summaries = labels.list_labels(repository, vocabulary)
    listed = [label for label in summaries if include_unused or label.library_count or label.origin == "library"]
    for label in sorted(listed, key=lambda label: (-label.library_count, label.name)):
        if as_json:
            print_json(label.model_dump(mode="json"))
        else:
            print_result(f"{label.library_count:>8,}  {label.kind:<7}  {label.label.full_name}")
    if not listed:
        print_warning("No image has a label. --all lists the starter's labels.")


@commands.command("rename")
def rename_label(
    old_name: Annotated[str, typer.Argument(metavar="FROM")],
    new_name: Annotated[str, typer.Argument(metavar="TO")],
    kind: KindOption = "tag",
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rename a label, or merge it into TO if that exists. A bar separates levels."""
    from tagloom.curation import labels

    with _open_vocabulary(model) as (repository, vocabulary):
        _print_edit(labels.rename_label(repository.library, vocabulary, old_name, new_name, kind), as_json)


@commands.command("delete")
def delete_label(name: str, kind: KindOption = "tag", model: ModelOption = None, as_json: JsonOption = False) -> None:
    """Remove a label from the vocabulary. No photo or sidecar is changed."""
    from tagloom.curation import labels

    with _open_vocabulary(model) as (repository, vocabulary):
        _print_edit(labels.delete_label(repository.library, vocabulary, name, kind), as_json)


@commands.command("suggest")
def suggest_merges(model: ModelOption = None, top_k: TopKOption = 100, as_json: JsonOption = False) -> None:
    """List pairs of labels that are probably plurals, typos or synonyms."""
    from tagloom.search import Finder

    with _open_vocabulary(model) as (repository, vocabulary):
        suggestions = Finder(repository, vocabulary.model).suggest_merges(top_k)
    for item in suggestions:
        if as_json:
            print_json(item.model_dump())
        else:
            names = f"{item.old_name} ({item.from_count:,}) -> {item.new_name} ({item.to_count:,})"
            print_result(f"{item.reason:<7}  {item.kind:<7}  {names}")
    print_warning(f"Suggestions: {len(suggestions)}. Apply one with: tagloom labels rename FROM TO")


@commands.command("history")
def list_history(model: ModelOption = None, top_k: TopKOption = 50, as_json: JsonOption = False) -> None:
    """List the edits of labels, newest first."""
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        for edit in repository.library.get_history(top_k).edits if repository.has_library else []:
            _print_edit(edit, as_json)


@commands.command("undo")
def undo_edit(
    edit_id: Annotated[int, typer.Argument(metavar="ID", min=0, max=2**31 - 1, help="As `history` lists it.")],
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Undo one edit of labels, and keep all others."""
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        _print_edit(repository.library.undo_edit(edit_id), as_json)


def export_labels(
    path: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, help="A .csv or .tsv file to write.")],
    model: ModelOption = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE if it exists.")] = False,
) -> None:
    """Write people's labels and rejections as a table that `train` reads."""
    from tagloom.curation import labels
    from tagloom.repository import ModelRepository

    if path.suffix.lower() not in {".csv", ".tsv"}:
        raise UsageError(f"FILE must end in .csv or .tsv, got {path.name!r}.")
    if path.exists() and not force:
        raise UsageError(f"{path} exists. Pass --force to overwrite it.")
    with ModelRepository.open(model) as repository, show_progress() as progress:
        if not repository.has_library:
            raise ModelError(f"{repository.path} has no library, so there are no labels to export.")
        counts = labels.export_labels(repository.library, path, progress)
    print_result(f"Wrote the labels of {counts.image_count:,} images to {path}")
    if counts.thumbnail_count:
        print_result(
            f"Wrote thumbnails of {counts.thumbnail_count:,} images without a file to {counts.thumbnail_directory}"
        )


@contextmanager
def _open_vocabulary(model: Path | None) -> Iterator[tuple[ModelRepository, ServedVocabulary]]:
    from tagloom.annotation.vocabulary import VocabularyCache
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        yield repository, VocabularyCache(repository, repository.load_model()).get()


def _print_edit(edit: Edit, as_json: bool) -> None:
    from tagloom.curation.schemas import EditSummary

    summary = EditSummary.from_edit(edit)
    if as_json:
        print_json(summary.model_dump(mode="json"))
    else:
        suffix = " (undone)" if edit.undone else ""
        print_result(f"{edit.id:>6}  {summary.created_at.astimezone():%Y-%m-%d %H:%M}  {summary.summary}{suffix}")
