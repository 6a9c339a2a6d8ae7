"""Logprobs in vLLM's format: for each position, a map from token id to its details. The actual token comes first."""

from collections.abc import Iterable, Sequence
from functools import cache

from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.request import Logprobs
from bulkhead.protocol.tokens import TokenTable

_IMPOSSIBLE = -9999.0
"""In place of minus infinity, which JSON lacks."""


def ranked_positions(table: TokenTable, tokens: Iterable[int], logprobs: Iterable[Logprobs]) -> list[bytes]:
    positions = []
    for token, own in zip(tokens, logprobs, strict=True):
        ranked = [(token, max(own.logprob, _IMPOSSIBLE), own.rank)]
        ranked += [(other, logprob, rank) for rank, (other, logprob) in enumerate(own.top, 1) if other != token]
        entries = [
            b'"%d":{"logprob":%r,"rank":%d,"decoded_token":%b}' % (*entry, _decoded(table, entry[0]))
            for entry in ranked
        ]
        positions.append(b"{%b}" % b",".join(entries))
    return positions


def ranked_prompt(table: TokenTable, prompt: Sequence[int], logprobs: Iterable[Logprobs]) -> bytes:
    """Nothing predicts the first token, so it has null."""
    return b"[%b]" % b",".join([b"null", *ranked_positions(table, prompt[1:], logprobs)])


@cache
def _decoded(table: TokenTable, token: int) -> bytes:
    return encoded(table.pieces[token].decode(errors="replace"))
