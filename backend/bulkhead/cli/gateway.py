"""`bulkhead gateway`: the gateway alone, in front of workers that run elsewhere."""

import argparse
import asyncio
import logging

from bulkhead.cli import options
from bulkhead.errors import ConfigError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_gateway_arguments(parser).add_argument(
        "--worker",
        type=_target,
        action="append",
        required=True,
        metavar="HOST:GRPC_PORT",
        help="a Triton server, or a name for many; give it once for each",
    )


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare(args.log_level)

    from bulkhead.config.settings import load_settings, with_environment
    from bulkhead.gateway.routing.pool import WorkerPool
    from bulkhead.gateway.service import serving
    from bulkhead.launch import preflight
    from bulkhead.launch.repository import find_engine
    from bulkhead.launch.triton import REPOSITORY
    from bulkhead.protocol.identity import ModelIdentity

    overrides = options.overrides(args)
    if args.model_repository:
        engine, model_json = find_engine(args.model_repository, args.worker_model)
    elif with_environment(overrides).get("model"):
        engine, model_json = args.worker_model or "llm", find_engine(REPOSITORY, None)[1]
    else:
        raise ConfigError("name the workers' model with --model, or give their --model-repository")
    settings = load_settings(model_json, overrides, warn=True)
    gateway = options.gateway_options(args, settings, engine)
    preflight.check_ports({"--port": (args.host, args.port)})

    async def main() -> None:
        renderer = await process.load_renderer(settings)
        pool = WorkerPool(args.worker, engine, ModelIdentity.of(settings, renderer))
        try:
            await pool.open()
            for worker in pool.workers:
                if worker.trouble:
                    log.warning("Worker %s is not in the pool yet: %s", worker.address, worker.trouble)
                elif worker.status.get("fingerprint") != renderer.fingerprint:
                    log.warning("Worker %s has another tokenizer, template or render options", worker.address)
            async with serving(gateway, renderer, pool):
                options.announce(gateway, f"{len(pool.healthy)} of {len(pool.workers)} workers healthy")
                await asyncio.Event().wait()
        finally:
            await pool.close()

    process.run(main)
    return 0


def _target(text: str) -> tuple[str, int]:
    host, _, port = text.strip().removeprefix("grpc://").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:GRPC_PORT, such as localhost:8001")
    return host.strip("[]"), int(port)
