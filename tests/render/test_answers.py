"""Tool calls and reasoning: what the model is told, and how its answer is read."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead_render import Reasoning, RequestError
from render.material import (
    CITY,
    CLOCK,
    NAMED,
    WEATHER,
    called,
    chat,
    cut,
    dumps,
    family,
    read,
    renderer_for,
    response_format,
    result,
    tool,
    trl_template,
    user,
)

# For each template: what opens the calls, one call, what separates two (None: one a turn), and what closes them.
SPELLINGS = {
    "qwen2_5": ("", '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>', "\n", ""),
    "smollm2": ("", '<tool_call>{"name": "%s", "arguments": %s}</tool_call>', "", ""),
    "llama3_1": ("", '{"name": "%s", "parameters": %s}', None, ""),
    "mistral_medium_3_5": ("", "[TOOL_CALLS]%s[ARGS]%s", "", ""),
    "mistral_list": ("[TOOL_CALLS] [", '{"name": "%s", "arguments": %s}', ", ", "]"),
}
TRAPS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", '{"name": "', *'{}[]"\\<é \n']
TEXT = st.lists(st.sampled_from(TRAPS), max_size=8).map("".join)
ARGUMENTS = st.dictionaries(TEXT, TEXT | st.lists(st.dictionaries(TEXT, TEXT, max_size=1), max_size=2), max_size=2)
CALLS = st.lists(st.tuples(st.sampled_from(["weather", "clock"]), ARGUMENTS.map(dumps)), min_size=1, max_size=3)
CUTS = st.lists(st.integers(0, 999), max_size=12)
TOOLS = [WEATHER, CLOCK]


def spelt(name, calls):
    before, call, separator, after = SPELLINGS[name]
    return before + (separator or "").join(call % pair for pair in calls) + after


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "mistral_list"])
def test_the_model_sees_tools_results_and_calls_in_the_spelling_that_is_parsed(name):
    text = family(name).render(chat(user("Cold?"), called({"city": "Oslo"}), result("-3"), tools=[WEATHER])).text
    assert spelt(name, [("weather", '{"city": "Oslo"}')]) in text
    assert "-3" in text and "A tool." in text


@pytest.mark.parametrize("name", SPELLINGS)
@settings(max_examples=40)
@given(CALLS, CUTS, st.sampled_from(["auto", "required"]))
def test_calls_are_read_wherever_the_stream_is_cut(name, calls, cuts, choice):
    calls = calls[:1] if SPELLINGS[name][2] is None else calls
    calls = list(dict.fromkeys(calls)) if choice == "required" else calls
    content = "Let me < look" if choice == "auto" else ""
    text = (content and content + "\n") + spelt(name, calls)
    prompt = family(name).render(chat(tools=TOOLS, tool_choice=choice))
    assert read(prompt, [text]) == read(prompt, text) == read(prompt, cut(text, cuts)) == ("", content, calls)


@pytest.mark.parametrize("name", [*SPELLINGS, "qwen3", "qwen3_thinking_2507"])
@settings(max_examples=40)
@given(st.data(), CUTS, st.sampled_from([{}, {"tool_choice": "required"}, {"guided_regex": ".*"}]))
def test_any_text_is_read_alike_wherever_the_stream_is_cut(name, data, cuts, fields):
    call = spelt(name if name in SPELLINGS else "qwen2_5", [("clock", "{}")])
    fragments = st.integers(0, len(call)).map(lambda length: call[:length]) | st.just(call) | TEXT
    text = "".join(data.draw(st.lists(fragments, max_size=5)))
    prompt = family(name).render(chat(tools=TOOLS, **fields))
    assert read(prompt, [text]) == read(prompt, text) == read(prompt, cut(text, cuts))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_forced_call_that_is_cut_short_leaks_no_punctuation(name):
    arguments = '{"city": "Oslo"}'
    text = spelt(name, [("weather", arguments)])
    prompt = family(name).render(chat(tools=TOOLS, tool_choice=NAMED))
    for length in range(len(text)):
        _, content, calls = read(prompt, [text[:length]])
        assert content == "" and all(arguments.startswith(so_far) for _, so_far in calls)


@pytest.mark.parametrize("name", SPELLINGS)
def test_content_beside_tools_is_untouched(name):
    call = spelt(name, [("clock", "{}")])
    for fields, text in [
        ({}, ' A < b, {"name": "Bo"} [TOOL \n'),
        ({"tool_choice": "none"}, call),
        ({"response_format": response_format(CITY)}, dumps({"name": "Bo", "city": call})),
        ({"guided_regex": "(?s).*"}, f" <think>{call} "),
    ]:
        assert read(family(name).render(chat(tools=TOOLS, **fields)), text) == ("", text, [])


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"name": {}, "parameters": {}}}])
def test_json_content_that_looks_like_a_llama_call_is_not_one(schema):
    prompt = family("llama3_1").render(chat(tools=TOOLS, guided_json=schema))
    text = spelt("llama3_1", [("clock", "{}")])
    assert read(prompt, text) == ("", text, [])
    assert read(prompt, "<|python_tag|>" + text) == ("", "", [("clock", "{}")])


def test_only_auto_without_a_format_is_free_text():
    def guide(**fields):
        return family("qwen2_5").render(chat(tools=TOOLS, **fields)).guide

    assert guide().free_text and guide(tool_choice="none") is None
    assert not guide(tool_choice="required").free_text and not guide(guided_json=CITY).free_text
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    assert guide(tool_choice=subset, parallel_tool_calls=False) == guide(tool_choice=NAMED)


def test_mistral_call_ids_have_nine_characters_in_both_directions():
    prompt = family("mistral_list").render(chat(called({}, call_id="call_1"), result("r", "call_1"), tools=TOOLS))
    assert re.search(r"\}(\w{9})\]r\1$", prompt.text)
    start = prompt.parser().feed(spelt("mistral_list", [("clock", "{}")]), [])[0]
    assert re.fullmatch("[A-Za-z0-9]{9}", start.id)
    assert prompt.markers == prompt.guide.markers == ("[TOOL_CALLS]",)


def test_a_tool_name_is_text():
    name = 'say "hi" \\ é'
    prompt = family("smollm2").render(chat(tools=[tool(name, CITY)], tool_choice="required"))
    assert read(prompt, f"<tool_call>{dumps({'name': name, 'arguments': {}})}</tool_call>")[2] == [(name, "{}")]
    with pytest.raises(RequestError, match="cannot hold"):
        family("mistral_medium_3_5").render(chat(tools=[tool("a[ARGS]", CITY)]))


def test_the_generic_format_suits_a_template_that_wants_alternating_turns_and_no_system():
    history = [user("Cold?"), called({"city": "Oslo"}), result("-3"), result("windy"), user("So?")]
    text = family("gemma").render(chat(*history, tools=[WEATHER])).text
    assert "<tool_response>-3</tool_response>\n<tool_response>windy</tool_response>\nSo?" in text
    assert "A tool." not in family("gemma").render(chat(*history, tools=[WEATHER], tool_choice="none")).text


def test_the_operator_can_choose_the_format():
    renderer = renderer_for(trl_template("glm4moe"), tool_call_format="generic")
    text = renderer.render(chat(user("a"), called({"city": "Oslo"}), result("-3"), tools=TOOLS)).text
    assert "<arg_key>" not in text and spelt("smollm2", [("weather", '{"city": "Oslo"}')]) in text
    guide = renderer_for(trl_template("smollm2"), tool_call_format="llama3").render(chat(tools=[CLOCK])).guide
    assert json.loads(guide.source)["format"]["tags"][0]["begin"] == '{"name": "clock", "parameters": '


def prefilled(text):
    return chat(user("a"), {"role": "assistant", "content": text}, continue_final_message=True)


@pytest.mark.parametrize(
    ("name", "body", "opened"),
    [
        ("qwen3", chat(), False),
        ("qwen3", chat(user("<think>")), False),
        ("qwen3", chat(reasoning_effort="none"), None),
        ("qwen3", chat(chat_template_kwargs={"enable_thinking": False}), None),
        ("qwen3", prefilled("<think>So"), True),
        ("qwen3", prefilled("It is"), None),
        ("qwen3_thinking_2507", chat(), True),
        ("smollm2", chat(), None),
    ],
)
def test_the_end_of_the_prompt_says_where_reasoning_stands(name, body, opened):
    reasoning = family(name).render({**body, "guided_json": CITY}).guide.reasoning
    assert reasoning == (None if opened is None else Reasoning("<think>", "</think>", opened))


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>"),
        ("qwen3_thinking_2507", "", "</think>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
    ],
)
@settings(max_examples=40)
@given(TEXT, TEXT, CUTS)
def test_reasoning_comes_apart_from_the_content(name, opening, closing, thought, content, cuts):
    thought, content = thought.replace("</think>", "</thin"), "a" + content
    text = f"{opening}\n{thought}\n{closing}\n\n{content}"
    prompt = family(name).render(chat(guided_regex="(?s).*"))
    assert closing in prompt.markers
    assert read(prompt, text) == read(prompt, cut(text, cuts)) == (thought.strip(), content, [])


def test_a_call_inside_reasoning_is_only_a_thought():
    call = spelt("qwen2_5", [("clock", "{}")])
    prompt = family("qwen3").render(chat(tools=TOOLS))
    assert read(prompt, f"<think>{call}</think>\n\n{call}") == (call, "", [("clock", "{}")])
    assert read(prompt, "<think>cut </thi") == ("cut </thi", "", [])
    assert read(prompt, "<thi") == ("", "<thi", [])
