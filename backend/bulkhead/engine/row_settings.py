"""The sampling settings that all of a request's rows share, packed once, so that a step only has to join them."""

import numpy as np

from bulkhead.protocol.sampling_params import SamplingParams

ROW_SETTINGS = np.dtype([("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("logprobs", "i4")])
_COLDEST = 1e-5  # below this a temperature is greedy, where dividing by it would overflow


def row_settings(params: SamplingParams) -> bytes:
    temperature = params.temperature if params.temperature >= _COLDEST else 0
    logprobs = -1 if params.logprobs is None else params.logprobs
    values = temperature, max(params.top_p, 1e-9), params.min_p, max(params.top_k, 0), logprobs
    return np.array(values, ROW_SETTINGS).tobytes()
