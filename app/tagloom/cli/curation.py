"""`tagloom audit` and `tagloom duplicates`."""

from contextlib import closing
from typing import Annotated, Literal

import typer

from tagloom.cli.options import JsonOption, ModelOption, TopKOption
from tagloom.cli.terminal import print_json, print_result, print_warning, show_progress


def audit_library(
    model: ModelOption = None,
    top_k: TopKOption = 50,
    min_score: Annotated[float, typer.Option(metavar="P", help="Leave out findings that are less certain.")] = 0.0,
    finding: Annotated[Literal["wrong", "missing"] | None, typer.Option(help="List only this kind of finding.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the library's probably wrong and probably missing tags."""
    from tagloom.repository import ModelRepository
    from tagloom.search import Finder

    with (
        closing(ModelRepository.open(model)) as repository,
        show_progress() as progress,
        closing(Finder(repository, repository.load_model(), progress=progress)) as finder,
    ):
        findings = finder.audit(top_k, min_score, finding)
    width = max((len(item.label) for item in findings), default=0)
    for item in findings:
        if as_json:
            print_json(item.model_dump(exclude_defaults=True))
        else:
            kind = "" if item.kind == "tag" else f"  ({item.kind})"
            print_result(f"{item.score:.2f}  {item.finding:<7}  {item.label:<{width}}  {item.id}{kind}")
    if not findings:
        print_warning("No findings. The audit looks only at images that people have labelled.")


def list_duplicates(model: ModelOption = None, as_json: JsonOption = False) -> None:
    """List groups of exact, resized and recompressed copies in the library."""
    from tagloom.repository import ModelRepository
    from tagloom.search import Finder

    with (
        closing(ModelRepository.open(model)) as repository,
        show_progress() as progress,
        closing(Finder(repository, repository.load_model(), progress=progress)) as finder,
    ):
        groups = finder.duplicates()
    for group in groups:
        if as_json:
            print_json(group.model_dump(include={"ids"}))
        else:
            print_result("\n".join(group.ids) + "\n")
    print_warning(f"Groups of copies: {len(groups)}")
