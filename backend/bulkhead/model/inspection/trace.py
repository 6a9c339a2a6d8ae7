"""Runs a skeleton once, and notes what its layers ask of the attention function, the mask and the cache."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from bulkhead.model.architecture import AttentionLayer, Latent
from bulkhead.model.generic.latent import is_latent
from bulkhead.model.inspection.skeleton import Skeleton

TOKENS = 11
"""A number that is no other dimension of any model."""

_IMPLEMENTATION = "bulkhead_trace"
_SERVED_OPTIONS = {"scaling", "softcap", "s_aux"}
# The mask says what the first two say, and the others do not change a result in inference.
_HARMLESS_OPTIONS = {"is_causal", "sliding_window", "dropout", "position_ids", "use_cache", "cache", "logits_to_keep"}


class UnsupportedError(Exception):
    """Its text completes "cannot serve NAME: "."""


class _Mask(NamedTuple):
    sees: Callable[..., torch.Tensor]
    local_size: int | None


_attend: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attend")
AttentionInterface.register(_IMPLEMENTATION, lambda *args, **options: (_attend.get()(*args, **options), None))
AttentionMaskInterface.register(
    _IMPLEMENTATION, lambda mask_function, local_size=None, **_: _Mask(mask_function, local_size)
)


class Trace(DynamicCache):
    def __init__(self, skeleton: Skeleton, context: int) -> None:
        model = skeleton.model
        super().__init__(config=model.config)
        self.attention: list[AttentionLayer] = []
        self.recurrent_modules: dict[str, None] = {}
        self._skeleton = skeleton
        self._context = context
        self._attending: set[str] = set()
        self._expansion: tuple[torch.Tensor, torch.Tensor] | None = None
        hooks = [
            module.register_forward_hook(self._check_shapes, with_kwargs=True, prepend=True)
            for module in model.modules()
        ]
        model.config._attn_implementation = _IMPLEMENTATION
        outer, positions = _attend.set(self._attend), torch.arange(TOKENS)[None]
        try:
            self.vocabulary: int = model(
                input_ids=positions, position_ids=positions, cache=self, use_cache=True
            ).logits.shape[-1]
        except (TypeError, AttributeError) as error:
            if _Mask.__name__ not in str(error):
                raise
            raise UnsupportedError("it computes with the attention mask, outside the attention interface") from None
        finally:
            _attend.reset(outer)
            for hook in hooks:
                hook.remove()

    @property
    def state_elements(self) -> int:
        kinds = (getattr(layer, kind, {}) for layer in self.layers for kind in ("conv_states", "recurrent_states"))
        return sum(state.numel() for states in kinds for state in states.values() if state is not None)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        """So that a mask can be asked about any position."""
        return self._context + 3, 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._expansion = keys, values
        return keys, values

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self.recurrent_modules[self._skeleton.running[-1]] = None
        return super().update_conv_state(*args, **kwargs)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self.recurrent_modules[self._skeleton.running[-1]] = None
        return super().update_recurrent_state(*args, **kwargs)

    def _check_shapes(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if (name := self._skeleton.running[-1]) not in self.recurrent_modules:
            return
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if isinstance(leaf, torch.Tensor)]
        nested = any(other.startswith(f"{name}.") for other in self.recurrent_modules)
        if nested or name in self._attending or any(tensor.shape[:2] != (1, TOKENS) for tensor in tensors):
            raise UnsupportedError(f"the state of its {type(module).__name__} cannot be kept for each sequence")

    def _attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> torch.Tensor:
        for name, option in options.items():
            if name not in _SERVED_OPTIONS | _HARMLESS_OPTIONS and option is not None and option is not False:
                raise UnsupportedError(f"its attention takes the option {name!r}, which is not supported")
        if not isinstance(attention_mask, _Mask):
            raise UnsupportedError("its attention has a mask of its own, or none, which is not supported")
        if query.shape[0] != 1 or query.shape[2] != TOKENS or key.shape[2] != TOKENS:
            raise UnsupportedError("its attention reads something other than the sequence's own tokens")
        self._attending.update(self._skeleton.running)
        heads, size = query.shape[1], max(key.shape[3], value.shape[3])
        window, chunk = _reach(attention_mask, self._context)
        latent = self._latent(module, key, value)
        self.attention.append(AttentionLayer(heads, key.shape[1], size, window, chunk, latent))
        return value.repeat_interleave(heads // value.shape[1], dim=1).transpose(1, 2).contiguous()

    def _latent(self, module: Any, key: torch.Tensor, value: torch.Tensor) -> Latent | None:
        """Where the keys and values are nothing but `kv_b_proj` of what the model would cache."""
        if not is_latent(module) or not self._expansion or self._expansion[0].shape[-1] != module.kv_b_proj.in_features:
            return None
        latents, rotary = self._expansion
        heads, plain_size = key.shape[1], key.shape[3] - rotary.shape[3]
        expanded = module.kv_b_proj(latents[:, 0]).unflatten(2, (heads, -1)).transpose(1, 2)
        keys = torch.cat([expanded[..., :plain_size], rotary.expand(-1, heads, -1, -1)], dim=-1)
        same = torch.equal(keys, key) and torch.equal(expanded[..., plain_size:], value)
        return Latent(self._skeleton.running[-1], latents.shape[-1] + rotary.shape[-1]) if same else None


def _reach(mask: _Mask, context: int) -> tuple[int | None, int | None]:
    """The window or the chunk that explains the mask."""
    size, zero = min(mask.local_size or context, context), torch.tensor(0)
    queries, keys = torch.tensor([[0], [1], [size - 1], [size], [size + 1]]), torch.arange(size + 3)[None]
    seen, causal = mask.sees(zero, zero, queries, keys), keys <= queries
    patterns = {
        (None, None): causal,
        (size, None): causal & (keys > queries - size),
        (None, size): causal & (keys // size == queries // size),
    }
    for reach, pattern in patterns.items():
        if bool((seen == pattern).all()):
            return reach
    if bool((seen & ~causal).any()):
        raise UnsupportedError("bidirectional attention is not supported")
    raise UnsupportedError("its attention mask is neither causal, nor a sliding window, nor chunked")
