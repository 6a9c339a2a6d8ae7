"""`bulkhead init`: write a model repository for any Triton that can import this package."""

import argparse
import json
import re
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from bulkhead.errors import ConfigError
from bulkhead.launch.repository import copy_folder, use_one_instance

if TYPE_CHECKING:
    from bulkhead.config.settings import Settings

_BUILT_IN = Path(__file__).parents[1] / "model_repository"
_MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the repository to write; no model in it is overwritten"
    )
    parser.add_argument("--model", help="a Hugging Face name or a folder")
    parser.add_argument(
        "--model-json", type=Path, metavar="FILE", help="settings to start from, also the vLLM backend's"
    )
    parser.add_argument(
        "--weights",
        action=argparse.BooleanOptionalAction,
        help="copy the model's files into the repository, which then starts without a network",
    )
    parser.add_argument(
        "--vllm-name",
        action="append",
        metavar="NAME",
        help="a model with the vLLM backend's tensors (default: vllm_model)",
    )
    parser.add_argument(
        "--tensorrt-name",
        action="append",
        metavar="NAME",
        help="a model with TensorRT-LLM's tensors, beside `ensemble` (default: tensorrt_llm_bls)",
    )
    parser.add_argument(
        "--tensorrt-decoupled",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="TensorRT-LLM's decoupled_mode: with it those models stream, without it they answer /infer",
    )


def run(args: argparse.Namespace) -> int:
    from bulkhead.config.settings import load_settings

    if not args.model and not args.model_json:
        raise ConfigError("give --model, --model-json or both")
    source = args.model_json or _BUILT_IN / "llm" / "1" / "model.json"
    settings = load_settings(source, {"model": args.model} if args.model else {}, warn=True, environment=False)
    models = _models(args.vllm_name or ["vllm_model"], args.tensorrt_name or ["tensorrt_llm_bls"])
    if taken := [name for name in models if (args.folder / name).exists()]:
        raise ConfigError(f"{args.folder / taken[0]} exists already; move it away, or choose another folder")
    copied = _copy_weights(settings, args.folder / "llm" / "1") if args.weights else {}
    try:
        for name, original in models.items():
            copy_folder(_BUILT_IN / original, args.folder / name)
            if original == "ensemble":
                _set_decoupled(args.folder / name, args.tensorrt_decoupled)
            elif name != original:
                _set_decoupled(args.folder / name, True)
        if settings.tensor_parallel_size > 1:
            use_one_instance(args.folder)
        # Clients of Triton's OpenAI frontend name the Triton model, so the gateway answers to those names too.
        fronts = [name for name, original in models.items() if name != original]
        aliases = list(dict.fromkeys([*(settings.served_model_name or [settings.model]), *fronts]))
        if copied and settings.model not in aliases:
            aliases.append(settings.model)
        values = settings.model_dump(exclude_unset=True) | copied | {"served_model_name": aliases}
        text = json.dumps(values, indent=2, ensure_ascii=False)
        (args.folder / "llm" / "1" / "model.json").write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    print(f"Wrote {', '.join(models)} to {args.folder}. The settings are in llm/1/model.json.")
    print(f"Next, give it to your Triton, or run: bulkhead serve --model-repository {shlex.quote(str(args.folder))}")
    return 0


def _copy_weights(settings: "Settings", version: Path) -> dict[str, str]:
    """Returns the settings that name the copies."""
    from bulkhead.launch.preflight import fetch_models
    from bulkhead_render.hub import model_files, model_folder

    fetch_models(settings)
    copies = {}
    for key, revision, copy in (("model", settings.revision, "weights"), ("draft_model", None, "draft_weights")):
        if name := getattr(settings, key):
            original = model_folder(name, revision, weights=True)
            try:
                for file in model_files(original):
                    (version / copy / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(original / file, version / copy / file)
            except OSError as error:
                raise ConfigError(f"cannot copy the files of {name!r}: {error.strerror}") from None
            copies[key] = copy
    return copies


def _models(vllm_names: list[str], tensorrt_names: list[str]) -> dict[str, str]:
    """For each model to write, the built-in one that it copies."""
    models = {config.parent.name: config.parent.name for config in sorted(_BUILT_IN.glob("*/config.pbtxt"))}
    for names, original, has_dialect in ((vllm_names, "llm_infer", "llm"), (tensorrt_names, "ensemble", "ensemble")):
        for name in dict.fromkeys(names):
            if not _MODEL_NAME.fullmatch(name):
                raise ConfigError(f"{name!r} cannot name a model: use letters, digits, '_', '.' and '-'")
            if name in models and name != has_dialect:
                raise ConfigError(f"{name!r} is the name of another model in the repository")
            models.setdefault(name, original)
    return models


def _set_decoupled(folder: Path, decoupled: bool) -> None:
    config = folder / "config.pbtxt"
    config.write_text(re.sub(r"decoupled: \w+", f"decoupled: {json.dumps(decoupled)}", config.read_text()))
