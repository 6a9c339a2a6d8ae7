"""The time of a small request, and the memory of the server, beside one client whose requests are legal but greedy."""

import argparse
import contextlib
import json
import os
import random
import resource
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import heavy
import servers
import workloads
from heavy import TEXT, Requests, say
from workloads import Job, guided

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


def ids(count: int, **fields: object) -> tuple[str, dict]:
    return TEXT, {"prompt": random.choices(range(500, 45000), k=count), **fields}


def ambiguous(**fields: object) -> tuple[str, dict]:
    """A new grammar that cannot end, and whose masks grow slower with every token."""
    grammar = f'root ::= (text text text)+ "\\u0002{random.getrandbits(40):x}"\ntext ::= text text | [a-z ]'
    return say("Write.", structured_outputs={"grammar": grammar}, max_tokens=500, **fields)


def new_enum(size: int) -> dict:
    return guided({"enum": [f"{random.getrandbits(40):x}" for _ in range(size)]})


def new_choice() -> dict:
    """Only the value that is not chosen is new, so that each answer takes as many steps."""
    return guided({"enum": ["4f0c9a17be", "a81d3e55c2", "c7720b94fd", f"~{random.getrandbits(40):x}"]})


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
    "new schema": lambda: say("Pick one.", max_tokens=8, temperature=0, **new_choice())[1],
}


@contextlib.contextmanager
def held_open(url: str, requests: Requests, name: dict) -> Iterator[None]:
    """Nothing is read, and closing the connections cancels the requests."""
    with contextlib.ExitStack() as stack:
        for path, body in requests:
            data = json.dumps(name | body).encode()
            connection = stack.enter_context(socket.create_connection((servers.HOST, urlsplit(url).port)))
            head = f"POST {path} HTTP/1.1\r\nx-api-key: greedy\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
        yield


def seconds(url: str, body: dict) -> float:
    start = time.perf_counter()
    result = workloads.send(url, Job(body), key="small")
    return float("inf") if result.status != 200 else time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join([*GREEDY, *heavy.TEXTS, *heavy.IMAGES])
    parser.add_argument("names", nargs="*", metavar="CLIENT", help=f"of {names} (default: all that suit the model)")
    parser.add_argument("--images", action="store_true", help=f"serve {VISION_MODEL}, and send images")
    parser.add_argument("--model")
    parser.add_argument("--settle", type=float, default=6, help="seconds that a greedy client gets to itself")
    parser.add_argument("--apart", choices=("users", "keys", "no"), default="users", help="how the two clients differ")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    host = heavy.start_image_host()
    clients = {name: lambda *_, make=make: make() for name, make in GREEDY.items()} | heavy.TEXTS | heavy.IMAGES
    small, model = SMALL, args.model or (VISION_MODEL if args.images else servers.MODEL)
    if args.images:
        small = small | {"image": lambda: heavy.show(heavy.picture(64, 64), "low")[1]}
        small = small | {"URL": lambda: heavy.show(f"http://{host}/small", "low")[1]}
    greedy_user, small_user = ({"user": name} if args.apart == "users" else {} for name in ("greedy", "small"))
    if args.apart == "keys":
        os.environ["BULKHEAD_API_KEYS"] = json.dumps({"greedy": "greedy", "small": "small"})

    with servers.bulkhead(model, [f"--set=allowed_media_domains={host}"]) as server:

        def times(kind: str, count: int) -> list[float]:
            return [seconds(server.url, small[kind]() | small_user) for _ in range(count)]

        idle = {kind: statistics.median(times(kind, 7)) for kind in small}
        idle_mb = servers.memory_mb(server.pid)
        print("Idle: " + ", ".join(f"{kind} {value:.2f} s" for kind, value in idle.items()) + f"; {idle_mb:,.0f} MB")
        print("The slowest of three, and the most memory, as multiples of that:")
        for name in args.names or (heavy.IMAGES if args.images else [*GREEDY, *heavy.TEXTS]):
            requests = clients[name](server.url, host)
            with servers.memory_samples(server.pid, 1) as memory, held_open(server.url, requests, greedy_user):
                time.sleep(args.settle)
                worst = {kind: max(times(kind, 3)) for kind in small}
            ratios = ", ".join(f"{kind} {worst[kind] / idle[kind]:.1f}x" for kind in small)
            print(f"  {name}: {ratios}; memory {max(memory) / idle_mb:.2f}x", flush=True)
            while server.status("small")["senders"]:
                time.sleep(0.5)
            time.sleep(2)


if __name__ == "__main__":
    main()
