import math

import pytest

from bulkhead.errors import RequestError
from bulkhead.protocol.confidence import ConfidenceMeter
from bulkhead.protocol.grounding import Grounds
from bulkhead.protocol.request import Logprobs
from bulkhead_render import AnswerParser, Content, Prompt, Reasoning
from bulkhead_render.parsing.parsers import ContentParser, ReasoningParser
from bulkhead_render.translation.translator import START, Translator

THINKING = Reasoning("<think>", "</think>", opened=False)


def meter(*steps, hidden=()):
    """A step is a token's text, or the chosen text and its rivals with their probabilities."""
    steps = [{step: 1.0} if isinstance(step, str) else step for step in steps]
    pieces = list(dict.fromkeys(text for step in steps for text in step))
    tops = [[(pieces.index(text), math.log(chance)) for text, chance in step.items()] for step in steps]
    logprobs = [Logprobs(top[0][1], 1, top) for top in tops]
    token_ids, hidden_ids = [top[0][0] for top in tops], list(map(pieces.index, hidden))
    written = "".join(pieces[token] for token in token_ids if token not in hidden_ids)
    return ConfidenceMeter([text.encode() for text in pieces], token_ids, logprobs, hidden_ids), written


def of_values(*steps, prefill="", hidden=(), grounded=True):
    measured, written = meter(*steps, hidden=hidden)
    translator = Translator([START], only_json=True, prefill=prefill)
    return measured.of_values(translator.feed(written), translator.positions, lambda *_: grounded, prefill=prefill)


def test_only_doubts_about_a_value_count():
    measured = of_values(
        *({"{": 0.5, '{"': 0.5}, '\n "', {"a/b": 0.5, "c": 0.5}, '":', {' "': 0.6, '"': 0.3, " null": 0.1}),
        *({"Oslo": 0.5, "Os": 0.2, "Rome": 0.3}, {'",': 0.4, '"': 0.4, " C": 0.2}, ' "n": [', {"1": 0.5, "2": 0.5}),
        *({",": 0.3, "]": 0.5, "0": 0.2}, " {}", "]}"),
    )
    assert measured == pytest.approx({"/a~1b": 0.9 * 0.7 * 0.8**3, "/n/0": 0.5 * 0.8**3, "/n/1": 0.3 / 0.8}, abs=1e-4)


def test_a_value_that_the_request_lacks_has_a_tenth_of_its_odds():
    assert of_values("[", {"7": 0.5, "8": 0.5}, ",", {"true": 0.5}, "]", grounded=False) == {"/0": 0.0909, "/1": 0.5}
    grounds = Grounds(Prompt("Paid 4,317.50 to Åse on 04/06/18", [], exact=True))
    assert all(map(grounds.has, ["4317.5", '"åse"', '"18-06-04"', "4.0"]))
    assert not any(map(grounds.has, ["431", '"Åse Berg"']))


def test_positions_count_characters_and_skip_hidden_tokens():
    steps = "<|start|>", '["雪が降る",', {"1": 0.1, "2": 0.9}, ",", {"3": 0.2, "4": 0.8}, "]"
    assert of_values(*steps, hidden=["<|start|>"]) == {"/0": 1.0, "/1": 0.1, "/2": 0.2}


def test_a_prefills_own_values_and_a_cut_value_have_none():
    assert of_values({"lo": 0.5, "aka": 0.5}, '", "c": "x', prefill='{"a": 1, "b": "Os') == {"/b": 0.5}


def test_an_answer_that_is_not_json_is_one_value():
    measured, written = meter({"<think>": 0.5, "no": 0.5}, "yes</think>", {"yes": 0.7, "no": 0.3})
    parser = AnswerParser(ReasoningParser(THINKING, ContentParser(), guided=True), Translator(), Translator, False)
    assert parser.feed(written, ())[-1] == Content("yes")
    assert measured.of_text("yes", parser.content.positions) == {"": 0.7}


def test_pointers_that_far_outgrow_the_answer_are_refused():
    with pytest.raises(RequestError, match="pointers of confidence, adjusted or spans are over the limit"):
        of_values('{"' + "k" * 20_000 + '": [' + "1, " * 999 + "1]}")
