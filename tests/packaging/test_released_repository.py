"""`format_1` is the model repository of release 6734b71, byte for byte. The last test ends its server."""

import json
import shutil
from pathlib import Path

import pytest

from support import eventually
from support.chats import assert_valid, guided
from support.commands import chat, started
from support.server import inputs_of, running, stub_of

pytestmark = pytest.mark.slow

COUNTING = "one, two, three, four,"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    repository = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path_factory.mktemp("old") / "models")
    with running(repository, structured_outputs={"on_max_tokens": "close", "confidence": "true"}) as server:
        yield server


@pytest.mark.parametrize("model", ["llm", "llm_infer", "chat"])
def test_chat_models(released, model):
    assert_valid(released.chat(guided(), model)[1])


def test_the_other_models(released):
    assert (
        released.generate({"text_input": COUNTING, "max_tokens": 2}, "ensemble")[1]["text_output"]
        == COUNTING + " five,"
    )
    rendered = released.generate({"chat_request": json.dumps(guided())}, "render")[1]
    assert rendered["num_input_tokens"] == released.chat(guided())[1]["usage"]["prompt_tokens"]


def test_a_servers_defaults_hold_unless_a_request_says_otherwise(released):
    closed = released.chat(guided(max_tokens=10))[1]["choices"][0]
    assert json.loads(closed["message"]["content"]).keys() == {"name", "legs"} and "/legs" in closed["confidence"]
    cut = released.chat(guided(max_tokens=10, structured_outputs={"on_max_tokens": "cut", "confidence": False}))[1]
    assert not cut["choices"][0]["message"]["content"].endswith("}") and "confidence" not in cut["choices"][0]


def test_confidence_as_a_tensor_needs_todays_config(released):
    options = {"regex": "[0-9]", "confidence": True}
    status, answer = released.generate({"text_input": COUNTING, "structured_outputs": json.dumps(options)})
    assert status == 400 and "config.pbtxt" in answer["error"]
    assert released.generate({"text_input": COUNTING, "structured_outputs": '{"regex": "[0-9]"}'})[0] == 200


def test_todays_gateway(released):
    with started("gateway", f"--worker={released.grpc_address}") as gateway:
        whole = gateway.wait_until_ready().chat(chat(user="ada"))[1]["choices"][0]["message"]["content"]
        assert gateway.call("/v1/messages", chat())[1]["content"] == [{"type": "text", "text": whole}]
        digit = {"prompt": COUNTING, "structured_outputs": {"regex": "[0-9]"}}
        assert gateway.call("/v1/completions", digit)[1]["choices"][0]["text"].isdigit()
        digit["structured_outputs"]["confidence"] = True
        assert "config.pbtxt" in gateway.call("/v1/completions", digit)[1]["error"]["message"]


def test_a_front_model_reports_the_death_of_the_engines_process(released):
    server = released
    with server.stream(cancel=True) as (client, answers):
        endless = {"text_input": COUNTING, "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}}
        client.async_stream_infer("llm_infer", inputs_of(endless))
        eventually(lambda: server.status()["running"])
        stub_of(server, "llm").kill()
        assert "Engine stopped: " in str(answers.get(timeout=10)[1])
        assert server.generate({"text_input": COUNTING, "max_tokens": 1}, "ensemble")[1]["error"].startswith(
            "Engine stopped: "
        )
        server.triton.process.kill()
