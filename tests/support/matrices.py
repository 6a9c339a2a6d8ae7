"""Random quantised matrices in each form that a checkpoint or the loader can give."""

import numpy as np
import torch

from bulkhead.model.quantisation.formats import TWICE_FP4
from bulkhead.model.quantisation.matrix import GROUP, LINEAR_LEVELS, Quantised
from bulkhead.model.quantisation.rounding import LEVELS

FORMS = {
    "int8": {},
    "int8 with zeros": {"has_zeros": True, "span": 64},
    "int4": {"levels": LEVELS},
    "GPTQ": {"levels": LINEAR_LEVELS, "span": 128},
    "GPTQ in activation order": {"levels": LINEAR_LEVELS, "has_zeros": True, "span": 64, "is_shuffled": True},
    "AWQ": {"levels": LINEAR_LEVELS, "has_zeros": True, "span": 128},
    "AWQ in groups of 32": {"levels": LINEAR_LEVELS, "has_zeros": True},
    "MXFP4": {"levels": TWICE_FP4},
    "FP8": {"is_float8": True, "span": 128},
}


def random_matrix(shape, levels=None, span=GROUP, has_zeros=False, is_shuffled=False, is_float8=False):
    """Any code can occur. Its weights are about 1 / sqrt(depth) in size."""
    torch.manual_seed(0)
    rows, groups = int(np.prod(shape[:-1])), -(-shape[-1] // GROUP)

    def by_span(values):
        return values[:, :: span // GROUP].repeat_interleave(span // GROUP, 1)[:, :groups]

    codes = torch.randint(256, (rows, groups, GROUP // 2 if levels else GROUP), dtype=torch.uint8)
    if is_float8:
        codes[codes & 0x7F == 0x7F] = 1  # those stand for NaN
    largest = max(map(abs, levels)) if levels else 128
    scales = by_span(torch.rand(rows, groups) + 0.5) / (largest * shape[-1] ** 0.5)
    zeros = by_span(torch.randint(-largest, largest, (rows, groups))).half() if has_zeros else None
    order = torch.randperm(shape[-1]).int() if is_shuffled else None
    return Quantised(shape, codes, scales if is_float8 else scales.half(), zeros, levels, order, is_float8)
