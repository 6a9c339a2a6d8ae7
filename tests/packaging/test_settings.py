"""`model.json` as people write it, also for Triton's vLLM backend."""

import json

import pytest

from bulkhead.config.settings import OVERRIDES_VARIABLE, Settings, load_settings
from bulkhead.errors import ConfigError
from support import SMOL

MODEL = {"model": "facebook/opt-125m"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv(OVERRIDES_VARIABLE, raising=False)

    def load(content, **overrides):
        path = tmp_path / "model.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(MODEL | content).encode())
        return load_settings(path, overrides, warn=True)

    return load


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (
            {"gpu_memory_utilization": "0.5", "enforce_eager": "true"},
            {"gpu_memory_utilization": 0.5, "enforce_eager": True},
        ),
        ({"dtype": "half", "served_model_name": "opt"}, {"dtype": "float16", "served_model_name": ("opt",)}),
        ({"max_model_len": -1, "enable_prefix_caching": None, "quantization": None}, {}),
        ({"enable_lora": "false", "kv_cache_dtype": "auto", "tokenizer": MODEL["model"]}, {}),
        ({"num_gpu_blocks_override": 10, "block_size": 32}, {"kv_cache_tokens": 320}),
        ({"quantization": "int8"}, {"quantization": "int8"}),
        ({"speculative_model": "[ngram]", "num_speculative_tokens": 5}, {"max_draft_tokens": 5}),
        ({"speculative_config": {"method": "ngram", "prompt_lookup_max": 4}}, {}),
        ({"scheduling_policy": "priority"}, {}),
        ({"speculative_config": '{"method": "deepseek_mtp"}'}, {"draft_method": "mtp"}),
        (
            {"speculative_config": {"method": "eagle3", "model": "c/d", "num_speculative_tokens": "3"}},
            {"draft_method": "eagle3", "draft_model": "c/d", "max_guesses": 3},
        ),
        (
            {"speculative_config": {"model": "a/b", "num_speculative_tokens": 3}},
            {"draft_model": "a/b", "max_draft_tokens": 3},
        ),
    ],
)
def test_keys_with_a_counterpart_are_mapped(load, given, meant):
    assert load(given) == Settings(**MODEL, **meant)


def test_harmless_keys_are_ignored_with_one_warning(load, caplog):
    assert load({"disable_log_requests": "true", "swap_space": 4}) == Settings(**MODEL)
    (record,) = caplog.records
    assert record.getMessage().endswith("model.json: ignoring vLLM's disable_log_requests, swap_space")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_lora": True, "max_lora_rank": 16}, "enable_lora needs lora_modules, or a multi_lora.json"),
        ({"quantization": "bitsandbytes"}, "quantization is 'bitsandbytes'"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size is 0: "),
        ({"pipeline_parallel_size": 3, "nnodes": 2}, "nnodes is 2, which does not divide the 3 ranks"),
        ({"speculative_config": {"method": "eagle3"}}, "eagle3 needs the name of its head"),
        ({"speculative_config": {"method": "mtp", "model": "c/d"}}, "an MTP layer .* takes no draft_model"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 0}}, "num_speculative_tokens is 0"),
        ({"speculative_config": "{mtp"}, "speculative_config is not valid JSON"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype is 'fp8'"),
        ({"rope_scaling": {"factor": 4}}, "rope_scaling is"),
        ({"tokenizer": "another/one"}, "tokenizer is 'another/one'"),
        ({"hf_token": "hf_secret"}, "hf_token is set: set HF_TOKEN"),
        ({"speculative_config": {"method": "eagle"}}, "speculative_config.method is 'eagle'"),
        ({"speculative_config": {"quantization": "fp8"}}, "speculative_config has the key 'quantization'"),
        ({"num_gpu_blocks_override": "many"}, "num_gpu_blocks_override and block_size must be integers"),
        ({"max_model_length": 9}, "unknown key 'max_model_length'; did you mean 'max_model_len'"),
        ({"model": None}, "'model' is missing"),
        (b'{"model": "a/b",}', "is not valid JSON.*line 1"),
        ('{"model": "a/b"}'.encode("utf-16"), "is not UTF-8 text"),
        (b"[]", "must hold a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, given, message):
    with pytest.raises(ConfigError, match=f"model.json:? {message}"):
        load(given)


def test_files_saved_on_windows_load_as_clean_ones(load, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\nAnswer:")
    settings = load(b'\xef\xbb\xbf{\r\n\t"model": "a/b",\r\n\t"chat_template": "chat.jinja"\r\n}\r\n\r\n')
    assert settings == Settings(model="a/b", chat_template="{{ messages }}\nAnswer:")


def test_the_environment_overrides_the_file_and_flags_both(load, monkeypatch):
    monkeypatch.setenv(OVERRIDES_VARIABLE, '{"max_num_seqs": 2, "num_speculative_tokens": 2, "max_model_len": 20}')
    settings = load({"max_num_seqs": 1, "max_draft_tokens": 1, "num_threads": 1}, max_model_len=30)
    assert (settings.num_threads, settings.max_num_seqs, settings.max_draft_tokens, settings.max_model_len) == (
        1,
        2,
        2,
        30,
    )


def test_an_empty_template_file_is_refused(load, tmp_path):
    (tmp_path / "chat.jinja").write_text("\n")
    with pytest.raises(ConfigError, match=r"chat\.jinja is empty"):
        load({"chat_template": "chat.jinja"})


def test_null_in_an_override_restores_the_default_and_vllms_keys_work_there(load, monkeypatch):
    monkeypatch.setenv("BULKHEAD_SETTINGS", '\ufeff{"max_draft_tokens": null, "swap_space": 4, "enable_lora": "False"}')
    assert load({"max_draft_tokens": 3}).max_draft_tokens == 16


def test_an_operators_broken_template_stops_the_start(load):
    with pytest.raises(ConfigError, match="Chat template error: syntax error on line 1"):
        load({"model": SMOL, "chat_template": "{% if %}"}).renderer()
