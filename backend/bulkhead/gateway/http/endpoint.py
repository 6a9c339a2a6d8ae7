"""What every API route shares: the key, the body, the request id, disconnects, errors, one log line and the metrics.

It is plain ASGI, because the gateway shares its cores with the engine and this is on every request's way.
"""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from traceback import clear_frames, format_tb

from starlette.types import Receive, Scope, Send

from bulkhead.errors import InternalError, RenderError, ServerError
from bulkhead.fairness.memory import SMALL_BYTES
from bulkhead.fairness.tenant import Tenant
from bulkhead.gateway.http.bodies import BodyReader, ClientLeft, Upload
from bulkhead.gateway.http.failures import HttpError
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.gateway.http.listener import LINGER_SECONDS
from bulkhead.gateway.http.metrics import GatewayMetrics
from bulkhead.gateway.http.replies import Reply
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.system import return_freed_memory

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")

Answer = bytes | AsyncGenerator[bytes, None]
"""JSON, or server-sent events."""
Handler = Callable[[HttpRequest], Awaitable[Answer]]


@dataclass(frozen=True)
class Front:
    """What stands in front of every handler."""

    keys: ApiKeys
    bodies: BodyReader
    keep_alive_seconds: float
    trace: Callable[[HttpRequest, Scope], None] | None = None
    """Called once a request has ended."""


class Endpoint:
    def __init__(self, route: str, handler: Handler, front: Front, metrics: GatewayMetrics) -> None:
        self._route = route
        self._handler = handler
        self._front = front
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, upload = dict(scope["headers"]), Upload(receive)
        given = headers.get(b"x-request-id", b"")
        request_id = given.decode() if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        request = HttpRequest(
            request_id, self._route, scope["path_params"], self._front.bodies.memory, scope["query_string"]
        )
        reply = Reply(request, send)
        try:
            request.tenant = Tenant(self._front.keys.name(headers))
            async with self._front.bodies.body(request.tenant.key, headers, upload) as request.body:
                await while_connected(self._answer(request, reply), receive)
        except ClientLeft:
            request.error = "client_left"
        except Exception as error:
            http_error = _as_http_error(error, request.id)
            request.error = http_error.code
            clear_frames(error.__traceback__)  # they are in a cycle with the error, and would keep the parsed body
            await reply.error(http_error)
            await skip_rest(upload)
        finally:
            request.release()
        await reply.end()
        if len(request.body) > SMALL_BYTES:
            request.body = b""
            return_freed_memory()
        self._metrics.requests.labels(self._route, request.status, request.error, request.model).inc()
        self._metrics.seconds.labels(self._route).observe(request.elapsed)
        if log.isEnabledFor(logging.INFO):
            log.info("%s", request.log_line())
        if self._front.trace:
            self._front.trace(request, scope)

    async def _answer(self, request: HttpRequest, reply: Reply) -> None:
        answer = await self._handler(request)
        if isinstance(answer, bytes):
            await reply.whole(answer)
            return
        pinging = asyncio.create_task(reply.keep_alive(self._front.keep_alive_seconds))
        try:
            async with aclosing(answer):
                first = await anext(answer)
                self._metrics.first_chunk_seconds.labels(self._route).observe(request.elapsed)
                await reply.events(first)
                async for chunk in answer:
                    await reply.events(chunk)
        finally:
            pinging.cancel()


async def skip_rest(upload: Upload) -> None:
    with suppress(TimeoutError, ClientLeft):
        async with asyncio.timeout(LINGER_SECONDS):
            while not upload.complete:
                await upload.read()


async def while_connected(work: Awaitable[None], receive: Receive) -> None:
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
