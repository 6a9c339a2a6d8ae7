"""What bad and hostile neighbours cost good requests, and how cost grows with an input's size."""

import argparse
import contextlib
import itertools
import random
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import servers
import workloads
from workloads import Job, guided


def ask(text: str = "Hello", **fields: object) -> Job:
    return Job({"messages": [{"role": "user", "content": text}], "max_tokens": 16, "temperature": 0, **fields})


def large_enum(size: int) -> Job:
    return ask(**guided({"enum": [f"{random.getrandbits(40):x}" for _ in range(size)]}))


def new_regex(pattern: str) -> Job:
    return ask(structured_outputs={"regex": f"{pattern}({random.getrandbits(40):x})?"})


def ambiguous_grammar() -> Job:
    """Its masks grow slower with every token."""
    grammar = f'root ::= (text text text)+ "{random.getrandbits(40):x}"\ntext ::= text text | [a-z ]'
    return ask(structured_outputs={"grammar": grammar})


def many_fields(count: int) -> Job:
    names = [f"field_{random.getrandbits(32):x}" for _ in range(count)]
    schema = {"type": "object", "properties": dict.fromkeys(names, {"type": "string"}), "required": names}  # noqa: RUF024
    return ask(**guided(schema), max_tokens=1)


def long_prompt(words: int) -> Job:
    return ask(" ".join(random.choices(workloads.THINGS, k=words)), max_tokens=1)


def nested(depth: int) -> Job:
    schema: dict = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return ask(**guided(schema))


# Each neighbour is one client: what it sends in turn, and how long it waits between requests.
NEIGHBOURS: dict[str, tuple[list[Callable[[], Job]], float]] = {
    "nobody": ([], 0),
    "ten bad requests a second": ([lambda: ask(**guided({"type": "whole"})), lambda: ask(top_p=2)], 0.1),
    "new 20,000-value enums and nested repeats": (
        [lambda: large_enum(20_000), lambda: new_regex("([a-z ]{1,60}){1,60}")],
        0,
    ),
    "new grammars with ever slower masks": ([ambiguous_grammar], 0),
}
GROWTH = {"enum values": (large_enum, 1000), "schema fields": (many_fields, 50), "prompt words": (long_prompt, 100)}
PAST_LIMITS = {
    "a 2 MB schema": lambda: large_enum(150_000),
    "a schema nested 200 deep": lambda: nested(200),
    "a prompt of 60,000 words": lambda: long_prompt(60_000),
    "a 10 MB prompt": lambda: ask("word " * 2_000_000),
    "a 40 MB body": lambda: ask("word " * 8_000_000),
    "n of 1,000": lambda: ask(n=1000),
    "100,000 stop strings": lambda: ask(stop=list(map(str, range(100_000)))),
}


@contextlib.contextmanager
def neighbour(url: str, makers: list[Callable[[], Job]], pause: float, statuses: Counter) -> Iterator[None]:
    stop = threading.Event()

    def pester() -> None:
        for make in itertools.islice(itertools.cycle(makers), 10_000):
            if stop.wait(pause):
                return
            statuses[workloads.send(url, make()).status] += 1

    thread = threading.Thread(target=pester)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def timed(url: str, job: Job) -> tuple[float, int]:
    result = workloads.send(url, job)
    return time.perf_counter() - result.times[0], result.status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    random.seed(0)
    rng, scores, failed, statuses = random.Random(0), defaultdict(list), Counter(), defaultdict(Counter)
    with servers.bulkhead(args.model) as server:
        workloads.run(server.url, [workloads.loan(rng) for _ in range(8)], 8)
        for _, (name, (makers, pause)) in itertools.product(range(args.rounds), NEIGHBOURS.items()):
            with neighbour(server.url, makers, pause, statuses[name]):
                score, results = workloads.run(server.url, [workloads.loan(rng) for _ in range(64)], 16)
            scores[name].append(score)
            failed[name] += sum(each.status != 200 or each.record is None for each in results)
        print("|16 JSON clients beside|Answers/s|Kept|Failed|The neighbour's statuses|\n|---|---|---|---|---|")
        for name in NEIGHBOURS:
            score, alone = statistics.median(scores[name]), statistics.median(scores["nobody"])
            print(f"|{name}|{score:.1f}|{score / alone:.0%}|{failed[name]}|{dict(statuses[name]) or ''}|")

        print("\n|Input|Usual|Ten times the size|Ratio|\n|---|---|---|---|")
        for name, (make, size) in GROWTH.items():
            usual, large = (min(timed(server.url, make(count))[0] for _ in range(3)) for count in (size, 10 * size))
            print(f"|{size:,} {name}|{usual * 1000:.0f} ms|{large * 1000:.0f} ms|{large / usual:.1f}|")

        print("\n|Past a limit|Status|Time|\n|---|---|---|")
        for name, make_job in PAST_LIMITS.items():
            seconds, status = timed(server.url, make_job())
            print(f"|{name}|{status}|{seconds * 1000:.0f} ms|")


if __name__ == "__main__":
    main()
