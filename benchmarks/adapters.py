"""What adapters cost: the `json` workload over several, against the base model alone. Run nothing else meanwhile.

The adapters are random, on every linear layer, and so small that the answers stay those of the base model.
"""

import argparse
import random
import shlex
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers
import workloads
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapters(model: str, folder: Path, count: int, rank: int) -> list[str]:
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype="float32"), config)
    for number in range(count):
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.normal_(0, 1e-3)
        adapted.save_pretrained(folder / f"adapter-{number}")
    return [f"adapter-{number}" for number in range(count)]


def score(url: str, names: list[str], seed: int, requests: int, clients: int) -> float:
    """Valid answers a second."""
    rng = random.Random(seed)
    jobs, begun = [workloads.loan(rng) for _ in range(requests)], time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(lambda at: workloads.send(url, jobs[at], names[at % len(names)]), range(requests)))
    return sum(each.status == 200 and each.record is not None for each in results) / (time.perf_counter() - begun)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--serve-flags", default="--quantization int8")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters = save_adapters(args.model, Path(folder), args.adapters, args.rank)
        flags = [*shlex.split(args.serve_flags), "--lora-modules", *(f"{name}={folder}/{name}" for name in adapters)]
        with servers.bulkhead(args.model, flags) as server:
            for names in (["llm"], adapters):
                score(server.url, names, -1, args.clients, args.clients)
            rounds = [
                [score(server.url, names, seed, args.requests, args.clients) for names in (["llm"], adapters)]
                for seed in range(1, args.rounds + 1)
            ]
    base, adapted = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in rounds)
    print(f"Answers/s: {base:.2f} for the base model, {adapted:.2f} over the adapters; the median ratio is {ratio:.2f}")


if __name__ == "__main__":
    main()
