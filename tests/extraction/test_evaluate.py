import json
import random

import pytest

from bulkhead.cli import main
from bulkhead.extraction.comparison import marks
from bulkhead.extraction.evaluation import Scored, choose_threshold, wilson_interval


def wrong_in(expected, found):
    return [(mark.place.field, mark.expected, mark.found) for mark in marks(expected, found) if not mark.is_right]


def test_what_counts_as_the_same_value():
    assert not wrong_in({"a": "Acme, Ltd.", "b": 2, "c": None, "d": []}, {"a": "ACME LTD", "b": 2.0, "c": "", "e": 1})
    assert len(wrong_in({"a": "1.5", "b": True, "c": 0}, {"a": "15", "b": 1, "c": None})) == 3


def test_items_are_paired_whatever_their_order():
    tea, jam, ham = ({"item": name, "n": n} for n, name in enumerate(("tea", "jam", "ham"), 1))
    assert wrong_in([tea, jam, ham], [jam | {"n": 9}, {"item": "egg", "n": None}, tea]) == [
        ("/*/n", 2, 9),
        ("/*/item", "ham", None),
        ("/*/n", 3, None),
        ("/*/item", None, "egg"),
    ]


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998), example 1


def test_a_threshold_holds_on_other_values():
    draw, reached = random.Random(0), []

    def values(count):
        return [Scored(chance := draw.random() ** 0.3, draw.random() < chance) for _ in range(count)]

    for _ in range(40):
        threshold = choose_threshold(values(300), 0.9)
        kept = [value.is_right for value in values(3000) if value.confidence >= threshold]
        reached.append(sum(kept) / len(kept))
    assert min(reached) > 0.85 and 0.9 < sum(reached) / len(reached) < 0.93


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(count, *flags, label=lambda number: {}):
        """Every fifth value is wrong, and those have a low confidence."""
        results, labels = [], []
        for number in range(count):
            is_wrong, source = number % 5 == 4, f"in/{number}.txt"
            field = {"confidence": 0.3 if is_wrong else 0.8, "span": None, "page": None}
            record = {"name": "\x1b[2J\x9b" if is_wrong else "Ada"}
            results.append({"source": source, "record": record, "fields": {"/name": field}, "text": f"text {number}"})
            labels.append({"source": f"{number}.txt", "answer": {"name": "Ada"}} | label(number))
        for name, rows in (("out", results), ("labels", labels)):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        main(["evaluate", str(tmp_path / "out.jsonl"), f"--labels={tmp_path / 'labels.jsonl'}", *flags])
        return "".join(capsys.readouterr())

    return run


def test_it_gives_the_accuracy_the_wrong_values_and_a_threshold(evaluate):
    said = evaluate(100, "--accuracy=90%")
    assert "80 of 100       80%   71% to  87%" in said and "in/4.txt /name" in said
    assert "confidence below 0.8. That is 20% of" in said and said.replace("\n", "").isprintable()
    assert len(json.loads(evaluate(100, "--json"))["wrong"]) == 20


def test_it_says_when_there_are_too_few_labels(evaluate):
    assert evaluate(10).count("too few labels to tell") == 3
    assert "too few labels to tell which values to review for 99.5%" in evaluate(100, "--accuracy=0.995")


def test_unchecked_values_and_labels_of_other_texts_do_not_count(evaluate):
    said = evaluate(100, label=lambda number: {4: {"unchecked": ["/name"]}, 9: {"text": "other"}}.get(number, {}))
    assert "80 of 98" in said and "do not count: 1." in said and "by source and text: 1." in said
