"""A whole structural tag as one of our grammars, where it is made of text, schemas and regexes."""

from typing import Any

from bulkhead.guides.frontends.structural_tag import Embedded, Tag
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    Capture,
    Chars,
    Delimited,
    EndsAtRepeat,
    Expr,
    Grammar,
    Lexeme,
    Rule,
    Text,
    alt,
    every,
    invert,
    negate,
    ranges_of,
    repeat,
    seq,
    words,
)
from bulkhead.guides.tokens import MARK
from bulkhead_render.guide import ENDS_AT_REPEAT

_MAX_COUNT = 10_000


class _OtherFormatError(Exception):
    """A format that only xgrammar knows, or that is malformed, which xgrammar will say."""


def tag_grammar(tag: Tag) -> Grammar | None:
    reader = _Reader(bool(tag.special_ids))
    try:
        reader.grammar.root = reader.read(tag.format, ())
    except (_OtherFormatError, KeyError):
        return None
    return reader.grammar


class _Reader:
    def __init__(self, has_markers: bool) -> None:
        self.grammar = Grammar(EMPTY)
        self._text = repeat(Chars(invert(ranges_of(MARK)))) if has_markers else ANY_TEXT
        self._has_markers = has_markers
        self._ends_at_repeat = False

    def read(self, given: Any, ends: tuple[str, ...]) -> Expr:
        """`ends` are those of the enclosing tag, which free text cannot hold."""
        match given:
            case {"type": "grammar", "grammar": Embedded(grammar, capture, _, meaning)}:
                self.grammar.rules |= grammar.rules
                self.grammar.origins |= grammar.origins
                if capture is None:
                    return grammar.root
                part = Capture(grammar.root, capture)
                return EndsAtRepeat(part, meaning) if self._ends_at_repeat else part
            case {"type": "const_string", "value": str(text)}:
                return Text(text)
            case {"type": "any_text"} if given.get("max_tokens") is None and given.get("max_chars") is None:
                return Lexeme(self._free(given, ends))
            case {"type": "sequence", "elements": [_, *_] as elements}:
                return seq(*(self.read(element, ends) for element in elements))
            case {"type": "or", "elements": [_, *_] as elements}:
                return alt(*(self.read(element, ends) for element in elements))
            case {"type": "optional" | "plus" | "star" as kind, "content": content}:
                return repeat(self.read(content, ends), 1 if kind == "plus" else 0, 1 if kind == "optional" else None)
            case {"type": "repeat", "min": int(low), "max": int(high)} if _is_range(low, high):
                return repeat(self.read(given["content"], ends), low, None if high == -1 else high)
            case {"type": "tags_with_separator", "tags": [_, *_], "separator": str()}:
                return self._separated(given)
            case {"type": "triggered_tags", "tags": [_, *_] as tags, "triggers": [_, *_] as triggers}:
                return self._triggered(given, tags, _texts(triggers), ends)
            case {"begin": _} if given.get("type", "tag") == "tag":
                return self._tag(given)
        raise _OtherFormatError

    def _tag(self, given: Any, skipped: int = 0) -> Expr:
        """Without its first characters."""
        if not isinstance(given, dict) or not isinstance(given["begin"], str):
            raise _OtherFormatError
        ends = _texts(given["end"] if isinstance(given["end"], list) else [given["end"]])
        begin, content = Text(given["begin"][skipped:]), self.read(given["content"], ends)
        if not ends:
            raise _OtherFormatError
        if given["content"].get("type") == "any_text" and isinstance(content, Lexeme):
            if not any(ends):
                raise _OtherFormatError
            return seq(begin, Delimited(seq(content.item, words(ends))))
        return seq(begin, content, alt(*map(Text, ends)))

    def _separated(self, given: dict[str, Any]) -> Expr:
        self._ends_at_repeat = bool(given.get(ENDS_AT_REPEAT))
        tag = alt(*(self._tag(each) for each in given["tags"]))
        self._ends_at_repeat = False
        self.grammar.rules[name := f"tags{len(self.grammar.rules)}"] = tag
        if not all(each["begin"] for each in given["tags"]):  # no rule may match the empty text
            raise _OtherFormatError
        later = EMPTY if given.get("stop_after_first") else repeat(seq(Text(given["separator"]), Rule(name)))
        tags = seq(Rule(name), later)
        return tags if given.get("at_least_one") else repeat(tags, 0, 1)

    def _triggered(
        self, given: dict[str, Any], tags: list[Any], triggers: tuple[str, ...], ends: tuple[str, ...]
    ) -> Expr:
        free = self._free(given, (*ends, *triggers))
        rests: dict[str, list[Expr]] = {trigger: [] for trigger in triggers}
        lengths = set(map(len, triggers))
        for tag in tags:
            matching = list({str(tag["begin"])[:length] for length in lengths} & rests.keys())
            if len(matching) != 1 or not matching[0]:
                raise _OtherFormatError
            rests[matching[0]].append(self._tag(tag, len(matching[0])))
        if not all(rests.values()):
            raise _OtherFormatError
        at_once = alt(*(seq(Text(trigger), alt(*options)) for trigger, options in rests.items()))
        leading_to: dict[Expr, list[str]] = {}
        for trigger, options in rests.items():
            leading_to.setdefault(alt(*options), []).append(trigger)
        later = alt(*(seq(Delimited(seq(free, words(texts))), rest) for rest, texts in leading_to.items()))
        if given.get("stop_after_first"):
            return at_once if given.get("at_least_one") else alt(later, Lexeme(free))
        return seq(at_once if given.get("at_least_one") else EMPTY, repeat(later), Lexeme(free))

    def _free(self, given: dict[str, Any], excluded: tuple[str, ...]) -> Expr:
        texts = (*_texts(given.get("excludes", [])), *excluded)
        possible = [text for text in texts if text and not (self._has_markers and MARK in text)]
        return every(self._text, negate(seq(ANY_TEXT, words(possible), ANY_TEXT)))


def _is_range(low: int, high: int) -> bool:
    return 0 <= low <= (low if high == -1 else high) <= _MAX_COUNT


def _texts(values: Any) -> tuple[str, ...]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise _OtherFormatError
    return tuple(values)
