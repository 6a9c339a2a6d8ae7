"""Suffix decoding: guesses the next token from what followed the same tokens in a user's earlier answers."""

from collections import Counter
from collections.abc import Hashable, Sequence

from cachetools import LRUCache

from bulkhead.speculation.ngram import as_text

LENGTHS = (2, 4, 8, 16)
LEAD_TOKENS = 4
"""So many of its prompt's last tokens are kept with an answer, by which its beginning is found."""
_WINDOW = 8192
_ALL_TOKENS = 1 << 22
_OCCURRENCES = 5
_SEPARATOR = "\U0010ffff"


class EarlierAnswers:
    """Each scope's latest answers, in the form of `as_text`. No other scope is drafted from them: speed would tell."""

    def __init__(self) -> None:
        self._texts: LRUCache[Hashable, str] = LRUCache(_ALL_TOKENS, getsizeof=lambda text: len(text) + 64)

    def of(self, scope: Hashable) -> str:
        return self._texts.get(scope, "")

    def add(self, scope: Hashable, tokens: Sequence[int]) -> None:
        self._texts[scope] = (self.of(scope) + as_text(tokens[-_WINDOW:]) + _SEPARATOR)[-_WINDOW:]


def guess(earlier: str, tail: str) -> tuple[int, str] | None:
    """The token that most often followed the latest occurrences of the longest match, and the kind of this guess."""
    matched, end = 0, len(earlier)
    for length in LENGTHS:  # a longer match holds each shorter one, so it cannot end later
        if length > len(tail) or (start := earlier.rfind(tail[-length:], 0, end)) < 0:
            break
        matched, end = length, start + length
    if not matched:
        return None
    followers = [earlier[end]]
    while len(followers) < _OCCURRENCES and (start := earlier.rfind(tail[-matched:], 0, end - 1)) >= 0:
        followers.append(earlier[end := start + matched])
    follower, votes = Counter(followers).most_common(1)[0]
    kind = f"suffix-{matched}" if votes == len(followers) else "suffix-disputed"
    return None if follower == _SEPARATOR else (ord(follower), kind)
