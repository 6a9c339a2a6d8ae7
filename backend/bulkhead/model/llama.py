"""The weights of a Llama-shaped decoder, with projections fused, for the runners that have their own layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bulkhead.model.attention import Variant
from bulkhead.model.linear import Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    variant: Variant
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


def is_llama_shaped(config: Any) -> bool:
    return config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"


def take_layers(model: Any) -> Iterator[Layer]:
    """Removes each layer from `model` as it goes, so that the weights are never held twice."""
    layers = model.model.layers
    while len(layers):
        layer = layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        # Qwen decides the window for each layer; Mistral's is in the config; Llama ignores one there.
        shared_window = model.config.sliding_window if model.config.model_type == "mistral" else None
        yield Layer(
            attention_norm=layer.input_layernorm.weight,
            qkv=Linear.fused(attention.q_proj, attention.k_proj, attention.v_proj),
            query_norm=attention.q_norm.weight if hasattr(attention, "q_norm") else None,
            key_norm=attention.k_norm.weight if hasattr(attention, "k_norm") else None,
            variant=Variant(attention.scaling, getattr(attention, "sliding_window", shared_window)),
            output=Linear.fused(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=Linear.fused(mlp.gate_proj, mlp.up_proj),
            down=Linear.fused(mlp.down_proj),
        )


def rotations(model: Any, context: int) -> torch.Tensor:
    """[context, head_size] in float32: each position's cosines, then its sines, from the model's own RoPE."""
    rotary = model.model.rotary_emb
    positions = torch.arange(context, device=rotary.inv_freq.device)
    cosines, sines = rotary(positions.float(), positions[None])
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)
