"""Reading a `model.json` that was written for Triton's vLLM backend. Many of our keys have vLLM's names already."""

from collections.abc import Mapping
from typing import Any

from bulkhead.errors import RenderError
from bulkhead_render.inputs import load_json, shown

# They tune vLLM's own machinery, or choose what we take from the model.
_HARMLESS = frozenset(
    """
    async_scheduling block_size compilation_config cuda_graph_sizes disable_async_output_proc disable_cascade_attn
    disable_custom_all_reduce disable_log_requests disable_log_stats distributed_executor_backend download_dir
    enable_chunked_prefill enable_log_requests engine_use_ray fully_sharded_loras gpu_device_ids guided_decoding_backend
    guided_decoding_disable_fallback ignore_patterns limit_mm_per_prompt long_prefill_token_threshold lora_dtype
    lora_extra_vocab_size max_context_len_to_capture max_log_len max_logprobs max_long_partial_prefills
    max_lora_rank max_loras max_num_partial_prefills max_paddings max_parallel_loading_workers max_seq_len_to_capture
    mm_processor_cache_gb ngram_prompt_lookup_max ngram_prompt_lookup_min num_lookahead_slots num_scheduler_steps
    preemption_mode prefix_caching_hash_algo reasoning_parser scheduler_delay_factor seed
    speculative_draft_tensor_parallel_size structured_outputs_config swap_space tokenizer_pool_size tool_call_parser
    trust_remote_code use_tqdm_on_load use_v2_block_manager worker_use_ray
    """.split()  # noqa: SIM905
)
_OFF: tuple[object, ...] = (False, 0, "", "false", "0", {})
_ONLY: dict[str, tuple[tuple[object, ...], str]] = {
    "enable_prompt_adapter": (_OFF, "prompt adapters are not supported"),
    "enable_prompt_embeds": (_OFF, "prompts as embeddings are not supported"),
    "kv_cache_dtype": (("auto",), "the KV cache has the model's dtype"),
    "node_rank": (_OFF, "Triton runs on the first machine only; on the others, torchrun starts `bulkhead rank`"),
    "data_parallel_size": ((1, "1"), "use an instance_group in config.pbtxt, or several workers"),
    "enable_expert_parallel": (_OFF, "tensor_parallel_size already deals out whole experts"),
    "cpu_offload_gb": (_OFF, "offloading is not supported; a model must fit its devices"),
    "load_format": (("auto", "safetensors"), "only safetensors files are loaded"),
    "config_format": (("auto", "hf"), "only Hugging Face's config.json is read"),
    "tokenizer_mode": (("auto", "hf"), "only Hugging Face's fast tokenizers are used"),
    "skip_tokenizer_init": (_OFF, "the tokenizer is always loaded"),
    "model_impl": (("auto", "vllm", "transformers"), "model code comes from transformers"),
    "convert": (("auto", "none"), "an embedding model must be in the format of sentence-transformers"),
    "pooler_config": (_OFF, "a model's own pooling is used"),
    "scheduling_policy": (("fcfs", "priority"), "a tenant's requests are served by priority, and then by arrival"),
    "logits_processors": ((*_OFF, []), "logits processors are not supported"),
    "disable_sliding_window": (_OFF, "change the model's config.json instead"),
    "hf_overrides": (_OFF, "change the model's config.json instead"),
    "rope_scaling": (_OFF, "change the model's config.json instead"),
    "rope_theta": (_OFF, "change the model's config.json instead"),
    "hf_token": (_OFF, "set HF_TOKEN in the environment instead"),
    "kv_cache_memory_bytes": (_OFF, "size the cache with kv_cache_tokens or gpu_memory_utilization"),
    "guided_decoding_disable_any_whitespace": ((True, "true"), "free whitespace is an option of each request"),
    "allowed_local_media_path": (_OFF, "local files are never read"),
    "kv_transfer_config": (_OFF, "KV transfer between servers is not supported"),
}
"""The values that ask for what we do anyway, and what to say of any other."""
_CHECKPOINT_METHODS = ("awq", "gptq", "fp8", "compressed", "mxfp4")
"""A checkpoint's own config says that it has one of these."""
_SAME_AS = {"tokenizer": "model", "tokenizer_revision": "revision"}
_SPECULATION_HARMLESS = ("prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "enforce_eager")
MOST_GUESSES = 16
_BLOCK_TOKENS = 16  # vLLM's default


def from_vllm(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Our settings, and the keys that were ignored. Null is the default. What we lack raises ValueError."""
    values = {key: value for key, value in given.items() if value is not None}
    ignored = [key for key in values if key in _HARMLESS]
    for key, (allowed, reason) in _ONLY.items():
        if key in values and (value := values.pop(key)) not in allowed and str(value).lower() not in allowed:
            raise ValueError(f"{key} is {'set' if key == 'hf_token' else shown(value)}: {reason}")
    for key, other in _SAME_AS.items():
        if key in values and (value := values.pop(key)) != values.get(other):
            raise ValueError(f"{key} is {shown(value)}: it must equal {other}, whose own tokenizer is always used")
    if (method := values.get("quantization", "int8")) in (*_OFF, "none"):
        del values["quantization"]
    elif method not in ("int8", "int4") and not str(method).startswith(_CHECKPOINT_METHODS):
        raise ValueError(
            f"quantization is {shown(method)}: use int8 or int4, or leave it out for a quantised checkpoint"
        )
    if (runner := values.pop("runner", "auto")) != "auto":
        values.setdefault("task", "embed" if runner == "pooling" else runner)
    if values.get("generation_config") == "vllm":
        values["generation_config"] = "none"
    if values.get("override_generation_config", {}) in _OFF:
        values.pop("override_generation_config", None)
    if values.get("max_model_len") in (-1, "auto"):
        del values["max_model_len"]

    mapped = _speculation(values, ignored)
    if (blocks := values.pop("num_gpu_blocks_override", None)) is not None:
        size = values.get("block_size", _BLOCK_TOKENS)
        if not (str(blocks).isdecimal() and str(size).isdecimal()):
            raise ValueError(f"num_gpu_blocks_override and block_size must be integers, not {shown([blocks, size])}")
        mapped["kv_cache_tokens"] = int(blocks) * int(size)
    return mapped | {key: value for key, value in values.items() if key not in ignored}, ignored


def _speculation(values: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    """Takes `speculative_config`, and the two keys that came before it, out of `values`."""
    config = values.pop("speculative_config", {})
    if isinstance(config, str):
        try:
            config = load_json(config, "speculative_config")
        except RenderError as error:
            raise ValueError(error.reason) from None
    if not isinstance(config, dict):
        raise ValueError(f"speculative_config must be an object, not {shown(config)}")
    config = {key: value for key, value in config.items() if value is not None}
    model = config.pop("model", values.pop("speculative_model", None))
    count = config.pop("num_speculative_tokens", values.pop("num_speculative_tokens", None))
    method = config.pop("method", "ngram")
    if str(method).endswith("_mtp"):  # vLLM has a name for each family, such as deepseek_mtp
        method = "mtp"
    if method not in ("ngram", "draft_model", "eagle3", "mtp"):
        raise ValueError(f"speculative_config.method is {shown(method)}: use ngram, draft_model, eagle3 or mtp")
    for key in config:
        if key not in _SPECULATION_HARMLESS:
            raise ValueError(f"speculative_config has the key {shown(key)}, which is not supported")
        ignored.append(f"speculative_config.{key}")
    mapped = {"draft_model": None if model in ("ngram", "[ngram]") else model}
    if method in ("eagle3", "mtp"):
        if count is not None and str(count) not in map(str, range(1, MOST_GUESSES + 1)):
            raise ValueError(f"num_speculative_tokens is {shown(count)}: a head guesses 1 to {MOST_GUESSES} tokens")
        # A head's count is small, and should not also cut the drafts of forced text and lookups.
        mapped |= {"draft_method": method, "max_guesses": count}
    else:
        mapped |= {"max_draft_tokens": count}
    return {key: value for key, value in mapped.items() if value is not None}
