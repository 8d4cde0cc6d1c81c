"""Serves the web page and the API documentation from installed files, with no CDN."""

import mimetypes
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from tagloom.web import STATIC_DIRECTORY

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_REVALIDATE_HEADERS = {"Cache-Control": "no-cache"}
_CSP = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; img-src 'self' blob:"
_PAGE_HEADERS = {**_REVALIDATE_HEADERS, "Content-Security-Policy": _CSP}
_DOCS_HEADERS = {**_REVALIDATE_HEADERS, "Content-Security-Policy": f"{_CSP} data:; style-src 'self' 'unsafe-inline'"}


def register_pages(app: FastAPI) -> None:
    """Add `/`, `/docs` and the files that they load."""
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may map it to a type that breaks modules.

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def get_web_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        return create_docs_response()

    app.mount(
        "/static/docs", _StaticFilesWithHeaders(directory=_DOCS_DIRECTORY, packages=[("fastapi_swagger", "resources")])
    )
    app.mount("/static", _StaticFilesWithHeaders(directory=STATIC_DIRECTORY))


def create_docs_response(status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> Response:
    """Return Swagger UI, which prompts for the API key if the service requires one."""
    return FileResponse(_DOCS_DIRECTORY / "index.html", status, {**_DOCS_HEADERS, **(headers or {})})


class _StaticFilesWithHeaders(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_PAGE_HEADERS)
        return response
