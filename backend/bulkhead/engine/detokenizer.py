"""From tokens to text as they come, with stop strings."""

import codecs

from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.tokens import TokenTable

DetokenizerState = tuple[tuple[bytes, int], str, str | None]


class Detokenizer:
    """Works on each token's bytes, so it cannot lose a space, and holds back a character until it is whole."""

    def __init__(
        self, token_table: TokenTable, params: SamplingParams, stops: tuple[str, ...], markers: tuple[str, ...]
    ) -> None:
        self.stopped_by: str | None = None
        self._token_table = token_table
        self._params = params
        self._stops = stops
        self._markers = markers
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._reach = max(map(len, stops), default=1) - 1

    @property
    def state(self) -> DetokenizerState:
        return self._decoder.getstate(), self._held, self.stopped_by

    @state.setter
    def state(self, state: DetokenizerState) -> None:
        undecoded, self._held, self.stopped_by = state
        self._decoder.setstate(undecoded)

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain."""
        special = self._token_table.specials.get(token)
        if special and self._params.skip_special_tokens and special not in self._markers:
            return ""
        text = self._held + self._decoder.decode(self._token_table.pieces[token])
        self._held = ""
        if not may_stop or not self._stops:
            return text
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start, self.stopped_by = min(found)
            return text[: end if self._params.include_stop_str_in_output else start]
        certain = max(0, len(text) - self._reach)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back in case it began a stop string. An unfinished character is dropped."""
        return self._held
