"""The `bulkhead` command. Each subcommand has `add_arguments` and `run`, and imports what is heavy only in `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from bulkhead.cli import batch, check, gateway, init, serve
from bulkhead.errors import ConfigError

_COMMANDS = {
    "serve": (serve, "start Triton with a model, and the gateway in front of it"),
    "gateway": (gateway, "start the gateway alone, in front of Triton workers"),
    "batch": (batch, "answer a file of requests in OpenAI's batch format"),
    "check": (check, "show how a JSON Schema will be enforced"),
    "init": (init, "write a model repository for any Triton"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bulkhead", description="Structured LLM output on Triton Inference Server.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('triton-bulkhead')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except ConfigError as error:
        print(f"bulkhead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
