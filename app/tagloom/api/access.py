"""Access control: bearer keys and CORS, and without a key, checks of the `Host` and `Origin` headers."""

import hmac
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from http import HTTPStatus

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tagloom.api.hosts import is_local_host
from tagloom.api.problems import create_problem_response
from tagloom.api.routes.pages import create_docs_response
from tagloom.atomic_io import compute_checksum
from tagloom.settings import ServiceSettings

PROBE_PATHS = ("/healthz", "/livez")
READ_OPERATIONS = frozenset(
    {
        *("annotate", "annotate_batch", "vision_labels", "get_annotation", "list_annotations"),
        *("similar", "similar_to_upload", "search_ids"),
        *("list_images", "list_ids", "get_facets", "get_image", "get_thumbnail", "preview_image"),
        *("get_labels", "get_label", "suggest_merges", "get_history"),
        *("get_vocabulary", "get_vocabulary_import", "get_precision"),
        *("audit", "review", "duplicates", "preview_write"),
        *("get_model", "get_training", "list_versions", "compare_versions"),
        *("health", "liveness", "get_state", "get_sync", "metrics"),
    }
)
"""The operation ids that the read-only key may call. Every other operation is a write, whatever its method."""

_PUBLIC_PATHS = frozenset({"/", *PROBE_PATHS})
_DOCUMENTATION_PATHS = frozenset({"/docs", "/openapi.json"})
_PUBLIC_PREFIX = "/static/"
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_READ_ONLY_FLAG = "tagloom.read_only"
_EXPOSED_HEADERS = ("Content-Disposition", "Location", "Retry-After", "X-Request-ID", "X-Total-Count")
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}
_HOST_PATTERN = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class AccessControlMiddleware:
    """Rejects an unauthorized request before its body is read."""

    def __init__(self, app: ASGIApp, settings: ServiceSettings) -> None:
        self._app = app
        self._requires_key, self._cors_origins = settings.requires_key, settings.cors_origins
        self._key_checksum = _compute_key_checksum(settings.api_key)
        self._read_only_checksum = _compute_key_checksum(settings.read_only_api_key)
        self._host_patterns = [_parse_host(host) or host for host in settings.allowed_hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None
        if scope["type"] == "http":
            check = self._check_api_key if self._requires_key else self._check_host_and_origin
            rejection = check(scope, Headers(raw=scope["headers"]))
        await (rejection or self._app)(scope, receive, send)

    def _check_api_key(self, scope: Scope, headers: Headers) -> Response | None:
        if (path := scope["path"]) in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIX):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            token_checksum = compute_checksum(token.strip().encode("latin-1"))
            scope[_READ_ONLY_FLAG] = hmac.compare_digest(token_checksum, self._read_only_checksum)
            if scope[_READ_ONLY_FLAG] or hmac.compare_digest(token_checksum, self._key_checksum):
                return None
        if path == "/docs" and "text/html" in headers.get("accept", ""):
            # A browser cannot send the key when navigating. The page contains no data, and prompts for the key.
            return create_docs_response(HTTPStatus.UNAUTHORIZED, _CHALLENGE_HEADERS)
        detail = "The API key is incorrect." if token else "Send the API key as 'Authorization: Bearer KEY'."
        return create_problem_response(HTTPStatus.UNAUTHORIZED, detail, _CHALLENGE_HEADERS)

    def _check_host_and_origin(self, scope: Scope, headers: Headers) -> Response | None:
        # Under DNS rebinding, the browser still sends the other site's name as the host.
        host = _parse_host(headers.get("host", ""))
        if not (is_local_host(host) or any(fnmatchcase(host, pattern) for pattern in self._host_patterns)):
            detail = f"Host {host!r} is not allowed: set TAGLOOM_API_KEY, or add it to TAGLOOM_ALLOWED_HOSTS."
            return create_problem_response(HTTPStatus.BAD_REQUEST, detail)
        is_listed = headers.get("origin") in self._cors_origins
        if scope["method"] not in _SAFE_METHODS and not is_listed and _is_cross_origin(headers):
            detail = "Cross-origin writes require TAGLOOM_API_KEY, or the origin in TAGLOOM_CORS_ORIGINS."
            return create_problem_response(HTTPStatus.FORBIDDEN, detail)
        return None


class CrossOriginMiddleware(CORSMiddleware):
    """Lets the pages of `origins` call the service. It answers preflight requests, which carry no key."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        super().__init__(app, origins, ["*"], ["*"], allow_private_network=True, expose_headers=_EXPOSED_HEADERS)

    def preflight_response(self, request_headers: Headers) -> Response:
        if self.is_allowed_origin(origin := request_headers["origin"]):
            return super().preflight_response(request_headers)
        detail = f"The origin {origin[:200]!r} is not in TAGLOOM_CORS_ORIGINS."
        return create_problem_response(HTTPStatus.FORBIDDEN, detail, {"Vary": "Origin"})


def is_read_only(request: Request) -> bool:
    """Return whether `request` carries the read-only key."""
    return bool(request.scope.get(_READ_ONLY_FLAG))


async def check_permission(request: Request) -> None:
    """Reject a write with the read-only key. As the first dependency, it runs before validation and body reads."""
    route = request.scope["route"]
    if is_read_only(request) and route.operation_id not in READ_OPERATIONS and route.path not in _DOCUMENTATION_PATHS:
        raise HTTPException(HTTPStatus.FORBIDDEN, "The API key is read-only, and this operation is a write.")


def _compute_key_checksum(key: SecretStr | None) -> str:
    """Checksums have a fixed length, so comparing them does not reveal the key's. No checksum equals an empty text."""
    return compute_checksum(key.get_secret_value().encode()) if key else ""


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set `Sec-Fetch-Site` and `Origin`, and a page can forge neither. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in {"same-origin", "none"}
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _parse_host(header: str) -> str:
    match = _HOST_PATTERN.fullmatch(header.lower())
    return match["address"] or match["name"] if match else ""
