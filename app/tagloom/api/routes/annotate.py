"""Predictions, for uploaded images and for those in the library."""

import json
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request
from fastapi.responses import StreamingResponse

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.schemas import Annotation
from tagloom.annotation.table import format_csv_header, format_csv_rows
from tagloom.annotation.tagger import Tagger
from tagloom.api.openapi import describe_batch_body, describe_image_body, describe_json_body
from tagloom.api.parameters import AnnotationQuery, FilterQuery, IdInPath
from tagloom.api.request_body import Upload
from tagloom.api.schemas import BatchResults, FileAnnotation, FileError
from tagloom.api.service import ServiceDependency
from tagloom.arrays import IntArray
from tagloom.errors import ImageError, TooLargeError
from tagloom.integrations.photoprism import MAX_REQUEST_BYTES, VisionRequest, VisionResponse, label_photo
from tagloom.limits import MAX_BATCH_BYTES, MAX_BATCH_FILES

router = APIRouter(tags=["Annotate"])

_JSON_LINES_TYPE = "application/x-ndjson"
_CSV_TYPE = "text/csv"
_LINE_SCHEMA = {"$ref": "#/components/schemas/ImageAnnotation"}
_STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "One JSON object on each line, or a CSV row for each label.",
        "headers": {"X-Total-Count": {"description": "The number of images.", "schema": {"type": "integer"}}},
        "content": {
            _JSON_LINES_TYPE: {"schema": _LINE_SCHEMA},
            _CSV_TYPE: {"schema": {"type": "string"}},
        },
    }
}
_MAX_ROWS_PER_CHUNK = 256
_MAX_LABELS_PER_CHUNK = 16_384
_MAX_EXPLAINED_LABELS_PER_CHUNK = 128


@router.post("/annotate", operation_id="annotate", openapi_extra=describe_image_body())
async def annotate_image(request: Request, service: ServiceDependency, options: AnnotationQuery) -> Annotation:
    """Label one image, sent as the form field `file` or as the raw body."""
    queue = service.image_queue
    async with service.body_reader.read_body(request, queue) as body:
        tagger = await service.prepare_tagger(request, options)
        return await queue.run_job(request, partial(_annotate_upload, tagger, body.files[0], options))


@router.post("/annotate/batch", operation_id="annotate_batch", openapi_extra=describe_batch_body())
async def annotate_batch(request: Request, service: ServiceDependency, options: AnnotationQuery) -> BatchResults:
    """Label several images. An unreadable one does not affect the others."""
    reader, queue = service.body_reader, service.image_queue
    async with reader.read_body(request, queue, max_bytes=MAX_BATCH_BYTES, max_files=MAX_BATCH_FILES) as body:
        tagger = await service.prepare_tagger(request, options)
        jobs = [partial(_annotate_batch_file, tagger, upload, options) for upload in body.files]
        return BatchResults(results=await queue.run_jobs(request, jobs))


@router.post("/api/v1/vision/labels", operation_id="vision_labels", openapi_extra=describe_json_body(VisionRequest))
async def annotate_for_photoprism(
    request: Request, service: ServiceDependency, options: AnnotationQuery
) -> VisionResponse:
    """PhotoPrism's protocol: the labels accepted for any crop of one photo, each with its highest score."""
    reader, queue = service.body_reader, service.image_queue
    async with reader.read_body(request, queue, max_bytes=MAX_REQUEST_BYTES, allow_multipart=False) as body:
        tagger = await service.prepare_tagger(request, options)
        return await queue.run_job(
            request, lambda: label_photo(tagger, options, body.files[0].parse_json(VisionRequest))
        )


async def _reserve_stream_slot(service: ServiceDependency) -> AsyncIterator[None]:
    with service.stream_queue.reserve_slot():  # FastAPI resumes this generator after the response has ended.
        yield


@router.get(
    "/annotations",
    operation_id="list_annotations",
    response_class=StreamingResponse,
    responses=_STREAM_RESPONSES,
    dependencies=[Depends(_reserve_stream_slot)],
)
async def stream_annotations(
    request: Request,
    service: ServiceDependency,
    options: AnnotationQuery,
    search_filter: FilterQuery,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> StreamingResponse:
    """Every matching image's labels with its `id`, as JSON lines, or as CSV with `Accept: text/csv`."""
    queue, finder = service.stream_queue, service.served.finder
    tagger = await service.prepare_tagger(request, options)
    rows = await queue.run_job(request, partial(finder.get_rows, search_filter))
    is_csv = _CSV_TYPE in accept
    format_chunk = partial(_format_chunk, tagger, options, format_csv_rows if is_csv else _format_json_line)
    labels_per_row = min(options.top_k, len(options.labels or tagger.model.labels))
    max_labels = _MAX_EXPLAINED_LABELS_PER_CHUNK if options.explain else _MAX_LABELS_PER_CHUNK
    step = max(1, min(_MAX_ROWS_PER_CHUNK, max_labels // max(labels_per_row, 1)))
    # The first chunk is computed before the status is sent, so that invalid options get a problem document.
    first_chunk = await queue.run_job(request, partial(format_chunk, rows[:step]))

    async def iter_chunks() -> AsyncIterator[bytes]:
        yield (format_csv_header("id").encode() if is_csv else b"") + first_chunk
        jobs = (partial(format_chunk, rows[start : start + step]) for start in range(step, len(rows), step))
        async for chunk in queue.stream_jobs(jobs):
            yield chunk

    headers = {"X-Total-Count": str(len(rows)), "Vary": "Accept"}
    return StreamingResponse(iter_chunks(), headers=headers, media_type=_CSV_TYPE if is_csv else _JSON_LINES_TYPE)


@router.get("/annotations/{id:path}", operation_id="get_annotation")
async def get_annotation(
    request: Request, service: ServiceDependency, id: IdInPath, options: AnnotationQuery
) -> Annotation:
    """What `/annotate` returns for one image of the library."""
    tagger = await service.prepare_tagger(request, options)
    return await service.search_queue.enqueue_job(
        request, lambda: tagger.annotate_entry(service.repository.library.get_entry(id), options)
    )


def _annotate_upload(tagger: Tagger, upload: Upload, options: AnnotationOptions) -> Annotation:
    return tagger.annotate_with_options(upload.get_stream(), options)


def _annotate_batch_file(tagger: Tagger, upload: Upload, options: AnnotationOptions) -> FileAnnotation | FileError:
    try:
        return FileAnnotation(filename=upload.filename, **dict(_annotate_upload(tagger, upload, options)))
    except (ImageError, TooLargeError) as error:
        return FileError(filename=upload.filename, error=str(error))


def _format_chunk(
    tagger: Tagger, options: AnnotationOptions, format_result: Callable[[str, Annotation], str], rows: IntArray
) -> bytes:
    return "".join(format_result(entry.id, result) for entry, result in tagger.annotate_rows(rows, options)).encode()


def _format_json_line(image_id: str, annotation: Annotation) -> str:
    # Splicing the id into the serialized object avoids a second model for each image. The line is pure ASCII, because
    # some readers also split lines at U+2028 and U+0085.
    return f'{{"id":{json.dumps(image_id)},{annotation.model_dump_json(ensure_ascii=True)[1:]}\n'
