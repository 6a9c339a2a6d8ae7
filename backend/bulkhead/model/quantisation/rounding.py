"""Rounds a matrix to 8 or 4 bits, with a scale for each group."""

import torch

from bulkhead.model.quantisation.matrix import CODE_OFFSET, Quantised, in_groups, two_in_a_byte

LEVELS = (-127, -102, -82, -65, -50, -36, -23, -11, 0, 12, 25, 39, 54, 71, 90, 114)
"""The levels of 4 bits lie closer together near 0, where most weights are.

One of them must be 0: a model silences its largest activations with weights near 0, which any other level amplifies.
"""
_EXTREMES = (-127, -140, 114)
"""Where a group's extreme weight is tried. The scale with the least squared error is kept."""
_CHUNK_WEIGHTS = 1 << 17
"""Their temporaries stay in the processor's cache."""


def quantise(weight: torch.Tensor, bits: int) -> Quantised:
    rows = weight.flatten(0, -2)
    step = max(1, (_CHUNK_WEIGHTS if weight.device.type == "cpu" else _CHUNK_WEIGHTS << 7) // rows.shape[1])
    rounded = _Nearest(weight.device).round if bits == 4 else _round_to_bytes
    codes, scales = zip(*(rounded(in_groups(chunk.float())) for chunk in rows.split(step)), strict=True)
    return Quantised(tuple(weight.shape), torch.cat(codes), torch.cat(scales), levels=LEVELS if bits == 4 else None)


def _round_to_bytes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = (groups.abs().amax(-1) / 127).half()
    levels = (groups * _inverse(scales.float())).round_().clamp_(-127, 127)
    return levels.add_(CODE_OFFSET).to(torch.uint8), scales


class _Nearest:
    def __init__(self, device: torch.device) -> None:
        levels = torch.tensor(LEVELS, dtype=torch.float32, device=device)
        # Each midpoint is a multiple of a half, so the level nearest to a value follows from its number of halves.
        halves = torch.arange(512, device=device) / 2 - CODE_OFFSET + 0.25
        indices = torch.bucketize(halves, (levels[1:] + levels[:-1]) / 2)
        self._indices, self._levels = indices.to(torch.uint8), levels[indices]

    def round(self, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        highest, lowest = groups.amax(-1), groups.amin(-1)
        inverse = _inverse(torch.where(highest > -lowest, highest, lowest))
        factors, scales, gains = [], [], []
        for extreme in _EXTREMES:
            levels = _look_up(self._levels, groups, inverse * extreme)
            product, square = (levels * groups).sum(-1), levels.square_().sum(-1).clamp_(min=1)
            factors.append(inverse[..., 0] * extreme)
            scales.append(product / square)
            gains.append(product * scales[-1])
        best = torch.stack(gains).max(0, keepdim=True).indices
        factor, scale = (torch.stack(each).gather(0, best)[0] for each in (factors, scales))
        return two_in_a_byte(_look_up(self._indices, groups, factor[..., None])), scale.half()


def _look_up(table: torch.Tensor, groups: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    halves = (groups * (2 * factors)).add_(2 * CODE_OFFSET).int().clamp_(0, len(table) - 1)
    return table.index_select(0, halves.flatten()).view(groups.shape)


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales.abs() > 1e-30, 1 / scales, 0)[..., None]
