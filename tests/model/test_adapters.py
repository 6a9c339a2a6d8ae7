"""LoRA adapters against the weights that peft merges them into."""

import gc
import json
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bulkhead.config.settings import Settings
from bulkhead.engine import adapters
from bulkhead.errors import RequestError
from bulkhead.model.adapters.checkpoint import load_adapter
from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.cpu import runners
from bulkhead.model.cpu.library import libraries
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.loading import load_runner
from bulkhead.protocol.request import Adapter
from support.adapters import save_adapter
from support.engines import Call, make_engine
from support.models import DENSE_GRANITE_4, build_runner, generate, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = [11, 250, 7, 7, 90, 31] * 4
KINDS = {
    "whole": {"lora_alpha": 8},
    "patterned": {
        "r": 3,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 9, "c_fc": 9},
        "alpha_pattern": {r"1\.mlp\..*": 2},
        "exclude_modules": ["k_proj"],
    },
}


def saved(family, folder, **changes):
    """The settings, and the models that the base and each adapter stand for."""
    changes = DENSE_GRANITE_4 if family == "granitemoehybrid" else changes
    (model := tiny_model(family, **changes)).save_pretrained(folder / "base")
    merged = {name: save_adapter(model, folder / name, seed, **KINDS[name]) for seed, name in enumerate(KINDS)}
    settings = {"model": str(folder / "base"), "lora_modules": {name: str(folder / name) for name in KINDS}}
    return settings | {"dtype": "float32", "device": "cpu"}, merged | {None: model}


def loaded(settings, runner):
    found = {
        name: load_adapter(name, path, ["base"], runner.adapters) for name, path in settings["lora_modules"].items()
    }
    return found | {None: None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", "auto"), ("granitemoehybrid", "auto"), ("gemma2", "auto"), ("gpt2", "torch")]
)
def test_two_adapters_and_the_base_at_once_give_the_tokens_of_their_merged_weights(family, kernels, tmp_path):
    settings, models = saved(family, tmp_path)
    expected = {name: generate(model, PROMPT, 24) for name, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    runner = load_runner(Settings(**settings, kernels=kernels))
    weights = loaded(settings, runner)
    with closing(make_engine(runner=runner, compiler="support.compilers:NoGuides", **settings)) as engine:
        for is_cached in (False, True):
            names = [*models, *models] if is_cached else models
            calls = [
                (name, Call(engine, PROMPT, adapter=weights[name], max_tokens=24, ignore_eos=True)) for name in names
            ]
            assert [call.tokens() for _, call in calls] == [expected[name] for name, _ in calls]
            assert {call.wait().cached_tokens > 0 for _, call in calls} == {is_cached}


@pytest.mark.parametrize("library", libraries(), ids=lambda library: library.name)
@pytest.mark.parametrize(("changes", "error"), [({}, 1e-3), ({"dtype": "bfloat16", "quantization": "int8"}, 0.15)])
def test_each_build_of_the_kernels(library, changes, error, tmp_path):
    settings, models = saved("qwen3", tmp_path, vocab_size=512)
    options = Settings(**settings | changes)
    builder = runners.Builder(options, load_architecture(options.model), library)
    runner = build_runner(tiny_model("qwen3", vocab_size=512).to(builder.dtype), builder)
    weights, names = loaded(settings, runner), ["whole", None, "patterned", "whole"]
    contexts = [SpanContext(adapter=weights[name] and weights[name].weights) for name in names]
    lengths = [7, 5, 10, 6]
    spans = [
        Span(PROMPT[:length], 0, [[block]], hidden_states=3, context=context)
        for block, (length, context) in enumerate(zip(lengths, contexts, strict=True))
    ]
    with torch.inference_mode():
        inputs = zip(names, lengths, strict=True)
        expected = [models[name].model(torch.tensor([PROMPT[:length]]))[0][0, -3:] for name, length in inputs]
    np.testing.assert_allclose(runner.forward(Batch.of(spans)).hidden_states(), torch.cat(expected), atol=error)


@pytest.fixture
def load(tmp_path):
    model = tiny_model("llama", vocab_size=512)
    save_adapter(model, tmp_path, 0)
    shapes = {name: module.weight.shape for name, module in model.named_modules() if name.endswith("_proj")}
    return partial(
        load_adapter, "mine", str(tmp_path), ["owner/Tiny-Instruct"], SimpleNamespace(shapes=shapes, pack=dict)
    )


def refusal(load, folder):
    with pytest.raises(RequestError, match="the adapter 'mine' cannot be") as raised:
        load()
    assert str(folder) not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *[({key: True}, key) for key in ("use_dora", "lora_bias", "a_variant_to_come")],
        *[({key: ["lm_head"]}, key) for key in ("modules_to_save", "target_parameters", "alora_invocation_tokens")],
        ({"bias": "all"}, "bias"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"base_model_name_or_path": "owner/Tiny"}, "trained on 'owner/Tiny'"),
        ({"r": 8}, "has the shape [4, "),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "cannot be read"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(load, tmp_path, change, cause):
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refusal(load, tmp_path)


def test_a_config_as_an_editor_saves_it(load, tmp_path):
    config, before = tmp_path / "adapter_config.json", load().weights
    values = json.loads(config.read_text()) | {"r": "4", "base_model_name_or_path": "mirror/tiny-instruct"}
    config.write_text(json.dumps(values, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert all(torch.equal(update.up, before[name].up) for name, update in load().weights.items())


def test_broken_weights_are_refused(load, tmp_path):
    file = tmp_path / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    key, tensor = tensors.popitem()
    for changed, cause in [
        ({}, "is missing"),
        ({key: tensor * torch.nan}, "finite"),
        ({key: tensor, "base_model.model.lm_head.lora_A.weight": tensor.clone()}, "lm_head"),
    ]:
        save_file(tensors | changed, file)
        assert cause in refusal(load, tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    assert "cannot be read" in refusal(load, tmp_path)
    file.unlink()
    assert "adapter_model.safetensors" in refusal(load, tmp_path)


def test_an_adapter_stays_while_it_is_used_and_goes_when_idle():
    loads = []
    store = adapters.AdapterStore(
        dict.fromkeys("abc", ""), 1, lambda name, _: loads.append(name) or Adapter(name, b"", 0)
    )
    held = store.get("a")
    assert [store.get(name).name for name in "bbcab"] == list("bbcab") and store.get("a") is held
    assert loads == list("abcb") and store.loaded == 1
    del held
    store._recent.expire(store._recent.timer() + adapters.IDLE_SECONDS + 1)
    gc.collect()
    assert store.loaded == 0 and store.must_load("a")
    with pytest.raises(RequestError, match="LoRA '/etc' is not supported"):
        store.get("/etc")
