"""`bulkhead batch`: a file of requests, against a gateway or a server of its own."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from bulkhead.cli import options
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.batch.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it again after an interruption, and it does only what OUT lacks.\n"
        f"It exits with 0 if every request has an answer, with {options.SOME_FAILED} if some have an error row,\n"
        "and with 1 if it could not finish."
    )
    parser.add_argument("input", type=Path, metavar="IN", help="a line for each request: custom_id, method, url, body")
    parser.add_argument("output", type=Path, metavar="OUT", help="gets a line for each: custom_id, response, error")
    options.add_client_arguments(parser, concurrency=512)
    parser.add_argument("--retry-errors", action="store_true", help="send again the requests that have an error row")
    options.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare("warning")

    from bulkhead.batch.client import gateway_url
    from bulkhead.batch.requests import row_ids
    from bulkhead.batch.results import Results

    overrides = options.overrides(args)[0]
    is_local = bool(overrides.get("model") or args.model_repository)
    if (is_local and args.url) or (not is_local and (overrides or args.worker_model)):
        raise ConfigError("give either --url, for a running gateway, or --model and its flags, to start a server")
    options.check_concurrency(args.concurrency)
    url = gateway_url(args.url)
    try:
        wanted = row_ids(args.input)
        mode = args.input.stat().st_mode & 0o666 | 0o600  # an answer may quote its request
        with contextlib.closing(Results(args.output, wanted, args.retry_errors, mode)) as results:
            if results.done and results.missing:
                print(f"{args.output} has {len(results.done)} of {results.total} rows already", file=sys.stderr)
            has_work = results.missing > 0
            if has_work and is_local:
                _with_own_server(args, results)
            elif has_work:
                _with_gateway(args, results, url)
            elif is_local:
                _check_finished(args, results)
        if has_work and row_ids(args.input) != wanted:
            raise ConfigError(f"{args.input} was changed during the run, so {args.output} is not its answer; run again")
    except OSError as error:
        raise ConfigError(f"{error.filename or args.output}: {error.strerror}") from None
    return _report(args.output, results)


def _with_gateway(args: argparse.Namespace, results: "Results", url: str) -> None:
    from bulkhead.batch.client import Gateway, client_key
    from bulkhead.batch.requests import read_requests
    from bulkhead.batch.sender import run_batch
    from bulkhead.launch import process

    gateway = Gateway(url, client_key(args.api_key))
    process.run(lambda: run_batch(read_requests(args.input), results, gateway, args.concurrency))


def _check_finished(args: argparse.Namespace, results: "Results") -> None:
    """Or another model's answers would be reported as this one's."""
    from bulkhead.launch import preflight
    from bulkhead.launch.local import LocalServer
    from bulkhead.protocol.identity import adapter_fingerprint, system_fingerprint

    fingerprints: dict[str, list[str]] = {}
    for engine in LocalServer(args.model_repository, args.worker_model, options.overrides(args)).engines:
        preflight.fetch_models(engine.settings)
        base = system_fingerprint(engine.settings, engine.renderer())
        fingerprints |= {name: [base] for name in engine.aliases}
        fingerprints |= {name: [adapter_fingerprint(base, path)] for name, path in engine.settings.lora_modules.items()}
    results.check_server(fingerprints)


def _with_own_server(args: argparse.Namespace, results: "Results") -> None:
    from bulkhead.batch.client import Gateway
    from bulkhead.batch.requests import read_requests
    from bulkhead.batch.sender import run_batch
    from bulkhead.launch import process
    from bulkhead.launch.local import LocalServer

    async def send(url: str, key: str) -> None:
        await run_batch(read_requests(args.input), results, Gateway(url, key), args.concurrency)

    server = LocalServer(args.model_repository, args.worker_model, options.overrides(args))
    server.prepare()
    process.run(lambda: server.run_for(send))


def _report(output: Path, results: "Results") -> int:
    cut, failed = results.outcomes["cut"], results.outcomes["failed"]
    print(f"{output}: {len(results.done) - failed} of {results.total} requests answered")
    if cut:
        print(
            f"{cut} of the answers were cut short at their limit of tokens. To redo them, raise it and name a new file"
        )
        print("JSON in such an answer parses only if its request set structured_outputs.on_max_tokens to close")
    if failed:
        print(f"{failed} failed. The first is {results.first_error}")
        print("Mend their lines and run again; or, to send them again as they are, add --retry-errors")
    if results.missing:
        print(f"{results.missing} are still to do; run the same command again")
        return options.INTERRUPTED
    return options.SOME_FAILED if failed else 0
