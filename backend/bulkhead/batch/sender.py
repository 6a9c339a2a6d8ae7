"""Sending a batch's requests to a gateway, enough at once to keep it full."""

import asyncio
from collections.abc import Iterable

from bulkhead.batch.client import Client, Gateway, connected, first_error
from bulkhead.batch.progress import show_progress
from bulkhead.batch.requests import BatchRequest
from bulkhead.batch.results import Results

_OPEN_BYTES = 64 << 20


async def run_batch(requests: Iterable[BatchRequest], results: Results, gateway: Gateway, concurrency: int) -> None:
    """Raises ConfigError when the fault is the gateway's. The requests that are left then have no row."""
    async with connected(gateway) as client:
        if (models := await client.models()) is not None:
            results.check_server({model["id"]: model.get("system_fingerprints", ()) for model in models})
        with first_error():
            async with asyncio.TaskGroup() as group:
                counts = show_progress(
                    "requests", results.total, lambda: (len(results.done), results.outcomes["failed"])
                )
                progress = group.create_task(counts)
                await _Sender(client, results).send_all(requests, concurrency)
                progress.cancel()


class _Sender:
    def __init__(self, client: Client, results: Results) -> None:
        self._client = client
        self._results = results
        self._open = self._open_bytes = 0
        self._ended = asyncio.Event()

    async def send_all(self, requests: Iterable[BatchRequest], concurrency: int) -> None:
        async with asyncio.TaskGroup() as group:
            for request in requests:
                if request.row_id not in self._results.wanted:
                    break  # the input has changed, which the command reports
                if request.row_id in self._results.done:
                    continue
                if request.fault:
                    self._results.write(request, None, {"code": "invalid_line", "message": request.fault})
                    continue
                while self._open >= concurrency or self._open_bytes > _OPEN_BYTES:
                    self._ended.clear()
                    await self._ended.wait()
                self._open, self._open_bytes = self._open + 1, self._open_bytes + len(request.body)
                group.create_task(self._send(request))
                await asyncio.sleep(0)  # so that the first are under way while the rest are read

    async def _send(self, request: BatchRequest) -> None:
        reply = await self._client.post(request.route, request.body)
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        self._results.write(request, response, reply.error, reply.fingerprint)
        self._open, self._open_bytes = self._open - 1, self._open_bytes - len(request.body)
        self._ended.set()
