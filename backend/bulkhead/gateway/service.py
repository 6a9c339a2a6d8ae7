"""The gateway's life: listening, then draining."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field

import uvicorn
from starlette.types import ASGIApp

from bulkhead.gateway.apis.responses.memory_storage import MemoryStorage
from bulkhead.gateway.apis.responses.storage import Storage
from bulkhead.gateway.apis.responses.store import ResponseStore
from bulkhead.gateway.app import create_app
from bulkhead.gateway.http.bodies import BodyReader
from bulkhead.gateway.http.endpoint import Front
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.gateway.http.listener import LimitedProtocol, listen
from bulkhead.gateway.http.origins import OriginGuard, is_loopback
from bulkhead.gateway.http.tls import ServerTls
from bulkhead.gateway.reloading import WatchedFiles
from bulkhead.gateway.routing.models import ServedModel

log = logging.getLogger(__name__)

DRAIN_SECONDS = 30
_LAST_WORDS_SECONDS = 1


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    api_keys: ApiKeys
    origins: Sequence[str]
    max_body_bytes: int
    keep_alive_seconds: float = 20
    response_store_bytes: int = 256 << 20
    response_store_url: str = field(default="", repr=False)
    """Empty for the gateway's own memory. It may hold a password."""
    trace: bool = False
    tls: ServerTls | None = None
    watched: Sequence[WatchedFiles] = ()
    has_own_worker: bool = False
    """Whether it is one server with its worker. Then /metrics has the engine's load, and needs a key like Triton's."""


class HttpServer(uvicorn.Server):
    """With TLS, the limits on headers, and the guard against web pages."""

    def __init__(self, app: ASGIApp, host: str, options: Options) -> None:
        config = uvicorn.Config(
            OriginGuard(app, options.origins, local_only=is_loopback(host) and not options.api_keys),
            http=LimitedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and load balancers keep theirs, so that they close first
        )
        config.load()
        config.ssl = options.tls.context if options.tls else None
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command has more to stop than this server, and in order


def _storage(url: str) -> Storage:
    if not url:
        return MemoryStorage()
    from bulkhead.gateway.apis.responses.redis_storage import RedisStorage  # its client is slow to import

    return RedisStorage(url)


@contextlib.asynccontextmanager
async def serving(options: Options, models: Sequence[ServedModel]) -> AsyncIterator[None]:
    """At the block's end, open requests may finish. Cancelling that wait ends them with an error."""
    listener = listen(options.host, options.port, "--port")
    tracer = None
    if options.trace:
        from bulkhead.gateway.http.tracing import Tracer  # it needs the extra `otel`

        tracer = Tracer()
    bodies = BodyReader(options.max_body_bytes, options.api_keys)
    front = Front(options.api_keys, bodies, options.keep_alive_seconds, tracer.record if tracer else None)
    storage = _storage(options.response_store_url)
    store = ResponseStore(storage, lambda: options.response_store_bytes // max(1, len(options.api_keys)))
    app = create_app(models, front, store, options.has_own_worker)
    server = HttpServer(app, options.host, options)
    running = asyncio.create_task(server.serve([listener]))
    watching = [asyncio.create_task(files.watch()) for files in options.watched]
    gc.freeze()  # or each full collection would walk every imported module
    try:
        yield
    finally:
        server.should_exit = True
        for task in watching:
            task.cancel()
        try:
            if count := len(server.server_state.tasks):
                log.warning("Finishing %d open requests; a second Ctrl-C ends them now", count)
            await asyncio.wait([running], timeout=DRAIN_SECONDS)
        finally:
            await asyncio.gather(*(model.pool.close() for model in models))
            await asyncio.wait([running], timeout=_LAST_WORDS_SECONDS)
            await storage.close()
            for model in models:
                if model.renderer:
                    model.renderer.close()
            if tracer:
                await asyncio.to_thread(tracer.close)
