"""Drops a call that equals an earlier one. The guide ends the answer at such a call."""

from bulkhead_render.parsing.answer import CallArguments, CallStart, Delta
from bulkhead_render.translation.lexer import JsonLexer, compact


class RepeatDropper:
    """Holds each call back until it differs from all the earlier ones."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, list[str]]] = []
        """The name of each, and the pieces of its arguments without whitespace."""
        self._lexer = JsonLexer()
        self._length = 0
        self._twins: list[str] = []
        """The arguments of the earlier calls that the open one may yet equal."""
        self._held: list[Delta] = []
        self._repeated = False

    def take(self, delta: Delta) -> list[Delta]:
        """Returns the deltas that may now go to the client."""
        if isinstance(delta, CallStart):
            self._twins = ["".join(pieces) for name, pieces in self._calls if name == delta.name]
            self._calls.append((delta.name, []))
            self._lexer, self._length = JsonLexer(), 0
        elif isinstance(delta, CallArguments):
            self._calls[-1][1].append(piece := compact(delta.text, self._lexer))
            self._twins = [twin for twin in self._twins if twin.startswith(piece, self._length)]
            self._length += len(piece)
            self._repeated |= any(len(twin) == self._length for twin in self._twins)
        self._held.append(delta)
        return [] if self._twins else self.finish()

    def finish(self) -> list[Delta]:
        held, self._held = self._held, []
        return [] if self._repeated else held
