"""Finding the engines' models in a model repository, and copying the built-in ones."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from bulkhead.config.settings import read_text, versions_of
from bulkhead.errors import ConfigError

REPOSITORY = (Path(__file__).parents[1] / "model_repository").resolve()
_ENGINE_MODULE = b"bulkhead.server.llm"
_BACKEND = "vllm"
_BACKEND_SOURCE = "from bulkhead.server.vllm_backend import TritonPythonModel  # noqa: F401\n"


def find_engines(repository: Path, name: str | None) -> dict[str, Path]:
    """By their names, the `model.json` of the newest version, which is the one that Triton serves.

    With `name`, only that one. Otherwise `llm` comes first.
    """
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder")
    found = {model.name: files[-1] for model in sorted(repository.iterdir()) if (files := versions_of(model))}
    engines = {each: file for each, file in found.items() if each == "llm" or _is_engine(file.parent)}
    if not name and not engines and len(found) > 1:
        raise ConfigError(f"{repository} has several models ({', '.join(found)}); choose with --worker-model")
    if name not in (None, *found) or not found:
        raise ConfigError(
            f"{repository} has no {name or 'MODEL'}/1/model.json; `bulkhead init` writes a model repository"
        )
    if name:
        return {name: found[name]}
    return dict(sorted((engines or found).items(), key=lambda each: each[0] != "llm"))


def needs_auto_complete(repository: Path) -> bool:
    """Whether a model leaves its tensors to its backend."""
    models = (folder for folder in repository.iterdir() if folder.is_dir() and not folder.name.startswith("."))
    return any(config.backend == _BACKEND or not (config.input and config.output) for config in map(_config, models))


def write_backend(backends: Path) -> Path:
    """Into Triton's backend directory. Returns the file, with which Bulkhead serves the models of the vLLM backend."""
    file = backends / _BACKEND / "model.py"
    if file.exists() and file.read_bytes() != _BACKEND_SOURCE.encode():
        raise ConfigError(f"{file.parent} holds another backend; move it away, or choose another folder")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(_BACKEND_SOURCE)
    return file


def _config(model: Path) -> Any:
    """Empty if it is missing or unreadable, which is for Triton to judge."""
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    try:
        return text_format.Parse(read_text(model / "config.pbtxt"), ModelConfig(), allow_unknown_field=True)
    except (ConfigError, text_format.ParseError):
        return ModelConfig()


def _is_engine(version: Path) -> bool:
    if _config(version.parent).backend == _BACKEND:
        return True
    return (version / "model.py").is_file() and _ENGINE_MODULE in (version / "model.py").read_bytes()


def triton_name(model: str) -> str:
    """That of a hub model or a folder, where it is served beside others. Triton takes no slash."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", os.path.basename(os.path.abspath(model))).lstrip(".")


def engine_names(models: Sequence[str]) -> list[str]:
    """For serving them together: `llm`, and then each one's own."""
    taken = {folder.name: "a built-in model" for folder in REPOSITORY.iterdir()}
    for model in models if len(models) > 1 else ():
        if (name := triton_name(model)) in taken:
            raise ConfigError(
                f"{model!r} would be {name!r} in Triton, as {taken[name]} is; "
                "to serve both, give each a folder of its own in a --model-repository"
            )
        taken[name] = repr(model)
    return ["llm", *map(triton_name, models[1:])]


def add_engines(repository: Path, models: Sequence[str]) -> None:
    """To a copy of the built-in repository, for several models. The first stays `llm`, with a front of its own name."""
    for name in engine_names(models)[1:]:
        copy_folder(REPOSITORY / "llm", repository / name)
    copy_folder(REPOSITORY / "llm_infer", front := repository / triton_name(models[0]))
    set_decoupled(front, True)


def set_decoupled(folder: Path, decoupled: bool) -> None:
    config = folder / "config.pbtxt"
    config.write_text(re.sub(r"decoupled: \w+", f"decoupled: {str(decoupled).lower()}", config.read_text()))


def use_one_instance(engine: Path) -> None:
    """In a copy of the built-in `llm`. Triton would start an instance on each GPU, and each would take several."""
    with (engine / "config.pbtxt").open("a") as config:
        config.write("instance_group [{ kind: KIND_MODEL }]\n")


def copy_folder(original: Path, folder: Path) -> None:
    """Without the permissions, which may be read-only in an installed package."""
    for file in original.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            (copy := folder / file.relative_to(original)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
