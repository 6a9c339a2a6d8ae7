"""Loading a transformers checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from bulkhead.errors import ConfigError, first_line
from bulkhead.model.attention import IMPLEMENTATION
from bulkhead.model.support import check_support
from bulkhead.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True)
class ModelDimensions:
    vocabulary: int
    context: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    layer_weights: int
    """About how many weights of one layer a token passes through."""

    @classmethod
    def of(cls, config: Any) -> "ModelDimensions":
        text = config.get_text_config()
        heads, hidden = text.num_attention_heads, text.hidden_size
        inner = getattr(text, "intermediate_size", 4 * hidden) * getattr(text, "num_experts_per_tok", 1)
        return cls(
            vocabulary=text.vocab_size,
            context=text.max_position_embeddings,
            layers=text.num_hidden_layers,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=getattr(text, "head_dim", None) or hidden // heads,
            layer_weights=3 * hidden * (hidden + inner),
        )

    @property
    def attention_tokens(self) -> int:
        """As in `Capacity`. A position takes two products for each head, at about half the speed of the dense ones."""
        return max(1, self.layer_weights // (4 * self.heads * self.head_size))

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * BLOCK_SIZE * dtype.itemsize


def load_config(name: str, revision: str | None = None) -> Any:
    """The model's config, if it can be served. No weights are read."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the model {name!r}: {first_line(error)}") from error
    check_support(name, config.to_dict())
    return config


def load_model(name: str, revision: str | None, config: Any, dtype: torch.dtype) -> Any:
    """The causal LM on the CPU, calling our attention function."""
    quantised = getattr(config, "quantization_config", None)  # only gpt-oss's MXFP4 gets this far
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if quantised else {}
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            config=config,
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the weights of {name!r}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ConfigError(f"cannot serve {name!r}: its checkpoint lacks {missing[0]} ({len(missing)} tensors in all)")
    return model.eval().requires_grad_(False)
