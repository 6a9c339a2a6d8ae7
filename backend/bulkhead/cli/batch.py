"""`bulkhead batch`: a file of requests, against a gateway or a server of its own."""

import argparse
import asyncio
import contextlib
import os
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from bulkhead.cli import options
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.batch.results import Results

_DEFAULT_URL = "http://127.0.0.1:9000"
_MAX_CONCURRENCY = 16384
_SOME_FAILED, _INTERRUPTED = 3, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it again after an interruption, and it does only what OUT lacks.\n"
        f"It exits with 0 if every request has an answer, with {_SOME_FAILED} if some have an error row,\n"
        "and with 1 if it could not finish."
    )
    parser.add_argument("input", type=Path, metavar="IN", help="a line for each request: custom_id, method, url, body")
    parser.add_argument("output", type=Path, metavar="OUT", help="gets a line for each: custom_id, response, error")
    parser.add_argument(
        "--url",
        metavar="GATEWAY",
        help=f"a running gateway (default: {_DEFAULT_URL}, unless --model starts a server on free ports)",
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"the gateway's key (default: ${options.KEY_VARIABLE})")
    parser.add_argument(
        "--concurrency",
        type=int,
        default=512,
        metavar="N",
        help="requests that are open at once (default: %(default)s)",
    )
    parser.add_argument("--retry-errors", action="store_true", help="send again the requests that have an error row")
    options.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare("warning")

    from bulkhead.batch.requests import row_ids
    from bulkhead.batch.results import Results

    overrides = options.overrides(args)[0]
    is_local = bool(overrides.get("model") or args.model_repository)
    if (is_local and args.url) or (not is_local and (overrides or args.worker_model)):
        raise ConfigError("give either --url, for a running gateway, or --model and its flags, to start a server")
    if not 1 <= args.concurrency <= _MAX_CONCURRENCY:
        raise ConfigError(f"--concurrency must be between 1 and {_MAX_CONCURRENCY}, not {args.concurrency}")
    url = _gateway_url(args.url or _DEFAULT_URL)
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


def _gateway_url(given: str) -> str:
    url = (given if "://" in given else f"http://{given}").strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ConfigError(f"--url takes a gateway's address, such as {_DEFAULT_URL}, not {given!r}")


def _with_gateway(args: argparse.Namespace, results: "Results", url: str) -> None:
    from bulkhead.batch.requests import read_requests
    from bulkhead.batch.sender import Gateway, run_batch
    from bulkhead.launch import process

    gateway = Gateway(url, (args.api_key or os.environ.get(options.KEY_VARIABLE, "")).strip())
    process.run(lambda: run_batch(read_requests(args.input), results, gateway, args.concurrency))


def _check_finished(args: argparse.Namespace, results: "Results") -> None:
    """Or another model's answers would be reported as this one's."""
    from bulkhead.cli.local import LocalServer
    from bulkhead.launch import preflight
    from bulkhead.protocol.identity import adapter_fingerprint, system_fingerprint

    fingerprints: dict[str, list[str]] = {}
    for engine in LocalServer(args.model_repository, args.worker_model, options.overrides(args)).engines:
        preflight.fetch_models(engine.settings)
        base = system_fingerprint(engine.settings, engine.renderer())
        fingerprints |= {name: [base] for name in engine.aliases}
        fingerprints |= {name: [adapter_fingerprint(base, path)] for name, path in engine.settings.lora_modules.items()}
    results.check_server(fingerprints)


def _with_own_server(args: argparse.Namespace, results: "Results") -> None:
    from bulkhead.batch.requests import read_requests
    from bulkhead.batch.sender import Gateway, run_batch
    from bulkhead.cli.local import LocalServer
    from bulkhead.gateway.http.keys import ApiKeys
    from bulkhead.gateway.service import Options
    from bulkhead.launch import preflight, process
    from bulkhead_render.inputs import MAX_JSON_LENGTH

    server = LocalServer(args.model_repository, args.worker_model, options.overrides(args))
    server.prepare()
    host, key, (port,) = "127.0.0.1", secrets.token_hex(16), preflight.free_ports(1)
    gateway = Options(host, port, ApiKeys({"batch": key}), [], MAX_JSON_LENGTH, response_store_bytes=0)

    async def main() -> None:
        async with server.running(None, gateway) as keep_alive:
            batch = run_batch(
                read_requests(args.input), results, Gateway(f"http://{host}:{port}", key), args.concurrency
            )
            tasks = [asyncio.ensure_future(each) for each in (batch, keep_alive())]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    process.run(main)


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
        return _INTERRUPTED
    return _SOME_FAILED if failed else 0
