"""Thousands of good, bad, cancelled and disconnected requests over a small cache. Exits 1 if anything is amiss.

A client that stays counts its final responses. For one that leaves, the server's count of open senders is the witness.
"""

import argparse
import json
import queue
import random
import socket
import threading
import time
import urllib.parse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import servers
import tritonclient.grpc as grpc
import workloads

KINDS = {"guided": 25, "new schema": 15, "plain": 15, "bad": 25, "cancelled": 10, "disconnected": 10}
BAD = [
    workloads.guided({"type": "whole"}),
    workloads.guided({"$ref": "#/$defs/nowhere"}),
    {"structured_outputs": {"regex": "(open"}},
    {"chat_template": "{{ 1 / 0 }}"},
    {"temperature": -1},
]
MEMORY_SLACK = 0.05


def request_of(kind: str, rng: random.Random) -> tuple[dict, dict | None]:
    ask = f"{rng.choice(workloads.PEOPLE)} needs {rng.randrange(9)} {rng.choice(workloads.THINGS)}s."
    body = {"messages": [{"role": "user", "content": ask}], "max_tokens": 40, "n": rng.choice([1, 1, 1, 2])}
    most = rng.randrange(10, 10**6) if kind == "new schema" else 9
    schema = {"type": "object", "properties": {"count": {"type": "integer", "minimum": 0, "maximum": most}}}
    schema["required"] = ["count"]
    if kind in ("guided", "new schema"):
        return body | workloads.guided(schema), schema
    if kind == "bad":
        return body | rng.choice(BAD), None
    if kind == "plain":
        return body | {"max_tokens": 8, "stream": rng.random() < 0.5}, None
    endless = rng.choice([{"ignore_eos": True}, {"structured_outputs": {"regex": "[a-z ]{2000}"}}])
    return body | endless | {"max_tokens": 500, "stream": True}, None


def inputs_of(body: dict) -> list[grpc.InferInput]:
    tensor = grpc.InferInput("chat_request", [1], "BYTES")
    return [tensor.set_data_from_numpy(np.array([json.dumps(body).encode()], dtype=object))]


def stay(server: servers.Bulkhead, kind: str, body: dict, schema: dict | None) -> str:
    """Reads the stream to its close, so that a second final response would be seen."""
    answers: queue.Queue = queue.Queue()
    with grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put((result, error)), stream_timeout=300)
        client.async_stream_infer("llm", inputs_of(body))
    responses = list(answers.queue)
    finals = [
        bool(error or result.get_response().parameters["triton_final_response"].bool_param)
        for result, error in responses
    ]
    if finals.count(True) != 1 or not finals[-1]:
        return f"{finals.count(True)} final responses"
    result, error = responses[-1]
    if (kind == "bad") != bool(error):
        return f"unexpected: {error or 'an answer'}"
    for choice in json.loads(result.as_numpy("chat_response")[0])["choices"] if schema else ():
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    return "ok"


def leave(server: servers.Bulkhead, kind: str, body: dict, delay: float) -> str:
    if kind == "cancelled":
        with grpc.InferenceServerClient(server.grpc_address) as client:
            client.start_stream(lambda result, error: None)
            client.async_stream_infer("llm", inputs_of(body))
            time.sleep(delay)
            client.stop_stream(cancel_requests=True)
        return "ok"
    payload, address = json.dumps({"chat_request": json.dumps(body)}), urllib.parse.urlsplit(server.triton_url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /v2/models/llm/generate_stream HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(payload)}\r\n\r\n"
        connection.sendall((head + payload).encode())
        time.sleep(delay)
    return "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--requests", type=int, default=5000)
    args = parser.parse_args()
    flags = ["--trust-request-chat-template", "--set=kv_cache_tokens=512", "--set=guide_cache_mb=16"]
    outcomes: Counter = Counter()
    counting, memory = threading.Lock(), []

    def one(index: int) -> None:
        rng = random.Random(index)
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        body, schema = request_of(kind, rng)
        leaves = kind in ("cancelled", "disconnected")
        outcome = leave(server, kind, body, rng.random() / 2) if leaves else stay(server, kind, body, schema)
        with counting:
            outcomes[kind, outcome] += 1
        if index % (args.requests // 10) == args.requests // 10 - 1:
            memory.append(servers.memory_mb(server.pid))
            print(f"{index + 1} requests: {memory[-1]:.0f} MB", flush=True)

    with servers.bulkhead(args.model, flags) as server:
        with ThreadPoolExecutor(24) as pool:
            list(pool.map(one, range(args.requests)))
        time.sleep(3)
        status = server.status()
    left = {key: status[key] for key in ("senders", "matchers", "blocks_used", "waiting", "running")}
    growth = memory[-1] / memory[2] - 1
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind}: {count} {outcome}")
    print(f"preemptions: {status['preemptions']}; left over: {left}; memory after warm-up: {growth:+.1%}")
    raise SystemExit(int(any(left.values()) or growth > MEMORY_SLACK or any(key[1] != "ok" for key in outcomes)))


if __name__ == "__main__":
    main()
