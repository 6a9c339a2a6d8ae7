"""Requests as the clients of Triton's vLLM backend make them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from support import eventually
from support.server import inputs_of

PROMPT = "What is the Triton Inference Server?"
COUNTING = "one, two, three, four,"
GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
EXTRAS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
ALL_EXTRAS = {f"return_{name}": True for name in EXTRAS}


def answer(server, **parameters):
    status, body = server.generate({"text_input": COUNTING, "exclude_input_in_output": True, "parameters": parameters})
    assert status == 200, body
    return body["text_output"]


def test_the_quick_start_request_echoes_the_prompt_and_takes_16_tokens(server):
    body = {"text_input": PROMPT, "parameters": {"stream": False, "temperature": 0}}
    status, plain = server.generate(body)
    assert status == 200 and plain["text_output"].startswith(PROMPT)
    assert plain.keys() == {"model_name", "model_version", "text_output"}
    _, counted = server.generate({**body, "ignore_eos": True, "return_num_output_tokens": True})
    assert counted["num_output_tokens"] == 16


@pytest.mark.parametrize("stream", [False, True])
def test_the_sample_client_sends_numbers_as_strings_both_ways_on_one_stream(server, stream):
    sampling = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "6", "min_tokens": "6"}
    prompts = {"0": "Hello, my name is\n", "1": "The capital of France is\n"}
    texts, unfinished = dict.fromkeys(prompts, ""), len(prompts)
    with server.stream() as (client, answers):
        for request_id, prompt in prompts.items():
            inputs = inputs_of({"text_input": prompt, "stream": stream, "sampling_parameters": sampling})
            outputs = [grpc.InferRequestedOutput("text_output")]
            client.async_stream_infer("llm", inputs, outputs=outputs, request_id=request_id, parameters=sampling)
        while unfinished:
            result, error = answers.get(timeout=60)
            assert error is None
            texts[result.get_response().id] += result.as_numpy("text_output")[0].decode()
            unfinished -= result.get_response().parameters["triton_final_response"].bool_param
    for request_id, prompt in prompts.items():
        assert texts[request_id].startswith(prompt) != stream
        assert texts[request_id].removeprefix(prompt)


def test_a_stream_is_the_whole_answer_in_deltas(server):
    request = {"text_input": COUNTING, "sampling_parameters": {**GREEDY, "logprobs": 2}, **ALL_EXTRAS}
    (whole,) = server.infer({**request, "exclude_input_in_output": True})
    parts = server.infer({**request, "stream": True})
    assert "".join(part["text_output"][0] for part in parts) == whole["text_output"][0]
    assert [part["finish_reason"] for part in parts] == [["None"]] * (len(parts) - 1) + [["length"]]
    assert sum(part["num_output_tokens"][0] for part in parts) == whole["num_output_tokens"][0] == 8
    assert all(part["num_input_tokens"] == whole["num_input_tokens"] == [8] for part in parts)

    positions = [position for part in parts for position in json.loads(part["logprobs"][0])]
    assert [sorted(entry["rank"] for entry in position.values()) for position in positions] == [[1, 2]] * 8
    chosen = [next(iter(position.values())) for position in positions]
    assert "".join(entry["decoded_token"] for entry in chosen) == whole["text_output"][0]
    assert parts[-1]["cumulative_logprob"][0] == pytest.approx(sum(entry["logprob"] for entry in chosen), abs=1e-4)


def test_generate_stream_gives_events(server):
    body = {"text_input": [COUNTING], "stream": True, **GREEDY}
    status, text = server.post("/v2/models/llm/generate_stream", body)
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]
    assert status == 200 and "".join(event["text_output"] for event in events) == answer(server, **GREEDY)


def test_the_cumulative_logprob_needs_no_logprobs(server):
    (response,) = server.infer({"text_input": COUNTING, "sampling_parameters": GREEDY, **ALL_EXTRAS})
    assert response["logprobs"] == ["null"] and response["cumulative_logprob"][0] < 0


def test_each_sample_has_its_element(server):
    sampling = {"n": 3, "max_tokens": 6, "min_tokens": 6, "seed": 1, "temperature": 1.5}
    (response,) = server.infer({"text_input": PROMPT, "sampling_parameters": sampling, **ALL_EXTRAS})
    assert len(set(response["text_output"])) == 3 and response["num_output_tokens"] == [6, 6, 6]
    assert all(text.startswith(PROMPT) for text in response["text_output"])


def test_request_parameters_count_only_without_the_tensor(server):
    request = {"text_input": COUNTING, "return_num_output_tokens": True}
    parameters = {"max_tokens": 2, "temperature": "0"}
    assert server.infer(request, parameters=parameters)[0]["num_output_tokens"] == [2]
    both = server.infer({**request, "sampling_parameters": {"ignore_eos": True}}, parameters=parameters)
    assert both[0]["num_output_tokens"] == [16]


def test_parameters_of_every_type_arrive_over_http(server):
    assert answer(server, **GREEDY).startswith(" five, six")
    assert answer(server, **GREEDY, stop="six", top_p=0.9, seed=-1) == " five, "
    assert answer(server, **GREEDY, stop="six", include_stop_str_in_output=True) == " five, six"
    assert answer(server, **GREEDY, stop_token_ids="[28]") == " five"  # 28 is the comma
    assert answer(server, **GREEDY, logit_bias='{"28": 100}') == "," * 8


def test_allowed_token_ids_bind_their_own_request_alone(server):
    limited = {"max_tokens": 40, "temperature": 100, "allowed_token_ids": "[28, 30]"}  # a comma and a full stop
    with ThreadPoolExecutor() as threads:
        mixed = list(threads.map(lambda settings: answer(server, **settings), [limited, GREEDY] * 4))
    assert all(set(text) == {",", "."} for text in mixed[::2])
    assert {*mixed[1::2], answer(server, **GREEDY)} == {" five, six, seven, eight,"}


@pytest.mark.parametrize("stream", [False, True])
def test_best_of_gives_the_likeliest_of_the_same_samples(server, stream):
    def sampled(**settings):
        sampling = {"max_tokens": 6, "min_tokens": 6, "seed": 3, **settings}
        request = {"text_input": PROMPT, "exclude_input_in_output": True, "sampling_parameters": sampling}
        (response,) = server.infer(request | ALL_EXTRAS | {"stream": stream and "best_of" in settings})
        return response

    every, best = sampled(n=6), sampled(n=2, best_of=6)
    means = np.divide(every["cumulative_logprob"], every["num_output_tokens"])
    assert best["text_output"] == [every["text_output"][index] for index in np.argsort(-means)[:2]]
    assert best["text_output"] != every["text_output"][:2] and best["logprobs"] == ["null", "null"]


def test_best_of_prefers_a_guided_answer_that_finished(server):
    guide = json.dumps({"regex": "( [a-z]+){20}|zq"})
    request = {"text_input": "Write a word:", "max_tokens": 3, "temperature": 12, "seed": 1}
    request |= {"structured_outputs": guide, "logit_bias": '{"106": 100}', "return_finish_reason": True}  # z
    assert set(server.generate(request | {"n": 16})[1]["finish_reason"]) == {"stop", "length"}
    assert server.generate(request | {"best_of": 16})[1]["finish_reason"] == "stop"


def test_a_truncated_prompt_is_answered_as_its_end_alone_would_be(server):
    request = {"exclude_input_in_output": True, "return_num_input_tokens": True, **GREEDY}
    alone = server.generate(request | {"text_input": COUNTING})[1]
    request["text_input"] = "Lorem ipsum.\n" * 4000 + COUNTING
    assert server.generate(request)[0] == 400
    assert server.generate(request | {"truncate_prompt_tokens": alone["num_input_tokens"]})[1] == alone


def test_max_tokens_of_minus_one_is_no_limit(server):
    assert "fourteen" in answer(server, temperature=0, max_tokens=-1, stop="fifteen")  # past the default of 16 tokens


def test_the_openai_frontends_nulls_and_private_keys_are_accepted(server):
    guide = {"json": None, "choice": ["yes"], "json_object": None, "_backend": None, "_backend_was_auto": False}
    sampling = {"n": 1, "best_of": 1, "stop": None, "lora_name": None, "structured_outputs": json.dumps(guide)}
    request = {"text_input": PROMPT, "exclude_input_in_output": True, "sampling_parameters": sampling}
    assert server.infer(request) == [{"text_output": ["yes"], "adjusted": ["null"]}]


@pytest.mark.parametrize("key", ["guided_decoding", "structured_outputs"])
@pytest.mark.parametrize("guide", [{"json": SCHEMA}, json.dumps({"json": json.dumps(SCHEMA)})])
def test_a_guide_comes_under_either_key_as_object_or_text(server, key, guide):
    request = {"text_input": PROMPT, "exclude_input_in_output": True, "sampling_parameters": {key: guide}}
    assert json.loads(server.infer(request)[0]["text_output"][0]).keys() == {"ok"}


def test_a_guide_comes_as_a_request_parameter(server):
    assert re.fullmatch(r"\d{3}-\d{2}", answer(server, structured_outputs=json.dumps({"regex": r"\d{3}-\d{2}"})))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora_name": "sheep"}, "LoRA feature is not enabled."),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"best_of": 2, "n": 3}, "best_of is 2, less than n (3)"),
        ({"allowed_token_ids": "[]"}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": "[1000000]"}, "allowed_token_ids has the token id 1000000"),
        ({"allowed_token_ids": "[28]", "structured_outputs": '{"regex": "a"}'}, "cannot be combined with a guide"),
        ({"allowed_token_ids": "[28]", "bad_words": ","}, "allowed_token_ids leave no token"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be 1 or more"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "truncation_side must be 'left'"),
        ({"image": "aGk="}, "images are not supported"),
        ({"embedding_request": "{}"}, "this is a language model"),
        ({"temprature": 1}, "unknown sampling parameter 'temprature'"),
        ({"temperature": "warm"}, "temperature must be a finite number"),
        ({"stop": True}, "stop takes strings"),
        ({"sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
        ({"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output cannot be false"),
    ],
)
@pytest.mark.parametrize("model", ["llm", "llm_infer"])
def test_what_cannot_be_served_is_refused_by_name(server, model, fields, cause):
    status, body = server.generate({"text_input": PROMPT, **fields}, model)
    assert status == 400 and body["error"].startswith("Invalid request: ") and cause in body["error"]


def test_text_that_is_not_utf8_is_refused(server):
    with pytest.raises(InferenceServerException, match="text_input is not UTF-8"):
        server.infer({"text_input": np.array([b"caf\xe9"], dtype=object)})


@pytest.mark.parametrize("model", ["llm", "chat"])
def test_a_request_is_stopped_by_its_id_also_inside_an_ensemble(server, model):
    request = {"chat_request": {"messages": [{"role": "user", "content": PROMPT}], **ENDLESS}}
    with server.stream() as (client, answers):
        for request_id in ("doomed", "spared"):
            client.async_stream_infer(model, inputs_of(request), request_id=request_id)
        eventually(lambda: server.status()["running"] == 2)
        assert server.generate({"id": "doomed", "stop": True})[0] == 200
        assert "Request cancelled (request id 'doomed')" in str(answers.get(timeout=20)[1])
        assert server.status()["running"] == 1
        assert server.infer({}, request_id="spared", parameters={"stop": True}) == []
        eventually(server.is_idle)


def test_a_stop_needs_an_id_but_no_request_that_has_it(server):
    assert server.generate({"stop": True}) == (
        400,
        {"error": "Invalid request: stop needs the id of the request to stop"},
    )
    assert server.generate({"id": "long gone", "stop": True})[0] == 200


def test_a_stop_list_as_a_request_parameter_is_json_text(server):
    body = {"text_input": "1, 2, 3,", "temperature": 0, "stop": '["5", "6"]', "exclude_input_in_output": True}
    assert server.generate(body)[1]["text_output"] == " 4, "


def test_a_guide_beside_the_sampling_parameters_tensor_is_not_dropped(server):
    body = {"text_input": "Hi", "sampling_parameters": "{}", "structured_outputs": '{"choice": ["a"]}'}
    status, answer = server.generate(body)
    assert status == 400 and "structured_outputs would be ignored" in answer["error"]
