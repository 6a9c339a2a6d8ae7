"""The weights of a Llama-shaped decoder, with projections fused, for the runners that have their own layers."""

from dataclasses import dataclass
from typing import Any

import torch

from bulkhead.model.architecture import Architecture, AttentionLayer
from bulkhead.model.attention import Variant
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear, placeholder

_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3")
_MIXTURES = ("mixtral", "qwen3_moe", "granitemoe")


@dataclass(frozen=True)
class Router:
    matrix: Linear
    chosen: int
    normalises: bool
    """Whether the shares of the chosen experts add up to 1."""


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
    router: Router | None
    """With one, `gate_up` and `down` have a matrix for each expert."""


def is_llama_shaped(architecture: Architecture, layout: CacheLayout, with_variants: bool = False) -> bool:
    """The variants are mixtures, and Granite, which multiplies its embeddings, updates and logits by constants."""
    config = architecture.config.get_text_config()
    if architecture.is_head:
        return False
    if config is not architecture.config and not architecture.vision:  # a wrapper whose other layers we do not know
        return False
    is_variant = config.model_type in _MIXTURES or _is_dense_granite(architecture)
    if config.model_type not in _FAMILIES and not (with_variants and is_variant):
        return False
    if config.hidden_act != "silu" or architecture.rope_scaling:
        return False
    return len(layout.windows) == 1 and architecture.attention[0].head_size == layout.layers[0].shape.head_size


def _is_dense_granite(architecture: Architecture) -> bool:
    config = architecture.config
    if config.model_type == "granitemoehybrid":
        has_rope = config.position_embedding_type == "rope"
        return has_rope and not config.num_local_experts and not architecture.recurrent_modules
    return bool(config.model_type == "granite")


def mixture_of(layer: Any) -> Any:
    """The module that has its router and its experts, or None."""
    return next((module for module in layer.children() if hasattr(module, "experts")), None)


def mlp_names(layer: Any) -> tuple[tuple[str, ...], str]:
    """Within a dense layer: the projections that give the gates and then the ups, and the down projection."""
    if hasattr(layer, "shared_mlp"):
        return ("shared_mlp.input_linear",), "shared_mlp.output_linear"
    return ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"


def take_layer(layer: Any, shape: AttentionLayer) -> Layer:
    """Leaves placeholders for the projections in `layer`, so that the weights are never held twice."""
    attention, (gate_up, down, router) = layer.self_attn, _mlp(layer)
    taken = Layer(
        attention_norm=layer.input_layernorm.weight,
        qkv=Linear.fused(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=attention.q_norm.weight if hasattr(attention, "q_norm") else None,
        key_norm=attention.k_norm.weight if hasattr(attention, "k_norm") else None,
        rotates=bool(getattr(attention, "use_rope", True)),
        variant=Variant(attention.scaling, shape.window),
        output=Linear.fused(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=gate_up,
        down=down,
        router=router,
    )
    for parameter in layer.parameters():
        if parameter.ndim > 1:
            parameter.data = placeholder(parameter)
    return taken


def _mlp(layer: Any) -> tuple[Linear, Linear, Router | None]:
    if (mixture := mixture_of(layer)) is None:
        gate_up, down = mlp_names(layer)
        return Linear.fused(*map(layer.get_submodule, gate_up)), Linear.fused(layer.get_submodule(down)), None
    experts, gate = mixture.experts, mixture.router if hasattr(mixture, "router") else mixture.gate
    router = Router(Linear(gate.weight.data), gate.top_k, getattr(gate, "norm_topk_prob", True))
    return Linear(experts.gate_up_proj.data), Linear(experts.down_proj.data), router


def rotations(model: Any, context: int) -> torch.Tensor:
    """[context, head_size] in float32: each position's cosines, then its sines, from the model's own RoPE."""
    rotary = model.get_decoder().rotary_emb
    positions = torch.arange(context, device=rotary.inv_freq.device)
    cosines, sines = rotary(positions.float(), positions[None])
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)
