"""Structured logs, Prometheus metrics, and the middleware that records every request in both."""

import asyncio
import json
import logging
import re
import secrets
import sys
import time
import traceback
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from http import HTTPMethod, HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tagloom.api.problems import CLIENT_DISCONNECTED, create_problem_response
from tagloom.ingestion.sync_state import SyncState

_LOGGER = logging.getLogger("tagloom")
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REQUEST_ID_PATTERN = re.compile(r"[\w.-]{1,64}", re.ASCII)
_POLLED_ROUTES = frozenset({"/healthz", "/livez", "/metrics", "/state"})
_DRAIN_TIMEOUT_SECONDS = 5
_SECURITY_HEADERS = (
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
)


def log_event(level: int, message: str, error: BaseException | None = None, /, **fields: object) -> None:
    """Log one record. `fields` must not contain an API key, a query, an image id or image data."""
    _LOGGER.log(level, message, exc_info=error, extra={"fields": fields})


def configure_logging(level: str) -> None:
    """Send tagloom's records from `level` up, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_StructuredFormatter(as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _LOGGER.setLevel(level.upper())
    # These loggers quote the bytes of a corrupt upload. The client receives the cause instead.
    for name in "PIL", "python_multipart":
        logging.getLogger(name).setLevel(logging.CRITICAL)


class _StructuredFormatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info and record.exc_info[0]:
            # The exception's message is omitted because it may quote the request.
            fields["error"] = record.exc_info[0].__name__
            fields["stack"] = "".join(traceback.format_tb(record.exc_info[2]))
        created = datetime.fromtimestamp(record.created, UTC)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            entry = {"time": created.isoformat(timespec="milliseconds"), "level": level, "message": message, **fields}
            return json.dumps(entry, default=str)
        return " ".join([f"{created.astimezone():%X} {level}: {message}", *(f"{k}={v}" for k, v in fields.items())])


class ServiceMetrics:
    """The series of one service. No label value comes from a client, so their cardinality is bounded."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, buckets=_LATENCY_BUCKETS, registry=registry)
        self.requests = counter("tagloom_requests", "Completed requests.", ["method", "route", "status"])
        self.request_seconds = histogram("tagloom_request_seconds", "Request latency.", ["method", "route"])
        self.stage_seconds = histogram("tagloom_stage_seconds", "Duration of each processing stage.", ["stage"])
        self.queue_depth = gauge("tagloom_queue_depth", "Queue slots in use.", ["queue"])
        self.queue_size = gauge("tagloom_queue_size", "Total queue slots.", ["queue"])
        self.queue_seconds = histogram("tagloom_queue_seconds", "Time spent waiting for a thread.", ["queue"])
        self.queue_dropped = counter("tagloom_queue_dropped", "Jobs cancelled by a client's disconnect.", ["queue"])
        self.spool_bytes = gauge("tagloom_spool_bytes", "Spool space reserved by uploads.")
        self.model = Info("tagloom_model", "The served model version.", registry=registry)
        self.model_refusals = counter("tagloom_model_refusals", "New versions that failed to load.")
        self._sync_families: list[Metric] = []
        registry.register(self)

    def set_sync_state(self, state: SyncState | None) -> None:
        """Publish `state`. The sync series are absent until `tagloom sync` has run."""
        self._sync_families = [] if state is None else _describe_sync_state(state)

    def collect(self) -> list[Metric]:
        """Return the sync series, as a Prometheus collector."""
        return self._sync_families

    def time_stage(self, stage: str) -> AbstractContextManager[object]:
        """Return a context manager that records its duration under `stage`."""
        timer: AbstractContextManager[object] = self.stage_seconds.labels(stage).time()
        return timer


def _describe_sync_state(state: SyncState) -> list[Metric]:
    last_success = state.last_success_at.timestamp() if state.last_success_at else 0
    gauges = {
        "running": ("1 during a pass.", state.state == "running"),
        "failed": ("1 if the last pass failed.", state.state == "failed"),
        "last_success_timestamp_seconds": ("When the last successful pass ended.", last_success),
        "failed_sources": ("Sources that the last pass could not use.", sum(not item.ok for item in state.sources)),
        "waiting_files": ("Files deferred to the next pass.", state.waiting_count),
        "unfitted_images": ("Images changed since the last fit.", state.unfitted_count),
    }
    counters = {"passes": ("Finished passes.", state.pass_count), "failures": ("Failed passes.", state.failure_count)}
    return [
        *(GaugeMetricFamily(f"tagloom_sync_{name}", text, value) for name, (text, value) in gauges.items()),
        *(CounterMetricFamily(f"tagloom_sync_{name}", text, value) for name, (text, value) in counters.items()),
    ]


class RequestLoggingMiddleware:
    """The outermost middleware. It logs the route pattern, never the path or the query, which name private photos."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started_at = time.perf_counter()
        context = _RequestContext(scope, receive, send)
        try:
            await self._app(scope, context.receive, context.send)
        except Exception as error:
            log_event(logging.ERROR, "unexpected error", error, request_id=context.id)
            if context.status is None:
                detail = f"Internal error. The service's log has it under the request id {context.id}."
                response = create_problem_response(HTTPStatus.INTERNAL_SERVER_ERROR, detail)
                await response(scope, context.receive, context.send)
        self._record_request(scope, context, time.perf_counter() - started_at)

    def _record_request(self, scope: Scope, context: _RequestContext, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod else "other"
        route = getattr(scope.get("route"), "path_format", "other")
        status = int(context.status or CLIENT_DISCONNECTED)
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.request_seconds.labels(method, route).observe(seconds)
        level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
        milliseconds = round(1000 * seconds, 1)
        log_event(level, "request", request_id=context.id, method=method, route=route, status=status, ms=milliseconds)


class _RequestContext:
    """Wraps one request's ASGI callables, to capture its status and to add the request id and security headers."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        headers = Headers(raw=scope["headers"])
        client_id = headers.get("x-request-id", "")
        self.id = client_id if _REQUEST_ID_PATTERN.fullmatch(client_id) else secrets.token_hex(8)
        self.status: int | None = None
        closes_connection = scope["http_version"] == "1.0" or headers.get("connection", "").lower() == "close"
        self._must_drain = closes_connection and "expect" not in headers

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._must_drain = False
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode()), *_SECURITY_HEADERS]
            if self._must_drain and message["status"] >= HTTPStatus.BAD_REQUEST:
                await self._drain_body()
        await self._send(message)

    async def _drain_body(self) -> None:
        """Discard the unread body. Otherwise a client that is still sending gets a broken pipe, not the error."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while self._must_drain:
                    await self.receive()
