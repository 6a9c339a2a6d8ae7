"""Keeps a local Triton serving. Triton itself never restarts a dead stub, and goes on calling itself ready."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from bulkhead.errors import ConfigError
from bulkhead.gateway.routing.worker import GIVE_UP_SECONDS, Worker
from bulkhead.launch.triton import Triton

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RESTART_ATTEMPTS = 3


class Supervisor:
    def __init__(self, launch: Callable[[], Triton]) -> None:
        self._launch = launch
        self._triton = launch()

    async def wait_until_ready(self) -> None:
        while not await asyncio.to_thread(self._triton.is_ready):
            await asyncio.sleep(0.1)

    async def watch(self, worker: Worker) -> NoReturn:
        """Raises ConfigError once Triton has failed to come back several times in a row."""
        while True:
            ready_at = time.monotonic()
            while not (fault := self._triton.fault() or _lasting_trouble(worker, ready_at)):
                await asyncio.sleep(_LOOK_SECONDS)
            log.error("Restarting Triton: %s", fault)
            worker.fail(f"{fault}; the server is restarting")
            await self._restart()

    async def stop(self, drain: bool) -> None:
        """Cancelling this cuts the drain short. The clean-up is done either way."""
        triton = self._triton
        stopping = asyncio.get_running_loop().run_in_executor(None, triton.stop, drain)
        try:
            await asyncio.shield(stopping)
        finally:
            triton.process.kill()

    async def _restart(self) -> None:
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
