"""The import step of `train`, without the fit."""

from pathlib import Path
from typing import Any

from tagloom.features import FeatureExtractor
from tagloom.ingestion.encoding import EncodingPool
from tagloom.library import Library
from tagloom.progress import MessageCallback, ProgressCallback, ignore_message, ignore_progress
from tagloom_training.pipeline.importing import ImportCounts, SourceImporter
from tagloom_training.pipeline.planning import ImportPlanner
from tagloom_training.pipeline.run import open_source


def import_source(
    library: Library,
    source: Path | str,
    *,
    blocks: tuple[str, ...] = ("color", "edge"),
    prune: bool = False,
    progress: ProgressCallback = ignore_progress,
    report: MessageCallback = ignore_message,
    **overrides: Any,
) -> ImportCounts:
    """Import `source` into `library`. `overrides` are fields of `SourceOptions`."""
    library.resolve_legacy_photos(progress)
    with open_source(source) as location:
        planner = ImportPlanner(library, library.sources.get_images(), blocks, prune=prune, progress=progress)
        importer = SourceImporter(library, planner.plan_import(location, overrides), progress, report)
        importer.store_images(FeatureExtractor(blocks), EncodingPool())
        return importer.finish_import()
