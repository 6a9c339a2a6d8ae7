"""`bulkhead init`: write a model repository for any Triton that can import this package."""

import argparse
import json
import re
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bulkhead.errors import ConfigError
from bulkhead.launch.repository import (
    REPOSITORY,
    add_engines,
    copy_folder,
    engine_names,
    set_decoupled,
    triton_name,
    use_one_instance,
    write_backend,
)

if TYPE_CHECKING:
    from bulkhead.config.settings import Settings

_MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="the repository to write; no model in it is overwritten"
    )
    parser.add_argument(
        "--backend-directory",
        type=Path,
        metavar="DIR",
        help='write the backend that serves models with backend: "vllm" into this folder of a Triton, such as '
        "/opt/tritonserver/backends",
    )
    parser.add_argument("--model", action="append", help="a Hugging Face name or a folder; give it once for each model")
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
    if not args.folder and (args.model or args.model_json or not args.backend_directory):
        raise ConfigError("name the folder of the repository to write, or give only --backend-directory")
    try:
        if args.folder:
            _write_repository(args)
        if args.backend_directory:
            file = write_backend(args.backend_directory)
            print(f"Wrote {file}. A Triton with that backend directory now serves vLLM's models with Bulkhead.")
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    return 0


def _write_repository(args: argparse.Namespace) -> None:
    from bulkhead.config.settings import load_settings

    if not args.model and not args.model_json:
        raise ConfigError("give --model, --model-json or both")
    names = args.model or []
    engines: dict[str, Settings] = {}
    for name, model in zip(engine_names(names), names or [None], strict=True):
        source = args.model_json if args.model_json and not engines else REPOSITORY / "llm" / "1" / "model.json"
        engines[name] = load_settings(source, {"model": model} if model else {}, warn=True, environment=False)
    models = _models(args.vllm_name or ["vllm_model"], args.tensorrt_name or ["tensorrt_llm_bls"])
    written = [*models, *map(triton_name, names if len(names) > 1 else ())]
    if taken := [name for name in written if (args.folder / name).exists()]:
        raise ConfigError(f"{args.folder / taken[0]} exists already; move it away, or choose another folder")
    if len(set(written)) < len(written):
        raise ConfigError(f"two of the models would have one name: {', '.join(written)}")
    copied = {name: _copy_weights(engines[name], args.folder / name / "1") for name in engines if args.weights}
    for name, original in models.items():
        copy_folder(REPOSITORY / original, args.folder / name)
        if original == "ensemble":
            set_decoupled(args.folder / name, args.tensorrt_decoupled)
        elif name != original:
            set_decoupled(args.folder / name, True)
    if len(names) > 1:
        add_engines(args.folder, names)
    # Clients of Triton's OpenAI frontend name the Triton model, so the gateway answers to those names too.
    fronts = [name for name, original in models.items() if name != original]
    for name, settings in engines.items():
        _write_settings(args.folder / name, settings, copied.get(name, {}), fronts if name == "llm" else [])
    files = " and ".join(f"{name}/1/model.json" for name in engines)
    print(f"Wrote {', '.join(written)} to {args.folder}. The settings are in {files}.")
    print(f"Next, give it to your Triton, or run: bulkhead serve --model-repository {shlex.quote(str(args.folder))}")


def _write_settings(engine: Path, settings: "Settings", copied: dict[str, Any], fronts: list[str]) -> None:
    if settings.world_size > 1:
        use_one_instance(engine)
    aliases = list(dict.fromkeys([*(settings.served_model_name or [settings.model]), *fronts]))
    if copied and settings.model not in aliases:
        aliases.append(settings.model)
    values = settings.model_dump(exclude_unset=True) | copied | {"served_model_name": aliases}
    (engine / "1" / "model.json").write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _copy_weights(settings: "Settings", version: Path) -> dict[str, Any]:
    """Returns the settings that name the copies."""
    from bulkhead.launch.preflight import fetch_models
    from bulkhead_render.hub import model_files, model_folder

    fetch_models(settings)
    copies: dict[str, Any] = {}
    for key, revision, copy in (("model", settings.revision, "weights"), ("draft_model", None, "draft_weights")):
        if name := getattr(settings, key):
            original = model_folder(name, revision, weights=True)
            _copy_files(name, Path(original), model_files(original), version / copy)
            copies[key] = copy
    for number, (name, folder) in enumerate(settings.lora_modules.items()):
        files = [Path("adapter_config.json"), Path("adapter_model.safetensors")]
        _copy_files(name, Path(folder), files, version / (copy := f"adapters/{number}"))
        copies.setdefault("lora_modules", {})[name] = copy
    return copies


def _copy_files(name: str, original: Path, files: list[Path], copy: Path) -> None:
    try:
        for file in files:
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original / file, copy / file)
    except OSError as error:
        raise ConfigError(f"cannot copy the files of {name!r}: {error.strerror}") from None


def _models(vllm_names: list[str], tensorrt_names: list[str]) -> dict[str, str]:
    """For each model to write, the built-in one that it copies."""
    models = {config.parent.name: config.parent.name for config in sorted(REPOSITORY.glob("*/config.pbtxt"))}
    for names, original, has_dialect in ((vllm_names, "llm_infer", "llm"), (tensorrt_names, "ensemble", "ensemble")):
        for name in dict.fromkeys(names):
            if not _MODEL_NAME.fullmatch(name):
                raise ConfigError(f"{name!r} cannot name a model: use letters, digits, '_', '.' and '-'")
            if name in models and name != has_dialect:
                raise ConfigError(f"{name!r} is the name of another model in the repository")
            models.setdefault(name, original)
    return models
