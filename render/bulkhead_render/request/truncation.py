"""vLLM's `truncate_prompt_tokens`: a prompt keeps only its last tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import as_int, shown

ANSWER_TOKENS = 512
"""The room that a prompt leaves for an answer whose length the request does not give."""
_WHATEVER_FITS = -1


@dataclass(frozen=True)
class Truncation:
    tokens: int
    max_tokens: int | None = None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Truncation | None":
        if fields.get("truncate_prompt_tokens") is None:
            return None
        tokens = as_int(fields["truncate_prompt_tokens"], "truncate_prompt_tokens")
        if tokens < 1 and tokens != _WHATEVER_FITS:
            raise RequestError(f"truncate_prompt_tokens must be 1 or more, or -1 for what fits, not {shown(tokens)}")
        if fields.get("truncation_side") not in (None, "left"):
            raise RequestError(f"truncation_side must be 'left', not {shown(fields['truncation_side'])}")
        given = [name for name in ("max_completion_tokens", "max_tokens") if fields.get(name) is not None]
        most = as_int(fields[given[0]], given[0]) if given else -1
        return cls(tokens, most if most >= 0 else None)

    def apply(self, token_ids: list[int], context: float, start: list[int]) -> list[int]:
        """`start` is the tokenizer's BOS, if it has one. That stays, since many models write garbage without it."""
        kept: float = self.tokens
        if self.tokens == _WHATEVER_FITS:
            if self.max_tokens is not None and self.max_tokens < context:
                kept = context - self.max_tokens
            else:
                kept = max(context - ANSWER_TOKENS, context / 2)
        if len(token_ids) <= kept:
            return token_ids
        if kept < 2 or token_ids[: len(start)] != start:
            start = []
        return start + token_ids[len(start) - int(kept) :]
