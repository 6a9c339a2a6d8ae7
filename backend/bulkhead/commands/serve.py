"""`bulkhead serve`: the local Triton server."""

import argparse
import signal
from pathlib import Path

from bulkhead.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face name or a folder (default: the one in model.json)")
    parser.add_argument("--model-repository", type=Path, metavar="DIR", help="your own, in place of the built-in one")
    parser.add_argument("--trust-request-chat-template", action="store_true", default=None)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    parser.add_argument("--metrics-port", type=int, default=8002)


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import preflight
    from bulkhead.launch.installation import Installation
    from bulkhead.launch.triton import REPOSITORY, Endpoints, Triton
    from bulkhead.settings import load_settings

    repository = args.model_repository or REPOSITORY
    overrides = {key: value for key in ("model", "trust_request_chat_template") if (value := getattr(args, key))}
    settings = load_settings(repository / "llm" / "1" / "model.json", overrides)
    endpoints = Endpoints(args.host, args.http_port, args.grpc_port, args.metrics_port)
    ports = {"--http-port": args.http_port, "--grpc-port": args.grpc_port, "--metrics-port": args.metrics_port}
    preflight.check_ports(args.host, ports)
    Installation()
    preflight.fetch_models(settings)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    triton = Triton(repository, endpoints, overrides)
    try:
        triton.wait_until_ready()
        print(f"Ready: {settings.model} on http://{endpoints.local_host}:{endpoints.http}", flush=True)
        raise ConfigError(f"Triton exited with status {triton.process.wait()}")
    except KeyboardInterrupt:
        return 0
    finally:
        triton.stop()
