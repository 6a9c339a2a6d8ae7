"""Compile each launch of each kernel for the compute capabilities given, with no device. Prints one JSON line each."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from bulkhead.model.cuda.kernels import attention, experts, layers, low_rank, sampling
from bulkhead.model.cuda.products import pack
from bulkhead.model.cuda.step import Step
from bulkhead.model.linear import Linear

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.matrices import FORMS, random_matrix


def launch_all():
    """Llama-3-8B's sizes, then the options that it does not use, on the widest heads that a family has."""
    ints, floats = torch.zeros(16, dtype=torch.int32), torch.zeros(16)

    def halves(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    def step(tile_rows, splits):
        return Step(*[ints] * 7, tile_rows, splits, 1)

    cache, norm = halves(2, 16, 8, 128), halves(128)
    plain = SimpleNamespace(scale=0.1, window=None, chunk=None, soft_cap=None, sinks=None)
    rich = SimpleNamespace(scale=0.1, window=4096, chunk=None, soft_cap=50, sinks=halves(16))
    attention.store(halves(1, 8, 128), halves(1, 8, 128), cache, step(16, 1))
    for decode_or_prefill in (step(16, 32), step(64, 1)):
        attention.attend(halves(1, 32, 128), cache, decode_or_prefill, plain)
    attention.attend(halves(1, 16, 256), halves(2, 16, 8, 256), step(64, 1), rich)
    for decode_or_prefill in (step(16, 8), step(64, 1)):  # as in Gemma 4's layers of full attention
        attention.attend(halves(1, 16, 512), halves(2, 16, 2, 512), decode_or_prefill, plain)
    chunked = SimpleNamespace(scale=0.1, window=None, chunk=8192, soft_cap=None, sinks=None)
    attention.attend(halves(1, 32, 128), cache, step(64, 1), chunked)
    for rows in (8, 512):
        experts.grouped_linear(Linear(halves(15, 1536, 2048), halves(15, 1536)), halves(rows, 2048), ints)
    for options in FORMS.values():
        for shape, rows in (((64, 2048), 1), ((64, 2048), 512), ((15, 64, 2048), 8)):
            layer = Linear(random_matrix(shape, **options), halves(*shape[:-1]))
            product = pack(SimpleNamespace(where="cpu", processors=132), torch.bfloat16, layer)
            product(halves(rows, 2048), ints if len(shape) > 2 else None)
    low_rank.add_updates(halves(1, 4096), halves(1, 6144)[:, :4096], torch.zeros(1, 3, dtype=torch.int64), 0)
    layers.add_and_norm(halves(1, 4096), halves(1, 4096), halves(4096), 1e-5)
    normed = SimpleNamespace(query_norm=norm, key_norm=norm)
    layers.rotate_and_store(halves(1, 48 * 128), cache, step(16, 1), floats, normed, 1e-5)
    layers.gate(halves(1, 2 * 14336))
    values = sampling.masked(halves(1, 128256), ints, ints, ints)
    sampling.adjust(values, ints, ints, floats, floats)
    sampling.choose(values, floats, ints, floats, floats, floats)


def compile_for(capability):
    """A driver that only names its target makes Triton specialise and compile just as it would for a launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def run(*arguments, **options):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            facts = {"kernel": compiled.name, "shared": compiled.metadata.shared, "bytes": len(compiled.asm["cubin"])}
            print(json.dumps({"capability": capability, **facts}))

        return run

    triton.JITFunction.__getitem__ = compile_only
    launch_all()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_for(int(argument))
