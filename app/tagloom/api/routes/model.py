"""The served version, and training the next one."""

from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query, Request

from tagloom.api.schemas import ModelCard
from tagloom.api.service import ServiceDependency
from tagloom.repository import TrainingStatus

router = APIRouter(tags=["Model"])


@router.get("/model", operation_id="get_model")
async def get_model(request: Request, service: ServiceDependency) -> ModelCard:
    """The model card."""
    repository = service.repository
    count = await service.storage_queue.enqueue_job(
        request, lambda: repository.library.count_images() if repository.has_library else 0
    )
    model = service.served.tagger.model
    return ModelCard(**dict(model.manifest), starter=model.is_starter, methods=[*model.methods], library_images=count)


@router.post("/train", operation_id="start_training", status_code=HTTPStatus.ACCEPTED)
async def start_training(
    request: Request,
    service: ServiceDependency,
    force: Annotated[bool, Query(description="Publish the new version even if its metrics regress.")] = False,
    activate: Annotated[bool, Query(description="If false, the new version is retained but not served.")] = True,
) -> TrainingStatus:
    """Refit from the library, in a separate process. The new version is served as soon as it is ready."""
    job = partial(service.trainer.start_training, force=force, activate=activate)
    return await service.storage_queue.enqueue_job(request, job)


@router.get("/train", operation_id="get_training")
async def get_training(request: Request, service: ServiceDependency) -> TrainingStatus:
    """The progress of the running training, or the outcome of the last one."""
    return await service.storage_queue.enqueue_job(request, service.trainer.get_status)
