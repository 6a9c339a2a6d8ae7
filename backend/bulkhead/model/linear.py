"""A linear layer's weights, in the format in which they are stored."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch.nn import functional


class WeightFormat(IntEnum):
    """The CPU kernels take these numbers."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2

    @classmethod
    def of(cls, dtype: torch.dtype) -> "WeightFormat":
        return {torch.float32: cls.FLOAT32, torch.bfloat16: cls.BFLOAT16, torch.float16: cls.FLOAT16}[dtype]


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None = None

    @classmethod
    def fused(cls, *modules: Any) -> "Linear":
        """One layer whose outputs are those of several `torch.nn.Linear`, side by side."""
        biases = [module.bias for module in modules if module.bias is not None]
        return cls(torch.cat([module.weight for module in modules]), torch.cat(biases) if biases else None)

    @property
    def format(self) -> WeightFormat:
        return WeightFormat.of(self.weight.dtype)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Through PyTorch's operators, on any device."""
        return functional.linear(inputs, self.weight, self.bias)
