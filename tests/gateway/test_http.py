import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from bulkhead.errors import BusyError, GuideError, parse_failure
from bulkhead.gateway.http.failures import HttpError
from support import eventually
from support.commands import chat

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"x-api-key": "öffne"}])
def test_only_health_and_metrics_need_no_key(gateway, headers):
    status, answer = gateway.call(CHAT, chat(), headers)
    assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert gateway.call("/v1/messages", chat(), headers)[1]["error"]["type"] == "authentication_error"
    assert gateway.call("/v1/models", None, headers)[0] == 401
    assert gateway.call("/health", None, headers)[0] == gateway.open("/metrics", None, headers).status == 200


@pytest.mark.parametrize(
    "body",
    [b" " * (12 << 20), iter([b" " * (1 << 20)] * 5), b"[" + b"[]," * (1 << 20) + b"0]"],
    ids=["declared", "chunked", "many values"],
)
def test_a_huge_body_is_a_413_that_the_client_can_read(gateway, body):
    status, answer = gateway.call(CHAT, body)
    assert (status, answer["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "path", [CHAT, f"{CHAT}/render", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens"]
)
def test_no_body_is_a_500(gateway, path):
    odd = [{"messages": [None]}, {"model": 3}, {"messages": "\ud800", "prompt": {}, "max_tokens": 1}]
    for body in (b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000, *odd):
        status, answer = gateway.call(path, body)
        assert status == 400, answer
        assert answer["error"]["message"].startswith("Invalid request: ")


def test_loose_input_is_read_as_clean_input(gateway):
    loose = b"\xef\xbb\xbf" + json.dumps(chat(max_tokens="4", stream="false", model=None), indent=1).encode()
    assert gateway.chat(loose.replace(b"\n", b"\r\n"))[1]["choices"] == gateway.chat(chat())[1]["choices"]


def test_an_unknown_route_has_the_apis_error_shape(gateway):
    assert gateway.call("/v1/moderations", {})[1]["error"]["code"] == "no_such_route"
    assert gateway.call("/v1/messages/batches", {})[1]["error"]["type"] == "not_found_error"
    assert gateway.call(CHAT)[0] == 405


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_a_disconnect_cancels_the_generation(gateway, server, path, stream):
    before = server.status()["generated_tokens"]
    connection = gateway.send(path, chat(prompt=["a", "b"], max_tokens=8000, ignore_eos=True, stream=stream))
    with closing(connection):
        eventually(lambda: server.status()["running"])
    eventually(server.is_idle)
    assert server.status()["generated_tokens"] - before < 2000
    assert gateway.metric("worker_open_requests") == 0


def test_endless_templates_hold_up_no_other_request(gateway):
    endless = chat(chat_template="{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    with ThreadPoolExecutor(4) as threads:
        slow = [threads.submit(gateway.call, "/v1/messages/count_tokens", endless) for _ in range(4)]
        for _ in range(5):
            assert gateway.call("/v1/messages/count_tokens", chat())[0] == 200
        assert not any(each.done() for each in slow)
        assert [each.result()[0] for each in slow] == [400] * 4


def test_the_log_and_the_metrics_have_the_request_but_not_its_text(gateway):
    labels = {"route": CHAT, "status": "400", "error": "invalid_request"}
    before = gateway.metric("requests_total", **labels)
    headers = {"x-api-key": gateway.key, "X-Request-Id": "order-17"}
    with gateway.open(CHAT, chat("confidential", temperature="confidential"), headers) as response:
        assert response.getheader("x-request-id") == "order-17"
    eventually(lambda: f"order-17 {CHAT} 400" in gateway.log)
    assert gateway.metric("requests_total", **labels) == before + 1
    assert "confidential" not in gateway.log
    with gateway.open("/v1/models", None, headers | {"X-Request-Id": "a b %s"}) as response:
        assert response.getheader("x-request-id").isalnum()


def test_the_process_holds_no_torch(gateway):
    libraries = [region.path for region in psutil.Process(gateway.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not [path for path in libraries if "libtorch" in path or "xgrammar" in path]


def test_a_tier_is_found_by_the_first_prefix():
    assert isinstance(parse_failure("in ensemble 'chat', Guided decoding error: 'Server busy: '"), GuideError)
    assert isinstance(busy := parse_failure("Server busy: the queue is full"), BusyError)
    assert HttpError.of(busy, "1").status == 503
    assert parse_failure("Request for unknown model: 'llm' is not found") is None
