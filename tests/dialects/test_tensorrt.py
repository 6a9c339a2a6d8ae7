"""Requests as the clients of TensorRT-LLM's `ensemble` make them."""

import json
import re
from http.client import HTTPConnection

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support import eventually
from support.server import inputs_of

COUNTING = "one, two, three, four,"
QUESTION = "What is the year after 2024? Answer:"
COMMA = 28
_TYPES = {str: object, int: np.int32, float: np.float32, bool: bool}


def batch(rows=1, **values):
    """Tensors of the shape [rows, 1], or [rows, length] for a list."""
    tensors = {}
    for name, value in values.items():
        row = value if isinstance(value, list) else [value]
        dtype = np.uint64 if name.endswith(("seed", "task_id")) else _TYPES[type(row[0])]
        tensors[name] = np.array([row] * rows, dtype=dtype)
    return tensors


def answer(server, **fields):
    request = {"text_input": COUNTING, "max_tokens": 8, "exclude_input_in_output": True, **fields}
    status, body = server.generate(request, "ensemble")
    assert status == 200, body
    return body["text_output"]


def test_the_quick_start_request_echoes_the_prompt_and_is_greedy(server):
    body = {"text_input": COUNTING, "max_tokens": 4, "bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2}
    status, answered = server.generate(body | {"temperature": 50}, "ensemble")
    assert status == 200 and answered["text_output"] == COUNTING + " five, six,"
    nested = {"text_input": COUNTING, "parameters": {"max_tokens": 4, "bad_words": [""], "stop_words": [""]}}
    assert server.generate(nested, "ensemble") == (200, answered)


def test_a_cut_answer_can_be_told_from_a_finished_one(server):
    guided = {"text_input": QUESTION, "guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{4}"}
    reasons = [server.generate(guided | {"max_tokens": most}, "ensemble")[1]["finish_reason"] for most in (2, 9)]
    assert reasons == ["length", "stop"]


def test_the_sample_client_finds_its_shapes(server):
    tensors = batch(text_input=COUNTING, max_tokens=4, stream=False, beam_width=1, temperature=1.0)
    tensors |= batch(return_log_probs=True, return_context_logits=False, return_num_input_tokens=True)
    with server.stream() as (client, answers):
        client.async_stream_infer("ensemble", inputs_of(tensors))
        result, error = answers.get(timeout=60)
    assert error is None and result.as_numpy("text_output")[0].decode() == COUNTING + " five, six,"
    assert result.as_numpy("batch_index")[0][0] == result.as_numpy("sequence_index")[0][0] == 0
    assert result.as_numpy("num_input_tokens").tolist() == [[8]] and result.as_numpy("num_output_tokens") is None
    logprobs = result.as_numpy("output_log_probs")
    assert logprobs.shape == (1, 1, 4) and (logprobs < 0).all()
    assert result.as_numpy("cum_log_probs").tolist() == [[pytest.approx(logprobs.sum())]]


def test_a_stream_has_deltas_and_no_echo(server):
    request = {"text_input": COUNTING, "max_tokens": 8, "stream": True, "return_num_output_tokens": True}
    parts = server.infer(batch(**request), "ensemble")
    assert "".join(part["text_output"][0] for part in parts) == answer(server)
    assert sum(part["num_output_tokens"][0] for part in parts) == 8
    status, text = server.post("/v2/models/ensemble/generate_stream", request)
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]
    assert status == 200 and "".join(event["text_output"] for event in events) == answer(server)


@pytest.mark.parametrize("stream", [False, True])
def test_rows_and_sequences_are_told_apart_by_their_indices(server, stream):
    tensors = batch(2, stream=stream, exclude_input_in_output=True, num_return_sequences=2)
    tensors["text_input"] = np.array([[COUNTING], ["1, 2, 3, 4,"]], dtype=object)
    tensors["max_tokens"] = np.array([[4], [2]], dtype=np.int32)
    texts = {}
    for part in server.infer(tensors, "ensemble"):
        key = (*part["batch_index"], *part["sequence_index"])
        texts[key] = texts.get(key, "") + part["text_output"][0]
    assert texts == {(0, 0): " five, six,", (0, 1): " five, six,", (1, 0): " 5", (1, 1): " 5"}


@pytest.mark.parametrize(
    ("prompt", "guide", "cause"), [("", "a", "the prompt is empty"), ("a", "(", "Guided decoding")]
)
def test_a_row_that_fails_ends_its_whole_batch(server, prompt, guide, cause):
    tensors = batch(2, max_tokens=4000, end_id=-1)
    tensors["text_input"] = np.array([[COUNTING], [prompt]], dtype=object)
    tensors["guided_decoding_guide_type"] = np.array([[""], ["regex"]], dtype=object)
    tensors["guided_decoding_guide"] = np.array([[""], [guide]], dtype=object)
    with pytest.raises(InferenceServerException, match=cause):
        server.infer(tensors, "ensemble")
    eventually(server.is_idle, seconds=5)


def test_words_stop_ban_and_bias(server):
    assert answer(server, stop_words=["ten", "six"]) == " five, six"
    assert "five" not in answer(server, bad_words="five")
    assert answer(server, embedding_bias_words=[" cat"], embedding_bias_weights=[100]) == " cat" * 8
    forced = {"embedding_bias_words": "<|im_start|>", "embedding_bias_weights": 100, "return_num_output_tokens": True}
    request = {"text_input": COUNTING, "max_tokens": 8, "stop_words": "<|im_start|>", **forced}
    assert server.generate(request, "ensemble")[1]["num_output_tokens"] == 1


@pytest.mark.parametrize(
    ("fields", "count"), [({}, 1), ({"end_id": -1}, 8), ({"min_length": 3}, 4), ({"min_tokens": 3}, 4)]
)
def test_when_the_end_token_counts(server, fields, count):
    eager_to_end = {"embedding_bias_words": "<|im_end|>", "embedding_bias_weights": 100}
    request = {"text_input": COUNTING, "max_tokens": 8, "return_num_output_tokens": True, **eager_to_end, **fields}
    assert server.generate(request, "ensemble")[1]["num_output_tokens"] == count


def test_end_id_may_be_any_token(server):
    assert answer(server, end_id=COMMA) == " five"


def test_the_seed_has_an_old_and_a_new_name(server):
    hot = {"top_k": 1000, "temperature": 5}
    assert answer(server, **hot, seed=7) == answer(server, **hot, random_seed=7) != answer(server, **hot, seed=8)


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("json", None, r"(?s)\{.*"),
        ("json_schema", '{"properties": {"a": {"enum": [2025]}}, "required": ["a"], "type": "object"}', '{"a": 2025}'),
        ("regex", r"\d+", r"\d+"),
        ("ebnf_grammar", "root ::= [0-9]+", r"\d+"),
    ],
)
def test_the_documented_guides(server, kind, guide, pattern):
    fields = {"guided_decoding_guide_type": kind} | ({"guided_decoding_guide": guide} if guide else {})
    request = {"text_input": QUESTION, "max_tokens": 20, "exclude_input_in_output": True, **fields}
    assert re.fullmatch(pattern, answer(server, **request))
    assert re.fullmatch(pattern, server.infer(batch(**request), "ensemble")[0]["text_output"][0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"beam_width": 4}, "Invalid request: beam_width is 4, but beam search is not supported"),
        ({"lora_task_id": 1}, "Invalid request: lora_task_id was given, but adapters other than by the parameter"),
        ({"image_url_input": "cat.png"}, "Invalid request: image_url_input was given, but images"),
        ({"return_generation_logits": True}, "Invalid request: return_generation_logits was given"),
        ({"runtime_top_k": 5}, "Invalid request: this model has no input named 'runtime_top_k'"),
        ({"seed": 1, "random_seed": 2}, "Invalid request: seed and its old name random_seed disagree"),
        ({"num_return_sequences": 0}, "Invalid request: num_return_sequences must be between 1 and"),
        ({"stop_words": ["a"] * 65}, "Invalid request: stop_words has 65 entries"),
        ({"end_id": 10**6}, "Invalid request: end_id must be between -1 and"),
        ({"embedding_bias_words": "cat"}, "Invalid request: embedding_bias_words has 1 entries"),
        ({"max_tokens": None}, "Invalid request: max_tokens is missing"),
        ({"text_input": None}, "Invalid request: text_input is missing"),
        ({"guided_decoding_guide_type": "yaml"}, "Guided decoding error: guided_decoding_guide_type must be one of"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "Guided decoding error: "),
    ],
)
def test_a_refusal_keeps_its_code_and_cause(server, fields, message):
    request = {"id": "r1", "text_input": COUNTING, "max_tokens": 2} | fields
    status, body = server.generate({key: value for key, value in request.items() if value is not None}, "ensemble")
    assert status == 400 and body["error"].startswith(message) and body["error"].count("request id 'r1'") == 1


def test_a_request_is_stopped_by_its_id_on_the_model_it_was_sent_to(server):
    with server.stream() as (client, answers):
        endless = batch(text_input=COUNTING, max_tokens=4000, end_id=-1)
        client.async_stream_infer("ensemble", inputs_of(endless), request_id="7")
        eventually(lambda: server.status()["running"])
        server.generate({"id": "7", "stop": True}, "llm")
        assert answer(server) and answers.empty()
        assert server.infer(batch(stop=True), "ensemble", request_id="7") == []
        assert "Request cancelled (request id '7')" in str(answers.get(timeout=20)[1])
    eventually(server.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_a_grpc_stream_frees_the_engine(server, stream):
    with server.stream(cancel=True) as (client, _):
        endless = batch(text_input=COUNTING, max_tokens=8000, end_id=-1, stream=stream)
        client.async_stream_infer("ensemble", inputs_of(endless))
        eventually(lambda: server.status()["running"])
    eventually(server.is_idle, seconds=10)


def test_closing_an_http_stream_frees_the_engine(server):
    connection = HTTPConnection("127.0.0.1", server.endpoints.http)
    body = {"text_input": COUNTING, "max_tokens": 8000, "end_id": -1, "stream": True}
    connection.request("POST", "/v2/models/ensemble/generate_stream", json.dumps(body))
    with connection.getresponse() as response:
        assert b"text_output" in response.readline()
    connection.close()
    eventually(server.is_idle, seconds=10)
