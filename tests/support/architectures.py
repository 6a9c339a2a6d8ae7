"""A tiny config for any architecture in transformers: its default config, with every size made small."""

import dataclasses

import transformers

LAYERS = 4
WINDOW = 20

_SIZES = {
    64: "hidden_size d_model n_embd embedding_size word_embed_proj_dim lru_width emb_dim embedding_dim ple_embed_dim",
    96: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner dim_ff
        dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size mlp_only_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        block_multiple_of router_hidden_size o_lora_rank global_head_dim qk_head_dim""",
    24: "qk_nope_head_dim",
    16: """head_dim swa_head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_head mamba_head_dim hidden_size_per_layer_input index_head_dim indexer_head_dim hc_lowrank
        chunk_size mamba_chunk_size""",
    8: """qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts mamba_d_state
        ssm_state_size state_size mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank adapter_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k n_group
        top_k_experts zero_expert_num max_window_layers num_layers_per_stack n_groups""",
    1: "topk_group first_k_dense_replace n_shared_experts n_input_layers n_output_layers n_recurrent_layers",
    128: "mamba_d_ssm ngram_vocab_size_base encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
    WINDOW: "sliding_window sliding_window_size attention_window_size attention_chunk_size floor_scale",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SET_EVEN_IF_NULL = {"num_experts", "num_experts_per_tok", "top_k_experts", "n_routed_experts", "moe_intermediate_size"}
_SET_EVEN_IF_NULL |= {"n_shared_experts", "num_key_value_heads", "head_dim"}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
# Where a default config leaves something out, or where its sizes depend on each other.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dory": {"n_recurrent_layers": 2, "layer_types": None},
    "gemma3n": {"num_kv_shared_layers": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(model_type, vocabulary, **changes):
    default, changes = transformers.AutoConfig.for_model(model_type), _SPECIAL.get(model_type, {}) | changes
    if "text_config" not in default.sub_configs:
        return type(default)(**_small_options(default, vocabulary) | changes)
    towers = {
        name: {key: size for key, size in _TOWER.items() if hasattr(tower, key)}
        for name in default.sub_configs
        if (tower := getattr(default, name)) is not None
    }
    text = _small_options(default.text_config, vocabulary) | changes
    return type(default)(**towers | {"text_config": text, "tie_word_embeddings": False})


def _small_options(default, vocabulary):
    values = default.to_dict()
    options = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
    for field in dataclasses.fields(default):
        name, value = field.name, values.get(field.name)
        if name in ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size") and value:
            options[name] = vocabulary
        elif name in SMALL and (value or name in _SET_EVEN_IF_NULL):
            options[name] = SMALL[name]
        elif name in ("is_decoder", "is_encoder_decoder"):
            options[name] = name == "is_decoder"
        elif isinstance(value, list) and len(value) == values.get("num_hidden_layers") and len(value) > LAYERS:
            kinds = list(dict.fromkeys(value))  # one layer of each kind, in turn
            options[name] = (kinds * LAYERS)[:LAYERS]
    if "qk_rope_head_dim" in options:  # latent attention has a key and a value for each head
        options["num_key_value_heads"] = SMALL["num_attention_heads"]
        options.pop("head_dim", None)
    return options
