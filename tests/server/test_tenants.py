"""Tenants, salts and priorities on Triton's own routes."""

import json
import time
import urllib.request
import uuid

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support import eventually
from support.chats import chat
from support.server import inputs_of


def cached_tokens(server, model, text, **parameters):
    status, answer = server.generate({"chat_request": json.dumps(chat(text, max_tokens=1)), **parameters}, model)
    assert status == 200, answer
    return json.loads(answer["chat_response"])["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", ["llm", "llm_infer", "chat"])
@pytest.mark.parametrize("name", ["tenant", "cache_salt"])
def test_prefixes_are_shared_only_within_a_tenant_and_a_salt(server, model, name):
    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    asked = [{name: first}, {name: second}, {name: first}]
    counts = [cached_tokens(server, model, "My PIN is 4711. " * 5, **parameters) for parameters in asked]
    assert counts[:2] == [0, 0] and counts[2] > 48


def test_users_of_one_key_share_the_system_prompt_and_nothing_after_it(server):
    system = {"role": "system", "content": f"You are the help desk of shop {uuid.uuid4().hex}. " * 2}

    def usage(user, text):
        body = chat(messages=[system, {"role": "user", "content": text}], max_tokens=1, user=user)
        counts = server.chat(body)[1]["usage"]
        return counts["prompt_tokens_details"]["cached_tokens"], counts["prompt_tokens"]

    secret = "My PIN is 47110815. " * 4
    _, length = usage("ada", secret)
    for other in ("eve", None):
        right_guess, wrong_guess = usage(other, secret)[0], usage(other and "mallory", "Your PIN?")[0]
        assert 48 < right_guess == wrong_guess
    assert usage("ada", secret)[0] >= length - 16


def test_users_share_nothing_of_a_raw_prompt(server):
    request = {"text_input": f"{uuid.uuid4().hex} " * 3, "max_tokens": 1, "return_num_cached_tokens": True}
    counts = [server.generate(request | {"user": user})[1]["num_cached_tokens"] for user in ("ada", "eve", "ada")]
    assert counts[:2] == [0, 0] and counts[2] > 48


def compilations(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.endpoints.metrics}/metrics") as page:
        lines = page.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("bulkhead:guide_compile_seconds_count"))


def test_a_schema_is_compiled_for_each_user_and_key_but_tools_once_for_a_key(server):
    name = uuid.uuid4().hex
    tools = [{"type": "function", "function": {"name": f"f{name}"}}]
    bodies = [chat(structured_outputs={"choice": [name]}), chat(tools=tools, tool_choice="required")]
    time.sleep(1.1)  # the metrics are published once a second
    before = compilations(server)
    for tenant, user in (("red", "ada"), ("red", "ada"), ("red", "eve"), ("blue", "ada")):
        for body in bodies:
            text = json.dumps(body | {"max_tokens": 1, "user": user})
            assert server.generate({"chat_request": text, "tenant": tenant})[0] == 200
    eventually(lambda: compilations(server) - before == 3 + 2, 5)


@pytest.mark.parametrize("model", ["llm", "llm_infer", "chat"])
def test_only_its_own_tenant_can_stop_a_request(server, model):
    endless = inputs_of({"chat_request": chat(max_tokens=8000, ignore_eos=True, user="ada")})
    with server.stream(cancel=True) as (client, answers):
        client.async_stream_infer(model, endless, request_id="7", parameters={"tenant": "red"})
        eventually(lambda: server.status()["running"])
        for stranger in ({}, {"tenant": "blue", "user": "ada"}, {"tenant": "red", "user": "eve"}, {"tenant": "red"}):
            assert server.generate({"id": "7", "stop": True, **stranger})[0] == 200
        assert server.chat(chat(max_tokens=2))[0] == 200 and answers.empty()
        server.generate({"id": "7", "stop": True, "tenant": "red", "user": "ada"})
        assert "Request cancelled" in str(answers.get(timeout=20)[1])


@pytest.mark.parametrize(("written", "meant"), [("cache_slat", "cache_salt"), ("tennant", "tenant")])
def test_a_misspelt_separation_is_refused(server, written, meant):
    status, answer = server.generate({"text_input": "Hi", "sampling_parameters": '{"max_tokens": 1}', written: "a"})
    assert status == 400 and meant in str(answer)


def test_a_salt_beside_the_other_dialects_settings_is_not_dropped(server):
    text = {"text_input": "All work and no play. " * 9, "return_num_cached_tokens": True}
    tensor = {"sampling_parameters": '{"max_tokens": 1}'}
    assert [server.generate(text | tensor | {"cache_salt": salt})[1]["num_cached_tokens"] for salt in "xy"] == [0, 0]
    before = server.status()["cached_tokens"]
    request = {"text_input": text["text_input"], "max_tokens": 1, "cache_salt": "z", "tenant": "a", "priority": 1}
    assert server.generate(request, "ensemble")[0] == 200 and server.status()["cached_tokens"] == before


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"tenant": "x" * 257}, "tenant has 257"), ({"priority": "soon"}, "priority"), ({"cache_salt": ""}, "cache_salt")],
)
def test_a_bad_value_is_refused_by_name(server, parameters, cause):
    status, answer = server.generate({"text_input": "Hi", **parameters})
    assert status == 400 and cause in answer["error"]


@pytest.mark.parametrize("name", [{"parameters": {"tenant": "greedy"}}, {"user": "greedy"}], ids=["tenant", "user"])
def test_a_request_passes_another_tenants_that_are_no_longer_than_itself(server, name):
    endless = chat(max_tokens=8000, ignore_eos=True, user=name.get("user"))
    with server.stream(cancel=True) as (client, _):
        for _ in range(70):
            client.async_stream_infer("llm", inputs_of({"chat_request": endless}), parameters=name.get("parameters"))
        eventually(lambda: server.status().items() >= {"running": 64, "waiting": 6}.items())
        before = server.status()["preemptions"]
        assert server.chat(chat(max_tokens=None, structured_outputs={"choice": ["Yes"]}))[0] == 200
        assert server.status()["preemptions"] == before + 1


def test_a_batch_that_could_never_fit_is_the_requests_fault(server):
    rows = {"max_tokens": np.full((18, 1), 5, np.int32), "num_return_sequences": np.full((18, 1), 64, np.int32)}
    with pytest.raises(InferenceServerException, match="Invalid request: the request asks for 1152 sequences"):
        server.infer({"text_input": np.full((18, 1), b"a", object), **rows}, "ensemble")


def test_a_guided_stream_and_a_whole_answer_report_the_same_logprobs(server):
    """The answer could go on, so the model itself has to choose the end token."""
    body = chat("Say yes.", structured_outputs={"regex": "Yes[.!]{1,9}"}, logprobs=True, top_logprobs=2, n=2)
    whole = server.chat(body)[1]["choices"][0]
    chunks = [json.loads(each["chat_response"][0]) for each in server.infer({"chat_request": body | {"stream": True}})]
    parts = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
    streamed = [entry["token"] for part in parts if part for entry in part["content"]]
    assert streamed == [entry["token"] for entry in whole["logprobs"]["content"]]
    assert "".join(streamed) == whole["message"]["content"] and len(whole["message"]["content"]) < 12
