"""Editing labels: feedback, the vocabulary, and the history of both."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request

from tagloom.api.openapi import describe_json_body
from tagloom.api.schemas import BulkEdit, EditedImage, Feedback, LabelList, LabelName, LabelRename, Results
from tagloom.api.service import ServiceDependency
from tagloom.curation import labels
from tagloom.curation.schemas import EditSummary, MergeSuggestion
from tagloom.indexes.paging import Page
from tagloom.labels import LabelKind, validate_label_names
from tagloom.limits import MAX_FEEDBACK_BYTES, MAX_PAGE_SIZE
from tagloom.repository import ModelRepository

router = APIRouter(tags=["Labels"])

_MAX_EDIT_ID = 2**31 - 1

_PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]


@router.post("/feedback", operation_id="give_feedback", openapi_extra=describe_json_body(Feedback))
async def give_feedback(request: Request, service: ServiceDependency) -> EditedImage | BulkEdit:
    """Accept, reject or remove labels as one atomic edit. It overrides the model and the source at once."""
    handler = partial(_apply_feedback, service.repository)
    return await service.body_reader.process_json(request, service.storage_queue, Feedback, handler, MAX_FEEDBACK_BYTES)


@router.get("/labels", operation_id="get_labels")
async def list_labels(
    request: Request,
    service: ServiceDependency,
    untrained: Annotated[bool, Query(description="Also list the labels that only the library has so far.")] = False,
) -> LabelList:
    """The model's labels, each with its counts, held-out quality and related labels."""
    tagger = service.served.tagger
    summaries = await service.storage_queue.enqueue_job(
        request, lambda: labels.list_labels(service.repository, tagger.get_vocabulary())
    )
    return LabelList(model=tagger.model.version, labels=[label for label in summaries if label.trained or untrained])


@router.get("/labels/suggestions", operation_id="suggest_merges")
async def suggest_merges(
    request: Request, service: ServiceDependency, top_k: _PageSize = 100
) -> Results[MergeSuggestion]:
    """Pairs of labels that are probably plurals, typos or synonyms. `/labels/rename` merges one."""
    job = partial(service.served.finder.suggest_merges, top_k)
    return Results(results=await service.search_queue.enqueue_job(request, job))


@router.post("/labels/rename", operation_id="rename_label", openapi_extra=describe_json_body(LabelRename))
async def rename_label(request: Request, service: ServiceDependency) -> EditSummary:
    """Rename a label, or merge it into an existing one. It persists through training; sources keep the old name."""

    def apply_rename(body: LabelRename) -> EditSummary:
        library, vocabulary = service.repository.library, service.served.tagger.get_vocabulary()
        return EditSummary.from_edit(labels.rename_label(library, vocabulary, body.old_name, body.new_name, body.kind))

    return await service.body_reader.process_json(request, service.storage_queue, LabelRename, apply_rename)


@router.delete("/labels/{name:path}", operation_id="delete_label")
async def delete_label(
    request: Request, service: ServiceDependency, name: Annotated[LabelName, Path()], kind: LabelKind = "tag"
) -> EditSummary:
    """Remove a label from the vocabulary. It persists through training; sources keep the label."""
    tagger = service.served.tagger
    edit = await service.storage_queue.enqueue_job(
        request, lambda: labels.delete_label(service.repository.library, tagger.get_vocabulary(), name, kind)
    )
    return EditSummary.from_edit(edit)


@router.get("/history", operation_id="get_history")
async def get_history(
    request: Request,
    service: ServiceDependency,
    limit: _PageSize = 50,
    after: Annotated[int | None, Query(ge=0, le=_MAX_EDIT_ID, description="The previous page's `next`.")] = None,
) -> Page[EditSummary]:
    """The edits of labels, newest first."""
    page = await service.storage_queue.enqueue_job(
        request, lambda: service.repository.library.get_history(limit, after)
    )
    cursor = None if page.next is None else str(page.next)
    return Page(results=[*map(EditSummary.from_edit, page.edits)], next=cursor, total=page.total)


@router.post("/history/{id}/undo", operation_id="undo_edit")
async def undo_edit(
    request: Request, service: ServiceDependency, id: Annotated[int, Path(ge=0, le=_MAX_EDIT_ID)]
) -> EditSummary:
    """Undo one edit and keep all others. 409 if it is already undone."""
    edit = await service.storage_queue.enqueue_job(request, lambda: service.repository.library.undo_edit(id))
    return EditSummary.from_edit(edit)


def _apply_feedback(repository: ModelRepository, feedback: Feedback) -> EditedImage | BulkEdit:
    ids = set(feedback.ids or [feedback.id or ""])
    edit = repository.library.apply_feedback(
        ids,
        accept=validate_label_names(feedback.accept),
        reject=validate_label_names(feedback.reject),
        remove=validate_label_names(feedback.remove),
        clear=() if isinstance(feedback.clear, bool) else validate_label_names(feedback.clear),
        clear_all=feedback.clear is True,
        kind=feedback.kind,
    )
    if feedback.id is None:
        return BulkEdit(count=len(ids), edit=EditSummary.from_edit(edit))
    return EditedImage.from_entry(repository.library.get_entry(feedback.id), edit=EditSummary.from_edit(edit))
