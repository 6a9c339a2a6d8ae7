import math

import numpy as np
import pytest
import torch

from bulkhead.model import sampling
from bulkhead.model.batch import NOT_FINITE, NOTHING_ALLOWED
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.sampler import Sampler
from support.devices import NARROW, ON_GPU, WHERE, sample_rows

WIDTH = 4096 + 907  # more than one chunk, and no whole number of mask words


def masks_of(*allowed, width=WIDTH):
    bits = np.zeros((len(allowed), width + -width % 32), bool)
    for row, tokens in zip(bits, allowed, strict=True):
        row[list(tokens)] = True
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32)


def check(logits, rows):
    actual, expected = Sampler(Device(WHERE)).queue(logits.to(WHERE), rows).wait(), sampling.sample(logits, rows)
    assert actual.tokens == expected.tokens
    assert actual.logprobs.keys() == expected.logprobs.keys()
    for row, report in expected.logprobs.items():
        assert actual.logprobs[row].logprob == pytest.approx(report.logprob, abs=1e-4)
        assert actual.logprobs[row].rank == report.rank
        assert dict(actual.logprobs[row].top) == pytest.approx(dict(report.top), abs=1e-4)
    return actual


@pytest.mark.parametrize("width", [WIDTH, 128256] if ON_GPU else [WIDTH])
def test_mixed_rows_match_the_reference(width):
    random, count = np.random.default_rng(0), 16
    logits = torch.from_numpy(random.normal(0, 4, (count, width)).astype(np.float32))
    favourites = logits.topk(4).indices.tolist()
    rows = sample_rows(
        count,
        temperature=random.choice([0, 0.6, 1, 1.4], count),
        top_k=random.choice([0, 0, 1, 40, 2**31 - 1], count),
        top_p=random.choice([1, 1, 0.9, 0.5, 1e-9], count),
        min_p=random.choice([0, 0, 0.05, 1], count),
        uniform=random.random(count),
        logprobs=random.choice([-1, 0, 5], count),
        mask_rows=random.choice([-1, 1, 3], count),
        masks=masks_of([], range(0, width, 3), [], [31, 32, width - 1], width=width),
        adjustments=[{tokens[row % 4]: (1.3, -0.5), width - 1: (2, 6)} for row, tokens in enumerate(favourites)],
    )
    chosen = check(logits, rows).tokens
    assert {token == tokens[0] for token, tokens in zip(chosen, favourites, strict=True)} == {False, True}


def test_a_cut_is_the_same_whether_few_or_most_weights_reach_it():
    logits = torch.from_numpy(np.random.default_rng(1).normal(0, 1, (1, WIDTH)).astype(np.float32)).expand(4, -1)
    options = {"top_k": [4500, 0, 4000, 0], "top_p": [0.99, 0.999, 0.9, 0.6], "min_p": [0, 0, 0, 0.01]}
    check(logits, sample_rows(4, temperature=1, uniform=[0.3, 0.7, 0.99, 0.5], **options))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_ties_at_a_cut_are_kept_and_a_greedy_tie_takes_the_first(dtype):
    logits = torch.zeros(4, WIDTH, dtype=dtype)
    logits[:, [7, 4096 + 3, 4096 + 7]] = 12
    rows = sample_rows(4, temperature=[0, 1, 1, 1], top_k=[0, 1, 2, 0], top_p=[1, 1, 1, 0.1], uniform=[0, 0, 0.5, 0.9])
    assert check(logits, rows).tokens == [7, 7, 4096 + 3, 4096 + 7]


def test_the_extreme_random_numbers_stay_inside_the_mask():
    rows = sample_rows(2, temperature=100, uniform=[0, 1 - 2**-24], mask_rows=0, masks=masks_of([4096, 4500]))
    assert check(torch.zeros(2, WIDTH), rows).tokens == [4096, 4500]


@pytest.mark.parametrize("temperature", [0, 1e-5])
def test_a_row_fails_alone(temperature):
    logits = torch.zeros(6, WIDTH)
    logits[:, 9] = 1
    logits[0, 4500], logits[1, 3], logits[2, 3] = math.nan, math.inf, math.nan
    rows = sample_rows(
        6,
        temperature=temperature,
        logprobs=[2, 2, 1, 2, 2, 1],
        mask_rows=[-1, -1, 1, 0, 1, -1],
        masks=masks_of([], [9]),
        adjustments=[{}, {3: (1, -math.inf)}, {}, {}, {9: (1, -math.inf)}, {}],
    )
    assert check(logits, rows).tokens == [NOT_FINITE, NOT_FINITE, 9, NOTHING_ALLOWED, NOTHING_ALLOWED, 9]
