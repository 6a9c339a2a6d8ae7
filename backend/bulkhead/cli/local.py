"""A local Triton server with the gateway in front of it, for `serve` and `batch`."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from bulkhead.config.settings import Settings, load_settings
from bulkhead.errors import ConfigError
from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.gateway.service import Options, serving
from bulkhead.launch import preflight, process
from bulkhead.launch.installation import Installation
from bulkhead.launch.repository import find_engine
from bulkhead.launch.supervisor import Supervisor
from bulkhead.launch.triton import REPOSITORY, Endpoints, Triton


@dataclass(frozen=True)
class LocalServer:
    repository: Path
    engine: str
    overrides: dict[str, Any]
    settings: Settings

    @classmethod
    def of(cls, repository: Path | None, worker_model: str | None, overrides: dict[str, Any]) -> "LocalServer":
        engine, model_json = find_engine(repository or REPOSITORY, worker_model)
        return cls(repository or REPOSITORY, engine, overrides, load_settings(model_json, overrides))

    def prepare(self) -> None:
        """All that can fail, or must be downloaded, before Triton starts."""
        Installation()
        preflight.fetch_models(self.settings)

    @contextlib.asynccontextmanager
    async def running(
        self, endpoints: Endpoints, gateway: Options, on_stopping: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Callable[[], Awaitable[NoReturn]]]:
        """Gives the function that keeps Triton alive. `on_stopping` is called if there may be requests to wait for."""
        print(f"Loading {self.settings.model}. This takes from seconds to minutes, by its size.", flush=True)
        supervisor = Supervisor(lambda: Triton(self.repository, endpoints, self.overrides))
        pool = WorkerPool([(endpoints.local_host, endpoints.grpc)], self.engine)
        try:
            renderer = await process.load_renderer(self.settings)
            await supervisor.wait_until_ready()
            await pool.open()
            if trouble := pool.workers[0].trouble:
                raise ConfigError(
                    f"the model {self.engine!r} of {self.repository} does not answer as Bulkhead's does: {trouble}"
                )
            async with serving(gateway, renderer, pool):
                yield lambda: supervisor.watch(pool.workers[0])
        finally:
            if pool.healthy:
                on_stopping()
            try:
                await pool.close()
            finally:
                await supervisor.stop(drain=not process.in_a_hurry())
