"""One of a request's `n` answers, and the rules that end it."""

import secrets
from collections import Counter
from dataclasses import replace

from bulkhead.engine.detokenizer import Detokenizer
from bulkhead.engine.scheduler import Sequence
from bulkhead.guides.pool.handles import MatcherHandle
from bulkhead.protocol.request import FinishReason, Logprobs, Output, Request
from bulkhead.protocol.tokens import TokenTable
from bulkhead.speculation.chain import Draft
from bulkhead.speculation.ngram import Ngrams


class Generation(Sequence):
    def __init__(self, request: Request, index: int, token_table: TokenTable, context: int) -> None:
        super().__init__(list(request.prompt), ready=request.guide is None)
        params, guide = request.params, request.guide
        if guide and not guide.free_text:
            params = replace(params, stop=(), stop_token_ids=())
        if guide:  # the guide decides where an answer may end, and nothing else ends it early or prolongs it
            biases = {token: bias for token, bias in params.logit_bias.items() if token not in token_table.eos_ids}
            params = replace(params, min_tokens=0, ignore_eos=False, logit_bias=biases)
        self.request = request
        self.params = params
        self.index = index
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.limit = min(params.max_tokens or context, context - len(request.prompt))
        self.eos_ids = frozenset() if params.ignore_eos else frozenset(token_table.eos_ids)
        self.banned = [tokens for word in params.bad_words for tokens in token_table.spellings(word)]
        self.counts: Counter[int] = Counter()
        self.prompt_tokens = frozenset(request.prompt if params.repetition_penalty != 1 else ())
        self.ngrams = Ngrams(() if guide else request.prompt)  # a guided answer's are in its helper
        self.guesses = Draft()
        self.cursor: MatcherHandle | None = None
        self.mask_row: int | None = None
        """The first of its masks, one for the next token and one after each draft token; None until they come."""
        self.done = False
        self.output = Output(index)
        """Not yet emitted."""
        self._stop_token: int | None = None
        self._text = Detokenizer(token_table, params, params.stop, request.markers)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def room(self) -> int:
        return self.limit - self.generated

    def append(self, token: int, logprobs: Logprobs | None, may_end: bool) -> FinishReason | None:
        """Take one more token, and say whether it is the last. `may_end`: the guide, if any, is satisfied before it."""
        self.tokens.append(token)
        self.counts[token] += 1
        self.output.token_ids.append(token)
        if logprobs:
            self.output.logprobs.append(logprobs)
        if token in self.eos_ids:
            return "stop"
        if may_end and token in self.params.stop_token_ids:
            self._stop_token = token
            return "stop"
        self.output.text += self._text.add(token, may_end and self.generated > self.params.min_tokens)
        if self._text.stopped_by:
            return "stop"
        return None if self.room else "length"

    def finish(self, reason: FinishReason) -> None:
        self.output.text += self._text.flush()
        self.output.finish_reason = reason
        self.output.stop_reason = self._text.stopped_by or self._stop_token

    def take_output(self) -> Output:
        output, self.output = self.output, Output(self.index)
        return output
