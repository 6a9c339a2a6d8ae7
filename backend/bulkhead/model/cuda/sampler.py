"""Sampling on the device. Everything is queued while the forward pass runs; reading the result is the only wait."""

import numpy as np
import torch

from bulkhead.model import sampling
from bulkhead.model.batch import Batch, Sampled, SampleRows
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.kernels import sampling as kernels
from bulkhead.model.parallel.ranks import ALONE, Ranks
from bulkhead.model.runner import PendingTokens


class Sampler:
    def __init__(self, device: Device, ranks: Ranks = ALONE) -> None:
        self._device = device
        self._ranks = ranks
        self._last_tokens = torch.zeros(0, dtype=torch.int32, device=device.where)

    @torch.inference_mode()
    def queue(self, logits: torch.Tensor, rows: SampleRows) -> PendingTokens:
        """Sample by the rules of `model.sampling`, without waiting for the device."""
        logits, count = logits.contiguous(), len(logits)
        indices, guided = np.arange(count, dtype=np.int32), rows.mask_rows >= 0
        wanted = indices[rows.logprobs >= 0]
        # Only the masks in use travel, so each row's number changes.
        renumbered = np.where(guided, guided.cumsum() - 1, -1).astype(np.int32)
        owners = np.repeat(indices, np.diff(rows.adjust_starts))
        every_row, reported, mask_rows, masks, *rest = self._device.upload_meanwhile(
            [
                *(indices, wanted, renumbered, rows.masks[rows.mask_rows[guided]]),
                *(owners, rows.adjust_tokens, rows.adjust_penalties, rows.adjust_biases),
                *(rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.uniform),
            ]
        )
        values = kernels.masked(logits, every_row, mask_rows, masks)
        kernels.adjust(values, *rest[:4])
        result = kernels.choose(values, *rest[4:])
        self._last_tokens = result.clamp(min=0)  # a failed row's code is no index
        if len(wanted):
            chosen = self._last_tokens.index_select(0, reported).long()
            scores = sampling.score(
                kernels.masked(logits, reported, mask_rows, masks), chosen, int(rows.logprobs.max())
            )
            result = torch.cat([result.double(), scores.flatten()])
        download = self._device.download(result)

        def read() -> Sampled:
            tokens, scored = np.split(download(), [count])
            by_row = scored.reshape(len(wanted), -1).tolist() if len(wanted) else []
            return sampling.assemble(tokens.astype(int).tolist(), rows, dict(zip(wanted.tolist(), by_row, strict=True)))

        return PendingTokens(read)

    def feed(self, batch: Batch, tokens: torch.Tensor) -> None:
        """Write the tokens that were sampled last to their places among `tokens`, on every rank."""
        if not batch.fed.size:
            return
        if self._ranks.is_first:
            if batch.fed[1].max() >= len(self._last_tokens):
                raise ValueError("a span is fed from a row that was not sampled")
            places, rows = self._device.upload_meanwhile(list(batch.fed))
            tokens.index_copy_(0, places.long(), self._last_tokens.index_select(0, rows).to(tokens.dtype))
        self._ranks.broadcast(tokens)
