"""One HTTP/1.1 connection: Uvicorn's protocol, with the limits that it lacks."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tagloom.api.problems import create_problem_response

MAX_HEADER_BYTES = 2**20

_MAX_UNSENT_KERNEL_BYTES = 2**17
_SHUTDOWN_SEND_TIMEOUT_SECONDS = 3


class HttpProtocol(HttpToolsProtocol):
    """Ignores `Upgrade`, limits the size of the headers, and aborts a connection whose client has stopped reading."""

    send_timeout: ClassVar[float]

    _header_bytes: int | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _is_shutting_down = False

    @classmethod
    def with_timeout(cls, send_timeout: float) -> type[HttpProtocol]:
        """Return the class for `uvicorn.Config`. `send_timeout` is the seconds for which a client may read nothing."""
        return type(cls.__name__, (cls,), {"send_timeout": send_timeout})

    # Receiving

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        try:
            self._feed_parser(data)
        except httptools.HttpParserError:
            self.send_400_response("")
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response("")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        detail = "The request is not valid HTTP, or its URL or headers exceed their limit."
        response = create_problem_response(HTTPStatus.BAD_REQUEST, detail)
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(b"HTTP/1.1 400 Bad Request\r\n%sconnection: close\r\n\r\n%s" % (headers, response.body))
        self.transport.close()

    def _should_upgrade(self) -> bool:
        """Make the base class skip every request that offers an upgrade, since `_feed_parser` replays it."""
        return True

    def _feed_parser(self, data: bytes | memoryview) -> None:
        """httptools drops the body of a request that offers an upgrade, so it parses that again without the offer."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if (method := self.parser.get_method()) == b"CONNECT":
                    raise httptools.HttpParserError from None
                request_line = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
                headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([request_line, *headers, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As in the base class.

    # Sending

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any unsent byte delays `close`, so it must start the timer.
        # The kernel would buffer megabytes, and hide the progress of a slow client.
        if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
            with suppress(OSError):
                transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, option, _MAX_UNSENT_KERNEL_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_send_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_send_timer()

    def resume_writing(self) -> None:
        self._cancel_send_timer()
        super().resume_writing()

    def shutdown(self) -> None:
        self._is_shutting_down = True
        if self._send_timer:
            self._start_send_timer()
        super().shutdown()

    def _start_send_timer(self) -> None:
        self._cancel_send_timer()
        timeout = (
            min(self.send_timeout, _SHUTDOWN_SEND_TIMEOUT_SECONDS) if self._is_shutting_down else self.send_timeout
        )
        self._send_timer = self.loop.call_later(timeout, self._check_progress, self.transport.get_write_buffer_size())

    def _cancel_send_timer(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
            self._send_timer = None

    def _check_progress(self, earlier_unsent_bytes: int) -> None:
        if self.transport.get_write_buffer_size() < earlier_unsent_bytes:
            self._start_send_timer()
        else:
            self.transport.abort()
