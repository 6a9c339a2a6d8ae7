"""Embedding short texts over HTTP, against sentence-transformers in this process. Run nothing else meanwhile."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import servers
import workloads
from openai import OpenAI
from sentence_transformers import SentenceTransformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rng, words = random.Random(0), [*workloads.INSTRUCTIONS.split(), *workloads.THINGS, *workloads.PLACES]
    texts = [" ".join(rng.choices(words, k=rng.randrange(4, 20))) for _ in range(args.texts)]
    library = SentenceTransformer(args.model)
    with servers.bulkhead(args.model) as server, OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def served(size: int, clients: int) -> list[list[float]]:
            parts = [texts[start : start + size] for start in range(0, len(texts), size)]
            with ThreadPoolExecutor(clients) as pool:
                replies = pool.map(lambda part: client.embeddings.create(model="llm", input=part), parts)
                return [each.embedding for reply in replies for each in reply.data]

        ways = {
            "sentence-transformers": lambda: library.encode(texts),
            "One request": lambda: served(len(texts), 1),
            "100 texts a request, 4 clients": lambda: served(100, 4),
            "One text a request, 32 clients": lambda: served(1, 32),
        }
        expected, seconds = library.encode(texts), {name: [] for name in ways}
        for _ in range(args.rounds):
            for name, embed in ways.items():
                time.sleep(0.5)  # until the other side's threads have stopped spinning
                begun, vectors = time.perf_counter(), embed()
                seconds[name].append(time.perf_counter() - begun)
                np.testing.assert_allclose(vectors, expected, atol=1e-4)
    rates = {name: len(texts) / statistics.median(times) for name, times in seconds.items()}
    for name, rate in rates.items():
        print(f"{name}: {rate:.0f} texts/s, a ratio of {rate / rates['sentence-transformers']:.2f}")


if __name__ == "__main__":
    main()
