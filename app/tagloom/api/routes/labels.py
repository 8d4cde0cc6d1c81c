"""Editing labels: feedback, the vocabulary, and the history of both."""

from functools import partial
from typing import Annotated, cast

from fastapi import APIRouter, Path, Query, Request

from tagloom.annotation.tagger import Tagger
from tagloom.api.label_schemas import Feedback, GroupFeedback, LabelRename, LabelUpdate
from tagloom.api.openapi import describe_json_body
from tagloom.api.schemas import BulkEdit, EditedImage, LabelName, Results
from tagloom.api.service import ServiceDependency
from tagloom.curation import labels
from tagloom.curation.schemas import EditSummary, LabelCatalog, LabelSummary, MergeSuggestion
from tagloom.indexes.paging import Page
from tagloom.labels import LabelKind, validate_label_names
from tagloom.library import FeedbackGroup, TermFields
from tagloom.limits import MAX_FEEDBACK_BYTES, MAX_PAGE_SIZE

router = APIRouter(tags=["Labels"])

_MAX_EDIT_ID = 2**31 - 1

_PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
_Kind = Annotated[LabelKind | None, Query(description="By default that of the existing label, a concept before a tag.")]


@router.post("/feedback", operation_id="give_feedback", openapi_extra=describe_json_body(Feedback))
async def give_feedback(request: Request, service: ServiceDependency) -> EditedImage | BulkEdit:
    """Accept, reject or remove labels as one atomic edit. It overrides the model and the source at once."""
    handler = partial(_apply_feedback, service.served.tagger)
    return await service.body_reader.process_json(request, service.storage_queue, Feedback, handler, MAX_FEEDBACK_BYTES)


@router.get("/labels", operation_id="get_labels")
async def list_labels(
    request: Request,
    service: ServiceDependency,
    untrained: Annotated[bool, Query(description="Also list the labels that only the library has so far.")] = False,
) -> LabelCatalog:
    """The model's labels, each with its counts, held-out quality and related labels."""
    tagger = service.served.tagger

    def create_catalog() -> LabelCatalog:
        vocabulary = tagger.get_vocabulary()
        listed = [label for label in labels.list_labels(service.repository, vocabulary) if label.trained or untrained]
        return LabelCatalog(
            model=tagger.model.version, labels=listed, closed=vocabulary.is_closed, term_count=len(vocabulary.terms)
        )

    return await service.storage_queue.enqueue_job(request, create_catalog)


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


@router.get("/labels/{name:path}", operation_id="get_label")
async def get_label(
    request: Request, service: ServiceDependency, name: Annotated[LabelName, Path()], kind: _Kind = None
) -> LabelSummary:
    """One label of the model or of the library, by any spelling, its path or a synonym."""
    tagger = service.served.tagger
    return await service.storage_queue.enqueue_job(
        request, lambda: labels.get_label(service.repository, tagger.get_vocabulary(), name, kind)
    )


@router.patch("/labels/{name:path}", operation_id="update_label", openapi_extra=describe_json_body(LabelUpdate))
async def update_label(
    request: Request, service: ServiceDependency, name: Annotated[LabelName, Path()], kind: _Kind = None
) -> EditSummary:
    """Change a label's name, id, synonyms, description, group, kind or threshold. It becomes a term."""
    handler = partial(_apply_update, service.served.tagger, name, kind)
    return await service.body_reader.process_json(request, service.storage_queue, LabelUpdate, handler)


@router.delete("/labels/{name:path}", operation_id="delete_label")
async def delete_label(
    request: Request, service: ServiceDependency, name: Annotated[LabelName, Path()], kind: _Kind = None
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
    """Undo one edit and keep all others. 409 if it is not `undoable`; the message says why."""
    edit = await service.storage_queue.enqueue_job(request, lambda: service.repository.library.undo_edit(id))
    return EditSummary.from_edit(edit)


def _apply_feedback(tagger: Tagger, feedback: Feedback) -> EditedImage | BulkEdit:
    library = tagger.repository.library
    groups = [_create_group(group.ids, group) for group in feedback.groups or ()]
    groups = groups or [_create_group(feedback.ids or [feedback.id or ""], feedback)]
    edit = EditSummary.from_edit(labels.apply_feedback(library, tagger.get_vocabulary(), groups, feedback.kind))
    if feedback.id is None:
        return BulkEdit(count=edit.image_count, edit=edit)
    return EditedImage.from_entry(library.get_entry(feedback.id), edit=edit)


def _create_group(ids: list[str], feedback: Feedback | GroupFeedback) -> FeedbackGroup:
    cleared = () if isinstance(feedback.clear, bool) else feedback.clear
    accept, reject, remove, clear = map(
        validate_label_names, (feedback.accept, feedback.reject, feedback.remove, cleared)
    )
    return FeedbackGroup(ids, accept, reject, remove, clear, clear_all=feedback.clear is True)


def _apply_update(tagger: Tagger, name: str, kind: LabelKind | None, update: LabelUpdate) -> EditSummary:
    fields = update.model_dump(exclude_unset=True, exclude={"label", *(() if update.kind else ["kind"])})
    if "synonyms" in fields:
        fields["synonyms"] = update.synonyms or ()
    library, vocabulary = tagger.repository.library, tagger.get_vocabulary()
    edit = labels.update_label(library, vocabulary, name, cast("TermFields", fields), kind, update.label)
    tagger.get_vocabulary().term_scorer.load_texts()  # So that no annotation waits for the text tower.
    return EditSummary.from_edit(edit)
