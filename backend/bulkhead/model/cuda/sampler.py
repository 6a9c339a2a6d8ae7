"""Sampling on the device. Everything is queued while the forward pass runs; reading the result is the only wait."""

import numpy as np
import torch

from bulkhead.model import sampling
from bulkhead.model.batch import Sampled, SampleRows
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.kernels import sampling as kernels


def sample(device: Device, logits: torch.Tensor, rows: SampleRows) -> Sampled:
    """As `sampling.sample`."""
    logits, count = logits.contiguous(), len(logits)
    indices, guided = np.arange(count, dtype=np.int32), rows.mask_rows >= 0
    wanted = indices[rows.logprobs >= 0]
    # Only the masks in use travel, so each row's number changes.
    renumbered = np.where(guided, guided.cumsum() - 1, -1).astype(np.int32)
    owners = np.repeat(indices, np.diff(rows.adjust_starts))
    every_row, reported, mask_rows, masks, *rest = device.upload_meanwhile(
        [
            *(indices, wanted, renumbered, rows.masks[rows.mask_rows[guided]]),
            *(owners, rows.adjust_tokens, rows.adjust_penalties, rows.adjust_biases),
            *(rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.uniform),
        ]
    )
    values = kernels.masked(logits, every_row, mask_rows, masks)
    kernels.adjust(values, *rest[:4])
    tokens = kernels.choose(values, *rest[4:])
    if not len(wanted):
        return sampling.assemble(tokens.tolist(), rows, {})

    chosen = tokens.index_select(0, reported).clamp_(min=0).long()  # a failed row's code is no index
    scores = sampling.score(kernels.masked(logits, reported, mask_rows, masks), chosen, rows)
    result = torch.cat([tokens.double(), scores.flatten()]).cpu().numpy()
    by_row = dict(zip(wanted.tolist(), result[count:].reshape(scores.shape).tolist(), strict=True))
    return sampling.assemble(result[:count].astype(int).tolist(), rows, by_row)
