"""Sending a request to a worker, and to a second one if the first fails before it has answered."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from bulkhead.errors import BusyError, ServerError, StoppedError, too_many_sequences
from bulkhead.gateway.http.metrics import GatewayMetrics
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.gateway.routing.router import RoutedPrompt, Router
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.gateway.routing.worker import Worker
from bulkhead.protocol.timing import TIMING_PARAMETER


class Dispatcher:
    def __init__(self, pool: WorkerPool, router: Router, metrics: GatewayMetrics) -> None:
        self._pool = pool
        self._router = router
        self._metrics = metrics

    @property
    def has_choice(self) -> bool:
        """With one worker, ids could change nothing: rendering here would only add a step."""
        return len(self._pool.workers) > 1

    @property
    def max_sequences(self) -> int:
        """That any one worker of a language model takes at once. 0 if none is healthy."""
        return min((worker.status["max_sequences"] for worker in self._pool.healthy), default=0)

    def check_sequence_count(self, sequences: int) -> None:
        """For a request that goes out in parts, each of which a worker would find small enough."""
        limits = [worker.status["max_sequences"] for worker in self._pool.healthy]
        if limits and sequences > sum(limits):
            raise too_many_sequences(sequences, sum(limits))

    async def send(
        self, request: HttpRequest, inputs: InputTensors, ids: RoutedPrompt | None, outputs: Sequence[str], adapter: str
    ) -> AsyncGenerator[OutputTensors, None]:
        """With no `outputs`, the worker gives all that the inputs call for. Its timing comes in `status`."""
        failed: tuple[Worker, ServerError] | None = None
        while True:
            workers = [worker for worker in self._pool.healthy if not failed or worker is not failed[0]]
            if adapter:
                workers = [worker for worker in workers if adapter in worker.adapters]
            if not workers and failed:
                raise failed[1]
            if not workers:
                raise StoppedError("no worker is healthy; try again later, or see /health for the cause")
            placement = self._router.place(workers, ids)
            worker, sent = placement.worker, {**inputs, "tenant": request.tenant.key, "user": request.tenant.user}
            sent[TIMING_PARAMETER] = "true"
            if worker.adapters:  # even if empty: the worker then leaves the body's `model` unread
                sent["lora_name"] = adapter
            write_back = placement.write_back if "chat_request" in inputs else "not_chat"
            if ids and write_back == "forwarded":
                # The worker checks the fingerprint again, in case it has restarted since the last probe.
                sent |= {"input_ids": ids.tokens, "fingerprint": self._router.fingerprint.encode()}
            request.worker = worker.address
            matched = f"matched_blocks={placement.matched_blocks} " if ids else ""
            request.placement = f"{matched}write_back={write_back}"
            request.seconds = {"gateway": request.elapsed}
            self._metrics.placements.labels(write_back).inc()
            begun = False
            try:
                async with aclosing(worker.infer(request.id, sent, outputs)) as responses:
                    async for response in responses:
                        begun = True
                        if "status" in response:
                            _note_timing(request, json.loads(response.string("status")), response.final)
                        yield response
                return
            except (StoppedError, BusyError) as error:
                if begun or failed:
                    raise
                failed = worker, error
                self._metrics.failovers.inc()


def _note_timing(request: HttpRequest, report: dict[str, Any], final: bool) -> None:
    """A request with several prompts has the tokens of them all, and the times of the last to end."""
    request.seconds |= report["seconds"]
    request.system_fingerprint = report["system_fingerprint"]
    if final:
        request.tokens = {name: request.tokens.get(name, 0) + count for name, count in report["tokens"].items()}
    else:
        request.seconds.pop("decode", None)


async def only(responses: AsyncGenerator[OutputTensors, None]) -> OutputTensors:
    """The one response to a request that does not stream."""
    async with aclosing(responses):
        return await anext(responses)
