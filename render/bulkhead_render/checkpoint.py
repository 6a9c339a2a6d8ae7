"""What rendering needs of a checkpoint, read by transformers and kept as plain data."""

import gc
import json
import os
import socket
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bulkhead_render.child import PythonChild
from bulkhead_render.context import context_length
from bulkhead_render.families.vision import VISION_FAMILIES

OWN_CODE = (
    "it needs Python code from its checkpoint, which Bulkhead never runs; look for a release in transformers' format"
)
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
"""Conversions of their tokenizers before transformers 5 split text unlike Mistral's own."""


@dataclass(frozen=True)
class Vision:
    """Of a model whose images are served."""

    folder: str
    model_type: str
    image_token_id: int
    processor_files: list[dict[str, Any]]


@dataclass(frozen=True)
class Checkpoint:
    tokenizer_json: str
    """The tokenizer as AutoTokenizer builds it, which is not always what tokenizer.json says."""
    templates: dict[str, str]
    special_tokens: dict[str, str]
    """`bos_token` and the like, which templates read."""
    eos_ids: list[int]
    model_type: str | None
    multimodal: bool
    context_length: int | None
    generation_config: dict[str, Any] = field(default_factory=dict)
    vision: Vision | None = None


def load_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Raises OSError where `name` is neither a folder nor a hub model with a tokenizer."""
    if "transformers" in sys.modules:
        return _read(name, revision)
    # Importing transformers brings in torch where that is installed: seconds, and some 300 MB for good.
    child = PythonChild(__name__, name, revision or "")
    try:
        with child.socket.makefile("rb") as stream:
            text = stream.read()
        if status := child.process.wait():
            raise OSError(f"cannot load the tokenizer of {name}: its reader ended with status {status}")
    finally:
        child.kill()
    reply = json.loads(text)
    if "error" in reply:
        raise OSError(reply["error"])
    return Checkpoint(**reply | {"vision": reply["vision"] and Vision(**reply["vision"])})


def main(parent: socket.socket, name: str, revision: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # to transformers, this means "not installed"
    gc.disable()  # it would take a third of this process's short life
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    try:
        reply = asdict(_read(name, revision or None))
    except OSError as error:
        reply = {"error": str(error)}
    parent.sendall(json.dumps(reply).encode())
    os._exit(0)  # its parent waits, and Python would take long to unload transformers


def _read(name: str, revision: str | None) -> Checkpoint:
    from transformers import AutoConfig, AutoTokenizer

    from bulkhead_render.hub import model_folder

    folder = model_folder(name, revision)

    def optional_json(filename: str) -> dict[str, Any]:
        path = Path(folder, filename)
        return json.loads(path.read_bytes()) if path.exists() else {}

    def vision(model_type: str) -> Vision | None:
        files = [optional_json("preprocessor_config.json"), optional_json("processor_config.json")]
        if not files[0] and "image_processor" not in files[1]:
            return None
        image_token_id = AutoConfig.from_pretrained(folder, trust_remote_code=False).image_token_id
        return Vision(folder, model_type, image_token_id, files)

    try:
        config, generation = optional_json("config.json"), optional_json("generation_config.json")
        mended = {"fix_mistral_regex": True} if config.get("model_type") in _MISTRAL_TYPES else {}
        # Where mistral-common is installed, transformers would otherwise wrap that, which has no `backend_tokenizer`.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **mended)
        backend = tokenizer.backend_tokenizer
        multimodal = "vision_config" in config or "audio_config" in config
        templates = tokenizer.chat_template
        if not templates and multimodal:
            templates = optional_json("chat_template.json").get("chat_template")
        images = vision(config["model_type"]) if config.get("model_type") in VISION_FAMILIES else None
    except Exception as error:  # transformers has no error type of its own for a broken checkpoint
        raise OSError(f"cannot load the tokenizer of {name}: {_reason(name, error)}") from error
    backend.no_truncation()
    backend.no_padding()
    text_config = config.get("text_config") or config
    eos_ids: list[int | None] = [tokenizer.eos_token_id]
    for source in (config, text_config, generation):
        listed = source.get("eos_token_id")
        eos_ids += listed if isinstance(listed, list) else [listed]
    return Checkpoint(
        tokenizer_json=backend.to_str(),
        templates={"default": templates} if isinstance(templates, str) else dict(templates or {}),
        special_tokens=dict(tokenizer.special_tokens_map),
        eos_ids=[token for token in eos_ids if token is not None],
        model_type=config.get("model_type"),
        multimodal=multimodal,
        context_length=context_length(text_config),
        generation_config=generation,
        vision=images,
    )


def _reason(name: str, error: Exception) -> str:
    """transformers' own words would send the user after a package or a flag that cannot help."""
    from bulkhead_render.hub import VOCABULARY_FILES

    if os.path.isdir(name) and not any(any(Path(name).glob(files)) for files in VOCABULARY_FILES):
        return "the folder has no tokenizer.json; copy the tokenizer's files into it"
    if "trust_remote_code" in str(error):
        return OWN_CODE
    return " ".join(str(error).split())
