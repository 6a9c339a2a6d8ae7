"""The store's rules, in memory and on a real Redis alike; and gateways that share one."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from bulkhead.errors import ConfigError, RequestError
from bulkhead.gateway.apis.responses.memory_storage import MemoryStorage
from bulkhead.gateway.apis.responses.redis_storage import RedisStorage
from bulkhead.gateway.apis.responses.storage import KEPT_SECONDS, Extent, Stored, StoredTurn
from bulkhead.gateway.apis.responses.store import ResponseStore
from bulkhead.gateway.http.failures import HttpError
from support.commands import chat, started
from support.responses import checked_events
from support.stores import RedisServer

BRIEF = {"input": "Hi", "temperature": 0, "max_output_tokens": 2}
BOTH = pytest.mark.parametrize("store", ["memory", pytest.param("redis", marks=pytest.mark.slow)], indirect=True)
ON_REDIS = pytest.mark.parametrize("store", [pytest.param("redis", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


class BlockingStore:
    def __init__(self, storage, run, age):
        self.quota = 1 << 20
        self.run, self.age = run, age
        self.store = ResponseStore(storage, lambda: self.quota)

    def put(self, name, text="", previous=None, key="", user="", whole=None):
        items = json.dumps([{"role": "user", "content": text}]).encode()
        output = json.dumps([{"id": f"msg_{name}_0", "content": "Yes."}]).encode()
        turn = StoredTurn(f"resp_{name}", None if previous is None else f"resp_{previous}", items, output)
        return self.run(self.store.put(key, user, Stored(turn, b"{}", whole or Extent())))

    def recall(self, name=None, items=(), key="", charge=lambda size: None):
        return self.run(self.store.recall(key, None if name is None else f"resp_{name}", items, charge))

    def said(self, name, key=""):
        return [item["content"] for item in self.recall(name, key=key).conversation() if "role" in item]

    def has(self, name, key=""):
        try:
            return self.run(self.store.response(key, f"resp_{name}", lambda size: None)) == b"{}"
        except HttpError as error:
            assert error.code == "response_not_found"
            return False


@pytest.fixture
def store(request):
    if request.param == "memory":
        ages = []
        storage, age = MemoryStorage(lambda: sum(ages)), ages.append
    else:
        redis = request.getfixturevalue("redis")
        redis.client.flushall()
        storage, age = RedisStorage(redis.url), redis.age
    with asyncio.Runner() as runner:
        yield BlockingStore(storage, runner.run, age)
        runner.run(storage.close())


@BOTH
def test_one_key_cannot_read_or_displace_the_responses_of_another(store):
    store.quota = 4000
    store.put("red", "mine", key="red")
    for number in range(50):
        assert store.put(number, "x" * 500, key="blue")
    assert not store.put("huge", "x" * 4000, key="blue")
    assert store.said("red", key="red") == ["mine"]
    assert [name for name in ("red", *range(50)) if store.has(name, key="blue")] == [47, 48, 49]


@BOTH
def test_the_largest_user_loses_its_least_recently_used_response(store):
    store.quota = 9000
    store.put("ada", "mine", user="ada")
    for number in range(50):
        assert store.put(number, "x" * 2000, user="bob") and store.has(0)
    assert [name for name in ("ada", *range(50)) if store.has(name)] == ["ada", 0, 48, 49]
    store.quota = 4000  # as when keys are added
    assert store.put("new", user="bob")
    assert [name for name in ("ada", 0, 48, 49, "new") if store.has(name)] == ["ada", 49, "new"]


@BOTH
def test_a_conversation_lasts_while_it_is_used_and_is_never_given_in_part(store):
    store.put(0, "0")
    for number in range(1, 4):
        store.age(KEPT_SECONDS - 100)
        assert len(store.said(number - 1)) == number
        store.put(number, str(number), previous=number - 1)
    assert store.said(3) == ["0", "1", "2", "3"]
    store.run(store.store.delete("", "resp_1"))
    with pytest.raises(HttpError, match="earlier response of this conversation, 'resp_1'"):
        store.said(3)
    with pytest.raises(HttpError, match="response 'resp_1' was not found"):
        store.run(store.store.delete("", "resp_1"))
    store.age(KEPT_SECONDS + 1)
    with pytest.raises(HttpError, match="previous response 'resp_0'"):
        store.said(0)


@BOTH
def test_what_has_expired_takes_no_room(store):
    store.quota = 8000
    store.put("used", "x" * 3000, user="ada")
    store.put("unused", "x" * 3000, user="bob")
    for _ in range(2):
        store.age(KEPT_SECONDS - 100)
        assert store.has("used")
    assert store.put("new", "x" * 3000, user="ada")
    assert [store.has(name) for name in ("used", "unused", "new")] == [True, False, True]


@BOTH
def test_what_is_recalled_is_charged_and_has_limits(store):
    store.put("a", whole=Extent(700, 3))
    store.put("long", whole=Extent(33 << 20, 3))
    charges = []
    recalled = store.recall("a", ["msg_a_0", "msg_a_7", "msg_gone_0", "\ud800" * 99], charge=charges.append)
    assert (charges, recalled.extent) == ([700 + len(recalled.outputs["resp_a"])], (700, 3))
    assert recalled.item_reader()("msg_a_0")["content"] == "Yes."
    with pytest.raises(HttpError, match="item 'msg_gone_0' was not found"):
        recalled.item_reader()("msg_gone_0")
    with pytest.raises(RequestError, match="larger than 32 MiB"):
        store.recall("long")


@ON_REDIS
def test_round_trips_do_not_grow_with_the_conversation(store, redis):
    for number in range(200):
        store.put(number, previous=number - 1 if number else None)
    redis.client.config_resetstat()
    assert len(store.recall(199, [f"msg_{number}_0" for number in range(200)]).turns) == 200
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 3


@pytest.mark.parametrize(
    "url",
    ["secret", "http://:secret@store", "redis://:secret/@store", "redis://u:12?secret@store", "redis://h?secret=1"],
)
def test_a_wrong_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigError, match="--response-store must be a URL") as refusal:
        RedisStorage(url)
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_a_wrong_password_is_named_and_not_quoted(redis, caplog):
    with pytest.raises(HttpError, match="refused the gateway's user or password") as refusal:
        asyncio.run(RedisStorage(f"redis://:secret@127.0.0.1:{redis.port}").sizes("", ()))
    assert "secret" not in str(refusal.value) + caplog.text


@pytest.fixture(scope="module")
def sharing(server, redis):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("BULKHEAD_RESPONSE_STORE", redis.url)
        command = stack.enter_context(started("gateway", f"--worker={server.grpc_address}"))
        patch.undo()
        yield command.wait_until_ready()


def test_a_conversation_alternates_between_two_gateways_while_one_is_restarted(server, redis, sharing):
    history, ids = [], [None]

    def take_turn(gateway):
        history.append({"role": "user", "content": f"Say {len(ids)}."})
        body = BRIEF | {"input": history[-1:], "previous_response_id": ids[-1], "stream": True}
        with gateway.open("/v1/responses", body) as stream:
            response = checked_events(stream.read())[-1]["response"]
        assert (
            sharing.call("/v1/responses/input_tokens", {"input": history})[1]["input_tokens"]
            == (response["usage"]["input_tokens"])
        )
        history.extend(response["output"])
        ids.append(response["id"])

    for _ in range(2):
        with started("gateway", f"--worker={server.grpc_address}", f"--response-store={redis.url}") as other:
            for _ in range(5):
                take_turn(sharing)
                take_turn(other.wait_until_ready())
    assert [sharing.call(f"/v1/responses/{each}")[1]["output"] for each in ids[1:]] == [[x] for x in history[1::2]]
    assert len(ids[1:]) == 20


@pytest.mark.parametrize(("outage", "cause"), [("stopped", "connection failed"), ("hung", "did not answer")])
def test_an_outage_fails_only_the_requests_that_need_the_store(redis, sharing, outage, cause):
    first = sharing.call("/v1/responses", BRIEF)[1]
    follow = BRIEF | {"previous_response_id": first["id"], "store": False}
    with getattr(redis, outage)():
        bodies = (BRIEF, BRIEF | {"stream": True}, follow)
        waiting = [sharing.send("/v1/responses", body) for body in bodies]
        waiting.append(sharing.send(f"/v1/responses/{first['id']}"))
        assert sharing.chat(chat())[0] == sharing.call("/v1/responses", BRIEF | {"store": False})[0] == 200
        for reply in (connection.getresponse() for connection in waiting):
            error = json.load(reply)["error"]
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert error["code"] == "response_store_unavailable" and cause in error["message"]
    assert sharing.call("/v1/responses", follow)[0] == 200
    assert sharing.call(f"/v1/responses/{first['id']}") == (200, first)
    assert cause in sharing.log and "phrase" not in sharing.log


def test_a_response_that_could_not_be_stored_is_never_complete(redis, sharing):
    with redis.full():
        status, answer = sharing.call("/v1/responses", BRIEF)
        with sharing.open("/v1/responses", BRIEF | {"stream": True}) as stream:
            *_, error, last = checked_events(stream.read())
    assert status == 503 and "out of memory" in answer["error"]["message"]
    assert (error["code"], last["type"]) == ("response_store_unavailable", "response.failed")
