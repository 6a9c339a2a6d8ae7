"""From tokens to text as they come, with stop strings."""

from codecs import utf_8_decode

from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.tokens import TokenTable

DetokenizerState = tuple[bytes, str, str | None]


class Detokenizer:
    """Works on each token's bytes, so it cannot lose a space, and holds back a character until it is whole."""

    def __init__(self, token_table: TokenTable, params: SamplingParams, markers: tuple[str, ...]) -> None:
        """`markers` are special tokens that stay in the text."""
        self.stopped_by: str | None = None
        self._pieces = token_table.pieces
        self._hidden = token_table.specials_except(markers) if params.skip_special_tokens else frozenset()
        self._stops = params.stop
        self._includes_stop = params.include_stop_str_in_output
        self._undecoded = b""
        self._held = ""
        self._reach = max(map(len, params.stop), default=1) - 1

    @property
    def is_idle(self) -> bool:
        return not self._undecoded and not self._held

    @property
    def state(self) -> DetokenizerState:
        return self._undecoded, self._held, self.stopped_by

    @state.setter
    def state(self, state: DetokenizerState) -> None:
        self._undecoded, self._held, self.stopped_by = state

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain."""
        if token in self._hidden:
            return ""
        data = self._undecoded + self._pieces[token]
        text, used = utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if not may_stop:
            return text
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start, self.stopped_by = min(found)
            return text[: end if self._includes_stop else start]
        certain = max(0, len(text) - self._reach)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back in case it began a stop string. An unfinished character is dropped."""
        return self._held
