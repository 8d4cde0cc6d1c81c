"""The retained versions: listing, comparing and activating them."""

import asyncio
import time
from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tagloom.api.parameters import FilterQuery
from tagloom.api.reloader import ModelReloader
from tagloom.api.schemas import Results, ServiceVersion
from tagloom.api.service import Service, ServiceDependency
from tagloom.curation.version_schemas import VersionComparison
from tagloom.errors import ConflictError, ModelError
from tagloom.repository.catalog import VersionSummary
from tagloom.repository.state import STARTER_VERSION

router = APIRouter(tags=["Model"])

_ACTIVATION_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.02
_FROM_DESCRIPTION = "Default: the current version, or the one before it if `to` is the current one."
_TO_DESCRIPTION = "Default: the last version that was not activated or was rolled back, else the current one."


@router.get("/versions", operation_id="list_versions")
async def list_versions(request: Request, service: ServiceDependency) -> Results[ServiceVersion]:
    """The retained versions, newest first."""
    summaries = await service.storage_queue.enqueue_job(request, service.catalog.list_versions)
    return Results(results=[_mark_served(service, summary) for summary in summaries])


@router.get("/versions/compare", operation_id="compare_versions")
async def compare_versions(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    from_version: Annotated[str | None, Query(alias="from", description=_FROM_DESCRIPTION)] = None,
    to_version: Annotated[str | None, Query(alias="to", description=_TO_DESCRIPTION)] = None,
    top_k: Annotated[int | None, Query(ge=1, description="The maximum number of labels. Default: all.")] = None,
) -> VersionComparison:
    """By label, the images on which each version accepts it, and its held-out quality. The largest changes lead."""

    def read_comparison() -> VersionComparison:
        try:
            old, new = map(service.reloader.get_finder, service.repository.select_comparison(from_version, to_version))
            return old.compare_with(new, top_k, search_filter)
        except ModelError as error:  # Not a 503: a retry cannot succeed.
            raise ConflictError(str(error)) from error

    return await service.search_queue.enqueue_job(request, read_comparison)


@router.post(
    "/versions/{version}/activate",
    operation_id="activate_version",
    responses={202: {"model": ServiceVersion, "description": "It is current, and is served once it is indexed."}},
)
async def activate_version(
    request: Request, response: Response, service: ServiceDependency, version: Annotated[str, Path()]
) -> ServiceVersion:
    """Make a retained version current, and answer once it is served. The library does not change."""
    try:
        await service.storage_queue.enqueue_job(request, partial(service.repository.activate_version, version))
    except ModelError as error:
        raise ConflictError(str(error)) from error
    await _wait_until_served(service.reloader, version)
    summary = await service.storage_queue.enqueue_job(request, partial(service.catalog.describe_version, version))
    if not (result := _mark_served(service, summary)).served:
        response.status_code = HTTPStatus.ACCEPTED
    return result


async def _wait_until_served(reloader: ModelReloader, version: str) -> None:
    """Return once `version` is served, or after the timeout. Raises ConflictError if it fails to load."""
    reloader.load_failure = None
    reloader.request_poll()
    deadline = time.monotonic() + _ACTIVATION_TIMEOUT_SECONDS
    while (reloader.served.version or STARTER_VERSION) != version and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        if (failure := reloader.load_failure) and (failure.version or STARTER_VERSION) == version:
            raise ConflictError(f"Version {version} is current, but this service cannot load it: {failure.reason}")


def _mark_served(service: Service, summary: VersionSummary) -> ServiceVersion:
    return ServiceVersion(**dict(summary), served=summary.version == (service.served.version or STARTER_VERSION))
