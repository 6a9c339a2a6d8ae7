"""Drives compiled guides as the engine does, through their masks."""

import json
import random
from functools import cache
from typing import NamedTuple

import numpy as np

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.helper import check_command
from bulkhead.guides.helper.answer import GuidedAnswer
from bulkhead.guides.helper.layout import LayoutHabits
from bulkhead.guides.helper.messages import Retraction, Start
from bulkhead.guides.matcher import has
from bulkhead.guides.tokens import unpack
from bulkhead.guides.vocabulary import load_vocabulary
from bulkhead.speculation.policy import DraftPolicy
from bulkhead_render.guide import Guide
from support import SMOL

MODEL = SMOL


@cache
def default_compiler():
    return Compiler(load_vocabulary(MODEL))


def judge(compiled, text, every_mask=False):
    return check_command.verdict(default_compiler().tokens, compiled, text, every_mask)


def schema_guide(schema, **options):
    return Guide("json_schema", json.dumps(schema), **options)


def build(guide, compiler=None):
    compiler = compiler or default_compiler()
    return compiler.compile(compiler.prepare(guide))


def verdict(compiled, text):
    return judge(compiled, text, every_mask=True).word


def mask_of(matcher, compiler=None):
    mask = np.full_like((compiler or default_compiler()).tokens.ordinary_mask, -1)
    matcher.fill_mask(mask)
    return mask


def is_parsed(compiled):
    """Whether our parser may refuse what the masks allow."""
    return compiled._plan.needs_parser


def follows(compiled, tokens, compiler=None):
    """Whether the masks allow these tokens and then the end. On the way, `accept` must agree with each mask."""
    matcher = compiled.matcher()
    for token in tokens:
        allowed = has(mask_of(matcher, compiler), token)
        accepted = matcher.accept(token)
        assert accepted == allowed or (allowed and is_parsed(compiled))
        if not accepted:
            return False
    return has(mask_of(matcher, compiler), (compiler or default_compiler()).tokens.eos_ids[0])


@cache
def _weights(compiler):
    """Uniform choice would never close a string, so short tokens and punctuation weigh more."""
    pieces = compiler.tokens.pieces
    return np.array([3000 if piece in (b'"', b"}", b"]") else 60 if len(piece) == 1 else 0.1 for piece in pieces])


def walk(compiled, seed, steps=120, compiler=None):
    """A seeded random answer's tokens, or None if it does not end in time. Fails at a dead end or a wrong mask."""
    compiler = compiler or default_compiler()
    rng, tokens, matcher = random.Random(seed), [], compiled.matcher()
    eos = compiler.tokens.eos_ids[0]
    for _ in range(steps):
        mask = mask_of(matcher, compiler)
        allowed = np.flatnonzero(unpack(mask & ~compiler.tokens.eos_mask))
        if has(mask, eos) and (not len(allowed) or rng.random() < 0.3):
            return tokens
        assert len(allowed), f"dead end after {compiler.tokens.join(tokens)}"
        stranger = rng.randrange(compiler.tokens.size)
        if stranger not in compiler.tokens.eos_ids and not is_parsed(compiled):
            assert matcher.accept(stranger) == has(mask, stranger)
            if has(mask, stranger):
                matcher.rollback(1)
        token = int(rng.choices(allowed, cum_weights=np.cumsum(_weights(compiler)[allowed]))[0])
        forced, piece = matcher.forced_text().encode(), compiler.tokens.pieces[token]
        assert piece.startswith(forced) or forced.startswith(piece)
        if matcher.accept(token):
            tokens.append(token)
        else:
            assert is_parsed(compiled)
    return None


class Generated(NamedTuple):
    text: str
    reason: str
    tokens: int
    steps: int


def generate(guide, choose, max_tokens=300, compiler=None, habits=None):
    """Drives a helper's answer as the engine does. `choose` gets the text so far and the allowed ids, and gives one."""
    compiler = compiler or default_compiler()
    table, plan, policy = compiler.tokens, compiler.prepare(guide.shared()), DraftPolicy(["forced"], 16, 32)
    masks = np.zeros((17, len(table.ordinary_mask)), np.int32)
    start = Start(b"", plan, [], max_tokens, False, guide.must_close, guide.prefill, guide.sources, [])
    answer = GuidedAnswer(table, compiler.compile(plan), start, masks, habits or LayoutHabits())
    tokens, chosen, steered, held = [], [], False, 0
    for step in range(20 * max_tokens):
        reply = answer.advance(chosen, policy.budget(0, 1, max_tokens - len(tokens) - len(chosen)))
        assert reply.retracted <= held + len(chosen)
        tokens, held = tokens + [token for token in chosen if token not in table.eos_ids], reply.held
        del tokens[len(tokens) - reply.retracted :]
        steered |= reply.retraction is Retraction.NO_ROOM
        if reply.complete or len(tokens) == max_tokens:
            reason = "closed" if reply.complete and steered else "stop" if reply.complete else "cut"
            return Generated(table.join(tokens).decode(errors="replace"), reason, len(tokens), step)
        chosen = []
        for row, drafted in enumerate([*reply.draft.tokens[: reply.draft.length], None]):
            chosen.append(int(choose(table.join(tokens + chosen), np.flatnonzero(unpack(masks[row])))))
            if chosen[-1] != drafted:
                break
    raise AssertionError(f"no progress after {table.join(tokens)}")


def at_random(seed, compiler=None):
    rng, compiler = np.random.default_rng(seed), compiler or default_compiler()
    weights = _weights(compiler).copy()
    weights[list(compiler.tokens.eos_ids)] = 3000

    def choose(text, allowed):
        totals = np.cumsum(weights[allowed])
        return allowed[totals.searchsorted(rng.random() * totals[-1])]

    return choose


def wanting(wanted, otherwise=0):
    """A model that writes `wanted` in the tokenizer's own tokens for as long as it may, and then chooses at random."""
    table, fallback = default_compiler().tokens, at_random(otherwise)

    def choose(text, allowed):
        rest = wanted.encode().removeprefix(text)
        if not wanted.encode().startswith(text):
            return fallback(text, allowed)
        whole = table.encode(wanted)
        own = (whole[index] for index in range(len(whole)) if table.join(whole[:index]) == text)
        options = [*own, *table.split(rest)[:1], *table.split(rest[:1])] if rest else table.eos_ids
        return next((token for token in options if token in allowed), None) or fallback(text, allowed)

    return choose
