"""An evaluation in words."""

import json
from collections.abc import Iterator
from typing import Any

from bulkhead.batch.journal import Json

_SHOWN_WRONG = 20
_SHOWN_LENGTH = 300
_WIDE_INTERVAL = 0.3


def printable(text: str) -> str:
    """A document's control characters must not reach a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def report_lines(evaluation: Json) -> Iterator[str]:
    rows = {**{printable(name): row for name, row in evaluation["fields"].items()}, "All": evaluation["all"]}
    width = max(map(len, [*rows, "Field"]))
    yield f"Labelled documents: {evaluation['documents']}\n"
    yield f"{'Field':{width}}  {'Right':>11}  Accuracy  95% interval"
    for name, row in rows.items():
        low, high = row["interval"]
        counts, doubt = (
            f"{row['right']} of {row['values']}",
            "  too few labels to tell" if high - low > _WIDE_INTERVAL else "",
        )
        yield f"{name:{width}}  {counts:>11}  {row['accuracy']:8.0%}  {low:4.0%} to {high:4.0%}{doubt}"
    if wrong := sorted(evaluation["wrong"], key=lambda each: -(each["confidence"] or 0)):
        yield "\nWrong values, the most confident first:"
        for each in wrong[:_SHOWN_WRONG]:
            confidence = "not extracted" if each["confidence"] is None else f"confidence {each['confidence']:.2f}"
            yield printable(f"  {each['source']} {each['pointer']} ({confidence})")
            yield f"    is        {_shown(each['found'])}\n    should be {_shown(each['expected'])}"
        if len(wrong) > _SHOWN_WRONG:
            yield f"  and {len(wrong) - _SHOWN_WRONG} more, which --json lists"
    yield "\n" + _advice(evaluation["review"])
    yield from _cautions(evaluation)


def _advice(review: Json) -> str:
    wanted = f"{review['wanted_accuracy'] * 100:g}%"
    if review["values"] < review["needed_values"]:
        return (
            f"There are too few labels to tell which values to review for {wanted}: "
            f"that takes {review['needed_values']} labelled values or more, not {review['values']}."
        )
    if review["threshold"] is None:
        return f"By these labels, not even the most confident values reach {wanted}. Review all, or give more examples."
    rest = f"{review['rest']['right']} of {review['rest']['values']}"
    if not review["threshold"]:
        return f"The values reach {wanted} with no review: {rest} are right."
    return (
        f"For {wanted}, review the values with a confidence below {review['threshold']:g}. "
        f"That is {review['share']:.0%} of the output's values.\nOf the labelled ones that are left, {rest} are right."
    )


def _cautions(evaluation: Json) -> Iterator[str]:
    if missing := sum(each["confidence"] is None for each in evaluation["wrong"]):
        yield f"Labelled values that were not extracted, and that no confidence points to: {missing}."
    if count := evaluation["unchecked_values"]:
        yield (
            f"Unchecked values, which do not count: {count}. If the least certain were checked "
            "first, the accuracy is understated: check whole documents, from `bulkhead review --sample 30`."
        )
    if places := evaluation["unmatched_labels"]:
        yield printable(f"Labels that match no document by source and text: {len(places)}. The first is {places[0]}.")
    if names := evaluation["unknown_fields"]:
        yield printable(f"No record has these fields of the labels, so they do not count: {', '.join(names)}.")


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= _SHOWN_LENGTH else f"{text[: _SHOWN_LENGTH - 3]}...")
