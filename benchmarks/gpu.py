"""The engine on one GPU, against transformers and the memory bandwidth. It needs no server and no download.

The model has Llama-3-8B's shape and random weights. Every contender samples at temperature 1 from prompts of the same
length, and its time includes the prefill. The engine has its default settings, so drafts are on.
"""

import argparse
import gc
import json
import math
import queue
import random
import string
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.cuda import runners
from bulkhead.model.cuda.device import Device
from bulkhead.model.inspection.support import inspect
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.system import tune_collector
from bulkhead_render import Guide

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.models import build_runner

SHAPE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"8b": (128256, 4096, 14336, 32, 32), "tiny": (512, 64, 64, 1, 4)}
EOS = 0
FIELDS = {"customer_name": {"type": "string"}, "is_active": {"type": "boolean"}, "delivery_note": {"type": "string"}}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
RECORDS = Guide("json_schema", json.dumps({"type": "array", "items": RECORD}))
STRING_TOKENS = 6

Prompts = list[list[int]]
Contender = Callable[[Prompts, int], int]
"""Generates up to so many tokens for each prompt, and returns how many there were in all."""


def synthetic_tokenizer(size: int) -> Tokenizer:
    """Byte-level: EOS, every byte, some of JSON's punctuation, and then short words with and without a space."""
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    words = ("".join(letters) for length in count(1) for letters in product(string.ascii_lowercase, repeat=length))
    pieces = chain(
        ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), '{"', '":', '",', '"}', space + '"'],
        (piece for word in words for piece in (word, space + word) if len(piece) > 1),
    )
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(islice(pieces, size))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer


def record_biases(tokenizer: Tokenizer) -> dict[int, float]:
    """Left to itself, a random model would never end a string, and would end the list at once."""
    vocabulary = tokenizer.get_vocab()
    return {vocabulary['"']: math.log(len(vocabulary) / STRING_TOKENS), vocabulary["]"]: -100}


def random_model(shape: str, device: Device) -> Any:
    sizes = dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=sizes["num_attention_heads"] // 4, max_position_embeddings=8192, eos_token_id=EOS
    )
    torch.manual_seed(0)
    with device.where:
        dtype = torch.bfloat16 if device.is_gpu else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def bandwidth(device: Device) -> float:
    """Bytes a second: the better of a reduction and a copy."""
    source = torch.ones(1 << (29 if device.is_gpu else 20), device=device.where)
    target = torch.empty_like(source)

    def rate(run: Callable[[], object], traffic: int) -> float:
        run()
        device.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            run()
        device.synchronize()
        return 20 * traffic / (time.perf_counter() - start)

    return max(rate(source.sum, source.nbytes), rate(partial(target.copy_, source), 2 * source.nbytes))


def with_generate(model: Any, prompts: Prompts, tokens: int) -> int:
    ids = torch.tensor(prompts, device=model.device)
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": EOS}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].cpu().numel()


def with_continuous_batching(manager: Any, prompts: Prompts, tokens: int) -> int:
    manager.add_requests(prompts, max_new_tokens=tokens)
    results = [manager.get_result(timeout=120) for _ in prompts]
    if problems := [result.error if result else "no result" for result in results if not result or result.error]:
        raise RuntimeError(f"transformers' continuous batching failed: {problems[0]}")
    return sum(len(result.generated_tokens) for result in results)


def with_engine(engine: Engine, guide: Guide | None, biases: dict[int, float], prompts: Prompts, tokens: int) -> int:
    updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
    for seed, prompt in enumerate(prompts):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=seed, logit_bias=biases)
        engine.submit(Request(TokenPrompt(prompt), params, updates.put, guide))
    generated = finished = 0
    while finished < len(prompts):
        update = updates.get()
        if update.error:
            raise update.error
        generated += sum(len(output.token_ids) for output in update.outputs)
        finished += update.final
    return generated


def measure(name: str, contender: Contender, options: argparse.Namespace) -> dict[int, float]:
    """Tokens a second, by the number of streams. A first run of the same size pays for compilation and graphs."""
    draw, tokens = random.Random(name), range(1, SHAPES[options.shape][0])
    rates = {}
    for streams in options.streams:
        for _ in range(2):
            prompts = [draw.choices(tokens, k=options.prompt_tokens) for _ in range(streams)]
            start = time.perf_counter()
            rates[streams] = contender(prompts, options.new_tokens) / (time.perf_counter() - start)
        print(f"{name:<34}{streams:>4} streams {rates[streams]:>10.1f} tokens/s", flush=True)
    return rates


def measure_transformers(model: Any, options: argparse.Namespace) -> list[dict[int, float]]:
    rates = [measure("transformers generate", partial(with_generate, model), options)]
    sampling = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=options.new_tokens, eos_token_id=-1
    )
    # Left to itself it takes nearly all free memory, however small the model.
    sizes = {"num_blocks": 16, "max_batch_tokens": 64} if options.shape == "tiny" else {}
    batching = transformers.ContinuousBatchingConfig(**sizes)
    with model.continuous_batching_context_manager(sampling, continuous_batching_config=batching) as manager:
        rates.append(measure("transformers continuous batching", partial(with_continuous_batching, manager), options))
    return rates


def measure_engine(model: Any, device: Device, options: argparse.Namespace) -> list[dict[int, float]]:
    """Plain, then guided."""
    cache_tokens = None if device.is_gpu else 1024
    sizes = {"max_num_seqs": max(options.streams), "kv_cache_tokens": cache_tokens}
    settings = Settings(model="random", dtype=str(model.dtype).removeprefix("torch."), **sizes)
    tokenizer = synthetic_tokenizer(model.config.vocab_size)
    runner = build_runner(model, runners.Builder(settings, inspect("random", model.config), device.where))
    engine = Engine(settings, runner, tokenizer, (EOS,))
    tune_collector()
    try:
        return [
            measure("bulkhead plain", partial(with_engine, engine, None, {}), options),
            measure("bulkhead guided", partial(with_engine, engine, RECORDS, record_biases(tokenizer)), options),
        ]
    finally:
        gc.unfreeze()
        engine.close()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="tiny also runs under TRITON_INTERPRET=1")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--no-baselines", action="store_true", help="leave out transformers")
    options = parser.parse_args(arguments)
    device = Device(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    if not device.is_gpu and options.shape != "tiny":
        parser.error("PyTorch sees no GPU; without one, only --shape tiny runs, under TRITON_INTERPRET=1")

    name = torch.cuda.get_device_name(device.where) if device.is_gpu else "The interpreter (the figures mean nothing)"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    bytes_per_second = bandwidth(device)
    model = random_model(options.shape, device)
    read = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    limit = bytes_per_second / read
    print(f"{bytes_per_second / 1e9:.0f} GB/s over {read / 1e9:.2f} GB of weights: at most {limit:.1f} steps/s")

    plain, guided = measure_engine(model, device, options)
    if 1 in plain:
        print(f"1 stream, share of the bandwidth limit: {plain[1] / limit:.2f} (target 0.80)")
    for streams in options.streams:
        print(f"{streams} streams, guided over plain: {guided[streams] / plain[streams]:.2f} (target 0.95)")
    if options.no_baselines:
        return

    del model  # the engine took it apart
    gc.collect()
    torch.cuda.empty_cache()
    baselines = measure_transformers(random_model(options.shape, device), options)
    for streams in options.streams:
        ratio = plain[streams] / max(rates[streams] for rates in baselines)
        print(f"{streams} streams, plain over the faster baseline: {ratio:.2f} (target: above 1)")


if __name__ == "__main__":
    main()
