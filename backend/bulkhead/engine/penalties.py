"""Penalties, biases and bans. Their arrays are built once for a request, and then changed a token at a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bulkhead.model.batch import Floats, Ints
from bulkhead.protocol.sampling_params import SamplingParams


class LogitChanges(NamedTuple):
    """The penalty and the bias of some tokens, for one row. Rows share the arrays, which are never written to."""

    tokens: Ints  # sorted
    penalties: Floats
    biases: NDArray[np.float64]  # wide, since a frequency penalty is subtracted many times
    generated: NDArray[np.bool_]


class Penalties:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        eos_ids: Collection[int],
        bad_words: Collection[Sequence[int]],
    ) -> None:
        self._params = params
        self.follow_output = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self._endings = np.array([*eos_ids, *params.stop_token_ids] if params.min_tokens else [], np.int32)
        self._phrases: dict[int, list[Sequence[int]]] = defaultdict(list)
        """Banned words of several tokens, by their last token but one."""
        for word in bad_words:
            if len(word) > 1:
                self._phrases[word[-2]].append(word)

        repeated = prompt if params.repetition_penalty != 1 else ()
        named = [*repeated, *params.logit_bias, *self._endings, *(word[-1] for word in bad_words)]
        tokens = np.unique(np.array(named, np.int32))
        penalties, biases = np.ones(len(tokens), np.float32), np.zeros(len(tokens))
        penalties[tokens.searchsorted(repeated)] = params.repetition_penalty
        biases[tokens.searchsorted(list(params.logit_bias))] = list(params.logit_bias.values())
        biases[tokens.searchsorted([word[0] for word in bad_words if len(word) == 1])] = -np.inf
        self.initial = LogitChanges(tokens, penalties, biases, np.zeros(len(tokens), np.bool_))
        self.any = self.follow_output or bool(len(tokens))

    def after(self, changes: LogitChanges, token: int) -> LogitChanges:
        """Once `token` has been generated."""
        if not self.follow_output:
            return changes
        tokens, at = changes.tokens, int(changes.tokens.searchsorted(token))
        if at < len(tokens) and tokens[at] == token:
            penalties, biases, generated = changes.penalties.copy(), changes.biases.copy(), changes.generated.copy()
        else:
            tokens, penalties, biases, generated = (_with_gap(array, at) for array in changes)
            tokens[at] = token
        penalties[at] = self._params.repetition_penalty
        biases[at] -= self._params.frequency_penalty + (0 if generated[at] else self._params.presence_penalty)
        generated[at] = True
        return LogitChanges(tokens, penalties, biases, generated)

    def with_bans(
        self, changes: LogitChanges, tokens: Sequence[int], generated: int, draft: Sequence[int]
    ) -> LogitChanges:
        """For the position after `tokens`, of which the last `generated` are the answer's, and `draft`."""
        position = generated + len(draft)
        banned = [
            word[-1]
            for word in self._phrases.get((draft or tokens)[-1], ())
            if (lead := len(word) - 1) <= position and [*tokens[-lead:], *draft][-lead:] == list(word[:-1])
        ]
        too_early = position < self._params.min_tokens
        if not banned and not too_early:
            return changes
        biases = changes.biases.copy()
        biases[changes.tokens.searchsorted(banned)] = -np.inf
        if too_early:
            biases[changes.tokens.searchsorted(self._endings)] = -np.inf
        return changes._replace(biases=biases)


def _with_gap(array: np.ndarray, at: int) -> np.ndarray:
    return np.concatenate([array[:at], np.zeros(1, array.dtype), array[at:]])
