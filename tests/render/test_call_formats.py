"""Each family's calls pass its guide, and come out of the parser as they were meant."""

import json
import math
import re
from dataclasses import replace

import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from bulkhead.protocol.answer import AnswerReader, Reporting
from bulkhead.protocol.grounding import Grounds
from bulkhead.protocol.request import Logprobs, Output
from bulkhead_render import GuideError, RequestError
from bulkhead_render.parsing.call_formats import FORMATS
from guides.driving import at_random, generate
from render.formats import PLAIN_TEMPLATE, answer, compiled, compiler, renderer, tokenizer
from render.material import (
    CITY,
    CLOCK,
    WEATHER,
    called,
    chat,
    compiled_template,
    dumps,
    read,
    tool,
    trl_template,
    trl_templates,
    user,
)

TEXT = {"type": "string"}
STOP = {"properties": {"at": TEXT, "late": {"type": "boolean"}, "note": {"type": ["string", "null"]}}}
TRIP = {
    "$defs": {"Code": TEXT | {"pattern": "^[0-9]+$"}},
    "properties": {
        "city": TEXT,
        "code": {"$ref": "#/$defs/Code"},
        "days": {"type": "integer", "minimum": 1},
        "dry": {"type": "boolean"},
        "mode": {"enum": ["bus", "7"]},
        "price": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"type": "object", **STOP}},
        "why": {"type": ["string", "null"]},
    },
    "required": ["city", "days"],
}
ARGUMENTS = {
    "city": "Tromsø <b> & 5\n  it's",
    "code": "0150",
    "days": 2,
    "dry": True,
    "mode": "7",
    "price": None,
    "stops": [{"at": "Bodø, [N]", "late": False, "note": None}],
    "why": "true",
}
TOOLS = [tool("trip", TRIP), tool("trip_back", CITY), CLOCK]
CALLS = [("trip", ARGUMENTS), ("clock", {}), ("trip_back", {"city": "12"})]
NAMED = {"type": "function", "function": {"name": "trip"}}
NOT_JSON = [name for name, spelling in FORMATS.items() if spelling.arguments.syntax != "json"]
NOTATIONS = ["qwen3_coder", "glm4_7", "deepseek_v4_1", "gemma4", "lfm2"]
FRAMED = {"muse": "muse_spark", "inkling": "inkling"}

_EMPTY_MESSAGE = "<|content_text|><|end_message|><|message_model|>"
_END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|eot_id|eot|content_model_end_sampling)\|>|</s>|<｜end▁of▁sentence｜>|<\|tool_response>|<turn\|>"
    r"|</assistant>)(?:<｜Assistant｜>)?\n?$"
)


def template_turn(source, message, **kwargs):
    """What a template writes for the assistant's message after its own generation prompt."""
    template = compiled_template(source)
    variables = {"tools": TOOLS[:1], "bos_token": "", "eos_token": "</s>", **kwargs}
    before = template.render({**variables, "messages": [user("Go.")], "add_generation_prompt": True})
    whole = template.render({**variables, "messages": [user("Go."), message]})
    asked, said = (text.rpartition("Go.")[2] for text in (before, whole))
    if not said.startswith(asked):  # the prompt has opened or closed a thinking block that this turn lacks
        asked = re.split("</?think>|<.channel>", asked)[0]
    return _END_OF_TURN.sub("", said.removeprefix(asked)).replace(_EMPTY_MESSAGE, "")


def calling(calls, as_text=False, **fields):
    written = [called(dumps(arguments) if as_text else arguments, name)["tool_calls"][0] for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": written, **fields}


def writes_calls(path):
    source = path.read_text()
    skipped = "_training" in path.stem or path.stem.startswith(
        ("gptoss", "deepseek_r1_distill", "deepseekv3_v3", "mistral_v2")
    )
    return not skipped and "tool_calls" in source


@pytest.mark.slow
@pytest.mark.parametrize("path", list(filter(writes_calls, trl_templates())), ids=lambda path: path.stem)
def test_a_turn_that_the_real_template_writes(path, shared_templates):
    source, name = path.read_text(), path.stem
    calls = CALLS[:1] if name.startswith("llama3") else CALLS
    thinks = not name.startswith("deepseekv3")
    thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Let me see.") if thinks else {}
    kwargs = {"enable_thinking": thinks}
    for choice, wanted, content in [("auto", calls, "One moment."), ("required", calls, ""), (NAMED, calls[:1], "")]:
        message = calling(wanted, name.startswith("deepseekv3"), content=content, **thought)
        text = template_turn(source, message, **kwargs)
        special = choice != "required"
        body = chat(user("Go."), tools=TOOLS, tool_choice=choice, chat_template_kwargs=kwargs)
        prompt = renderer(source, special).render(body)
        if prompt.reasoning and prompt.reasoning.opened and prompt.reasoning.close not in text:
            text = prompt.reasoning.close + text
        expected = [said if said in text else "" for said in ("Let me see.", content)]
        assert answer(prompt, text, special) == (*expected, wanted), text


def prompt_for(name, special=True, tools=TOOLS, **fields):
    source = trl_template(FRAMED[name]) if name in FRAMED else PLAIN_TEMPLATE
    return renderer(source, special, name).render(chat(tools=tools, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_tool_choice(name, special):
    spell = FORMATS[name].spell
    one, two, other = spell(CALLS[:1]), spell(CALLS[1:]), spell(CALLS[1:2])
    wrong = [spell([("trip", {"city": "Oslo", **rest})]) for rest in ({}, {"days": 0}, {"days": 1, "mode": "car"})]
    meant = {one: CALLS[:1], two: CALLS[1:], other: CALLS[1:2]}
    several = {two} if FORMATS[name].separator is not None else set()
    for fields, expected in [
        ({}, {one, other} | several),
        ({"parallel_tool_calls": False}, {one, other}),
        ({"tool_choice": "required"}, {one, other} | several),
        ({"tool_choice": NAMED}, {one}),
        ({"guided_json": CITY}, {one, other} | several),
    ]:
        prompt = prompt_for(name, special, **fields)
        for text in (one, two, other, *wrong):
            assert answer(prompt, text, special) == (("", "", meant[text]) if text in expected else None), (
                fields,
                text,
            )


XGRAMMAR_NAMES = {
    "hermes": "qwen_3",
    "generic": "exaone",
    "llama3": "llama",
    "qwen3_coder": "qwen_3_coder",
    "mimo": "mimo",
    "glm4_7": "glm_4_7",
    "deepseek_v3": "deepseek_r1",
    "deepseek_v3_1": "deepseek_v3_1",
    "deepseek_v3_2": "deepseek_v3_2",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v4_1": "deepseek_v4_1",
    "kimi_k2": "kimi",
    "minimax_m2": "minimax",
    "gemma4": "gemma_4",
}


@pytest.mark.parametrize("name", XGRAMMAR_NAMES)
def test_xgrammar_knows_the_same_spelling(name):
    tools = [tool("trip", {"type": "object", "properties": {"city": TEXT, "days": {"type": "integer"}}})]
    calls = [("trip", {"city": "Oslo", "days": 2}), ("trip", {"days": 3})][: 1 if name == "llama3" else 2]
    tag = xgrammar.get_model_structural_tag(XGRAMMAR_NAMES[name], tools, "required", reasoning="disabled")
    grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1).compile_structural_tag(tag)

    def accepts(text):
        matcher = xgrammar.GrammarMatcher(grammar)
        return matcher.accept_string(text) and matcher.is_completed()

    assert any(accepts(layout + FORMATS[name].spell(calls)) for layout in ("", "\n\n", "\n</think>\n\n\n\n\n"))


@pytest.mark.parametrize(
    ("name", "model_type"), [("hermes", "qwen3"), ("qwen3_coder", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_transformers_reads_the_same_calls(name, model_type):
    template = next(each for types, each in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    calls = [("trip", {key: ARGUMENTS[key] for key in ("city", "days", "dry", "stops")}), *CALLS[1:]]
    text = FORMATS[name].spell(calls)
    theirs = [call["function"] for call in parse_response(text, template, prefix="", tools=TOOLS)["tool_calls"]]
    assert answer(prompt_for(name), text, True)[2] == [(call["name"], call["arguments"]) for call in theirs] == calls


@pytest.mark.parametrize(
    "text",
    [
        '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}',
        '<|python_tag|>{\n    "type": "function",\n    "name": "weather",\n    "parameters": {\n "city": "Oslo"\n}\n}',
        '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}',
        '{"name":"weather","parameters":{"city":"Oslo"}}',
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_llamas_other_spellings(text, choice):
    prompt = renderer(trl_template("llama3_1"), True).render(chat(tools=[WEATHER], tool_choice=choice))
    assert answer(prompt, text, True) == ("", "", [("weather", {"city": "Oslo"})])
    assert answer(prompt, text.replace('"Oslo"', "5"), True) is None


@pytest.mark.slow
def test_llamas_spellings_of_hundreds_of_tools_compile():
    prompt = prompt_for("llama3", tools=[tool(f"get_{number}_city", CITY) for number in range(400)])
    calls = [("get_399_city", {"city": "Oslo"})]
    assert answer(prompt, FORMATS["llama3"].spell(calls), True)[2] == calls


def one_argument(name, schema, written, special=True):
    """The value that the client gets for `written`, which stands in the call where the string "VALUE" would."""
    prompt = prompt_for(name, special, [tool("f", {"properties": {"x": schema}})], tool_choice="required")
    text = re.sub(r'(<\|"\|>|")?VALUE\1?', lambda _: written, FORMATS[name].spell([("f", {"x": "VALUE"})]))
    parsed = answer(prompt, text, special)
    return parsed[2][0][1]["x"] if parsed else BLOCKED


BLOCKED = object()


@pytest.mark.parametrize(
    ("name", "schema", "written", "expected"),
    [
        ("qwen3_coder", TEXT, '{"a": 1}', '{"a": 1}'),
        ("qwen3_coder", TEXT, "\n  indented\n", "\n  indented\n"),
        ("qwen3_coder", TEXT, "", ""),
        ("qwen3_coder", TEXT | {"maxLength": 2}, "abc", BLOCKED),
        ("qwen3_coder", TEXT | {"format": "date"}, "2024-02-30", BLOCKED),
        ("qwen3_coder", {"type": "integer", "multipleOf": 7}, "15", BLOCKED),
        ("qwen3_coder", {"type": "boolean"}, "True", True),
        ("qwen3_coder", {"type": ["string", "null"]}, "None", None),
        ("qwen3_coder", {}, """{'a': [None, "it's", 'None']}""", {"a": [None, "it's", "None"]}),
        ("qwen3_coder", {}, r"['\ud83d\ude00']", ["😀"]),
        *(("qwen3_coder", {}, text, text) for text in ("[1] # one", "[1], [2]", "['a' 'b']", "{1: 2}", "[0x1]", "['a")),
        ("glm4_7", {"type": ["string", "null"]}, "None", "None"),
        ("glm4_7", {"type": ["string", "integer"]}, "1.5", "1.5"),
        ("glm4_7", {"enum": ["1", 2]}, "1", "1"),
        ("glm4_7", {"enum": ["1", 2]}, "2", 2),
        ("glm4_7", {}, "[1 2]", "[1 2]"),
        ("glm4_7", {}, "NaN", "NaN"),
        ("glm4_7", {}, "[1, 2]", [1, 2]),
        ("qwen3_coder", {"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ("glm4_7", {"$ref": "#"}, '{"x": {}}', {"x": {}}),
        ("glm4_7", {"anyOf": [TEXT | {"maxLength": 3}, {"type": "array"}]}, "[1, 2, 3]", [1, 2, 3]),
        ("lfm2", TEXT, r"'it\'s \d\x41\n'", "it's \\dA\n"),
        ("lfm2", TEXT, r"'\U0001f600\ud83d\ude00'", "😀😀"),
        ("lfm2", TEXT | {"maxLength": 4}, r"'it\'s'", "it's"),
        ("lfm2", {"type": "object"}, "{'a': [None, true]}", {"a": [None, True]}),
        ("lfm2", {"type": "array", "uniqueItems": True}, "['a', 'a']", BLOCKED),
        ("gemma4", {"type": "object"}, '{a b:<|"|>"}<|"|>,<|"|>c:d<|"|>:None}', {"a b": '"}', "c:d": None}),
    ],
)
def test_values_come_out_with_the_schemas_types(name, schema, written, expected):
    value = one_argument(name, schema, written)
    assert value == expected and type(value) is type(expected)


def test_what_no_mask_holds_is_validated():
    schema = {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}
    assert one_argument("glm4_7", schema, "[draft] one") == "[draft] one"
    with pytest.raises(GuideError, match="breaks the schema"):
        one_argument("glm4_7", schema, "[1]")


def test_a_value_without_its_last_line_break_does_not_swallow_the_next():
    text = FORMATS["qwen3_coder"].spell([("trip", {"city": "Oslo", "days": 2})]).replace("Oslo\n", "Oslo")
    assert answer(prompt_for("qwen3_coder"), text, True)[2] == [("trip", {"city": "Oslo", "days": 2})]


PIECES = st.lists(st.sampled_from([*"\"'\\<>{}[](),:= \né5", "None", "</", "\\n", "<|"]), max_size=6).map("".join)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_JSON)
@settings(max_examples=15, deadline=None)
@given(PIECES, PIECES)
def test_any_string_arrives_as_it_is(name, city, at):
    calls = [("trip", {"city": city, "days": 1, "stops": [{"at": at}]})]
    assert answer(prompt_for(name, tool_choice=NAMED), FORMATS[name].spell(calls), True) == ("", "", calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_random_model_ends_with_valid_calls(name):
    open_ended = tool("note", {"additionalProperties": {"type": "integer"}, "minProperties": 1})
    tools = {each["function"]["name"]: each for each in (*TOOLS, open_ended)}
    body = {"tool_choice": "required", "structured_outputs": {"on_max_tokens": "close"}}
    prompt = prompt_for(name, True, list(tools.values()), **body)
    for seed in range(3):
        generated = generate(prompt.guide, at_random(seed, compiler(True)), 250, compiler(True))
        _, content, calls = read(prompt, [generated.text])
        assert generated.reason != "cut" and calls and not content, generated
        for called_name, arguments in calls:
            validate(json.loads(arguments), tools[called_name]["function"].get("parameters", {}))


@pytest.mark.parametrize("name", ["kimi_k2", "glm4_7"])
def test_a_forced_answer_ends_at_a_repeat_and_not_at_a_near_one(name):
    prompt = prompt_for(name, tool_choice="required")
    for second, repeats in (("a b", True), ("ab", False)):
        text = FORMATS[name].spell([("trip_back", {"city": "a b"}), ("trip_back", {"city": second})])
        matcher = compiled(prompt.guide, True).matcher()
        assert (
            any(matcher.accept(token) and matcher.repeated() for token in tokenizer(True).encode(text).ids) == repeats
        )
        assert len(read(prompt, text)[2]) == (1 if repeats else 2)


@pytest.mark.parametrize("name", ["mistral", "gemma4", "muse"])
def test_a_marker_spelt_in_ordinary_tokens_opens_no_unchecked_call(name):
    text = "to=user<|message|>" * (name == "muse")
    ids = tokenizer(True).encode(text).ids
    ids += [tokenizer(True).encode(letter).ids[0] for letter in FORMATS[name].spell([("trip", {})])]
    matcher = compiled(prompt_for(name).guide, True).matcher()
    assert not all(map(matcher.accept, ids))


@pytest.mark.parametrize(("name", "tool_name"), [("glm4_7", "a<b"), ("qwen3_coder", "a>"), ("lfm2", "a(")])
def test_a_name_cannot_end_early(name, tool_name):
    with pytest.raises(RequestError, match="cannot hold"):
        prompt_for(name, tools=[tool(tool_name, CITY)])


@pytest.mark.parametrize("tool_name", ["user", "self"])
def test_a_call_cannot_have_the_header_of_content_or_reasoning(tool_name):
    with pytest.raises(RequestError, match=f"tool name '{tool_name}' is reserved"):
        prompt_for("muse", tools=[tool(tool_name, CITY)])
    assert prompt_for("muse", tools=[tool(tool_name + "s", CITY)]).guide


@pytest.mark.parametrize("name", FRAMED.values())
@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"guided_json": CITY}, {"tools": TOOLS, "guided_json": CITY}])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_the_headers_of_a_message_are_not_content(name, fields, thought):
    source, content = trl_template(name), '{"city": "Oslo"}'
    text = template_turn(source, {"role": "assistant", "content": content, "reasoning_content": thought})
    assert answer(renderer(source, True).render(chat(**fields)), text, True) == (thought, content, [])


@pytest.mark.parametrize("name", ["hermes", *NOTATIONS])
def test_a_long_string_streams_without_being_kept(name):
    """A parser that kept the text would copy or search it again for each piece."""
    text = FORMATS[name].spell([("trip_back", {"city": "a <b> \n" * 400})])
    parser, given = prompt_for(name).parser(), ""
    for end in range(4, len(text) - 100, 4):
        given += "".join(getattr(delta, "text", "") for delta in parser.feed(text[end - 4 : end], ()))
        assert len(given) > end - 150
        assert len(parser._parser._stream._text) < 150


@pytest.mark.parametrize("name", ["hermes", *NOTATIONS])
def test_each_argument_has_its_confidence(name):
    """The second call begins like the first, so the client's parser holds it back."""
    calls = [
        ("trip", {"city": "Åre", "days": 7, "dry": True, "stops": [{"at": "Q"}]}),
        ("trip", {"city": "Åre", "days": 8}),
    ]
    text = FORMATS[name].spell(calls)
    table = compiler(True).tokens
    ids = tokenizer(True).encode(text).ids
    doubts = {b"\x85": 0.9, b"7": 0.7, b"8": 0.8, b"Q": 0.5}
    logprobs = [Logprobs(math.log(doubts.get(table.pieces[token], 1)), 1, []) for token in ids]
    prompt = prompt_for(name, tool_choice="required")
    reader = AnswerReader(prompt, table, Reporting(confidence=True, is_json=True), Grounds(replace(prompt, text=text)))
    finished = reader.read(Output(0, token_ids=ids, text=text, logprobs=logprobs, finish_reason="stop"))[-1]
    first = {"/0/city": 0.9, "/0/days": 0.7, "/0/dry": 1.0, "/0/stops/0/at": 0.5}
    assert finished.confidence == first | {"/1/city": 0.9, "/1/days": 0.8, "/0": 1.0, "/1": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FORMATS])
def test_arguments_are_converted_in_every_format(name):
    spelt = {"city": "Oslo", "days": "1,000 days", "dry": "yes", "mode": "BUS", "code": None, "price": "$4.50"}
    meant = {"city": "Oslo", "days": 1000, "dry": True, "mode": "bus", "price": 4.5}
    if name.startswith("deepseek_v4") or name == "deepseek_v3_2":  # its mask chooses the type before the value
        spelt, meant = ({"city": "Oslo", "days": 3, "mode": mode} for mode in ("BUS", "bus"))
    prompt, text = prompt_for(name, tool_choice="required"), FORMATS[name].spell([("trip", spelt)])
    ids, table = tokenizer(True).encode(text).ids, compiler(True).tokens
    following = {table.join(ids[:index]): token for index, token in enumerate([*ids, *table.eos_ids])}
    result = generate(prompt.guide, lambda written, _: following[written], 900, compiler(True))
    [(_, arguments)] = read(prompt, result.chunks)[2]
    assert json.loads(arguments) == meant
    assert result.adjusted["/mode"] == ("BUS", "converted")
