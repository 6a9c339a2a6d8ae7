"""The prompt of a text completion, as it goes in front of the answer and of the answer's logprobs."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from bulkhead.gateway.http.failures import Json


@dataclass(frozen=True)
class Echo:
    text: str = ""
    offsets: Sequence[int] = ()
    """Of its tokens in `text`, if their logprobs are wanted."""
    first_token: str = ""
    alternatives: int = 0

    @classmethod
    def with_tokens(cls, text: str, ids: Sequence[int], pieces: Sequence[bytes], alternatives: int) -> "Echo":
        """`pieces` are the bytes of each token id."""
        tokens = [pieces[token] if token < len(pieces) else b"" for token in ids]
        return cls(text, _offsets(text.encode(), tokens), b"".join(tokens[:1]).decode(errors="replace"), alternatives)

    def table(self, positions: Sequence[Json]) -> Json:
        """From the prompt's logprobs after its first token, in vLLM's format."""
        table = logprobs_table([likeliest(ranked, self.alternatives) for ranked in positions])
        first = {"tokens": self.first_token, "token_logprobs": None, "top_logprobs": None}
        return {name: [first[name], *column] for name, column in table.items()} | {"text_offset": list(self.offsets)}


def logprobs_table(positions: Sequence[Json]) -> Json:
    """OpenAI's columns, without the offsets. At each position the worker lists the actual token first."""
    actual = [next(iter(ranked.values())) for ranked in positions]
    return {
        "tokens": [each["decoded_token"] for each in actual],
        "token_logprobs": [each["logprob"] for each in actual],
        "top_logprobs": list(map(_by_text, positions)),
    }


def likeliest(ranked: Json, alternatives: int) -> Json:
    """The actual token, and those among that many of the likeliest."""
    entries = enumerate(ranked.items())
    return {token: each for index, (token, each) in entries if not index or each["rank"] <= alternatives}


def _by_text(ranked: Json) -> dict[str, float]:
    """Parts of characters all read as U+FFFD. The first of them counts."""
    logprobs: dict[str, float] = {}
    for each in ranked.values():
        logprobs.setdefault(each["decoded_token"], each["logprob"])
    return logprobs


def _offsets(text: bytes, tokens: Sequence[bytes]) -> list[int]:
    """In characters. What the tokenizer added, such as a BOS or a first space, takes up none."""
    offsets, position, characters = [], 0, 0
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token in tokens:
        offsets.append(characters)
        spelling = next((each for each in (token, token.removeprefix(b" ")) if text.startswith(each, position)), b"")
        position += len(spelling)
        characters += len(decoder.decode(spelling))
    return offsets
