"""One Triton worker: its calls, and whether it is fit to take more."""

import asyncio
import contextlib
import json
import logging
import re
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any

import grpc
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from bulkhead.errors import Failure, ServerError, StoppedError, parse_failure
from bulkhead.gateway.http.tls import WorkerTls
from bulkhead.gateway.routing.prefixes import PrefixIndex
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors, infer_request
from bulkhead.protocol.identity import ModelIdentity

log = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
SILENCE_SECONDS = 5.0
"""A worker that says nothing for this long, to a probe or to any request, gets no new requests."""
GIVE_UP_SECONDS = 15.0
"""After this long, its open requests are taken from it."""

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),  # by default a restarted worker could go unnoticed for two minutes
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.default_authority", "triton"),  # by default it is the address, which for a socket's path is no valid one
]
_AUTHORITY_OPTIONS = ("grpc.default_authority", "grpc.ssl_target_name_override")
_TLS_FAILURE = re.compile("handshake|peer name|certificate|hostname", re.IGNORECASE)


class _Silence(StoppedError):
    pass


class _UnknownModel(StoppedError):
    pass


class Worker:
    def __init__(
        self,
        address: str,
        engines: Sequence[str],
        identity: ModelIdentity | None = None,
        tls: WorkerTls | None = None,
        host: str = "",
    ) -> None:
        """`engines` are the names that its engine may have in Triton. With `identity`, that must run this model.

        With `tls`, its certificate must be for `host`.
        """
        self.address = address
        self.status: dict[str, Any] = {}
        """The answer to the last probe that got one, if that was of the right model."""
        self.trouble: str | None = "not probed yet"
        self.troubled_since = time.monotonic()
        self.open_requests = 0
        self.prefixes = PrefixIndex()
        self.probed = asyncio.Event()
        self.engine = engines[0]
        self._engines = engines
        self._identity = identity
        self._others_requests = 0
        self._heard_at = time.monotonic()
        self._calls: set[grpc.aio.UnaryStreamCall] = set()
        self._doubt = asyncio.Event()
        self._tls = tls
        self._host = host
        self._connect()
        self._watch = asyncio.create_task(self._keep_probing())

    @property
    def load(self) -> int:
        """With what other gateways and direct clients had open there at the last probe."""
        return self.open_requests + self._others_requests

    @property
    def adapters(self) -> dict[str, str]:
        """By name, their system fingerprints."""
        return self.status.get("adapter_fingerprints", {})

    async def infer(
        self, request_id: str, inputs: InputTensors, outputs: Iterable[str]
    ) -> AsyncGenerator[OutputTensors, None]:
        """Closing this early cancels the generation."""
        call = self._start(infer_request(self.engine, request_id, inputs, outputs))
        self.open_requests += 1
        answered = False
        try:
            while not answered:
                response = await self._read(call)
                answered = response.final
                yield response
        except Exception as error:
            answered = True
            if isinstance(error, StoppedError):
                self._doubt.set()
            raise
        finally:
            self.open_requests -= 1
            if not answered:
                call.cancel()

    def fail(self, reason: str) -> None:
        """Leave the pool, and end the open calls: Triton never answers those that a dead stub had."""
        self._set_trouble(reason)
        for call in list(self._calls):
            call.cancel()

    async def close(self, reason: str) -> None:
        self._watch.cancel()
        self.trouble = reason
        self.fail(reason)
        await self._channel.close()

    def _connect(self) -> None:
        if self._tls:
            self._credentials = self._tls.credentials
            authority = f"[{self._host}]" if ":" in self._host else self._host
            options = dict(CHANNEL_OPTIONS) | dict.fromkeys(_AUTHORITY_OPTIONS, authority)
            self._channel = grpc.aio.secure_channel(self.address, self._credentials, list(options.items()))
        else:
            self._channel = grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS)
        # A stream for each request, since only a whole stream can be cancelled. On the wire, a call with one
        # request is a two-way stream that was half-closed at once.
        self._call = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            ModelInferRequest.SerializeToString,
            ModelStreamInferResponse.FromString,
        )

    async def _renew_channel(self) -> None:
        """A channel keeps its certificates, which may be why it cannot connect again."""
        if self.trouble and not self._calls and self._tls and self._tls.credentials is not self._credentials:
            old = self._channel
            self._connect()
            await old.close()

    def _start(self, request: ModelInferRequest, timeout: float | None = None) -> grpc.aio.UnaryStreamCall:
        call = self._call(request, timeout=timeout)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _read(self, call: grpc.aio.UnaryStreamCall) -> OutputTensors:
        try:
            message = await call.read()
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise _Silence("the worker does not answer") from None
            cause = error.code().name
            if self._tls and _TLS_FAILURE.search(error.details() or ""):
                cause = f"TLS: it must speak TLS, with a trusted certificate for {self._host}"
            elif error.code() == grpc.StatusCode.UNAUTHENTICATED:
                cause = "it asks for an API key; keep the keys on the gateway, and guard the worker with mutual TLS"
            elif self._host and not self._tls and not self.status and "refused" not in (error.details() or ""):
                cause += "; if it speaks TLS, give --worker-ssl"
            raise StoppedError(f"the connection to the worker failed ({cause})") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise StoppedError(self.trouble or "the worker failed") from None  # `fail` cancelled the call
        if message is grpc.aio.EOF:
            raise StoppedError("the worker ended the stream early")
        if message.error_message:
            raise self._failure(message.error_message)
        self._heard_at = time.monotonic()
        return OutputTensors(message.infer_response)

    def _failure(self, message: str) -> Failure:
        if failure := parse_failure(message):
            return failure
        if "Stub process" in message:
            # Triton takes a second to say so to each request in its queue, so do not wait for a probe's turn.
            self.fail(message := "the worker's model process died")
        return _UnknownModel(message) if "unknown model" in message else StoppedError(message)

    async def _keep_probing(self) -> None:
        while True:
            self._doubt.clear()
            try:
                await self._renew_channel()
                await self._probe()
            except _Silence as error:
                # A probe waits in line with the requests. While those get answers, the worker is only busy.
                silence = time.monotonic() - self._heard_at
                if silence >= GIVE_UP_SECONDS:
                    self.fail(error.reason)
                elif silence >= SILENCE_SECONDS:
                    self._set_trouble(error.reason)
            except Exception as error:  # whatever is at that address, the watch must go on
                # Open calls stay: a worker that is shutting down refuses probes, but finishes what it has.
                self._set_trouble(error.reason if isinstance(error, ServerError) else f"bad probe answer: {error!r}")
            self.probed.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PROBE_SECONDS / 4 if self.trouble else PROBE_SECONDS):
                    await self._doubt.wait()

    async def _probe(self) -> None:
        """Through the stub and the engine, since Triton's own health stays good after they die."""
        ours = self.open_requests
        status = await (self._find_engine() if self.trouble else self._status_of(self.engine))
        if status["instance"] != self.status.get("instance"):
            self.prefixes = PrefixIndex(status["blocks"])
        self._others_requests = max(0, status["waiting"] + status["running"] - max(ours, self.open_requests))
        mismatch = self._mismatch(status)
        self.status = {} if mismatch else status
        self._set_trouble(mismatch)

    async def _find_engine(self) -> dict[str, Any]:
        """The status of the first that runs the model, or else of the first that exists."""
        others, errors = [], []
        for engine in self._engines:
            try:
                status = await self._status_of(engine)
            except StoppedError as error:
                errors.append(error)
                continue
            if not self._mismatch(status):
                self.engine = engine
                return status
            others.append(status)
        failures = [error for error in errors if not isinstance(error, _UnknownModel)]
        if failures or not others:
            raise (failures or errors)[0]
        return others[0]

    async def _status_of(self, engine: str) -> dict[str, Any]:
        call = self._start(infer_request(engine, "", {"probe": True}, ["status"]), SILENCE_SECONDS)
        return dict(json.loads((await self._read(call)).string("status")))

    def _mismatch(self, status: dict[str, Any]) -> str | None:
        return self._identity.mismatch(status) if self._identity else None

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            self.troubled_since = time.monotonic()
            log.warning("Worker %s left the pool: %s", self.address, trouble)
        elif self.trouble and not trouble:
            log.info("Worker %s is in the pool", self.address)
        self.trouble = trouble
