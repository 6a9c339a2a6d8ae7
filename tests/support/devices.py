"""Batches and sampling rows for the tests of the CUDA path, which run on a GPU or under TRITON_INTERPRET=1."""

from dataclasses import replace

import numpy as np
import torch

from bulkhead.config.settings import Settings
from bulkhead.model.batch import Batch, SampleRows, Span, SpanContext
from bulkhead.model.cuda import runners
from bulkhead.model.inspection.support import inspect
from bulkhead.protocol.prompt import BLOCK_SIZE
from support.models import build_runner, tiny_model

ON_GPU = torch.cuda.is_available()
WHERE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
NARROW = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]  # the interpreter cannot multiply bfloat16
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
VOCABULARY = 300


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=tolerance)


def small_model(family, **changes):
    return tiny_model(family, vocab_size=VOCABULARY, **changes)


def small_settings(**options):
    return Settings(**{"model": "tiny", "kv_cache_tokens": 512, "max_num_batched_tokens": 64, **options})


def build(model, **options):
    return build_runner(model, builder(model, **options))


def builder(model, record=None, traits=None, **options):
    """`traits` replace fields of the architecture."""
    settings = small_settings(dtype=str(model.dtype).removeprefix("torch."), **options)
    return runners.Builder(settings, replace(inspect("tiny", model.config), **traits or {}), WHERE, record)


def scattered_blocks(lengths, blocks):
    free = np.random.default_rng(0).permutation(blocks).tolist()
    return [[free.pop() for _ in range(-(-length // BLOCK_SIZE))] for length in lengths]


def sample_rows(count, adjustments=None, masks=None, **columns):
    """Greedy, unless `columns` say otherwise. `adjustments` gives each row a {token: (penalty, bias)}."""
    adjustments = adjustments or [{}] * count
    penalties, biases = np.array([pair for row in adjustments for pair in row.values()]).reshape(-1, 2).T
    starts, tokens = np.cumsum([0, *map(len, adjustments)]), [token for row in adjustments for token in row]
    columns |= {
        "adjust_starts": starts,
        "adjust_tokens": tokens,
        "adjust_penalties": penalties,
        "adjust_biases": biases,
    }
    return SampleRows.of(count, masks, **columns)


def decode(runner, prompts, count):
    """Greedy tokens and their logprobs. The first step samples nothing, and the second mixes chunks of all sizes."""
    groups = len(runner.capacity.windows)
    tables = scattered_blocks(
        [len(prompt) + count for prompt in prompts for _ in range(groups)], runner.capacity.blocks
    )
    sequences, states = [list(prompt) for prompt in prompts], [{} for _ in prompts]

    def span(index, start, end, sampled):
        states[index][end] = {}
        return Span(
            sequences[index][start:end],
            start,
            tables[index * groups : (index + 1) * groups],
            sampled,
            context=SpanContext(states[index]),
        )

    done = [len(prompts[0]) // 2] + [0] * (len(prompts) - 1)
    runner.forward(Batch.of([span(0, 0, done[0], 0)]))
    logprobs = []
    for _ in range(count):
        future = runner.forward(Batch.of([span(i, done[i], len(tokens), 1) for i, tokens in enumerate(sequences)]))
        done = [len(tokens) for tokens in sequences]
        sampled = future.sample(sample_rows(len(prompts), logprobs=0)).wait()
        logprobs += [report.logprob for report in sampled.logprobs.values()]
        for tokens, token in zip(sequences, sampled.tokens, strict=True):
            tokens.append(token)
    return [tokens[-count:] for tokens in sequences], logprobs


def check_outputs(runner, reference):
    """One batch whose spans want samples, logprobs and hidden states, against transformers' own forward pass."""
    first, second = [11, 250, 7, 7, 90, 31], [5, 6, 280]
    with torch.inference_mode():
        ours, other = (reference(torch.tensor([each]), output_hidden_states=True) for each in (first, second))
    targets = {0: first[1], 3: first[4], 5: 42}
    spans = [
        Span(first, 0, [[0]], samples=1, targets=targets, hidden_states=2),
        Span(second, 0, [[1]], samples=2, targets={0: second[1]}, hidden_states=3),
    ]
    forward = runner.forward(Batch.of(spans))
    logits = torch.cat([ours.logits[0, -1:], other.logits[0, -2:]])
    assert forward.sample(sample_rows(3)).wait().tokens == logits.argmax(-1).tolist()
    logprobs = ours.logits[0].log_softmax(-1)[list(targets), list(targets.values())].tolist()
    logprobs.append(other.logits[0, 0].log_softmax(-1)[second[1]].item())
    np.testing.assert_allclose([each.logprob for each in forward.logprobs()], logprobs, atol=1e-3)
    hidden = torch.cat([ours.hidden_states[-1][0, -2:], other.hidden_states[-1][0]])
    np.testing.assert_allclose(forward.hidden_states(), hidden, atol=1e-3)
