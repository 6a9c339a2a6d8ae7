"""Where in the model's text each character of the client's text comes from."""

from bisect import bisect_right


class PositionMap:
    """The client's text as a series of runs, each with the range of the model's text that it stands for.

    A run that is as long as its range was copied, character by character. Any other stands for its range as a whole.
    """

    def __init__(self) -> None:
        self._bounds = [0]
        self._sources: list[range] = []

    def append(self, length: int, source: range) -> None:
        is_next_copy = length == len(source) and self._sources and self._sources[-1].stop == source.start
        if is_next_copy and self._is_copy(len(self._sources) - 1):
            self._sources[-1] = range(self._sources[-1].start, source.stop)
            self._bounds[-1] += length
        elif length:
            self._sources.append(source)
            self._bounds.append(self._bounds[-1] + length)

    def source(self, offset: int) -> range:
        """The range of the model's text for the client's character at `offset`."""
        run = bisect_right(self._bounds, offset) - 1
        if not self._is_copy(run):
            return self._sources[run]
        position = self._sources[run][offset - self._bounds[run]]
        return range(position, position + 1)

    def _is_copy(self, run: int) -> bool:
        return len(self._sources[run]) == self._bounds[run + 1] - self._bounds[run]
