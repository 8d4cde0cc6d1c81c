"""Builds the ASGI application and runs it under Uvicorn."""

import ctypes
import logging
import platform
import signal
import socket
import sys
from contextlib import closing, suppress
from functools import cache
from importlib import metadata

import uvicorn
from fastapi import Depends, FastAPI
from starlette.middleware import Middleware

from tagloom.api.access import AccessControlMiddleware, CrossOriginMiddleware, check_permission
from tagloom.api.hosts import is_loopback
from tagloom.api.observability import RequestLoggingMiddleware, configure_logging, log_event
from tagloom.api.openapi import ERROR_RESPONSES, extend_openapi_document
from tagloom.api.parameters import check_request
from tagloom.api.problems import register_error_handlers
from tagloom.api.protocol import HttpProtocol
from tagloom.api.routes import annotate, curation, images, labels, model, pages, search, status, versions, vocabulary
from tagloom.api.service import Service
from tagloom.errors import TagloomError, UsageError
from tagloom.settings import ServiceSettings

# Longer than the 60 s for which common proxies keep a connection, so that they never reuse one that was just closed.
_KEEP_ALIVE_SECONDS = 75
_FILE_DESCRIPTOR_LIMIT = 2**16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def create_app(service: Service) -> FastAPI:
    """Return the ASGI application for `service`, which the caller closes."""
    app = FastAPI(
        title="tagloom",
        summary="Tags photos in a collection's own vocabulary, and searches the collection.",
        version=metadata.version("tagloom"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=ERROR_RESPONSES,
        dependencies=[Depends(check_permission), Depends(check_request)],
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        middleware=[
            Middleware(RequestLoggingMiddleware, service.metrics),
            Middleware(AccessControlMiddleware, service.settings),
        ],
    )
    if origins := service.settings.cors_origins:  # Outermost, so that a page can read every error.
        app.add_middleware(CrossOriginMiddleware, origins)
    app.state.service = service
    for module in annotate, search, images, labels, vocabulary, curation, model, versions, status:
        app.include_router(module.router)
    pages.register_pages(app)
    register_error_handlers(app)
    generate_document, requires_key = app.openapi, service.settings.requires_key
    app.openapi = cache(lambda: extend_openapi_document(generate_document(), requires_key=requires_key))  # type: ignore[method-assign]
    return app


def open_listener(settings: ServiceSettings) -> socket.socket:
    """Bind the configured address. Raises UsageError if that would expose a service that has no key."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{settings.host!r} is not an IP address or a known host name.") from error
    family, _, _, _, address = min(addresses, key=lambda entry: entry[0])  # Prefer IPv4.
    if not (is_loopback(str(address[0])) or settings.requires_key or settings.allow_unauthenticated):
        raise UsageError(
            f"{settings.host} is reachable from other machines, and the service holds private photos: "
            "set TAGLOOM_API_KEY, or opt out with TAGLOOM_ALLOW_UNAUTHENTICATED=true."
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise TagloomError(f"Cannot listen on port {settings.port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(service: Service, listener: socket.socket) -> None:
    """Serve on `listener` until SIGTERM or SIGINT, finish the requests in flight, and close `service`."""
    configure_logging(service.settings.log_level)
    _configure_allocator()
    raise_descriptor_limit()
    # Uvicorn raises the signal again after it has stopped. The default handler would skip `service.close`.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with closing(service):
        config = uvicorn.Config(
            create_app(service),
            # Not uvloop: it accepts one connection per iteration, so /healthz would wait behind a flood of uploads.
            loop="asyncio",
            http=HttpProtocol.with_timeout(service.settings.upload_timeout_seconds),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log_event(logging.INFO, "serving", url=url, model=service.served.tagger.model.version)
        uvicorn.Server(config).run([listener])


def raise_descriptor_limit() -> None:
    """Raise the soft limit, often 1,024: every connection and every file of a pending batch needs a descriptor."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = _FILE_DESCRIPTOR_LIMIT if hard_limit < 0 else min(hard_limit, _FILE_DESCRIPTOR_LIMIT)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, limit), hard_limit))


def _configure_allocator() -> None:
    """Make glibc return large blocks to the OS. By default each thread's arena retains its last image's pixels."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
