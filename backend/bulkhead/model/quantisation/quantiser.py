"""Decides the form in which each of a model's matrices is held."""

from dataclasses import replace

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.architecture import Architecture
from bulkhead.model.linear import Linear, Role
from bulkhead.model.quantisation.formats import stored_bits
from bulkhead.model.quantisation.matrix import GROUP
from bulkhead.model.quantisation.outliers import outlier_inputs
from bulkhead.model.quantisation.references import References
from bulkhead.model.quantisation.rounding import quantise

_SHARE_AT_8_BITS = 1 / 3
"""Of the weights that a token passes through, under `int4`. It is so in SmolLM2."""


class Quantiser:
    def __init__(self, settings: Settings, architecture: Architecture, for_cpu_kernels: bool = False) -> None:
        self._for_cpu_kernels = for_cpu_kernels
        self.references = References(architecture.ranks)
        self._architecture = architecture
        self._bits = {"int8": 8, "int4": 4}.get(settings.quantization or "", 0)
        if settings.quantization and not self._bits and not architecture.quantisation:
            raise ConfigError(
                f"quantization is {settings.quantization!r}, but {settings.model!r} is not a quantised checkpoint; "
                "to quantise it at load, use int8 or int4"
            )
        self._stored_bits = stored_bits(architecture.quantisation) if architecture.quantisation else 0

    @property
    def bits(self) -> int:
        """Of most weights; 0 if none is quantised."""
        return self._stored_bits or self._bits

    def __call__(self, layer: Linear, role: Role) -> Linear:
        """What a checkpoint has quantised stays as it is, but for FP8 on the CPU kernels, which multiply integers."""
        if self.references.are_in(layer.tensor):
            stored = self.references.quantised(layer.tensor)
            return replace(
                layer, weight=quantise(stored.dense(), 8) if stored.is_float8 and self._for_cpu_kernels else stored
            )
        if not self._bits or role is Role.SENSITIVE or (role is Role.TOWER and not self._for_cpu_kernels):
            return layer
        bits = 8 if self._bits == 8 or _needs_8_bits(layer.tensor, role) else 4
        if bits == 8 and self._for_cpu_kernels:
            return replace(layer, to_round=True)
        return replace(layer, weight=quantise(layer.tensor, bits))

    def packed_bytes(self, dtype: torch.dtype) -> int:
        """About what the packable weights will take."""
        architecture = self._architecture
        if not self.bits:
            return architecture.packable_weights * dtype.itemsize
        scale = 2 / GROUP
        vocabulary = architecture.vocabulary * architecture.config.get_text_config(decoder=True).hidden_size
        others = max(0, architecture.packable_weights - vocabulary)
        size = others * (self.bits / 8 + scale) + vocabulary * (1 + scale if self._bits else dtype.itemsize)
        kept_at_8_bits = _SHARE_AT_8_BITS * architecture.active_weights if self.bits == self._bits == 4 else 0
        return round(size + kept_at_8_bits / 2)


def _needs_8_bits(weight: torch.Tensor, role: Role) -> bool:
    """Most of the harm of 4 bits is done in attention's scores, and in the layers that make or cancel outliers."""
    return role is not Role.LAYER or (weight.ndim == 2 and len(outlier_inputs(weight)) > 1)
