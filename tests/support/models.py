"""The test model, and tiny random models of each family."""

import torch
import transformers

from bulkhead.model.weights import layers_of
from support.architectures import shrunk

VOCABULARY = 49152  # SmolLM2's, so that tiny models can use its tokenizer

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "logits_scaling": 4, "attention_multiplier": 0.1}
DENSE_GRANITE_4 = _COMMON | _GRANITE | {"layer_types": ["full_attention"] * 2, "num_local_experts": 0}
DENSE_GRANITE_4 |= {"shared_intermediate_size": 160, "position_embedding_type": "rope", "rms_norm_eps": 0.02}
FAMILIES = {
    "granite": _GRANITE | {"rms_norm_eps": 0.02},
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3_ROPE},
    "qwen2": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 20},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, **_ALTERNATING},
    "gemma3_text": _ALTERNATING,
    "gemma3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN, **_ALTERNATING},
}


def tiny_config(family, **changes):
    """`FAMILIES` have their rarer options switched on. Any other model type has its defaults."""
    if family not in FAMILIES:
        return shrunk(family, changes.pop("vocab_size", VOCABULARY), **changes)
    options = _COMMON | FAMILIES[family] | changes
    if "gemma" in family:  # it scales its embeddings up, so a tied head would only ever repeat the last token
        options["tie_word_embeddings"] = False
    if family == "gpt2":
        options = {key: options[key] for key in options.keys() - {"num_key_value_heads", "head_dim"}}
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.Gemma3Config(
            text_config=options | _ALTERNATING, vision_config=vision, tie_word_embeddings=False
        )
    return transformers.AutoConfig.for_model(family, **options)


def tiny_model(family, seed=0, **changes):
    return random_model(transformers.AutoModelForCausalLM, tiny_config(family, **changes), seed)


def random_model(auto_class, config, seed=0):
    """In float32, on transformers' own attention. Weights are large enough for every token to depend on its context."""
    torch.manual_seed(seed)
    model = auto_class.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        is_scale = name.endswith("weight") and weight.ndim == 1 and bool((weight == 1).all())  # Gemma's start at 0
        weight.data.normal_(float(is_scale), 0.15)
    return model.float().eval()


@torch.inference_mode()
def generate(model, prompt, count, **options):
    """transformers' greedy continuation, through any EOS."""
    ids, model.generation_config.forced_eos_token_id = torch.tensor([prompt]), None
    options |= {"do_sample": False, "max_new_tokens": count, "eos_token_id": model.config.get_text_config().vocab_size}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)[
        0, len(prompt) :
    ].tolist()


def build_runner(model, builder):
    """For a model that is already in memory, which this takes apart."""
    for name, layer in layers_of(model.requires_grad_(False)):
        builder.prepare(name, layer)
    return builder.finish(model)
