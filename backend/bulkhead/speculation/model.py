"""A smaller model with the same tokens, which guesses greedily on its own cache under the target's block tables.

Nothing here can make an answer wrong: a bad guess is only a short draft.
"""

from collections.abc import Mapping
from typing import TypeVar

from bulkhead.model.batch import Batch, SampleRows, Span
from bulkhead.model.runner import Runner
from bulkhead.protocol.prompt import BLOCK_SIZE

MAX_GUESSES = 4
"""Each guess is a forward pass of its own, so long drafts do not pay."""

Key = TypeVar("Key")


def guess(runner: Runner, spans: Mapping[Key, Span], lengths: Mapping[Key, int]) -> dict[Key, list[int]]:
    """Run `spans`, which keep the cache in step with the target's, then continue the sampled ones."""
    guesses: dict[Key, list[int]] = {key: [] for key in spans}
    while spans:
        forward = runner.forward(Batch.of(list(spans.values())))
        sampled = {key: span for key, span in spans.items() if span.samples}
        tokens = forward.sample(SampleRows.of(len(sampled))).wait().tokens if sampled else []
        spans = {}
        for (key, span), token in zip(sampled.items(), tokens, strict=True):
            if token < 0:
                continue
            guesses[key].append(token)
            position = span.start + len(span.tokens)
            if len(guesses[key]) < lengths[key] and position < len(span.block_tables[0]) * BLOCK_SIZE:
                spans[key] = Span([token], position, span.block_tables, samples=1)
    return guesses
