"""Puts packed matrices in place of those in transformers' modules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from bulkhead.model.architecture import Architecture
from bulkhead.model.generic import experts, latent
from bulkhead.model.linear import Linear, Packed, Role, is_placeholder, placeholder
from bulkhead.model.quantisation.quantiser import Quantiser

_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "c_attn")


@dataclass(eq=False)
class PackedWeight:
    """In place of a module's `weight`, for the three functions that the trace has seen it go into."""

    packed: Packed
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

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
    def __init__(
        self,
        architecture: Architecture,
        quantiser: Quantiser,
        pack: Callable[[Linear], Packed],
        dtype: torch.dtype,
        keeps_latents: bool,
    ) -> None:
        """`dtype` is that of the activations."""
        self._architecture = architecture
        self._packable = set(architecture.packable_modules)
        self._latent = {layer.latent.module for layer in architecture.attention if layer.latent and keeps_latents}
        self._quantiser = quantiser
        self._pack = pack
        self._dtype = dtype
        self._packed: dict[torch.Tensor, PackedWeight] = {}  # by parameter, so that tied weights are packed once

    def prepare(self, prefix: str, layer: Any) -> None:
        for name, module in layer.named_modules(prefix=prefix):
            if name in self._latent:
                self._latent.remove(name)
                self._expand(module.kv_b_proj)
                latent.absorb(module, partial(self._packed_as, Role.SENSITIVE))
                _release(module.kv_b_proj.weight)
            if name not in self._packable:
                self._expand(module)
                continue
            self._packable.remove(name)
            if experts.is_experts(module):
                module.forward = experts.GroupedExperts(module, partial(self._packed_as, Role.LAYER))
                for projection in experts.projection_names(module):
                    _release(getattr(module, projection))
            elif not is_placeholder(weight := module.weight):
                matrix = Linear(weight.T if isinstance(module, Conv1D) else weight)
                packed = self._packed_as(self._role(name, module), matrix)
                self._packed[weight] = PackedWeight(packed, weight.shape, self._dtype, weight.device)
                _release(weight)

    def finish(self, model: Any) -> None:
        self.prepare("", model)
        for module in model.modules():
            if (weight := module._parameters.get("weight")) in self._packed:
                del module.weight
                module.weight = self._packed[weight]
        for tensor in (*model.parameters(), *model.buffers()) if self._dtype == torch.float32 else ():
            if tensor.is_floating_point() and not is_placeholder(tensor):
                tensor.data = tensor.data.float()

    def _packed_as(self, role: Role, layer: Linear) -> Packed:
        return self._pack(self._quantiser(layer, role))

    def _role(self, name: str, module: Any) -> Role:
        if self._architecture.in_tower(name):
            return Role.TOWER
        if name.endswith(("gate", "router")) or ".router." in name:
            return Role.SENSITIVE
        if name.endswith(_ATTENTION_INPUTS):
            return Role.ATTENTION_INPUT
        return Role.VOCABULARY if isinstance(module, torch.nn.Embedding) or name.endswith("lm_head") else Role.LAYER

    def _expand(self, module: Any) -> None:
        """A matrix that the model's code uses in its own way cannot stay quantised."""
        references = self._quantiser.references
        for parameter in module.parameters(recurse=False):
            if not is_placeholder(parameter) and references.are_in(parameter):
                parameter.data = references.dense(parameter.data)


def _release(parameter: torch.Tensor) -> None:
    parameter.data = placeholder(parameter)
