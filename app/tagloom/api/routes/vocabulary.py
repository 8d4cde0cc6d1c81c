"""The controlled vocabulary as a whole, and the choice of an operating point."""

import asyncio
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from tagloom.api.label_schemas import VocabularyUpdate
from tagloom.api.openapi import describe_json_body
from tagloom.api.request_body import FILE_FIELD
from tagloom.api.schemas import NO_NUL_PATTERN, LabelName
from tagloom.api.service import ServiceDependency
from tagloom.connectors.vocabularies.formats import VocabularyFormat
from tagloom.curation.precision import measure_precision_curves
from tagloom.curation.schemas import EditSummary, PrecisionCurves, VocabularyImport
from tagloom.curation.vocabulary import ImportPlan, export_vocabulary, plan_import
from tagloom.labels import LabelKind
from tagloom.limits import MAX_JSON_BYTES, MAX_VOCABULARY_BYTES

router = APIRouter(tags=["Vocabulary"])

_MAX_BODY_BYTES = MAX_VOCABULARY_BYTES + MAX_JSON_BYTES
"""The file and the form around it."""
_MAX_AWAITED_PHRASES = 128
"""An import with more texts to encode is answered with 202, and continues in the background."""
_FILE_TYPES: dict[VocabularyFormat, tuple[str, str]] = {
    "csv": ("text/csv", "csv"),
    "turtle": ("text/turtle", "ttl"),
    "rdf-xml": ("application/rdf+xml", "rdf"),
    "lightroom": ("text/plain", "txt"),
}
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FILE_CONTENT: dict[str, Any] = {media_type: {"schema": _FILE_SCHEMA} for media_type, _ in _FILE_TYPES.values()}
_FORM_SCHEMA = {"type": "object", "properties": {FILE_FIELD: _FILE_SCHEMA}, "required": [FILE_FIELD]}
_BODY_CONTENT = {**_FILE_CONTENT, "multipart/form-data": {"schema": _FORM_SCHEMA}}


@router.put(
    "/vocabulary",
    operation_id="import_vocabulary",
    openapi_extra={"requestBody": {"required": True, "content": _BODY_CONTENT}},
    responses={HTTPStatus.ACCEPTED.value: {"model": VocabularyImport, "description": "The import continues."}},
)
async def import_vocabulary(
    request: Request,
    response: Response,
    service: ServiceDependency,
    closed: Annotated[
        bool | None, Query(description="Predict and accept only these terms. Default: as before.")
    ] = None,
    language: Annotated[str | None, Query(pattern=NO_NUL_PATTERN, description="For SKOS: that of the names.")] = None,
    encoding: Annotated[str | None, Query(pattern=NO_NUL_PATTERN, description="If the text is not UTF-8.")] = None,
) -> VocabularyImport:
    """Replace the terms with those of SKOS, a Lightroom keyword list or a table, as one edit. It needs no training."""
    queue, tagger = service.storage_queue, service.served.tagger
    async with service.body_reader.read_body(request, queue, max_bytes=_MAX_BODY_BYTES, allow_base64=False) as body:

        def create_plan() -> ImportPlan:
            library, data = service.repository.library, body.files[0].get_stream().read()
            return plan_import(library, tagger.model.encoder, data, closed=closed, language=language, encoding=encoding)

        job = partial(service.vocabulary_importer.start_import, tagger, create_plan)
        status, result = await queue.run_job(request, job)
    if status.total <= _MAX_AWAITED_PHRASES:
        return await asyncio.shield(asyncio.wrap_future(result))
    response.status_code, response.headers["Location"] = HTTPStatus.ACCEPTED, "/vocabulary/import"
    return status


@router.get("/vocabulary/import", operation_id="get_vocabulary_import")
async def get_vocabulary_import(service: ServiceDependency) -> VocabularyImport:
    """The progress of this process's running import, or the outcome of its last one."""
    return service.vocabulary_importer.status


@router.get(
    "/vocabulary", operation_id="get_vocabulary", response_class=Response, responses={200: {"content": _FILE_CONTENT}}
)
async def get_vocabulary(
    request: Request,
    service: ServiceDependency,
    file_format: Annotated[VocabularyFormat | None, Query(alias="format", description="Overrides `Accept`.")] = None,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """The terms, and the library's other labels unless it is closed: as CSV, or as `Accept` or `format` says."""
    file_format = file_format or _negotiate_format(accept)
    text = await service.storage_queue.enqueue_job(request, partial(export_vocabulary, service.repository, file_format))
    media_type, suffix = _FILE_TYPES[file_format]
    headers = {"Vary": "Accept", "Content-Disposition": f'attachment; filename="vocabulary.{suffix}"'}
    return Response(text, media_type=media_type, headers=headers)


@router.patch("/vocabulary", operation_id="update_vocabulary", openapi_extra=describe_json_body(VocabularyUpdate))
async def update_vocabulary(request: Request, service: ServiceDependency) -> EditSummary:
    """Close or open the vocabulary, and keep its terms."""

    def apply_update(body: VocabularyUpdate) -> EditSummary:
        return EditSummary.from_edit(service.repository.library.set_closed(body.closed))

    return await service.body_reader.process_json(request, service.storage_queue, VocabularyUpdate, apply_update)


@router.delete("/vocabulary", operation_id="delete_vocabulary")
async def delete_vocabulary(request: Request, service: ServiceDependency) -> EditSummary:
    """Remove all terms, as one edit. Images keep their labels."""
    edit = await service.storage_queue.enqueue_job(request, lambda: service.repository.library.import_terms([]))
    return EditSummary.from_edit(edit)


@router.get("/precision", operation_id="get_precision")
async def get_precision(
    request: Request,
    service: ServiceDependency,
    label: Annotated[LabelName | None, Query(description="Measure only this label.")] = None,
    kind: Annotated[LabelKind | None, Query(description="The kind of `label`.")] = None,
) -> PrecisionCurves:
    """What each `min_precision` delivers on held-out images: precision, recall and coverage."""
    tagger = service.served.tagger
    curves = await service.search_queue.enqueue_job(
        request, lambda: measure_precision_curves(tagger.get_vocabulary(), label, kind)
    )
    return PrecisionCurves(model=tagger.model.version, curves=curves)


def _negotiate_format(accept: str) -> VocabularyFormat:
    """Return the first format that `accept` lists. Clients send `text/plain` by default, so it counts only alone."""
    media_types = [item.partition(";")[0].strip().lower() for item in accept.split(",")]
    formats = {media_type: name for name, (media_type, _) in _FILE_TYPES.items() if name != "lightroom"}
    default: VocabularyFormat = "lightroom" if media_types == ["text/plain"] else "csv"
    return next((formats[media_type] for media_type in media_types if media_type in formats), default)
