"""Two real workers. The second has another template and little room, and the last test kills it."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import eventually
from support.commands import chat, data_of, started
from support.server import running

pytestmark = pytest.mark.slow

OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }} says: {{ m.content }}\n{% endfor %}assistant says:"
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def both(server):
    with (
        running(chat_template=OTHER_TEMPLATE, num_threads=1, max_num_seqs=16, max_queued_seqs=200) as other,
        started(
            "gateway",
            f"--worker={server.grpc_address}",
            f"--worker=localhost:{other.endpoints.grpc}",
            "--trust-request-chat-template",
        ) as gateway,
    ):
        yield gateway.wait_until_ready(), server, other


def health(gateway):
    return [worker["healthy"] for worker in gateway.call("/health")[1]["workers"]]


def test_later_turns_reach_the_worker_that_has_their_prefix(both):
    gateway, *workers = both
    openings = [[{"role": "system", "content": f"Story {os.urandom(8).hex()}. " * 3}] for _ in range(4)]
    homes = {}
    for turn, order in enumerate([(0, 1, 2, 3), (0, 2, 1, 3), (3, 3, 0, 0, 1)]):
        for story in order:
            openings[story].append({"role": "user", "content": "Go on."})
            before = workers[0].status()["prompt_tokens"]
            _, answer = gateway.chat(chat(messages=openings[story], max_tokens=1))
            openings[story].append(answer["choices"][0]["message"])
            on_first = workers[0].status()["prompt_tokens"] > before
            assert homes.setdefault(story, on_first) == on_first
            assert (answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= 48) == (turn > 0)
    assert set(homes.values()) == {True, False}


def test_ids_never_go_to_a_worker_with_another_template(both):
    gateway, same, other = both
    before = same.status()["adopted_prompts"]
    messages = [{"role": "system", "content": "."}, {"role": "user", "content": "Hi"}]
    request = chat(messages=messages, max_tokens=1)
    with ThreadPoolExecutor(200) as threads:
        answers = list(threads.map(gateway.chat, [request] * 200))
    assert {status for status, _ in answers} == {200}
    lengths = [answer["usage"]["prompt_tokens"] for _, answer in answers]
    on_same, on_other = (lengths.count(worker.chat(request)[1]["usage"]["prompt_tokens"]) for worker in (same, other))
    assert on_same + on_other == 200
    assert min(on_same, on_other) > 0
    assert (same.status()["adopted_prompts"] - before, other.status()["adopted_prompts"]) == (on_same, 0)
    assert "left the pool" not in gateway.log  # both cores were saturated


def test_an_unparseable_body_is_routed_on_no_ids(both):
    gateway, *_ = both
    before = gateway.metric("placements_total", write_back="no_ids")
    status, answer = gateway.chat(b'{"messages": [')
    assert status == 400
    assert "the chat request is not valid JSON" in answer["error"]["message"]
    assert gateway.metric("placements_total", write_back="no_ids") == before + 1


def test_a_frozen_worker_leaves_the_pool_and_returns(both):
    gateway, _, other = both
    process = psutil.Process(other.triton.process.pid)
    process.suspend()
    try:
        eventually(lambda: health(gateway) == [True, False])
        assert [gateway.chat(chat(max_tokens=1))[0] for _ in range(2)] == [200, 200]
    finally:
        process.resume()
    eventually(lambda: health(gateway) == [True, True])


def test_a_full_worker_is_a_503_with_retry_after(both):
    _, _, other = both
    with started("gateway", f"--worker={other.grpc_address}") as gateway:
        gateway.wait_until_ready()
        assert "--trust-request-chat-template" in gateway.chat(chat(chat_template="Hi"))[1]["error"]["message"]
        hogs = [gateway.send("/v1/chat/completions", chat(n=54, **ENDLESS)) for _ in range(4)]
        eventually(lambda: (status := other.status())["waiting"] + status["running"] == 216)
        with gateway.open("/v1/chat/completions", chat(n=54, **ENDLESS)) as response:
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
            assert b"Server busy: " in response.read()
        assert gateway.call("/health")[0] == 200
        for hog in hogs:
            hog.close()
    eventually(other.is_idle)


def test_killing_a_worker_loses_only_streams_that_had_begun(both):
    gateway, same, other = both
    eventually(lambda: gateway.metric("worker_waiting") + gateway.metric("worker_running") == 0)
    streams = [gateway.open("/v1/chat/completions", chat(**ENDLESS)) for _ in range(4)]
    begun_there = gateway.metric("worker_open_requests", worker=other.grpc_address)
    with ThreadPoolExecutor(8) as threads:
        answers = [threads.submit(gateway.chat, chat(max_tokens=24, ignore_eos=True)) for _ in range(8)]
        eventually(lambda: other.status()["running"] > begun_there)
        other.triton.process.kill()
        assert [answer.result()[1]["usage"]["completion_tokens"] for answer in answers] == [24] * 8
    ended = [stream for stream in streams if stream.getheader("x-request-id") in gateway.log]
    assert [data_of(stream)[-1]["error"]["code"] for stream in ended] == ["engine_stopped"] * int(begun_there) != []
    assert same.status()["running"] == 4 - begun_there
    for stream in streams:
        stream.close()
    assert gateway.metric("failovers_total") > 0
    assert (gateway.call("/health")[0], health(gateway)) == (200, [True, False])
    eventually(same.is_idle)
