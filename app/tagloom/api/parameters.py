"""The query and path parameters that several routes share, and the check for unknown and repeated ones."""

import re
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, FastAPI, Path, Query, Request
from pydantic import Field, StringConstraints

from tagloom.annotation.options import AnnotationOptions, validate_options
from tagloom.api.schemas import NO_NUL_PATTERN, ImageId, LabelName, LabelNames
from tagloom.api.service import ServiceDependency
from tagloom.errors import UsageError
from tagloom.labels import validate_label_names
from tagloom.limits import MAX_FILTER_TAGS, MAX_ID_LENGTH, MAX_PAGE_SIZE
from tagloom.model import LabelOrigin, Method
from tagloom.search import SearchFilter

_MAX_CURSOR_LENGTH = 4 * MAX_ID_LENGTH

_FilterTags = Annotated[tuple[LabelName, ...], Field(max_length=MAX_FILTER_TAGS)]
_IdFragment = Annotated[str, StringConstraints(max_length=MAX_ID_LENGTH, pattern=NO_NUL_PATTERN)]

IdInPath = Annotated[ImageId, Path(description="The image's id. It may contain slashes.")]
TopK = Annotated[int, Query(ge=1, description="The maximum number of results on a page.")]
MinScore = Annotated[float, Query(ge=0, le=1, description="Omit lower scores.")]
MinPrecision = Annotated[
    float | None,
    Query(
        ge=0, le=1, description="Accept each label only from the score at which its held-out precision reaches this."
    ),
]
Cursor = Annotated[
    str | None, Query(max_length=_MAX_CURSOR_LENGTH, pattern=NO_NUL_PATTERN, description="The previous page's `next`.")
]
IncludePredictions = Annotated[bool, Query(description="Fill each image's `predictions`.")]


async def _parse_annotation_options(
    top_k: Annotated[int, Query(ge=1, description="The maximum length of each list.")] = 10,
    min_score: MinScore = 0,
    method: Method = "blend",
    tag: Annotated[LabelNames, Query(description="Known tags: used as context, and omitted from the result.")] = (),
    label: Annotated[LabelNames, Query(description="Score only these, in `tags`; an unknown one as free text.")] = (),
    min_precision: MinPrecision = None,
    origin: Annotated[LabelOrigin | None, Query(description="List only these labels.")] = None,
    explain: Annotated[bool, Query(description="Add `region`, `examples` and `novelty`.")] = False,
) -> AnnotationOptions:
    return validate_options(
        top_k=top_k,
        min_score=min_score,
        method=method,
        tags=tag,
        labels=label,
        min_precision=min_precision,
        origin=origin,
        explain=explain,
    )


async def _parse_filter(
    with_tag: Annotated[_FilterTags, Query(description="Has all of these. A parent matches its descendants.")] = (),
    without_tag: Annotated[_FilterTags, Query(description="Has none of these.")] = (),
    predicted: Annotated[bool, Query(description="Accepted predictions count as tags.")] = False,
    untagged: Annotated[bool, Query(description="Has no label.")] = False,
    id_prefix: Annotated[_IdFragment, Query(description="For example a directory: `2024/rome/`.")] = "",
    id_contains: Annotated[_IdFragment, Query(description="Ignores case.")] = "",
    taken_after: Annotated[str, Query(description="Inclusive. ISO 8601, by the camera's clock.")] = "",
    taken_before: Annotated[str, Query(description="Exclusive.")] = "",
    added_after: Annotated[str, Query(description="Inclusive. ISO 8601, in UTC unless it has an offset.")] = "",
    added_before: Annotated[str, Query(description="Exclusive.")] = "",
) -> SearchFilter:
    return SearchFilter(
        with_tags=validate_label_names(with_tag),
        without_tags=validate_label_names(without_tag),
        predicted=predicted,
        untagged=untagged,
        id_prefix=id_prefix,
        id_contains=id_contains,
        taken_after=parse_capture_time("taken_after", taken_after),
        taken_before=parse_capture_time("taken_before", taken_before),
        added_after=_parse_instant("added_after", added_after),
        added_before=_parse_instant("added_before", added_before),
    )


AnnotationQuery = Annotated[AnnotationOptions, Depends(_parse_annotation_options)]
FilterQuery = Annotated[SearchFilter, Depends(_parse_filter)]


async def _parse_listing_filter(
    search_filter: FilterQuery,
    tag: Annotated[_FilterTags, Query(description="The same as `with_tag`.")] = (),
    id: Annotated[tuple[ImageId, ...], Query(max_length=MAX_PAGE_SIZE, description="Only these, if they exist.")] = (),
) -> SearchFilter:
    return replace(search_filter, with_tags=validate_label_names([*search_filter.with_tags, *tag]), ids=id)


ListingFilterQuery = Annotated[SearchFilter, Depends(_parse_listing_filter)]


async def check_request(request: Request, service: ServiceDependency) -> None:
    """Raise UsageError for a query parameter or a body that the route would otherwise ignore."""
    operation = _index_operations(request.app).get(request.scope["route"].operation_id)
    if operation is None:  # A page or a HEAD probe, which the OpenAPI document omits.
        return
    if request.scope["query_string"]:
        _check_query(request, operation.is_repeatable)
    if not operation.has_body:
        await service.body_reader.check_body_is_empty(request)


def _check_query(request: Request, is_repeatable: dict[str, bool]) -> None:
    """Raise UsageError for a parameter that the route does not declare, or that is repeated but is not a list."""
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in is_repeatable:
            expected = f"expected {', '.join(is_repeatable)}" if is_repeatable else "this route takes none"
            raise UsageError(f"Unknown parameter {name[:100]!r}: {expected}.")
        if count > 1 and not is_repeatable[name]:
            hint = " Use with_tag for several tags." if name == "tag" else ""
            raise UsageError(f"The parameter {name!r} is given {count} times, but takes one value.{hint}")


class _Operation(NamedTuple):
    is_repeatable: dict[str, bool]
    """Query parameter -> whether it is a list."""
    has_body: bool


@cache
def _index_operations(app: FastAPI) -> dict[str, _Operation]:
    """Return operation id -> its inputs, from the OpenAPI document."""
    operations: list[Any] = [operation for path in app.openapi()["paths"].values() for operation in path.values()]
    return {
        operation["operationId"]: _Operation(
            {
                parameter["name"]: parameter["schema"].get("type") == "array"
                for parameter in operation.get("parameters", ())
                if parameter["in"] == "query"
            },
            "requestBody" in operation,
        )
        for operation in operations
    }


def parse_capture_time(name: str, text: str) -> float | None:
    """Return seconds since 1970, or `None` for an empty `text`. Capture times have no zone, so an offset is ignored."""
    return _parse_time(name, text).replace(tzinfo=UTC).timestamp() if text else None


def _parse_instant(name: str, text: str) -> float | None:
    """Return seconds since 1970, or `None` for an empty `text`. A time without an offset is in UTC."""
    if not text:
        return None
    time = _parse_time(name, text)
    # `added_at` is shown rounded to a microsecond, and must compare as it is shown.
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() - 5e-7


def _parse_time(name: str, text: str) -> datetime:
    """`2024` means its first day. An offset's plus sign that was not escaped in the query arrives as a space."""
    padded = f"{text}-01-01"[:10] if re.fullmatch(r"\d{4}(-\d\d)?", text) else text
    try:
        return datetime.fromisoformat(re.sub(r"(:[\d.]{2,12}) (\d\d:?\d\d)$", r"\1+\2", padded))
    except ValueError:
        raise UsageError(f"Invalid {name}: expected ISO 8601, such as 2024-05-01 or 2024-05-01T10:00:00.") from None
