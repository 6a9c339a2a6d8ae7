"""Compares our forward pass with transformers' own, on a skeleton.

A trace shows only what passes through transformers' interfaces. This finds all else that mixes tokens or counts their
positions, and that would make one request's answer depend on another's.
"""

import torch

from bulkhead.model.architecture import Architecture
from bulkhead.model.attention import TorchCache
from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.inspection.skeleton import Skeleton
from bulkhead.model.layout import CacheLayout

_TOLERANCE = 1e-2
"""Of the logits' spread. Over transformers' default configs, rounding stays below a tenth of it."""


def agrees(skeleton: Skeleton, architecture: Architecture) -> bool:
    model, cpu = skeleton.model, torch.device("cpu")
    tokens = [(37 * index + 11) % architecture.vocabulary for index in range(9)]
    model.config._attn_implementation = "eager"
    expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    cache = TorchCache(CacheLayout.of(architecture.attention), 2, torch.float32, cpu)
    forward = FlatForward(model, architecture, cache, cpu, states=2)
    context = SpanContext(states={5: {}, 8: {}})
    neighbour = Span(tokens[-3:], 0, [[1]])
    first = forward(Batch.of([neighbour, Span(tokens[:5], 0, [[0]], samples=5, context=context)])).logits
    rest = forward(Batch.of([neighbour, Span(tokens[5:], 5, [[0]], samples=4, context=context)])).logits
    forward.detach()
    error = (torch.cat([first, rest]) - expected).abs().max() / expected.std()
    return bool(error <= _TOLERANCE)
