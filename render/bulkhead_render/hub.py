"""From a model's name to a folder with its files. A model that is in the cache needs no network."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, GatedRepoError, LocalEntryNotFoundError

_ANSWER_SECONDS = 20
"""For the Hub's first answer. The library's own calls would wait for ever."""
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model.*"]
_DENSE_MODULES = "*_Dense/*"
"""Of an embedding model."""
_OTHER_RUNTIMES = ["original/*", "onnx/*", "metal/*", "runs/*", "consolidated*"]
_ALWAYS_READ = ("config.json", "tokenizer_config.json", "generation_config.json")
VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model")


def model_folder(name: str, revision: str | None = None, weights: bool = False) -> str:
    """Downloads what the cache lacks, the weights only on request. Raises OSError, whose message is for the user."""
    if folder := cached_folder(name, revision, weights):
        return folder
    if name.startswith(("/", ".", "~")):  # no name on the Hub does
        raise OSError(f"{name!r} is not a folder")
    try:
        files = hub.model_info(name, revision=revision, timeout=_ANSWER_SECONDS).siblings or ()
        patterns = _patterns([file.rfilename for file in files], weights)
        return str(hub.snapshot_download(name, revision=revision, **patterns))
    except GatedRepoError:
        raise OSError(f"{name!r} is gated: accept its terms on the Hugging Face Hub and set HF_TOKEN") from None
    except Exception as error:  # the library lets those of its HTTP client through
        reason = f"{name!r} is not a folder, and not a model that the Hugging Face Hub lets us download"
        if "/" not in name:
            raise OSError(f"{reason}; a model's name there usually has the form OWNER/NAME") from error
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise OSError(f"{reason} ({cause}); check its name, the network and HF_TOKEN") from error


def cached_folder(name: str, revision: str | None, weights: bool) -> str | None:
    """None if something must be downloaded."""
    if os.path.isdir(name):
        return name
    try:
        patterns = _patterns([file.path for file in hub.get_cached_repo_tree(name, revision=revision)], weights)
        return str(hub.snapshot_download(name, revision=revision, local_files_only=True, **patterns))
    except CachedRepoTreeNotFoundError:
        return _unlisted_snapshot(name, revision, weights)
    except (LocalEntryNotFoundError, ValueError):
        return None


def model_files(folder: str) -> list[Path]:
    """Those of a folder that serving reads, relative to it."""
    files = [str(file.relative_to(folder)) for file in Path(folder).rglob("*") if file.is_file()]
    return [Path(file) for file in sorted(hub.utils.filter_repo_objects(files, **_patterns(files, weights=True)))]


def _patterns(files: list[str], weights: bool) -> dict[str, Any]:
    has_safetensors = any(file.startswith("model") and file.endswith(".safetensors") for file in files)
    weight_files = "*.safetensors" if has_safetensors else "pytorch_model*.bin"
    wanted = [*_SMALL_FILES, weight_files, _DENSE_MODULES] if weights else _SMALL_FILES
    return {"allow_patterns": wanted, "ignore_patterns": _OTHER_RUNTIMES}


def _unlisted_snapshot(name: str, revision: str | None, weights: bool) -> str | None:
    """transformers fills the cache a file at a time, and leaves no list by which to tell that none is missing."""
    found = [hub.try_to_load_from_cache(name, file, revision=revision) for file in _ALWAYS_READ]
    if None in found or not isinstance(found[0], str):  # a file that is known not to exist is no None
        return None
    folder = Path(found[0]).parent
    has_vocabulary = any(any(folder.glob(files)) for files in VOCABULARY_FILES)
    return str(folder) if has_vocabulary and (not weights or _has_weights(folder)) else None


def _has_weights(folder: Path) -> bool:
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        files = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [single]
        if all((folder / file).exists() for file in files):
            return True
    return False
