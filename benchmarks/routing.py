"""The prefix cache's hit rate behind the gateway's router, beside round-robin's, on two real workers.

Each conversation is about a document of its own. Between turns the conversations are shuffled, as users' pauses would.
Round-robin sends straight to the workers in turn, with other documents of the same length.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from servers import HOST, MODEL, free_ports

from bulkhead.launch.endpoints import Endpoints
from bulkhead.launch.repository import REPOSITORY
from bulkhead.launch.triton import Triton

Json = dict[str, Any]

WORDS = "river stone market window letter garden engine winter bridge candle forest silver morning island".split()  # noqa: SIM905


def post(port: int, path: str, body: Json) -> Json:
    with urllib.request.urlopen(f"http://{HOST}:{port}{path}", json.dumps(body).encode()) as response:
        return json.load(response)


@contextlib.contextmanager
def cluster(model: str) -> Iterator[tuple[int, list[Endpoints]]]:
    """The gateway's port and the two workers' ports. The workers share this machine's cores."""
    port, *ports = free_ports(7)
    places = [Endpoints(HOST, *ports[:3]), Endpoints(HOST, *ports[3:])]
    settings = {"model": model, "num_threads": max(1, len(os.sched_getaffinity(0)) // 2)}
    with contextlib.ExitStack() as stack:
        workers = []
        for place in places:
            workers.append(Triton(REPOSITORY, place, settings))
            stack.callback(workers[-1].stop)
        for worker in workers:
            worker.wait_until_ready()
        flags = [f"--model={model}", f"--port={port}", "--log-level=warning"]
        flags += [f"--worker={HOST}:{place.grpc}" for place in places]
        command = [sys.executable, "-m", "bulkhead", "gateway", *flags]
        gateway = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(gateway.terminate)
        if not (gateway.stdout and gateway.stdout.readline()):
            raise SystemExit("the gateway did not start")
        yield port, places


def converse(name: str, send: Callable[[Json], Json], args: argparse.Namespace) -> Json:
    rng = random.Random(f"{name}-{args.seed}")

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    def answer(messages: list[Json]) -> Json:
        completion = send({"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0})
        messages.append(completion["choices"][0]["message"])
        return completion["usage"]

    conversations = [[{"role": "system", "content": f"Notes: {words(300)}"}] for _ in range(args.conversations)]
    usages, start = [], time.perf_counter()
    with ThreadPoolExecutor(args.clients) as clients:
        for _ in range(args.turns):
            rng.shuffle(conversations)
            for messages in conversations:
                messages.append({"role": "user", "content": f"What do the notes say of {words(12)}?"})
            usages += clients.map(answer, conversations)
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {
        "routing": name,
        "hit_rate": round(cached / prompt, 3),
        "prompt_tokens_computed": prompt - cached,
        "requests_per_s": round(len(usages) / (time.perf_counter() - start), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    for name, default in (("conversations", 12), ("turns", 4), ("clients", 4), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with cluster(args.model) as (port, places):
        turns = itertools.cycle(places)

        def direct(body: Json) -> Json:
            reply = post(next(turns).http, "/v2/models/llm/generate", {"chat_request": json.dumps(body)})
            return json.loads(reply["chat_response"])

        for _ in places:
            direct({"messages": [{"role": "user", "content": "Warm up."}], "max_tokens": 8})
        print(json.dumps(converse("round-robin", direct, args)), flush=True)
        print(json.dumps(converse("prefix", lambda body: post(port, "/v1/chat/completions", body), args)), flush=True)


if __name__ == "__main__":
    main()
