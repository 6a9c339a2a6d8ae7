"""In float32 the executor's greedy output is transformers' own, however the work is cut up."""

import pytest
import torch
import transformers

from bulkhead.config.settings import Settings
from bulkhead.model.cpu.fused import FusedRunner
from bulkhead.model.loading import load_runner
from support import SMOL
from support.engines import chat_ids
from support.models import DENSE_GRANITE_4, FAMILIES, generate, tiny_model
from support.parity import NEW_TOKENS, check_against, mixed_prompts

pytestmark = pytest.mark.slow

DENSE = [
    "phi3",
    "olmo2",
    "olmo3",
    "smollm3",
    "cohere2",
    "glm4",
    "gemma4_text",
    "starcoder2",
    "gpt_neox",
    "opt",
]
MIXTURES = ["olmoe", "deepseek_v3", "glm4_moe", "llama4_text"]
HYBRIDS = ["lfm2", "qwen3_next", "qwen3_5_text", "granitemoehybrid", "falcon_h1", "nemotron_h", "jamba"]


def check_tiny(family, folder, kernels="auto", **changes):
    reference = tiny_model(family, **changes)
    reference.save_pretrained(folder)
    expected = check_against(reference, folder, mixed_prompts(), kernels)
    assert len({token for tokens in expected for token in tokens}) > NEW_TOKENS, "the model ignores its context"
    return expected


@pytest.mark.parametrize("family", [*FAMILIES, *DENSE, *MIXTURES, *HYBRIDS])
def test_an_architecture_on_the_kernels(family, tmp_path):
    check_tiny(family, tmp_path)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "qwen3_next"])
def test_an_architecture_on_pytorchs_operators(family, tmp_path):
    check_tiny(family, tmp_path, "torch")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoehybrid", DENSE_GRANITE_4),
        ("mixtral", {}),
        ("granitemoe", {"residual_multiplier": 0.3}),
        ("qwen3_moe", {"num_experts": 37, "num_experts_per_tok": 3, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_a_variant_of_llama_runs_fused(family, changes, tmp_path):
    check_tiny(family, tmp_path, **changes | {"head_dim": 32})
    assert isinstance(load_runner(Settings(model=str(tmp_path), device="cpu")), FusedRunner)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_smollm2(kernels):
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    asks = ["Name three rivers.", "Repeat: one two three, one two three, one two", "Why is the sky blue?"]
    check_against(reference, SMOL, [chat_ids(ask) for ask in asks], kernels)


def test_long_rope_follows_each_sequences_own_length(tmp_path):
    """Two prompts are past the threshold, two answers cross it, and one stays below."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * index for index in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    reference = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=42, sliding_window=None)
    reference.save_pretrained(tmp_path)
    prompts = mixed_prompts()
    expected = [generate(reference, prompt, NEW_TOKENS, use_cache=False) for prompt in prompts]
    check_against(reference, tmp_path, prompts, expected=expected)


def test_dynamic_rope_follows_each_sequences_own_length(tmp_path):
    changes = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
    changes["max_position_embeddings"] = 42
    tiny_model("llama", **changes).save_pretrained(tmp_path)
    prompts = mixed_prompts()  # transformers' model remembers the longest that it has seen, so each gets a new one
    expected = [generate(tiny_model("llama", **changes), prompt, NEW_TOKENS) for prompt in prompts]
    check_against(None, tmp_path, prompts, expected=expected)
