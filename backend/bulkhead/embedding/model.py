"""A sentence-transformers model. That library runs its modules; we choose its inputs, and speed up its products."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from bulkhead.config.settings import Settings, read_text
from bulkhead.embedding.texts import TextReader
from bulkhead.errors import ConfigError, first_line
from bulkhead.model.batch import Floats
from bulkhead.model.cpu.library import libraries
from bulkhead.model.cpu.operations import Arena, PackedLinear
from bulkhead.model.linear import Linear, placeholder
from bulkhead.model.loading import choose_device
from bulkhead.system import usable_cores
from bulkhead_render.hub import model_folder
from bulkhead_render.inputs import as_object

log = logging.getLogger(__name__)

_CPU_TOKENS_PER_THREAD = 256
_GPU_TOKENS = 16384


class EmbeddingModel:
    def __init__(self, settings: Settings, device_id: int = 0) -> None:
        self._device = choose_device(settings, device_id)
        threads = settings.num_threads or usable_cores()
        torch.set_num_threads(threads)
        self._model = model = _load(settings, self._device)
        on_cpu = self._device.type == "cpu"
        if on_cpu and settings.kernels == "auto" and settings.dtype in ("auto", "float32") and libraries():
            _pack(model, threads, rounds=bool(settings.quantization))
        elif settings.quantization:
            log.info("%s is not quantised, since only the CPU kernels do that for an embedding model", settings.model)
        self.batch_tokens = settings.max_num_batched_tokens or (
            _CPU_TOKENS_PER_THREAD * threads if on_cpu else _GPU_TOKENS
        )
        tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        limit = min(filter(None, [model.max_seq_length, settings.max_model_len]))
        self.reader = TextReader(tokenizer, limit, model.prompts, model.prompts.get(model.default_prompt_name, ""))
        self._padding: int = model.tokenizer.pad_token_id or 0
        self.dimensions = self.embed([tokenizer.encode("a").ids], 0).shape[1]
        self.normalises = type(model[-1]).__name__ == "Normalize"

    @torch.inference_mode()
    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> Floats:
        """[texts, dimensions]"""
        lengths = np.array(list(map(len, texts)))
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(is_token.shape, self._padding)
        ids[is_token] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": is_token.astype(np.int64)}
        features = {name: torch.from_numpy(array).to(self._device) for name, array in inputs.items()}
        vectors = self._model(features | {"prompt_length": prompt_length})["sentence_embedding"]
        return vectors[:, : self._model.truncate_dim].float().cpu().numpy()


def _load(settings: Settings, device: torch.device) -> SentenceTransformer:
    name = settings.model
    if settings.world_size > 1:
        log.info("%s is an embedding model, so it is not shared among devices", name)
    transformers.logging.disable_progress_bar()
    try:
        folder = model_folder(name, settings.revision, weights=True)
        _check_kind(name, Path(folder))
        dtype = "float32" if settings.dtype == "auto" else settings.dtype
        model = SentenceTransformer(folder, device=str(device), local_files_only=True, model_kwargs={"dtype": dtype})
    except (OSError, ValueError, KeyError, RuntimeError, ImportError) as error:
        raise ConfigError(f"cannot load the embedding model {name!r}: {first_line(error)}") from error
    # Its own tokenising is not used, since that would open a text which looks like the address of an image.
    first = model[0]
    if list(getattr(first, "modality_config", ())) != ["text"] or first.processing_kwargs:
        raise ConfigError(f"cannot serve {name!r}: its first module is not a Transformer that takes plain text")
    return model.eval()


def _check_kind(name: str, folder: Path) -> None:
    """The library would give any other model a mean pooling that it was not trained with."""
    if not (folder / "modules.json").exists():
        raise ConfigError(f"{name!r} has no modules.json, so it is not in the format of sentence-transformers")
    config = folder / "config_sentence_transformers.json"
    kind = as_object(read_text(config), config.name).get("model_type") if config.exists() else None
    if kind not in (None, "SentenceTransformer"):
        raise ConfigError(f"cannot serve {name!r}: it is a {kind}, and only a SentenceTransformer gives embeddings")


def _pack(model: SentenceTransformer, threads: int, rounds: bool) -> None:
    library, arena = libraries()[0], Arena()
    library.call("set_threads", threads)
    torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the kernels need
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            vars(module)["forward"] = PackedLinear(library, arena, Linear(module.weight.data, module.bias, rounds))
            module.weight = torch.nn.Parameter(placeholder(module.weight.data), requires_grad=False)
