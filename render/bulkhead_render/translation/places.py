"""Where JSON begins in the answer to a guide."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bulkhead_render.guide import ONE_LINE, OTHER_BEGINS, Guide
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
        labels = [label for _, before in _in_json(json.loads(guide.source).get("format")) for label in before]
    if guide.reasoning and START in labels:
        labels.append(guide.reasoning.close)
    return partial(Translator, labels, only_json=guide.is_json and not guide.reasoning, prefill=guide.prefill)


def mark_unlabelled(tag_format: Format) -> None:
    """JSON that no literal text announces could not be found in the answer, so its mask must keep it on one line."""
    for schema, labels in _in_json(tag_format):
        if not labels:
            schema[ONE_LINE] = True


def labelled_schemas(tag_format: Any) -> Iterator[tuple[Format, list[str]]]:
    """Each schema in a format, with the texts of which one comes right before it; none, where that is not known."""
    return _schemas(tag_format, [START])


def _in_json(tag_format: Any) -> Iterator[tuple[Format, list[str]]]:
    for schema, labels in labelled_schemas(tag_format):
        if schema["type"] == "json_schema" and schema.get("style", "json") == "json":
            yield schema, labels


def _schemas(given: Any, labels: list[str]) -> Iterator[tuple[Format, list[str]]]:
    if not isinstance(given, dict):
        return
    kind = given.get("type")
    if kind in ("json_schema", "qwen_xml_parameter"):
        yield given, labels
    elif "begin" in given:
        begins = [label for begin in (given["begin"], *_items(given.get(OTHER_BEGINS))) for label in _label(begin)]
        yield from _schemas(given.get("content"), labels if given["begin"] == "" else begins)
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
