"""`tagloom labels` and `tagloom export-labels`: the vocabulary, its history, and people's labels as a table."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

from tagloom.cli.options import JsonOption, ModelOption, TopKOption
from tagloom.cli.terminal import print_json, print_result, print_warning, show_progress
from tagloom.errors import ModelError, UsageError

if TYPE_CHECKING:
    from tagloom.annotation.vocabulary import ServedVocabulary
    from tagloom.connectors.vocabularies.formats import VocabularyFormat
    from tagloom.curation.schemas import EditSummary
    from tagloom.library import Edit, TermFields
    from tagloom.repository import ModelRepository

KindOption = Annotated[
    Literal["tag", "concept"] | None, typer.Option(help="The kind of the label. Default: that of the existing one.")
]

_EXPORT_FORMATS: dict[str, VocabularyFormat] = {
    ".csv": "csv",
    ".ttl": "turtle",
    ".rdf": "rdf-xml",
    ".xml": "rdf-xml",
    ".txt": "lightroom",
}

commands = typer.Typer(rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def select_model(context: typer.Context, model: ModelOption = None, as_json: JsonOption = False) -> None:
    """List and edit labels, and import or export a vocabulary. Without a subcommand, list them."""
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
            suffix = " (outside the closed vocabulary)" if vocabulary.is_closed and not label.in_vocabulary else ""
            print_result(f"{label.library_count:>8,}  {label.kind:<7}  {label.label.full_name}{suffix}")
    if not listed:
        print_warning("No image has a label. --all lists the starter's labels.")


@commands.command("rename")
def rename_label(
    old_name: Annotated[str, typer.Argument(metavar="FROM")],
    new_name: Annotated[str, typer.Argument(metavar="TO")],
    kind: KindOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rename a label, or merge it into TO if that exists. A bar separates levels."""
    from tagloom.curation import labels

    with _open_vocabulary(model) as (repository, vocabulary):
        _print_edit(labels.rename_label(repository.library, vocabulary, old_name, new_name, kind), as_json)


@commands.command("delete")
def delete_label(name: str, kind: KindOption = None, model: ModelOption = None, as_json: JsonOption = False) -> None:
    """Remove a label from the vocabulary. No photo or sidecar is changed."""
    from tagloom.curation import labels

    with _open_vocabulary(model) as (repository, vocabulary):
        _print_edit(labels.delete_label(repository.library, vocabulary, name, kind), as_json)


@commands.command("set")
def update_label(
    name: str,
    threshold: Annotated[
        str | None, typer.Option(metavar="P", help="The score from which it is accepted, or `auto` for training's.")
    ] = None,
    synonym: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Repeatable. They replace the earlier synonyms.")
    ] = None,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="What its pictures show.")] = None,
    group: Annotated[str | None, typer.Option(metavar="NAME", help="At most one label of a group applies.")] = None,
    term_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Returned with each score.")] = None,
    new_kind: Annotated[Literal["tag", "concept"] | None, typer.Option(help="Change its kind.")] = None,
    kind: KindOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change the fields of one label. An empty text clears a field."""
    from tagloom.curation import labels

    values = {"synonyms": synonym, "description": description, "group": group, "id": term_id, "kind": new_kind}
    fields = cast("TermFields", {field: value for field, value in values.items() if value is not None})
    if threshold is not None:
        try:
            fields["threshold"] = None if threshold in {"", "auto"} else float(threshold)
        except ValueError:
            raise UsageError(f"--threshold must be a number from 0 to 1 or auto, got {threshold!r}.") from None
    with _open_vocabulary(model) as (repository, vocabulary):
        _print_edit(labels.update_label(repository.library, vocabulary, name, fields, kind), as_json)


@commands.command("import")
def import_vocabulary(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="SKOS, a Lightroom keyword list, or a table.")],
    closed: Annotated[
        bool | None, typer.Option("--closed/--open", help="Predict and accept only these terms. Default: as before.")
    ] = None,
    language: Annotated[str | None, typer.Option(metavar="TAG", help="For SKOS: the language of the names.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The file's encoding, if not UTF-8.")] = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace the vocabulary's terms with those of FILE, as one edit. It applies without training."""
    from tagloom.curation import vocabulary
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model, create=bool(model and not model.exists())) as repository:
        with show_progress() as progress:
            result = vocabulary.import_vocabulary(
                repository, path, closed=closed, language=language, encoding=encoding, progress=progress
            )
        assert result.edit is not None
        for warning in result.warnings:
            print_warning(warning)
        if names := result.edit.details.get("other_label_examples"):
            print_warning(f"Labels outside the vocabulary stay on their images, such as: {', '.join(names)}")
        _print_summary(result.edit, as_json)


@commands.command("export")
def export_vocabulary(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", dir_okay=False, help=".csv, .ttl or .rdf (SKOS), or .txt (Lightroom).")
    ],
    model: ModelOption = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE if it exists.")] = False,
) -> None:
    """Write the vocabulary's terms, with the library's other labels unless it is closed."""
    from tagloom.atomic_io import write_atomically
    from tagloom.curation import vocabulary
    from tagloom.repository import ModelRepository

    _check_output_path(path, _EXPORT_FORMATS, force)
    with ModelRepository.open(model) as repository:
        write_atomically(path, vocabulary.export_vocabulary(repository, _EXPORT_FORMATS[path.suffix.lower()]))
    print_result(f"Wrote the vocabulary to {path}")


@commands.command("close")
def close_vocabulary(model: ModelOption = None, as_json: JsonOption = False) -> None:
    """Predict and accept only the vocabulary's terms."""
    with _open_vocabulary(model) as (repository, _):
        _print_edit(repository.library.set_closed(True), as_json)


@commands.command("open")
def open_vocabulary(model: ModelOption = None, as_json: JsonOption = False) -> None:
    """Predict and accept other labels beside the vocabulary's terms."""
    with _open_vocabulary(model) as (repository, _):
        _print_edit(repository.library.set_closed(False), as_json)


@commands.command("precision")
def list_operating_points(
    name: Annotated[str | None, typer.Argument(metavar="[LABEL]", help="Measure only this label.")] = None,
    kind: KindOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what each --min-precision delivers on held-out images."""
    from tagloom.curation.precision import format_curve, measure_precision_curves

    with _open_vocabulary(model) as (_, vocabulary):
        curves = measure_precision_curves(vocabulary, name, kind)
    for curve in curves:
        if as_json:
            print_json(curve.model_dump())
            continue
        print_result(f"{name or curve.kind.capitalize() + 's'}, on {curve.images:,} held-out images")
        print_result(format_curve(curve))
    if not curves:
        print_warning("There are no held-out scores, so --min-precision P accepts a label from a score of P.")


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

    _check_output_path(path, (".csv", ".tsv"), force)
    with ModelRepository.open(model) as repository, show_progress() as progress:
        if not repository.has_library:
            raise ModelError(f"{repository.path} has no library, so there are no labels to export.")
        counts = labels.export_labels(repository.library, path, progress)
    print_result(f"Wrote the labels of {counts.image_count:,} images to {path}")
    if counts.thumbnail_count:
        print_result(
            f"Wrote thumbnails of {counts.thumbnail_count:,} images without a file to {counts.thumbnail_directory}"
        )


def _check_output_path(path: Path, suffixes: Collection[str], force: bool) -> None:
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"FILE must end in {' or '.join(suffixes)}, got {path.name!r}.")
    if path.exists() and not force:
        raise UsageError(f"{path} exists. Pass --force to overwrite it.")


@contextmanager
def _open_vocabulary(model: Path | None) -> Iterator[tuple[ModelRepository, ServedVocabulary]]:
    from tagloom.annotation.vocabulary import VocabularyCache
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        yield repository, VocabularyCache(repository, repository.load_model()).get()


def _print_edit(edit: Edit, as_json: bool) -> None:
    from tagloom.curation.schemas import EditSummary

    _print_summary(EditSummary.from_edit(edit), as_json)


def _print_summary(edit: EditSummary, as_json: bool) -> None:
    if as_json:
        print_json(edit.model_dump(mode="json"))
    else:
        suffix = " (undone)" if edit.undone else ""
        print_result(f"{edit.id:>6}  {edit.created_at.astimezone():%Y-%m-%d %H:%M}  {edit.summary}{suffix}")
