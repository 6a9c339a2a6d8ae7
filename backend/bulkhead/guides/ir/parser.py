"""Follows a grammar exactly, a character at a time.

It is a GLL recogniser: a state is a set of threads, each inside one lexeme, with a stack that it shares with others.
It is far too slow to fill a mask, but quick enough to judge the one token that the model chose.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bulkhead.guides.ir.automata import derive, nullable
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alt,
    Distinct,
    EndsAtRepeat,
    Expr,
    Grammar,
    Lexeme,
    Quoted,
    Repeat,
    Rule,
    Scope,
    Seq,
    Shuffle,
    Wrapper,
    every,
    map_parts,
    seq,
)
from bulkhead.guides.ir.predicates import FromInput, Span, quotes_input
from bulkhead.guides.ir.quoting import QUOTE, Spelt, content, quoted


@dataclass(eq=False, slots=True)
class Call:
    """A rule that began at one place, and everything that waits for its end."""

    returns: list["Stack"] = field(default_factory=list)
    ended: bool = False
    """A caller that joins it now goes on at once: the rule has matched the empty text."""
    length: float | None = None
    """Of a shortest way on from its end, once that has been asked for."""


class Frame(NamedTuple):
    """An expression that is under way."""

    expr: Expr
    progress: Any
    """An index in a `Seq`, a count of rounds, the bits of a `Shuffle`, or the items of the enclosing scope."""
    below: "Stack"


Stack = Frame | Call | None


class Item(NamedTuple):
    value: str
    """Equal for equal JSON values."""
    letters: str
    """Its text without any whitespace."""


class Items(NamedTuple):
    """What a thread knows of `Distinct` items."""

    seen: frozenset[Item] = frozenset()
    """In the innermost scope."""
    open: tuple[tuple[int, frozenset[Item]], ...] = ()
    """For each that is being written: where it began, and those that it must differ from."""


class Thread(NamedTuple):
    rest: Expr
    """Of `lexeme`."""
    lexeme: Expr
    stack: Stack
    items: Items


class State(NamedTuple):
    threads: tuple[Thread, ...]
    complete: bool
    position: int = 0
    tail: str = ""
    """The text since the outermost open item began."""
    repeated: bool = False
    """An `EndsAtRepeat` item has been repeated."""

    def since(self, position: int) -> str:
        return self.tail[len(self.tail) - (self.position - position) :]


_Work = tuple[Expr | None, Stack, Items]
"""Begin an expression, or go on with the stack."""


class Parser:
    def __init__(self, grammar: Grammar, sources: Collection[str] | None = None) -> None:
        """`sources` are the texts that a quotation may come from; None lets it be any text."""
        self._rules = grammar.rules
        self._span = ANY_TEXT if sources is None else Span(tuple(sources))
        self._languages: dict[Expr, Expr] = {}
        self.start = self._expand([(grammar.root, None, Items())], [], State((), complete=False))

    def step(self, state: State, character: str) -> State | None:
        threads, work = [], list[_Work]()
        for rest, lexeme, stack, items in state.threads:
            if (rest := derive(rest, character)) is not NOTHING:
                if nullable(rest):
                    work.append((None, stack, items))
                if rest != EMPTY:
                    threads.append(Thread(rest, lexeme, stack, items))
        tail = state.tail + character if any(thread.items.open for thread in state.threads) else ""
        after = State(tuple(threads), complete=False, position=state.position + 1, tail=tail, repeated=state.repeated)
        if work:
            after = self._expand(work, threads, after)
        return after if after.threads or after.complete else None

    def language(self, lexeme: Expr) -> Expr:
        if lexeme not in self._languages:
            language = lexeme.item if isinstance(lexeme, Lexeme) else lexeme
            if isinstance(lexeme, Quoted) and lexeme.item == ANY_TEXT and not lexeme.from_input:
                language = quoted(lexeme)
            elif isinstance(lexeme, Quoted):
                spans = self._span if lexeme.from_input else ANY_TEXT
                language = seq(QUOTE, Spelt(every(content(lexeme), spans)), QUOTE)
            elif quotes_input(lexeme):
                language = self._with_spans(language)
            self._languages[lexeme] = language
        return self._languages[lexeme]

    def _with_spans(self, expr: Expr) -> Expr:
        return self._span if isinstance(expr, FromInput) else map_parts(expr, self._with_spans)

    def _expand(self, work: list[_Work], threads: list[Thread], state: State) -> State:
        """Add the threads that `work` leads to without reading a character."""
        done: set[_Work] = set()
        calls: dict[tuple[str, Items], Call] = {}
        while work:
            if (task := work.pop()) in done:
                continue
            done.add(task)
            expr, stack, items = task
            if isinstance(expr, Rule):
                work += self._call(expr.name, stack, items, calls)
            elif isinstance(expr, Seq | Alt | Repeat | Shuffle | Wrapper):
                work += _begin(expr, stack, items, state.position)
            elif expr is not None:
                if (language := self.language(expr)) != EMPTY:
                    threads.append(Thread(language, expr, stack, items))
                if nullable(language):
                    work.append((None, stack, items))
            elif stack is None:
                state = state._replace(complete=True)
            elif isinstance(stack, Call):
                stack.ended = True
                work += [(None, caller, items) for caller in stack.returns]
            elif not isinstance(stack.expr, Distinct):
                work += _resume(stack, items)
            else:
                item, ends = _item(state.since(items.open[-1][0]), stack.expr), isinstance(stack.expr, EndsAtRepeat)
                repeats = any(item.value == earlier.value for earlier in items.seen)
                if ends or not repeats:
                    state = state._replace(repeated=state.repeated or repeats)
                    work.append((None, stack.below, Items(items.seen | {item}, items.open[:-1])))
        return state._replace(threads=tuple(dict.fromkeys(threads)))

    def _call(self, name: str, stack: Stack, items: Items, calls: dict[tuple[str, Items], Call]) -> Iterator[_Work]:
        if not isinstance(stack, Frame):  # a tail call
            yield self._rules[name], stack, items
            return
        if (name, items) not in calls:
            calls[name, items] = Call()
            yield self._rules[name], calls[name, items], items
        calls[name, items].returns.append(stack)
        if calls[name, items].ended:
            yield None, stack, items


def _begin(expr: Expr, stack: Stack, items: Items, position: int) -> list[_Work]:
    match expr:
        case Alt(options):
            return [(option, stack, items) for option in reversed(options)]
        case Scope(item):
            return [(item, Frame(expr, items.seen, stack), Items(open=items.open))]
        case Distinct(item):
            return [(item, Frame(expr, None, stack), Items(items.seen, (*items.open, (position, items.seen))))]
        case Wrapper(item):
            return [(item, stack, items)]
        case Shuffle():
            return [(member, Frame(expr, (used, False), stack), items) for member, used in next_members(expr, 0)]
    return list(_resume(Frame(expr, 0, stack), items))


def _resume(frame: Frame, items: Items) -> Iterator[_Work]:
    expr, progress, below = frame
    match expr:
        case Seq(parts):
            yield parts[progress], Frame(expr, progress + 1, below) if progress + 1 < len(parts) else below, items
        case Repeat(item, low, high):
            if progress != high:
                yield item, Frame(expr, progress + 1 if high else min(progress + 1, low), below), items
            if progress >= low:
                yield None, below, items
        case Scope():
            yield None, below, Items(progress, items.open)
        case Shuffle():
            used, after_separator = progress
            members = list(next_members(expr, used))
            if after_separator:
                yield from ((member, Frame(expr, (after, False), below), items) for member, after in members)
                return
            if members:
                yield expr.separator, Frame(expr, (used, True), below), items
            if not missing_members(expr, used):
                yield None, below, items


def missing_members(shuffle: Shuffle, used: int) -> list[Expr]:
    return [member for bit, member in enumerate(shuffle.required) if not used >> bit & 1]


def next_members(shuffle: Shuffle, used: int) -> Iterator[tuple[Expr, int]]:
    """Each that may come next, and the bits after it."""
    for bit, member in enumerate((*shuffle.required, *shuffle.optional)):
        if not used >> bit & 1:
            yield member, used | 1 << bit
    if shuffle.other is not NOTHING and not missing_members(shuffle, used):
        yield shuffle.other, used


def letters(text: str) -> str:
    return "".join(text.split())


def _item(text: str, kind: Distinct) -> Item:
    if isinstance(kind, EndsAtRepeat):
        return Item(kind.meaning(text), "")
    try:
        value = json.loads(text, parse_int=_number, parse_float=_number)
    except ValueError:  # in another notation, only the same spelling is found here
        return Item(text.strip(), letters(text))
    return Item(json.dumps(value, sort_keys=True), letters(text))


def _number(text: str) -> int | float:
    """1 and 1.0 are the same item."""
    number = float(text) if set(text) & set(".eE") else int(text)
    return int(number) if isinstance(number, float) and number.is_integer() else number
