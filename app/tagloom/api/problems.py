"""Converts errors to RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tagloom.errors import HTTP_STATUSES, TagloomError

PROBLEM_MEDIA_TYPE = "application/problem+json"
CLIENT_DISCONNECTED = 499
"""Never sent. In logs and metrics it marks a request whose client disconnected, as in nginx."""

_RETRY_AFTER_SECONDS = 1
_MAX_REPORTED_ERRORS = 5


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause. It is safe to show to a user.")


def create_problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return the response for one error. A 503 carries `Retry-After`."""
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS), **(headers or {})}
    text = detail.encode(errors="backslashreplace").decode()
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=text)
    return Response(document.model_dump_json(), status, headers, PROBLEM_MEDIA_TYPE)


def register_error_handlers(app: FastAPI) -> None:
    """Handle the expected exceptions. `RequestLoggingMiddleware` handles all others."""
    for error_type in TagloomError, HTTPException, RequestValidationError, ClientDisconnect, MemoryError:
        app.add_exception_handler(error_type, _handle_error)


def format_validation_error(error: RequestValidationError | ValidationError) -> str:
    """Name the invalid fields and the violated constraints, without quoting the values."""
    messages = []
    for detail in error.errors()[:_MAX_REPORTED_ERRORS]:
        location = detail["loc"][1:] if isinstance(error, RequestValidationError) else detail["loc"]
        name = next((part for part in location if isinstance(part, str)), "body")
        messages.append(f"Invalid {name}: {detail['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return " ".join(dict.fromkeys(messages))


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ClientDisconnect():
            return Response(status_code=CLIENT_DISCONNECTED)
        case HTTPException():
            return create_problem_response(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return create_problem_response(HTTPStatus.UNPROCESSABLE_CONTENT, format_validation_error(error))
        case MemoryError():
            return create_problem_response(HTTPStatus.SERVICE_UNAVAILABLE, "The service is out of memory.")
    statuses = (status for error_type, status in HTTP_STATUSES.items() if isinstance(error, error_type))
    return create_problem_response(next(statuses, HTTPStatus.SERVICE_UNAVAILABLE), str(error))
