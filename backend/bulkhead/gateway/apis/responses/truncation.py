"""`truncation: "auto"`: a conversation that is too long loses its oldest messages."""

from collections.abc import Awaitable, Callable, Sequence

from bulkhead.errors import ContextLengthError
from bulkhead.gateway.http.failures import Json
from bulkhead_render.encoder import MAX_PROMPT_LENGTH
from bulkhead_render.request.messages import MAX_MESSAGES
from bulkhead_render.request.truncation import ANSWER_TOKENS

_INSTRUCTIONS = ("system", "developer")
_MAX_CHARACTERS = MAX_PROMPT_LENGTH * 3 // 4
"""The renderer refuses a longer prompt, and the template and the tools need the rest."""


def prompt_room(context: int, max_output_tokens: int | None) -> int:
    """The answer gets at most half of the context, since agents ask for far more tokens than they use."""
    return context - max(1, min(max_output_tokens or ANSWER_TOKENS, context // 2))


class Cuts:
    """The ways to shorten a conversation. The instructions, the user's last message and the last step always stay."""

    def __init__(self, messages: Sequence[Json]) -> None:
        self._lengths = list(map(_length, messages))
        roles = [message["role"] for message in messages]
        question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        self._pinned = {index for index, role in enumerate(roles) if role in _INSTRUCTIONS or index == question}
        # Earlier turns go whole, and then the steps that the assistant has taken for the last one.
        places = [
            index
            for index in _between_calls(messages)
            if roles[index] == "user" or (roles[index] == "assistant" and index > question)
        ]
        self._starts = sorted({0, *places})

    async def least(self, count_tokens: Callable[[list[int]], Awaitable[int]], room: int) -> list[int]:
        """The indices of the most messages that fit, or else of the fewest that may be left."""
        low, high, trial = 0, len(self._starts) - 1, 0  # most conversations fit whole
        while low < high:
            if await self._fits(self._kept(trial), count_tokens, room):
                high = trial
            else:
                low = trial + 1
            trial = (low + high) // 2
        return self._kept(low)

    def _kept(self, cut: int) -> list[int]:
        start = self._starts[cut]
        return [*sorted(index for index in self._pinned if index < start), *range(start, len(self._lengths))]

    async def _fits(self, kept: list[int], count_tokens: Callable[[list[int]], Awaitable[int]], room: int) -> bool:
        if len(kept) > MAX_MESSAGES or sum(self._lengths[index] for index in kept) > _MAX_CHARACTERS:
            return False
        try:
            return await count_tokens(kept) <= room
        except ContextLengthError:
            return False


def _between_calls(messages: Sequence[Json]) -> list[int]:
    """The indices before which a cut parts no call from its result."""
    calls: dict[str, int] = {}
    last_result: dict[int, int] = {}
    for index, message in enumerate(messages):
        calls |= {str(call["id"]): index for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (call_id := str(message["tool_call_id"])) in calls:
            last_result[calls[call_id]] = index
    places, open_until = [], -1
    for index in range(len(messages)):
        if index > open_until:
            places.append(index)
        open_until = max(open_until, last_result.get(index, -1))
    return places


def _length(message: Json) -> int:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
    texts += [str(call["function"]) for call in message.get("tool_calls", ())]
    return sum(map(len, texts)) + len(message.get("reasoning", ""))
