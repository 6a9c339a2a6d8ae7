"""Finding the texts that are most like another by their words, with no model: TF-IDF, by cosine."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

_GRAM = 4
"""Words are compared by their parts of this many characters, so that inflections and unspaced scripts match too."""
_LONGEST_TEXT = 2000


class WordIndex:
    def __init__(self, texts: Sequence[str]) -> None:
        self._count = len(texts)
        documents = list(map(_terms, texts))
        frequencies = Counter(term for terms in documents for term in terms)
        self._rarity = {term: math.log(1 + len(texts) / count) for term, count in frequencies.items()}
        postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for number, terms in enumerate(documents):
            length = math.hypot(*map(self._rarity.__getitem__, terms))
            for term in terms:
                postings[term].append((number, self._rarity[term] / length))
        self._postings = {term: np.array(entries, "i4,f4") for term, entries in postings.items()}
        self.size = sum(300 + entries.nbytes for entries in self._postings.values())
        """In bytes."""

    def nearest(self, text: str, count: int) -> list[int]:
        """Their numbers, the nearest first."""
        scores = np.zeros(self._count)
        for term in _terms(text):
            if (entries := self._postings.get(term)) is not None:
                scores[entries["f0"]] += entries["f1"] * self._rarity[term]
        return list((-scores).argsort(kind="stable")[:count].tolist())


def _terms(text: str) -> list[str]:
    words = [f" {word} " for word in re.findall(r"\w+", text[:_LONGEST_TEXT].casefold())]
    return sorted({word[at : at + _GRAM] for word in words for at in range(max(1, len(word) - _GRAM + 1))})
