"""The `Forward` of every runner whose pass ends in tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from bulkhead.model import sampling
from bulkhead.model.batch import Batch, Features, Floats, SampleRows
from bulkhead.model.runner import PendingTokens
from bulkhead.protocol.request import Logprobs

Sampler = Callable[[torch.Tensor, SampleRows], PendingTokens]

_SOFTMAX_ROWS = 32
"""At a time, since each takes several float32 copies of the vocabulary."""


@dataclass(frozen=True)
class TensorOutputs:
    batch: Batch
    logits: torch.Tensor  # [batch.with_logits, vocabulary]
    hidden: torch.Tensor  # [batch.hidden, hidden size]
    tapped: Sequence[torch.Tensor]  # each [tokens, hidden size]
    sampler: Sampler

    @torch.inference_mode()
    def sample(self, rows: SampleRows) -> PendingTokens:
        return self.sampler(self.logits[: len(self.batch.sampled)], rows)

    def logprobs(self) -> list[Logprobs]:
        return target_logprobs(self.logits[len(self.batch.sampled) :], self.batch)

    def hidden_states(self) -> Floats:
        return self.hidden.float().cpu().numpy()

    def features(self) -> Features:
        return torch.cat(list(self.tapped), dim=1)


@torch.inference_mode()
def target_logprobs(logits: torch.Tensor, batch: Batch) -> list[Logprobs]:
    """logits: [batch.scored, vocabulary]"""
    targets = torch.from_numpy(batch.targets).to(logits.device, torch.long)
    parts = zip(logits.split(_SOFTMAX_ROWS), targets.split(_SOFTMAX_ROWS), strict=True)
    scores = torch.cat([sampling.score(rows.float(), tokens, batch.alternatives) for rows, tokens in parts])
    return [sampling.as_logprobs(row, batch.alternatives) for row in scores.tolist()]
