"""Opening and closing the three ports."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from bulkhead.gateway.http.listener import listen
from bulkhead.gateway.service import HttpServer, Options
from bulkhead.launch.endpoints import Endpoints, PrivateSockets
from bulkhead.launch.ports.grpc import GrpcProxy
from bulkhead.launch.ports.http import HttpProxy
from bulkhead.launch.ports.upstream import Upstream

_LAST_WORDS_SECONDS = 1


def restricted_calls(gateway: Options, loads_models: bool) -> tuple[str, ...]:
    """With shared memory, a client has Triton read any region that its account can. The others affect all tenants.

    A Triton that `loads_models` on request would also run any code that a client sent as a model.
    """
    if gateway.api_keys:
        return "shared-memory", "model-repository", "trace", "logging"
    return ("shared-memory", "model-repository") if loads_models else ("shared-memory",)


@contextlib.asynccontextmanager
async def triton_ports(ports: Endpoints, sockets: PrivateSockets, engine: str, gateway: Options) -> AsyncIterator[None]:
    """They take the gateway's keys, origins and TLS. End the block after Triton, which drains its own requests."""
    async with contextlib.AsyncExitStack() as stack:
        upstream = Upstream(sockets, engine)
        stack.push_async_callback(upstream.close)
        for kind, port in (("http", ports.http), ("metrics", ports.metrics)):
            proxy = HttpProxy(upstream, sockets.path(kind), gateway.api_keys)
            stack.push_async_callback(proxy.close)
            server = HttpServer(proxy, ports.host, gateway)
            running = asyncio.create_task(server.serve([listen(ports.host, port, f"--{kind}-port")]))
            stack.push_async_callback(asyncio.wait, [running], timeout=_LAST_WORDS_SECONDS)
            stack.callback(setattr, server, "should_exit", True)
        grpc_proxy = GrpcProxy(upstream, gateway.api_keys)
        await grpc_proxy.start(ports.host, ports.grpc, gateway.tls)
        stack.push_async_callback(grpc_proxy.close, _LAST_WORDS_SECONDS)
        yield
