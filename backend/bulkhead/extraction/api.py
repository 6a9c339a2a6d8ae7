"""`bulkhead.extract`, and the choice of a server that it shares with the command."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

from bulkhead.batch.client import Gateway, client_key, gateway_url
from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError
from bulkhead.extraction.run import Options, Run
from bulkhead.launch import process

AnyPath = str | PathLike[str]
Work = Callable[[], Coroutine[Any, Any, None]]


def extract(
    paths: AnyPath | Sequence[AnyPath],
    schema: AnyPath | Mapping[str, Any] | type,
    output: AnyPath,
    *,
    url: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    settings: Mapping[str, Any] | None = None,
    examples: AnyPath | None = None,
    corrections: AnyPath | None = None,
    **options: Any,
) -> list[Json]:
    """Writes `output` as `bulkhead extract` does, and returns what a `.jsonl` output has for each document.

    `schema` may also be a dict or a pydantic class. `settings` are keys of model.json, for a server of its own.
    `options` are the command's other flags, such as `instructions` and `locale`.
    """
    process.configure_libraries()
    files = [Path(path) for path in ([paths] if isinstance(paths, str | PathLike) else paths)]
    labelled = {"examples": examples and Path(examples), "corrections": corrections and Path(corrections)}
    with contextlib.closing(Run(Options(files, schema, Path(output), **labelled, **options))) as run:  # type: ignore[arg-type]
        overrides = {**(settings or {}), **({"model": model} if model else {})}
        _run_aside(with_server(run, url, api_key, [overrides]))
        return list(run.results())


def with_server(
    run: Run,
    url: str | None,
    api_key: str | None,
    overrides: Sequence[Mapping[str, Any]],
    repository: Path | None = None,
    worker_model: str | None = None,
) -> Work:
    """With `url`, a `model` among the `overrides` names one of that gateway's. Without, it starts a server."""
    if len(overrides) > 1:
        raise ConfigError("extract takes one --model")
    name = overrides[0].get("model")
    if url or not (name or repository):
        if repository or worker_model or overrides[0].keys() - {"model"}:
            raise ConfigError("give either --url, for a running gateway, or --model and its flags, to start a server")
        gateway = Gateway(gateway_url(url), client_key(api_key))
        return lambda: run.extract_all(gateway, name)

    from bulkhead.launch.local import LocalServer

    server = LocalServer(repository, worker_model, overrides)
    adapters = list(server.engines[0].settings.lora_modules) if "lora_modules" in overrides[0] else []
    if len(adapters) > 1:
        raise ConfigError("extract takes one adapter in --lora-modules")
    server.prepare()
    return lambda: server.run_for(
        lambda own_url, key: run.extract_all(Gateway(own_url, key), next(iter(adapters), None))
    )


def _run_aside(work: Work) -> None:
    """On a thread of its own, since a notebook's thread has an event loop already. Ctrl-C cancels it."""
    cancel: Future[Callable[[], object]] = Future()

    async def main() -> None:
        task = asyncio.create_task(work())
        cancel.set_result(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        await task

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, main()).result()
        except KeyboardInterrupt:
            cancel.result()()
            raise
