"""Splitting and merging, with each part's record given."""

import json
from decimal import Decimal
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from bulkhead.extraction.findings import Finding, build_tree, fields_of, record_of
from bulkhead.extraction.merging import Merger, as_second_reading
from bulkhead.extraction.pointers import leaves
from bulkhead.extraction.schemas import Schema
from bulkhead.extraction.splitting import gaps, split
from bulkhead.protocol.spans import AnswerValue
from bulkhead.spans.locator import Locator, Source


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


STRING, NUMBER, NULLABLE = {"type": "string"}, {"type": "number"}, {"type": ["string", "null"]}
LINES = record(lines={"type": "array", "items": record(item=STRING, n=NUMBER), "minItems": 1})


def merged(schema, text, *parts):
    """Each part is its text, its record, and perhaps the confidence of all its values."""
    trees = []
    for own, answer, *confidence in parts:
        offset, exact = text.index(own), leaves(json.loads(json.dumps(answer), parse_float=Decimal))
        spans = Locator([Source("message", 0, own)]).locate([AnswerValue(*pair) for pair in exact])
        places = {at: span and range(offset + span["start"], offset + span["end"]) for at, span in spans.items()}
        findings = {at: Finding(value, *confidence or [0.9], places[at]) for at, value in leaves(answer)}
        trees.append(build_tree(answer, findings))
    tree = Merger(text).merge(trees, Schema(schema).shape)
    return record_of(tree), fields_of(tree, text)


def lines(*pairs):
    return {"lines": [{"item": item, "n": n} for item, n in pairs]}


@given(st.text("ab .\n#。", max_size=600), st.integers(30, 200))
def test_parts_cover_the_text_and_overlap(text, size):
    parts = list(split(text, range(len(text)), size))
    assert (parts[0].start, parts[-1].stop) == (0, len(text)) and max(map(len, parts)) <= size
    assert all(one.start + size // 3 < other.start < one.stop for one, other in pairwise(parts))


def test_parts_end_at_the_strongest_boundary():
    text = "\n\n".join(f"Line one of {n}.\nLine two of {n}." for n in range(40))
    assert all(text[: part.stop].endswith("\n\n") for part in list(split(text, range(len(text)), 400))[:-1])


def test_gaps_leave_out_the_sentences_and_lines_that_gave_an_item():
    text = "Intro here. Ada paid 1.50 today. Bob paid too.\ntea 2\njam 3\nThe end"
    taken = [range(text.index(word), text.index(word) + 3) for word in ("jam", "Ada", "tea")]
    assert [text[gap.start : gap.stop].strip() for gap in gaps(text, taken)] == [
        "Intro here.",
        "Bob paid too.",
        "The end",
    ]


def test_an_item_that_half_stands_in_the_text_needs_a_second_sighting():
    text, sound = "tea 2\njam 3\nham 4\nThe end", lines(("tea", 2), ("jam", 3), ("ham", 4))
    assert merged(LINES, text, (text, sound), ("The end", lines(("end", 9))))[0] == sound


def test_the_overlaps_items_come_once_and_true_repeats_stay():
    text = "tea 2\njam 3\nham 4\ntea 2"
    first, second = lines(("tea", 2), ("jam", 3), ("ham", 9)), lines(("jam", 3), ("HAM", 4), ("tea", 2))
    found, fields = merged(LINES, text, ("tea 2\njam 3\nham", first), ("jam 3\nham 4\ntea 2", second))
    assert found == lines(("tea", 2), ("jam", 3), ("ham", 4), ("tea", 2))
    assert fields["/lines/3/item"]["span"]["start"] == text.rindex("tea")


def test_invented_items_and_a_loops_repeats_are_left_out():
    found, _ = merged(
        LINES, "tea 2\nSee page 1", ("tea 2", lines(*[("tea", 2)] * 3)), ("See page 1", lines(("jam", 1)))
    )
    assert found == lines(("tea", 2))


def test_items_that_share_a_heading_stay_apart():
    schema = {"type": "array", "items": record(day=STRING, who=STRING)}
    rows = [{"day": "Wednesday morning", "who": name} for name in ("Al", "Bo", "Cy")]
    text = "Wednesday morning: Al, Bo, Cy"
    assert merged(schema, text, (text[:-4], rows[:2]), (text, rows[1:]))[0] == rows


def test_labels_that_the_schema_lists_need_no_span():
    schema = record(tags={"type": "array", "items": {"enum": ["food", "legal"]}}, late={"type": "boolean"})
    parts = ("food", {"tags": ["food"], "late": None}), ("court", {"tags": ["legal", "food"], "late": True})
    assert merged(schema, "food court", *parts)[0] == {"tags": ["food", "legal"], "late": True}


def test_the_best_supported_value_wins_and_shows_the_doubt():
    schema, text = record(total=NUMBER, po=NULLABLE), "Page 1 of 3. Terms. Total: 8.50"
    parts = [
        ("Page 1 of 3.", {"total": 3, "po": None}, 0.9),
        ("Terms.", {"total": 100, "po": "PO-1"}, 0.5),
        ("Total: 8.50", {"total": 8.5, "po": None}, 0.6),
    ]
    found, fields = merged(schema, text, *parts)
    assert found == {"total": 8.5, "po": None} and 0.3 < fields["/total"]["confidence"] < 0.6


def test_a_second_reading_adds_items_and_named_values():
    answer = {"number": Finding("Z", 0.8, range(8, 9)), "total": Finding(3, 0.8, range(0, 1)), "l": [Finding(1, 0.8)]}
    assert record_of(as_second_reading(answer, "Number: Z")) == {"number": "Z", "l": [1]}


def test_a_part_may_lack_everything():
    empty = {"lines": [], "seller": {"name": None}}
    seller = {"$ref": "#/$defs/Seller"}
    schema = Schema(record(**LINES["properties"], seller=seller) | {"$defs": {"Seller": record(name=STRING)}})
    assert schema.empty_record == empty and schema.fault(empty) and not Schema(schema.for_a_part).fault(empty)
    assert Schema(schema.for_a_part).fault(empty | lines((None, 1)))
