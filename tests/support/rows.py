"""What a runner is told of the rows that it samples."""

import numpy as np

from bulkhead.model.batch import SampleRows


def rows_for(count, vocabulary, allowed=None, adjustments=(), **values):
    """`allowed` is [count, vocabulary] of bool; `adjustments` are (token, penalty, bias), for every row."""
    bits = np.zeros((count, -(-vocabulary // 32) * 32), dtype=bool)
    bits[:, :vocabulary] = True if allowed is None else allowed
    tokens, penalties, biases = np.tile(np.array(adjustments).reshape(-1, 3), (count, 1)).T
    return SampleRows.of(
        count,
        np.packbits(bits, axis=1, bitorder="little").view(np.int32),
        **{"uniform": 0.5, "mask_rows": -1 if allowed is None else np.arange(count)} | values,
        adjust_starts=np.arange(count + 1) * len(adjustments),
        adjust_tokens=tokens,
        adjust_penalties=penalties,
        adjust_biases=biases,
    )
