"""What serving would do with a given JSON answer, worked out in this process and without a model's weights."""

import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
from transformers import AutoTokenizer

from bulkhead.errors import ConfigError, GuideError
from bulkhead.guides.checking import Verdict
from bulkhead.guides.compiler import Compiler
from bulkhead.guides.matcher import CompiledGuide, has
from bulkhead.guides.vocabulary import Vocabulary

_LONGEST_PIECE = 12


def load_vocabulary(model: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(model)
    if tokenizer.eos_token_id is None:
        raise ValueError("its tokenizer has no EOS token")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer), (tokenizer.eos_token_id,))


class Judge:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compiler = Compiler(vocabulary)
        self._tokens = self.compiler.tokens

    def verdict(self, compiled: CompiledGuide, answer: str, every_mask: bool = False) -> Verdict:
        """`accept` is true exactly where the mask allows a token, so the masks are filled only on request."""
        text = answer.encode(errors="backslashreplace")
        matcher, mask = compiled.matcher(), np.empty_like(self._tokens.ordinary_mask)
        tokens, offset = [], 0
        while offset < len(text):
            piece = self._next_piece(text, offset)
            token = self._tokens.by_piece.get(piece, -1)
            if every_mask:
                matcher.fill_mask(mask)
            if (every_mask and not has(mask, token)) or not matcher.accept(token):
                before = text[max(offset - 60, 0) : offset].decode(errors="ignore")
                return Verdict("blocked", f"{piece.decode(errors='replace')!r} cannot follow {before!r}")
            tokens.append(token)
            offset += len(piece)
        matcher.fill_mask(mask)
        if not has(mask, self._tokens.eos_ids[0]):
            return Verdict("blocked", "the answer cannot end here")
        try:
            compiled.validate(tokens)
        except GuideError as error:
            return Verdict("caught", error.reason)
        return Verdict("allowed")

    def _next_piece(self, text: bytes, offset: int) -> bytes:
        """Masks judge bytes, so any split will do. The tokenizer's own may add a space, or find special tokens."""
        piece = text[offset : offset + _LONGEST_PIECE]
        while len(piece) > 1 and piece not in self._tokens.by_piece:
            piece = piece[:-1]
        return piece


def serve(connection: Connection, model: str) -> None:
    """Answer `checking.Checker`: each guide with its plan, and then each of its answers with a verdict."""
    try:
        judge = Judge(load_vocabulary(model))
    except (OSError, ValueError, ConfigError) as error:
        connection.send(ConfigError(f"cannot load the tokenizer of {model!r}: {str(error).splitlines()[0]}"))
        return
    connection.send(None)
    while True:
        guide, answers = connection.recv()
        try:
            plan = judge.compiler.prepare(guide)
            compiled = judge.compiler.compile(plan)
            connection.send(plan)
            for answer in answers:
                connection.send(judge.verdict(compiled, answer))
        except GuideError as error:
            connection.send(error)


def main(parent: socket.socket, model: str) -> None:
    with suppress(EOFError, ConnectionError):  # the caller has gone
        serve(Connection(parent.detach()), model)
