"""Which model a server runs, and all that decides its answers."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bulkhead.config.settings import Settings
from bulkhead_render import Renderer
from bulkhead_render.hub import model_files, model_folder
from bulkhead_render.inputs import shown

FINGERPRINT_HEADER = "x-system-fingerprint"

_SHAPE_KEYS = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_ANSWER_SETTINGS = {
    *("dtype", "quantization", "max_model_len"),
    *("generation_config", "override_generation_config", "structured_outputs", "thinking_token_budget"),
}
"""Beside the renderer's. The others change only speed, capacity and the last bits of a sum."""
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class ModelIdentity(NamedTuple):
    """What can be known of a model without its weights."""

    hub_name: str | None
    vocabulary: str
    """A digest, or empty for an embedding model, whose text the gateway never tokenises."""
    shape: list[Any] | None
    """None for a folder that has only a tokenizer."""

    @classmethod
    def of(cls, settings: Settings, renderer: Renderer | None) -> "ModelIdentity":
        file = Path(model_folder(settings.model, settings.revision), "config.json")
        config = json.loads(file.read_bytes()) if file.exists() else {}
        shape = [(config.get("text_config") or config).get(key) for key in _SHAPE_KEYS] if config else None
        vocabulary = json.dumps(renderer.tokenizer.get_vocab(), sort_keys=True).encode() if renderer else b""
        hub_name = None if os.path.isdir(settings.model) else settings.model
        return cls(hub_name, hashlib.sha256(vocabulary).hexdigest()[:32] if vocabulary else "", shape)

    def mismatch(self, status: Mapping[str, Any]) -> str | None:
        """Why the worker whose probe gave `status` does not run this model. None if it does."""
        if "identity" not in status:
            return "it runs an earlier release of Bulkhead; upgrade the workers before the gateways"
        theirs = ModelIdentity(*status["identity"])
        names = [name.lower() for name in (status["model"], *status["served_model_name"])]
        runs = f"it runs {shown(status['model'])}"
        if self.hub_name and theirs.hub_name and self.hub_name.lower() not in names:
            return f"{runs}, not {shown(self.hub_name)}; if they are one model, add that to its served_model_name"
        if theirs.vocabulary != self.vocabulary:
            return f"{runs}, whose vocabulary is not that of the gateway's model"
        if self.shape and theirs.shape != self.shape:
            return f"{runs}, whose layers are not those of the gateway's model"
        return None


def system_fingerprint(settings: Settings, renderer: Renderer | None) -> str:
    """Changes with the weights, the renderer, and the settings that change answers.

    A model's name is not in it. An embedding model has no renderer, so all of its files count.
    """
    digest = hashlib.sha256(renderer.fingerprint.encode() if renderer else b"")
    digest.update(json.dumps(settings.model_dump(include=_ANSWER_SETTINGS), sort_keys=True).encode())
    folder = model_folder(settings.model, settings.revision, weights=True)
    files = [
        Path(folder, name)
        for name in model_files(folder)
        if not renderer or name.suffix in _WEIGHT_SUFFIXES or str(name) in ("config.json", "generation_config.json")
    ]
    return _fingerprint(digest, files)


def adapter_fingerprint(base: str, folder: str) -> str:
    """The system fingerprint of an adapter's answers. `base` is its model's."""
    files = (file for file in Path(folder).glob("adapter_*") if file.is_file() and os.access(file, os.R_OK))
    return _fingerprint(hashlib.sha256(base.encode()), sorted(files))


def _fingerprint(digest: "hashlib._Hash", files: list[Path]) -> str:
    for path in files:
        # Reading all the weights once more would double the time of a start.
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return f"fp_{digest.hexdigest()[:16]}"
