"""Where JSON begins in the answer to a guide."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bulkhead_render.guide import ONE_LINE, Guide
from bulkhead_render.translation.translator import START, Translator

Format = dict[str, Any]


def translator_factory(guide: Guide | None) -> Callable[[], Translator]:
    """For the whole text of an answer to `guide`."""
    if guide is None:
        return Translator
    if guide.leading_space or guide.any_whitespace:
        return partial(Translator, leading_space=guide.leading_space)
    labels = [START] if guide.is_json else []
    if guide.kind == "structural_tag":
        labels = [label for _, before in _schemas(json.loads(guide.source).get("format"), [START]) for label in before]
    if guide.reasoning and START in labels:
        labels.append(guide.reasoning.close)
    return partial(Translator, labels, only_json=guide.is_json and not guide.reasoning, prefill=guide.prefill)


def mark_unlabelled(tag_format: Format) -> None:
    """JSON that no literal text announces could not be found in the answer, so its mask must keep it on one line."""
    for schema, labels in _schemas(tag_format, [START]):
        if not labels:
            schema[ONE_LINE] = True


def _schemas(given: Any, labels: list[str]) -> Iterator[tuple[Format, list[str]]]:
    """Each schema in a format, with the texts of which one comes right before it; none, where that is not known."""
    if not isinstance(given, dict):
        return
    kind = given.get("type")
    if kind == "json_schema" and given.get("style", "json") == "json":
        yield given, labels
    elif "begin" in given:
        yield from _schemas(given.get("content"), labels if given["begin"] == "" else _label(given["begin"]))
    elif kind == "optional":
        yield from _schemas(given.get("content"), labels)
    else:
        yield from _schemas(given.get("content"), [])
    for element in _items(given.get("elements")):
        yield from _schemas(element, labels)
        labels = _last_literals(element) if kind == "sequence" else labels
    for tag in _items(given.get("tags")):
        yield from _schemas(tag, [])
    for rule in _items(given.get("rules")):
        if isinstance(rule, list) and len(rule) == 2:
            yield from _schemas(rule[1], _label(rule[0]))


def _last_literals(given: Any) -> list[str]:
    if isinstance(given, dict) and given.get("type") == "or":
        options = list(map(_last_literals, _items(given.get("elements"))))
        return [label for option in options for label in option] if all(options) else []
    return _label(given.get("value")) if isinstance(given, dict) else []


def _label(text: Any) -> list[str]:
    return [text] if isinstance(text, str) and text.strip() else []


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
