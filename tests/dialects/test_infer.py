"""`llm_infer`, the model that is not decoupled."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from bulkhead.launch.repository import REPOSITORY
from support import eventually
from support.server import inputs_of

COUNTING = "one, two, three, four,"


def test_it_declares_the_tensors_of_llm():
    ours, theirs = ((REPOSITORY / name / "config.pbtxt").read_text() for name in ("llm_infer", "llm"))
    ours = "".join(line for line in ours.splitlines(keepends=True) if '"max_tokens"' not in line)
    assert ours.partition("input [")[2] == theirs.partition("input [")[2]


def test_max_tokens_may_be_a_tensor_as_litellm_sends_it(server):
    inputs = [
        {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": [COUNTING]},
        {"name": "max_tokens", "shape": [1], "datatype": "INT32", "data": [2]},
    ]
    _, text = server.post("/v2/models/llm_infer/infer", {"inputs": inputs, "parameters": {"temperature": 0}})
    assert json.loads(text)["outputs"][0]["data"] == [COUNTING + " five,"]
    status, text = server.post("/v2/models/llm_infer/infer", {"inputs": inputs, "parameters": {"max_tokens": 3}})
    assert status == 400 and "max_tokens is given twice" in text


def test_the_http_client_gets_a_guided_chat_answer(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["Hello"]}}
    request = http.InferInput("chat_request", [1], "BYTES").set_data_from_numpy(np.array([json.dumps(body)], object))
    with http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        completion = json.loads(client.infer("llm_infer", [request]).as_numpy("chat_response")[0])
    assert completion["choices"][0]["message"]["content"] == "Hello"


def test_plain_infer_takes_request_parameters(server):
    text = {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": [COUNTING]}
    body = {"inputs": [text], "parameters": {"max_tokens": 2, "temperature": 0}}
    status, answer = server.post("/v2/models/llm_infer/infer", body)
    assert status == 200 and json.loads(answer)["outputs"][0]["data"] == [COUNTING + " five,"]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"stream": True}, "Invalid request: stream is true, but this model is not decoupled"),
        (
            {"sampling_parameters": {"structured_outputs": {"json": {"type": "strin"}}}},
            "Guided decoding error: .*strin",
        ),
    ],
)
def test_an_error_keeps_its_grpc_code(server, tensors, message):
    with grpc.InferenceServerClient(server.grpc_address) as client:
        with pytest.raises(InferenceServerException, match=message) as raised:
            client.infer("llm_infer", inputs_of({"text_input": COUNTING, **tensors}))
        assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_a_short_request_overtakes_many_long_ones_which_can_be_cancelled(server):
    """More of them than the 32 threads that Triton has for calls between models."""
    long = inputs_of({"text_input": COUNTING, "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}})
    short = {"text_input": COUNTING, "sampling_parameters": {"max_tokens": 2, "temperature": 0}}
    ended = []
    with grpc.InferenceServerClient(server.grpc_address) as client:
        calls = [client.async_infer("llm_infer", long, lambda result, error: ended.append(error)) for _ in range(40)]
        eventually(lambda: (status := server.status())["running"] + status["waiting"] == 40)
        for call in calls[4:]:
            call.cancel()
        eventually(lambda: server.status()["running"] == 4 and len(ended) == 36)
        assert client.infer("llm_infer", inputs_of(short)).as_numpy("text_output")[0].endswith(b" five,")
        assert len(ended) == 36
        for call in calls[:4]:
            call.cancel()
        eventually(server.is_idle)


def test_a_front_model_outlives_a_flood_of_quick_requests(server):
    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(lambda _: server.generate({"text_input": "Hi", "top_p": 9}, "llm_infer"), range(700))
        assert all(status == 400 and "top_p must be" in body["error"] for status, body in answers)
