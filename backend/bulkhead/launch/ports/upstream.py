"""The Triton behind the ports, and what both kinds of port tell it."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Iterator
from typing import AnyStr

import grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from bulkhead.gateway.routing.tensors import infer_request
from bulkhead.gateway.routing.worker import CHANNEL_OPTIONS
from bulkhead.launch.endpoints import PrivateSockets
from bulkhead.protocol.caller import Caller

_NOT_PASSED_ON = (
    *("authorization", "x-api-key", "bulkhead-", "triton-grpc-protocol-"),
    *("connection", "keep-alive", "transfer-encoding", "upgrade", "expect"),
)
_STOP_SECONDS = 30


class Upstream:
    def __init__(self, sockets: PrivateSockets, engine: str) -> None:
        self.sockets = sockets
        self.channel = grpc.aio.insecure_channel(sockets.grpc_target, CHANNEL_OPTIONS)
        self._engine = engine
        self._stops: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def call(self, key: str) -> Iterator[tuple[str, str]]:
        """Gives the header for one call. If the block does not finish, the requests of that call are stopped.

        Triton notices neither that a client of /generate has left, nor passes a cancellation on to an ensemble's step.
        """
        caller = Caller(uuid.uuid4().hex, key)
        try:
            yield self.sockets.caller_header, caller.as_header()
        except BaseException:
            self._stops.add(task := asyncio.create_task(self._stop(caller._replace(has_left=True))))
            task.add_done_callback(self._stops.discard)
            raise

    async def close(self) -> None:
        await self.channel.close()

    async def _stop(self, caller: Caller) -> None:
        request = infer_request(self._engine, "", {self.sockets.caller_header: caller.as_header()}, [])
        request.parameters["stop"].bool_param = True
        with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):  # then Triton is gone, and its requests with it
            async for _ in GRPCInferenceServiceStub(self.channel).ModelStreamInfer([request], timeout=_STOP_SECONDS):
                pass


def passed_on(headers: Iterable[tuple[str, AnyStr]]) -> list[tuple[str, AnyStr]]:
    return [(name, value) for name, value in headers if not name.lower().startswith(_NOT_PASSED_ON)]
