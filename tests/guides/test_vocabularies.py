"""Guides, streaming and stop strings on the vocabularies of Qwen, Llama 3, Tekken and a SentencePiece model."""

import json
import random
import re
from itertools import accumulate
from typing import NamedTuple

import pytest
from jsonschema import validate

from bulkhead.engine.detokenizer import Detokenizer
from bulkhead.guides.compiler import Compiler
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.thinking import ThinkingBudget
from bulkhead_render import Guide, Reasoning, Renderer, RenderOptions
from bulkhead_render.translation.places import translator_factory
from guides.driving import at_random, build, follows, generate, schema_guide
from guides.vocabularies import real_checkpoint
from render.material import CITY, WEATHER, chat, dumps, read, response_format, smollm3_renderer, user

pytestmark = pytest.mark.slow

PROSE = 'Tromsø:  -3 °C,\n\n\t"雪が降る" 🧑‍🚀 𓀀 don\'t stop . مرحبا\r\n x_1 <0x0A> \\n ﷽!'
TEXT = {"type": "string"}
RECORD = {
    "type": "object",
    "properties": {
        "größe": {"type": "integer", "minimum": 10, "maximum": 12345},
        "mood": {"enum": ["😀", "𓀀", "très bien"]},
        "note": TEXT,
        "tags": {"type": "array", "items": TEXT | {"maxLength": 3}, "uniqueItems": True, "maxItems": 3},
    },
    "required": ["größe", "mood", "note"],
}
VALUE = {"größe": 12345, "mood": "𓀀", "note": PROSE, "tags": ["雪𓀀é", ""]}
PHONE = r"\+\d{2} \d{4,6} (東京|Malmö)"
CALLS = {
    "qwen": '<think>\nHm, 𓀀.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": ARGUMENTS}\n</tool_call>',
    "llama3": '<|python_tag|>{"type": "function", "name": "weather", "parameters": ARGUMENTS}',
    "tekken": '[TOOL_CALLS][{"name": "weather", "arguments": ARGUMENTS}]',
    "sentencepiece": '[TOOL_CALLS][{"name": "weather", "arguments": ARGUMENTS}]',
}


class Model(NamedTuple):
    name: str
    renderer: Renderer
    compiler: Compiler

    @property
    def table(self):
        return self.compiler.tokens

    def ids(self, text):
        """The tokens that it would write. SentencePiece begins them with a space."""
        return self.renderer.tokenizer.encode(text, add_special_tokens=False).ids

    def stream(self, ids, stops=(), markers=()):
        detokenizer, pieces = Detokenizer(self.table, SamplingParams(stop=stops), markers), []
        for token in ids:
            pieces.append(detokenizer.add(token))
            if detokenizer.stopped_by:
                return pieces
        return [*pieces, detokenizer.flush()]

    def writes(self, guide, ids):
        """Whether serving, with its forced tokens and drafts, lets it write exactly these."""
        places = {self.table.join(ids[:index]): token for index, token in enumerate([*ids, self.table.eos_ids[0]])}

        def choose(text, allowed):
            return places[text] if places.get(text, -1) in allowed else allowed[0]

        return generate(guide, choose, len(ids) + 1, self.compiler)[:2] == (self.table.join(ids).decode(), "stop")


@pytest.fixture(scope="module", params=CALLS)
def model(request):
    return loaded(request.param, Renderer(real_checkpoint(request.param), RenderOptions()))


@pytest.fixture(scope="module")
def smollm3():
    return loaded("smollm3", smollm3_renderer())


def loaded(name, renderer):
    size = renderer.tokenizer.get_vocab_size() + 37  # logits are often wider than the vocabulary
    return Model(name, renderer, Compiler(Vocabulary(renderer.tokenizer.to_str(), size, renderer.eos_token_ids)))


def test_a_stream_has_whole_characters(model):
    ids = model.ids(PROSE)
    assert "" in model.stream(ids)[:-1]
    assert "".join(model.stream(ids)).removeprefix(" ") == PROSE == model.renderer.tokenizer.decode(ids)


def test_a_stop_string_may_lie_anywhere_in_the_tokens(model):
    ids, rng = model.ids(PROSE), random.Random(0)
    whole = "".join(model.stream(ids))
    for start in range(len(whole)):
        stop = whole[start : start + rng.randint(1, 8)]
        assert "".join(model.stream(ids, (stop, stop + "never"))) == whole.partition(stop)[0]


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_json_in_its_usual_tokens(model, layout):
    guide = schema_guide(RECORD)
    assert model.writes(guide, model.ids(json.dumps(VALUE, ensure_ascii=False, **layout)))
    compiled = build(guide, model.compiler)
    for change in ({"größe": 12346}, {"mood": "😁"}, {"tags": ["雪𓀀éa"]}, {"tags": ["a", "a"]}):
        assert not follows(
            compiled, model.ids(json.dumps(VALUE | change, ensure_ascii=False, **layout)), model.compiler
        )


@pytest.mark.parametrize(
    ("guide", "right", "wrong"),
    [
        (Guide("regex", PHONE), "+46 123456 東京", "+46 1234567 東京"),
        (Guide("choice", dumps(["positive", "positively 𓀀", "negative"])), "positively 𓀀", "positively"),
        (Guide("grammar", 'root ::= "SELECT " [a-zé]+ " FROM 表"'), "SELECT café FROM 表", "SELECT 1 FROM 表"),
        (Guide("grammar", 'start: "SELECT " /[a-zé]+/ " FROM 表"'), "SELECT café FROM 表", "SELECT 1 FROM 表"),
    ],
    ids=["regex", "choice", "gbnf", "lark"],
)
def test_other_guides(model, guide, right, wrong):
    assert model.writes(guide, model.table.encode(right))
    assert not follows(build(guide, model.compiler), model.table.encode(wrong), model.compiler)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": [WEATHER]},
        {"guided_choice": ["positive", "negative"]},
        {"guided_choice": [" negative", "negative"]},
        {"guided_regex": r"(?i)NEG[a-z]+\b"},
        {"guided_regex": r" *[a-z]+"},
        {"guided_grammar": 'root ::= "positive" | "negative" | "root" root'},
        {"guided_grammar": 'start: "positive" | "negative" | "not " start'},
    ],
)
def test_a_word_in_its_usual_tokens(model, fields):
    content = "negative"
    prompt, ids = model.renderer.render(chat(**fields, reasoning_effort="none")), model.ids(content)
    assert read(prompt, model.stream(ids)) == ("", content, [])
    if fields:
        assert model.writes(prompt.guide, ids)
    if fields and "tools" not in fields:
        assert not model.writes(prompt.guide, model.ids("Maybe!"))
        assert "".join(map(translator_factory(prompt.guide)().feed, model.stream(ids))) == content


def test_an_answers_own_space_stays(model):
    prompt = model.renderer.render(chat(guided_choice=[" yes", "no"], reasoning_effort="none"))
    ids = model.table.encode(" " * prompt.guide.leading_space + " yes")
    assert model.writes(prompt.guide, ids) and read(prompt, model.stream(ids))[1] == " yes"


def test_a_random_model_gives_valid_answers(model):
    for seed in range(3):
        choose = at_random(seed, model.compiler)
        validate(json.loads(generate(schema_guide(RECORD, closes=True), choose, 60, model.compiler).text), RECORD)
        assert re.fullmatch(PHONE, generate(Guide("regex", PHONE), choose, 60, model.compiler).text)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_the_familys_own_tokens(model, choice):
    prompt = model.renderer.render(chat(tools=[WEATHER], tool_choice=choice))
    ids, wrong = (model.ids(CALLS[model.name].replace("ARGUMENTS", dumps({"city": city}))) for city in (PROSE, 5))
    assert set(ids) & set(model.renderer.tokenizer.get_added_tokens_decoder())
    assert model.writes(prompt.guide, ids)
    assert not follows(build(prompt.guide, model.compiler), wrong, model.compiler)
    assert read(prompt, model.stream(ids, markers=prompt.markers))[1:] == ("", [("weather", dumps({"city": PROSE}))])


def test_a_users_control_tokens_stay_text(model):
    text = "a " + "".join(list(model.table.specials.values())[:8])
    plain, prompt = (model.renderer.render(chat(user(content))) for content in ("a", text))
    assert model.table.join(prompt.token_ids).decode().removeprefix(" ") == prompt.text
    counts = [sum(token in model.table.specials for token in each.token_ids) for each in (plain, prompt)]
    assert counts[0] == counts[1]


def test_reasoning_that_is_ended_at_its_budget(model):
    reasoning = Reasoning("<think>", "</think>", opened=True)
    cutoff = ThinkingBudget(reasoning, 5, model.table).cutoff
    assert model.table.join(cutoff).lstrip() == b"</think>"
    ids = [*model.ids("So 雪"), *cutoff, *model.table.encode("\n\n" + dumps(VALUE))]
    assert model.writes(schema_guide(RECORD, reasoning=reasoning), ids)


def test_smollm3_reasons_within_a_budget_and_then_keeps_to_a_schema(smollm3):
    prompt = smollm3.renderer.render(chat(response_format=response_format(CITY)))
    budget, ids = ThinkingBudget(prompt.reasoning, 4, smollm3.table), smollm3.ids("<think>\nSo it is")
    assert [budget.is_spent(each) for each in accumulate(ids, budget.after, initial=budget.initial)][-2:] == [0, 1]
    ids += [*budget.cutoff, *smollm3.ids('\n{\n  "city": "Oslo"\n}')]
    assert smollm3.writes(prompt.guide, ids)
    assert read(prompt, smollm3.stream(ids, markers=prompt.markers)) == ("So it is", '{"city": "Oslo"}', [])


@pytest.mark.parametrize(
    ("system", "fields", "thought"),
    [("/think", {}, "Hm."), ("/no_think", {}, ""), ("Be brief.", {"reasoning_effort": "none"}, "")],
)
def test_smollm3_calls_a_tool_unforced(smollm3, system, fields, thought):
    prompt = smollm3.renderer.render(chat({"role": "system", "content": system}, user("U"), tools=[WEATHER], **fields))
    assert "<tools>\n{'type': 'function'" in prompt.text and bool(prompt.reasoning) == bool(thought)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    ids = smollm3.ids(f"<think>\n{thought}\n</think>\n" * bool(thought) + call)
    assert smollm3.writes(prompt.guide, ids)
    assert read(prompt, smollm3.stream(ids, markers=prompt.markers)) == (thought, "", [("weather", '{"city": "Oslo"}')])
