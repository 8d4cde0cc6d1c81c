"""`tagloom evaluate`: score a model on images that it was not trained on."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tagloom.cli.options import JsonOption, ModelOption
from tagloom.cli.terminal import print_json, print_result, print_warning, show_progress
from tagloom.errors import UsageError

_MAX_LISTED_LABELS = 10


def evaluate(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[SOURCE]", help="A table or a directory. Default: the held-out predictions stored at training."
        ),
    ] = None,
    model: ModelOption = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Also write a page with each label's metrics and worst errors."),
    ] = None,
    tags_from: Annotated[
        Literal["keywords", "folders", "text"], typer.Option(help="Where a directory's tags are.")
    ] = "keywords",
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of a table, caption files or undeclared IPTC text."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Paths of SOURCE to leave out. Repeatable.")
    ] = None,
    per_label: Annotated[bool, typer.Option("--per-label", help="List each label's metrics too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Score a model on images that it was not trained on."""
    from tagloom.annotation.tagger import Tagger
    from tagloom.atomic_io import write_atomically
    from tagloom.connectors.files.provenance import ProvenanceIndex
    from tagloom.connectors.reading import read_source
    from tagloom.curation.precision import format_curve
    from tagloom.repository import ModelRepository
    from tagloom_training.evaluation import predictions
    from tagloom_training.evaluation.report import render_report
    from tagloom_training.evaluation.summary import format_tables, summarize_methods

    if report is not None and (report.suffix.lower() not in {".html", ".htm"} or not report.parent.is_dir()):
        raise UsageError(f"--report takes an .html file in an existing directory, not {report}.")
    with ModelRepository.open(model) as repository:
        loaded_model, listing = repository.load_model(), None
        if source is None:
            evaluation = predictions.load_held_out_predictions(repository, loaded_model)
        else:
            records = repository.library.provenance.read_records() if repository.has_library else None
            provenance = ProvenanceIndex(records, lambda path: repository.identify(path).identity)
            listing = read_source(
                source, tags_from=tags_from, encoding=encoding, provenance=provenance, ignore=ignore or ()
            )
            for problem in listing.problems:
                print_warning(problem)
            with show_progress() as progress:
                tagger = Tagger(repository, loaded_model, progress=progress)
                evaluation = predictions.predict_source(tagger, listing, progress, print_warning)
        summaries = [summary for kind in evaluation.kinds for summary in summarize_methods(kind, evaluation.version)]
        if as_json:
            curves = {curve.kind: curve.model_dump()["points"] for curve in evaluation.curves}
            for summary in summaries:  # Each kind's default method comes first.
                print_json({**summary.to_record(), "operating_points": curves.pop(summary.kind, None)})
        else:
            print_result(f"Model {evaluation.version}, on {evaluation.description}. Brackets hold 95% intervals.")
            print_result(format_tables(summaries, per_label))
            for curve in evaluation.curves:
                print_result(f"\n{curve.kind.capitalize()}s, by --min-precision\n{format_curve(curve)}")
        if report is not None:
            write_atomically(report, render_report(evaluation, summaries))
            print_warning(f"Wrote {report}")

    if evaluation.excluded_counts:
        print_warning(f"Left out {predictions.format_excluded_counts(evaluation.excluded_counts)}.")
    if names := evaluation.unknown_labels:
        examples = ", ".join(names[:_MAX_LISTED_LABELS]) + (", ..." if len(names) > _MAX_LISTED_LABELS else "")
        print_warning(f"Left out the labels that the model has not learned ({len(names):,}): {examples}")
    for line in listing.skipped.format_summary() if listing else ():
        print_warning(line)
    if evaluation.excluded_counts[predictions.UNREADABLE] or (listing and listing.skipped.errors):
        raise typer.Exit(1)
