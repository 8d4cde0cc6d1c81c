"""The state of one running service."""

from contextlib import ExitStack, closing
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.tagger import Tagger, limit_blas_threads
from tagloom.api.executor import BoundedExecutor, SharedCall
from tagloom.api.observability import ServiceMetrics
from tagloom.api.reloader import ModelReloader, ServedModel
from tagloom.api.request_body import RequestBodyReader
from tagloom.api.retraining import TrainingRunner
from tagloom.api.vocabulary_import import VocabularyImporter
from tagloom.ingestion.sync_state import SyncState, read_sync_state
from tagloom.progress import ProgressCallback, ignore_progress
from tagloom.repository import ModelRepository
from tagloom.repository.catalog import VersionCatalog
from tagloom.settings import ServiceSettings

_STORAGE_THREAD_COUNT = 4
_STORAGE_SLOT_COUNT = 256
_STREAM_SLOT_COUNT = 8
_PROBE_TIMEOUT_SECONDS = 3


class Service:
    """Opens the repository and loads its model, or raises the cause.

    Each kind of work has its own queue, so that uploads cannot delay a search, nor a slow search a thumbnail.
    """

    def __init__(self, settings: ServiceSettings, progress: ProgressCallback = ignore_progress) -> None:
        self.settings = settings
        self.metrics = metrics = ServiceMetrics()
        self.body_reader = RequestBodyReader(settings, metrics)
        database_url = settings.database_url.get_secret_value() if settings.database_url else None
        with ExitStack() as resources:

            def create_queue(name: str, thread_count: int, slot_count: int) -> BoundedExecutor:
                return resources.enter_context(closing(BoundedExecutor(name, thread_count, slot_count, metrics)))

            self.repository = resources.enter_context(ModelRepository.open(settings.model, database_url=database_url))
            self.get_library_revision()  # Fail at start-up, not at the first request.
            reloader = ModelReloader(self.repository, metrics, settings.reload_seconds, progress)
            self.reloader = resources.enter_context(closing(reloader))
            self.catalog = VersionCatalog(self.repository)
            self.trainer = resources.enter_context(closing(TrainingRunner(self.repository, reloader, database_url)))
            self.vocabulary_importer = resources.enter_context(closing(VocabularyImporter()))
            self.image_queue = create_queue("images", settings.threads, settings.queue_size)
            self.search_queue = create_queue("searches", max(2, settings.threads), settings.queue_size)
            self.storage_queue = create_queue("storage", _STORAGE_THREAD_COUNT, _STORAGE_SLOT_COUNT)
            self.stream_queue = create_queue("streams", settings.threads, _STREAM_SLOT_COUNT)
            self.preview_queue = create_queue("previews", 1, _STREAM_SLOT_COUNT)
            # Texts get half of the threads. A pending text request also holds an image slot, so it gets few slots.
            self._text_queue = create_queue("texts", max(1, settings.threads // 2), max(1, settings.queue_size // 8))
            self.sync_probe = SharedCall(self.get_sync_state, _PROBE_TIMEOUT_SECONDS)
            self.readiness_probe = SharedCall(self.get_library_revision, _PROBE_TIMEOUT_SECONDS)
            resources.enter_context(limit_blas_threads())
            self._resources = resources.pop_all()

    @property
    def served(self) -> ServedModel:
        """The version that answers new requests."""
        return self.reloader.served

    def get_library_revision(self) -> int:
        """Return the library's revision, or 0 if there is no library yet. Raises StorageError if it is unreachable."""
        return self.repository.library.get_revision() if self.repository.has_library else 0

    def get_sync_state(self) -> SyncState | None:
        """Return the state of `tagloom sync`, or `None` if it has never run."""
        state = read_sync_state(self.repository)
        return None if state.state == "never" else state

    async def prepare_tagger(self, request: Request, options: AnnotationOptions) -> Tagger:
        """Return the served tagger, once it has cached the embeddings of the free texts in `options.labels`.

        Each text is a separate job, so requests are interleaved, and a disconnect cancels the rest. The request's
        body must have been read.
        """
        tagger = self.served.tagger
        if options.labels:
            texts = await self.storage_queue.enqueue_job(request, partial(tagger.find_uncached_texts, options))
            if texts:
                with self._text_queue.reserve_slot():
                    await self._text_queue.run_jobs(request, [partial(tagger.encode_texts, [text]) for text in texts])
        return tagger

    def close(self) -> None:
        """Finish the running jobs and release all resources."""
        self._resources.close()


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_get_service)]
