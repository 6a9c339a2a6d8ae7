import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from bulkhead.errors import ConfigError
from bulkhead.model.adapters.checkpoint import load_adapter
from bulkhead.model.architecture import AttentionLayer
from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.cpu import runners as cpu_runners
from bulkhead.model.cuda import memory, runners
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.fused import FusedRunner
from bulkhead.model.cuda.step import BUCKETS, StepBuffer, buckets
from bulkhead.model.inspection.support import inspect
from bulkhead.model.layout import CacheLayout
from bulkhead.model.loading import load_draft_runner, load_runner, load_whole
from bulkhead.model.runner import Capacity, DeviceLostError
from support.adapters import save_adapter
from support.devices import (
    NARROW,
    ON_GPU,
    VOCABULARY,
    WHERE,
    build,
    builder,
    check_outputs,
    decode,
    sample_rows,
    small_model,
    small_settings,
)
from support.models import build_runner, generate, tiny_config

PROMPTS = [list(range(3, 25)), [7, 8]]  # the first is longer than the tiny models' window
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "qwen2", "qwen3", "gemma2", "gpt_oss", "gpt2")),
        *((family, {}) for family in ("smollm3", "deepseek_v3", "lfm2")),
        *((family, {}) for family in ("mistral", "gemma3_text", "qwen3_moe", "qwen3_next", "phi3") if ON_GPU),
        ("llama", {"kernels": "torch"}),
    ],
    ids=str,
)
def test_a_model_decodes_to_transformers_tokens(family, options):
    model, count = small_model(family), 12 if ON_GPU else 2
    expected = [generate(model, prompt, count) for prompt in PROMPTS]
    assert decode(build(model, **options), PROMPTS, count)[0] == expected


@pytest.mark.parametrize(("family", "quantization"), [("qwen3", "int8"), ("gpt_oss", "int4")])
def test_quantised_weights_give_what_they_give_on_the_cpu(family, quantization):
    settings, model = small_settings(quantization=quantization, kernels="torch", dtype="float32"), small_model(family)
    on_cpu = build_runner(model, cpu_runners.Builder(settings, inspect("tiny", model.config)))
    tokens, logprobs = decode(build(small_model(family), quantization=quantization), PROMPTS, 2)
    expected = decode(on_cpu, PROMPTS, 2)
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-2))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sampled_tokens_feed_the_next_step_before_they_are_read(family):
    model, prompts = small_model(family, num_hidden_layers=1), [[5, 6, 7], [8, 9]]
    expected, runner = [generate(model, prompt, 2) for prompt in prompts], build(model)
    spans = [Span(prompt, 0, [[index]], 1) for index, prompt in enumerate(prompts)]
    first = runner.forward(Batch.of(spans)).sample(sample_rows(2))
    spans = [Span([3, 4], 0, [[2]], 0), Span([0], 2, [[1]], 1, fed_row=1), Span([0], 3, [[0]], 1, fed_row=0)]
    second = runner.forward(Batch.of(spans)).sample(sample_rows(2))
    assert list(map(list, zip(first.wait().tokens, second.wait().tokens[::-1], strict=True))) == expected
    with pytest.raises(ValueError, match="was not sampled"):
        runner.forward(Batch.of([Span([0], 3, [[1]], 1, fed_row=2)]))


def test_a_bucket_has_one_layout_and_keeps_nothing_of_the_last_batch():
    steps = StepBuffer(Device(WHERE), AttentionLayer(8, 2, 16), Capacity(9, 64, 32, 7, 7, 1, 1, 1))

    def layout(step):
        fixed = (step.tokens, step.positions, step.slots, step.tiles)
        return [(part.data_ptr(), part.shape) for part in fixed], step.tables.data_ptr(), step.tile_rows, step.splits

    fullest = steps.write(Batch.of([Span([1], 63, [[1, 2, 3, 4, 5]], 1)] * 7), 8)
    step = steps.write(Batch.of([Span([4] * 5, 14, [[3, 1]], 1)]), 8)
    assert layout(step) == layout(fullest)
    assert step.slots.tolist() == [62, 63, 16, 17, 18, -1, -1, -1]
    assert step.tiles.tolist() == [[0, 4, 14, 0], [4, 1, 18, 0], *[[0] * 4] * 6]
    assert (buckets(1), buckets(7), buckets(10**6)) == ([1], [1, 2, 4, 8], list(BUCKETS))


def test_the_warm_up_stays_within_small_limits():
    model = small_model("llama", num_hidden_layers=1)
    expected = generate(model, [4, 5], 1)
    runner = build(model, max_model_len=3, max_num_seqs=2, kv_cache_tokens=16)
    runner.warm_up()
    assert decode(runner, [[4, 5]], 1)[0] == [expected]


@pytest.mark.parametrize(
    "span",
    [Span([VOCABULARY], 0, [[0]], 1), Span([-1], 0, [[0]], 1), Span([1], 0, [[32]], 1), Span([1], 512, [[0] * 33], 1)],
    ids=["token", "negative token", "block", "position"],
)
def test_an_index_out_of_range_never_reaches_the_device(span):
    runner = build(small_model("gpt2"), kernels="torch")
    with pytest.raises(ValueError, match="is outside 0 to"):
        runner.forward(Batch.of([span]))
    forward = runner.forward(Batch.of([Span([1], 0, [[0]], 1)]))
    with pytest.raises(ValueError, match="is outside 0 to"):
        forward.sample(sample_rows(1, adjustments=[{VOCABULARY: (1, 1)}])).wait()
    assert forward.sample(sample_rows(1)).wait().tokens[0] >= 0


@pytest.mark.parametrize(
    ("error", "lost", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), False, MemoryError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), False, MemoryError),
        (RuntimeError("shapes differ"), False, RuntimeError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), True, DeviceLostError),
    ],
)
def test_errors_get_their_tier(monkeypatch, error, lost, expected):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    device = Device(WHERE)
    if lost:
        monkeypatch.setattr(device, "synchronize", fail)
    with pytest.raises(expected) as caught, device.in_use():
        raise error
    assert caught.type is expected


def test_the_cache_takes_what_a_step_and_the_draft_model_leave(monkeypatch):
    def blocks(spare, **options):
        monkeypatch.setattr(Device, "spare_bytes", lambda device, utilization: int(spare * utilization))
        return builder(model, kv_cache_tokens=None, gpu_memory_utilization=0.5, **options).capacity().blocks

    def footprint(config, dtype, batch_tokens):
        architecture = inspect("tiny", config)
        return memory.footprint(architecture, CacheLayout.of(architecture.attention), dtype, batch_tokens, 256)

    model, draft = small_model("llama"), tiny_config("qwen3")
    own = footprint(model.config, torch.float32, 64)
    assert own.block_bytes == 2 * 2 * 2 * 32 * 16 * 4
    assert blocks(2 * (own.fixed_bytes + 100 * own.block_bytes)) == 100
    with pytest.raises(ConfigError, match=r"no room for a KV cache.*gpu_memory_utilization"):
        blocks(2 * own.fixed_bytes)

    both = np.add(own, footprint(draft, torch.float32, 64 + 256).plus(4 * inspect("tiny", draft).weights))
    assert blocks(2 * (both[0] + 70 * both[1]), traits={"draft": inspect("tiny", draft)}) == 70


@pytest.mark.parametrize(
    ("family", "stored", "wanted", "old", "expected"),
    [
        ("llama", "float32", "auto", False, "bfloat16"),
        ("llama", "float16", "auto", False, "float16"),
        ("llama", "bfloat16", "auto", True, "float16"),
        ("gemma2", "bfloat16", "auto", True, "float32"),
        ("llama", "bfloat16", "float32", False, "float32"),
    ],
)
def test_the_dtype(monkeypatch, family, stored, wanted, old, expected):
    monkeypatch.setattr(runners, "_predates_ampere", lambda where: old)
    chosen = runners.choose_dtype(small_settings(dtype=wanted), tiny_config(family, dtype=stored), WHERE)
    assert chosen == getattr(torch, expected)


@needs_gpu
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_narrow_types_stay_close_to_float32(family, dtype):
    expected = decode(build(small_model(family)), PROMPTS, 1)[1]
    assert decode(build(small_model(family).to(dtype)), PROMPTS, 1)[1] == pytest.approx(expected, abs=0.3)


@needs_gpu
def test_a_checkpoint_and_its_draft_model_load_on_the_instances_gpu(tmp_path):
    model, last = small_model("qwen3"), torch.cuda.device_count() - 1
    model.save_pretrained(tmp_path)
    folder = str(tmp_path)
    options = {"dtype": "float32", "kv_cache_tokens": None, "gpu_memory_utilization": 0.3}
    settings = small_settings(model=folder, draft_model=folder, **options)
    target = load_runner(settings, last)
    draft = load_draft_runner(settings, load_whole(settings), target.capacity, last)
    assert target._device.where == torch.device("cuda", last)
    assert draft.capacity.blocks == target.capacity.blocks
    with ThreadPoolExecutor(1) as other_thread:
        for runner in (target, draft):
            tokens, _ = other_thread.submit(decode, runner, PROMPTS, 4).result()
            assert tokens == [generate(model, prompt, 4) for prompt in PROMPTS]
    with pytest.raises(ConfigError, match="PyTorch sees only"):
        load_runner(settings, last + 1)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_next"])
def test_two_steps_are_queued_without_a_wait(family):
    runner, context = build(small_model(family)), SpanContext(states={3: {}})
    assert family != "llama" or isinstance(runner._runner, FusedRunner)
    runner.forward(Batch.of([Span([1, 2, 3], 0, [[0]], context=context)]))
    context.states[4] = {}
    rows = sample_rows(
        1, [{3: (2, 1)}], np.full((1, 10), -1, np.int32), temperature=1, top_k=5, logprobs=3, mask_rows=0
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = runner.forward(Batch.of([Span([4], 3, [[0]], 1, context=context)])).sample(rows)
        second = runner.forward(Batch.of([Span([0], 4, [[0]], 1, context=context, fed_row=0)])).sample(rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(first.wait().tokens + second.wait().tokens) >= 0


@needs_gpu
def test_uploads_that_wait_behind_a_busy_device_keep_their_values():
    device, buffer = Device(WHERE), torch.zeros(64, dtype=torch.int32, device=WHERE)
    torch.cuda._sleep(10**9)
    arrays = [np.full(64, number, np.int32) for number in range(20)]
    sums = [device.upload_into(buffer, [array])[0] + device.upload_meanwhile([array])[0] for array in arrays]
    assert torch.stack(sums).tolist() == [[2 * number] * 64 for number in range(20)]


@needs_gpu
def test_real_memory_is_measured_and_running_out_is_survived():
    gc.collect()  # earlier tests' caches
    runner = build(small_model("llama"), kv_cache_tokens=None, gpu_memory_utilization=0.15)
    total = torch.cuda.mem_get_info(WHERE)[1]
    assert 0.05 * total < torch.cuda.memory_reserved(WHERE) <= 0.15 * total
    with pytest.raises(ConfigError, match="ran out of memory"):
        build(small_model("llama"), kv_cache_tokens=total)
    assert decode(runner, PROMPTS, 2)[0] == [generate(small_model("llama"), prompt, 2) for prompt in PROMPTS]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_span_gets_samples_logprobs_and_hidden_states(family):
    check_outputs(build(small_model(family, num_hidden_layers=1)), small_model(family, num_hidden_layers=1))


def test_a_layer_whose_buffers_are_computed_after_the_weights_loads(tmp_path, monkeypatch):
    (model := small_model("falcon_h1", num_hidden_layers=2)).save_pretrained(tmp_path)
    monkeypatch.setattr("bulkhead.model.loading.make_builder", lambda *given: runners.Builder(*given[:2], WHERE))
    runner = load_runner(small_settings(model=str(tmp_path), dtype="float32"))
    assert decode(runner, [[7, 8]], 2)[0] == [generate(model, [7, 8], 2)]


def test_an_adapter_and_the_base_model_share_a_batch(tmp_path):
    model, prompt = small_model("llama", num_hidden_layers=1), PROMPTS[1]
    merged = save_adapter(model, tmp_path, 0, scale=0.3)
    with torch.inference_mode():
        expected = torch.cat([each.model(torch.tensor([prompt]))[0][0] for each in (merged, model, merged)])
    runner = build(model, lora_modules={"mine": str(tmp_path)})
    adapted = SpanContext(adapter=load_adapter("mine", str(tmp_path), ["tiny"], runner.adapters).weights)
    contexts = enumerate([adapted, SpanContext(), adapted])
    batch = Batch.of([Span(prompt, 0, [[block]], hidden_states=2, context=context) for block, context in contexts])
    np.testing.assert_allclose(runner.forward(batch).hidden_states(), expected, atol=1e-3)
