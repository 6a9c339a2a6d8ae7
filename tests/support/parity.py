"""Compares the engine's greedy tokens with transformers', while the work is cut up in every way."""

import random
from contextlib import closing
from unittest import mock

from bulkhead.engine import drafts
from bulkhead.engine.scheduler import Scheduler
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation.chain import Draft
from support.engines import Call, assert_nothing_left, make_engine, token_prompt
from support.models import generate

NEW_TOKENS = 20
SQUEEZED = {"max_num_batched_tokens": 13, "kv_cache_tokens": 112}


def mixed_prompts(shared=35):
    rng = random.Random(0)
    start = rng.choices(range(100, 40000), k=shared)
    return [start + rng.choices(range(100, 40000), k=length) for length in (1, 12, 5, 9)] + [start[:3]]


def check_against(reference, model, prompts, kernels="auto", expected=None, **options):
    """Chunking, prefix reuse, preemption, and right and wrong drafts are forced on, and each is seen to happen."""
    expected = expected or [generate(reference, prompt, NEW_TOKENS) for prompt in prompts]
    prompts = list(map(token_prompt, prompts))
    answers = {id(prompt): tokens for prompt, tokens in zip(prompts, expected, strict=True)}
    options = SQUEEZED | {"dtype": "float32", "kernels": kernels, "compiler": "support.compilers:NoGuides"} | options

    def draft_the_answer(drafter, slots, hints):
        """By turns no draft, a right one, and one that goes wrong midway or at once."""
        for slot in slots.tolist():
            generation = drafter._generations[slot]
            prompt, written = generation.request.prompt, int(drafter._slots.generated(slot))
            right = answers[id(prompt)][written : min(written + 3, NEW_TOKENS - 1)]
            tokens = [[], right, [*right[:1], 7, 8], [7]][(len(prompt.token_ids) + written) % 7 % 4][: len(right)]
            drafter.adopt(slot, Draft(tokens, ["ngram-1"] * len(tokens), len(tokens)))

    schedule, preempted = Scheduler.schedule, set()

    def preempt_each_once(scheduler, max_tokens):
        """A model may need so little of the cache that it never runs short."""
        for sequence in scheduler.running.copy():
            if (
                scheduler.cache.slots.generated(sequence.slot) >= NEW_TOKENS // 2
                and (prompt := id(sequence.prompt)) not in preempted
            ):
                preempted.add(prompt)
                scheduler.preempt(sequence)
        return schedule(scheduler, max_tokens)

    with (
        mock.patch.object(Scheduler, "schedule", preempt_each_once),
        mock.patch.object(drafts.Drafter, "draft_unguided", draft_the_answer),
        closing(make_engine(model, **options)) as engine,
    ):
        calls = [Call(engine, prompt, max_tokens=NEW_TOKENS, ignore_eos=True) for prompt in prompts]
        assert [call.tokens() for call in calls] == expected, "concurrent answers differ"
        for _ in range(2):  # the second finds what the first left, a recurrent state too
            again = Call(engine, prompts[1], max_tokens=NEW_TOKENS, ignore_eos=True)
            assert again.tokens() == expected[1], "an answer from the prefix cache differs"
        reusable = (len(prompts[1].token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE
        assert again.wait().cached_tokens >= reusable, "no prefix was reused"
        stats = engine.stats()
        assert stats.preemptions and 0 < stats.accepted_tokens < stats.drafted_tokens, stats
        assert_nothing_left(engine)
    return expected
