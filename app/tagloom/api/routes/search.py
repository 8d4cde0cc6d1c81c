"""Search by image, tag and text."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from tagloom.api.openapi import describe_image_body
from tagloom.api.parameters import Cursor, FilterQuery, IncludePredictions, TopK
from tagloom.api.reloader import ServedModel
from tagloom.api.schemas import ImageId, LabelName
from tagloom.api.service import ServiceDependency
from tagloom.indexes.registry import Space
from tagloom.labels import LabelKind
from tagloom.search import SearchFilter, SearchQuery
from tagloom.search.schemas import IdList, SearchPage

router = APIRouter(tags=["Search"])

_MinSimilarity = Annotated[float | None, Query(ge=-1, le=1, description="Omit lower scores.")]
_SpaceParameter = Annotated[Space, Query(description="`latent` is U-C2MR's space, which only a trained model has.")]


async def _parse_query(
    id: Annotated[ImageId | None, Query(description="Images similar to this one of the library.")] = None,
    tag: Annotated[LabelName | None, Query(description="Images that people or the model give this tag.")] = None,
    text: Annotated[LabelName | None, Query(description="Matches labels, ids and content. `-word` excludes.")] = None,
    space: _SpaceParameter = "visual",
    min_score: _MinSimilarity = None,
    kind: Annotated[LabelKind | None, Query(description="With `tag`: only the label of this kind.")] = None,
    undecided: Annotated[bool, Query(description="With `tag`: omit the images that people gave it.")] = False,
) -> SearchQuery:
    return SearchQuery(id=id, tag=tag, text=text, space=space, min_score=min_score, kind=kind, undecided=undecided)


_QueryDependency = Annotated[SearchQuery, Depends(_parse_query)]


@router.get("/similar", operation_id="similar")
async def search_images(
    request: Request,
    service: ServiceDependency,
    query: _QueryDependency,
    search_filter: FilterQuery,
    top_k: TopK = 10,
    after: Cursor = None,
    predictions: IncludePredictions = False,
) -> SearchPage:
    """Search by one of `id`, `tag` and `text`, best first."""
    job = partial(_search_page, service.served, query, top_k, after, search_filter, predictions)
    return await service.search_queue.enqueue_job(request, job)


@router.post("/similar", operation_id="similar_to_upload", openapi_extra=describe_image_body())
async def search_by_upload(
    request: Request,
    service: ServiceDependency,
    search_filter: FilterQuery,
    space: _SpaceParameter = "visual",
    min_score: _MinSimilarity = None,
    top_k: TopK = 10,
    after: Cursor = None,
    predictions: IncludePredictions = False,
) -> SearchPage:
    """Search by an uploaded image, which is not stored."""
    served = service.served
    async with service.body_reader.read_body(request, service.image_queue) as body:
        photo = await service.image_queue.run_job(request, lambda: served.tagger.load_photo(body.files[0].get_stream()))
    query = SearchQuery(features=photo.features, space=space, min_score=min_score)
    job = partial(_search_page, served, query, top_k, after, search_filter, predictions)
    return await service.search_queue.enqueue_job(request, job)


@router.get("/similar/ids", operation_id="search_ids")
async def search_ids(
    request: Request, service: ServiceDependency, query: _QueryDependency, search_filter: FilterQuery
) -> IdList:
    """The ids of a search's `confident` results, best first, up to the number that `/feedback` takes."""
    job = partial(service.served.finder.search_ids, query, search_filter)
    return await service.search_queue.enqueue_job(request, job)


def _search_page(
    served: ServedModel,
    query: SearchQuery,
    top_k: int,
    after: str | None,
    search_filter: SearchFilter,
    predictions: bool,
) -> SearchPage:
    page = served.finder.search_images(query, top_k, after, search_filter)
    served.add_predictions(page.results if predictions else [])
    return page
