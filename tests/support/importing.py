"""The import step of `train`, without the fit."""

from pathlib import Path
from typing import Any

from tagloom.connectors.registry import create_source
from tagloom.features import FeatureExtractor
from tagloom.ingestion.encoding import EncodingPool
from tagloom.ingestion.importing import ImportCounts, SourceImporter
from tagloom.ingestion.planning import plan_import
from tagloom.ingestion.scanning import ImportContext
from tagloom.library import Library
from tagloom.progress import MessageCallback, ProgressCallback, ignore_message, ignore_progress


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
    with (connector := create_source(source)).connect():
        context = ImportContext(library, library.sources.get_images(), blocks, prune=prune, progress=progress)
        importer = SourceImporter(
            plan_import(context, connector, overrides), FeatureExtractor(blocks), EncodingPool(), report
        )
        importer.store_images()
        return importer.finish_import()
