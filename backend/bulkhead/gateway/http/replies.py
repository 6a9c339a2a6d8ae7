"""Writing a response: whole, as a stream of events, or as an error."""

import asyncio
import time
from collections.abc import Awaitable

from starlette.types import Send

from bulkhead.gateway.http.failures import HttpError, is_anthropic
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.protocol.identity import FINGERPRINT_HEADER
from bulkhead.protocol.json_text import encoded

_WRITE_BYTES = 1 << 20
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


def event(data: bytes, name: str = "") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data


class Reply:
    def __init__(self, request: HttpRequest, send: Send) -> None:
        self._request = request
        self._send = send
        self._begun = False
        self._writing = asyncio.Lock()
        self._written_at = request.started

    async def whole(self, body: bytes) -> None:
        await self._start(200, [*_JSON, (b"content-length", b"%d" % len(body))])
        for start in range(0, len(body), _WRITE_BYTES):  # so that the transport never buffers a copy of it all
            await self._write(body[start : start + _WRITE_BYTES])

    async def events(self, chunk: bytes) -> None:
        """Until the first of these, an error can still have its own status."""
        async with self._writing:
            if not self._begun:
                await self._start(200, _EVENTS)
            await self._write(chunk)
            self._written_at = time.perf_counter()

    async def keep_alive(self, seconds: float) -> None:
        """Until it is cancelled, ends each silence of that length with something that clients skip."""
        ping = event(b'{"type":"ping"}', "ping") if is_anthropic(self._request.route) else b": keep-alive\n\n"
        while True:
            if (left := self._written_at + seconds - time.perf_counter()) > 0:
                await asyncio.sleep(left)
            else:
                await self.events(ping)

    async def error(self, error: HttpError) -> None:
        request = self._request
        anthropic = is_anthropic(request.route)
        body = encoded(error.for_anthropic(request.id) if anthropic else error.for_openai())
        if not self._begun:
            length = (b"content-length", b"%d" % len(body))
            await self._start(error.status, [*_JSON, length, *_ERROR_HEADERS.get(error.status, ())])
            await self._write(body)
        elif request.error_events:
            await self._write(request.error_events(error))
        else:
            await self._write(event(body, "error" if anthropic else ""))

    def end(self) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": b""})

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        request = self._request
        names = (b"x-request-id", b"request-id")  # where OpenAI's and Anthropic's clients look
        headers = [*headers, *((name, request.id.encode()) for name in names)]
        headers.append((b"server-timing", request.server_timing()))
        if request.system_fingerprint:
            headers.append((FINGERPRINT_HEADER.encode(), request.system_fingerprint.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        request.status, self._begun = status, True

    def _write(self, data: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": True})
