"""The library's images: adding, browsing and deleting them."""

import io
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError

from tagloom.annotation.tagger import Tagger
from tagloom.api.openapi import describe_batch_body, describe_image_body
from tagloom.api.parameters import (
    Cursor,
    FilterQuery,
    IdInPath,
    IncludePredictions,
    ListingFilterQuery,
    parse_capture_time,
)
from tagloom.api.problems import format_validation_error
from tagloom.api.request_body import RequestBody, Upload
from tagloom.api.schemas import (
    AddedBatch,
    AddedFile,
    AddedImage,
    BatchLabels,
    FileError,
    FileLabels,
    ImageId,
    LabelNames,
)
from tagloom.api.service import ServiceDependency
from tagloom.curation.schemas import LibraryImage
from tagloom.errors import ImageError, TooLargeError, UsageError
from tagloom.images import decode_image
from tagloom.indexes.paging import Page
from tagloom.ingestion.uploads import PreparedUpload, ingest_upload, prepare_upload, store_uploads
from tagloom.labels import Label, parse_label, validate_label_names
from tagloom.library import Library, SortKey
from tagloom.limits import MAX_BATCH_BYTES, MAX_BATCH_FILES, MAX_ID_LENGTH, MAX_JSON_BYTES, MAX_PAGE_SIZE
from tagloom.search.schemas import Facets, IdList

router = APIRouter(tags=["Library"])

_TEXT_LIST = {"type": "array", "items": {"type": "string"}}
_TAKEN_AT = {"type": "string", "description": "ISO 8601, by the camera's clock. It replaces the file's capture time."}
_FIELD_LIMITS = dict.fromkeys(("id", "tag", "concept", "taken_at"), MAX_ID_LENGTH)
_BATCH_FIELD_LIMITS = {**_FIELD_LIMITS, "labels": MAX_JSON_BYTES}
_BATCH_LABELS = {"type": "string", "description": 'A JSON list with one `{"tags", "concepts"}` for each file.'}
_JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}}}
}
# A deleted image must not survive in a browser's cache.
_NO_STORE = {"Cache-Control": "no-store"}
_PREVIEW_SIDE = 1024

_ForRawBody = Query(description="For a raw body, in place of the form field.")
_EmbeddedKeywords = Annotated[bool, Query(description="Also add the keywords that are embedded in the file.")]


@router.post(
    "/images",
    operation_id="add_image",
    status_code=HTTPStatus.CREATED,
    openapi_extra=describe_image_body(id={"type": "string"}, tag=_TEXT_LIST, concept=_TEXT_LIST, taken_at=_TAKEN_AT),
)
async def add_image(
    request: Request,
    response: Response,
    service: ServiceDependency,
    id: Annotated[ImageId | None, _ForRawBody] = None,
    tag: Annotated[LabelNames, _ForRawBody] = (),
    concept: Annotated[LabelNames, _ForRawBody] = (),
    taken_at: Annotated[str, _ForRawBody] = "",
    embedded_keywords: _EmbeddedKeywords = True,
) -> AddedImage:
    """Add an image, or replace the one with this id. The default id is derived from the picture."""
    async with service.body_reader.read_body(request, service.image_queue, field_limits=_FIELD_LIMITS) as body:
        ids = {_validate_upload_id(value) for value in [id, *body.get_values("id")] if value}
        times = {parse_capture_time("taken_at", text) for text in [taken_at, *body.get_values("taken_at")] if text}
        for name, values in ("ids", ids), ("values of taken_at", times):
            if len(values) > 1:
                raise UsageError(f"One file was given {len(values)} different {name}.")
        ingest = partial(
            ingest_upload,
            id=next(iter(ids), None),
            labels=_parse_labels([*tag, *body.get_values("tag")], [*concept, *body.get_values("concept")]),
            taken_at=next(iter(times), None),
            read_keywords=embedded_keywords,
        )
        tagger, upload = service.served.tagger, body.files[0]
        entry = await service.image_queue.run_job(request, lambda: ingest(tagger, upload.get_stream()))
    response.headers["Location"] = f"images/{quote(entry.id, safe='')}"
    return AddedImage(id=entry.id)


@router.post(
    "/images/batch",
    operation_id="add_images",
    openapi_extra=describe_batch_body(
        id=_TEXT_LIST,
        tag=_TEXT_LIST,
        concept=_TEXT_LIST,
        taken_at={"type": "array", "items": _TAKEN_AT},
        labels=_BATCH_LABELS,
    ),
)
async def add_images(
    request: Request, service: ServiceDependency, embedded_keywords: _EmbeddedKeywords = True
) -> AddedBatch:
    """Add several images in one transaction. `id` and `taken_at` repeat for each file."""
    queue = service.image_queue
    async with service.body_reader.read_body(
        request, queue, max_bytes=MAX_BATCH_BYTES, max_files=MAX_BATCH_FILES, field_limits=_BATCH_FIELD_LIMITS
    ) as body:
        prepare = partial(_prepare_batch_file, service.served.tagger, embedded_keywords)
        files = await queue.run_job(request, partial(_parse_batch, body))
        prepared = await queue.run_jobs(request, [partial(prepare, *file) for file in files])
        filenames = [upload.filename for upload in body.files]
        return await queue.run_job(request, lambda: _store_batch(service.repository.library, filenames, prepared))


@router.get("/images", operation_id="list_images")
async def list_images(
    request: Request,
    service: ServiceDependency,
    search_filter: ListingFilterQuery,
    sort: SortKey = "id",
    order: Literal["asc", "desc"] = "asc",
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 50,
    after: Cursor = None,
    predictions: IncludePredictions = False,
) -> Page[LibraryImage]:
    """List the matching images. With `sort=taken`, undated ones come last."""
    served = service.served

    def read_page() -> Page[LibraryImage]:
        page = served.finder.list_images(search_filter, sort=sort, descending=order == "desc", limit=limit, after=after)
        served.add_predictions(page.results if predictions else [])
        return page

    queue = service.search_queue if predictions or search_filter.needs_predictions else service.storage_queue
    return await queue.enqueue_job(request, read_page)


@router.get("/ids", operation_id="list_ids")
async def list_ids(request: Request, service: ServiceDependency, search_filter: ListingFilterQuery) -> IdList:
    """The ids of all matching images, up to the number that `/feedback` takes."""
    return await service.search_queue.enqueue_job(request, partial(service.served.finder.list_ids, search_filter))


@router.get("/facets", operation_id="get_facets")
async def get_facets(request: Request, service: ServiceDependency, search_filter: FilterQuery) -> Facets:
    """The matching images, counted by directory, capture date and node of the label tree."""
    return await service.search_queue.enqueue_job(request, partial(service.served.finder.count_facets, search_filter))


@router.get("/images/{id:path}", operation_id="get_image")
async def get_image(
    request: Request, service: ServiceDependency, id: IdInPath, predictions: IncludePredictions = False
) -> LibraryImage:
    """One image, with people's labels after feedback."""

    def read_image() -> LibraryImage:
        image = LibraryImage.from_entry(service.repository.library.get_entry(id))
        service.served.add_predictions([image] if predictions else [])
        return image

    return await service.storage_queue.enqueue_job(request, read_image)


@router.delete("/images/{id:path}", operation_id="delete_image", status_code=HTTPStatus.NO_CONTENT)
async def delete_image(request: Request, service: ServiceDependency, id: IdInPath) -> None:
    """Erase an image from the library. Only an upload brings it back. Its file is never touched."""
    await service.storage_queue.enqueue_job(request, lambda: service.repository.library.delete_image(id))


@router.get("/thumbnails/{id:path}", operation_id="get_thumbnail", response_class=Response, responses=_JPEG_RESPONSES)
async def get_thumbnail(request: Request, service: ServiceDependency, id: IdInPath) -> Response:
    """A small JPEG of one image, without metadata."""
    content = await service.storage_queue.enqueue_job(request, lambda: service.repository.library.get_thumbnail(id))
    return Response(content, media_type="image/jpeg", headers=_NO_STORE)


@router.post(
    "/preview",
    operation_id="preview_image",
    response_class=Response,
    responses=_JPEG_RESPONSES,
    openapi_extra=describe_image_body(),
)
async def preview_image(request: Request, service: ServiceDependency) -> Response:
    """Convert an image that a browser cannot display, such as HEIC, to an upright JPEG. Nothing is stored."""
    async with service.body_reader.read_body(request, service.image_queue) as body:
        content = await service.image_queue.run_job(request, partial(_render_preview, body.files[0]))
    return Response(content, media_type="image/jpeg", headers=_NO_STORE)


def _validate_upload_id(id: str) -> str:
    if id in {".", ".."} or id.isspace() or min(id) < " ":
        raise UsageError("An id must be valid in a URL path: not '.', '..' or blank, and without control characters.")
    return id


def _parse_labels(tags: Sequence[str], concepts: Sequence[str]) -> list[Label]:
    return [
        *(parse_label(name, "tag") for name in validate_label_names(tags)),
        *(parse_label(name, "concept") for name in validate_label_names(concepts)),
    ]


def _parse_batch(body: RequestBody) -> list[tuple[Upload, str | None, list[Label], float | None]]:
    """Return each file with its id, labels and capture time."""
    file_count = len(body.files)
    ids, times = (body.get_values(name) or [""] * file_count for name in ("id", "taken_at"))
    try:
        file_labels = [
            item for text in body.get_values("labels") for item in BatchLabels.model_validate_json(text).root
        ]
    except ValidationError as error:
        raise UsageError(f"In the form field 'labels': {format_validation_error(error)}") from None
    file_labels = file_labels or [FileLabels()] * file_count
    for name, values in ("id", ids), ("taken_at", times), ("labels", file_labels):
        if len(values) != file_count:
            raise UsageError(f"The form has {file_count} files, but {len(values)} values for {name!r}.")
    explicit_ids = [_validate_upload_id(id) for id in ids if id]
    if repeated := [id for id in explicit_ids if explicit_ids.count(id) > 1]:
        raise UsageError(f"The id {repeated[0]!r} is given to several files.")
    tags, concepts = body.get_values("tag"), body.get_values("concept")
    return [
        (
            upload,
            id or None,
            _parse_labels([*tags, *labels.tags], [*concepts, *labels.concepts]),
            parse_capture_time("taken_at", time),
        )
        for upload, id, labels, time in zip(body.files, ids, file_labels, times, strict=True)
    ]


def _prepare_batch_file(
    tagger: Tagger, read_keywords: bool, upload: Upload, id: str | None, labels: list[Label], taken_at: float | None
) -> PreparedUpload | FileError:
    try:
        return prepare_upload(
            tagger, upload.get_stream(), id=id, labels=labels, taken_at=taken_at, read_keywords=read_keywords
        )
    except (ImageError, TooLargeError) as error:
        return FileError(filename=upload.filename, error=str(error))


def _store_batch(library: Library, filenames: list[str], files: list[PreparedUpload | FileError]) -> AddedBatch:
    uploads = [file for file in files if isinstance(file, PreparedUpload)]
    if uploads:
        store_uploads(library, uploads)
    rows = library.get_rows_by_id(upload.id for upload in uploads)
    entries = {entry.id: entry for entry in library.get_entries([*rows.values()]).values()}
    results: list[AddedFile | FileError] = []
    for filename, file in zip(filenames, files, strict=True):
        if isinstance(file, FileError):
            results.append(file)
        elif entry := entries.get(file.id):
            results.append(AddedFile(filename=filename, id=entry.id, tags=entry.tags, concepts=entry.concepts))
        else:
            results.append(FileError(filename=filename, error="Another request deleted the image."))
    return AddedBatch(results=results)


def _render_preview(upload: Upload) -> bytes:
    image = decode_image(upload.get_stream(), short_side=_PREVIEW_SIDE // 2)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    image.info = {}
    image.save(output := io.BytesIO(), "JPEG", quality=85)
    return output.getvalue()
