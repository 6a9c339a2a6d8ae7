"""The flags of the commands that serve a gateway, and what they print when it is ready."""

import argparse
import importlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bulkhead.batch import KEY_VARIABLE
from bulkhead.cli import tls
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.gateway.service import Options
    from bulkhead.launch.engines import EngineSpec

KEYS_VARIABLE = "BULKHEAD_API_KEYS"
STORE_VARIABLE = "BULKHEAD_RESPONSE_STORE"


def add_gateway_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("gateway")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    group.add_argument("--port", type=int, default=9000, help="the port to listen on (default: %(default)s)")
    group.add_argument("--api-key", metavar="KEY", help=f"require this key (default: ${KEY_VARIABLE}, or none)")
    group.add_argument(
        "--api-keys",
        type=Path,
        metavar="FILE",
        help=f'a JSON object of named keys, each a tenant: {{"search": "KEY"}} (default: the JSON in ${KEYS_VARIABLE})',
    )
    group.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin call the gateway, or * for all; give it once for each",
    )
    group.add_argument(
        "--max-body-mb",
        type=int,
        default=16,
        metavar="N",
        help="the largest request body, 1 to 32 (default: %(default)s)",
    )
    group.add_argument(
        "--keep-alive-seconds",
        type=float,
        default=20,
        metavar="N",
        help="send a keep-alive on a stream that has been silent for this long (default: %(default)s)",
    )
    group.add_argument(
        "--response-store",
        metavar="URL",
        help=f"keep stored responses in Valkey or Redis, as redis://HOST:PORT (default: ${STORE_VARIABLE}, or memory)",
    )
    group.add_argument(
        "--response-store-mb",
        type=int,
        default=256,
        metavar="N",
        help="room for previous_response_id, split among the keys; 0 stores nothing (default: %(default)s)",
    )
    group.add_argument("--trace", action="store_true", help="export OpenTelemetry spans, as the OTEL_* variables say")
    group.add_argument(
        "--log-level",
        choices=("info", "warning", "error"),
        default="info",
        help="info logs a line for each request (default: %(default)s)",
    )
    tls.add_server_arguments(parser)
    return group


def gateway_options(args: argparse.Namespace) -> "Options":
    from bulkhead.gateway.http.keys import ApiKeys
    from bulkhead.gateway.http.origins import normal_origin
    from bulkhead.gateway.reloading import WatchedFiles
    from bulkhead.gateway.service import Options

    if not 1 <= args.max_body_mb <= 32:
        raise ConfigError(f"--max-body-mb must be between 1 and 32, not {args.max_body_mb}")
    if not 0.01 <= args.keep_alive_seconds <= 86400:
        raise ConfigError(f"--keep-alive-seconds must be between 0.01 and 86400, not {args.keep_alive_seconds:g}")
    if args.response_store_mb < 0:
        raise ConfigError(f"--response-store-mb must be 0 or more, not {args.response_store_mb}")
    store_url = os.environ.get(STORE_VARIABLE, "") if args.response_store is None else args.response_store
    if store_url:
        from bulkhead.gateway.apis.responses.redis_storage import connection_pool

        connection_pool(store_url)  # so that a wrong URL is found before the model is loaded
    if args.trace:
        try:
            importlib.import_module("bulkhead.gateway.http.tracing")
        except ImportError:
            raise ConfigError("--trace needs the OpenTelemetry SDK: pip install 'triton-bulkhead[otel]'") from None
    watched = [WatchedFiles([args.api_keys], lambda: keys.replace(_named_keys(args)))] if args.api_keys else []
    keys, origins = ApiKeys(_named_keys(args)), [normal_origin(origin) for origin in args.allow_origin]
    if (server_tls := tls.server_tls(args)) and args.enable_ssl_refresh:
        watched.append(WatchedFiles(server_tls.files.paths, server_tls.reload))
    return Options(
        host=args.host,
        port=args.port,
        api_keys=keys,
        origins=origins,
        max_body_bytes=args.max_body_mb << 20,
        keep_alive_seconds=args.keep_alive_seconds,
        response_store_bytes=args.response_store_mb << 20,
        response_store_url=store_url,
        trace=args.trace,
        tls=server_tls,
        watched=watched,
    )


def _named_keys(args: argparse.Namespace) -> dict[str, Any]:
    from bulkhead.config.settings import read_text

    keys: dict[str, Any] = {}
    if args.api_keys:
        if "{" in str(args.api_keys) or not args.api_keys.name:
            raise ConfigError(f"--api-keys takes the name of a file; the JSON itself goes in ${KEYS_VARIABLE}")
        keys = _key_table(read_text(args.api_keys), str(args.api_keys))
    elif (text := os.environ.get(KEYS_VARIABLE)) is not None:  # an empty one must not leave the server open
        keys = _key_table(text, KEYS_VARIABLE)
    single = os.environ.get(KEY_VARIABLE) or None if args.api_key is None else args.api_key
    if single is not None and keys.setdefault("default", single) != single:
        raise ConfigError(f"two API keys are named 'default': that is the name of --api-key and ${KEY_VARIABLE}")
    return keys


def _key_table(text: str, source: str) -> dict[str, Any]:
    """Its errors never quote the text."""
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except ValueError as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise ConfigError(f'{source} must be a JSON object with one or more named keys, such as {{"search": "KEY"}}')
    if len(dict(pairs)) < len(pairs):
        raise ConfigError(f"{source} gives two keys the same name")
    return dict(pairs)


def announce(options: "Options", engines: "Sequence[EngineSpec]", details: str) -> None:
    from bulkhead.launch.endpoints import Endpoints

    scheme = "https" if options.tls else "http"
    url = f"{scheme}://{with_port(Endpoints(options.host).local_host, options.port)}/v1"
    route, body = "chat/completions", {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 32}
    if engines[0].settings.embeds():
        route, body = "embeddings", {"input": "Name a colour."}
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if options.api_keys else ""
    with_key = f", with a key in ${KEY_VARIABLE}" if key else ""
    data = shlex.quote(json.dumps({"model": "llm"} | body))
    name = "the model name llm" if len(engines) == 1 else "a model's name (llm is the first)"
    print(f"Ready: {' and '.join(engine.aliases[0] for engine in engines)} on {url} ({details})")
    print(f"Give that URL and {name} to an OpenAI client. Ctrl-C stops the server. Try it{with_key}:")
    print(f"  curl {url}/{route}{key} -H 'Content-Type: application/json' -d {data}", flush=True)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
