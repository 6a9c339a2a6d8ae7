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
from bulkhead.launch.endpoints import Endpoints, PrivateSockets
from bulkhead.launch.installation import Installation
from bulkhead.launch.ports.service import restricted_calls, triton_ports
from bulkhead.launch.repository import find_engine
from bulkhead.launch.run_folder import RunFolder
from bulkhead.launch.supervisor import Supervisor
from bulkhead.launch.triton import REPOSITORY, Triton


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
        self, ports: Endpoints | None, gateway: Options, on_stopping: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Callable[[], Awaitable[NoReturn]]]:
        """Gives the function that keeps Triton alive. `ports` are for Triton's own clients, if it is to have any.

        `on_stopping` is called if there may be requests to wait for.
        """
        print(f"Loading {self.settings.model}. This takes from seconds to minutes, by its size.", flush=True)
        async with contextlib.AsyncExitStack() as outlasting_triton:
            folder = outlasting_triton.enter_context(contextlib.closing(RunFolder()))
            sockets = PrivateSockets(folder.path, restricted_calls(gateway))
            supervisor = Supervisor(lambda: Triton(self.repository, sockets, self.overrides))
            pool = WorkerPool([sockets.grpc_target], self.engine)
            try:
                renderer = await process.load_renderer(self.settings)
                await supervisor.wait_until_ready()
                await pool.open()
                if trouble := pool.workers[0].trouble:
                    raise ConfigError(
                        f"the model {self.engine!r} of {self.repository} does not answer as Bulkhead's does: {trouble}"
                    )
                if ports:
                    await outlasting_triton.enter_async_context(triton_ports(ports, sockets, self.engine, gateway))
                async with serving(gateway, renderer, pool):
                    yield lambda: supervisor.watch(pool.workers[0])
            finally:
                if pool.healthy:
                    on_stopping()
                try:
                    await pool.close()
                finally:
                    await supervisor.stop(drain=not process.in_a_hurry())
