"""Routes for monitoring. The probes and the metrics bypass the queues, so they respond under full load."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from tagloom.api.access import is_read_only
from tagloom.api.schemas import ServiceState
from tagloom.api.service import ServiceDependency
from tagloom.errors import TagloomError
from tagloom.ingestion.sync_state import SyncState

router = APIRouter(tags=["Status"])


class Health(BaseModel):
    """A successful probe."""

    status: Literal["ok"] = "ok"


@router.get("/healthz", operation_id="health")
@router.head("/healthz", include_in_schema=False)
async def check_readiness(service: ServiceDependency) -> Health:
    """Readiness: a model is loaded and the library is reachable, else 503. It needs no key."""
    await service.readiness_probe.get_result()
    return Health()


@router.get("/livez", operation_id="liveness")
@router.head("/livez", include_in_schema=False)
async def check_liveness() -> Health:
    """Liveness: the process responds, even while its database is down. It needs no key."""
    return Health()


@router.get("/state", operation_id="get_state")
async def get_state(request: Request, service: ServiceDependency) -> ServiceState:
    """The library's revision, the served version, and the state of training and sync. Cheap enough to poll."""

    def read_state() -> ServiceState:
        training = service.trainer.get_status()  # Read first: once it is `done`, its version is the served one.
        revision, version = service.get_library_revision(), service.served.tagger.model.version
        return ServiceState(
            library=revision,
            model=version,
            versions=[*service.repository.read_history().all_versions],
            training=training,
            sync=service.get_sync_state(),
            vocabulary=service.vocabulary_importer.status,
            read_only=is_read_only(request),
        )

    return await service.storage_queue.enqueue_job(request, read_state)


@router.get("/sync", operation_id="get_sync")
async def get_sync(request: Request, service: ServiceDependency) -> SyncState | None:
    """The running or last pass of `tagloom sync`, or null if it has never run."""
    return await service.storage_queue.enqueue_job(request, service.get_sync_state)


@router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def get_metrics(service: ServiceDependency) -> Response:
    """Prometheus metrics."""
    with suppress(TagloomError):  # While the library is unreachable, the sync series keep their last values.
        service.metrics.set_sync_state(await service.sync_probe.get_result())
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
