"""EAGLE-3 (arXiv 2503.01840), in the format of the `speculators` package."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from pydantic import BaseModel, Field

from bulkhead.model.checkpoint import with_shared
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.quantisation.formats import Slices
from bulkhead.model.variants import variant_of

_LAYER_FAMILIES = ("llama", "qwen3")


class EagleConfig(BaseModel):
    """What a head's `config.json` says of its computation."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: int = Field(32000, ge=1)
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def taps(self, layers: int) -> tuple[int, ...]:
        """For a model with that many layers."""
        taps = sorted(self.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
        if taps[0] < 0 or taps[-1] > layers or len(set(taps)) < len(taps):
            raise UnsupportedError(f"it reads the inputs of layers {taps}, but the model has {layers} layers")
        return tuple(taps)

    def layer_config(self) -> Any:
        options = self.transformer_layer_config | {"tie_word_embeddings": False}
        if (family := options.pop("model_type", "qwen3")) not in _LAYER_FAMILIES:
            raise UnsupportedError(f"its layers are of the type {family!r}, not {' or '.join(_LAYER_FAMILIES)}")
        return transformers.AutoConfig.for_model(family, **options)


def eagle_class(options: EagleConfig) -> Any:
    base = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(options.layer_config())]
    return variant_of(base, _EagleHead, options=options)


def eagle_tensors(own: Slices, shared: Mapping[str, Any]) -> Slices:
    """Under the names of `eagle_class`. A head may leave out the embedding and the head that it shares."""
    kept = (key for key in own if key not in ("d2t", "t2d") and not key.startswith("verifier_"))
    renamed = {re.sub(r"^(?=embed_tokens\.|layers\.|norm\.)", "model.", key): own[key] for key in kept}
    return with_shared(renamed, shared)


class _EagleHead(torch.nn.Module):
    options: EagleConfig
    model: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        options, width, norm = self.options, config.hidden_size, type(self.model.norm)
        taps = len(options.eagle_aux_hidden_state_layer_ids or ()) or 3
        self.fc = torch.nn.Linear(taps * width, width, bias=False)
        self.input_norm = norm(taps * width, config.rms_norm_eps) if options.norm_before_fc else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(norm(width, config.rms_norm_eps) for _ in range(taps) if options.fc_norm)
        self.lm_head = torch.nn.Linear(width, options.draft_vocab_size, bias=False)
        self.model.layers[0] = _FirstLayer(self.model.layers[0], config, options.norm_before_residual)

    def project(self, features: torch.Tensor) -> torch.Tensor:
        """From the model's tapped hidden states, side by side, to the width of the head's own."""
        features = self.input_norm(features)
        if self.fc_norm:
            parts = zip(self.fc_norm, features.chunk(len(self.fc_norm), dim=-1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], dim=-1)
        return self.fc(features)

    def forward(self, input_ids: torch.Tensor, features: torch.Tensor | None = None, **options: Any) -> Any:
        embeddings = self.model.embed_tokens(input_ids)
        hidden = embeddings if features is None else features.to(embeddings.dtype)
        return super().forward(inputs_embeds=torch.cat([embeddings, hidden], dim=-1), **options)


class _FirstLayer(torch.nn.Module):
    """Its attention reads the embedding beside the hidden state, and its residual is the hidden state alone."""

    def __init__(self, usual: Any, config: Any, norm_before_residual: bool) -> None:
        super().__init__()
        self.self_attn, self.mlp = usual.self_attn, usual.mlp
        self.input_layernorm, self.post_attention_layernorm = usual.input_layernorm, usual.post_attention_layernorm
        self.hidden_norm = type(usual.input_layernorm)(config.hidden_size, config.rms_norm_eps)
        self._norm_before_residual = norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, torch.nn.Linear(2 * config.hidden_size, outputs, config.attention_bias))

    def forward(self, hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
        embeddings, hidden = hidden_states.chunk(2, dim=-1)
        normed = self.hidden_norm(hidden)
        attended, _ = self.self_attn(torch.cat([self.input_layernorm(embeddings), normed], dim=-1), **options)
        hidden = attended + (normed if self._norm_before_residual else hidden)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
