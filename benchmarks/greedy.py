"""How long a small request takes beside one client whose requests are legal but greedy.

Each greedy client runs twice: once when both clients give a `user`, and once when neither does.
"""

import argparse
import contextlib
import json
import random
import resource
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import servers
import workloads
from workloads import Job, guided

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
Requests = list[tuple[str, dict]]


def say(text: str, **fields: object) -> tuple[str, dict]:
    return CHAT, {"messages": [{"role": "user", "content": text}], **fields}


def ids(count: int, **fields: object) -> tuple[str, dict]:
    return TEXT, {"prompt": random.choices(range(500, 45000), k=count), **fields}


def ambiguous(**fields: object) -> tuple[str, dict]:
    """A new grammar that cannot end, and whose masks grow slower with every token."""
    grammar = f'root ::= (text text text)+ "\\u0002{random.getrandbits(40):x}"\ntext ::= text text | [a-z ]'
    return say("Write.", structured_outputs={"grammar": grammar}, max_tokens=500, **fields)


def new_enum(size: int) -> dict:
    return guided({"enum": [f"{random.getrandbits(40):x}" for _ in range(size)]})


HEAVY_SAMPLING = {
    "logit_bias": dict.fromkeys(range(1000, 5096), 0.01),
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "bad_words": [f"no such phrase {index}" for index in range(64)],
    "top_k": 200,
    "top_p": 0.9,
}
GREEDY: dict[str, Callable[[], Requests]] = {
    "flood": lambda: [say(f"Write essay {index}.", **ENDLESS) for index in range(1200)],
    "flood-of-users": lambda: [say("Write.", **ENDLESS, user=f"user {index}") for index in range(1200)],
    "guided-flood": lambda: [
        say(f"List {index}.", **guided({"type": "array", "minItems": 300})) for index in range(500)
    ],
    "wide": lambda: [say(f"Write poem {index}.", n=64, **ENDLESS) for index in range(17)],
    "long-prompts": lambda: [ids(8000, max_tokens=100) for _ in range(4)],
    "full-cache": lambda: [ids(230, **ENDLESS) for _ in range(80)],
    "logprobs": lambda: [say("Write.", n=63, logprobs=True, top_logprobs=20, **ENDLESS)],
    "text-logprobs": lambda: [ids(8, n=63, logprobs=20, **ENDLESS)],
    "penalties": lambda: [ids(1000, n=63, **HEAVY_SAMPLING, **ENDLESS)],
    "slow-masks": lambda: [ambiguous(n=64)],
    "many-slow-grammars": lambda: [ambiguous() for _ in range(40)],
    "large-enums": lambda: [say("Pick.", **new_enum(20_000)) for _ in range(40)],
    "large-bodies": lambda: [say("Hi", padding=[[]] * 400_000, max_tokens=1) for _ in range(60)],
}
SMALL = {
    "plain": lambda: say("Name a fruit.", max_tokens=8, ignore_eos=True)[1],
    "new schema": lambda: say("Pick one.", max_tokens=8, **new_enum(3))[1],
}


@contextlib.contextmanager
def held_open(url: str, requests: Requests, name: dict) -> Iterator[None]:
    """Nothing is read, and closing the connections cancels the requests."""
    with contextlib.ExitStack() as stack:
        for path, body in requests:
            data = json.dumps(name | body).encode()
            connection = stack.enter_context(socket.create_connection((servers.HOST, urlsplit(url).port)))
            connection.sendall(b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(data), data))
        yield


def seconds(url: str, body: dict) -> float:
    start = time.perf_counter()
    result = workloads.send(url, Job(body))
    return float("inf") if result.status != 200 else time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLIENT", help=f"of {', '.join(GREEDY)} (default: all)")
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--settle", type=float, default=6, help="seconds that a greedy client gets to itself")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with servers.bulkhead(args.model) as server:
        idle = {kind: statistics.median(seconds(server.url, body()) for _ in range(7)) for kind, body in SMALL.items()}
        print("Idle: " + ", ".join(f"{kind} {value:.2f} s" for kind, value in idle.items()))
        print("The slowest of three, as a multiple of that:")
        for name in args.names or GREEDY:
            for named in (True, False):
                with held_open(server.url, GREEDY[name](), {"user": "greedy"} if named else {}):
                    time.sleep(args.settle)
                    user = {"user": "small"} if named else {}
                    worst = {kind: max(seconds(server.url, SMALL[kind]() | user) for _ in range(3)) for kind in SMALL}
                ratios = ", ".join(f"{kind} {worst[kind] / idle[kind]:.0f}x" for kind in SMALL)
                print(f"  {name}, {'with' if named else 'without'} user: {ratios}", flush=True)
                while server.status()["senders"]:
                    time.sleep(0.5)
                time.sleep(2)


if __name__ == "__main__":
    main()
