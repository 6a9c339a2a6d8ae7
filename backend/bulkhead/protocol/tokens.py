"""The bytes that each token stands for. Text is their concatenation, for masks and for streaming alike."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

from bulkhead.errors import ConfigError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenTable:
    """A model's tokens. `size` is the width of its logits, which may differ from the tokenizer's length."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Iterable[int]) -> None:
        try:
            pieces = token_bytes(tokenizer)[:size]
        except ValueError as error:
            raise ConfigError(f"the tokenizer is not supported: {error}") from None
        self.tokenizer = tokenizer
        self.size = size
        self.pieces = pieces + [b""] * (size - len(pieces))
        self.eos_ids = tuple(token for token in eos_ids if token < size)
        added = tokenizer.get_added_tokens_decoder()
        self.specials = {token: entry.content for token, entry in added.items() if entry.special and token < size}
        self.first_token = lru_cache(4096)(self._first_token)
        self.specials_except = lru_cache(64)(self._specials_except)

    @cached_property
    def texts(self) -> list[str]:
        """By token. It is empty for one that is special, ends an answer, or has only part of a character."""
        texts = list(map(_whole_characters, self.pieces))
        for token in (*self.specials, *self.eos_ids):
            texts[token] = ""
        return texts

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def _specials_except(self, kept: tuple[str, ...]) -> frozenset[int]:
        return frozenset(token for token, text in self.specials.items() if text not in kept)

    def _first_token(self, text: bytes) -> int | None:
        """Tokenise it as in mid-text. A NUL in front takes the space that some tokenizers put before a text."""
        tokens = self.tokenizer.encode("\0" + text.decode(errors="ignore"), add_special_tokens=False).ids
        rest = next((tokens[at + 1 :] for at, token in enumerate(tokens[:2]) if self.join([token]) == b"\0"), [])
        return rest[0] if rest and rest[0] < self.size and text.startswith(self.pieces[rest[0]]) else None

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """The usual tokens of a word, at the start of a text and after a space."""
        forms = {word, word.lstrip(" "), " " + word.lstrip(" ")} - {"", " "} or {word}
        return {tuple(self.tokenizer.encode(form, add_special_tokens=False).ids) for form in forms} - {()}


def _whole_characters(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return ""


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """By token id. An added token is its own text; an id with no token is empty."""
    steps = list(_steps(json.loads(tokenizer.decoder.__getstate__()))) if tokenizer.decoder else []
    kinds = {step["type"] for step in steps}
    if not kinds & {"ByteLevel", "ByteFallback", "Metaspace", "Replace"}:
        raise ValueError(f"its decoder is {', '.join(sorted(kinds)) or 'missing'}, not byte-level or SentencePiece")
    vocabulary = tokenizer.get_vocab()
    table = [b""] * (max(vocabulary.values()) + 1)
    alphabet = _byte_level_alphabet()
    for piece, token in vocabulary.items():
        if "ByteLevel" in kinds:
            table[token] = b"".join(alphabet.get(letter) or letter.encode() for letter in piece)
        elif "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(piece)):
            table[token] = bytes.fromhex(byte[1])
        else:
            table[token] = piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
    for token, added in tokenizer.get_added_tokens_decoder().items():
        if added.special or "ByteLevel" in kinds:
            table[token] = added.content.encode()
    return table


def _steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
    for inner in decoder.get("decoders", ()):
        yield from _steps(inner)


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}
