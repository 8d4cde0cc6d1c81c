"""Access control: a bearer key, or without one, checks of the `Host` and `Origin` headers."""

import hmac
import ipaddress
import re
from fnmatch import fnmatchcase
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tagloom.api.problems import create_problem_response
from tagloom.api.routes.pages import create_docs_response
from tagloom.atomic_io import compute_checksum
from tagloom.settings import ServiceSettings

PROBE_PATHS = ("/healthz", "/livez")

_PUBLIC_PATHS = frozenset({"/", *PROBE_PATHS})
_PUBLIC_PREFIX = "/static/"
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_LOCAL_HOST_PATTERNS = ("localhost", "*.localhost")
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}
_HOST_PATTERN = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class AccessControlMiddleware:
    """Rejects an unauthorized request before its body is read."""

    def __init__(self, app: ASGIApp, settings: ServiceSettings) -> None:
        self._app = app
        # Checksums have a fixed length, so comparing them does not reveal the key's length.
        self._key_checksum = settings.api_key and compute_checksum(settings.api_key.get_secret_value().strip().encode())
        self._host_patterns = (*_LOCAL_HOST_PATTERNS, *(_parse_host(host) or host for host in settings.allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None
        if scope["type"] == "http":
            headers = Headers(raw=scope["headers"])
            if self._key_checksum:
                rejection = _check_api_key(self._key_checksum, scope["path"], headers)
            else:
                rejection = self._check_host_and_origin(scope["method"], headers)
        await (rejection or self._app)(scope, receive, send)

    def _check_host_and_origin(self, method: str, headers: Headers) -> Response | None:
        # Under DNS rebinding, the browser still sends the other site's name as the host.
        host = _parse_host(headers.get("host", ""))
        if not (is_loopback(host) or any(fnmatchcase(host, pattern) for pattern in self._host_patterns)):
            detail = f"Host {host!r} is not allowed: set TAGLOOM_API_KEY, or add it to TAGLOOM_ALLOWED_HOSTS."
            return create_problem_response(HTTPStatus.BAD_REQUEST, detail)
        if method not in _SAFE_METHODS and _is_cross_origin(headers):
            return create_problem_response(HTTPStatus.FORBIDDEN, "Cross-origin writes require TAGLOOM_API_KEY.")
        return None


def is_loopback(address: str) -> bool:
    """Return whether `address` is a loopback IP address."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _check_api_key(key_checksum: str, path: str, headers: Headers) -> Response | None:
    if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIX):
        return None
    scheme, _, token = headers.get("authorization", "").partition(" ")
    token_checksum = compute_checksum(token.strip().encode("latin-1"))
    if scheme.lower() == "bearer" and hmac.compare_digest(token_checksum, key_checksum):
        return None
    if path == "/docs" and "text/html" in headers.get("accept", ""):
        # A browser cannot send the key when navigating. The page contains no data, and prompts for the key.
        return create_docs_response(HTTPStatus.UNAUTHORIZED, _CHALLENGE_HEADERS)
    detail = "The API key is incorrect." if token else "Send the API key as 'Authorization: Bearer KEY'."
    return create_problem_response(HTTPStatus.UNAUTHORIZED, detail, _CHALLENGE_HEADERS)


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set `Sec-Fetch-Site` and `Origin`, and a page can forge neither. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in {"same-origin", "none"}
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _parse_host(header: str) -> str:
    match = _HOST_PATTERN.fullmatch(header.lower())
    return match["address"] or match["name"] if match else ""
