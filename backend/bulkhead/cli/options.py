"""The flags that several commands share."""

import argparse
import json
from pathlib import Path
from typing import Any

from bulkhead.batch import DEFAULT_URL, KEY_VARIABLE
from bulkhead.errors import ConfigError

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
    group.add_argument(
        "--worker-model", metavar="NAME", help="serve only the model of this name in Triton (default: all)"
    )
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
        "--pipeline-parallel-size", metavar="N", help="cut the layers into N stages, each on its own GPUs (default: 1)"
    )
    model.add_argument(
        "--draft-model",
        action=_Setting,
        metavar="NAME",
        help="a small model with the same vocabulary, or an EAGLE-3 head, for speculative decoding",
    )
    model.add_argument(
        "--speculative-config",
        action=_Setting,
        metavar="JSON",
        help="""as in vLLM; '{"method": "mtp"}' drafts with the checkpoint's own MTP layer""",
    )
    model.add_argument(
        "--lora-modules",
        nargs="+",
        action=_Setting,
        metavar="NAME=PATH",
        help="LoRA adapters, each a folder that peft saved",
    )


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
