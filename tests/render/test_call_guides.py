"""Each format's guide, compiled for real, admits what its parser reads, and nothing with bad arguments."""

from itertools import accumulate

import numpy as np
import openai_harmony
import pytest

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.protocol.thinking import ThinkingBudget
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import GuideError
from render.material import CITY, CLOCK, NAMED, WEATHER, byte_tokenizer, chat, family, read, tool
from render.test_answers import SPELLINGS, spelt

EOS = 256
OSLO = ("weather", '{"city": "Oslo"}')
WRONG = ("weather", '{"city": 5}')
TIME = ("clock", "{}")


@pytest.fixture(scope="module")
def admits():
    tokenizer = byte_tokenizer()
    compiler = Compiler(Vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), (EOS,)))

    def admits(prompt, text):
        compiled = compiler.compile(compiler.prepare(prompt.guide))
        matcher, ids = compiled.matcher(), tokenizer.encode(text).ids
        if not all(map(matcher.accept, ids)):
            return False
        mask = np.zeros(-(-tokenizer.get_vocab_size() // 32), np.int32)
        matcher.fill_mask(mask)
        if not mask[EOS // 32] & 1:
            return False
        compiled.validate(ids)
        return True

    return admits


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_tool_choice(admits, name):
    one, two, other, wrong = (spelt(name, calls) for calls in ([OSLO], [OSLO, TIME], [TIME], [WRONG]))
    several = {two} if SPELLINGS[name][2] is not None else set()
    prose, formatted = "No tool.", '{"city": "Rome"}'
    for fields, expected in [
        ({}, {one, other, prose, formatted, "Wait. " + one} | several),
        ({"parallel_tool_calls": False}, {one, other, prose, formatted, "Wait. " + one}),
        ({"tool_choice": "required"}, {one, other} | several),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {one, other}),
        ({"tool_choice": NAMED}, {one}),
        ({"guided_json": CITY}, {one, other, formatted} | several),
    ]:
        prompt = family(name).render(chat(tools=[WEATHER, CLOCK], **fields))
        answers = (one, two, other, wrong, prose, formatted, "Wait. " + one)
        assert {answer for answer in answers if admits(prompt, answer)} == expected, fields
        assert read(prompt, one) == ("", "", [OSLO])


def test_a_choice_beside_tools(admits):
    choices = ['say "é" \\', "[TOOL_CALLS", "two\nlines"]
    prompt = family("mistral_medium_3_5").render(chat(tools=[WEATHER], guided_choice=choices))
    assert all(admits(prompt, answer) for answer in [*choices, spelt("mistral_medium_3_5", [OSLO])])
    assert not admits(prompt, "say")


@pytest.mark.parametrize("guide", [{"guided_regex": "(?s).*"}, {"guided_grammar": "root ::= [ -~]*"}])
def test_content_that_would_be_read_as_a_bad_call_is_an_error(admits, guide):
    prompt = family("smollm2").render(chat(tools=[WEATHER], **guide))
    assert admits(prompt, "No tool.") and admits(prompt, spelt("smollm2", [OSLO]))
    for calls in ([WRONG], [OSLO, WRONG]):
        with pytest.raises(GuideError, match="starts like a tool call"):
            admits(prompt, spelt("smollm2", calls))


def test_each_tool_keeps_its_own_definitions(admits):
    def sized(name, size):
        return tool(name, {"$defs": {"S": size}, "properties": {"size": {"$ref": "#/$defs/S"}}, "required": ["size"]})

    tools = [sized("tea", {"enum": ["small"]}), sized("eggs", {"type": "integer"})]
    prompt = family("smollm2").render(chat(tools=tools, tool_choice="required"))
    assert admits(prompt, spelt("smollm2", [("tea", '{"size": "small"}'), ("eggs", '{"size": 6}')]))
    assert not admits(prompt, spelt("smollm2", [("eggs", '{"size": "small"}')]))


def test_reasoning_may_come_before_a_forced_call(admits):
    prompt = family("qwen3").render(chat(tools=[WEATHER], tool_choice=NAMED))
    call = spelt("qwen2_5", [OSLO])
    assert admits(prompt, call) and admits(prompt, f"<think>\nHm.\n</think>\n\n{call}")
    assert not admits(prompt, "<think>\nHm.\n</think>\n\nNo.")


def test_harmonys_channels(admits, gpt_oss):
    analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    header = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    call, wrong = header + OSLO[1], header + WRONG[1]
    announced = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + call
    prose, formatted = ("<|channel|>final<|message|>" + text for text in ("No tool.", '{"city": "Rome"}'))
    for fields, expected in [
        ({"tools": [WEATHER]}, {call, announced, prose, formatted}),
        ({"tools": [WEATHER], "tool_choice": NAMED}, {call}),
        ({"tools": [WEATHER], "guided_json": CITY}, {call, formatted}),
        ({"response_format": {"type": "json_object"}}, {formatted}),
        ({"guided_regex": "No [a-z]+[.]"}, {prose}),
        ({"guided_grammar": 'root ::= "No tool."'}, {prose}),
    ]:
        prompt = gpt_oss.render(chat(**fields))
        for before in ("", analysis):
            answers = (call, wrong, announced, prose, formatted, "")
            assert {answer for answer in answers if admits(prompt, before + answer)} == expected, fields


@pytest.mark.parametrize(
    ("fields", "rest", "expected"),
    [
        ({"guided_json": CITY}, OSLO[1], (OSLO[1], [])),
        ({"tools": [WEATHER]}, "<|channel|>final<|message|>No.", ("No.", [])),
        (
            {"tools": [WEATHER]},
            " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>" + OSLO[1],
            ("", [OSLO]),
        ),
    ],
)
def test_harmonys_reasoning_is_cut_off_at_its_budget(admits, gpt_oss, harmony_vocabulary, fields, rest, expected):
    prompt, tokenizer = gpt_oss.render(chat(**fields)), byte_tokenizer()
    table = TokenTable(tokenizer, tokenizer.get_vocab_size(), [EOS])
    budget, analysis = ThinkingBudget(prompt.reasoning, 3, table), "<|channel|>analysis<|message|>Hmm"
    states = accumulate(tokenizer.encode(analysis).ids, budget.after, initial=budget.initial)
    assert list(map(budget.is_spent, states))[-2:] == [False, True]
    text = analysis + table.join(budget.cutoff).decode() + rest
    assert admits(prompt, text)
    ids = openai_harmony.load_harmony_encoding("HarmonyGptOss").encode(text, allowed_special="all")
    assert read(prompt, [(text, ids)]) == ("Hmm", *expected)
