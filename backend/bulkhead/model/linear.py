"""A linear layer's weights, in the format in which they are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, Protocol

import torch
from torch.nn import functional

from bulkhead.model.quantisation.matrix import Quantised

GroupedLinear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes [rows, in] and int32 [groups + 1]: rows starts[g] to starts[g + 1] go through the matrix of group g.

The results of any later rows are undefined.
"""


class WeightFormat(IntEnum):
    """The CPU kernels take these numbers."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4
    ROTATED_INT8 = 5

    @classmethod
    def of(cls, dtype: torch.dtype) -> "WeightFormat":
        return {torch.float32: cls.FLOAT32, torch.bfloat16: cls.BFLOAT16, torch.float16: cls.FLOAT16}[dtype]


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor | Quantised  # [out, in], or [groups, out, in]
    bias: torch.Tensor | None = None
    to_round: bool = False
    """Whether the CPU kernels are to round the weight to 8 bits as they pack it, in their own way."""

    @classmethod
    def fused(cls, *modules: Any) -> "Linear":
        """One layer whose outputs are those of several `torch.nn.Linear`, side by side."""
        biases = [module.bias for module in modules if module.bias is not None]
        return cls(torch.cat([module.weight for module in modules]), torch.cat(biases) if biases else None)

    @property
    def tensor(self) -> torch.Tensor:
        """The weight, of a layer that is not quantised."""
        assert isinstance(self.weight, torch.Tensor)
        return self.weight

    @property
    def format(self) -> WeightFormat:
        if isinstance(self.weight, Quantised):
            return WeightFormat.INT4 if self.weight.levels else WeightFormat.INT8
        return WeightFormat.ROTATED_INT8 if self.to_round else WeightFormat.of(self.weight.dtype)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Through PyTorch's operators, on any device."""
        return functional.linear(inputs, self.tensor, self.bias)


class Role(Enum):
    """How much rounding a matrix can take."""

    LAYER = auto()
    ATTENTION_INPUT = auto()
    """The projections to queries, keys and values."""
    VOCABULARY = auto()
    """The embedding and the head."""
    TOWER = auto()
    SENSITIVE = auto()
    """A mixture's router, and a latent's expansion."""


class Packed(Protocol):
    """A `Linear` in the form in which it runs."""

    def __call__(self, inputs: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        """With `starts`, it is a `GroupedLinear`."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Look up rows of the matrix, as an embedding does."""


def placeholder(like: torch.Tensor, value: float = torch.nan, device: str | None = None) -> torch.Tensor:
    """A tensor of that shape and dtype which takes no memory."""
    return torch.full((1,), value, dtype=like.dtype, device=device or like.device).expand(like.shape)


def is_placeholder(tensor: torch.Tensor) -> bool:
    strides = (stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return tensor.ndim > 1 and not any(strides)
