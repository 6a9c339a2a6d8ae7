"""The workers behind the operator's names. A name may stand for many addresses, and they may change."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from functools import partial

from bulkhead.gateway.http.tls import WorkerTls
from bulkhead.gateway.routing.worker import Worker
from bulkhead.protocol.identity import ModelIdentity

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 5.0

Target = tuple[str, int] | str
"""A host and a port, or a Unix socket as gRPC names it."""


class WorkerPool:
    def __init__(
        self,
        targets: Sequence[Target],
        engines: Sequence[str],
        identity: ModelIdentity | None = None,
        tls: WorkerTls | None = None,
    ) -> None:
        """`engines`, `identity` and `tls` are as for `Worker`."""
        self._new_worker = partial(Worker, engines=engines, identity=identity, tls=tls)
        self._addresses: dict[Target, list[str]] = {target: [] for target in targets}
        self._unresolved: set[Target] = set()
        self._workers: dict[str, Worker] = {}
        self._leaving: list[Worker] = []
        self._refreshing: asyncio.Task[None] | None = None

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers.values())

    @property
    def healthy(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if not worker.trouble]

    async def open(self) -> None:
        """Returns once each worker's health is known, good or bad."""
        await self.refresh()
        self._refreshing = asyncio.create_task(self._keep_refreshing())
        for worker in self.workers:
            await worker.probed.wait()

    async def close(self) -> None:
        """Requests that are still open get an error."""
        if self._refreshing:
            self._refreshing.cancel()
        workers, self._workers, self._leaving = [*self.workers, *self._leaving], {}, []
        await asyncio.gather(*(worker.close("the server is shutting down") for worker in workers))

    async def refresh(self) -> None:
        await asyncio.gather(*map(self._resolve, self._addresses))
        current = {address: target for target, addresses in self._addresses.items() for address in addresses}
        self._leaving += [worker for worker in self.workers if worker.address not in current]
        self._workers = {
            address: self._workers.get(address) or self._new_worker(address, host=_host_of(target))
            for address, target in current.items()
        }
        for worker in [worker for worker in self._leaving if not worker.open_requests]:
            self._leaving.remove(worker)
            log.info("Worker %s is gone: its name no longer resolves to it", worker.address)
            await worker.close("the worker was removed")

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(RESOLVE_SECONDS)
            await self.refresh()

    async def _resolve(self, target: Target) -> None:
        """A failed look-up keeps the addresses that were known: the probes say whether those still serve."""
        if isinstance(target, str):
            self._addresses[target] = [target]
            return
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, *target, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if target not in self._unresolved:
                log.warning("Cannot resolve %s: %s", target[0], error)
            self._unresolved.add(target)
            return
        self._unresolved.discard(target)
        places = [(str(place[0]), int(place[1])) for *_, place in found]
        # A host with both kinds of address is one worker.
        ipv4 = [f"{host}:{port}" for host, port in places if ":" not in host]
        self._addresses[target] = ipv4 or [f"[{host}]:{port}" for host, port in places]


def _host_of(target: Target) -> str:
    return "localhost" if isinstance(target, str) else target[0]
