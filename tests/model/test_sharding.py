"""Each rank's share of a model, with threads as the ranks. tests/launch runs them as processes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model import loading
from bulkhead.model.inspection.support import inspect
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.parallel.ranks import Ranks
from support.devices import decode
from support.models import generate, tiny_config, tiny_model
from support.ranks import ThreadedRunner

PROMPTS = [list(range(300, 330)), [7, 8]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", "torch"),
        ("gpt_oss", "torch"),
        *((family, "auto") for family in ("gemma2", "phi3", "deepseek_v3", "ergo")),
    ],
)
def test_two_shares_give_transformers_tokens(family, kernels, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    runner = ThreadedRunner(Settings(model=str(tmp_path), device="cpu", dtype="float32", kernels=kernels))
    assert decode(runner, PROMPTS, 6)[0] == [generate(model, prompt, 6) for prompt in PROMPTS]


def test_a_share_of_a_large_model_is_about_its_part_of_the_weights():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    whole = inspect("large", tiny_config("llama", **sizes, head_dim=128, num_hidden_layers=4))
    share, vocabulary = share_of("large", whole, Ranks(1, 4)), 2 * whole.vocabulary * 8192
    assert share.attention == tuple(replace(layer, heads=16, kv_heads=2) for layer in whole.attention)
    assert share.weights - vocabulary == pytest.approx((whole.weights - vocabulary) / 4, rel=0.01)


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [
        ("llama", 4, "4 does not divide both its 4 attention heads and its 2 key-value heads; use one of 1, 2$"),
        ("gpt2", 2, "declares no plan"),
        ("lfm2", 2, "recurrent layers"),
        ("gemma3n_text", 2, "its plan would change the input of model.layers.0.mlp.down_proj"),
    ],
)
def test_what_cannot_be_shared_is_refused_by_name(family, size, cause):
    with pytest.raises(ConfigError, match=f"tensor_parallel_size of {size}: .*{cause}"):
        share_of("tiny", inspect("tiny", tiny_config(family)), Ranks(0, size))


def test_an_instance_takes_the_gpus_after_its_own(monkeypatch):
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(is_available=lambda: True, device_count=lambda: 5))
    settings = Settings(model="tiny", tensor_parallel_size=2)
    assert [ranks.device.index for ranks in loading.ranks_of(settings, 2)] == [2, 3]
    for device_id, cause in ((1, "KIND_MODEL"), (4, "needs GPUs 4 to 5, but PyTorch sees only 5")):
        with pytest.raises(ConfigError, match=cause):
            loading.ranks_of(settings, device_id)
