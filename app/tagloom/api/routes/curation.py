"""What needs a person's attention: the audit, the review queue, duplicates, and the preview of `write`."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request

from tagloom.api.openapi import describe_json_body
from tagloom.api.parameters import Cursor, FilterQuery, IncludePredictions, MinScore, TopK
from tagloom.api.schemas import DuplicateResolution, LabelName
from tagloom.api.service import ServiceDependency
from tagloom.curation.audit import AuditOptions
from tagloom.curation.schemas import AuditPage, DuplicateGroup, FindingType, LibraryImage, ReviewQuestion
from tagloom.indexes.paging import Page
from tagloom.labels import LabelKind
from tagloom.writing.policy import WriteOptions
from tagloom.writing.preview import WritePreview, build_preview

router = APIRouter(tags=["Curation"])

_LabelParameter = Annotated[LabelName | None, Query(description="Only this label and its descendants.")]


@router.get("/audit", operation_id="audit")
async def list_findings(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    top_k: TopK = 50,
    after: Cursor = None,
    min_score: MinScore = 0,
    finding: FindingType | None = None,
    label: _LabelParameter = None,
    per_label: Annotated[int | None, Query(ge=1, description="The maximum number of findings for one label.")] = None,
) -> AuditPage:
    """The labels that are probably wrong or missing, most certain first."""
    options = AuditOptions(min_score, finding, label, per_label)
    job = partial(service.served.finder.list_findings, options, top_k, after, search_filter)
    return await service.search_queue.enqueue_job(request, job)


@router.get("/review", operation_id="review")
async def list_questions(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    top_k: TopK = 20,
    after: Cursor = None,
    label: _LabelParameter = None,
) -> Page[ReviewQuestion]:
    """The questions whose answers improve the model most. Each answer at `/feedback` reorders the queue."""
    job = partial(service.served.finder.list_questions, top_k, after, search_filter, label)
    return await service.search_queue.enqueue_job(request, job)


@router.get("/duplicates", operation_id="duplicates")
async def list_duplicates(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    top_k: Annotated[int | None, Query(ge=1, description="The maximum number of groups. Default: all.")] = None,
    after: Cursor = None,
    predictions: IncludePredictions = False,
) -> Page[DuplicateGroup]:
    """Groups of copies of one picture, largest first. A group is listed if any of its images passes the filter."""
    served = service.served

    def read_page() -> Page[DuplicateGroup]:
        page = served.finder.list_duplicates(top_k, after, search_filter)
        served.add_predictions([image for group in page.results for image in group.images] if predictions else [])
        return page

    return await service.search_queue.enqueue_job(request, read_page)


@router.post(
    "/duplicates/resolve", operation_id="resolve_duplicates", openapi_extra=describe_json_body(DuplicateResolution)
)
async def resolve_duplicates(request: Request, service: ServiceDependency) -> LibraryImage:
    """Give `keep` the labels of the images in `remove`, then delete those from the library. No file is touched."""

    def apply_resolution(body: DuplicateResolution) -> LibraryImage:
        from tagloom.curation import duplicates  # SciPy's trees and transforms are slow to import.

        return LibraryImage.from_entry(
            duplicates.resolve_duplicates(service.repository.library, body.keep, body.remove)
        )

    return await service.body_reader.process_json(request, service.storage_queue, DuplicateResolution, apply_resolution)


@router.get("/write/preview", operation_id="preview_write")
async def preview_write(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    min_precision: Annotated[
        float, Query(ge=0, le=1, description="As in `tagloom write`.")
    ] = WriteOptions().min_precision,
    label: Annotated[LabelName | None, Query(description="Only this label, with all of its ids.")] = None,
    kind: LabelKind | None = None,
) -> WritePreview:
    """By label, what `tagloom write` would change on the matching images, and why it withholds the other labels."""
    served, options = service.served, WriteOptions(min_precision=min_precision)

    def run_preview() -> WritePreview:
        rows = served.finder.get_rows(search_filter).tolist()
        return build_preview(served.tagger, rows, options, label=label, kind=kind)

    return await service.preview_queue.enqueue_job(request, run_preview)
