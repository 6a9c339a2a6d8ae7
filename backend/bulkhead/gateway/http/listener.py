"""The gateway's listening socket, and the limits on what arrives before a body."""

import asyncio
import errno
import socket
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bulkhead.errors import ConfigError
from bulkhead.gateway.http.failures import HttpError
from bulkhead.protocol.json_text import encoded

MAX_HEADER_BYTES = 64 << 10
HEADER_SECONDS = 10
LINGER_SECONDS = 5
"""Most clients read nothing until they have sent everything, and would see a reset in place of a refusal."""


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is in use; choose another with {flag}") from None
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's httptools protocol takes headers of any size, and waits for them for ever."""

    _header_bytes = 0
    """Since the parser last finished the headers or gave a part of the body, so trailers count too."""
    _in_headers = True
    _refused = False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._refused and not self.transport.is_closing():
            room = MAX_HEADER_BYTES - self._header_bytes
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            super().data_received(part)
            if self._header_bytes >= MAX_HEADER_BYTES:
                self._refuse(431, "headers_too_large", f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
        if self._in_headers and self._header_bytes and not self._timer:
            self._start_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = max(1, self._header_bytes)  # it may begin in the data that ended the one before

    def on_headers_complete(self) -> None:
        self._header_bytes, self._in_headers = 0, False
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._in_headers = 0, True
        super().on_message_complete()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(HEADER_SECONDS, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self._is_answering:
            self._start_timer()
        elif self._header_bytes:
            self._refuse(408, "headers_timeout", f"the headers did not arrive within {HEADER_SECONDS} s")
        else:
            self.transport.close()

    def _refuse(self, status: int, code: str, reason: str) -> None:
        self._refused = True
        self._stop_timer()
        if self._is_answering or self.transport.is_closing():
            self.transport.close()
            return
        body = encoded(HttpError(status, code, f"Invalid request: {reason}").for_openai())
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        if self.transport.can_write_eof():  # TLS cannot close one direction
            self.transport.write_eof()
        self._timer = self.loop.call_later(LINGER_SECONDS, self.transport.close)
