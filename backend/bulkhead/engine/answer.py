"""What a generation has written: its output, the rules that end it, and its guide's edits."""

import math
from collections import Counter
from typing import NamedTuple

from bulkhead.engine.detokenizer import Detokenizer, DetokenizerState
from bulkhead.engine.penalties import LogitChanges
from bulkhead.engine.rules import AnswerRules
from bulkhead.guides.helper.messages import Advanced, Edit, Retraction
from bulkhead.protocol.confidence import ConfidenceMeter
from bulkhead.protocol.request import FinishReason, Logprobs, Output
from bulkhead.protocol.thinking import Thinking

_CERTAIN = Logprobs(0.0, 1, [])


class _Held(NamedTuple):
    """A token that the guide may still change."""

    token: int
    logprobs: Logprobs | None
    text: str
    detokenizer: DetokenizerState
    """Before it."""


class Answer:
    """Only its own methods change it. The model's context, and so its length, is in `Slots`."""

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
        """Final, but not yet emitted."""
        self._detokenizer = Detokenizer(rules.token_table, rules.params, rules.request.markers)
        self._thinking = rules.thinking.initial if rules.thinking else Thinking("after")
        self._stop_token: int | None = None
        self._is_guided = bool(rules.request.guide)
        self._held: list[_Held] = []
        self._checkpoints: list[tuple[LogitChanges, Thinking]] = []
        """Before each token of the context that the guide may still take back."""
        self._share = 1.0
        """The `Logprobs.share` of its next token."""
        self._surplus = 0
        """What no `Output.surplus` has told yet."""

    @property
    def is_plain(self) -> bool:
        """Whether a token of plain text may pass it by: no rule needs that token, and nothing is held back."""
        return self.rules.are_plain and not self._held and self._detokenizer.is_idle

    def append(self, token: int, length: int, logprobs: Logprobs | None, may_end: bool) -> bool:
        """Returns whether it goes on as usual: not if it has ended, or if its reasoning must now be cut off.

        `length` counts the answer with this token. `may_end` is whether the guide, if any, is satisfied before it.
        """
        rules, before, text = self.rules, self._detokenizer.state, ""
        self._follow(token)
        if token in rules.eos_ids:
            self.ending = "stop"
        elif rules.has_stops and may_end and token in rules.params.stop_token_ids:
            self._stop_token, self.ending = token, "stop"
        else:
            text = self._detokenizer.add(token, may_end and length > rules.params.min_tokens)
            if self._detokenizer.stopped_by:
                self.ending = "stop"
        self._write(token, logprobs, text, before)
        if length == rules.max_tokens and not self.ending:
            self.ending = "length"
        return not self.ending and not (rules.thinking and self.has_thought_enough)

    def _follow(self, token: int) -> None:
        """It has joined the context."""
        if self._is_guided:
            self._checkpoints.append((self.logit_changes, self._thinking))
        if self.rules.penalties.follow_output:
            self.logit_changes = self.rules.penalties.after(self.logit_changes, token)
        if self.rules.thinking:
            self._thinking = self.rules.thinking.after(self._thinking, token)

    def _write(self, token: int, logprobs: Logprobs | None, text: str, before: DetokenizerState) -> None:
        if logprobs:
            logprobs, self._share = logprobs._replace(share=self._share), 1.0
        self._held.append(_Held(token, logprobs, text, before))
        if not self._is_guided:
            self._release(1)

    def _release(self, count: int) -> None:
        output = self._output
        for token, logprobs, text, _ in self._held[:count]:
            output.token_ids.append(token)
            output.text += text
            if logprobs:
                output.logprobs.append(logprobs)
        del self._held[:count]

    @property
    def has_thought_enough(self) -> bool:
        return bool(self.rules.thinking and self.rules.thinking.is_spent(self._thinking))

    def end_thinking(self, length: int) -> list[int]:
        """Append the tokens that end its reasoning, as far as they fit, and return them."""
        certain = None if self.rules.params.logprobs is None else _CERTAIN
        appended = []
        for token in self.rules.thinking.cutoff if self.rules.thinking and self.has_thought_enough else ():
            if self.ending:
                break
            appended.append(token)
            self.append(token, length + len(appended), certain, may_end=False)
        return appended

    def confirm(self, advanced: Advanced, length: int) -> None:
        """Its guide has judged its latest tokens, and left it `length`."""
        if advanced.edit:
            self._apply(advanced.edit, length)
        self._release(len(self._held) - advanced.held)
        if not self._held:
            self._checkpoints.clear()

    def _apply(self, edit: Edit, length: int) -> None:
        self.was_closed |= edit.retraction is Retraction.NO_ROOM
        if edit.retracted:
            self.logit_changes, self._thinking = self._checkpoints[-edit.retracted]
            del self._checkpoints[-edit.retracted :]
            self.ending = self._stop_token = None
            self.redraws[length] += 1
        for token in edit.inserted:
            self._follow(token)

        kept = len(self._held) - edit.replaced
        if replaced := self._held[kept:]:
            del self._held[kept:]
            self._detokenizer.state = replaced[0].detokenizer
            self._share = self._share_left(replaced, edit)
        for token in edit.written:
            logprobs = None
            if self.rules.params.logprobs is not None:  # the first has the probability of all that it replaces
                logprobs = Logprobs(math.log(max(self._share, 1e-38)), 1, [])
                self._share = 0.0 if edit.retraction is Retraction.NO_ROOM else 1.0
            before = self._detokenizer.state
            self._write(token, logprobs, self._detokenizer.add(token, may_stop=False), before)

        self._surplus += len(edit.inserted) - edit.retracted - len(edit.written) + edit.replaced
        if edit.adjustment:
            output = self._output
            unsent = len(output.text) + sum(len(held.text) for held in self._held)
            output.adjustments += (edit.adjustment._replace(position=unsent),)

    def _share_left(self, replaced: list[_Held], edit: Edit) -> float:
        """The model's probability for what takes their place, beyond that of any token that it then chooses."""
        logprobs = [held.logprobs for held in replaced if held.logprobs]
        if not logprobs or edit.retraction is Retraction.NO_ROOM:
            return 0
        if edit.retraction is Retraction.INVALID:
            return logprobs[0].share * (1 - math.exp(logprobs[0].logprob))
        tokens = [held.token for held in replaced]
        return ConfidenceMeter(self.rules.token_table.pieces, tokens, logprobs).of_start(edit.meant_bytes)

    def finish(self, reason: FinishReason) -> None:
        self._release(len(self._held))
        self._output.text += self._detokenizer.flush()
        self._output.finish_reason = reason
        self._output.stop_reason = self._detokenizer.stopped_by or self._stop_token

    def take_output(self) -> Output | None:
        """What is new and certain. An EOS, a stop or the last token that fits waits for its finish reason."""
        output = self._output
        if not output.finish_reason and (not output.token_ids or self.ending):
            return None
        if self._surplus:  # the tokens that the model did not write may come in several outputs
            output.surplus = max(self._surplus, -len(output.token_ids))
            self._surplus -= output.surplus
        self._output = Output(output.index, "", [], [])
        return output
