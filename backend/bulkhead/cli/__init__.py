"""The `bulkhead` command. Each subcommand has `add_arguments` and `run`, and imports what is heavy only in `run`."""

import argparse
import difflib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from bulkhead.cli import batch, check, evaluate, extract, gateway, init, rank, review, serve
from bulkhead.errors import ConfigError

_COMMANDS = {
    "serve": (serve, "start Triton with a model, and the gateway in front of it"),
    "gateway": (gateway, "start the gateway alone, in front of Triton workers"),
    "extract": (extract, "turn documents into a table of records"),
    "review": (review, "write a page on which to check and correct extracted values"),
    "evaluate": (evaluate, "measure how right extracted values are, and which to review"),
    "batch": (batch, "answer a file of requests in OpenAI's batch format"),
    "check": (check, "show how a JSON Schema will be enforced"),
    "init": (init, "write a model repository for any Triton"),
    "rank": (rank, "run part of a model for a server on another machine"),
}
_EXAMPLES = {
    "serve": "bulkhead serve --model ibm-granite/granite-4.0-350m --quantization int8",
    "gateway": "bulkhead gateway --model ibm-granite/granite-4.0-350m --worker localhost:8001",
    "extract": "bulkhead extract invoices/ --schema invoice.json --output invoices.csv --url http://localhost:9000",
    "review": "bulkhead review invoices.csv",
    "evaluate": "bulkhead evaluate invoices.csv --labels invoices.labels.jsonl",
    "batch": "bulkhead batch requests.jsonl answers.jsonl --url http://localhost:9000",
    "check": "bulkhead check schema.json answer.json",
    "init": "bulkhead init models --model ibm-granite/granite-4.0-350m",
    "rank": "torchrun --nproc-per-node 8 --max-restarts 1000 -m bulkhead rank 10.0.0.1:29501",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bulkhead",
        description="Structured LLM output on Triton Inference Server.",
        epilog="To begin, run `bulkhead serve`: it starts a small model and prints a request to try. "
        "`bulkhead COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('triton-bulkhead')}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}. For example:\n\n  {_EXAMPLES[name]}"
        command = commands.add_parser(
            name, help=summary, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _advice(word: str, args: argparse.Namespace) -> str:
    flags = [f"--{name.replace('_', '-')}" for name in vars(args)]
    if not word.startswith("-") and "--model" in flags and not args.model:
        return f"did you mean --model {word}?"
    close = difflib.get_close_matches(word.partition("=")[0], flags, n=1, cutoff=0.8)
    if close:
        return f"did you mean {close[0]}?"
    return "add --help to see the flags" + ("; Triton's own go after --" if "--http-port" in flags else "")


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    words, triton_flags = list(sys.argv[1:] if argv is None else argv), []
    if words[:1] == ["serve"] and "--" in words:
        words, triton_flags = words[: words.index("--")], words[words.index("--") + 1 :]
    args, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}; {_advice(unknown[0], args)}")
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    args.triton_flags = triton_flags
    try:
        return int(args.run(args))
    except ConfigError as error:
        print(f"bulkhead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
