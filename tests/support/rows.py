"""What a runner is told of the rows that it samples."""

import numpy as np

from bulkhead.model.batch import SampleRows


def rows_for(count, vocabulary, allowed=None, adjustments=(), **values):
    """`allowed` is [count, vocabulary] of bool; `adjustments` are (token, penalty, bias), for every row."""

    def column(name, default, dtype):
        return np.broadcast_to(values.get(name, default), count).astype(dtype)

    bits = np.zeros((count, -(-vocabulary // 32) * 32), dtype=bool)
    bits[:, :vocabulary] = True if allowed is None else allowed
    tokens, penalties, biases = np.tile(np.array(adjustments).reshape(-1, 3), (count, 1)).T
    floats = {"temperature": 0, "top_p": 1, "min_p": 0, "uniform": 0.5}
    integers = {"top_k": 0, "drafts": -1, "logprobs": -1, "mask_rows": -1 if allowed is None else np.arange(count)}
    return SampleRows(
        **{name: column(name, default, np.float32) for name, default in floats.items()},
        **{name: column(name, default, np.int32) for name, default in integers.items()},
        masks=np.packbits(bits, axis=1, bitorder="little").view(np.int32),
        adjust_starts=np.arange(count + 1, dtype=np.int32) * len(adjustments),
        adjust_tokens=tokens.astype(np.int32),
        adjust_penalties=penalties.astype(np.float32),
        adjust_biases=biases.astype(np.float32),
    )
