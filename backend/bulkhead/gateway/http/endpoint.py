"""What every API route shares: the key, the body, the request id, disconnects, errors, one log line and the metrics.

It is plain ASGI, because the gateway shares its cores with the engine and this is on every request's way.
"""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from traceback import format_tb

from starlette.types import Receive, Scope, Send

from bulkhead.errors import InternalError, RenderError, ServerError
from bulkhead.fairness.tenant import Tenant
from bulkhead.gateway.http.bodies import BodyReader, ClientLeft, Upload
from bulkhead.gateway.http.failures import HttpError, is_anthropic
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.gateway.http.listener import LINGER_SECONDS
from bulkhead.gateway.http.metrics import GatewayMetrics
from bulkhead.protocol.json_text import encoded

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")
_WRITE_BYTES = 1 << 20
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


@dataclass
class HttpRequest:
    """One HTTP request."""

    id: str
    path_parameters: dict[str, str]
    body: bytes = b""
    tenant: Tenant = field(default_factory=Tenant)
    """Its user is known once the body has been parsed."""
    # For the log:
    status: int = 499
    error: str = ""
    worker: str = ""
    placement: str = ""


Answer = bytes | AsyncGenerator[bytes, None]
"""JSON, or server-sent events."""
Handler = Callable[[HttpRequest], Awaitable[Answer]]


def event(data: bytes, name: str = "") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data


class Endpoint:
    def __init__(
        self, route: str, handler: Handler, keys: ApiKeys, bodies: BodyReader, metrics: GatewayMetrics
    ) -> None:
        self._route = route
        self._handler = handler
        self._keys = keys
        self._bodies = bodies
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        headers, upload = dict(scope["headers"]), Upload(receive)
        given = headers.get(b"x-request-id", b"")
        request = HttpRequest(
            given.decode() if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, scope["path_params"]
        )
        try:
            request.tenant = Tenant(self._keys.name(headers))
            async with self._bodies.body(request.tenant.key, headers, upload) as request.body:
                await _while_connected(self._answer(request, send, started), receive)
        except ClientLeft:
            request.error = "client_left"
        except Exception as error:
            await self._refuse(request, _as_http_error(error, request.id), send, upload)
        seconds = time.perf_counter() - started
        self._metrics.requests.labels(self._route, request.status, request.error).inc()
        self._metrics.seconds.labels(self._route).observe(seconds)
        details = [
            request.tenant.key and f"key={request.tenant.key}",
            request.error and f"error={request.error}",
            request.worker and f"worker={request.worker}",
            request.placement,
        ]
        log.info("%s %s %d %.3fs %s", request.id, self._route, request.status, seconds, " ".join(filter(None, details)))

    async def _answer(self, request: HttpRequest, send: Send, started: float) -> None:
        answer = await self._handler(request)
        if isinstance(answer, bytes):
            await _start(request, send, 200, [*_JSON, (b"content-length", b"%d" % len(answer))])
            for start in range(0, len(answer), _WRITE_BYTES):  # so that the transport never buffers a copy of it all
                await _write(send, answer[start : start + _WRITE_BYTES], more=start + _WRITE_BYTES < len(answer))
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
        with suppress(TimeoutError, ClientLeft):
            async with asyncio.timeout(LINGER_SECONDS):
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
