"""Finding the engine's model in a model repository, whatever its owner calls it."""

from pathlib import Path

from bulkhead.errors import ConfigError


def find_engine(repository: Path, name: str | None) -> tuple[str, Path]:
    """The model's name, and the `model.json` of its newest version, which is the one that Triton serves."""
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder")
    files = [file for file in repository.glob("*/*/model.json") if file.parent.name.isdecimal()]
    found = {file.parents[1].name: file for file in sorted(files, key=lambda file: int(file.parent.name))}
    if name is None and len(found) > 1 and "llm" not in found:
        raise ConfigError(f"{repository} has several models ({', '.join(sorted(found))}); choose with --worker-model")
    name = name or ("llm" if "llm" in found else next(iter(found), "MODEL"))
    if name not in found:
        raise ConfigError(f"{repository} has no {name}/1/model.json")
    return name, found[name]
