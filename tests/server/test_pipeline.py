"""One renderer behind `llm`, `render` and the `chat` ensemble; tools through both."""

import json

import jsonschema
import pytest
import tritonclient.grpc as grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chats import PET, assert_valid, chat, content, guided
from support.engines import smol_renderer
from support.server import inputs_of

LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
SCHEMAS = {"adopt_pet": PET, "set_lamp": LAMP}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
NAMED = {"type": "function", "function": {"name": "adopt_pet"}}

texts = st.lists(st.text(max_size=6) | st.sampled_from(["<|im_end|>", "\r\n", "\ud800", " "]), max_size=4).map("".join)
contents = texts | st.lists(texts.map(lambda text: {"type": "text", "text": text}), min_size=1, max_size=2)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant"]), "content": contents}
)
bodies = st.fixed_dictionaries(
    {"messages": st.lists(messages, min_size=1, max_size=3)}, optional={"tools": st.just(TOOLS[1:])}
)


def render(server, body, **flags):
    with grpc.InferenceServerClient(server.grpc_address) as client:
        result = client.infer("render", inputs_of({"chat_request": body, **flags}))
    return {output.name: result.as_numpy(output.name).tolist() for output in result.get_response().outputs}


@settings(max_examples=15)
@given(bodies)
def test_llm_render_and_the_library_give_the_same_ids(server, body):
    """`llm` does not return its ids; but its logprobs are bit for bit those of the library's ids, and of no others."""
    ids = smol_renderer().render(body).token_ids
    assert render(server, body)["input_ids"] == ids
    body = body | {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    flags = {"chat_request": body, "return_logprobs": True, "return_num_input_tokens": True}
    (rendered,), (given_ids,), (others,) = (
        server.infer(flags | extra) for extra in ({}, {"input_ids": ids}, {"input_ids": [ids[0], ids[1] + 1, *ids[2:]]})
    )
    assert rendered["num_input_tokens"] == [len(ids)]
    assert rendered["logprobs"] == given_ids["logprobs"] != others["logprobs"]


def test_render_answers_plain_http_infer_and_estimates(server):
    tensor = {"name": "chat_request", "shape": [1], "datatype": "BYTES", "data": [json.dumps(chat("Hi"))]}
    status, text = server.post("/v2/models/render/infer", {"inputs": [tensor]})
    exact = {output["name"]: output["data"] for output in json.loads(text)["outputs"]}
    assert status == 200 and exact["exact"] == [True] and exact["fingerprint"] == [server.status()["fingerprint"]]
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    estimate = render(server, chat(parts), estimate=True)
    assert (estimate["exact"], estimate["num_input_tokens"]) == ([False], exact["num_input_tokens"])


def test_ids_from_another_renderer_are_not_executed(server):
    (answer,) = server.infer({"chat_request": guided(), "input_ids": [5], "fingerprint": "another"})
    assert json.loads(answer["chat_response"][0])["usage"]["prompt_tokens"] > 20


@pytest.mark.parametrize("model", ["llm", "chat"])
@pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
def test_a_forced_call_has_valid_arguments_whole_and_streamed(server, model, choice):
    body = chat("Adopt Rex, who has 4 legs.", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    status, completion = server.chat(body, model)
    assert status == 200 and completion["choices"][0]["finish_reason"] == "tool_calls"
    (call,) = completion["choices"][0]["message"]["tool_calls"]
    assert choice == "required" or call["function"]["name"] == "adopt_pet"
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMAS[call["function"]["name"]])

    chunks = [
        json.loads(each["chat_response"][0]) for each in server.infer({"chat_request": body, "stream": True}, model)
    ]
    pieces = [piece for chunk in chunks for piece in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert pieces[0]["id"] and pieces[0]["function"]["name"] == call["function"]["name"]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == call["function"]["arguments"]


def test_with_auto_tools_free_text_still_obeys_stop(server):
    status, completion = server.chat(chat("Say hello.", tools=TOOLS, stop=" "))
    assert status == 200 and " " not in content(completion) and completion["choices"][0]["stop_reason"] == " "


def test_with_tools_and_a_format_the_answer_is_a_call_or_fits(server):
    completion = server.chat(guided(tools=TOOLS[1:]))[1]
    for call in (calls := completion["choices"][0]["message"].get("tool_calls", ())):
        jsonschema.validate(json.loads(call["function"]["arguments"]), LAMP)
    if not calls:
        assert_valid(completion)


@pytest.mark.parametrize(
    ("body", "cause"),
    [(chat(chat_template="{{ 1 / 0 }}"), "Chat template error: "), (guided({"type": 5}), "Guided decoding error: ")],
)
def test_an_error_in_either_step_of_the_ensemble_keeps_its_code_and_cause(server, body, cause):
    status, message = server.chat(body, "chat")
    assert status == 400 and cause in message


def test_an_ensemble_with_a_step_of_ones_own(server):
    body = guided({"type": "object", "properties": {"pet": {"const": "cat"}}, "required": ["pet"]})
    assert server.generate({"chat_request": json.dumps(body)}, "chat_first_field")[1]["value"] == "CAT"
