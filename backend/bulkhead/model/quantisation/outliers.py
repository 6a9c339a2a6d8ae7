"""Finds the inputs of a matrix that are likely to be huge, without running the model.

A few activations of a first token are thousands of times the usual size. A model learns to give them tiny weights,
by which they show. Rounded beside the others, they would multiply the rounding's error by as much.
"""

import torch

_MOST = 4
"""As `MOST_OUTLIERS` in the kernels."""
_SAMPLED_ROWS = 64
_TINY = 0.3
"""An input's median weight, as a share of the usual one's."""


def outlier_inputs(weight: torch.Tensor) -> torch.Tensor:
    """[..., out, in] -> [..., count]. Each of several matrices gets as many as the one that has most."""
    sizes = weight[..., :: max(1, weight.shape[-2] // _SAMPLED_ROWS), :].float().abs().median(-2).values
    smallest = sizes.topk(min(_MOST, sizes.shape[-1]), largest=False)
    is_tiny = smallest.values < _TINY * sizes.median(-1, keepdim=True).values
    return smallest.indices[..., : int(is_tiny.sum(-1).max())]
