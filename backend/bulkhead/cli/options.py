"""The flags that several commands share."""

import argparse
import importlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bulkhead.batch import DEFAULT_URL, KEY_VARIABLE
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.gateway.service import Options
    from bulkhead.launch.engines import EngineSpec

KEYS_VARIABLE = "BULKHEAD_API_KEYS"
STORE_VARIABLE = "BULKHEAD_RESPONSE_STORE"
SOME_FAILED, INTERRUPTED = 3, 130
"""Exit statuses."""
_MAX_CONCURRENCY = 16384
_SWITCHES = {
    "trust-request-chat-template": "let a request bring its own chat template",
    "strict-template-kwargs": "refuse a chat_template_kwargs key that the template never reads (default: on)",
    "allow-text-tool-arguments": "accept earlier tool calls whose arguments are not a JSON object",
    "escape-control-tokens": "keep control tokens in users' text as plain text (default: on)",
}


class _Setting(argparse.Action):
    """Notes a flag's values in their order, since those that describe one model belong to the `--model` before them."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.in_order = [*getattr(namespace, "in_order", ()), (self.dest, values)]


def add_model_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns their group. A flag that is named after a key of model.json overrides that key."""
    group = parser.add_argument_group("model", "These override model.json.")
    group.add_argument(
        "--model", action=_Setting, metavar="NAME", help="a Hugging Face name or a folder; give it once for each model"
    )
    group.add_argument("--revision", action=_Setting, help="a branch, tag or commit of the model")
    group.add_argument(
        "--served-model-name",
        nargs="+",
        action=_Setting,
        metavar="ALIAS",
        help="other names that requests may give as `model`",
    )
    group.add_argument(
        "--max-model-len", metavar="TOKENS", help="the most tokens of prompt plus answer (default: the model's)"
    )
    group.add_argument("--model-repository", type=Path, metavar="DIR", help="your own Triton model repository")
    group.add_argument("--worker-model", metavar="NAME", help="the engine's name in Triton (default: llm)")
    group.add_argument(
        "--set",
        action=_Setting,
        metavar="KEY=VALUE",
        help="set any key of model.json; docs/configuration.md lists them",
    )

    render = parser.add_argument_group("rendering")
    render.add_argument(
        "--chat-template",
        action=_Setting,
        metavar="FILE",
        help="a Jinja template to use in place of the tokenizer's, as a file or as text",
    )
    render.add_argument(
        "--family", action=_Setting, help="the model family, such as qwen3 (default: by the model's type)"
    )
    render.add_argument(
        "--tool-call-format",
        action=_Setting,
        metavar="FORMAT",
        help="how the model writes tool calls, such as hermes (default: by its template)",
    )
    for name, meaning in _SWITCHES.items():
        render.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, help=meaning)
    return group


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """The model's flags, with those that only a command which runs it has."""
    model = add_model_arguments(parser)
    model.add_argument("--device", help="auto, cpu or cuda")
    model.add_argument("--dtype", help="auto, bfloat16, float16 or float32")
    model.add_argument(
        "--quantization", metavar="TYPE", help="int8 or int4, to quantise the weights at load; int8 is faster on a CPU"
    )
    model.add_argument("--tensor-parallel-size", metavar="N", help="share the model among N GPUs (default: 1)")
    model.add_argument(
        "--draft-model",
        action=_Setting,
        metavar="NAME",
        help="a small model with the same vocabulary, for speculative decoding",
    )
    model.add_argument(
        "--lora-modules",
        nargs="+",
        action=_Setting,
        metavar="NAME=PATH",
        help="LoRA adapters, each a folder that peft saved",
    )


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
    return group


def add_client_arguments(parser: argparse.ArgumentParser, concurrency: int) -> None:
    parser.add_argument(
        "--url",
        metavar="GATEWAY",
        help=f"a running gateway (default: {DEFAULT_URL}, unless --model starts a server on free ports)",
    )
    parser.add_argument("--api-key", metavar="KEY", help=f"the gateway's key (default: ${KEY_VARIABLE})")
    parser.add_argument(
        "--concurrency",
        type=int,
        default=concurrency,
        metavar="N",
        help="requests that are open at once (default: %(default)s)",
    )


def check_concurrency(concurrency: int) -> None:
    if not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise ConfigError(f"--concurrency must be between 1 and {_MAX_CONCURRENCY}, not {concurrency}")


def overrides(args: argparse.Namespace) -> list[dict[str, Any]]:
    """For each `--model`, and once if there is none."""
    from bulkhead.config.settings import Settings
    from bulkhead.launch.engines import OWN_SETTINGS

    shared: dict[str, Any] = {}
    models: list[dict[str, Any]] = [{}]
    for flag, given in getattr(args, "in_order", ()):
        key, value = _assignment(given) if flag == "set" else (flag, given)
        if flag == "model" and "model" in models[-1]:
            models.append({})
        if flag == "served_model_name":
            value = [*models[-1].get(key, ()), *value]
        elif flag == "lora_modules":
            value = _adapters(value, models[-1].get(key, {}))
        (models[-1] if key in OWN_SETTINGS else shared)[key] = value
    flags = [key for key in Settings.model_fields if key not in OWN_SETTINGS]
    shared |= {key: value for key in flags if (value := getattr(args, key, None)) is not None}
    return [shared | own for own in models]


def _adapters(texts: list[str], earlier: dict[str, str]) -> dict[str, str]:
    adapters = dict(earlier)
    for text in texts:
        name, _, path = text.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora-modules takes NAME=PATH, not {text!r}")
        if adapters.setdefault(name, path) != path:
            raise ConfigError(f"--lora-modules gives two adapters the name {name!r}")
    return adapters


def gateway_options(args: argparse.Namespace) -> "Options":
    from bulkhead.gateway.http.keys import ApiKeys
    from bulkhead.gateway.http.origins import normal_origin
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
    keys, origins = ApiKeys(_named_keys(args)), [normal_origin(origin) for origin in args.allow_origin]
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

    url = f"http://{with_port(Endpoints(options.host).local_host, options.port)}/v1"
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


def _assignment(text: str) -> tuple[str, Any]:
    """Settings read numbers and switches from text by themselves, so only a list or null needs parsing."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, not {text!r}")
    key = key.strip().replace("-", "_")
    if value != "null" and not (value.startswith("[") and key != "chat_template"):
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        raise ConfigError(f'--set {key}: write a list as JSON, such as ["a", "b"], not {value!r}') from None
