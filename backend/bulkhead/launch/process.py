"""The life of a `bulkhead` command that serves: its log, its signals and its event loop."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import psutil
import uvloop

from bulkhead.launch.engines import EngineSpec
from bulkhead.system import return_freed_memory
from bulkhead_render import Renderer

_ENVIRONMENT = {
    # We fork only to exec. Both libraries would otherwise act, or complain, at each fork.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
}


def configure_libraries() -> None:
    """Call it before gRPC is imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def prepare(log_level: str) -> None:
    """Call it before gRPC is imported. Until `run`, a signal ends the process at once, even during a download."""
    configure_libraries()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # or one client's 1,024 connections would be all
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("bulkhead").setLevel(log_level.upper())


def run(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Each Ctrl-C, SIGTERM or hang-up cancels `main` once: the first starts its clean-up, the next cuts that short."""

    async def with_signals() -> None:
        task = asyncio.create_task(main())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            for child in psutil.Process().children():  # the tokenizer's reader, or a template that is still running
                with contextlib.suppress(psutil.Error):
                    child.kill()

    uvloop.run(with_signals())


async def load_renderers(engines: Sequence[EngineSpec]) -> list[Renderer | None]:
    renderers = [await asyncio.to_thread(engine.renderer) for engine in engines]
    return_freed_memory()
    return renderers


def in_a_hurry() -> bool:
    """Whether a second signal has come."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 1
