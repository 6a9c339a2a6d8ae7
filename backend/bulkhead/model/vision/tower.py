"""transformers' own vision tower, with its products cut into pieces between which the engine can step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import ImageFeatures, Ints
from bulkhead.protocol.prompt import TokenPrompt

AttendTo = Callable[[torch.Tensor, torch.Tensor, float], Callable[[torch.Tensor], torch.Tensor]]
"""From keys, values and a scale to what attends to them all. Every tensor is [tokens, heads, head_size]."""

_IMPLEMENTATION = "bulkhead_vision"
_PIECES_IN_A_STEP = 6
_LEAST_ROWS = 48

_running: ContextVar[tuple["VisionTower", Callable[[float], None]]] = ContextVar("running")
AttentionInterface.register(
    _IMPLEMENTATION, lambda *args, **options: (_running.get()[0].attend(*args, **options), None)
)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)


def torch_attention(keys: torch.Tensor, values: torch.Tensor, scale: float) -> Callable[[torch.Tensor], torch.Tensor]:
    def attend(queries: torch.Tensor) -> torch.Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
        return functional.scaled_dot_product_attention(query, key, value, scale=scale)[0].transpose(0, 1)

    return attend


class VisionTower:
    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        batch_tokens: int,
        attend_to: AttendTo = torch_attention,
        on_device: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._model = model.model
        self._attend_to = attend_to
        self._on_device = on_device
        self._products_per_token = architecture.active_weights
        self._piece_tokens = batch_tokens / _PIECES_IN_A_STEP
        model.config.vision_config._attn_implementation = _IMPLEMENTATION
        for name, module in model.named_modules():
            if architecture.in_tower(name) and type(module) in (torch.nn.Linear, torch.nn.Conv3d):
                module.forward = partial(self._project, module, module.forward)
            elif architecture.in_tower(name) and type(module) is torch.nn.Conv2d:
                # Its output is then transposed to one row for each patch. Later layers would inherit the strides.
                module.register_forward_hook(lambda _, __, out: out.contiguous(memory_format=torch.channels_last))

    def encode(self, inputs: Mapping[str, np.ndarray], pace: Callable[[float], None]) -> ImageFeatures:
        """[tokens, layers, hidden]. The first layer is the embedding; any others are added after the first layers."""
        outer = _running.set((self, pace))
        try:
            with torch.inference_mode(), self._on_device():
                return torch.cat([self._encode(tile) for tile in _tiles(inputs)])
        finally:
            _running.reset(outer)

    def positions(self, prompt: TokenPrompt) -> Ints | None:
        if not hasattr(self._model, "get_rope_index"):
            return None
        ids = torch.tensor([prompt.token_ids])
        is_image = ids == self._model.config.image_token_id
        if any(first.runs[-1].stop == second.runs[0].start for first, second in pairwise(prompt.images)):
            raise ValueError("two images need a token between them")
        grids = torch.tensor([image.grid for image in prompt.images])
        positions, _ = self._model.get_rope_index(ids, mm_token_type_ids=is_image.int(), image_grid_thw=grids)
        return np.array(positions[:, 0], dtype=np.int32)

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scaling: float | None = None,
        **_: Any,
    ) -> torch.Tensor:
        if attention_mask is not None or len(query) != 1:
            raise NotImplementedError("the tower takes one tile at a time, with no padding")
        queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        attend = self._attend_to(keys, values, scaling or queries.shape[2] ** -0.5)
        return self._in_pieces(attend, queries, 2 * keys.numel())[None]

    def _encode(self, tile: Mapping[str, np.ndarray]) -> torch.Tensor:
        tensors = {name: torch.from_numpy(array).to(self._model.device) for name, array in tile.items()}
        output = self._model.get_image_features(**tensors, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([layer[0] for layer in layers], dim=1)

    def _project(self, module: Any, forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        if isinstance(module, torch.nn.Conv3d):  # whose rows are patches
            return self._in_pieces(forward, x, module.weight.numel())
        rows = self._in_pieces(forward, x.reshape(-1, x.shape[-1]), module.in_features * module.out_features)
        return rows.view(*x.shape[:-1], -1)

    def _in_pieces(
        self, run: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor, products: int
    ) -> torch.Tensor:
        """`products` are those of each row."""
        pace, cost, results = _running.get()[1], products / self._products_per_token, []
        for piece in rows.split(max(_LEAST_ROWS, int(self._piece_tokens / cost))):
            pace(len(piece) * cost)
            results.append(run(piece))
        return results[0] if len(results) == 1 else torch.cat(results)


def _tiles(inputs: Mapping[str, np.ndarray]) -> Iterator[Mapping[str, np.ndarray]]:
    """Those that do not see each other. Pixels are [patches, values], or [..., tiles, channels, height, width]."""
    if (axis := inputs["pixel_values"].ndim - 4) < 0:
        yield inputs
        return
    for index in range(inputs["pixel_values"].shape[axis]):
        yield {name: array.take([index], axis) for name, array in inputs.items()}
