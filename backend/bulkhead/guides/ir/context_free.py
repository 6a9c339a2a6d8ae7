"""A grammar with recursive rules, as the language of one lexeme."""

from dataclasses import dataclass

from bulkhead.guides.ir.automata import Predicate, first_classes
from bulkhead.guides.ir.expressions import NOTHING, Expr, Ranges
from bulkhead.guides.ir.parser import Parser, State


@dataclass(eq=False)
class ContextFree(Predicate):
    """What `parser` can read from `state` on. Engines are given `regular`, which allows more."""

    parser: Parser
    state: State
    regular: Expr

    def nullable(self) -> bool:
        return self.state.complete

    def derive(self, character: str) -> Expr:
        state = self.parser.step(self.state, character)
        return ContextFree(self.parser, state._replace(position=0), self.regular) if state else NOTHING

    def first_classes(self) -> frozenset[Ranges]:
        return frozenset().union(*(first_classes(thread.rest) for thread in self.state.threads))

    def superset(self) -> Expr:
        return self.regular
