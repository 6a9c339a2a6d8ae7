"""`bulkhead serve`: the local Triton server, kept alive, and the gateway in front of it."""

import argparse

from bulkhead.cli import options
from bulkhead.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = options.add_model_arguments(parser)
    model.add_argument("--device", help="auto, cpu or cuda")
    model.add_argument("--dtype", help="auto, bfloat16, float16 or float32")
    model.add_argument("--max-model-len", metavar="TOKENS", help="the context's length")
    model.add_argument("--draft-model", metavar="NAME", help="a small model with the same vocabulary")
    options.add_gateway_arguments(parser)
    triton = parser.add_argument_group("Triton's own ports", "They take no API key, so with one they stay on loopback.")
    triton.add_argument("--triton-host", metavar="HOST", help="(default: --host, or 127.0.0.1 with an API key)")
    for kind, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        triton.add_argument(f"--{kind}-port", type=int, default=port, metavar="PORT", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare(args.log_level)

    from bulkhead.config.settings import load_settings
    from bulkhead.gateway.routing.pool import WorkerPool
    from bulkhead.gateway.service import serving
    from bulkhead.launch import preflight
    from bulkhead.launch.installation import Installation
    from bulkhead.launch.repository import find_engine
    from bulkhead.launch.supervisor import Supervisor
    from bulkhead.launch.triton import REPOSITORY, Endpoints, Triton

    repository, overrides = args.model_repository or REPOSITORY, options.overrides(args)
    engine, model_json = find_engine(repository, args.worker_model)
    settings = load_settings(model_json, overrides)
    gateway = options.gateway_options(args, settings, engine)
    triton_host = args.triton_host or ("127.0.0.1" if gateway.api_keys else args.host)
    endpoints = Endpoints(triton_host, args.http_port, args.grpc_port, args.metrics_port)
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    preflight.check_ports({"--port": (args.host, args.port)} | {flag: (triton_host, ports[flag]) for flag in ports})
    Installation()
    preflight.fetch_models(settings)

    async def main() -> None:
        print(f"Loading {settings.model}", flush=True)
        supervisor = Supervisor(lambda: Triton(repository, endpoints, overrides))
        pool = WorkerPool([(endpoints.local_host, endpoints.grpc)], engine)
        try:
            renderer = await process.load_renderer(settings)
            await supervisor.wait_until_ready()
            await pool.open()
            if trouble := pool.workers[0].trouble:
                raise ConfigError(f"the model {engine!r} of {repository} does not answer as Bulkhead's does: {trouble}")
            async with serving(gateway, renderer, pool):
                http, grpc = (
                    options.with_port(endpoints.local_host, port) for port in (args.http_port, args.grpc_port)
                )
                options.announce(gateway, f"Triton: HTTP {http}, gRPC {grpc}")
                await supervisor.watch(pool.workers[0])
        finally:
            if pool.healthy:
                print("Stopping once open requests have finished. Ctrl-C again ends them.", flush=True)
            try:
                await pool.close()
            finally:
                await supervisor.stop(drain=not process.in_a_hurry())

    process.run(main)
    return 0
