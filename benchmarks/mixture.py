"""A step of a mixture of experts on the CPU, beside a dense model of its active size and beside transformers.

The mixture has the shape of Granite 3.1 1B-A400M in Qwen3's layers, and random weights: 24 layers of 32 experts,
of which a token uses 8. The contenders take turns, and each figure is the median of their steps.
"""

import argparse
import copy
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bulkhead.config.settings import Settings
from bulkhead.model.batch import Batch, SampleRows, Span
from bulkhead.model.inspection.support import inspect
from bulkhead.model.loading import make_builder
from bulkhead.model.runner import Runner
from bulkhead.system import usable_cores

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.models import build_runner

SHARED = {"vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 24, "tie_word_embeddings": True}
SHARED |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
MIXTURE = transformers.Qwen3MoeConfig(num_experts=32, num_experts_per_tok=8, moe_intermediate_size=512, **SHARED)
DENSE = transformers.Qwen3Config(intermediate_size=8 * 512, **SHARED)
STEPS = {"1 stream": (1, 1), "16 streams": (16, 1), "160 prompt tokens": (1, 160)}
"""Sequences, and tokens of each."""

Step = Callable[[list[list[int]]], Any]


def random_model(config: Any, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()


def our_runner(config: Any, quantization: str | None = None) -> Runner:
    settings = Settings(model="random", device="cpu", dtype="bfloat16", max_model_len=512, quantization=quantization)
    builder = make_builder(settings, inspect("random", config), torch.device("cpu"))
    return build_runner(random_model(config, torch.bfloat16), builder)


def our_step(runner: Runner, sequences: list[list[int]]) -> None:
    torch.set_num_threads(1)  # as in a server
    spans = [Span(tokens, 0, [range(10 * index, 10 * index + 10)], 1) for index, tokens in enumerate(sequences)]
    runner.forward(Batch.of(spans)).sample(SampleRows.of(len(spans))).wait()


@torch.inference_mode()
def their_step(model: Any, sequences: list[list[int]]) -> None:
    torch.set_num_threads(usable_cores())
    model(torch.tensor(sequences), logits_to_keep=1).logits.argmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    contenders: dict[str, Step] = {
        "Bulkhead, mixture": partial(our_step, our_runner(MIXTURE)),
        "Bulkhead, dense": partial(our_step, our_runner(DENSE)),
        "Bulkhead, mixture, int8": partial(our_step, our_runner(MIXTURE, "int8")),
        "Bulkhead, dense, int8": partial(our_step, our_runner(DENSE, "int8")),
        "transformers, mixture, bf16": partial(their_step, random_model(MIXTURE, torch.bfloat16)),
        "transformers, mixture, float32": partial(their_step, random_model(MIXTURE, torch.float32)),
    }
    print("| ms a step |", " | ".join(STEPS), "|")
    seconds: dict[tuple[str, str], list[float]] = {(name, step): [] for name in contenders for step in STEPS}
    rng = random.Random(0)
    for _ in range(rounds):
        for name, step in seconds:
            sequences, length = STEPS[step]
            tokens = [rng.choices(range(SHARED["vocab_size"]), k=length) for _ in range(sequences)]
            time.sleep(0.3)  # the last contender's threads stop spinning
            begun = time.perf_counter()
            contenders[name](tokens)
            seconds[name, step].append(time.perf_counter() - begun)
    for name in contenders:
        print(f"| {name} |", " | ".join(f"{1000 * statistics.median(seconds[name, step]):.0f}" for step in STEPS), "|")


if __name__ == "__main__":
    main()
