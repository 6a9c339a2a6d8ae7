"""`bulkhead gateway`: the gateway alone, in front of workers that run elsewhere."""

import argparse
import asyncio
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from bulkhead.cli import listening, options, tls
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.gateway.routing.models import ServedModel

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    listening.add_gateway_arguments(parser).add_argument(
        "--worker",
        type=_target,
        action="append",
        required=True,
        metavar="HOST:GRPC_PORT",
        help="a Triton server, or a name for many; give it once for each",
    )
    tls.add_worker_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare(args.log_level)

    from bulkhead.config.settings import with_environment
    from bulkhead.gateway.reloading import WatchedFiles
    from bulkhead.gateway.routing.models import ServedModel
    from bulkhead.gateway.routing.pool import WorkerPool
    from bulkhead.gateway.service import serving
    from bulkhead.launch import preflight
    from bulkhead.launch.engines import engine_specs
    from bulkhead.launch.repository import triton_name
    from bulkhead.protocol.identity import ModelIdentity

    overrides = options.overrides(args)
    if not args.model_repository and not with_environment(overrides[0]).get("model"):
        raise ConfigError("name the workers' model with --model, or give their --model-repository")
    engines = engine_specs(args.model_repository, args.worker_model, overrides, warn=True)
    gateway = listening.gateway_options(args)
    if (worker_tls := tls.worker_tls(args)) and args.enable_ssl_refresh:
        gateway = replace(gateway, watched=[*gateway.watched, WatchedFiles(worker_tls.files.paths, worker_tls.reload)])
    preflight.check_ports({"--port": (args.host, args.port)})

    async def main() -> None:
        models = []
        for engine, renderer in zip(engines, await process.load_renderers(engines), strict=True):
            # A worker has the model as `llm` if it serves it first or alone, and otherwise under its own name.
            names = [engine.name] if args.worker_model else [engine.name, "llm", triton_name(engine.settings.model)]
            identity = ModelIdentity.of(engine.settings, renderer)
            pool = WorkerPool(args.worker, list(dict.fromkeys(names)), identity, worker_tls)
            models.append(ServedModel(engine.aliases, renderer, pool))
        try:
            await asyncio.gather(*(model.pool.open() for model in models))
            _warn_of_workers(models)
            healthy = {worker.address for model in models for worker in model.pool.healthy}
            async with serving(gateway, models):
                listening.announce(gateway, engines, f"{len(healthy)} of {len(models[0].pool.workers)} workers healthy")
                await asyncio.Event().wait()
        finally:
            await asyncio.gather(*(model.pool.close() for model in models))

    process.run(main)
    return 0


def _warn_of_workers(models: "list[ServedModel]") -> None:
    """A worker need not have every model."""
    healthy = {worker.address for model in models for worker in model.pool.healthy}
    for model in models:
        for worker in model.pool.workers:
            if worker.trouble and not (model.pool.healthy and worker.address in healthy):
                log.warning("Worker %s is not in the pool yet: %s", worker.address, worker.trouble)
            elif not worker.trouble and worker.status.get("fingerprint", "") != model.fingerprint:
                log.warning("Worker %s has another tokenizer, template or render options", worker.address)


def _target(text: str) -> tuple[str, int]:
    host, _, port = text.strip().removeprefix("grpc://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:GRPC_PORT, such as localhost:8001")
    return host.strip("[]"), int(port)
