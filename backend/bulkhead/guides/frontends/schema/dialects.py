"""The drafts of JSON Schema: which keywords count in each, and the library validator for it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
import referencing.jsonschema
from jsonschema import ValidationError

from bulkhead.guides.frontends.schema.format_bounds import FORMAT_BOUNDS, bound_check
from bulkhead.guides.frontends.string_grammar import string_language
from bulkhead.guides.ir.automata import matches
from bulkhead.guides.ir.expressions import Expr
from bulkhead.guides.ir.regex import python_pattern
from bulkhead_render.errors import GuideError

QUOTE = "x-quote"
GRAMMAR = "x-grammar"

_DRAFT_4, _DRAFT_7, _LATEST = jsonschema.Draft4Validator, jsonschema.Draft7Validator, jsonschema.Draft202012Validator
_DRAFTS = {
    "draft-04": _DRAFT_4,
    "draft-06": jsonschema.Draft6Validator,
    "draft-07": _DRAFT_7,
    "2019-09": jsonschema.Draft201909Validator,
    "2020-12": _LATEST,
}
_COMPANIONS = {"if": ("then", "else"), "unevaluatedItems": ("minContains", "maxContains")}
"""Keywords that a draft has if it has the key, though the library reads them inside another keyword."""


@dataclass(frozen=True)
class Dialect:
    validator: Any
    specification: referencing.Specification[Any]
    keywords: frozenset[str]
    id_keyword: str
    ignores_ref_siblings: bool


def dialect_of(schema: object) -> Dialect:
    declared = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    if "draft-03" in declared:
        raise GuideError(f'invalid schema: "$schema" at # is "{declared}", and only drafts 4 to 2020-12 are served')
    return _dialect(next((name for name in _DRAFTS if name in declared), "2020-12"))


@cache
def _dialect(name: str) -> Dialect:
    """The draft, plus the spellings of other drafts that have no other meaning in it: people mix them."""
    draft = _DRAFTS[name]
    additions = {"pattern": _pattern} | {keyword: _bound(keyword) for keyword in ("minimum", "maximum")}
    additions |= {keyword: _exclusive(keyword) for keyword in ("exclusiveMinimum", "exclusiveMaximum")}
    additions |= {keyword: _DRAFT_7.VALIDATORS[keyword] for keyword in ("dependencies", "const")}
    additions |= {"items": _items, "additionalItems": _additional_items}
    additions["prefixItems"] = _LATEST.VALIDATORS["prefixItems"]
    additions |= {"multipleOf": _multiple_of, QUOTE: quote_check(None), GRAMMAR: _grammar}
    additions |= {keyword: bound_check(keyword) for keyword in FORMAT_BOUNDS}
    keywords = {keyword: _unless_nullable(check) for keyword, check in (draft.VALIDATORS | additions).items()}
    validator = jsonschema.validators.extend(draft, keywords)
    companions = [word for keyword, group in _COMPANIONS.items() if keyword in draft.VALIDATORS for word in group]
    return Dialect(
        validator,
        referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA)),
        frozenset([*validator.VALIDATORS, *companions]),
        "id" if draft is _DRAFT_4 else "$id",
        ignores_ref_siblings=name.startswith("draft"),
    )


class WrittenFloat(float):
    """It keeps the digits that it was written with."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def quote_check(sources: Sequence[str] | None) -> Any:
    """The check of `x-quote`. Without `sources`, any string passes."""

    def check(validator: Any, wanted: bool, instance: Any, schema: Any) -> Iterator[ValidationError]:
        quoted = wanted and isinstance(instance, str) and instance
        if quoted and sources is not None and not any(instance in source for source in sources):
            yield ValidationError(f"{instance!r} is not in the input")

    return check


def _unless_nullable(check: Any) -> Any:
    """OpenAPI's `nullable` lets null past every keyword beside it."""

    def checked(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        return () if instance is None and schema.get("nullable") is True else check(validator, value, instance, schema)

    return checked


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal. The library divides floats, to which 19.99 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not re.search(python_pattern(pattern), instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def grammar_language(value: dict[str, str]) -> Expr:
    """Of a value of `x-grammar`. Raises GuideError."""
    return string_language(value["syntax"], value["definition"])


def _grammar(validator: Any, value: dict[str, str], instance: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not matches(grammar_language(value), instance):
        yield ValidationError(f"{instance!r} does not match the grammar")


def _bound(keyword: str) -> Any:
    def check(validator: Any, bound: Any, instance: Any, schema: Any) -> Any:
        draft = _DRAFT_4 if schema.get("exclusive" + keyword.title()) is True else _LATEST
        return draft.VALIDATORS[keyword](validator, bound, instance, schema)

    return check


def _exclusive(keyword: str) -> Any:
    def check(validator: Any, bound: Any, instance: Any, schema: Any) -> Any:
        return () if isinstance(bound, bool) else _LATEST.VALIDATORS[keyword](validator, bound, instance, schema)

    return check


def _items(validator: Any, items: Any, instance: Any, schema: Any) -> Any:
    return (_DRAFT_7 if isinstance(items, list) else _LATEST).VALIDATORS["items"](validator, items, instance, schema)


def _additional_items(validator: Any, rest: Any, instance: Any, schema: Any) -> Any:
    is_tuple = isinstance(schema.get("items"), list)
    return _DRAFT_7.VALIDATORS["additionalItems"](validator, rest, instance, schema) if is_tuple else ()
