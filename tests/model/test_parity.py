"""In float32 the executor's greedy output is transformers' own, however the work is cut up."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.cpu.fused import FusedRunner
from bulkhead.model.loading import load_runner
from support import SMOL
from support.engines import Call, assert_nothing_left, chat_ids, make_engine
from support.models import FAMILIES, generate, tiny_config, tiny_model

pytestmark = pytest.mark.slow

NEW_TOKENS = 20
SQUEEZED = {"max_num_batched_tokens": 13, "kv_cache_tokens": 112}


def check_against(reference, model, prompts, kernels):
    """Chunking, prefix reuse and preemption are all forced on, and each is seen to have happened."""
    expected = [generate(reference, prompt, NEW_TOKENS) for prompt in prompts]
    engine = make_engine(model, dtype="float32", kernels=kernels, compiler="support.compilers:NoGuides", **SQUEEZED)
    try:
        calls = [Call(engine, prompt, max_tokens=NEW_TOKENS, ignore_eos=True) for prompt in prompts]
        assert [call.tokens() for call in calls] == expected
        assert engine.stats().preemptions and engine.stats().cached_tokens
        # Asked again, the last prompt is cached to within a token, and so in part copied.
        again = Call(engine, prompts[-1], max_tokens=NEW_TOKENS, ignore_eos=True)
        assert again.tokens() == expected[-1] and again.wait().cached_tokens == len(prompts[-1]) - 1
        assert_nothing_left(engine)
    finally:
        engine.close()
    return expected


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_model_of_each_family(family, kernels, tmp_path):
    reference, rng = tiny_model(family), random.Random(0)
    reference.save_pretrained(tmp_path)
    shared = rng.choices(range(100, 40000), k=35)
    prompts = [shared + rng.choices(range(100, 40000), k=length) for length in (1, 12, 5, 9)]
    expected = check_against(reference, tmp_path, prompts, kernels)
    assert len({token for tokens in expected for token in tokens}) > NEW_TOKENS, "the model ignores its context"


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_smollm2(kernels):
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    asks = ["Name three rivers.", "Repeat: one two three, one two three, one two", "Why is the sky blue?"]
    check_against(reference, SMOL, [chat_ids(ask) for ask in asks], kernels)


def test_llama_shaped_models_get_the_fused_kernels_by_default():
    assert isinstance(load_runner(Settings(model=SMOL, device="cpu")), FusedRunner)


def test_mxfp4_weights_are_dequantised(tmp_path):
    reference = tiny_model("gpt_oss")
    reference.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, parameter in reference.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, width = parameter.shape
            codes = torch.randint(0, 16, (experts, width, depth // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(122, 125, codes.shape[:-1], dtype=torch.uint8)
            values = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2.0 ** (exponents[..., None] - 127.0)
            parameter.data = values.flatten(2).transpose(1, 2).contiguous()
            del weights[name]
            weights[f"{name}_blocks"], weights[f"{name}_scales"] = codes[..., ::2] | codes[..., 1::2] << 4, exponents
    save_file(weights, tmp_path / "model.safetensors")
    tiny_config("gpt_oss", quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path)
    prompts = [list(range(200, 235 + length)) for length in (1, 12, 5, 9)]
    check_against(reference, tmp_path, prompts, "auto")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.MambaConfig(), "architecture 'mamba'"),
        (tiny_config("llama", quantization_config={"quant_method": "awq"}), "quantised .* awq"),
        (tiny_config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "'dynamic'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, cause, tmp_path):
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


def test_a_context_that_the_cache_cannot_hold_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="holds only 64 tokens"):
        load_runner(Settings(model=str(tmp_path), device="cpu", max_model_len=100, kv_cache_tokens=64))
