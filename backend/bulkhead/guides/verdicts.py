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
from bulkhead_render.hub import model_folder


def load_vocabulary(model: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(model_folder(model), mistral_format=False)
    if tokenizer.eos_token_id is None:
        raise ValueError("its tokenizer has no EOS token")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer), (tokenizer.eos_token_id,))


class Judge:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compiler = Compiler(vocabulary)
        self._tokens = self.compiler.tokens

    def verdict(self, compiled: CompiledGuide, answer: str, every_mask: bool = False) -> Verdict:
        """`accept` is never true where the mask forbids a token, so the masks are filled only on request."""
        tokens = self._tokens.split(answer.encode(errors="backslashreplace"))
        matcher, mask = compiled.matcher(), np.empty_like(self._tokens.ordinary_mask)
        for index, token in enumerate(tokens):
            if every_mask:
                matcher.fill_mask(mask)
            if (every_mask and not has(mask, token)) or not matcher.accept(token):
                piece, before = self._tokens.pieces[token], self._tokens.join(tokens[:index])[-60:]
                return Verdict(
                    "blocked", f"{piece.decode(errors='replace')!r} cannot follow {before.decode(errors='ignore')!r}"
                )
        matcher.fill_mask(mask)
        if not has(mask, self._tokens.eos_ids[0]):
            return Verdict("blocked", "the answer cannot end here")
        try:
            compiled.validate(tokens)
        except GuideError as error:
            return Verdict("caught", error.reason)
        return Verdict("allowed")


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
