"""The `Forward` of every runner whose pass ends in tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from bulkhead.model.batch import Batch, Floats, Ints, SampleRows
from bulkhead.model.runner import PendingTokens

Sampler = Callable[[torch.Tensor, SampleRows], PendingTokens]


@dataclass(frozen=True)
class TensorOutputs:
    batch: Batch
    logits: torch.Tensor  # [batch.with_logits, vocabulary]
    hidden: torch.Tensor  # [batch.hidden, hidden size]
    sampler: Sampler

    @torch.inference_mode()
    def sample(self, rows: SampleRows) -> PendingTokens:
        return self.sampler(self.logits[: len(self.batch.sampled)], rows)

    def logprobs(self) -> Floats:
        return target_logprobs(self.logits[len(self.batch.sampled) :], self.batch.targets)

    def hidden_states(self) -> Floats:
        return self.hidden.float().cpu().numpy()


def target_logprobs(logits: torch.Tensor, targets: Ints) -> Floats:
    columns = torch.from_numpy(targets).to(logits.device, torch.long)[:, None]
    return logits.float().log_softmax(-1).gather(1, columns)[:, 0].cpu().numpy()
