"""One forward pass of a transformers model, with many sequences laid end to end as if they were one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface, DynamicCache

from bulkhead.model.adapters.hooks import AdapterHooks
from bulkhead.model.architecture import Architecture
from bulkhead.model.attention import PagedCache, Variant
from bulkhead.model.batch import Batch
from bulkhead.model.generic.inputs import InputTensors
from bulkhead.model.generic.recurrent import RecurrentLayers
from bulkhead.model.generic.rope import PerSequenceRope
from bulkhead.model.generic.taps import Taps
from bulkhead.model.vision.decoder import ImageInputs, rope_positions

Feed = Callable[[Batch, torch.Tensor], None]
"""Writes the tokens that the previous step sampled into a batch's tokens on the device."""

_IMPLEMENTATION = "bulkhead"
# Not a keyword argument, since some models do not pass those on to their attention.
_attend: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attend")
AttentionInterface.register(_IMPLEMENTATION, lambda *args, **options: (_attend.get()(*args, **options), None))


class Results(NamedTuple):
    logits: torch.Tensor  # [batch.with_logits, vocabulary]
    hidden: torch.Tensor  # [batch.hidden, hidden size]
    tapped: list[torch.Tensor]  # each [tokens, hidden size]


class StepInputs(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    position_ids: torch.Tensor
    features: torch.Tensor | None


class FlatForward:
    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        cache: PagedCache,
        device: torch.device,
        adapters: AdapterHooks | None = None,
        states: int = 0,
    ) -> None:
        """`states`: how many recurrent states may exist at once."""
        self.cache = cache
        self.adapters = adapters
        self._model = model
        self._is_head = architecture.is_head
        self._device = device
        self._inputs = InputTensors(device)
        self._recurrent = RecurrentLayers(model, architecture, self._inputs, states)
        self._rope = PerSequenceRope(model, architecture.rope_scaling, self._inputs)
        self._positions = _PositionsCache(config=model.config)
        self._images = ImageInputs(model.get_decoder()) if architecture.vision else None
        self._taps = Taps(model, architecture.taps)
        self._layer = 0
        model.config._attn_implementation = _IMPLEMENTATION

    def detach(self) -> None:
        """Give the model's modules their own `forward` back."""
        for module in (*self._recurrent.modules, *self._rope.modules):
            del module.forward
        for hook in (*self._taps.hooks, *([self._images.hook] if self._images else [])):
            hook.remove()

    @torch.inference_mode()
    def __call__(self, batch: Batch, feed: Feed | None = None) -> Results:
        distinct, rows = np.unique(batch.with_logits, return_inverse=True)
        inputs = self.begin(batch, feed)
        kept = self._inputs.indices("kept", distinct)
        output, tapped = self.run(inputs, logits_to_keep=kept, output_hidden_states=bool(len(batch.hidden)))
        logits = output.logits[0]
        if len(logits) != len(kept):  # some models ignore `logits_to_keep`
            logits = logits[kept]
        if len(batch.scored):
            logits = logits[rows]
        hidden = output.hidden_states[-1][0, batch.hidden] if len(batch.hidden) else torch.empty(0, 0)
        return Results(logits, hidden, tapped)

    def can_pad(self, batch: Batch) -> bool:
        """Whether `run` does the same operations for this batch as for any other of its bucket."""
        has_images = self._images is not None and (bool(batch.image_rows()) or rope_positions(batch).ndim > 1)
        return not (len(batch.hidden) or has_images) and self._recurrent.can_pad(batch)

    def begin(self, batch: Batch, feed: Feed | None, bucket: int | None = None) -> StepInputs:
        """All of a pass's work on the host. A batch is padded only after one pass that was not."""
        inputs, features = self._inputs, batch.features
        inputs.bucket = bucket
        tokens, positions = inputs.indices("tokens", batch.tokens), inputs.indices("positions", batch.positions)
        if feed:
            feed(batch, tokens)
        position_ids = positions[None]
        if self._images:
            self._images.begin(batch)
            position_ids = inputs.indices("position_ids", rope_positions(batch)).unsqueeze(-2)
        if features is not None:
            if self._is_head and not batch.features_are_own:
                features = self._model.project(features.to(self._model.model.norm.weight.dtype))
            features = inputs.rows("features", features.float())[None]
        self.cache.begin(batch, bucket)
        self._recurrent.begin(batch)
        self._rope.begin(batch, position_ids)
        if self.adapters:
            self.adapters.begin(batch, bucket)
        return StepInputs(tokens, positions, position_ids, features)

    def run(self, inputs: StepInputs, **options: Any) -> tuple[Any, list[torch.Tensor]]:
        """The model's output, and its tapped hidden states."""
        tokens, positions = inputs.tokens, inputs.positions
        self._positions.offsets = positions - torch.arange(len(positions), device=self._device)
        self._layer = 0
        if inputs.features is not None:
            options["features"] = inputs.features
        # Without a mask, some models take the positions for packed sequences. With one, a hybrid reads it on the host.
        mask = None if self._recurrent.modules else torch.ones_like(tokens)[None]
        outer = _attend.set(self._attend)
        try:
            # Through the causal-LM wrapper, not lm_head, so that a family's logit scaling and capping apply.
            output = self._model(
                input_ids=tokens[None],
                attention_mask=mask,
                position_ids=inputs.position_ids,
                cache=self._positions,
                use_cache=True,
                **options,
            )
        finally:
            _attend.reset(outer)
        if self.adapters:
            self.adapters.finish()
        return output, self._taps.take()

    def _attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **_: Any,  # the trace has refused any other option that matters
    ) -> torch.Tensor:
        index, self._layer = self._layer, self._layer + 1
        shape = self.cache.layout.layers[index].shape
        # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
        queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        variant = Variant(scaling or queries.shape[2] ** -0.5, shape.window, softcap, s_aux, shape.chunk)
        if shape.latent:
            queries = module.absorbed.project_queries(queries)
        padded = (_padded(tensor, shape.head_size) for tensor in (queries, keys, values))
        attended = self.cache.attend(index, next(padded), next(padded), next(padded), variant)[..., : values.shape[2]]
        if shape.latent:
            attended = module.absorbed.project_outputs(attended)
        return attended[None].contiguous()


def _padded(heads: torch.Tensor, size: int) -> torch.Tensor:
    return heads if heads.shape[2] == size else functional.pad(heads, (0, size - heads.shape[2]))


class _PositionsCache(DynamicCache):
    """It stores nothing. Code that counts positions as `arange(tokens) + cache.get_seq_length()` gets the true ones."""

    offsets: torch.Tensor

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self.offsets
