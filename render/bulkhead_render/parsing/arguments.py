"""From a call's arguments in any notation to JSON, as they arrive. The final validation reads them the same way."""

import json
import re
import sys
from typing import Any, NoReturn

from bulkhead_render.parsing.notations import GEMMA_QUOTE, Notation, Tags, dumps
from bulkhead_render.parsing.property_types import PropertyTypes
from bulkhead_render.parsing.stream import Emit, Literals, Steps, Stream

SPACE = re.compile(r"[ \t\r\n]*")

_WORD = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CODE_LENGTHS = {"x": 2, "u": 4, "U": 8}
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_PYTHON_QUOTES, _GEMMA_QUOTES = Literals("\"'"), Literals([GEMMA_QUOTE])
_STRING_STOPS = {quote: Literals([quote, "\\"]) for quote in "\"'"}
_PYTHON_STRING_OR_WORD = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*+\1?|True|False|None""", re.DOTALL)
_KEY_ENDS = {"(": Literals("="), "{": Literals(":")}


def read_arguments(stream: Stream, notation: Notation, schema: Any, emit: Emit) -> Steps[None]:
    if notation.after_index:
        yield from stream.read_until(Literals([notation.after_index]))
    if isinstance(notation.syntax, Tags):
        yield from _tagged(stream, notation.syntax, PropertyTypes(schema), emit)
    elif notation.syntax == "json":
        yield from stream.take_json(emit)
    elif notation.syntax == "gemma":
        yield from _literal(stream, _GEMMA_QUOTES, [], emit)
    else:
        emit("{")
        yield from _literal(stream, _PYTHON_QUOTES, ["("], emit)


def arguments_json(text: str, notation: Notation, schema: Any) -> str | None:
    """None unless `text` is the whole arguments of one call."""
    stream, pieces = Stream(), list[str]()
    stream.extend(text)
    for _ in read_arguments(stream, notation, schema, pieces.append):
        return None
    return None if stream.unread else "".join(pieces)


def _literal(stream: Stream, quotes: Literals, containers: list[str], emit: Emit) -> Steps[None]:
    """A value as Python or Gemma writes it, or the rest of the open `containers`."""
    at_key = bool(containers)
    while True:
        yield from stream.take_run(SPACE)
        character = yield from stream.peek()
        if quote := (yield from stream.take_one_of(quotes)):
            yield from _quoted(stream, quote, emit)
            at_key = False
        elif character in "{[]}),:":
            yield from stream.take()
            emit({",": ", ", ":": ": ", ")": "}"}.get(character, character))
            if character in "{[":
                containers.append(character)
            elif character in "]})":
                del containers[-1:]
            at_key = character in "{," and containers[-1:] not in ([], ["["])
        elif at_key:
            emit(dumps((yield from stream.read_until(_KEY_ENDS[containers[-1]]))) + ": ")
            at_key = False
        else:
            letters = [(yield from stream.take())]
            yield from stream.take_run(_WORD, letters.append)
            emit(_PYTHON_WORDS.get(word := "".join(letters), word))
        if not containers:
            return


def _quoted(stream: Stream, quote: str, emit: Emit) -> Steps[None]:
    if quote == GEMMA_QUOTE:
        yield from _bare_string(stream, _GEMMA_QUOTES, emit)
        return
    emit('"')
    while True:
        if (yield from stream.take_until(_STRING_STOPS[quote], lambda text: emit(dumps(text)[1:-1]))) == "\\":
            emit((yield from _escape(stream)))
        elif quote == "'" and (following := (yield from stream.peek())).isascii() and following.isalpha():
            emit("'")  # some templates teach the model not to escape an apostrophe
        else:
            emit('"')
            return


def _escape(stream: Stream) -> Steps[str]:
    """As in Python, a backslash that begins no escape is itself."""
    letter, digits = (yield from stream.take()), ""
    if letter in _ESCAPES:
        return dumps(_ESCAPES[letter])[1:-1]
    while len(digits) < _CODE_LENGTHS.get(letter, 0) and (yield from stream.peek()) in _HEX_DIGITS:
        digits += yield from stream.take()
    if len(digits) != _CODE_LENGTHS.get(letter) or int(digits, 16) > sys.maxunicode:
        return dumps(f"\\{letter}{digits}")[1:-1]
    return json.dumps(chr(int(digits, 16)))[1:-1]


def _bare_string(stream: Stream, ends: Literals, emit: Emit) -> Steps[None]:
    emit('"')
    yield from stream.take_until(ends, lambda text: emit(dumps(text)[1:-1]))
    emit('"')


def _tagged(stream: Stream, tags: Tags, types: PropertyTypes, emit: Emit) -> Steps[None]:
    starts, key_close = Literals([tags.key_open, *tags.ends]), Literals([tags.key_close])
    after_key, openings = Literals([tags.after_key]), Literals([tags.value_open, tags.string_open or ""])
    closings = Literals([tags.padding + tags.value_close, tags.value_close])
    emit("{")
    comma = ""
    while (tags.ends or stream.unread_length) and (yield from stream.take_until(starts)) == tags.key_open:
        key = yield from stream.read_until(key_close)
        yield from stream.take_one_of(after_key)
        emit(f"{comma}{dumps(key)}: ")
        comma, opening = ", ", (yield from stream.take_one_of(openings))
        if opening == tags.string_open or not (tags.string_open or types.admits_others(key)):
            yield from _bare_string(stream, closings, emit)
        elif tags.string_open or ((yield from stream.peek()) in "{[" and not types.admits_strings(key)):
            yield from _literal(stream, _PYTHON_QUOTES, [], emit)
            yield from stream.take_until(closings)
        else:
            text = yield from stream.read_until(closings)
            other = _other_than_string(text, tags.python_literals)
            emit(other if other and types.admits(key, json.loads(other)) else dumps(text))
    emit("}")


def _other_than_string(text: str, python_literals: bool) -> str | None:
    """The JSON for a bare text, if that can be read as a number, a boolean, null or a container."""
    if text != text.strip():
        return None
    try:
        if python_literals and (text in _PYTHON_WORDS or text.startswith(("{", "["))):
            # Not `literal_eval`, which would drop the rest of "[1] # one" and join the strings of "['a' 'b']".
            text = _PYTHON_STRING_OR_WORD.sub(_as_json, text)
        return None if isinstance(json.loads(text, parse_constant=_refuse), str) else text
    except (ValueError, RecursionError):
        return None


def _as_json(match: re.Match[str]) -> str:
    if not (quote := match[1]):
        return _PYTHON_WORDS[match[0]]
    stream, pieces = Stream(), list[str]()
    stream.extend(match[0][1:] + " ")
    for _ in _quoted(stream, quote, pieces.append):
        raise ValueError("the string does not end")
    return "".join(pieces)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
