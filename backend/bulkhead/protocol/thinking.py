"""Counts the tokens of an answer's reasoning, for its usage and for its budget."""

from typing import Literal, NamedTuple

from bulkhead.protocol.tokens import TokenTable
from bulkhead_render.guide import Reasoning


class Thinking(NamedTuple):
    phase: Literal["before", "inside", "after"]
    recent: bytes = b""
    """Enough of the text to find a delimiter that spans tokens."""
    tokens: int = 0


class ThinkingCounter:
    """Delimiters are found in the text, as the output parser finds them."""

    def __init__(self, reasoning: Reasoning, token_table: TokenTable) -> None:
        self.initial = Thinking("inside" if reasoning.opened else "before")
        self._open, self._close = reasoning.open.encode(), reasoning.close.encode()
        self._pieces = token_table.pieces

    def after(self, thinking: Thinking, token: int) -> Thinking:
        if thinking.phase == "after":
            return thinking
        text = thinking.recent + self._pieces[token]
        if thinking.phase == "inside":
            closed = self._close in text
            return Thinking("after" if closed else "inside", text[-len(self._close) :], thinking.tokens + 1)
        if (text := text.lstrip()).startswith(self._open):
            return Thinking("inside", text[len(self._open) :])
        return Thinking("before" if self._open.startswith(text) else "after", text)


class ThinkingBudget(ThinkingCounter):
    def __init__(self, reasoning: Reasoning, tokens: int, token_table: TokenTable) -> None:
        super().__init__(reasoning, token_table)
        self.cutoff = token_table.tokenizer.encode(reasoning.cutoff or reasoning.close, add_special_tokens=False).ids
        self._tokens = tokens

    def is_spent(self, thinking: Thinking) -> bool:
        return thinking.phase == "inside" and thinking.tokens >= self._tokens


def thinking_tokens(asked: int | None, max_tokens: int, closes: bool) -> int | None:
    """An answer that must close keeps a quarter of `max_tokens`. So does one whose budget would leave it nothing."""
    most = 3 * max_tokens // 4
    if asked is None or asked < 0:
        return most if closes else None
    return min(asked, most) if closes or asked >= max_tokens else asked
