"""`bulkhead serve`: the local Triton server, kept alive, and the gateway in front of it."""

import argparse
from dataclasses import replace

from bulkhead.cli import listening, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_engine_arguments(parser)
    listening.add_gateway_arguments(parser)
    parser.epilog = "Flags after -- go to tritonserver, as in: bulkhead serve -- --log-verbose=1"
    triton = parser.add_argument_group("Triton's own ports", "They take the gateway's API keys, origins and TLS.")
    triton.add_argument(
        "--triton-host",
        metavar="HOST",
        help="the address that Triton listens on (default: --host, or 127.0.0.1 with an API key)",
    )
    for kind, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        triton.add_argument(
            f"--{kind}-port",
            type=int,
            default=port,
            metavar="PORT",
            help=f"Triton's {kind} port (default: %(default)s)",
        )


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process
    from bulkhead.system import importing

    process.prepare(args.log_level)

    with importing():
        from bulkhead.launch import preflight
        from bulkhead.launch.endpoints import Endpoints
        from bulkhead.launch.local import LocalServer

    server = LocalServer(args.model_repository, args.worker_model, options.overrides(args), args.triton_flags)
    gateway = replace(listening.gateway_options(args), has_own_worker=True)
    triton_host = args.triton_host or ("127.0.0.1" if gateway.api_keys else args.host)
    endpoints = Endpoints(triton_host, args.http_port, args.grpc_port, args.metrics_port)
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    preflight.check_ports({"--port": (args.host, args.port)} | {flag: (triton_host, ports[flag]) for flag in ports})
    server.prepare()

    def on_stopping() -> None:
        print("Stopping once open requests have finished. Ctrl-C again ends them.", flush=True)

    async def main() -> None:
        async with server.running(endpoints, gateway, on_stopping) as keep_alive:
            http, grpc = (listening.with_port(endpoints.local_host, port) for port in (args.http_port, args.grpc_port))
            listening.announce(gateway, server.engines, f"Triton: HTTP {http}, gRPC {grpc}")
            await keep_alive()

    process.run(main)
    return 0
