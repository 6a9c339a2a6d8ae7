"""Drives compiled guides as the engine does, through their masks."""

import json
import random
from functools import cache

import numpy as np

from bulkhead.guides.matcher import has
from bulkhead.guides.tokens import unpack
from bulkhead.guides.verdicts import Judge, load_vocabulary
from bulkhead_render.guide import Guide
from support import SMOL

MODEL = SMOL


@cache
def judge():
    return Judge(load_vocabulary(MODEL))


def schema_guide(schema, **options):
    return Guide("json_schema", json.dumps(schema), **options)


def build(guide, compiler=None):
    compiler = compiler or judge().compiler
    return compiler.compile(compiler.prepare(guide))


def verdict(compiled, text):
    return judge().verdict(compiled, text, every_mask=True).word


def mask_of(matcher, compiler=None):
    mask = np.full_like((compiler or judge().compiler).tokens.ordinary_mask, -1)
    matcher.fill_mask(mask)
    return mask


def follows(compiled, tokens, compiler=None):
    """Whether the masks allow these tokens and then the end. On the way, `accept` must agree with each mask."""
    matcher = compiled.matcher()
    for token in tokens:
        allowed = has(mask_of(matcher, compiler), token)
        assert matcher.accept(token) == allowed
        if not allowed:
            return False
    return has(mask_of(matcher, compiler), (compiler or judge().compiler).tokens.eos_ids[0])


@cache
def _weights(compiler):
    """Uniform choice would never close a string, so short tokens and punctuation weigh more."""
    pieces = compiler.tokens.pieces
    return np.array([3000 if piece in (b'"', b"}", b"]") else 60 if len(piece) == 1 else 0.1 for piece in pieces])


def walk(compiled, seed, steps=120, compiler=None):
    """A seeded random answer's tokens, or None if it does not end in time. Fails at a dead end or a wrong mask."""
    compiler = compiler or judge().compiler
    rng, tokens, matcher = random.Random(seed), [], compiled.matcher()
    eos = compiler.tokens.eos_ids[0]
    for _ in range(steps):
        mask = mask_of(matcher, compiler)
        allowed = np.flatnonzero(unpack(mask & ~compiler.tokens.eos_mask))
        if has(mask, eos) and (not len(allowed) or rng.random() < 0.3):
            return tokens
        assert len(allowed), f"dead end after {compiler.tokens.join(tokens)}"
        stranger = rng.randrange(compiler.tokens.size)
        if stranger not in compiler.tokens.eos_ids:
            assert matcher.accept(stranger) == has(mask, stranger)
            if has(mask, stranger):
                matcher.rollback(1)
        token = int(rng.choices(allowed, cum_weights=np.cumsum(_weights(compiler)[allowed]))[0])
        forced, piece = matcher.forced_text().encode(), compiler.tokens.pieces[token]
        assert piece.startswith(forced) or forced.startswith(piece)
        assert matcher.accept(token)
        tokens.append(token)
    return None
