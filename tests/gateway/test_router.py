import asyncio
import socket
from dataclasses import dataclass, field

import pytest

from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.gateway.routing.prefixes import PrefixIndex
from bulkhead.gateway.routing.router import RoutedPrompt, Router
from bulkhead.protocol.prompt import TokenPrompt
from support.server import free_ports


@dataclass(eq=False)
class Known:
    """All that the router reads of a worker."""

    load: int = 0
    status: dict = field(default_factory=lambda: {"fingerprint": "ours", "max_model_len": 4096})
    prefixes: PrefixIndex = field(default_factory=lambda: PrefixIndex(256))


def ids(length, first=0, exact=True):
    return RoutedPrompt.of(TokenPrompt(range(first, first + length)), exact)


@pytest.mark.parametrize(
    ("length", "load", "stays"), [(320, 0, True), (320, 4, True), (32, 1, False), (4000, 8, True), (4000, 9, False)]
)
def test_a_prefix_is_weighed_against_load(length, load, stays):
    router, home, other = Router("ours"), Known(), Known()
    router.place([home], ids(length))
    home.load = load
    assert (router.place([home, other], ids(length + 40)).worker is home) == stays


def test_without_ids_the_lightest_workers_take_turns():
    router, workers = Router("ours"), [Known(), Known(), Known(load=1)]
    assert {router.place(workers, None).worker for _ in range(3)} == set(workers[:2])


@pytest.mark.parametrize(
    ("prompt", "status", "decision"),
    [
        (ids(20), {"fingerprint": "ours"}, "forwarded"),
        (ids(20), {"fingerprint": "theirs"}, "other_fingerprint"),
        (ids(20), {}, "other_fingerprint"),
        (ids(20, exact=False), {"fingerprint": "ours"}, "estimate"),
        (None, {"fingerprint": "ours"}, "no_ids"),
    ],
)
def test_ids_are_forwarded_only_if_exact_and_of_the_same_renderer(prompt, status, decision):
    assert Router("ours").place([Known(status=status | {"max_model_len": 99})], prompt).write_back == decision


def test_the_index_forgets_the_oldest_prefix_from_its_end():
    index, old, new = PrefixIndex(6), ids(64).hashes, ids(64, first=1).hashes
    index.add(old)
    index.add(new)
    assert (index.match(old), index.match(new)) == (2, 4)


def test_a_prompt_that_is_too_long_evicts_nothing():
    router, worker = Router("ours"), Known()
    router.place([worker], ids(64))
    router.place([worker], ids(5000, first=1))
    assert router.place([worker], ids(64)).matched_blocks == 4


def test_the_pool_follows_a_name_whose_addresses_change(server, monkeypatch):
    live, (dead,) = server.endpoints.grpc, free_ports(1)
    ports = [dead]

    def resolve(host, port, type):
        if not ports:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", each)) for each in ports]

    async def scenario():
        pool = WorkerPool([("workers.test", 1)], ["llm"])
        await pool.open()
        assert (len(pool.workers), pool.healthy) == (1, [])

        ports.append(live)
        await pool.refresh()
        await (worker := pool.workers[1]).probed.wait()
        assert pool.healthy == [worker]

        ports.clear()
        await pool.refresh()
        assert pool.healthy == [worker]

        inputs = {"text_input": b"So", "stream": True, "sampling_parameters": b'{"ignore_eos": true}'}
        responses = worker.infer("1", inputs, ["text_output"])
        await anext(responses)
        ports.append(dead)
        await pool.refresh()
        assert worker not in pool.workers
        assert [response async for response in responses][-1].final  # what it had begun, it finishes
        await pool.close()

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    asyncio.run(scenario())
