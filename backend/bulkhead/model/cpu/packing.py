"""Puts the native kernels under transformers' model code: weights keep their dtype, and activations are float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from bulkhead.model.architecture import Architecture
from bulkhead.model.cpu.operations import PackedLinear
from bulkhead.model.generic import experts, latent
from bulkhead.model.linear import Linear, is_placeholder, placeholder


class PackedWeight:
    """In place of a module's `weight`, for the three functions that the trace has seen it go into."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, packed: PackedLinear, shape: torch.Size) -> None:
        self.packed = packed
        self.shape = shape

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding:
            return args[1].packed.rows(args[0])
        if function is torch.addmm:
            return args[2].packed(args[1]) + args[0]
        if function is not functional.linear:
            return NotImplemented
        bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        return args[1].packed(args[0]) if bias is None else args[1].packed(args[0]).add_(bias)


class Packer:
    def __init__(self, architecture: Architecture, pack: Callable[[Linear], PackedLinear]) -> None:
        self._packable = set(architecture.packable_modules)
        self._latent = {layer.latent.module for layer in architecture.attention if layer.latent}
        self._pack = pack
        self._packed: dict[torch.Tensor, PackedWeight] = {}  # by parameter, so that tied weights are packed once

    def prepare(self, prefix: str, layer: Any) -> None:
        for name, module in layer.named_modules(prefix=prefix):
            if name in self._latent:
                self._latent.remove(name)
                latent.absorb(module, self._pack)
                _release(module.kv_b_proj.weight)
            if name not in self._packable:
                continue
            self._packable.remove(name)
            if experts.is_experts(module):
                module.forward = experts.GroupedExperts(module, self._pack)
                for projection in experts.projection_names(module):
                    _release(getattr(module, projection))
            elif not is_placeholder(weight := module.weight):
                packed = self._pack(Linear(weight.T if isinstance(module, Conv1D) else weight))
                self._packed[weight] = PackedWeight(packed, weight.shape)
                _release(weight)

    def finish(self, model: Any) -> None:
        self.prepare("", model)
        for module in model.modules():
            if (weight := module._parameters.get("weight")) in self._packed:
                del module.weight
                module.weight = self._packed[weight]
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and not is_placeholder(tensor):
                tensor.data = tensor.data.float()


def _release(parameter: torch.Tensor) -> None:
    parameter.data = placeholder(parameter)
