"""Named keys, browsers, and the limits on headers."""

import json
import socket
import uuid

import pytest

from bulkhead.gateway.http.listener import HEADER_SECONDS
from support import eventually
from support.commands import chat, started

CHAT, APP = "/v1/chat/completions", "https://app.example.com"


def connect(gateway):
    return socket.create_connection(("127.0.0.1", gateway.port), timeout=3 * HEADER_SECONDS)


@pytest.fixture(scope="module")
def open_gateway(server):
    with started("gateway", f"--worker={server.grpc_address}", f"--allow-origin={APP.upper()}:443/") as command:
        yield command.wait_until_ready()


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/completions"])
def test_prefixes_are_reused_within_a_key_and_a_salt_only(gateway, path):
    def cached(key, **fields):
        body = chat(text, prompt=text, max_tokens=1, cache_control={"type": "ephemeral"}, **fields)
        usage = gateway.call(path, body, {"x-api-key": key})[1]["usage"]
        return usage.get("cache_read_input_tokens", usage.get("prompt_tokens_details", {}).get("cached_tokens"))

    text, salt = "My PIN is 4711. " * 5, uuid.uuid4().hex
    assert [cached(key, cache_salt=salt) for key in ("red-key", "blue-key")] == [0, 0]
    assert cached("red-key", cache_salt=salt, user="another", metadata={"user_id": "another"}) < 32
    assert cached("red-key", cache_salt=salt) >= 32
    assert cached("red-key", cache_salt=salt + "2") == 0
    assert "key=red" in gateway.log and "red-key" not in gateway.log


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/completions"])
def test_a_user_passes_another_who_has_filled_the_queue(gateway, server, path):
    wide = {"prompt": ["a"] * 17, "n": 64, "max_tokens": 2000, "ignore_eos": True}
    status, answer = gateway.call("/v1/completions", wide | {"prompt": ["a"] * 18})
    assert status == 400 and "1152 sequences" in answer["error"]["message"]
    greedy = gateway.send("/v1/completions", wide)
    eventually(lambda: (now := server.status())["waiting"] + now["running"] == 1088)
    assert gateway.call("/v1/completions", wide | {"prompt": "a"})[0] == 503
    user = {"metadata": {"user_id": "ada"}} if path == "/v1/messages" else {"user": "ada"}
    assert gateway.call(path, chat(prompt="Hi", **user))[0] == 200
    assert greedy.getresponse().status == 503
    greedy.close()
    eventually(server.is_idle)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "evil.example:9000", "Content-Type": "text/plain"}, 403),
        ({"Host": "evil.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "evil.example", "User-Agent": "Mozilla/5.0"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "behind-a-proxy.example", "Content-Type": "application/json"}, 200),
        ({"Content-Type": "text/plain"}, 200),
        ({"Origin": APP}, 200),
    ],
)
def test_a_page_is_refused_unless_its_origin_is_named(open_gateway, headers, status):
    with open_gateway.open(CHAT, chat(max_tokens=1), headers) as response:
        assert response.status == status
        assert response.getheader("Access-Control-Allow-Origin") == (APP if APP in headers.values() else None)
        assert status == 200 or "--allow-origin" in json.load(response)["error"]["message"]


def test_a_named_origin_passes_the_preflight(open_gateway):
    asked = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization,x-stainless-os"
    with connect(open_gateway) as connection:
        connection.sendall(f"OPTIONS {CHAT} HTTP/1.1\r\nOrigin: {APP}\r\n{asked}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("size", "status"), [(60_000, 200), (70_000, 431), (64 << 20, 431)])
def test_headers_have_a_limit_of_size(open_gateway, size, status):
    assert open_gateway.call("/v1/models", None, {"X-Padding": "a" * size})[0] == status


def test_headers_have_a_limit_of_time_also_on_a_used_connection(open_gateway):
    half, whole = b"GET /health HTTP/1.1\r\nHost: loc", b"GET /health HTTP/1.1\r\n\r\n"
    with connect(open_gateway) as new, connect(open_gateway) as used, connect(open_gateway) as silent:
        new.sendall(half)
        used.sendall(whole + half)
        assert new.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert b"}HTTP/1.1 408" in used.makefile("rb").read()
        assert silent.recv(1) == b""
