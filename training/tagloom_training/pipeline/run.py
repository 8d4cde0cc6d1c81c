"""The steps of one training, in order."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from tagloom.annotation.texts import read_term_texts
from tagloom.connectors.files.directory import TagsFrom
from tagloom.connectors.registry import create_source
from tagloom.encoders import FAST_ENCODER, get_encoder
from tagloom.errors import ModelError, SourceError, UsageError
from tagloom.features import FeatureExtractor, parse_blocks
from tagloom.images import DiscoveryReport
from tagloom.ingestion.encoding import EncodingPool, encode_missing_features
from tagloom.ingestion.importing import ImportCounts, SourceImporter
from tagloom.ingestion.planning import plan_import
from tagloom.ingestion.scanning import ImportContext
from tagloom.library import Library
from tagloom.metadata.text import validate_encoding
from tagloom.model import Model
from tagloom.progress import MessageCallback, ProgressCallback, ignore_message, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.repository.state import generate_version_name
from tagloom_training.pipeline.settings import FitRecord, ModelSettings
from tagloom_training.pipeline.status import TimeEstimator, WorseModelError, record_status

IDLE_MESSAGE = "Nothing has changed since the current version was trained."

_MAX_LISTED_LABELS = 10


@dataclass(frozen=True, slots=True)
class TrainingResult:
    model: Model
    """The new version, or else the current one."""
    is_published: bool
    """False if nothing had changed, so that `model` was already current."""
    directory: Path
    tally: ImportCounts | None
    """None without a source."""
    skipped: DiscoveryReport
    """What the run left out, by reason."""
    backfilled_count: int
    """The photos of the library that lacked one of the feature blocks."""


class Trainer:
    """Fits and publishes versions of `repository`, with its stored settings and `overrides`.

    The caller holds the training lock. `report` receives a warning if the current version is unreadable.
    """

    def __init__(self, repository: ModelRepository, overrides: Mapping[str, object], report: MessageCallback) -> None:
        self._repository, self._library = repository, repository.library
        self.current_model = _load_current_model(repository, report)
        stored = ModelSettings.read(self._library) or ModelSettings(blocks=repository.get_default_blocks())
        self._stored_settings = stored.apply_overrides(
            {"blocks": self.current_model.blocks if self.current_model else None}
        )
        self.settings = self._stored_settings.apply_overrides(overrides)

    def create_extractor(self, progress: ProgressCallback) -> FeatureExtractor:
        """Return an extractor that reproduces the library's features. It loads the encoder only when needed."""
        encoder, references = get_encoder(self.settings.blocks), self.settings.reference_vectors
        reference = references.get(encoder.image.key) if encoder else None
        if encoder and self.current_model and encoder.image.key in self.current_model.manifest.extractors.values():
            reference = self.current_model.manifest.reference
        extractor = FeatureExtractor(self.settings.blocks, reference=reference, lazy=True, progress=progress)
        if encoder:
            overrides = {"reference_vectors": references | {encoder.image.key: extractor.get_reference_vector()}}
            self.settings = self.settings.apply_overrides(overrides)
            self._stored_settings = self._stored_settings.apply_overrides(overrides)

        # An interrupted first training resumes with its settings. Those of a later one apply once it is published.
        (self._stored_settings if self.current_model else self.settings).save(self._library)
        if self._repository.version_store.read_history() is None:
            self._repository.version_store.update_history(lambda history: history)
        return extractor

    def estimate_time(self, progress: ProgressCallback, notify: MessageCallback) -> ProgressCallback:
        """Return a callback that forwards to `progress`, and gives `notify` a time estimate for encoding."""
        encoder, faster_features = get_encoder(self.settings.blocks), None
        if encoder and encoder.relative_cost > FAST_ENCODER.relative_cost:
            replacements = {encoder.name: FAST_ENCODER.name, encoder.token_block: "tokens"}
            faster_features = ",".join(replacements.get(block, block) for block in self.settings.blocks)
        return TimeEstimator(progress, notify, faster_features)

    def is_up_to_date(self) -> bool:
        """Return whether the current version was fitted with these settings on the library as it is now."""
        last_fit = FitRecord.read(self._library)
        return bool(
            self.current_model
            and last_fit
            and last_fit.version == self.current_model.version
            and self.settings == self._stored_settings
            and self._library.count_changes_since_training(last_fit.version) == 0
        )

    def fit_version(
        self,
        extractor: FeatureExtractor,
        *,
        force: bool = False,
        retune: bool = False,
        activate: bool = True,
        progress: ProgressCallback,
    ) -> Model:
        """Fit and publish a version. Raises `WorseModelError` if it would become current, unless `force` is set."""
        # Imported here because scikit-learn is slow to load, and an idle run fits nothing.
        from tagloom_training.evaluation import detect_regression
        from tagloom_training.fitting import fit_model

        library, version_store, previous = self._library, self._repository.version_store, self.current_model
        progress("Reading the library", 0, 0)
        collection = library.read_collection(extractor.keys)
        if not collection.identities:
            raise SourceError("There is no readable image to train on.")
        version, encoder = generate_version_name(), get_encoder(self.settings.blocks)
        with version_store.create_staging_directory() as staging_directory:
            model = fit_model(
                collection,
                staging_directory,
                version=version,
                extractor=extractor,
                seed=self.settings.seed,
                starter=self.settings.starter,
                term_texts=read_term_texts(library, encoder, collection.labels, progress) if encoder else None,
                previous=previous,
                retune=retune,
                progress=progress,
            )
            library.record_training(version, collection)
            is_checked = activate and not force
            if previous and is_checked and (reason := detect_regression(model, previous, library.resolve_identities)):
                FitRecord(version=version, finished_at=time.time()).save(library)
                raise WorseModelError(
                    f"The new model is clearly worse: {reason.rstrip('.')}. Version {previous.version} stays "
                    "current, and the library is up to date. To use the new one anyway, train with --force."
                )
            encode_missing_features(library, extractor, progress=progress)  # Uploads that arrived during the fit.
            # Without a fit record, a run that is killed between the next steps is not mistaken for a finished one.
            FitRecord.clear(library)
            self.settings.save(library)
            version_store.publish(version, staging_directory, activate=activate)
        FitRecord(version=version, finished_at=time.time()).save(library)
        return self._repository.load_model(version)


def train(
    source: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    features: str | Iterable[str] | None = None,
    seed: int | None = None,
    starter: bool | None = None,
    tags_from: TagsFrom | None = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    prefix: str | None = None,
    encoding: str | None = None,
    prune: bool = False,
    force: bool = False,
    retune: bool = False,
    activate: bool = True,
    scheduler: str | None = None,
    database_url: str | None = None,
    progress: ProgressCallback = ignore_progress,
    report: MessageCallback = ignore_message,
    notify: MessageCallback = ignore_message,
) -> TrainingResult:
    """Update the library from `source`, then fit a version and make it current, unless nothing has changed.

    Args:
        source: A directory, a table, an annotation file, `immich+https://HOST` or `s3://BUCKET/PREFIX`.
            None refits from the library.
        out: The model directory. By default `TAGLOOM_MODEL`, else the one in the user's data directory.
        features, seed, starter: The options of `tagloom train` that the model directory stores; None keeps one.
        tags_from, include, exclude, ignore, prefix, encoding: Likewise, those that are stored for each source.
        prune: Let the source lose more than a tenth of its images, or most of its labels.
        force: Publish a version even if nothing has changed, or if it is clearly worse.
        retune: Choose the hyperparameters again.
        activate: Make the new version current. Otherwise it is only retained, to be compared and activated later.
        scheduler: The address of a Dask scheduler on whose workers to encode and fit.
        database_url: The library's PostgreSQL database. By default `TAGLOOM_DATABASE_URL`; empty for SQLite.
        progress: Receives the progress of each stage.
        report: Receives a line for each file that is skipped, and for each source that moved.
        notify: Receives the time estimate, and advice on the features.
    """
    model_overrides = {
        "blocks": None if features is None else parse_blocks(features),
        "seed": seed,
        "starter": None if starter is None else "all" if starter else "none",
    }
    source_overrides = {"tags_from": tags_from, "include": include, "exclude": exclude, "ignore": ignore}
    source_overrides |= {"prefix": prefix, "encoding": encoding and validate_encoding(encoding)}
    if source is None and (prune or any(value is not None for value in source_overrides.values())):
        raise UsageError(
            "--tags-from, --include, --exclude, --ignore, --prefix, --encoding and --prune say how to read a source: "
            "name one."
        )

    connector = None if source is None else create_source(source)
    with (
        connector.connect() if connector else nullcontext(),
        ModelRepository.open(out, database_url=database_url, create=source is not None) as repository,
        repository.version_store.lock_training(),
        record_status(repository, progress) as status,
        _create_pool(scheduler) as pool,
    ):
        library, trainer = repository.library, Trainer(repository, model_overrides, report)
        progress = trainer.estimate_time(status, notify)
        library.resolve_legacy_photos(progress)
        counts, skipped = None, DiscoveryReport()
        if connector is None:
            if not library.count_images():
                raise SourceError(f"The library of {repository.path} is empty. Name a source, or add images first.")
            extractor = trainer.create_extractor(progress)
        else:
            context = ImportContext(
                library, library.sources.get_images(), trainer.settings.blocks, prune=prune, progress=progress
            )
            plan = plan_import(context, connector, source_overrides)
            extractor = trainer.create_extractor(progress)
            importer = SourceImporter(plan, extractor, pool, report)
            importer.store_images()
            counts, skipped = importer.finish_import(), plan.scan.listing.skipped
            del context, plan, importer  # They list every image, and the fit needs the memory.
            report_other_labels(library, report)
        backfilled_count = encode_missing_features(library, extractor, pool=pool, progress=progress)
        if (encoder := extractor.encoder) and encoder.tokens and encoder.token_block not in extractor.blocks:
            notify(
                "This model has no token vectors, which find small and secondary objects. To add them, which encodes "
                f"the library again, train once with --features {','.join(extractor.blocks)},tokens"
            )

        if trainer.current_model and not (force or retune) and trainer.is_up_to_date():
            status.final_message = IDLE_MESSAGE
            return TrainingResult(trainer.current_model, False, repository.path, counts, skipped, backfilled_count)
        model = trainer.fit_version(extractor, force=force, retune=retune, activate=activate, progress=progress)
        status.final_version = model.version
        return TrainingResult(model, True, repository.path, counts, skipped, backfilled_count)


def report_other_labels(library: Library, report: MessageCallback) -> None:
    """Name the labels of the library that a closed vocabulary lacks."""
    if library.get_terms().is_closed and (labels := library.get_other_labels()):
        names = ", ".join(label.name for label in labels[:_MAX_LISTED_LABELS])
        report(f"{len(labels):,} labels are outside the closed vocabulary. They are kept, but never predicted: {names}")


def _create_pool(scheduler: str | None) -> AbstractContextManager[EncodingPool]:
    if scheduler is None:
        return nullcontext(EncodingPool())
    try:
        from tagloom_training.pipeline.cluster import connect_cluster
    except ImportError as error:
        raise UsageError("--scheduler needs tagloom's `cluster` extra: install tagloom[cluster].") from error
    return connect_cluster(scheduler)


def _load_current_model(repository: ModelRepository, report: MessageCallback) -> Model | None:
    if (version := repository.get_current_version()) is None:
        return None
    try:
        model = repository.load_model(version)
        model.load_held_out()  # The regression check needs it, so damage must be detected before the fit.
    except ModelError as error:
        report(f"Training from scratch, because the current version cannot be read: {error}")
        return None
    return model
