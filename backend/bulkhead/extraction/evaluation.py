"""How right an output is by a file of labels, and which of its values to review."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError
from bulkhead.extraction.comparison import marks
from bulkhead.extraction.labels import LabelFile, LabelIndex
from bulkhead.extraction.schemas import Shape, inferred_schema

FEWEST_VALUES = 60
"""Of labelled values, for a threshold."""
_FEWEST_KEPT = 10
_Z_INTERVAL = 1.96
_Z_THRESHOLD = 0.84
"""A threshold is chosen so that it reaches the accuracy four times in five, on other documents of the same kind."""


class Scored(NamedTuple):
    confidence: float
    is_right: bool


def wilson_interval(right: int, count: int, z: float = _Z_INTERVAL) -> tuple[float, float]:
    centre = (right + z**2 / 2) / (count + z**2)
    radius = z * math.sqrt(right * (count - right) / count + z**2 / 4) / (count + z**2)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def choose_threshold(values: Sequence[Scored], accuracy: float) -> float | None:
    """The lowest at which the values that are not reviewed are right often enough. None if there is none."""
    threshold, right, count = None, 0, 0
    for confidence, tied in groupby(sorted(values, reverse=True), key=lambda value: value.confidence):
        for value in tied:
            right, count = right + int(value.is_right), count + 1
        if count >= _FEWEST_KEPT and wilson_interval(right, count, _Z_THRESHOLD)[0] >= accuracy:
            threshold = 0.0 if count == len(values) else confidence
    return threshold


def evaluate(results: Sequence[Json], labels_path: Path, accuracy: float, locale: str | None) -> Json:
    """A document that failed has every value wrong."""
    if not (records := [result["record"] for result in results if result["record"] is not None]):
        raise ConfigError("the output has no record to evaluate")
    file = LabelFile(labels_path, Shape.of(inferred_schema(records)), locale)
    index, labelled = LabelIndex(file.labels), dict[int, str]()
    by_field, wrong, scored, unchecked, documents = defaultdict(list), [], [], 0, 0
    for result in results:
        if not (label := index.find(result["source"], result["text"])):
            continue
        if not label.text and labelled.get(id(label), result["source"]) != result["source"]:
            raise ConfigError(
                f"{label.place} may be {labelled[id(label)]} or {result['source']}; give its whole source"
            )
        labelled[id(label)], documents = result["source"], documents + 1
        for mark in marks(label.record, result["record"]):
            field = result["fields"].get(mark.place.in_record) or {}
            if field.get("checked"):
                raise ConfigError("the output has corrections, so its values are not the model's; extract without them")
            if not label.is_checked(mark.place.in_label or mark.place.in_record or ""):
                unchecked += 1
                continue
            is_right, confidence = mark.is_right and not result["error"], field.get("confidence")
            by_field[mark.place.field].append(is_right)
            if confidence is not None:
                scored.append(Scored(confidence, is_right))
            if not is_right:
                where = {"source": result["source"], "pointer": mark.place.in_record or mark.place.field}
                wrong.append(where | {"found": mark.found, "expected": mark.expected, "confidence": confidence})
    if not by_field:
        first = file.labels[0]
        raise ConfigError(
            f"no checked label belongs to a document of the output: {first.place} has the source {first.source!r}, and "
            f"the output's first is {results[0]['source']!r}. A label that has a text must have the document's"
        )
    return {
        "documents": documents,
        "all": _accuracy([is_right for each in by_field.values() for is_right in each]),
        "fields": {field: _accuracy(each) for field, each in by_field.items()},
        "wrong": wrong,
        "review": _review(scored, results, accuracy),
        "unchecked_values": unchecked,
        "unmatched_labels": [label.place for label in file.labels if id(label) not in labelled],
        "unknown_fields": list(file.unknown),
    }


def _accuracy(verdicts: Sequence[bool]) -> Json:
    right, count = sum(verdicts), len(verdicts)
    interval = [round(bound, 4) for bound in wilson_interval(right, count)]
    return {"right": right, "values": count, "accuracy": round(right / count, 4), "interval": interval}


def _review(scored: Sequence[Scored], results: Sequence[Json], accuracy: float) -> Json:
    """`share` is of all the output's values, labelled or not."""
    needed = max(FEWEST_VALUES, math.ceil(accuracy * _Z_THRESHOLD**2 / (1 - accuracy)))
    review: Json = {"wanted_accuracy": accuracy, "values": len(scored), "needed_values": needed}
    threshold = choose_threshold(scored, accuracy) if len(scored) >= needed else None
    if threshold is None:
        return review | {"threshold": None, "share": None, "rest": None}
    confidences = [field["confidence"] for result in results for field in result["fields"].values()]
    share = sum(confidence < threshold for confidence in confidences) / len(confidences)
    rest = _accuracy([value.is_right for value in scored if value.confidence >= threshold])
    return review | {"threshold": threshold, "share": round(share, 4), "rest": rest}
