"""Loads a checkpoint a layer at a time, so that each can be packed or moved to its device before the next is read."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.nn.modules import module as modules

from bulkhead.errors import LOAD_PROGRESS_PREFIX, ConfigError, first_line
from bulkhead.model import checkpoint
from bulkhead.model.architecture import Architecture
from bulkhead.model.quantisation.formats import take_matrices
from bulkhead.model.quantisation.references import References
from bulkhead.system import return_freed_memory
from bulkhead_render.hub import model_folder

log = logging.getLogger(__name__)

PrepareLayer = Callable[[str, Any], None]
"""Takes a layer's name and its module. It may replace the parameters' data, but not the modules."""

_PROGRESS_SECONDS = 2


def load_model(
    name: str,
    revision: str | None,
    architecture: Architecture,
    dtype: torch.dtype,
    prepare: PrepareLayer,
    references: References,
    files: ExitStack,
) -> Any:
    """Calls `prepare` once for each of `layers_of(model)`. Quantised matrices are left as `references` into `files`."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or threads would read the whole checkpoint ahead
    transformers.logging.disable_progress_bar()
    watcher = _LayerWatcher(architecture.model_class, prepare)
    try:
        with ExitStack() as stack:
            folder = model_folder(name, revision, weights=True)
            tensors = checkpoint.open_tensors(folder, files)
            if architecture.head_tensors:
                if tensors is None:
                    raise ValueError("a draft head must be in safetensors files")
                tensors = architecture.head_tensors(tensors, files)
            if tensors and architecture.has_other_parts:
                tensors = checkpoint.decoder_names(tensors)
            if architecture.quantisation:
                if tensors is None:
                    raise ValueError("a quantised checkpoint must be in safetensors files")
                for matrix in list(take_matrices(architecture.quantisation, tensors)):
                    tensors[matrix.key] = references.stand_in(matrix, dtype)
            biases = {key: tensor for key, tensor in (tensors or {}).items() if key.endswith(".bias")}
            if tensors:
                checkpoint.stack_experts(tensors, architecture)
            stack.enter_context(modules.register_module_module_registration_hook(watcher.on_module))
            stack.enter_context(modules.register_module_parameter_registration_hook(watcher.on_parameter))
            model, report = architecture.model_class.from_pretrained(
                None if tensors else folder,
                state_dict=tensors,
                config=architecture.config,
                dtype=dtype,
                attn_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ConfigError(f"cannot load the weights of {name!r}: {first_line(error)}") from error
    _check(name, report)
    if needed := checkpoint.needed_tensors(report["unexpected_keys"], model, architecture, biases):
        raise ConfigError(
            f"cannot serve {name!r}: the model's code has no use for {needed[0]} of its checkpoint "
            f"({len(needed)} tensors in all), so its answers would not be those of the model that was saved"
        )
    watcher.prepare_loaded()
    return model.eval().requires_grad_(False)


def layers_of(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The members of the outermost lists of modules, without those that belong to another pipeline stage."""
    for name, child in module.named_children():
        if not isinstance(module, torch.nn.ModuleList):
            yield from layers_of(child, f"{prefix}{name}.")
        elif not hasattr(child, "is_absent"):
            yield prefix + name, child


def _check(name: str, report: dict[str, Any]) -> None:
    """transformers fills in random numbers where a checkpoint does not suit its config."""
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"cannot serve {name!r}: its checkpoint lacks {missing[0]} ({len(missing)} tensors in all)")
    for key, stored, expected in sorted(report["mismatched_keys"]):
        raise ConfigError(
            f"cannot serve {name!r}: {key} has the shape {list(stored)}, but its config says {list(expected)}"
        )


class _LayerWatcher:
    """transformers builds a model without weights, and then sets its parameters one by one, in the order of layers."""

    def __init__(self, model_class: Any, prepare: PrepareLayer) -> None:
        self._model_class = model_class
        self._prepare = prepare
        self._model: Any = None
        self._waiting: dict[str, Any] | None = None
        self._layer_of: dict[Any, str] = {}
        self._current: str | None = None
        self._done = 0
        self._reported = time.monotonic()

    def on_module(self, parent: Any, *_: Any) -> None:
        if self._model is None and isinstance(parent, self._model_class):
            self._model = parent

    def on_parameter(self, module: Any, name: str, parameter: torch.Tensor) -> None:
        if not getattr(parameter, "_is_hf_initialized", False):  # the model is still being built
            return
        waiting = self._layers()
        last, self._current = self._current, self._layer_of.get(module)
        if last and last != self._current and last in waiting and _is_loaded(waiting[last]):
            self._finish(last)

    def prepare_loaded(self) -> None:
        for name in list(self._layers()):
            self._finish(name)

    def _layers(self) -> dict[str, Any]:
        if self._waiting is None:
            self._waiting = dict(layers_of(self._model))
            self._layer_of = {module: name for name, layer in self._waiting.items() for module in layer.modules()}
        return self._waiting

    def _finish(self, name: str) -> None:
        self._prepare(name, self._layers().pop(name).requires_grad_(False))
        return_freed_memory()
        self._done += 1
        if time.monotonic() > self._reported + _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            log.info("%s%d of %d layers", LOAD_PROGRESS_PREFIX, self._done, self._done + len(self._layers()))


def _is_loaded(layer: Any) -> bool:
    return not any(tensor.is_meta for tensor in layer.state_dict().values())
