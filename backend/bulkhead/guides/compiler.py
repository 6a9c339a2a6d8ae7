"""From a guide to masks and a final check."""

import json
import re
from collections.abc import Sequence

import xgrammar

from bulkhead.guides.matcher import CompiledGuide, Matcher
from bulkhead.guides.plan import Plan
from bulkhead.guides.reasoning import ReasoningBlock, ReasoningMatcher
from bulkhead.guides.tokens import Tokens
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.guides.xgrammar_engine import XgrammarEngine, XgrammarGrammar, native_reason
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = Tokens(vocabulary)
        self.tokenizer = self._tokens.tokenizer
        self._xgrammar = XgrammarEngine(self._tokens)

    def prepare(self, guide: Guide) -> Plan:
        grammar = guide.source
        try:
            if guide.kind in ("json_schema", "json_object"):
                schema = guide.source if guide.kind == "json_schema" else '{"type": "object"}'
                strict = guide.kind == "json_schema"
                grammar = str(xgrammar.Grammar.from_json_schema(schema, any_whitespace=False, strict_mode=strict))
            elif guide.kind == "regex":
                grammar = str(xgrammar.Grammar.from_regex(guide.source))
            elif guide.kind == "choice":
                grammar = "root ::= " + " | ".join(json.dumps(c, ensure_ascii=False) for c in json.loads(grammar))
        except (RuntimeError, ValueError) as error:
            raise GuideError(f"invalid {guide.kind}: {native_reason(error)}") from None
        return Plan(guide, "xgrammar", grammar)

    def compile(self, plan: Plan) -> CompiledGuide:
        return _Compiled(plan.guide, self._xgrammar.compile(plan, plan.guide.kind), self._tokens)


class _Compiled:
    def __init__(self, guide: Guide, grammar: XgrammarGrammar, tokens: Tokens) -> None:
        self._guide, self._grammar, self._tokens = guide, grammar, tokens
        self._block = guide.reasoning and ReasoningBlock(guide, guide.reasoning, tokens, grammar.matcher)

    def matcher(self) -> Matcher:
        return ReasoningMatcher(self._block) if self._block else self._grammar.matcher()

    def validate(self, tokens: Sequence[int]) -> None:
        import jsonschema

        tokens = self._block.answer(tokens) if self._block else tokens
        if self._grammar.parse(tokens) is None:
            raise GuideError("the answer is not complete")
        text = self._tokens.join(tokens).decode(errors="replace")
        if self._guide.kind == "regex" and not re.fullmatch(self._guide.source, text):
            raise GuideError("the answer does not match the regex")
        if self._guide.kind == "json_schema":
            try:
                jsonschema.Draft202012Validator(json.loads(self._guide.source)).validate(json.loads(text))
            except (ValueError, jsonschema.ValidationError) as error:
                raise GuideError(f"the answer breaks the schema: {error}") from None

    def size(self) -> int:
        return self._grammar.size()
