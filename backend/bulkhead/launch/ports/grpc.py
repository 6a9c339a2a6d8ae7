"""Triton's gRPC port."""

from collections.abc import AsyncIterator
from functools import partial

import grpc

from bulkhead.errors import ConfigError
from bulkhead.gateway.http.failures import HttpError
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.gateway.http.tls import ServerTls
from bulkhead.launch.ports.upstream import Upstream, passed_on

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]


class GrpcProxy(grpc.GenericRpcHandler):
    """On the wire every kind of call is a two-way stream, so one handler passes them all on, unparsed."""

    def __init__(self, upstream: Upstream, keys: ApiKeys) -> None:
        self._upstream = upstream
        self._keys = keys
        self._server = grpc.aio.server(handlers=[self], options=_OPTIONS)

    async def start(self, host: str, port: int, tls: ServerTls | None) -> None:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if tls:
                self._server.add_secure_port(address, tls.grpc_credentials())
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {host}:{port}; choose another port with --grpc-port") from None
        await self._server.start()

    async def close(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        return grpc.stream_stream_rpc_method_handler(partial(self._pass_on, details.method))

    async def _pass_on(self, method: str, requests: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
        metadata = list(context.invocation_metadata() or ())
        try:
            key = self._keys.name({name.encode(): text.encode() for name, text in metadata if isinstance(text, str)})
        except HttpError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        try:
            with self._upstream.call(key) as caller:
                call = self._upstream.channel.stream_stream(method)(requests, metadata=[*passed_on(metadata), caller])
                try:
                    async for response in call:
                        await context.write(response)
                finally:
                    call.cancel()
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
