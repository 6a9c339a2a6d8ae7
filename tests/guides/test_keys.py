"""Which key comes next: the model's, or the next that the prompt lists; and how keys are drafted."""

import json

import pytest

from bulkhead.guides.helper.layout import LayoutHabits
from guides.driving import at_random, default_compiler, generate, schema_guide, wanting

STRING = {"type": "string", "maxLength": 8}
KEYS = ("borrower", "item", "town")
LOAN = {"type": "object", "properties": dict.fromkeys((*KEYS, "note"), STRING), "required": list(KEYS)}


def preferring(keys, after=3):
    """A model that writes `after` members. For each key it takes the first of `keys` that its mask lets it begin."""
    table = default_compiler().tokens

    def choose(text, allowed):
        written = text.decode()
        if written.endswith(('{"', ', "')) and written.count('"') % 4 == 1:
            return next((token for key in keys if (token := table.encode(key)[0]) in allowed), allowed[0])
        members = written.count('"x"')
        ending = '"}' if members + 1 == after else '",'
        wishes = {0: ['{"'] if not written else [' "'], 1: ['":'], 2: [' "'], 3: [ending if text[-1:] == b"x" else "x"]}
        wish = table.encode(wishes[written.count('"') % 4][0])[0]
        return wish if wish in allowed else allowed[0]

    return choose


@pytest.mark.parametrize("moves", [False, True])
def test_a_model_that_means_no_key_of_the_schema_gets_the_next_listed_one(moves):
    model = preferring(["name", "town", "item", "borrower"])
    assert list(json.loads(generate(schema_guide(LOAN), model).text)) == ["town", "item", "borrower"]
    assert tuple(json.loads(generate(schema_guide(LOAN, listed_keys=(KEYS,)), model, moves=moves).text)) == KEYS


def test_a_key_in_another_case_is_still_meant():
    answer = generate(schema_guide(LOAN, listed_keys=(KEYS,)), preferring(["Item"]))
    assert list(json.loads(answer.text)) == ["item", "borrower", "town"]


def test_the_mask_chooses_once_every_listed_key_is_there():
    schema = LOAN | {"properties": LOAN["properties"] | {"year": STRING}}
    answer = generate(schema_guide(schema, listed_keys=(KEYS,)), preferring(["name", "year", "note"], after=4))
    assert list(json.loads(answer.text)) == [*KEYS, "year"]


def test_a_model_that_means_another_order_keeps_it():
    wanted = '{"town": "Cork", "note": "", "borrower": "Ada", "item": "tent"}'
    assert generate(schema_guide(LOAN, listed_keys=(KEYS,)), wanting(wanted)).text == wanted


@pytest.mark.parametrize("max_tokens", [22, 30, 60])
@pytest.mark.parametrize("seed", range(4))
def test_listed_keys_leave_room_to_close(seed, max_tokens):
    answer = generate(schema_guide(LOAN, listed_keys=(KEYS,), closes=True), at_random(seed), max_tokens)
    assert json.loads(answer.text).keys() >= set(KEYS)


def test_keys_are_drafted_in_the_order_of_the_last_answer():
    habits, model = LayoutHabits(), wanting('{"town": "Cork", "item": "tent", "borrower": "Ada"}')
    first, second = (generate(schema_guide(LOAN), model, habits=habits) for _ in range(2))
    assert second.text == first.text and second.steps <= first.steps - 2
