"""Steps that are replayed from graphs: real ones on a GPU, and otherwise those of support/graphs.py."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from bulkhead.model.adapters.checkpoint import load_adapter
from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.cuda import graphs, runners
from bulkhead.model.loading import load_draft_runner, load_whole
from bulkhead.model.parallel import group
from bulkhead.model.parallel.ranks import Ranks
from support.adapters import save_adapter
from support.devices import ON_GPU, VOCABULARY, WHERE, build, decode, sample_rows, small_model, small_settings
from support.graphs import Graphs
from support.heads import add_mtp_layer
from support.models import generate
from support.ranks import ThreadedRunner

PROMPTS = [list(range(3, 9)), [7], [9, 3]]
SMALL_STEPS = {"max_num_batched_tokens": 8}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONG_ROPE |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("qwen3", "gemma2", "gpt_oss", "deepseek_v3", "lfm2", "qwen3_next")),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replayed_steps_give_transformers_tokens(family, changes):
    model, record = small_model(family, **changes), Graphs()
    expected = [generate(model, prompt, 3) for prompt in PROMPTS]
    assert decode(build(model, record=record, **SMALL_STEPS), PROMPTS, 3)[0] == expected
    assert record.replays >= 2


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_padding_leaves_the_cache_alone_and_quantised_steps_are_replayed(family):
    def small(**options):
        return build(small_model(family, num_hidden_layers=1), quantization="int4", **SMALL_STEPS, **options)

    expected, runner = decode(small(enforce_eager=True), PROMPTS, 2), small(record=(record := Graphs()))
    (layer,) = (runner._runner._cache if family == "qwen3" else runner._runner._model.cache).layers
    with torch.inference_mode():
        layer.fill_(torch.nan)
    tokens, logprobs = decode(runner, PROMPTS, 2)
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-4)) and record.replays == 3
    if family == "qwen3":  # only the fused pass returns its padded rows
        assert [len(tree_leaves(result)[0]) for result in record.results] == [4, 8, 4]
    assert (~layer[0, :, 0, 0].isnan()).sum() == sum(len(prompt) + 1 for prompt in PROMPTS)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_one_graph_serves_any_mix_of_adapters(family, tmp_path):
    model, prompt, record = small_model(family), [7, 8], Graphs()
    references = [model, *(save_adapter(model, tmp_path / str(seed), seed, scale=0.3) for seed in range(2))]
    with torch.inference_mode():
        expected = [each(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item() for each in references]
    runner = build(model, record=record, lora_modules={"mine": str(tmp_path)}, **SMALL_STEPS)
    adapters = [
        None,
        *(load_adapter("mine", str(tmp_path / str(seed)), ["tiny"], runner.adapters).weights for seed in range(2)),
    ]
    for mix in ([1, 0, 2], [0, 2, 2, 1], [0, 0, 0]):
        tables = np.arange(4 * len(runner.capacity.windows)).reshape(4, -1, 1).tolist()
        spans = [
            Span(prompt, 0, table, 1, context=SpanContext(adapter=adapters[each]))
            for table, each in zip(tables, mix, strict=False)
        ]
        sampled = runner.forward(Batch.of(spans)).sample(sample_rows(len(mix), logprobs=0)).wait()
        assert [each.logprob for each in sampled.logprobs.values()] == pytest.approx(
            [expected[each] for each in mix], abs=1e-3
        )
    assert record.replays == 3 and len(set(expected)) == 3


def test_code_that_reads_a_tensor_on_the_host_runs_without_graphs(caplog):
    model, record = small_model("gpt2"), Graphs()
    expected = [generate(model, prompt, 2) for prompt in PROMPTS]
    model.transformer.ln_f.register_forward_pre_hook(lambda _, inputs: inputs if inputs[0].isinf().any() else None)
    assert decode(build(model, record=record, **SMALL_STEPS), PROMPTS, 2)[0] == expected
    assert not record.replays and "runs without CUDA graphs" in caplog.text


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_a_head_and_its_hidden_states_are_as_on_the_cpu(family, tmp_path, monkeypatch):
    """Without a GPU the model is also cut into two stages, whose ranks are threads."""
    small_model(family, num_hidden_layers=2).save_pretrained(tmp_path)
    add_mtp_layer(tmp_path)
    settings = small_settings(model=str(tmp_path), dtype="float32", draft_method="mtp", max_num_seqs=2, **SMALL_STEPS)

    def guesses(settings, stages):
        target = ThreadedRunner(settings, 1, stages)
        head = load_draft_runner(settings, load_whole(settings), target.capacity)
        features, found = target.forward(Batch.of([Span([5, 6, 7], 0, [[1]], 1)])).features(), []
        for span in (Span([6, 7, 8], 0, [[1]], 1), Span([9], 3, [[1]], 1)):
            forward = head.forward(replace(Batch.of([span]), features=features, features_are_own=bool(found)))
            found += [logprob for _, logprob in forward.sample(sample_rows(1, logprobs=5)).wait().logprobs[0].top]
            features = forward.features()[np.array([-1])]
        return found

    expected, record = guesses(settings.model_copy(update={"device": "cpu", "kernels": "torch"}), 1), Graphs()
    monkeypatch.setattr(
        "bulkhead.model.loading.make_builder", lambda *given: runners.Builder(*given[:2], WHERE, record)
    )
    assert guesses(settings, 1 if ON_GPU else 2) == pytest.approx(expected, abs=1e-3)
    assert record.replays == (3 if ON_GPU else 4)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_next"])
@pytest.mark.parametrize("lengths", [[2], [22, 2, 9], [5] * 37, [400, 300, 200]], ids=len)
def test_graphs_on_match_graphs_off(family, lengths):
    prompts = [np.random.default_rng(seed).integers(VOCABULARY, size=n).tolist() for seed, n in enumerate(lengths)]
    options, record, unused = {"kv_cache_tokens": 4096, "max_num_batched_tokens": 1024}, Graphs(), Graphs()
    on, off = (
        build(small_model(family), record=record, **options),
        build(small_model(family), record=unused, enforce_eager=True, **options),
    )
    (tokens, logprobs), expected = decode(on, prompts, 8), decode(off, prompts, 8)
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))
    assert record.replays and not unused.replays


def test_graphs_are_released_before_nccl_is_aborted(monkeypatch):
    """Against a mock of CUDA, so it shows only the order of the calls."""
    calls, ranks = mock.Mock(), Ranks(size=2)
    monkeypatch.setattr(graphs, "torch", mock.MagicMock(**{"cuda.CUDAGraph.return_value": calls.graph}))
    monkeypatch.setattr(group, "distributed", mock.Mock(get_backend=lambda: "nccl", distributed_c10d=calls.c10d))
    graphs.Recorder(WHERE, ranks)(lambda: None)
    group.leave(ranks)
    assert calls.mock_calls == [mock.call.graph.reset(), mock.call.c10d._abort_process_group()]
