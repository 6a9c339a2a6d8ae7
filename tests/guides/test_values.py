"""A scripted model spells values in its own way, and the client gets what it meant."""

import json
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal

import pytest
from babel.dates import format_date, format_time
from babel.numbers import format_currency, format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead_render import Guide
from guides.driving import at_random, default_compiler, generate, schema_guide, wanting
from guides.vocabularies import compiler_of

NUMBER, INTEGER, TEXT = {"type": "number"}, {"type": "integer"}, {"type": "string"}
DATE, TIME, MOMENT, DURATION, URI = (
    TEXT | {"format": name} for name in ("date", "time", "date-time", "duration", "uri")
)
DECIMAL = {"title": "V", "anyOf": [NUMBER, TEXT]}


def record(rule, required=("v", "z")):
    return {"type": "object", "properties": {"v": rule, "z": INTEGER}, "required": list(required)}


def answer(rule, spelt, layout='{\n  "v": %s,\n  "z": 1\n}', moves=False, **options):
    return generate(schema_guide(record(rule), **options), wanting(layout % spelt), moves=moves)


CONVERTED = [
    (NUMBER, '"8.50"', 8.5),
    (NUMBER, '"$4,317.25"', 4317.25),
    (NUMBER, "$4,317", 4317),
    (NUMBER, "12,75", 12.75),
    (NUMBER, '"13,50 EUR"', 13.5),
    (NUMBER, "1 250 000", 1_250_000),
    (NUMBER, '"1.234.567,89"', 1_234_567.89),
    (NUMBER, '"Rs.1,23,456"', 123_456),
    (NUMBER, '"RM .10"', 0.1),
    (NUMBER, '"(12.50)"', -12.5),
    (NUMBER, '"−7"', -7),
    (NUMBER, "+5", 5),
    (NUMBER, "2.5 million", 2_500_000),
    (NUMBER, '"$5m"', 5_000_000),
    (NUMBER, '"5 m"', 5),
    (NUMBER, '"3万円"', 30_000),
    (NUMBER, '"€2 mln"', 2_000_000),
    (NUMBER, "12 kg", 12),
    (NUMBER, '"45%"', 45),
    (NUMBER | {"maximum": 1}, '"45%"', 0.45),
    (NUMBER | {"minimum": 0, "maximum": 1e12}, "2.4e9", 2.4e9),
    (NUMBER | {"minimum": 1e-6, "maximum": 1}, "1e-5", 1e-5),
    (INTEGER, "2e6", 2_000_000),
    (INTEGER, "0742", 742),
    (INTEGER, "3.0", 3),
    (INTEGER, "1,000", 1000),
    (INTEGER, '"twenty-two"', 22),
    (DECIMAL, '"$3,894.34"', 3894.34),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, '"no"', False),
    ({"type": ["integer", "null"]}, '"N/A"', None),
    (TEXT, "01234", "01234"),
    (TEXT, "'it is \"so\"'", 'it is "so"'),
    (TEXT, '"Why "Blue Harbour" failed"', 'Why "Blue Harbour" failed'),
    (TEXT, '"He said "no", and left"', 'He said "no", and left'),
    (TEXT, '"Called "Blue""', 'Called "Blue"'),
    (TEXT, '"A 5" nail"', 'A 5" nail'),
    (TEXT, r'"E = \hbar \omega"', r"E = \hbar \omega"),
    (TEXT, r'"\theta + \alpha \times \beta"', r"\theta + \alpha \times \beta"),
    (TEXT, r'"^\d{3}\b"', r"^\d{3}\b"),
    (TEXT, r'"one\ntwo \d"', "one\ntwo \\d"),
    (TEXT, r'"C:\Users\me\"', "C:\\Users\\me\\"),
    (TEXT, r'"it\'s"', "it's"),
    (TEXT, '"one\ntwo"', "one\ntwo"),
    (DATE, '"22/04/2017"', "2017-04-22"),
    (DATE, '"03/25/2024"', "2024-03-25"),
    (DATE, '"03.04.2024"', "2024-04-03"),
    (DATE, '"Friday, October 17th, 2025"', "2025-10-17"),
    (DATE, '"5. März 2024"', "2024-03-05"),
    (DATE, '"2024年3月5日"', "2024-03-05"),
    (DATE, '"25-12-18 8:13:39 PM"', "2018-12-25"),
    (DATE, '"2024-03-05T10:00:00"', "2024-03-05"),
    (DATE, "20240305", "2024-03-05"),
    (TIME, '"7:45 PM"', "19:45:00Z"),
    (TIME, '"7pm EST"', "19:00:00-05:00"),
    (MOMENT, '"2024-03-05 14:30"', "2024-03-05T14:30:00Z"),
    (MOMENT | {"formatMinimum": "2024-03-05T12:00:00Z"}, '"2024-03-05T14:30:00+01:00"', "2024-03-05T13:30:00Z"),
    (DURATION, '"1 hour and 30 minutes"', "PT1H30M"),
    (DURATION, '"1.5h"', "PT1H30M"),
    (DURATION, '"1h30"', "PT1H30M"),
    (DATE, '"Born 14/07/1965"', "1965-07-14"),
    (URI, '"bob@example.com"', "mailto:bob@example.com"),
    (DURATION, '"2 Wochen"', "P14D"),
    (URI, '"www.example.com/a b"', "https://www.example.com/a%20b"),
    ({"enum": ["card_arrival", "Refund"]}, '"Card Arrival"', "card_arrival"),
    ({"enum": ["C", "C++", "C#"]}, '"c++"', "C++"),
    ({"enum": [1, 2, 3]}, '"2"', 2),
    (TEXT | {"pattern": "^[A-Z]{3}$"}, '"usd"', "USD"),
    (TEXT | {"pattern": "^[0-9]{10}$"}, '"(555) 123-4567"', "5551234567"),
]


@pytest.mark.parametrize(("rule", "spelt", "meant"), CONVERTED)
def test_a_value_is_converted_and_the_model_keeps_its_own_spelling(rule, spelt, meant):
    result = answer(rule, spelt)
    assert json.loads(result.text) == {"v": meant, "z": 1}
    assert [action for _, action in result.adjusted.values()] == ["converted"]
    assert spelt in result.context


@pytest.mark.parametrize(("rule", "spelt", "meant"), CONVERTED[:40:3] + CONVERTED[42::4])
@pytest.mark.parametrize("way", [{"layout": '{"z": 1, "v": %s}'}, {"moves": True}, {"closes": True}], ids=str)
def test_so_it_is_on_one_line_after_a_move_and_when_closing(rule, spelt, meant, way):
    assert json.loads(answer(rule, spelt, **way).text) == {"v": meant, "z": 1}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "array", "items": INTEGER}, "[4,317,1,200]"),
        (record(NUMBER), '{"v":4,"z":317}'),
        (record(NUMBER), '{"z": 0, "v": 3.2e-120}'),
        (record(INTEGER), '{"v": 7305918264407153982216, "z": 0}'),
        (record(TEXT), r'{"v": "name\tage \"x\" \u00e9 ", "z": 1}'),
        (record(DATE), '{"v": "2025-10-17"\n, "z": 1}'),
        (record(DECIMAL), '{"v": "positive", "z": 1}'),
        ({"type": "object", "properties": {}}, '{"colour": "red", "price": 30}'),
    ],
)
def test_an_answer_that_fits_is_left_alone(schema, text):
    result = generate(schema_guide(schema), wanting(text))
    assert (result.text, result.adjusted) == (text, {})


@pytest.mark.parametrize(
    ("rule", "spelt", "expected", "action"),
    [
        ({"type": ["integer", "null"], "maximum": 99}, "150", None, "nulled"),
        ({"type": ["number", "null"]}, '"under 5"', None, "nulled"),
        (DATE | {"type": ["string", "null"]}, '"March 5"', None, "nulled"),
        (DATE | {"nullable": True, "formatMaximum": "2024-12-31"}, '"2025-01-01"', None, "nulled"),
        ({"enum": ["positive", "negative", None]}, '"possible"', None, "nulled"),
        ({"type": ["integer", "null"]}, '"2 dozen"', None, "nulled"),
        (URI | {"nullable": True}, '"report.pdf"', None, "nulled"),
        (INTEGER, "98.6", 99, "rounded"),
        (TEXT | {"maxLength": 22}, '"Stainless steel thermometer"', "Stainless steel", "cut"),
        (TEXT | {"maxLength": 118}, '"' + "seven words " * 11 + '"', "seven words " * 9 + "seven", "cut"),
    ],
)
def test_a_value_that_does_not_fit_is_never_spliced(rule, spelt, expected, action):
    result = answer(rule, spelt)
    assert json.loads(result.text)["v"] == expected
    assert result.adjusted == {"/v": (spelt.strip('"'), action)}


def test_failing_all_else_the_model_writes_it_again_from_its_beginning():
    first, second = wanting('{"v": "2x-large", "z": 1}'), wanting('{"v": "medium", "z": 1}')
    table = default_compiler().tokens

    def choose(text, allowed):
        return (first if len(allowed) > table.size / 2 and b"m" not in text else second)(text, allowed)

    result = generate(schema_guide(record({"enum": ["2", "medium"]})), choose)
    assert result.text == result.context == '{"v": "medium", "z": 1}'
    assert result.adjusted == {"/v": ("2x-large", "rewritten")}


@pytest.mark.parametrize(
    "text", ['{"v": null, "z": 1}', '{"z": 1, "v": null}', '{\n  "v": None,\n  "z": 1\n}', '{"z":1,"v":"unknown"}']
)
@pytest.mark.parametrize("rule", [INTEGER, DATE])
def test_an_optional_key_without_a_value_is_left_out(rule, text):
    result = generate(schema_guide(record(rule, required="z")), wanting(text))
    assert json.loads(result.text) == {"z": 1}
    assert result.adjusted["/v"][1] == "omitted"


def test_items_are_converted_or_left_out():
    schema = {"type": "array", "items": NUMBER, "uniqueItems": True}
    result = generate(schema_guide(schema), wanting('[null, "1.5","2,5", 1.5, "$3"]'))
    assert json.loads(result.text) == [1.5, 2.5, 3]


def test_a_refused_brace_or_comma_does_not_prolong_the_value():
    for text in ('{"v": 12}', '{"z": 1, "v": 12, "more": 3}', '{"v": "12"}'):
        for seed in range(5):
            assert json.loads(generate(schema_guide(record(INTEGER)), wanting(text, seed)).text)["v"] == 12


@pytest.mark.parametrize(
    ("spelt", "rule", "options", "meant"),
    [
        ('"03/04/2024"', DATE, {"locale": "en-MY"}, "2024-04-03"),
        ('"03/04/2024"', DATE, {"locale": "en-US", "sources": ("25/03/2024",)}, "2024-03-04"),
        ('"03/04/2024"', DATE, {"sources": ("Issued 25/03/2024, due 03/04/2024",)}, "2024-04-03"),
        ('"03/04/2024"', DATE, {"sources": ("Issued 02/25/2024, due 03/04/2024",)}, "2024-03-04"),
        ('"2024-03-04"', DATE, {"locale": "en-GB", "sources": ("Due 03/04/2024",)}, "2024-04-03"),
        ('"2024-03-04"', DATE, {"locale": "en-GB", "sources": ("From 4 March 2024 to 03/04/2024",)}, "2024-03-04"),
        ('"2024-03-04"', DATE, {"locale": "en-GB", "sources": ("From 4/3/24 to 3/4/24",)}, "2024-03-04"),
        (r'"C:\new\table.txt"', TEXT, {"sources": (r"Path: C:\new\table.txt",)}, r"C:\new\table.txt"),
        (r'"\frac{1}{2}"', TEXT, {"sources": (r'Copy "\frac{1}{2}"',)}, r"\frac{1}{2}"),
        (r'"a:\nb"', TEXT, {"sources": (r'Copy "a:\nb"',)}, "a:\nb"),
        ('"1.234"', NUMBER, {"locale": "de"}, 1234),
        ("1.234", NUMBER, {"locale": "de", "sources": ("Es kostet 1.234 Euro",)}, 1234),
        ("1.234", NUMBER, {"locale": "de", "sources": ("Es wiegt 1,234 kg",)}, 1.234),
        ('"1,234"', NUMBER, {"sources": ("Netto 1,234 und Tara 0,5",)}, 1.234),
        ('"1,234"', NUMBER, {"sources": ("Sum 1,234 with a fee of 2.50",)}, 1234),
    ],
)
def test_the_locale_decides_and_else_the_input(spelt, rule, options, meant):
    assert json.loads(answer(rule, spelt, **options).text)["v"] == meant


def test_failing_that_the_model_chooses_between_the_readings():
    results = [generate(schema_guide(record(DATE)), wanting('{"z": 1, "v": "03/04/2024"}', seed)) for seed in range(8)]
    assert {json.loads(result.text)["v"] for result in results} == {"2024-03-04", "2024-04-03"}
    assert all(result.adjusted == {"/v": ("03/04/2024", "chosen")} for result in results)


@pytest.mark.parametrize(
    ("said", "meant"),
    [("Yes, birds do.", "YES"), ("**no**", "NO"), ("Not sure at all", "NOT_SURE"), ("NO.", "NO"), (" yes", "YES")],
)
@pytest.mark.parametrize("leading_space", [False, True])
def test_a_choice_in_another_case(said, meant, leading_space):
    guide = Guide("choice", '["YES", "NO", "NOT_SURE"]', leading_space=leading_space)
    assert generate(guide, wanting(said)).text.strip() == meant


def test_one_label_with_a_capital_does_not_take_the_answers_that_begin_with_one():
    table, guide = default_compiler().tokens, Guide("choice", '["Refund", "card_lost", "transfer"]')
    liked = [table.by_piece[piece] for piece in (b"Well", b"Card", b"Ref")]

    def choose(text, allowed):
        return next((token for token in liked if token in allowed and not text), None) or at_random(0)(text, allowed)

    assert generate(guide, choose).text == "card_lost"


def test_a_stream_holds_back_only_what_may_change():
    words = "a long remark that must not wait for its end"
    schema = {"properties": {"note": TEXT, "day": DATE}, "required": ["note", "day"]}
    chunks = generate(schema_guide(schema), wanting(f'{{"note": "{words}", "day": "22/04/2017"}}')).chunks
    assert {f" {word}" for word in words.split()[1:]} <= set(chunks)
    assert any('"2017-04-22"' in chunk for chunk in chunks)


def test_a_value_that_begins_in_the_prefill():
    guide = schema_guide(record(DATE), prefill='{"z": 1, "v": "')
    assert generate(guide, wanting('22/04/2017"}')).text == '2017-04-22"}'


@pytest.mark.parametrize("max_tokens", range(8, 30, 3))
def test_closing_holds_whatever_the_model_is_spelling(max_tokens):
    schema = {"properties": {"v": NUMBER, "t": TEXT}, "required": ["v"]}
    text = '{"v": "USD 1,234,567.89", "t": "Why "Blue Harbour" failed"}'
    assert generate(schema_guide(schema, closes=True), wanting(text), max_tokens).reason != "cut"


@pytest.mark.parametrize("closes", [False, True])
def test_a_value_that_ends_with_the_last_token_is_converted(closes):
    text = '{"z": 1, "v": "22/04/2017"'
    guide, tokens = schema_guide(record(DATE), closes=closes), len(default_compiler().tokens.encode(text))
    assert generate(guide, wanting(text + "}"), tokens).text.startswith('{"z": 1, "v": "2017-04-22"')


LOCALES = ["en-US", "en-GB", "en-IN", "de-DE", "de-CH", "fr-FR", "es-ES", "pt-BR", "it-IT", "nl-NL", "pl-PL", "ja-JP"]
AMOUNTS = st.decimals(-(10**9), 10**9, places=2) | st.decimals(0, 100, places=3) | st.integers(0, 10**7).map(Decimal)


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", ["smollm2", "llama3"])
@settings(max_examples=120)
@given(
    locale=st.sampled_from(LOCALES),
    amount=AMOUNTS,
    day=st.dates(date(1970, 1, 1), date(2060, 12, 31)),
    clock=st.builds(time, st.integers(0, 23), st.integers(0, 59)),
    length=st.sampled_from(["short", "medium", "long", "full"]),
    has_currency=st.booleans(),
    indent=st.sampled_from([None, 2]),
)
def test_each_locales_own_spelling_gives_the_value_back(
    vocabulary, locale, amount, day, clock, length, has_currency, indent
):
    compiler, tag = default_compiler() if vocabulary == "smollm2" else compiler_of(vocabulary), locale.replace("-", "_")
    price = format_currency(amount, "EUR", locale=tag, decimal_quantization=False)
    spelt = {
        "amount": price if has_currency else format_decimal(amount, locale=tag),
        "day": format_date(day, length, locale=tag),
        "clock": format_time(datetime.combine(day, clock), "short", locale=tag),
    }
    schema = {"properties": {"amount": NUMBER, "day": DATE, "clock": TIME}, "required": list(spelt)}
    model = wanting(json.dumps(spelt, ensure_ascii=False, indent=indent), compiler=compiler)
    result = generate(replace(schema_guide(schema), locale=locale), model, compiler=compiler)
    meant = {"amount": amount, "day": day.isoformat(), "clock": f"{clock}Z"}
    assert (
        json.loads(result.text, parse_float=Decimal) == json.loads("".join(result.chunks), parse_float=Decimal) == meant
    )
