"""The runner alone, for each weight type: what rounding costs, and each kind of step beside the machine's limits.

The divergence is from the same kernels in float32, on a fixed sample of technical prose.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.model.batch import Batch, SampleRows, Span
from bulkhead.model.cpu import operations
from bulkhead.model.cpu.library import libraries
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.linear import Linear
from bulkhead.model.loading import load_runner
from bulkhead.model.quantisation.quantiser import Quantiser
from bulkhead.model.runner import Runner
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead_render import Renderer

TYPES = {"bf16": {}, "int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}}
TEXTS = Path(__file__).with_name("divergence_texts.json")
STEP = 160


def logprobs_of(runner: Runner, texts: list[list[int]]) -> torch.Tensor:
    """The whole distribution after each token. It reads the fused runner's own logits."""
    found = []
    for ids in texts:
        runner.forward(Batch.of([Span(ids, 0, [range(STEP // BLOCK_SIZE)], len(ids))])).sample(
            SampleRows.of(len(ids))
        ).wait()
        found.append(runner._logits[: len(ids), : runner.capacity.vocabulary].log_softmax(-1))
    return torch.cat(found)


def median_seconds(work, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        begun = time.perf_counter()
        work()
        times.append(time.perf_counter() - begun)
    return statistics.median(times)


def step_seconds(runner: Runner, streams: int, tokens: int, context: int) -> float:
    blocks = -(-(context + tokens) // BLOCK_SIZE)
    spans = [Span([7] * tokens, context, [range(at * blocks, (at + 1) * blocks)], 1) for at in range(streams)]
    return median_seconds(lambda: runner.forward(Batch.of(spans)).sample(SampleRows.of(streams)).wait(), 9)


def long_prompt_seconds(runner: Runner, length: int) -> float:
    table, step = range(length // BLOCK_SIZE + 1), runner.capacity.batch_tokens
    begun = time.perf_counter()
    for start in range(0, length, step):
        runner.forward(Batch.of([Span([7 + at for at in range(min(step, length - start))], start, [table], 0)]))
    return time.perf_counter() - begun


def machine_limits() -> tuple[float, float]:
    """Bytes a second from memory, and float32 operations a second: each the better of PyTorch's and our kernel's."""
    large, small, rows = torch.ones(16384, 8192), torch.ones(1024, 512), torch.ones(192, 512)
    packed_large, packed_small = (
        operations.PackedLinear(libraries()[0], operations.Arena(), Linear(each)) for each in (large, small)
    )
    reading = min(median_seconds(work, 5) for work in (large.sum, lambda: packed_large(large[:1])))
    product = min(median_seconds(work, 200) for work in (lambda: rows @ small.T, lambda: packed_small(rows)))
    return large.nbytes / reading, 2 * len(rows) * small.numel() / product


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--long-prompt", type=int, default=8000, help="tokens; 0 leaves it out")
    args = parser.parse_args()
    tokenizer, architecture = Renderer.from_pretrained(args.model).tokenizer, load_architecture(args.model)
    texts = [tokenizer.encode(text).ids[:STEP] for text in json.loads(TEXTS.read_text())]
    bandwidth, peak = machine_limits()
    print(f"{libraries()[0].name}: {bandwidth / 1e9:.1f} GB/s from memory, {peak / 1e9:.0f} GFLOP/s in float32")
    exact = logprobs_of(load_runner(Settings(model=args.model, dtype="float32")), texts)
    for name in args.types:
        settings, begun = Settings(model=args.model, dtype="bfloat16", **TYPES[name]), time.perf_counter()
        runner = load_runner(settings)
        loading, rounded = time.perf_counter() - begun, logprobs_of(runner, texts)
        divergence, same = (exact.exp() * (exact - rounded)).sum(-1).mean(), exact.argmax(-1) == rounded.argmax(-1)
        print(f"{name}: loaded in {loading:.0f} s; KL {divergence:.4f}, the same top token {same.float().mean():.1%}")
        size = Quantiser(settings, architecture).packed_bytes(torch.bfloat16)
        one, many, prompt = (step_seconds(runner, *shape) for shape in ((1, 1, 128), (16, 1, 128), (1, STEP, 0)))
        print(f"  1 stream: {one * 1e3:.1f} ms, {size / one / bandwidth:.0%} of the bandwidth")
        print(f"  16 streams: {many * 1e3:.1f} ms, {size / many / bandwidth:.0%} of the bandwidth")
        share = 2 * STEP * architecture.active_weights / prompt / peak
        print(f"  {STEP} prompt tokens: {prompt * 1e3:.0f} ms, {share:.0%} of float32's peak", flush=True)
        if args.long_prompt:
            print(
                f"  {args.long_prompt} prompt tokens: {long_prompt_seconds(runner, args.long_prompt):.1f} s", flush=True
            )
        del runner


if __name__ == "__main__":
    main()
