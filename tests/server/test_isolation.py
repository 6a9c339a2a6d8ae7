"""A bad request, a dead helper or a vanished client harms nobody else, on the real server."""

import json
import re
import socket
import time
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc as grpc

from support import eventually
from support.chats import PET, assert_valid, chat, guided
from support.server import inputs_of, stub_of

GUIDE, TEMPLATE, REQUEST = "Guided decoding error: ", "Chat template error: ", "Invalid request: "
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
BAD = [
    (guided({"type": "text"}), GUIDE, "text"),
    (guided({"$ref": "https://example.invalid/schema.json"}), GUIDE, "$ref"),
    (guided({"type": "integer", "minimum": 5, "maximum": 4}), GUIDE, "satisf"),
    (chat(structured_outputs={"regex": "(ab"}), GUIDE, "regex"),
    (chat(structured_outputs={"grammar": "root ::= nowhere"}), GUIDE, "nowhere"),
    (chat(chat_template="{% if true %}"), TEMPLATE, "endif"),
    (chat(chat_template="{{ raise_exception('no thanks') }}"), TEMPLATE, "no thanks"),
    (chat(IMAGE), REQUEST, "image_url"),
    (chat(top_p=7), REQUEST, "top_p"),
    (chat("9 " * 9000), REQUEST, "tokens"),
]
LIST = {"type": "array", "items": PET, "minItems": 4, "maxItems": 4}


def test_forty_good_and_bad_requests_on_one_stream(server):
    bodies = {}
    for index, (body, _, _) in enumerate(BAD * 2):
        bodies |= {f"good-{index}": guided(text=f"Describe pet number {index}."), f"bad-{index}": body}
    with server.stream() as (client, answers):
        for name, body in bodies.items():
            client.async_stream_infer("llm", inputs_of({"chat_request": body}), request_id=name)
        results = [answers.get(timeout=120) for _ in bodies]
    good = {result.get_response().id: result for result, _ in results if result}
    bad = {re.search(r"\(request id '(.*)'\)$", error.message())[1]: error.message() for _, error in results if error}
    for index, (_, prefix, cause) in enumerate(BAD * 2):
        assert_valid(json.loads(good[f"good-{index}"].as_numpy("chat_response")[0]))
        assert bad[f"bad-{index}"].startswith(prefix) and cause in bad[f"bad-{index}"]


@pytest.mark.parametrize(("body", "prefix", "cause"), [*BAD, ("{", REQUEST, "JSON"), ("[]", REQUEST, "object")])
def test_over_http_a_bad_request_is_a_400_streamed_or_not(server, body, prefix, cause):
    text = body if isinstance(body, str) else json.dumps(body)
    for route, stream in (("generate", False), ("generate_stream", True)):
        status, answer = server.post(f"/v2/models/llm/{route}", {"chat_request": text, "stream": stream})
        assert status == 400 and prefix in answer and cause in answer


@pytest.mark.parametrize("key", ["chat_template", r"chat\u005ftemplate"])
def test_endless_templates_fail_alone_however_their_key_is_spelt(server, key):
    """More of them than there are threads for ordinary requests, and all ahead of the good one on its stream."""
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    body = json.dumps(chat(chat_template=endless)).replace("chat_template", key)
    with server.stream() as (client, answers):
        for each in [body] * 4 + [chat(max_tokens=1)]:
            client.async_stream_infer("llm", inputs_of({"chat_request": each}))
        (good, _), *bad = (answers.get(timeout=120) for _ in range(5))
    assert good and all(error.message().startswith(TEMPLATE) for _, error in bad)


def guide_processes(server):
    """The zygote, and its helpers."""
    family = psutil.Process(server.triton.process.pid).children(recursive=True)
    found = [
        each for each in family if each.status() != "zombie" and any("helper.zygote" in word for word in each.cmdline())
    ]
    (zygote,) = [each for each in found if each.parent() not in found]
    return zygote, zygote.children()


@pytest.mark.parametrize(("victim", "blow"), [("helpers", "kill"), ("helpers", "suspend"), ("zygote", "kill")])
def test_losing_helpers_in_mid_batch_loses_no_request(server, victim, blow):
    with server.stream() as (client, answers):
        for index in range(6):
            body = guided(LIST, f"Describe pets, set {index}.", stream=True, max_tokens=400)
            client.async_stream_infer("llm", inputs_of({"chat_request": body}), request_id=str(index))
        texts, finished, struck = {}, 0, False
        while finished < 6:
            result, error = answers.get(timeout=120)
            assert not error
            (choice,) = json.loads(result.as_numpy("chat_response")[0])["choices"]
            name = result.get_response().id
            texts[name] = texts.get(name, "") + choice["delta"].get("content", "")
            if choice["finish_reason"]:
                assert struck
                assert_valid({"choices": [choice | {"message": {"content": texts[name]}}]}, LIST)
                finished += 1
            if len(texts) == 6 and not struck:
                zygote, helpers = guide_processes(server)
                for process in [zygote] if victim == "zygote" else helpers:
                    getattr(process, blow)()
                struck = True
    assert_valid(server.chat(guided(PET | {"title": f"new after {victim} {blow}"}))[1])


ENDLESS = chat(max_tokens=8000, ignore_eos=True, temperature=1)


def test_cancelling_a_grpc_stream_ends_the_generation(server):
    before = server.status()["generated_tokens"]
    with server.stream(cancel=True) as (client, answers):
        client.async_stream_infer("llm", inputs_of({"chat_request": ENDLESS, "stream": True}))
        client.async_stream_infer("llm", inputs_of({"chat_request": ENDLESS}))
        assert answers.get(timeout=60)[0]
    eventually(server.is_idle)
    assert server.status()["generated_tokens"] - before < 200


def unread_bytes(client_port):
    """What the server has written to that connection and could not send."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(int(row[4].partition(":")[0], 16) for row in rows if row[2].endswith(f":{client_port:04X}"))


def test_a_client_that_stops_reading_and_then_vanishes_costs_the_others_nothing(server):
    wordy = ENDLESS | {"n": 32, "logprobs": True, "top_logprobs": 20}
    body, sizes = json.dumps({"chat_request": json.dumps(wordy), "stream": True}), [0]

    def its_socket_is_full():
        time.sleep(1)
        sizes.append(unread_bytes(reader.getsockname()[1]))
        return sizes[-1] == sizes[-2] > 0

    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", server.endpoints.http))
        head = f"POST /v2/models/llm/generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        reader.sendall((head + body).encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        eventually(its_socket_is_full, 90)
        assert_valid(server.chat(guided())[1])
        assert server.status()["running"] == 32


def test_cancelling_a_call_of_chat_ends_the_generation(server):
    with server.stream(cancel=True) as (client, _):
        client.async_stream_infer("chat", inputs_of({"chat_request": ENDLESS}))
        eventually(lambda: server.status()["running"])
    eventually(server.is_idle)


def test_no_file_holds_the_memory_through_which_prompts_pass(server):
    for model in ("llm", "render", "ensemble"):
        (region,) = {each.path for each in stub_of(server, model).memory_maps() if each.path.startswith("/dev/shm/")}
        assert not Path(region.removesuffix(" (deleted)")).exists()


def test_front_models_make_no_call_to_llm_through_triton(server):
    def calls():
        with grpc.InferenceServerClient(server.grpc_address) as client:
            return client.get_inference_statistics("llm").model_stats[0].inference_count

    before = calls()
    for model in ("llm_infer", "ensemble"):
        assert server.generate({"text_input": "Hi", "max_tokens": 1}, model)[0] == 200
    assert calls() == before


@pytest.mark.parametrize("model", ["llm", "llm_infer"])
@pytest.mark.parametrize("field", [b"id", b"cache_salt"])
def test_a_name_that_is_not_utf_8_is_refused_by_cause(server, model, field):
    status, text = server.post(f"/v2/models/{model}/generate", b'{"text_input": "Hi", "%b": "\xff"}' % field)
    assert status == 400 and "Invalid request: " in text and "not UTF-8" in text
