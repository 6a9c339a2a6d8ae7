"""What is loaded, what is refused, and what loading takes."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.cpu.fused import FusedRunner
from bulkhead.model.loading import load_runner
from support import SMOL
from support.devices import check_outputs
from support.models import tiny_config, tiny_model
from support.parity import check_against, mixed_prompts

pytestmark = pytest.mark.slow


def test_llama_shaped_models_get_the_fused_kernels_by_default():
    assert isinstance(load_runner(Settings(model=SMOL, device="cpu")), FusedRunner)


def test_a_checkpoint_in_pytorchs_own_format_or_in_shards_loads(tmp_path):
    reference = tiny_model("mixtral")
    reference.save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    reference.config.save_pretrained(tmp_path / "pickled")
    torch.save(reference.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    expected = check_against(reference, tmp_path / "shards", mixed_prompts())
    check_against(reference, tmp_path / "pickled", mixed_prompts(), expected=expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.T5Config(), "not a causal decoder"),
        (tiny_config("llama", quantization_config={"quant_method": "hqq"}), "quantised by hqq"),
        (tiny_config("gemma3_text", use_bidirectional_attention=True), "bidirectional attention"),
        (tiny_config("deepseek_v32"), "layers of the type '.*'"),
        (tiny_config("bloom"), "does not go through transformers' attention interface"),
        (transformers.DeepseekV3Config(), r"671.. billion weights take [\d,.]+ GiB in .*; use a smaller model"),
        (transformers.PreTrainedConfig(auto_map={"AutoConfig": "own.Config"}), "which Bulkhead never runs"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, cause, tmp_path):
    """The folder has no weights."""
    config.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        load_runner(Settings(model=str(tmp_path)))


def test_a_checkpoint_with_a_missing_tensor_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks model\.norm\.weight"):
        load_runner(Settings(model=str(tmp_path)))


def save_with(folder, extra):
    tiny_model("qwen3", num_nextn_predict_layers=1).save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    return Settings(model=str(folder))


@pytest.mark.parametrize("key", ["mlp.act.scales", "mlp.up_proj.weight_scale", "mlp.up_proj.bias"])
def test_a_tensor_that_the_code_does_not_use_is_refused(key, tmp_path):
    with pytest.raises(ConfigError, match=rf"has no use for model\.layers\.1\.{key}"):
        load_runner(save_with(tmp_path, {f"model.layers.1.{key}": torch.ones(96)}))


def test_tensors_that_are_known_to_be_harmless_are_left(tmp_path):
    keys = ["mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    extra = {key: torch.ones(4) for key in keys} | {"model.layers.1.mlp.up_proj.bias": torch.zeros(96)}
    assert load_runner(save_with(tmp_path, extra)).capacity.context == 512


def test_a_context_that_the_cache_cannot_hold_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="holds only 64 tokens"):
        load_runner(Settings(model=str(tmp_path), device="cpu", max_model_len=100, kv_cache_tokens=64))


def test_yarn_raises_the_context_as_qwens_recipe_says(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_runner(Settings(model=str(tmp_path), device="cpu")).capacity.context == 1600


def test_a_sliding_window_serves_a_context_that_the_cache_could_not_hold(tmp_path):
    reference = tiny_model("mistral")
    reference.save_pretrained(tmp_path)
    check_against(reference, tmp_path, mixed_prompts(shared=300))


_MEASURE_LOADING = """
import re, sys
from pathlib import Path
from bulkhead.config.settings import Settings
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.loading import load_runner

def memory(kind):
    return int(re.search(kind + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

architecture, before = load_architecture(sys.argv[1]), memory("VmRSS")
load_runner(Settings(model=sys.argv[1], device="cpu", dtype="bfloat16"), 0, architecture)
print(memory("VmHWM") - before)
"""


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_loading_takes_little_more_memory_than_the_weights(family, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "moe_intermediate_size": 512, "num_hidden_layers": 24}
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, vocab_size=512, **sizes), dtype="bfloat16"
    )
    model.save_pretrained(tmp_path)
    peak = int(subprocess.check_output([sys.executable, "-c", _MEASURE_LOADING, tmp_path]))
    assert 1 < peak / (2 * model.num_parameters()) < 1.3


@pytest.mark.parametrize(("family", "kernels"), [("llama", "auto"), ("llama", "torch"), ("granite", "auto")])
def test_a_span_gets_samples_logprobs_and_hidden_states(family, kernels, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    check_outputs(load_runner(Settings(model=str(tmp_path), device="cpu", dtype="float32", kernels=kernels)), model)
