"""What every API route shares: admission, the request id, disconnects, errors, one log line and the metrics.

It is plain ASGI, because the gateway shares its cores with the engine and this is on every request's way.
"""

import asyncio
import json
import logging
import re
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from traceback import format_tb
from typing import Any

from starlette.types import Receive, Scope, Send

from bulkhead.errors import InternalError, RenderError, ServerError
from bulkhead.gateway.http.admission import Admission, ClientLeft, Upload
from bulkhead.gateway.http.failures import HttpError
from bulkhead.gateway.metrics import Metrics

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")
_LINGER_SECONDS = 5
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


@dataclass
class HttpRequest:
    """One HTTP request."""

    id: str
    path_parameters: dict[str, str]
    body: bytes = b""
    # For the log:
    status: int = 499
    error: str = ""
    worker: str = ""
    placement: str = ""


Answer = bytes | AsyncGenerator[bytes, None]
"""JSON, or server-sent events."""
Handler = Callable[[HttpRequest], Awaitable[Answer]]


def encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def event(data: bytes, name: str = "") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


class Endpoint:
    def __init__(self, route: str, handler: Handler, admission: Admission, metrics: Metrics) -> None:
        self._route = route
        self._handler = handler
        self._admission = admission
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        headers, upload = dict(scope["headers"]), Upload(receive)
        given = headers.get(b"x-request-id", b"")
        request = HttpRequest(
            given.decode() if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, scope["path_params"]
        )
        try:
            self._admission.check_key(headers)
            async with self._admission.body(headers, upload) as request.body:
                await _while_connected(self._answer(request, send, started), receive)
        except ClientLeft:
            request.error = "client_left"
        except Exception as error:
            await self._refuse(request, _as_http_error(error, request.id), send, upload)
        seconds = time.perf_counter() - started
        self._metrics.requests.labels(self._route, request.status, request.error).inc()
        self._metrics.seconds.labels(self._route).observe(seconds)
        details = [
            request.error and f"error={request.error}",
            request.worker and f"worker={request.worker}",
            request.placement,
        ]
        log.info("%s %s %d %.3fs %s", request.id, self._route, request.status, seconds, " ".join(filter(None, details)))

    async def _answer(self, request: HttpRequest, send: Send, started: float) -> None:
        answer = await self._handler(request)
        if isinstance(answer, bytes):
            await _start(request, send, 200, [*_JSON, (b"content-length", b"%d" % len(answer))])
            await _write(send, answer, more=False)
            return
        async with aclosing(answer):
            first = await anext(answer)  # until it is here, an error can still have its own status
            self._metrics.first_chunk_seconds.labels(self._route).observe(time.perf_counter() - started)
            await _start(request, send, 200, _EVENTS)
            await _write(send, first)
            async for chunk in answer:
                await _write(send, chunk)
        await _write(send, b"", more=False)

    async def _refuse(self, request: HttpRequest, http_error: HttpError, send: Send, upload: Upload) -> None:
        request.error = http_error.code
        anthropic = is_anthropic(self._route)
        body = encoded(http_error.for_anthropic(request.id) if anthropic else http_error.for_openai())
        if request.status == 200:
            await _write(send, event(body, "error" if anthropic else ""), more=False)
            return
        headers = [*_JSON, (b"content-length", b"%d" % len(body)), *_ERROR_HEADERS.get(http_error.status, ())]
        await _start(request, send, http_error.status, headers)
        await _write(send, body)
        # Most clients read nothing until they have sent everything, and would see a reset in place of the reason.
        with suppress(TimeoutError, ClientLeft):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not upload.complete:
                    await upload.read()
        await _write(send, b"", more=False)


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Once the body is read, all that can still arrive is the client's disconnect."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientLeft from None
        raise
    finally:
        leaving.cancel()


def _as_http_error(error: Exception, request_id: str) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if not isinstance(error, RenderError | ServerError):
        # Without the exception's own message, which could quote a prompt.
        log.error("%s failed with %s at\n%s", request_id, type(error).__name__, "".join(format_tb(error.__traceback__)))
        error = InternalError(f"the gateway failed ({type(error).__name__})")
    return HttpError.of(error, request_id)


async def _start(request: HttpRequest, send: Send, status: int, headers: list[tuple[bytes, bytes]]) -> None:
    request.status = status
    names = (b"x-request-id", b"request-id")  # where OpenAI's and Anthropic's clients look
    headers = [*headers, *((name, request.id.encode()) for name in names)]
    await send({"type": "http.response.start", "status": status, "headers": headers})


def _write(send: Send, data: bytes, more: bool = True) -> Awaitable[None]:
    return send({"type": "http.response.body", "body": data, "more_body": more})
