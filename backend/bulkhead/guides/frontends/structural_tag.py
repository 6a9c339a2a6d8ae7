"""Reads a structural tag: our grammars replace its schemas and regexes, and markers become tokens."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bulkhead.guides.backends.gbnf import client_gbnf
from bulkhead.guides.frontends.schema.builder import Layout
from bulkhead.guides.frontends.schema.grammar import schema_grammar
from bulkhead.guides.frontends.text import regex_grammar
from bulkhead.guides.ir.expressions import Grammar
from bulkhead.guides.plan import Part
from bulkhead.guides.tokens import MARK, TokenMasks, marked
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import MAY_BE_MALFORMED, NOTATION, ONE_LINE, OTHER_BEGINS, SUBJECT, Guide
from bulkhead_render.inputs import as_object, load_json, shown
from bulkhead_render.parsing.notations import NOTATIONS, STYLES, Notation, Tags

_LITERALS = ("value", "begin", "end", "separator", "triggers", "excludes", OTHER_BEGINS)
_FREE_TEXT = ("any_text", "triggered_tags", "dispatch")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Embedded:
    """Stands in a tag's format for a schema or a regex."""

    grammar: Grammar
    capture: str | None
    """The index of a schema among the tag's parts."""
    place: str
    meaning: Callable[[str], str] = str
    """Gives the same for two texts only if they are the same value of the same part."""


@dataclass(frozen=True)
class Tag:
    format: Any
    special_ids: tuple[int, ...]
    parts: tuple[Part, ...]
    checked_at_end: tuple[str, ...]


def read_tag(guide: Guide, tokens: TokenMasks) -> Tag:
    tag = as_object(guide.source, "the structural tag", GuideError)
    rewriter = _Rewriter(guide, tokens, tag)
    rewritten = rewriter.format(tag.get("format"))
    return Tag(rewritten, tuple(sorted(rewriter.special_ids)), tuple(rewriter.parts), tuple(rewriter.checked_at_end))


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_others(given: dict[str, Any]) -> bool:
    return "begin" in given and given.get("type", "tag") == "tag" and isinstance(given.get(OTHER_BEGINS), list)


def notation_of(given: Any) -> Notation | None:
    """None for all but a schema in a style that is served."""
    if not isinstance(given, dict) or given.get("type") not in ("json_schema", "qwen_xml_parameter"):
        return None
    style = given.get("style", "json") if given["type"] == "json_schema" else "qwen_xml"
    return NOTATIONS.get(str(given.get(NOTATION))) or STYLES.get(str(style))


def _with_spaced_ends(tag: dict[str, Any]) -> dict[str, Any]:
    """A line break may follow the last of such arguments. As a part of the tag's end, it hides no other lexeme."""
    notation, ends = notation_of(tag.get("content")), _each(tag.get("end"))
    if not (notation and isinstance(notation.syntax, Tags) and notation.syntax.spaced):
        return tag
    spaced = ["\n" + end for end in ends if isinstance(end, str) and not end.startswith("\n")]
    return tag | {"end": ends + [end for end in spaced if end not in ends]} if spaced else tag


class _Rewriter:
    """What is malformed in a tag's own structure passes through, for xgrammar to name."""

    def __init__(self, guide: Guide, tokens: TokenMasks, tag: dict[str, Any]) -> None:
        self._guide, self._tokens = guide, tokens
        text = json.dumps(tag, ensure_ascii=False)
        used = [each for name, each in NOTATIONS.items() if f'"{NOTATION}": "{name}"' in text]
        used += [each for name, each in STYLES.items() if f'"style": "{name}"' in text]
        text += json.dumps([notation.punctuation for notation in used], ensure_ascii=False)
        spelt = (name for name in guide.markers if json.dumps(name, ensure_ascii=False)[1:-1] in text)
        # An added token that is not special is plain text to the grammar.
        self._markers = {name: tokens.special_ids[name] for name in spelt if name in tokens.special_ids}
        self._label = ""
        self.special_ids = set(self._markers.values())
        self.checked_at_end: list[str] = []
        self.parts: list[Part] = []

    def format(self, given: Any) -> Any:
        if not isinstance(given, dict):
            raise GuideError(f"invalid structural tag: a format must be an object, not {shown(given)}")
        kind = given.get("type", "tag" if "begin" in given else None)
        if not isinstance(kind, str):
            raise GuideError(f'invalid structural tag: a format has no "type": {shown(given)}')
        label = given.get("begin", given.get("value"))
        self._label = label if isinstance(label, str) and label.strip() else self._label
        if kind in ("json_schema", "qwen_xml_parameter", "regex"):
            place = given.get(SUBJECT) or "the structural tag" + (f" after {self._label!r:.200}" if self._label else "")
            try:
                return {"type": "grammar", "grammar": (self._regex if kind == "regex" else self._schema)(given, place)}
            except GuideError as error:
                raise GuideError(f"in {place}: {error.reason}") from None
        given = _with_spaced_ends(given)
        result = given | {key: self._literal(given[key]) for key in _LITERALS if key in given}
        if isinstance(given.get("grammar"), str) and given.get("syntax", "ebnf") == "ebnf":
            result["grammar"] = client_gbnf(given["grammar"])
        if "content" in given:
            result["content"] = self.format(given["content"])
        for key in ("elements", "tags"):
            if isinstance(given.get(key), list):
                result[key] = list(map(self.format, given[key])) if kind == "sequence" else self._options(given[key])
        if isinstance(given.get("tags"), list):
            pairs = zip(given["tags"], result["tags"], strict=True)
            result["tags"] = [tag for old, new in pairs for tag in (new["elements"] if _has_others(old) else [new])]
        if "rules" in given:
            result["rules"] = [self._dispatch_rule(rule, kind) for rule in _each(given["rules"])]
        if "token" in given:
            result["token"] = self._token(given["token"])
        for key in ("trigger_tokens", "exclude_tokens"):
            if key in given:
                result[key] = [self._token(token) for token in _each(given[key])]
        if kind in _FREE_TEXT and self._markers:
            self._keep_markers_out(result, given)
        if _has_others(given):
            others = result.pop(OTHER_BEGINS)
            return {"type": "or", "elements": [result, *(result | {"begin": begin} for begin in others)]}
        return result

    def _options(self, formats: list[Any]) -> list[Any]:
        """Each follows the same text, and not the option before it."""
        label, rewritten = self._label, []
        for option in formats:
            self._label = label
            rewritten.append(self.format(option))
        return rewritten

    def _schema(self, given: dict[str, Any], place: str) -> Embedded:
        if (notation := notation_of(given)) is None:
            raise GuideError(f"the style {shown(given['style'])} is not served; the styles are {', '.join(STYLES)}")
        excludes = tuple(_each(given.get("excludes") or []))
        if not all(text and isinstance(text, str) for text in excludes):
            raise GuideError(f'"excludes" must be a list of texts that are not empty, not {shown(given["excludes"])}')
        schema = given.get("json_schema")
        schema = load_json(schema, "the schema", GuideError) if isinstance(schema, str) else schema
        guide, index, fault = self._guide, len(self.parts), None
        one_line = bool(given.get(ONE_LINE)) and not guide.any_whitespace
        layout = Layout(guide.disable_additional_properties, one_line, excludes)
        build = partial(schema_grammar, layout=layout, prefix=f"p{index}r", notation=notation, marking=self._literal)
        try:
            grammar, skipped = build(schema)
        except GuideError as error:
            if not given.get(MAY_BE_MALFORMED):
                raise
            (grammar, skipped), fault = build(_NO_ARGUMENTS), error.reason
        part = Part(self._label, json.dumps(schema), f"the JSON in {place}", fault, notation, excludes)
        self.parts.append(part)
        self.checked_at_end += [f"{keyword} in {place}" for keyword in skipped]
        unmarked = self._tokens.unmarked
        return Embedded(grammar, str(index), place, lambda text: f"{index} {part.as_json(unmarked(text)) or text}")

    def _regex(self, given: dict[str, Any], place: str) -> Embedded:
        if not isinstance(source := given.get("pattern"), str):
            raise GuideError(f'the "pattern" of a regex must be a string, not {shown(source)}')
        grammar, skipped = regex_grammar(source, banned=MARK if self._markers else "")
        if skipped:
            raise GuideError(f"{skipped[0]} {shown(source)} cannot be enforced here")
        return Embedded(grammar, None, place)

    def _literal(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.format(value)
        if isinstance(value, list):
            return list(map(self._literal, value))
        if not isinstance(value, str) or not self._markers:
            return value

        def replace(match: re.Match[str]) -> str:
            token = self._markers[match[0]]
            return "" if token in self._tokens.eos_ids else marked(token)  # the end of the answer stands for an EOS

        return re.sub("|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))), replace, value)

    def _dispatch_rule(self, rule: Any, kind: str) -> Any:
        if not isinstance(rule, list) or len(rule) != 2:
            return rule
        self._label = str(rule[0])
        return [self._literal(rule[0]) if kind == "dispatch" else self._token(rule[0]), self.format(rule[1])]

    def _token(self, name: Any) -> int:
        token = self._tokens.tokenizer.token_to_id(name) if isinstance(name, str) else name
        if type(token) is not int or not 0 <= token < self._tokens.size:
            raise GuideError(f"invalid structural tag: the token {shown(name)} is not in the vocabulary")
        if token in self._tokens.special_ids.values():
            self.special_ids.add(token)
        return token

    def _keep_markers_out(self, free: dict[str, Any], given: dict[str, Any]) -> None:
        """Free text holds no marker, unless as the start of a tag. So a trigger that begins with one ends there."""
        markers = [marked(token) for token in self._markers.values()]
        starts = [rule[0] for rule in free.get("rules", ()) if isinstance(rule, list) and rule]
        if isinstance(free.get("triggers"), list) and all(isinstance(trigger, str) for trigger in free["triggers"]):
            cut = (next(filter(trigger.startswith, markers), trigger) for trigger in free["triggers"])
            starts = free["triggers"] = list(dict.fromkeys(cut))
        unused = [marker for marker in markers if not any(marker in str(start) for start in starts)]
        # Nor does it spell out in ordinary tokens what it may not hold: a parser of the text could not tell.
        texts = (*_each(given.get("triggers", [])), *_each(given.get("excludes", [])))
        spelt_out = [text for text in texts if isinstance(text, str) and text != self._literal(text)]
        free["excludes"] = _each(free.get("excludes", [])) + unused + spelt_out
