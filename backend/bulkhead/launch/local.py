"""A local Triton server with the gateway in front of it, for `serve`, `batch` and `extract`."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from bulkhead.config.settings import rank_secret
from bulkhead.errors import ConfigError
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.gateway.routing.models import ServedModel
from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.gateway.service import Options, serving
from bulkhead.launch import preflight, process
from bulkhead.launch.endpoints import Endpoints, PrivateSockets
from bulkhead.launch.engines import engine_specs
from bulkhead.launch.installation import Installation
from bulkhead.launch.ports.service import restricted_calls, triton_ports
from bulkhead.launch.repository import REPOSITORY, add_engines, copy_folder, use_one_instance
from bulkhead.launch.run_folder import RunFolder
from bulkhead.launch.supervisor import Supervisor
from bulkhead.launch.triton import Triton
from bulkhead_render.inputs import MAX_JSON_LENGTH


class LocalServer:
    def __init__(
        self,
        repository: Path | None,
        worker_model: str | None,
        overrides: Sequence[Mapping[str, Any]],
        flags: Sequence[str] = (),
    ) -> None:
        """`overrides` are as for `engine_specs`, and `flags` are tritonserver's own."""
        preflight.check_triton_flags(flags)
        self._flags = flags
        self._repository = repository if repository or len(overrides) > 1 else REPOSITORY
        self.engines = engine_specs(self._repository, worker_model, overrides)

    def prepare(self) -> None:
        """All that can fail, or must be downloaded, before Triton starts."""
        Installation()
        for engine in self.engines:
            if engine.settings.nnodes > 1:
                rank_secret()
            preflight.fetch_models(engine.settings)

    @contextlib.asynccontextmanager
    async def running(
        self, ports: Endpoints | None, gateway: Options, on_stopping: Callable[[], None] = lambda: None
    ) -> AsyncIterator[Callable[[], Awaitable[NoReturn]]]:
        """Gives the function that keeps Triton alive. `ports` are for Triton's own clients, if it is to have any.

        `on_stopping` is called if there may be requests to wait for.
        """
        names = " and ".join(engine.settings.model for engine in self.engines)
        print(f"Loading {names}. This takes from seconds to minutes, by its size.", flush=True)
        async with contextlib.AsyncExitStack() as outlasting_triton:
            folder = outlasting_triton.enter_context(contextlib.closing(RunFolder()))
            loads_models = len(self.engines) > 1 or any(flag.startswith("--model-control") for flag in self._flags)
            sockets = PrivateSockets(folder.path, restricted_calls(gateway, loads_models))
            supervisor = Supervisor(self._launcher(folder.path, sockets))
            pools = {engine.name: WorkerPool([sockets.grpc_target], [engine.name]) for engine in self.engines}
            try:
                renderers = await process.load_renderers(self.engines)
                await supervisor.wait_until_ready()
                for name, pool in pools.items():
                    await pool.open()
                    if trouble := pool.workers[0].trouble:
                        raise ConfigError(
                            f"the model {name!r} of {self._repository} does not answer as Bulkhead's does: {trouble}"
                        )
                if ports:
                    first = self.engines[0].name
                    await outlasting_triton.enter_async_context(triton_ports(ports, sockets, first, gateway))
                aliases = (engine.aliases for engine in self.engines)
                async with serving(gateway, list(map(ServedModel, aliases, renderers, pools.values()))):
                    yield lambda: supervisor.watch({name: pool.workers[0] for name, pool in pools.items()})
            finally:
                if any(pool.healthy for pool in pools.values()):
                    on_stopping()
                try:
                    await asyncio.gather(*(pool.close() for pool in pools.values()))
                finally:
                    await supervisor.stop(drain=not process.in_a_hurry())

    async def run_for(self, client: Callable[[str, str], Awaitable[None]]) -> None:
        """On a free port, for as long as one client works. That is given the gateway's URL and its key."""
        host, key, (port,) = "127.0.0.1", secrets.token_hex(16), preflight.free_ports(1)
        gateway = Options(host, port, ApiKeys({"client": key}), [], MAX_JSON_LENGTH, response_store_bytes=0)
        async with self.running(None, gateway) as keep_alive:
            tasks = [asyncio.ensure_future(each) for each in (client(f"http://{host}:{port}", key), keep_alive())]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def _launcher(self, folder: Path, sockets: PrivateSockets) -> Callable[[], Triton]:
        repository = self._repository or self._write_repository(folder / "models")
        if len(self.engines) == 1:
            return partial(Triton, repository, sockets, self.engines[0].overrides, self._flags)
        shares, by_engine = preflight.memory_shares([engine.settings for engine in self.engines]), {}
        for engine, share in zip(self.engines, shares, strict=True):
            is_given = "memory_share" in engine.settings.model_fields_set
            by_engine[engine.name] = {**engine.overrides, **({} if is_given else {"memory_share": share})}
        return partial(Triton, repository, sockets, {}, self._flags, by_engine)

    def _write_repository(self, repository: Path) -> Path:
        copy_folder(REPOSITORY, repository)
        add_engines(repository, [engine.overrides["model"] for engine in self.engines])
        for engine in self.engines:
            if engine.settings.world_size > 1:
                use_one_instance(repository / engine.name)
        return repository
