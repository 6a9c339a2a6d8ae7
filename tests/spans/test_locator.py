import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkhead.errors import RequestError
from bulkhead.extraction.pointers import leaves
from bulkhead.protocol.spans import AnswerValue
from bulkhead.spans.locator import MAX_VALUES, Locator, Source
from bulkhead.spans.words import word_key


def locate(record, *texts, written=None):
    values = leaves(json.loads(json.dumps(record), parse_float=Decimal))
    sources = [Source("message", index, text) for index, text in enumerate(texts)]
    return Locator(sources).locate([AnswerValue(pointer, value, written) for pointer, value in values])


def marked(record, text):
    """The text with each span in brackets."""
    spans = sorted(filter(None, locate(record, text).values()), key=lambda span: -span["start"])
    for span in spans:
        assert text[span["start"] : span["end"]] == span["text"]
        text = f"{text[: span['start']]}[{span['text']}]{text[span['end'] :]}"
    return text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Ada Lovelace", "😀 By [ADA\n  LOVELACE]."),
        ("No. 12, Elm Road, Leeds", "At [No.12 Elm Road\nLeeds], today"),
        ("Acme (UK) Ltd.", "From [Acme (UK) Ltd.] to us"),
        ("STRASSE 5", "Die [Straße 5]"),
        ("東京", "私は[東京]に住む"),
        ("C++", "C or [C++]"),
        ("2041", "INV[2041]"),
        (1224.7, "Total: $[1,224.70]"),
        (1224.7, "Summe [1.224,70] €"),
        (1224.7, "[1 224,70] €"),
        (3, "[3] 100 g bags"),
        (0.1, "Change RM [.10]"),
        (0, "10 due, [0.00] left"),
        (-5, "5 items, discount [-5.00]"),
        (-12.5, "Loss [($12.50)]"),
        (2_500_000, "about [2.5 million] people"),
        (5_000_000, "a [$5m] deal"),
        (2.4e9, "at [2.4e9] Hz"),
        (25, "1,[25],3"),
        (42, "رقم [٤٢]"),
        ("2017-04-22", "on [22/04/2017] 12:23"),
        ("2017-04-22", "05:38PM 568268 [22-04-17]"),
        ("2017-04-22", "Due [April 22nd, 2017]."),
        ("2017-04-22", "12 [22-APR-17]"),
        ("2017-03-04", "am [4. März 2017]"),
        ("2017-03-04", "el [4 de marzo de 2017]"),
        ("2017-03-04", "[2017年3月4日]"),
        ("2017-03-04", "No [20170304]"),
        ("19:30:00Z", "at [7:30 pm] sharp"),
        ("2017-04-22T19:00:00Z", "21/04/2017 or [22/04/2017 at 7pm]"),
    ],
)
def test_a_value_is_found_as_the_text_spells_it(value, expected):
    assert marked({"v": value}, expected.replace("[", "").replace("]", "")) == expected


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("Ada Lovelace", "Ada Lovelance"),
        ("Ada Lovelace", "Ada King Lovelace"),
        ("art", "a party"),
        ("C++", "C"),
        ("1.5", "15 or 1-5"),
        ("-5", "5"),
        ("", "a"),
        (850, "8.50"),
        (250, "1,250"),
        (12, "123 and 312"),
        (-5, "5 and 3-5"),
        (5000, "5"),
        ("2017-04-22", "22/04/2018 and 22 May 2017"),
        ("2017-04-22T19:00:00Z", "22/04/2017 at 8pm"),
        (True, "true 1"),
        (None, "null"),
        ([], "[]"),
    ],
)
def test_a_span_is_never_a_guess(value, text):
    assert locate({"v": value}, text) == {"/v": None}


def test_a_converted_value_is_found_by_the_models_spelling():
    assert locate({"v": 5}, "for five of us", written="five")["/v"]["text"] == "five"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"total": 22.25}, "Soup 22.25\nSubtotal 22.25\nTotal [22.25]\nCash 22.25"),
        ({"amountDue": 9, "paid": 9}, "Paid: [9]\nAmount due: [9]"),
        ({"people": 4}, "On 4/5/2024, [4] of us"),
        ({"a": [{"item": "tea", "n": 2}, {"item": "jam", "n": 2}]}, "Table 2\n[2] x [tea]\nbread 2\n[2] x [jam]"),
        ({"a": [{"item": "tea", "n": 2}] * 2}, "[tea] [2]\n[tea] [2]"),
        ({"a": [7, 3, 7]}, "[7] [3] [7]"),
    ],
)
def test_of_several_places_the_likelier(record, expected):
    assert marked(record, expected.replace("[", "").replace("]", "")) == expected


def test_the_latest_message_goes_first():
    spans = locate({"a": "EUR", "b": "Ada"}, "Use EUR for Ada", "It cost 5 EUR")
    assert (spans["/a"]["message"], spans["/b"]["message"]) == (1, 0)


@given(st.text(max_size=30), st.text(max_size=8), st.text(max_size=30))
def test_a_quotation_is_found_and_its_span_holds_it(before, value, after):
    text = f"{before} x {value} x {after}"
    span = locate([value], text)["/0"]
    assert bool(span) == bool(value.strip())
    assert not span or word_key(text[span["start"] : span["end"]]) == word_key(value)


def test_the_work_is_limited():
    with pytest.raises(RequestError, match="at most 4096 values"):
        locate([1] * (MAX_VALUES + 1), "1")
    with pytest.raises(RequestError, match="the limit for spans"):
        locate(["a" * length for length in range(1, 100)], "a" * 5000)
