"""`tagloom sources`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from tagloom.cli.options import JsonOption, ModelOption
from tagloom.cli.terminal import print_json, print_result, print_warning
from tagloom.errors import NotFoundError

if TYPE_CHECKING:
    from tagloom.library import StoredSource


def sources(
    model: ModelOption = None,
    remove: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="Remove this source's images from the library. Its files are not touched."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """List the sources of a model directory with their options, or remove one."""
    from tagloom.connectors.registry import create_source
    from tagloom.repository import ModelRepository

    with ModelRepository.open(model) as repository:
        stored = repository.library.sources.get_sources() if repository.has_library else {}
        if remove is None:
            for source in stored.values():
                _print_source(source, json=json)
            if not stored:
                print_warning(f"{repository.path} has no sources. Add one with: tagloom train SOURCE")
            return
        name = remove if remove in stored else create_source(remove).name
        if name not in stored:
            raise NotFoundError(f"{name} is not a source. The sources are: {', '.join(stored) or 'none'}.")
        with repository.version_store.lock_training():
            image_count = repository.library.sources.remove_source(stored[name].number)
    if json:
        print_json({"name": name, "removed_count": image_count})
    else:
        print_result(f"Removed {name} and its {image_count:,} images. To refit without them, run: tagloom train")


def _print_source(source: StoredSource, *, json: bool) -> None:
    from tagloom.connectors.registry import create_source
    from tagloom.connectors.source import SourceOptions, get_source_location

    options = SourceOptions.from_stored(source.options).to_stored()
    is_missing = create_source(get_source_location(source)).is_missing()
    if json:
        counts = {"image_count": source.image_count, "labeled_count": source.labeled_count}
        print_json({"name": source.name, **counts, "missing": is_missing, "options": options})
        return
    defaults = SourceOptions().to_stored()
    arguments = [
        f"--{key.replace('_', '-')} {shlex.quote(item)}"
        for key, value in options.items()
        if value != defaults[key]
        for item in ([value] if isinstance(value, str) else value)
    ]
    columns = [source.name, f"{source.image_count:,} images, {source.labeled_count:,} labelled", *arguments]
    print_result("  ".join([*columns, "(missing)"] if is_missing else columns))
