"""Keeps a local Triton serving. Triton itself never restarts a dead stub, and goes on calling itself ready."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from bulkhead.errors import ConfigError
from bulkhead.gateway.routing.worker import GIVE_UP_SECONDS, Worker
from bulkhead.launch.triton import Triton

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RESTART_ATTEMPTS = 3
_LONGEST_PAUSE_SECONDS = 60


class Supervisor:
    def __init__(self, launch: Callable[[], Triton]) -> None:
        self._launch = launch
        self._triton = launch()

    async def wait_until_ready(self) -> None:
        while not await asyncio.to_thread(self._triton.is_ready):
            await asyncio.sleep(0.1)

    async def watch(self, workers: Mapping[str, Worker]) -> NoReturn:
        """`workers` are by their engines' names. Raises ConfigError once Triton has failed to come back several times.

        With one engine, any fault restarts Triton. With several, only the model at fault is reloaded.
        """
        ready_at: dict[str, float] = dict.fromkeys(workers, time.monotonic())
        reloads: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                for model in [model for model, task in reloads.items() if task.done()]:
                    reloads.pop(model).result()
                    ready_at[model] = time.monotonic()
                faults = {name: fault for name in workers if (fault := _lasting_trouble(workers[name], ready_at[name]))}
                faults |= dict.fromkeys(self._triton.dead_models(), "a model's process died")
                status = self._triton.process.poll()
                if status is not None or (faults and len(workers) == 1):
                    fault = next(iter(faults.values())) if status is None else f"Triton exited with status {status}"
                    while reloads:
                        reloads.popitem()[1].cancel()
                    await self._restart(fault, workers.values())
                    ready_at = dict.fromkeys(workers, time.monotonic())
                    continue
                for model in faults.keys() - reloads.keys():
                    reloads[model] = asyncio.create_task(self._reload(model, faults[model], workers.get(model)))
        finally:
            for task in reloads.values():
                task.cancel()

    async def stop(self, drain: bool) -> None:
        """Cancelling this cuts the drain short. The clean-up is done either way."""
        triton = self._triton
        stopping = asyncio.get_running_loop().run_in_executor(None, triton.stop, drain)
        try:
            await asyncio.shield(stopping)
        finally:
            triton.process.kill()

    async def _reload(self, model: str, fault: str, worker: Worker | None) -> None:
        """It never gives up, since that would end the other models too."""
        log.error("Reloading %s: %s", model, fault)
        if worker:
            worker.fail(f"{fault}; the model is being reloaded")
        for attempt in itertools.count(1):
            try:
                return await asyncio.to_thread(self._triton.reload, model)
            except ConfigError as error:
                log.error("%s did not come back: %s", model, error)
                await asyncio.sleep(min(2**attempt, _LONGEST_PAUSE_SECONDS))

    async def _restart(self, fault: str, workers: Iterable[Worker]) -> None:
        log.error("Restarting Triton: %s", fault)
        for worker in workers:
            worker.fail(f"{fault}; the server is restarting")
        for attempt in range(1, _RESTART_ATTEMPTS + 1):
            await self.stop(drain=False)  # it would wait in vain for the requests that the dead stub had
            self._triton = self._launch()
            try:
                return await self.wait_until_ready()
            except ConfigError as error:
                if attempt == _RESTART_ATTEMPTS:
                    raise
                log.error("Triton did not come back: %s", error)
                await asyncio.sleep(2**attempt)


def _lasting_trouble(worker: Worker, ready_at: float) -> str | None:
    """The processes live, but the engine has stopped or hangs."""
    lasting = time.monotonic() - max(worker.troubled_since, ready_at) > GIVE_UP_SECONDS
    return worker.trouble if lasting else None
