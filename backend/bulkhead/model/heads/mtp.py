"""Multi-token prediction (arXiv 2412.19437): a layer that comes inside the model's own checkpoint.

It is built as a model of the same family with that one layer. Later guesses run the same layer again, as in vLLM.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from bulkhead.model.checkpoint import with_shared
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.quantisation.formats import Slices
from bulkhead.model.variants import variant_of

_NAMES = {
    # After the model's own layers, as in DeepSeek-V3 and GLM-4.5:
    r"model\.layers\.{after}\.(enorm|hnorm|eh_proj)\.": r"\1.",
    r"model\.layers\.{after}\.shared_head\.norm\.": "model.norm.",
    r"model\.layers\.{after}\.shared_head\.head\.": "lm_head.",
    r"model\.layers\.{after}\.embed_tokens\.": "model.embed_tokens.",
    r"model\.layers\.{after}\.": "model.layers.0.",
    # Qwen3-Next, Qwen3.5 and Mellum:
    r"mtp\.pre_fc_norm_embedding\.": "enorm.",
    r"mtp\.pre_fc_norm_hidden\.": "hnorm.",
    r"mtp\.fc\.": "eh_proj.",
    r"mtp\.(norm|layers\.0)\.": r"model.\1.",
    # ERNIE 4.5:
    r"model\.mtp_emb_norm\.0\.": "enorm.",
    r"model\.mtp_hidden_norm\.0\.": "hnorm.",
    r"model\.mtp_linear_proj\.0\.": "eh_proj.",
    r"model\.mtp_block\.0\.": "model.layers.0.",
}
"""How checkpoints begin the names of the layer's tensors, and how `mtp_class` does. The first that matches counts."""


def mtp_config(whole: Any) -> Any:
    config = copy.deepcopy(whole.get_text_config(decoder=True))
    config.dtype = config.dtype or whole.dtype
    if getattr(whole, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    config.num_mtp_layers = 1
    for kinds, usual in (("layer_types", "full_attention"), ("mlp_layer_types", "sparse")):
        if getattr(config, kinds, None):
            setattr(config, f"mtp_{kinds}", (getattr(config, f"mtp_{kinds}", None) or [usual])[:1])
    return config.get_mtp_config()


def mtp_class(config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError("its decoder does not run alone, as an MTP layer must")
    return variant_of(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], _MtpHead)


def mtp_tensors(stored: Slices, shared: Mapping[str, Any], layers: int) -> Slices:
    """Under the names of `mtp_class`, from the checkpoint of a model with that many layers."""
    patterns = {re.compile(pattern.format(after=layers)): name for pattern, name in _NAMES.items()}
    own = {}
    for key, tensor in stored.items():
        if found := next(filter(None, (pattern.match(key) for pattern in patterns)), None):
            own[found.expand(patterns[found.re]) + key[found.end() :]] = tensor
    if not any(key.startswith("eh_proj.") for key in own):
        raise UnsupportedError("its checkpoint has no MTP layer in a layout that docs/speculation.md lists")
    final_norm = {key: tensor for key, tensor in stored.items() if key.startswith("model.norm.")}
    return with_shared(own, {**shared, **final_norm})


class _MtpHead(torch.nn.Module):
    model: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, norm = config.hidden_size, type(self.model.norm)
        self.enorm, self.hnorm = norm(width, eps=config.rms_norm_eps), norm(width, eps=config.rms_norm_eps)
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)

    def project(self, features: torch.Tensor) -> torch.Tensor:
        """It reads the model's hidden state as it does its own."""
        return features

    def forward(self, input_ids: torch.Tensor, features: torch.Tensor | None = None, **options: Any) -> Any:
        embeddings = self.model.embed_tokens(input_ids)
        hidden = embeddings if features is None else features.to(embeddings.dtype)
        joined = torch.cat([self.enorm(embeddings), self.hnorm(hidden)], dim=-1)
        return super().forward(inputs_embeds=self.eh_proj(joined), **options)
