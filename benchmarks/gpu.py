"""The engine on one GPU, against transformers and the memory bandwidth. It needs no server and no download.

The dense model has Llama-3-8B's shape and random weights. Every contender samples at temperature 1 from prompts of the
same length, and its time includes the prefill. The engine has its default proposers. Each line is printed as it comes.
"""

import argparse
import gc
import json
import math
import queue
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from gpu_cases import CASES, CONTEXT, EOS, SHAPES, drafted_biases, random_model, start, synthetic_tokenizer
from tokenizers import Tokenizer

from bulkhead.engine.engine import Engine
from bulkhead.model.cuda.device import Device
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.system import tune_collector
from bulkhead_render import Guide

FIELDS = {"customer_name": {"type": "string"}, "is_active": {"type": "boolean"}, "delivery_note": {"type": "string"}}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
RECORDS = Guide("json_schema", json.dumps({"type": "array", "items": RECORD}))
STRING_TOKENS = 6

Prompts = list[list[int]]
Contender = Callable[[Prompts, int], int]
"""Generates up to so many tokens for each prompt, and returns how many there were in all."""


def record_biases(tokenizer: Tokenizer) -> dict[int, float]:
    """Left to itself, a random model would never end a string, and would end the list at once."""
    vocabulary = tokenizer.get_vocab()
    return {vocabulary['"']: math.log(len(vocabulary) / STRING_TOKENS), vocabulary["]"]: -100}


def bandwidth(device: Device) -> float:
    """Bytes a second: the better of a reduction and a copy."""
    source = torch.ones(1 << (29 if device.is_gpu else 20), device=device.where)
    target = torch.empty_like(source)

    def rate(run: Callable[[], object], traffic: int) -> float:
        run()
        device.synchronize()
        started = time.perf_counter()
        for _ in range(20):
            run()
        device.synchronize()
        return 20 * traffic / (time.perf_counter() - started)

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
            started = time.perf_counter()
            rates[streams] = contender(prompts, options.new_tokens) / (time.perf_counter() - started)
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


def measure_case(name: str, device: Device, bytes_per_second: float, options: argparse.Namespace) -> dict[int, float]:
    """The plain rates. The bf16 case also prints its ratios to the bandwidth limit and to guided decoding."""
    case = CASES[name]
    model = random_model(options.shape, device, case.is_mixture)
    vocabulary = model.config.vocab_size
    read = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    engine = start(case, model, device, max(options.streams))
    tune_collector()
    try:
        biases = drafted_biases(vocabulary) if case.has_head else {}
        plain = measure(f"bulkhead {name}", partial(with_engine, engine, None, biases), options)
        if case.has_head:
            stats = engine.stats()
            print(f"{name}: {stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted")
        if name == "bf16":
            if 1 in plain:
                print(f"1 stream, share of the bandwidth limit: {plain[1] * read / bytes_per_second:.2f} (target 0.80)")
            guide = partial(with_engine, engine, RECORDS, record_biases(synthetic_tokenizer(vocabulary)))
            print_ratios("guided over plain", measure("bulkhead bf16, guided", guide, options), plain, "0.95")
        return plain
    finally:
        gc.unfreeze()
        engine.close()


def print_ratios(what: str, rates: dict[int, float], others: dict[int, float], target: str | None = None) -> None:
    for streams, rate in rates.items():
        print(f"{streams} streams, {what}: {rate / others[streams]:.2f}" + (f" (target {target})" if target else ""))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "transformers"], default=["bf16", "gptq"])
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="tiny also runs under TRITON_INTERPRET=1")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    options = parser.parse_args(arguments)
    device = Device(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    if not device.is_gpu and options.shape != "tiny":
        parser.error("PyTorch sees no GPU; without one, only --shape tiny runs, under TRITON_INTERPRET=1")
    if options.prompt_tokens + options.new_tokens > CONTEXT:
        parser.error(f"a prompt and its new tokens may have {CONTEXT} tokens together")

    name = torch.cuda.get_device_name(device.where) if device.is_gpu else "The interpreter (the figures mean nothing)"
    bytes_per_second, rates = bandwidth(device), {}
    print(
        f"{name}, {bytes_per_second / 1e9:.0f} GB/s, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for case in options.cases:
        gc.collect()
        torch.cuda.empty_cache()
        if case == "transformers":
            baselines = measure_transformers(random_model(options.shape, device), options)
            best = {streams: max(each[streams] for each in baselines) for streams in options.streams}
            print_ratios("plain over the faster baseline", rates.get("bf16", {}), best, "above 1")
            continue
        rates[case] = measure_case(case, device, bytes_per_second, options)
        if (usual := "mixture" if CASES[case].is_mixture else "bf16") in rates and case != usual:
            target = "2 for one stream" if case in ("gptq", "awq", "int4") else None
            print_ratios(f"{case} over {usual}", rates[case], rates[usual], target)


if __name__ == "__main__":
    main()
