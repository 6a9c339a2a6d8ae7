import math

import pytest

from bulkhead.errors import RequestError
from bulkhead.protocol.confidence import ConfidenceMeter
from bulkhead.protocol.request import Logprobs


def meter(*steps):
    """A step is a token's text, or the chosen text and its rivals with their probabilities."""
    steps = [{step: 1.0} if isinstance(step, str) else step for step in steps]
    pieces = list(dict.fromkeys(text for step in steps for text in step))
    tops = [[(pieces.index(text), math.log(chance)) for text, chance in step.items()] for step in steps]
    logprobs = [Logprobs(top[0][1], 1, top) for top in tops]
    return ConfidenceMeter([text.encode() for text in pieces], [top[0][0] for top in tops], logprobs)


def test_only_doubts_about_a_value_count():
    measured = meter(
        *({"{": 0.5, '{"': 0.5}, '\n "', {"a/b": 0.5, "c": 0.5}, '":', {' "': 0.6, '"': 0.3, " null": 0.1}),
        *({"Oslo": 0.5, "Os": 0.2, "Rome": 0.3}, {'",': 0.4, '"': 0.4, " C": 0.2}, ' "n": [', {"1": 0.5, "2": 0.5}),
        *({",": 0.3, "]": 0.5, "0": 0.2}, " {}", "]}"),
    ).of_documents([("", '{"a/b": "Oslo", "n": [1, {}]}')])
    assert measured == pytest.approx({"/a~1b": 0.9 * 0.7 * 0.8, "/n/0": 0.5 * 0.8, "/n/1": 1.0})


def test_calls_are_told_from_reasoning_and_from_each_other():
    calls = [
        '{"a": ',
        {"1": 0.1, "2": 0.9},
        "} f(",
        '{"a": ',
        {"1": 0.2, "2": 0.8},
        "}) f(",
        '{"a":',
        {"1": 0.3, "2": 0.7},
        "})",
    ]
    assert meter(*calls).of_documents([("/0", '{"a": 1}'), ("/1", '{"a": 1}')]) == {"/0/a": 0.2, "/1/a": 0.3}


def test_a_prefills_own_values_and_a_cut_value_have_none():
    measured = meter({"lo": 0.5, "aka": 0.5}, '", "c": "x').of_documents([("", 'lo", "c": "x')], '{"a": 1, "b": "Os')
    assert measured == {"/b": 0.5}


def test_an_answer_that_is_not_json_is_one_value():
    assert meter({"<think>": 0.5, "no": 0.5}, "</think>", {"yes": 0.7, "no": 0.3}).of_text("yes") == {"": 0.7}


def test_pointers_that_far_outgrow_the_answer_are_refused():
    text = '{"' + "k" * 20_000 + '": [' + "1, " * 999 + "1]}"
    with pytest.raises(RequestError, match="pointers of the confidence are over the limit"):
        meter(text).of_documents([("", text)])
