"""What a generation has written: its output, the rules that end it, and taking tokens back."""

import math
from collections import Counter
from typing import NamedTuple

from bulkhead.engine.detokenizer import Detokenizer, DetokenizerState
from bulkhead.engine.penalties import LogitChanges
from bulkhead.engine.rules import AnswerRules
from bulkhead.guides.helper.messages import Advanced, Retraction
from bulkhead.protocol.request import FinishReason, Logprobs, Output
from bulkhead.protocol.thinking import Thinking


class _Checkpoint(NamedTuple):
    """An answer before one of its tokens."""

    logit_changes: LogitChanges
    thinking: Thinking
    text_length: int
    detokenizer: DetokenizerState


class Answer:
    """Only its own methods change it. Its tokens, and so its length, are in `Slots`."""

    def __init__(self, rules: AnswerRules, index: int) -> None:
        self.rules = rules
        self.ending: FinishReason | None = None
        """Set by its last token. A guided answer must still be validated before it is finished."""
        self.was_closed = False
        """Whether its guide has closed it, or begun to, for want of room."""
        self.logit_changes = rules.penalties.initial
        self.redraws: Counter[int] = Counter()
        """By position: how often it was taken back to there."""
        self._output = Output(index)
        """Not yet emitted."""
        self._detokenizer = Detokenizer(rules.token_table, rules.params, rules.request.markers)
        self._thinking = rules.thinking.initial if rules.thinking else Thinking("after")
        self._stop_token: int | None = None
        self.may_retract = bool(rules.request.guide)
        self._unconfirmed: list[_Checkpoint] = []
        """One for each token that its guide may still refuse. The output is held back meanwhile."""
        self._share = 1.0
        """The `Logprobs.share` of its next token."""

    @property
    def is_plain(self) -> bool:
        """Whether a token of plain text may go straight to the client: no rule needs it, and nothing is held back."""
        return self.rules.are_plain and not self.may_retract and self._detokenizer.is_idle

    def append(self, token: int, length: int, logprobs: Logprobs | None, may_end: bool) -> bool:
        """Returns whether it goes on as usual: not if it has ended, or if its reasoning must now be cut off.

        `length` counts the answer with this token. `may_end` is whether the guide, if any, is satisfied before it.
        """
        rules, output = self.rules, self._output
        if self.may_retract:
            checkpoint = _Checkpoint(self.logit_changes, self._thinking, len(output.text), self._detokenizer.state)
            self._unconfirmed.append(checkpoint)
        output.token_ids.append(token)
        if logprobs:
            output.logprobs.append(logprobs._replace(share=self._share))
            self._share = 1.0
        if rules.penalties.follow_output:
            self.logit_changes = rules.penalties.after(self.logit_changes, token)
        if rules.thinking:
            self._thinking = rules.thinking.after(self._thinking, token)

        if token in rules.eos_ids:
            self.ending = "stop"
        elif rules.has_stops:
            self._add_text_or_stop(token, length, may_end)
        else:
            output.text += self._detokenizer.add(token)
        if length == rules.max_tokens and not self.ending:
            self.ending = "length"
        return not self.ending and not (rules.thinking and self.has_thought_enough)

    def _add_text_or_stop(self, token: int, length: int, may_end: bool) -> None:
        params = self.rules.params
        if may_end and token in params.stop_token_ids:
            self._stop_token, self.ending = token, "stop"
            return
        self._output.text += self._detokenizer.add(token, may_end and length > params.min_tokens)
        if self._detokenizer.stopped_by:
            self.ending = "stop"

    @property
    def has_thought_enough(self) -> bool:
        return bool(self.rules.thinking and self.rules.thinking.is_spent(self._thinking))

    def end_thinking(self, length: int) -> list[int]:
        """Append the tokens that end its reasoning, as far as they fit, and return them."""
        certain = None if self.rules.params.logprobs is None else Logprobs(0.0, 1, [])
        appended = []
        for token in self.rules.thinking.cutoff if self.rules.thinking else ():
            if self.ending:
                break
            appended.append(token)
            self.append(token, length + len(appended), certain, may_end=False)
        return appended

    def confirm(self, advanced: Advanced, length: int, may_retract: bool) -> None:
        """Its guide has judged the unconfirmed tokens, and left it `length`. It `may_retract` later ones or not."""
        self.may_retract = may_retract
        if advanced.retraction is Retraction.NO_ROOM:
            self.was_closed = True
        if count := advanced.retracted:
            output = self._output
            self._share = _share_left(output.logprobs[-count:], advanced.retraction)
            self.logit_changes, self._thinking, text_length, self._detokenizer.state = self._unconfirmed[-count]
            del output.token_ids[-count:], output.logprobs[-count:], self._unconfirmed[-count:]
            output.text = output.text[:text_length]
            self.ending = self._stop_token = None
            self.redraws[length] += 1
        del self._unconfirmed[: len(self._unconfirmed) - advanced.held]

    def finish(self, reason: FinishReason) -> None:
        self._output.text += self._detokenizer.flush()
        self._output.finish_reason = reason
        self._output.stop_reason = self._detokenizer.stopped_by or self._stop_token

    def take_output(self) -> Output | None:
        """What is new and certain. An EOS, a stop or the last token that fits waits for its finish reason."""
        output = self._output
        if not output.finish_reason and (not output.token_ids or self.ending or self._unconfirmed):
            return None
        self._output = Output(output.index, "", [], [])
        return output


def _share_left(retracted: list[Logprobs], retraction: Retraction | None) -> float:
    """The model's probability for what will take their place, beyond that of the new tokens themselves."""
    chances = [math.exp(each.logprob) for each in retracted]
    if not retracted or retraction is Retraction.NO_ROOM:
        return 0
    if retraction is Retraction.RESPELT:
        return math.prod(chances) * math.prod(each.share for each in retracted)
    return retracted[0].share * (1 - chances[0])
