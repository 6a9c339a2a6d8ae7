"""What a model's layers need, as a run of its own code shows it. Nothing here depends on a model's name."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from bulkhead.model.parallel.ranks import ALONE, Ranks
from bulkhead.model.runner import RopeScaling

FINAL_HIDDEN = 1 << 20
"""Among taps: the hidden state after the final norm."""


class Latent(NamedTuple):
    """Keys and values that are expanded from one short vector for each token, as in DeepSeek."""

    module: str
    size: int
    """With the part of the key that all heads share."""


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    kv_heads: int
    head_size: int
    """The larger of the key's and the value's."""
    window: int | None = None
    chunk: int | None = None
    latent: Latent | None = None


class Vision(NamedTuple):
    decoder: str
    """The module's name. All that lies outside it and the head is the tower."""
    bidirectional_tokens: int

    def in_tower(self, module: str) -> bool:
        return not f"{module}.".startswith((f"{self.decoder}.", "lm_head."))


@dataclass(frozen=True)
class Architecture:
    config: Any
    model_class: Any
    vocabulary: int
    context: int
    attention: tuple[AttentionLayer, ...]
    """One for each call of the attention function, in the order of a forward pass."""
    recurrent_modules: tuple[str, ...]
    """Those that keep a convolution's or a recurrence's state."""
    state_elements: int
    """The size of one sequence's state, over all those modules."""
    stepwise: bool
    """Whether they go on from a state only token by token. The scan of transformers' Mamba 1 always starts anew."""
    rope_scaling: RopeScaling | None
    packable_modules: frozenset[str]
    """Linear layers, embeddings and experts whose weights are used in no other way, so that they can change format."""
    weights: int
    packable_weights: int
    active_weights: int
    """About how many weights a token passes through, without the embedding and the head."""
    vision: Vision | None = None
    has_other_parts: bool = False
    """Whether the checkpoint holds a multimodal model, of which only the decoder is loaded."""
    quantisation: dict[str, Any] | None = None
    """The checkpoint's `quantization_config`, which `config` lacks, so that transformers does not act on it."""
    ranks: Ranks = ALONE
    """With several, the heads and the counts of weights are those of this rank's share."""
    stage: range | None = None
    """The layers of this pipeline stage, which alone the other fields then describe."""
    taps: tuple[int, ...] = ()
    """The hidden states to hand on, in ascending order: each the input of that layer, or `FINAL_HIDDEN`.

    The number of layers stands for the output of the last.
    """
    earlier_taps: int = 0
    """How many the stages before this one have."""
    draft: "Architecture | None" = None
    """Of the smaller model or the head that drafts for this one."""
    head_tensors: Callable[[dict[str, Any], ExitStack], dict[str, Any]] | None = None
    """For a draft head: takes the tensors of its checkpoint, and returns those of `model_class`."""

    @property
    def layers(self) -> range:
        return self.stage or range(self.config.get_text_config(decoder=True).num_hidden_layers)

    @property
    def hidden_size(self) -> int:
        return int(self.config.get_text_config(decoder=True).hidden_size)

    @property
    def takes_features(self) -> bool:
        return self.is_head or self.layers.start > 0

    @property
    def is_head(self) -> bool:
        return self.head_tensors is not None

    def in_tower(self, module: str) -> bool:
        return self.vision is not None and self.vision.in_tower(module)

    @property
    def bidirectional_tokens(self) -> int:
        """How many of an image's tokens attend to each other."""
        return self.vision.bidirectional_tokens if self.vision else 0

    @property
    def attention_tokens(self) -> int:
        """The context length at which attention costs a token as much as the rest of the model does.

        A position takes two products for each head, at about half the speed of the dense ones.
        """
        per_position = 4 * sum(layer.heads * layer.head_size for layer in self.attention)
        return max(1, self.active_weights // max(1, per_position))
