"""Whatever a random model writes under a pydantic model's schema parses back in that model."""

import datetime
import enum
import json
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import Field

from guides.driving import at_random, build, generate, schema_guide, verdict


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


HASHABLE = st.sampled_from(
    [
        *(int, float, str, bool, Annotated[Decimal, Field(ge=0)], UUID, pydantic.UUID4, Size, Literal["a", 1]),
        *(
            datetime.date,
            datetime.datetime,
            datetime.time,
            datetime.timedelta,
            pydantic.HttpUrl,
            pydantic.IPvAnyAddress,
        ),
        Annotated[int, Field(gt=-7, multiple_of=6)],
        Annotated[Decimal, Field(ge=1, le=90, multiple_of=Decimal("0.05"))],
        Annotated[str, Field(min_length=2, max_length=9, pattern=r"^[A-Z].*\b\d$")],
    ]
)


def model(fields, **more):
    named = {f"f{index}": (kind, ... if required else None) for index, (kind, required) in enumerate(fields)}
    return pydantic.create_model("Model", **named, **more)


def tagged_union(first, second):
    branches = [model(fields, kind=(Literal[tag], tag)) for tag, fields in (("x", first), ("y", second))]
    return Annotated[branches[0] | branches[1], Field(discriminator="kind")]


def containers(inner):
    fields = st.lists(st.tuples(inner, st.booleans()), max_size=3)
    return st.one_of(
        inner.map(lambda kind: list[kind]),
        inner.map(lambda kind: kind | None),
        inner.map(lambda kind: dict[str, kind]),
        st.tuples(inner, inner).map(lambda pair: tuple[pair]),
        HASHABLE.map(lambda kind: set[kind]),
        st.sampled_from([int, str, Size]).map(lambda kind: Annotated[frozenset[kind], Field(min_length=2)]),
        fields.map(model),
        st.builds(tagged_union, fields, fields),
    )


MODELS = st.lists(st.tuples(st.recursive(HASHABLE, containers, max_leaves=4), st.booleans()), min_size=2, max_size=4)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(MODELS.map(model), st.integers(0, 999))
def test_every_finished_answer_parses(kind, seed):
    answer = generate(schema_guide(kind.model_json_schema(), closes=True, must_close=True), at_random(seed), 400)
    assert answer.reason != "cut"
    kind.model_validate_json(answer.text)


def test_a_decimal_is_a_number_even_in_quotes():
    prices = build(schema_guide(model([(Annotated[Decimal, Field(le=5000)], True)]).model_json_schema()))
    texts = ["3894.34", '"3894.34"', '"$3,894.34"', '"6000"', '""']
    assert [verdict(prices, f'{{"f0": {text}}}') for text in texts] == ["allowed"] * 2 + ["blocked"] * 3


def test_the_digits_of_an_older_pydantics_pattern_hold_for_both_forms():
    pattern = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"
    compiled = build(
        schema_guide({"title": "A", "anyOf": [{"type": "number"}, {"type": "string", "pattern": pattern}]})
    )
    for form in ("{}", '"{}"'):
        assert [verdict(compiled, form.format(text)) for text in ("12.5", "123", "1.25")] == [
            "allowed",
            *["blocked"] * 2,
        ]


@pytest.mark.parametrize(
    "schema",
    [
        pydantic.TypeAdapter(str | float).json_schema() | {"title": "A"},
        {"anyOf": [{"type": "number"}, {"type": "string"}]},
        {"$schema": "http://json-schema.org/draft-07/schema#", "anyOf": [{"type": "number"}, {"type": "string"}]},
    ],
)
def test_other_unions_of_a_number_and_a_string_take_any_string(schema):
    assert verdict(build(schema_guide(schema)), json.dumps("N/A")) == "allowed"
