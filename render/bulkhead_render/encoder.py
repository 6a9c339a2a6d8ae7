"""From text to ids, with control tokens that a user typed kept as plain text.

Before the template runs, a noncharacter is put inside each control token in the request. Any control token in the
template's output is then the template's own. Those are renamed, the noncharacters are taken out, and a tokenizer that
knows control tokens only by their new names encodes the whole text at once, so nothing around them splits differently.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import TYPE_CHECKING

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import shown

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_PROMPT_LENGTH = 8 << 20

_BREAK = "\ufdd0"
_SPELT_BREAK = r"\ufdd0"  # as a template writes it through an ASCII-only `tojson`
_BREAKS = re.compile(f"{_BREAK}|{re.escape(_SPELT_BREAK)}")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie: some vocabularies have thousands of control tokens."""
    ordered = sorted(words)
    if not ordered:
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071  (by characters is what is meant)
    rests = [word[len(shared) :] for word in ordered if word != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_any_of(group) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if shared in ordered else ''}"


def broken(marker: str) -> str:
    """Break a marker up, so that a template does not find it in a text."""
    return marker[0] + _BREAK + marker[1:]


class Escaper:
    """Breaks up the given tokens wherever a text spells them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        pattern = _any_of([*tokens, _SPELT_BREAK])
        self._token = re.compile(pattern)
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)  # a look-ahead, as tokens may overlap

    def __call__(self, text: str) -> str:
        text = text.replace(_BREAK, "\ufffd")
        return self._first_character.sub(rf"\g<0>{_BREAK}", text) if self._token.search(text) else text

    def parts(self, texts: Iterable[str]) -> list[str]:
        """A template may trim parts and join them, so that a token forms across two."""
        escaped = [self(text) for text in texts]
        if not any(self._token.search("".join(joined)) for joined in (escaped, map(str.strip, escaped))):
            return escaped
        return [text.rstrip() + _BREAK + text[len(text.rstrip()) :] for text in escaped]


class Encoder:
    def __init__(self, tokenizer: "Tokenizer", known_markup: str) -> None:
        """Added tokens that `known_markup` spells, such as Qwen's `<tool_response>`, count as control tokens too."""
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: index for index, token in self._added.items()}
        breakable = [token for token in self._added.values() if len(token.content.strip()) > 1]
        self.special_tokens = {token.content for token in breakable if token.special}
        self.control_tokens = self.special_tokens | {t.content for t in breakable if t.content in known_markup}
        self._control = re.compile(f"({_any_of(self.control_tokens)})")
        self._any_added = re.compile(_any_of(token.content for token in breakable))
        first = tokenizer.encode("a", add_special_tokens=False).tokens[:1]
        self.begins_with_space = "".join(first).startswith("\N{LOWER ONE EIGHTH BLOCK}")
        """Whether it puts a space before a text, as most SentencePiece models do."""
        self.longest_token = max(map(len, tokenizer.get_vocab()))

    def added_tokens_in(self, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(token for text in texts for token in self._any_added.findall(text)))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_escaped(self, text: str) -> tuple[str, list[int]]:
        """The true text and the ids of a prompt whose inputs went through an `Escaper`."""
        if not _BREAKS.search(text):
            return text, self.encode(text)
        pieces = [_BREAKS.sub("", piece) for piece in self._control.split(text)]
        true_text = "".join(pieces)
        pieces[1::2] = map(self._alias, pieces[1::2])
        tokenizer, true_ids = self._aliased
        ids = _encode(tokenizer, "".join(pieces), add_special_tokens=False)
        unknown = getattr(tokenizer.model, "unk_token", None)
        for token in set(ids) - true_ids.keys():
            if token in self._added and (forged := self._added[token].content) != unknown:
                raise RequestError(f"this model's tokenizer cannot write {shown(forged)} as plain text")
        return true_text, [true_ids.get(token, token) for token in ids]

    def _alias(self, content: str) -> str:
        return f"{_BREAK}{self.added_tokens[content]}{_BREAK}" if content in self.control_tokens else content

    @cached_property
    def _aliased(self) -> tuple["Tokenizer", dict[int, int]]:
        """The tokenizer with renamed control tokens, which shares the vocabulary's memory, and its ids' meanings."""
        from tokenizers import AddedToken, Tokenizer

        tokenizer = Tokenizer(self._tokenizer.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        aliases = {index: self._alias(token.content) for index, token in self._added.items()}
        tokenizer.add_tokens(
            [
                AddedToken(
                    aliases[index],
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for index, token in self._added.items()
            ]
        )
        new_ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[alias]: index for index, alias in aliases.items()}


def check_length(length: int) -> None:
    if length > MAX_PROMPT_LENGTH:
        raise RequestError(f"the prompt has {length} characters; at most {MAX_PROMPT_LENGTH} are turned into tokens")


def _encode(tokenizer: "Tokenizer", text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call computes no offsets and lets other threads run.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
