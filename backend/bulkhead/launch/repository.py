"""Finding the engine's model in a model repository, and copying the built-in one."""

import shutil
from pathlib import Path

from bulkhead.config.settings import versions_of
from bulkhead.errors import ConfigError


def find_engine(repository: Path, name: str | None) -> tuple[str, Path]:
    """The model's name, and the `model.json` of its newest version, which is the one that Triton serves."""
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder")
    found = {model.name: files[-1] for model in repository.iterdir() if (files := versions_of(model))}
    if name is None and len(found) > 1 and "llm" not in found:
        raise ConfigError(f"{repository} has several models ({', '.join(sorted(found))}); choose with --worker-model")
    name = name or ("llm" if "llm" in found else next(iter(found), "MODEL"))
    if name not in found:
        raise ConfigError(f"{repository} has no {name}/1/model.json; `bulkhead init` writes a model repository")
    return name, found[name]


def use_one_instance(repository: Path) -> None:
    """In a copy of the built-in repository. Triton would start an instance on each GPU, and each would take several."""
    with (repository / "llm" / "config.pbtxt").open("a") as config:
        config.write("instance_group [{ kind: KIND_MODEL }]\n")


def copy_folder(original: Path, folder: Path) -> None:
    """Without the permissions, which may be read-only in an installed package."""
    for file in original.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            (copy := folder / file.relative_to(original)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
