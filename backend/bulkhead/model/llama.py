"""The weights of a Llama-shaped decoder, with projections fused, for the runners that have their own layers."""

from dataclasses import dataclass
from typing import Any

import torch

from bulkhead.model.architecture import Architecture, AttentionLayer
from bulkhead.model.attention import Variant
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear, placeholder

_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3")


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    rotates: bool
    variant: Variant
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


def is_llama_shaped(architecture: Architecture, layout: CacheLayout) -> bool:
    config = architecture.config.get_text_config()
    if config is not architecture.config and not architecture.vision:  # a wrapper whose other layers we do not know
        return False
    if config.model_type not in _FAMILIES or config.hidden_act != "silu" or architecture.rope_scaling:
        return False
    return len(layout.windows) == 1 and architecture.attention[0].head_size == layout.layers[0].shape.head_size


def take_layer(layer: Any, shape: AttentionLayer) -> Layer:
    """Leaves placeholders for the projections in `layer`, so that the weights are never held twice."""
    attention, mlp = layer.self_attn, layer.mlp
    taken = Layer(
        attention_norm=layer.input_layernorm.weight,
        qkv=Linear.fused(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=attention.q_norm.weight if hasattr(attention, "q_norm") else None,
        key_norm=attention.k_norm.weight if hasattr(attention, "k_norm") else None,
        rotates=bool(getattr(attention, "use_rope", True)),
        variant=Variant(attention.scaling, shape.window),
        output=Linear.fused(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=Linear.fused(mlp.gate_proj, mlp.up_proj),
        down=Linear.fused(mlp.down_proj),
    )
    for parameter in layer.parameters():
        if parameter.ndim > 1:
            parameter.data = placeholder(parameter)
    return taken


def rotations(model: Any, context: int) -> torch.Tensor:
    """[context, head_size] in float32: each position's cosines, then its sines, from the model's own RoPE."""
    rotary = model.get_decoder().rotary_emb
    positions = torch.arange(context, device=rotary.inv_freq.device)
    cosines, sines = rotary(positions.float(), positions[None])
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)
